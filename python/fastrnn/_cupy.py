"""CuPy's GPUs as devices, and the choice between them and the host."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, TypeGuard

import numpy as np

from . import _gpu
from ._arrays import HOST, Array, NumPyLike
from ._device import DType

if TYPE_CHECKING:
    from ._call import Extension


def is_on_gpu(value: object) -> TypeGuard[Any]:
    cupy = sys.modules.get("cupy")
    return cupy is not None and isinstance(value, cupy.ndarray)


def to_host[T](value: T) -> T:
    """This waits for the device."""
    if not is_on_gpu(value):
        return value
    with device_of(value).current():  # `get` waits for the current device's stream
        on_host: T = value.get()
        return on_host


def device_of(value: object) -> NumPyLike:
    return Gpu(value.device.id) if type(value) is not np.ndarray and is_on_gpu(value) else HOST


def device_named(name: str) -> NumPyLike:
    """`name` has passed `_options.device`. Plain "cuda" is CuPy's current device."""
    if name == "cpu":
        return HOST
    count = _gpu.extension().device_count()
    try:
        cupy = importlib.import_module("cupy")
    except ImportError as error:
        raise RuntimeError(
            f"device={name!r} keeps its arrays in CuPy: pip install cupy-cuda13x, or "
            "cupy-cuda12x for CUDA 12"
        ) from error
    ordinal = cupy.cuda.Device().id if name == "cuda" else int(name.removeprefix("cuda:"))
    if ordinal >= count:
        raise ValueError(f"device must be one of the {count} GPUs from 'cuda:0', got {name!r}")
    return Gpu(ordinal)


class Gpu(NumPyLike):
    """No method but `put` waits for it."""

    is_host = False

    def __init__(self, ordinal: int) -> None:
        self.cupy, self.ordinal = sys.modules["cupy"], ordinal

    @property
    def extension(self) -> "Extension":
        return _gpu.extension()

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Like `with cupy.cuda.Device(ordinal)`, but it does not go back to an unused GPU.

        Each thread starts on GPU 0, and selecting that would create a context there.
        """
        runtime = self.cupy.cuda.runtime
        previous = runtime.getDevice()
        runtime.setDevice(self.ordinal)
        try:
            yield
        finally:
            if previous != self.ordinal and _gpu.extension().has_context(previous):
                runtime.setDevice(previous)

    def holding(self, value: object) -> NumPyLike:
        return self if is_on_gpu(value) else HOST

    def array(self, name: str, value: object, expected: str) -> Array:
        if not is_on_gpu(value):
            kind = f"{type(value).__module__}.{type(value).__name__}".removeprefix("builtins.")
            raise TypeError(f"{name} must be a CuPy array on cuda:{self.ordinal}, got {kind}")
        if value.device.id != self.ordinal:
            raise ValueError(f"{name} must be on cuda:{self.ordinal}, got cuda:{value.device.id}")
        array: Array = value
        return array

    def kind(self, array: Array) -> str:
        return "f" if array.dtype.type.__name__ == "bfloat16" else array.dtype.kind

    def convert(self, array: Array, dtype: DType) -> Array:
        if array.dtype == dtype and array.flags.c_contiguous:
            return array
        with self.current():
            return array.astype(dtype, order="C")

    def put(self, array: Array, blocking: bool = True) -> Array:
        with self.current():
            on_gpu: Array = self.cupy.asarray(array, order="C", blocking=blocking)
            return on_gpu

    def address(self, array: Any) -> int:
        return int(array.data.ptr)

    def is_capturing(self) -> bool:
        return bool(self.cupy.cuda.get_current_stream().is_capturing())

    # What the extension asks for.

    def stream(self) -> int:
        return int(self.cupy.cuda.get_current_stream().ptr)

    def empty(self, shape: tuple[int, ...], dtype: str) -> object:
        return self.cupy.empty(shape, dtype)

    def to_dlpack(self, value: object) -> object:
        # The kernels run on CuPy's own stream, so -1 asks it to order nothing.
        return value.__dlpack__(stream=-1) if is_on_gpu(value) else None
