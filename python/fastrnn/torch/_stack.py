"""The operator that captured graphs hold in the place of a module."""

import torch
from torch import Tensor

from .._call import Call
from ._autograd import Recurrence
from ._backend import kind_of
from ._dispatch import has_memory
from ._gradients import needs_autograd
from ._operators import composite
from ._passes import Operators


@composite
def stack(
    x: Tensor,
    h: Tensor | None,
    c: Tensor | None,
    params: list[Tensor],
    lengths: Tensor | None,
    mask: Tensor | None,
    reset: Tensor | None,
    seed: Tensor | None,
    spec: str,
    rates: list[float],
    return_sequences: bool,
    return_cells: bool,
    dtype: torch.dtype,
    batch_sizes: Tensor | None = None,
    order: Tensor | None = None,
) -> list[Tensor]:
    """Return y, h and, for an LSTM, c and perhaps the cells, all of type `dtype`."""
    if batch_sizes is not None and order is None and not has_memory(x):
        order = torch.arange(batch_sizes[0].item())  # its shape is what the results' shapes need
    passes = Operators(spec, dtype, kind_of(x.device).precision(dtype), rates)
    taped = needs_autograd(x, h, c, *params)
    # A compiler must know the size of a tape from shapes alone.
    flags = return_sequences, return_cells, seed is not None, taped, not has_memory(x)
    call = Call(lengths, mask, reset, batch_sizes, order, (), *flags, 0, seed)
    if not taped:
        return list(passes.forward(x, h, c, params, call)[0])
    settings = passes, call, None
    return list(Recurrence.apply(settings, None, x, h, c, *params))  # type: ignore[no-untyped-call]
