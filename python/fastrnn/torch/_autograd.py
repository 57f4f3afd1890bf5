"""A layer's passes as a differentiable function of tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from . import _deferred, _higher, _private
from ._gradients import Differentiable, are_usual, beyond_the_kernels, in_memory
from ._layer import PLAIN, PLAIN_TAPED, Declined, Layer, Passes, Tensors


class Recurrence(Differentiable):
    @staticmethod
    def forward(
        ctx: Any,
        settings: tuple[Passes, Call, object],
        slot: Tensor | None,
        x: Tensor,
        h: Tensor | None,
        c: Tensor | None,
        *params: Tensor,
    ) -> tuple[Tensor, ...]:
        """The gradient of a `slot` is the summands from which `_deferred` forms the weights'."""
        passes, call, ctx.block = settings
        results, tape = passes.forward(x, h, c, params, call)
        # Saved this way, the tape is freed after backward, and checkpointing can drop it. The
        # inputs serve only to recompute.
        recomputes = not call.dense_tape
        ctx.save_for_backward(
            tape, *params, *(map(_private.savable, (x, h, c)) if recomputes else ())
        )
        ctx.call = passes, call if call is PLAIN_TAPED else _for_backward(call), recomputes, x.shape
        ctx.set_materialize_grads(False)
        return results

    @staticmethod
    @_private.hidden_from_dynamo
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        (passes, call, recomputes, x_shape), needed = ctx.call, ctx.needs_input_grad
        wanted, count, ctx.block = needed[2:], len(needed) - 5, None
        if what := beyond_the_kernels(gradients, type(passes) is Layer):
            if not recomputes:
                raise NotImplementedError(
                    f"fastrnn.torch does not support {what} in a compiled graph, "
                    "nor after an input was changed in place"
                )
            tape, *params, x, h, c = ctx.saved_tensors
            inputs = x, h, c, *params
            if passes.single_step or not are_usual(gradients):
                return None, None, *_higher.backward(passes, call, inputs, gradients, wanted)[0]
            # A gradient penalty asks only for the input's.
            wanted = _private.needed_now(ctx, inputs)
            settings = passes, call, tape, wanted
            return None, None, *_differentiable_backward(settings, *inputs, *gradients)
        try:
            tape, *params = ctx.saved_tensors[: 1 + count]
        except RuntimeError as error:
            if "modified by an inplace operation" not in str(error):
                raise
            _private.uncheck_saved(
                ctx, [False, *_unread(passes, x_shape, wanted), True, True, True]
            )
            ctx.call = passes, call, False, x_shape
            tape, *params = ctx.saved_tensors[: 1 + count]
        arguments = tape, in_memory(gradients), params, x_shape, call, wanted
        if not needed[1] or _private.in_compiled_autograd():
            return None, None, *passes.backward(*arguments)
        dx, dh, dc, summands = passes.backward(*arguments, True)
        return None, summands, dx, dh, dc, *[None] * count


def _unread(passes: Passes, x_shape: Sequence[int], wanted: Sequence[bool]) -> list[bool]:
    """The parameters whose values the wanted gradients do not need. The tape has the inputs'."""
    layer, count = passes.description, len(wanted) - 3
    directions = 1 + layer.bidirectional
    each = count // (layer.num_layers * directions)
    one_step = passes.single_step or (len(x_shape) == 3 and x_shape[not layer.time_major] == 1)
    return [
        (i % each == 0 and i < each * directions and not wanted[0])
        or (i % each == 1 and one_step and layer.reset_after and not wanted[1])
        or (i % each in (2, 3) and layer.bias)
        for i in range(count)
    ]


def _for_backward(call: Call) -> Call:
    """The integers are not among the saved tensors: a hook that rounded them would change steps."""
    given = (None, None, None, *call[3:5]) if call.dense_tape else call[:5]
    lengths, mask, reset, batch_sizes, order = (
        t.clone() if isinstance(t, Tensor) else None for t in given
    )
    return Call(lengths, mask, reset, batch_sizes, order, *call[5:])


_differentiable_backward = _private.quick_apply(_higher.Gradients)
_apply = _private.quick_apply(Recurrence)


def run(
    layer: Layer,
    call: Call,
    x: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    params: Tensors,
) -> tuple[Tensor, ...]:
    """An eager call."""
    if not (torch.is_grad_enabled() and _private.any_requires_grad(x, h, c, *params)):
        return layer.forward(x, h, c, params, call)[0]
    call = PLAIN_TAPED if call is PLAIN else call._replace(keep_tape=True)
    block, slot = _deferred.take_slot(layer, call, x, params)
    results: tuple[Tensor, ...] = _apply((layer, call, block), slot, x, h, c, *params)
    return results


def quick_step(
    layer: Layer, x: Tensor, state: tuple[Tensor, ...], params: tuple[Tensor, ...]
) -> object:
    """`run` for a cell whose tensors carry no minus sign. One state comes back alone."""
    tensors = x, *state, *params
    if len(state) != 1 + layer.has_two_states:
        raise Declined("its state is not a pair")
    learns = torch.is_grad_enabled() and _private.any_requires_grad(*tensors)
    if learns or not all(map(Tensor.is_contiguous, tensors)):
        results = run(layer, PLAIN, x, state[0], state[1] if layer.has_two_states else None, params)
        return results if layer.has_two_states else results[0]
    return layer.call_native(params, x, state, PLAIN)[1]
