"""Operations on arrays: the extension's where it can read them as they lie, and otherwise NumPy's.

The latter use only what dispatches on the kind of array, so they serve CuPy's too.
"""

from typing import Any

import numpy as np

from .. import _cpu
from .._arrays import Array
from .._device import FLOAT32, FLOAT64


def are_native(*arrays: Array | None, transposed: bool = False) -> bool:
    """Whether they are dense floats of one type on the host, or if allowed, transposes of such."""
    dtype = getattr(arrays[0], "dtype", None)
    for array in arrays:
        if array is None:
            continue
        if type(array) is not np.ndarray or array.dtype != dtype or array.ndim > 3:
            return False
        flags = array.flags
        if not (flags.aligned and (flags.c_contiguous or (transposed and flags.f_contiguous))):
            return False
    return bool(dtype in (FLOAT32, FLOAT64))


def copy(x: Array, dtype: np.dtype[Any]) -> Array:
    return _cpu.copy(x) if x.dtype == dtype and are_native(x) else x.astype(dtype, order="C")


def product(left: Array, right: Array, bias: Array | None = None) -> Array:
    """`left @ right + bias`, of matrices."""
    if are_native(left, right, bias, transposed=True) and (
        bias is None or bias.shape == right.shape[1:]
    ):
        return _cpu.product(left, right, bias)
    result: Array = left @ right
    if bias is not None:
        result += bias
    return result


def look_up(table: Array, tokens: Array) -> Array:
    if are_native(table) and table.ndim == 2:
        return _cpu.look_up(table, tokens.reshape(-1)).reshape(*tokens.shape, table.shape[1])
    return table.take(tokens, axis=0)


def sum_of_squares(x: Array) -> Any:
    """In float64: exploding gradients would overflow float32 squares."""
    return _cpu.sum_of_squares(x) if are_native(x) else np.square(x, dtype=np.float64).sum()


def scale(x: Array, factor: Any) -> None:
    if not are_native(x):
        x *= factor.astype(x.dtype)
    elif factor != 1:
        _cpu.scale(x, factor)


def update(
    param: Array,
    grad: Array,
    mean_square: Array,
    mean: Array | None,
    decay: float,
    momentum: float,
    eps: float,
    rate: float,
) -> None:
    """Adam's step or, without a `mean`, RMSProp's. `mean` lacks the factor 1 - momentum."""
    if are_native(param, grad, mean_square, mean):
        return _cpu.update(param, grad, mean_square, mean, decay, momentum, eps, rate)
    change = np.square(grad, out=np.empty_like(grad))
    change *= 1 - decay
    mean_square *= decay
    mean_square += change
    np.sqrt(mean_square, out=change)
    change += eps
    if mean is not None:
        mean *= momentum
        mean += grad
    np.divide(grad if mean is None else mean, change, out=change)
    change *= rate
    param -= change
