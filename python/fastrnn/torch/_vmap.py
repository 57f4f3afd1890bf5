"""`torch.vmap` over a sweep's passes."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._layer import Tensors


def mapped(
    function: Callable[..., Tensors],
    tensors: Sequence[Any],
    axes: Sequence[int | None],
    rows: Sequence[int | None],
    result_rows: Sequence[int | None],
) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """Examples become more rows if only rows differ between them, and otherwise take turns.

    `axes` are the mapped ones, and `rows` and `result_rows` the batch axes, where there are any.
    Returns the results and their mapped axes.
    """
    tensors = [t if a is None else t.movedim(a, 0) for t, a in zip(tensors, axes, strict=True)]
    differing = [i for i, axis in enumerate(axes) if axis is not None]
    count = len(tensors[differing[0]])
    if None in (*result_rows, *(rows[i] for i in differing)):
        examples = (
            [t[k] if i in differing else t for i, t in enumerate(tensors)] for k in range(count)
        )
        turns = [function(*example) for example in examples]
        return tuple(map(torch.stack, zip(*turns, strict=True))), (0,) * len(result_rows)

    def folded(tensor: Tensor | None, axis: int | None, row: int | None) -> Tensor | None:
        if tensor is None or row is None:
            return tensor
        each = tensor.expand(count, *tensor.shape) if axis is None else tensor
        return each.movedim(0, row).flatten(row, row + 1)

    results: Sequence[Any] = function(*map(folded, tensors, axes, rows))
    pairs = zip(results, result_rows, strict=True)
    return tuple(result.unflatten(row, (count, -1)) for result, row in pairs), tuple(result_rows)
