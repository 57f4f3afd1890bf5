"""Sums over positions, whose error does not grow with their number.

Adding millions of float32 terms one by one loses percents. Here only short runs are summed in the
array's own type, and their totals in float64.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .. import _cpu, _cupy
from .._arrays import HOST, Array
from ._operations import product

_RUN = 256  # so many equal float32 terms, the worst case, lose a few parts in a million
_CHUNK = 4096  # a product is fast only in long runs, and BLAS mostly keeps partial sums itself


def sum_of_rows(rows: Array) -> Any:
    """`rows.sum(axis=0)`."""
    if len(rows) <= _RUN:
        return rows.sum(axis=0)
    runs, rest = divmod(len(rows), _RUN)
    totals = rows[rest:].reshape(_RUN, runs, rows.shape[1]).sum(axis=0)
    return (totals.sum(axis=0, dtype=np.float64) + rows[:rest].sum(axis=0)).astype(rows.dtype)


def sum_of_outer_products(left: Array, right: Array) -> Array:
    """`left.T @ right`."""
    if len(left) <= _CHUNK:
        return product(left.T, right)
    products = (product(left[chunk].T, right[chunk]) for chunk in _chunks(len(left)))
    total: Array = next(products).astype(np.float64)
    for term in products:
        total += term
    return total.astype(left.dtype, copy=False)


def sums_by_token(rows: Array, tokens: Array, like: Array) -> Array:
    """A table like `like`, whose row for a token is the sum of that token's `rows`."""
    if not _cupy.is_on_gpu(rows):
        dense = HOST.convert(rows, HOST.working_type(rows))
        return _cpu.sums_by_token(dense, tokens, len(like)).astype(like.dtype, copy=False)
    dtype = like.dtype if len(rows) <= _RUN else np.float64
    table = np.zeros_like(like, dtype=dtype)
    np.add.at(table, tokens, rows.astype(dtype, copy=False))
    return table.astype(like.dtype, copy=False)


def _chunks(count: int) -> Iterator[slice]:
    return (slice(start, start + _CHUNK) for start in range(0, count, _CHUNK))
