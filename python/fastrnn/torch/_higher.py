"""What a layer's own two passes lack, by its sweeps: further derivatives, and torch.func."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from .._scan.layers import Arguments, Layers
from . import _originals, _private, _sweeps
from ._arguments import working_type
from ._dispatch import are_plain
from ._gradients import in_memory, spread
from ._layer import Optionals, Passes, Tensors


def forward(passes: Passes, call: Call, *both: Sequence[Any]) -> list[Tensors]:
    """`Passes.forward`'s results from x, h, c and the parameters; and perhaps their tangents'."""
    arguments = [_with_states(passes, call, both[0]), *(_widened(passes, own) for own in both[1:])]
    options = passes.precision, call.training, call.return_sequences, call.return_cells
    layers = Layers(torch, functools.partial(_sweeps.run, call=call), passes.description, *options)
    return [[result.to(passes.dtype) for result in own] for own in layers(*arguments)]


def _widened(passes: Passes, tensors: Sequence[Any]) -> Arguments:
    x, h, c, *params = (t if t is None else t.to(working_type(passes.dtype)) for t in tensors)
    return Arguments(x, [h, c][: 1 + (passes.description.cell == "lstm")], params)


def _with_states(passes: Passes, call: Any, tensors: Sequence[Any]) -> Arguments:
    layer, (x, given, params) = passes.description, _widened(passes, tensors)
    leading: tuple[int, ...] = x.shape[:1]
    if not passes.single_step:
        batch = x.shape[layer.time_major] if call.batch_sizes is None else int(call.batch_sizes[0])
        leading = layer.num_layers * (1 + layer.bidirectional), batch
    states = []
    for state, width in zip(
        given, (layer.proj_size or layer.hidden_size, layer.hidden_size), strict=False
    ):
        if state is not None and state.shape != (*leading, width):
            raise ValueError(f"state must have shape {(*leading, width)}, got {tuple(state.shape)}")
        states.append(x.new_zeros(*leading, width) if state is None else state)
    return Arguments(x, states, params)


def backward(
    passes: Passes,
    call: Call,
    inputs: Sequence[Any],
    gradients: Optionals,
    wanted: Sequence[bool],
    tangents: Optionals | None = None,
) -> tuple[Optionals, Tensors]:
    """The gradients of the inputs from those of the results or, given `tangents`, of theirs.

    It also returns what they are the gradients of.
    """
    create_graph, given = torch.is_grad_enabled(), [gradient is not None for gradient in gradients]
    with torch.enable_grad():
        # Views of their own: a state has a history, which leads to the same weights again.
        own: list[Any] = [
            t.view_as(t) if is_wanted else t if create_graph or t is None else t.detach()
            for t, is_wanted in zip(inputs, wanted, strict=True)
        ]
        if tangents:
            results = forward(passes, call, own, tangents)[1]
        elif passes.single_step or not are_plain(*gradients):
            # One step is too short to repay a sweep, and a subclass must see each operation.
            with torch.autocast(own[0].device.type, enabled=False):
                results = _originals.forward(passes, call, *_with_states(passes, call, own))
        else:
            results = forward(passes, call, own)[0]
    if not (any(given) and any(wanted)):
        return [None] * len(wanted), results
    found = torch.autograd.grad(
        list(itertools.compress(results, given)),
        list(itertools.compress(own, wanted)),
        [g.to_dense() if g.is_sparse else g for g in gradients if g is not None],
        create_graph=create_graph,
        allow_unused=True,
    )
    return spread(found, wanted), results


class Gradients(torch.autograd.Function):
    """A layer's own backward pass, made differentiable. It takes the inputs, then the gradients."""

    @staticmethod
    def forward(
        ctx: Any, settings: tuple[Passes, Call, Tensor, Sequence[bool]], *tensors: Any
    ) -> tuple[Tensor | None, ...]:
        passes, call, tape, wanted = settings
        ctx.settings = passes, call, len(wanted)
        ctx.save_for_backward(*map(_private.savable, tensors))
        ctx.set_materialize_grads(False)
        (x, _, _, *params), gradients = tensors[: len(wanted)], tensors[len(wanted) :]
        return tuple(passes.backward(tape, in_memory(gradients), params, x.shape, call, wanted))

    @staticmethod
    @_private.hidden_from_dynamo
    def backward(ctx: Any, *directions: Tensor | None) -> tuple[Tensor | None, ...]:
        """The Hessian is symmetric, so these gradients serve as the inputs' tangents."""
        (passes, call, count), tensors = ctx.settings, ctx.saved_tensors
        needed = _private.needed_now(ctx, tensors)

        def second(*directions: Tensor | None) -> Optionals:
            found, tangents = backward(
                passes,
                call,
                tensors[:count],
                tensors[count:],
                needed[:count],
                in_memory(directions),
            )
            return *found, *(
                t if need else None for t, need in zip(tangents, needed[count:], strict=True)
            )

        return None, *_private.unbatched(second, directions)
