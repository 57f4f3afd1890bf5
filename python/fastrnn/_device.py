"""The one protocol for array libraries, and the rules for arrays, which hold for them all.

A device is a library and where its arrays are: NumPy's host, one of CuPy's GPUs, or one of
PyTorch's devices. An array that already fits is never copied. Shapes and ranges are the extension's
to check. It takes the device as its last argument, and `_cpu.pyi` and `_cuda.pyi` say what it asks.
"""

from abc import abstractmethod
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from torch import Tensor

    from ._call import Criterion, Extension

type DType = np.dtype[Any]
A = TypeVar("A", NDArray[Any], "Tensor")

FLOAT32, FLOAT64 = np.dtype(np.float32), np.dtype(np.float64)
INT64, BOOL = np.dtype(np.int64), np.dtype(bool)


class Device(Protocol[A]):
    is_host: bool

    @property
    @abstractmethod
    def extension(self) -> "Extension":
        """The module with this device's kernels."""

    @abstractmethod
    def current(self) -> AbstractContextManager[object]:
        """The guard inside which the extension is called, and arrays are computed."""

    @abstractmethod
    def holding(self, value: object) -> "Device[A]":
        """The host if `value` is there, and otherwise this device."""

    @abstractmethod
    def array(self, name: str, value: object, expected: str) -> A:
        """`value` as an array on this device, or an error that names it."""

    @abstractmethod
    def kind(self, array: A) -> str:
        """NumPy's letter for the kind of its type."""

    @abstractmethod
    def convert(self, array: A, dtype: DType) -> A:
        """C-contiguous, and of that type."""

    def real(
        self, name: str, value: object, kinds: str = "biuf", expected: str = "real numbers"
    ) -> A:
        """`value` as an array of its own type, which must be of one of `kinds`."""
        array = self.array(name, value, expected)
        if self.kind(array) not in kinds and 0 not in array.shape:  # an empty list has no type
            found = "None" if value is None else str(array.dtype).removeprefix("torch.")
            raise TypeError(f"{name} must hold {expected}, got {found}")
        return array

    # What these three take may stay on the host, where its values are checked.

    def integers(self, name: str, value: object) -> A:
        device = self.holding(value)
        array = device.real(name, value, "iu", "integers")
        signed = device.convert(array, INT64)
        if signed is array or array.itemsize < 8 or device.kind(array) != "u":
            return signed
        with device.current():  # a value that wrapped round could pass for ignore_index
            return device.convert((signed | signed >> 63) & (2**63 - 1), INT64)

    def booleans(self, name: str, value: object) -> A:
        device = self.holding(value)
        array = device.real(name, value, expected="booleans or 0/1")
        if device.kind(array) == "b":
            return array
        if device.is_host and ((array != 0) & (array != 1)).any():
            other = next(number for number in array.ravel().tolist() if number not in (0, 1))
            raise ValueError(f"{name} must hold booleans or 0/1, got {other}")
        return device.convert(array, BOOL)

    def factors(self, name: str, value: object) -> A:
        device = self.holding(value)
        return device.convert(device.real(name, value), FLOAT64)

    def criterion(
        self,
        targets: object,
        weights: object,
        lengths: object,
        dloss: object,
        options: tuple[int, float, bool, str],
    ) -> "Criterion":
        return (
            self.integers("targets", targets),
            None if weights is None else self.factors("weights", weights),
            None if lengths is None else self.integers("lengths", lengths),
            None if dloss is None else self.factors("dloss", dloss),
            *options,
        )
