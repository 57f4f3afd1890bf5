"""A layer's passes as PyTorch's operators, and the shapes that they return.

Stored graphs hold these operators, so their schemas only grow, by arguments with defaults. `rates`
are those of `_spec.RATES`, and a `seed` makes the call draw their masks. `dtype` is that of the
results and the tape. With `batch_sizes`, x and all like it are a PackedSequence's data.
"""

import functools
import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _cpu
from .._call import Call, Shapes
from ._gradients import spread
from ._layer import Layer, Optionals, Tensors
from ._operators import kernel
from ._spec import description_of


@functools.lru_cache(maxsize=1024)
def layer_of(
    spec: str, dtype: torch.dtype, device: torch.device, precision: str, *rates: float
) -> Layer:
    return Layer(description_of(spec, rates), device, dtype, precision, dtype is not torch.float64)


class Operators:
    """`Passes` that PyTorch can see."""

    single_step = False

    def __init__(self, spec: str, dtype: torch.dtype, precision: str, rates: list[float]) -> None:
        self.description = description_of(spec, rates)
        self.precision = precision
        self.settings, self.dtype = (spec, precision, rates), dtype

    def forward(
        self, x: Tensor, h: Tensor | None, c: Tensor | None, params: Tensors, call: Call
    ) -> tuple[tuple[Tensor, ...], Tensor | None]:
        steps = call.lengths, call.mask, call.reset, call.seed_offset
        returns = call.return_sequences, call.return_cells, call.keep_tape
        layout = call.batch_sizes, call.order, self.dtype, call.dense_tape
        results = _forward(x, [h, c], list(params), *steps, *self.settings, *returns, *layout)
        tape = results.pop() if call.keep_tape else None
        return tuple(results), tape

    def backward(
        self,
        tape: Tensor,
        gradients: Optionals,
        params: Tensors,
        x_shape: Sequence[int],
        call: Call,
        wanted: Sequence[bool],
    ) -> Optionals:
        dy, dh, dc, dcells, *_ = *gradients, None, None
        settings = call.seed_offset, *self.settings, call.return_sequences, x_shape, wanted
        layout = call.batch_sizes, call.order, self.dtype, call.lengths
        return spread(_backward(tape, dy, [dh, dc], dcells, params, *settings, *layout), wanted)


def param_shapes(spec: str) -> Shapes:
    """In the order that the passes take them. Raises if the options do not go together."""
    return _cpu.Layer(**description_of(spec).native).param_shapes()


def stack_forward(
    x: Tensor,
    state: list[Tensor | None],
    params: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    spec: str,
    precision: str,
    rates: list[float],
    return_sequences: bool,
    return_cells: bool,
    keep_tape: bool,
    batch_sizes: Tensor | None = None,
    order: Tensor | None = None,
    dtype: torch.dtype | None = None,
    dense_tape: bool = True,
) -> list[Tensor]:
    """Return y, h, then c, the cells and the tape if there are any.

    Only `stack_backward` can read a tape: the bytes that it does not need are never written. The
    size of a dense one follows from the shape of x. Another may leave the padding out.
    """
    layer = layer_of(spec, dtype or x.dtype, x.device, precision, *rates)
    flags = return_sequences, return_cells, seed is not None, keep_tape, dense_tape and keep_tape
    call = Call(lengths, mask, reset, batch_sizes, order, (), *flags, 0, seed)
    results, tape = layer.forward(x, state[0], state[1], params, call)
    return list(results) if tape is None else [*results, tape]


def stack_backward(
    tape: Tensor,
    dy: Tensor | None,
    dstate: list[Tensor | None],
    dcells: Tensor | None,
    params: list[Tensor],
    seed: Tensor | None,
    spec: str,
    precision: str,
    rates: list[float],
    return_sequences: bool,
    x_shape: list[int],
    wanted: list[bool],
    batch_sizes: Tensor | None = None,
    order: Tensor | None = None,
    dtype: torch.dtype | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    """Return the gradients that are `wanted` among those of x, h, c and each parameter.

    `lengths` are those of a forward pass whose tape is not dense.
    """
    layer = layer_of(spec, dtype or params[0].dtype, tape.device, precision, *rates)
    flags = return_sequences, dcells is not None, seed is not None
    call = Call(lengths, None, None, batch_sizes, order, (), *flags, seed_offset=seed)
    gradients = [dy, *dstate[: 1 + layer.has_two_states], *([] if dcells is None else [dcells])]
    grads = layer.backward(tape, gradients, params, tuple(x_shape), call, wanted)
    return [grad for grad in grads if grad is not None]


class _Sizes:
    """Of a call's results, for tensors without values."""

    def __init__(self, spec: str, x_shape: Sequence[int], order: Tensor | None) -> None:
        """A packed batch must have an `order`: only that tells its number of rows."""
        description = description_of(spec)
        directions = 1 + description.bidirectional
        widths = _cpu.Layer(**description.native).state_widths().values()
        self.batch = x_shape[description.time_major] if order is None else order.shape[0]
        self.states = [(description.num_layers * directions, self.batch, w) for w in widths]
        self.sequences = [(*x_shape[:-1], directions * width) for width in widths]


def _fake_forward(
    x: Tensor,
    state: list[Tensor | None],
    params: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    spec: str,
    precision: str,
    rates: list[float],
    return_sequences: bool,
    return_cells: bool,
    keep_tape: bool,
    batch_sizes: Tensor | None = None,
    order: Tensor | None = None,
    dtype: torch.dtype | None = None,
    dense_tape: bool = True,
) -> list[Tensor]:
    sizes = _Sizes(spec, x.shape, order)
    y = sizes.sequences[0] if return_sequences else (sizes.batch, sizes.sequences[0][-1])
    shapes = y, *sizes.states, *sizes.sequences[1 : 1 + return_cells]
    results = [x.new_empty(shape, dtype=dtype) for shape in shapes]
    if keep_tape:
        native = layer_of(spec, dtype or x.dtype, x.device, precision, *rates).native
        fixed, per_row, per_position = native.tape_size(seed is not None)
        size: int | torch.SymInt = (
            fixed + per_row * sizes.batch + per_position * math.prod(x.shape[:-1])
        )
        if not dense_tape and (lengths is not None or mask is not None):
            size = torch.library.get_ctx().new_dynamic_size()
        results.append(x.new_empty(size, dtype=torch.uint8))
    return results


def _fake_backward(
    tape: Tensor,
    dy: Tensor | None,
    dstate: list[Tensor | None],
    dcells: Tensor | None,
    params: list[Tensor],
    seed: Tensor | None,
    spec: str,
    precision: str,
    rates: list[float],
    return_sequences: bool,
    x_shape: list[int],
    wanted: list[bool],
    batch_sizes: Tensor | None = None,
    order: Tensor | None = None,
    dtype: torch.dtype | None = None,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    states = _Sizes(spec, x_shape, order).states
    inputs = [params[0].new_empty(s, dtype=dtype) for s in (x_shape, states[0], states[-1])]
    return [*itertools.compress([*inputs, *(p.new_empty(p.shape) for p in params)], wanted)]


_forward = kernel(stack_forward, _fake_forward)
_backward = kernel(stack_backward, _fake_backward)
