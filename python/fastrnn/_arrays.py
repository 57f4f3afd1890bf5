"""NumPy's arrays as a device, and what CuPy's have in common with them."""

from abc import abstractmethod
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy import ndarray
from numpy.typing import NDArray

from . import _cpu
from ._device import FLOAT32, FLOAT64, Device, DType

if TYPE_CHECKING:
    from ._call import Extension

type Array = NDArray[Any]  # CuPy's arrays pass for NumPy's


class NumPyLike(Device[Array]):
    """These convert floats to the type that a layer or a loss computes in."""

    @abstractmethod
    def put(self, array: Array, blocking: bool = True) -> Array:
        """An array of the host's, on this device."""

    @abstractmethod
    def address(self, array: Array) -> int: ...

    def has_dense_rows(self, array: Array) -> bool:
        return array.ndim == 0 or array.strides[-1] == array.itemsize

    def dense(self, name: str, value: object, dtype: DType) -> Array:
        """Numbers, C-contiguous."""
        return self.convert(self.real(name, value), dtype)

    def rows(self, name: str, value: object, dtype: DType) -> Array:
        """Numbers, contiguous along the last axis."""
        array = self.real(name, value)
        fits = array.dtype == dtype and self.has_dense_rows(array)
        return array if fits else self.convert(array, dtype)

    def working_type(self, array: Array) -> DType:
        return FLOAT32 if self.kind(array) == "f" and array.itemsize <= 4 else FLOAT64

    def logits_type(self, array: Array) -> DType:
        """A GPU's loss reads 16-bit floats as they are."""
        working = self.working_type(array)
        return array.dtype if working == FLOAT32 and not self.is_host else working


class Host(NumPyLike):
    is_host = True
    extension = cast("Extension", _cpu)
    _NO_GUARD = nullcontext()

    def current(self) -> AbstractContextManager[object]:
        return self._NO_GUARD

    def holding(self, value: object) -> "Host":
        return self

    def array(self, name: str, value: object, expected: str) -> Array:
        array = value if type(value) is ndarray else _as_array(name, value, expected)
        if array.dtype.kind == "V" and np.can_cast(array.dtype, FLOAT32):
            return array.astype(FLOAT32)  # bfloat16 and the other small types of ml_dtypes
        return array

    def kind(self, array: Array) -> str:
        return array.dtype.kind

    def convert(self, array: Array, dtype: DType) -> Array:
        if array.dtype is dtype and array.flags.carray:
            return array
        return np.require(array, dtype, ("C", "A", "E"))

    def put(self, array: Array, blocking: bool = True) -> Array:
        return array

    def address(self, array: Array) -> int:
        return array.ctypes.data

    def has_dense_rows(self, array: Array) -> bool:
        return array.flags.aligned and super().has_dense_rows(array)

    # A small call is over in microseconds, so these two first look for the usual case.

    def dense(self, name: str, value: object, dtype: DType) -> Array:
        if type(value) is ndarray and value.dtype is dtype and value.flags.carray:
            return value
        return super().dense(name, value, dtype)

    def rows(self, name: str, value: object, dtype: DType) -> Array:
        if type(value) is ndarray and value.dtype is dtype and value.flags.carray:
            return value
        return super().rows(name, value, dtype)


HOST = Host()


def _as_array(name: str, value: object, expected: str) -> Array:
    if isinstance(value, ndarray) and np.ma.is_masked(value):
        raise TypeError(f"{name} has masked elements: fill them, and pass lengths or a mask")
    try:
        return np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        kind = ValueError if isinstance(error, ValueError) else TypeError
        raise kind(
            f"{name} must be a rectangular array of {expected}, "
            f"got a {type(value).__name__} that NumPy cannot convert: {error}"
        ) from error


def check_writable(name: str, array: object) -> None:
    if isinstance(array, ndarray) and not array.flags.writeable:  # CuPy's always are
        raise ValueError(f"{name} must be writable, got a read-only array")
