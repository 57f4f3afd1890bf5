"""What a layer's own two passes lack, by its sweeps: further derivatives, and torch.func."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._call import Call
from .._scan.layers import Arguments, Layers
from . import _private, _sweeps
from ._arguments import working_type
from ._dispatch import in_memory, spread
from ._layer import Optionals, Passes, Tensors


def forward(passes: Passes, call: Any, *both: Sequence[Any]) -> list[Tensors]:
    """`Passes.forward`'s results from x, h, c and the parameters; and perhaps their tangents'."""
    layer, dtype = passes.description, working_type(passes.dtype)
    widths = (layer.proj_size or layer.hidden_size, layer.hidden_size)[: 1 + (layer.cell == "lstm")]

    def arguments(tensors: Sequence[Any]) -> Arguments:
        x, h, c, *params = (t if t is None else t.to(dtype) for t in tensors)
        if passes.single_step:
            x = x if x is None else x.unsqueeze(int(not layer.time_major))
            h, c = (part if part is None else part[None] for part in (h, c))
        return Arguments(x, [h, c][: len(widths)], params)

    (x, given, params), *tangents = map(arguments, both)
    batch = x.shape[layer.time_major] if call.batch_sizes is None else int(call.batch_sizes[0])
    states = []
    for state, width in zip(given, widths, strict=True):
        shape = layer.num_layers * (1 + layer.bidirectional), batch, width
        if state is not None and state.shape != shape:
            raise ValueError(f"state must have shape {shape}, got {tuple(state.shape)}")
        states.append(x.new_zeros(shape) if state is None else state)

    options = passes.precision, call.training, call.return_sequences, call.return_cells
    layers = Layers(torch, functools.partial(_sweeps.run, call=call), layer, *options)
    return [
        [
            t.to(passes.dtype)
            for t in ([state[0] for state in own[1:]] if passes.single_step else own)
        ]
        for own in layers(Arguments(x, states, params), *tangents)
    ]


def backward(
    passes: Passes,
    call: Call,
    inputs: Optionals,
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
            for t, is_wanted in zip(inputs, wanted, strict=True)  # type: ignore[union-attr]
        ]
        results = forward(passes, call, own, *[tangents] * (tangents is not None))[-1]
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
