"""PyTorch's devices: which extension runs, and how tensors reach it and come back."""

import contextlib
import functools
import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, ClassVar, cast

import torch
from torch import Tensor

from .. import _cpu, _gpu
from .._device import BOOL, FLOAT64, INT64, Device, DType
from .._options import PRECISIONS
from . import _private

if TYPE_CHECKING:
    from .._call import Extension

_TYPES = {INT64: torch.int64, FLOAT64: torch.float64, BOOL: torch.bool}
_ROUNDINGS = {torch.bfloat16: "bf16", torch.float16: "tf32"}  # TF32 has the mantissa of float16


class Backend(Device[Tensor]):
    """Floats reach the extension in their own type."""

    switches: ClassVar[str]  # PyTorch's name for the library whose precision settings apply
    reads_half_logits: ClassVar[bool]

    def __init__(self, device: torch.device) -> None:
        self.device = device

    @abstractmethod
    def running(self, name: str) -> AbstractContextManager[object]:
        """The guard around a call of the extension, which the profiler shows by that name."""

    @classmethod
    def precision(
        cls, dtype: torch.dtype, chosen: str | None = None, operation: str = "rnn"
    ) -> str:
        """How far the operands of products may be rounded: as chosen, or as PyTorch allows."""
        if chosen is not None and dtype is not torch.float64:
            return chosen
        if dtype is torch.float32:
            switch = _private.fp32_precision(cls.switches, operation)
            return switch if switch in PRECISIONS else "highest"
        return _ROUNDINGS.get(dtype, "highest")

    def holding(self, value: object) -> "Backend":
        return CPU if isinstance(value, Tensor) and value.is_cpu else self

    def array(self, name: str, value: object, expected: str = "") -> Tensor:
        tensor: Tensor = value  # type: ignore[assignment]  # the public functions see to that
        if not (tensor.is_cpu if self.is_host else tensor.device == self.device):
            raise ValueError(
                f"{name} must be on the input's device ({self.device}), got {tensor.device}"
            )
        return tensor.resolve_neg() if tensor.is_neg() else tensor  # a lazy minus sign

    def kind(self, array: Tensor) -> str:
        dtype = array.dtype
        if dtype.is_floating_point or dtype.is_complex:
            return "c" if dtype.is_complex else "f"
        return "b" if dtype is torch.bool else "i" if dtype.is_signed else "u"

    def convert(self, array: Tensor, dtype: DType) -> Tensor:
        wanted = _TYPES[dtype]
        return (array if array.dtype is wanted else array.to(wanted)).contiguous()

    def dense(self, name: str, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.array(name, *dense([tensor]))

    def rows(self, name: str, tensor: Tensor) -> Tensor:
        return self.array(name, rows(tensor))


class Cpu(Backend):
    is_host, switches, reads_half_logits = True, "mkldnn", False
    extension = cast("Extension", _cpu)
    array_type = Tensor
    running = staticmethod(_private.profiled)  # type: ignore[assignment]

    def current(self) -> AbstractContextManager[object]:
        return contextlib.nullcontext()


CPU = Cpu(torch.device("cpu"))


class Cuda(Backend):
    """One GPU."""

    is_host, switches, reads_half_logits = False, "cuda", True
    to_dlpack = staticmethod(_private.to_dlpack)

    @property
    def extension(self) -> "Extension":
        return _gpu.extension()

    @property
    def ordinal(self) -> int:
        return self.device.index

    def current(self) -> AbstractContextManager[object]:
        # PyTorch's guard goes back to the previous GPU without creating a context there.
        guard: AbstractContextManager[object] = torch.cuda.device(self.ordinal)
        return guard

    def running(self, name: str) -> AbstractContextManager[object]:
        is_current = _private.current_gpu() == self.ordinal  # the guard costs as much as a launch
        return _private.profiled(name) if is_current else self._guarded(name)

    @contextlib.contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        with _private.profiled(name), self.current():
            yield

    def stream(self) -> int:
        return _private.cuda_stream(self.ordinal)

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return _private.empty_on_current_gpu(shape, _strides(shape), getattr(torch, dtype))


@functools.lru_cache(maxsize=1024)
def _strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))


_KINDS: dict[str, type[Cpu] | type[Cuda]] = {"cpu": Cpu, "meta": Cpu, "cuda": Cuda}


def kind_of(device: torch.device) -> type[Cpu] | type[Cuda]:
    if (kind := _KINDS.get(device.type)) is None:
        raise NotImplementedError(
            f"fastrnn.torch runs on the CPU and on CUDA, got a tensor on {device}"
        )
    return kind


@_private.constant_to_dynamo
def can_run_on(device: torch.device) -> bool:
    return (kind := _KINDS.get(device.type)) is not None and (kind.is_host or _has_cuda())


@functools.cache
def _has_cuda() -> bool:
    try:
        _gpu.extension()
    except RuntimeError:
        return False
    return True


def backend_of(device: torch.device) -> Backend:
    return kind_of(device)(device)


# A view may carry a minus sign that has not been applied to its memory.


def dense(tensors: Sequence[Tensor | None]) -> tuple[Any, ...]:
    for tensor in tensors:
        if tensor is not None and (not tensor.is_contiguous() or tensor.is_neg()):
            return tuple([t if t is None else t.resolve_neg().contiguous() for t in tensors])
    return tuple(tensors)


def rows(tensor: Tensor) -> Tensor:
    """Only the last axis has to be contiguous."""
    usable = (tensor.is_contiguous() or tensor.stride(-1) == 1) and not tensor.is_neg()
    return tensor if usable else tensor.resolve_neg().contiguous()
