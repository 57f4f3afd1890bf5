"""A GPU for PyTorch on host memory. It is called "cpu:1", and its tensors have marked storage.

As on a real one, they say where they are, and refuse to mix with the host's.
"""

import contextlib

import pytest
import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fastrnn.torch import _aten, _backend, _passes, _private, _sweeps

from . import dlpack
from .library import controls, extension

DEVICE = torch.device("cpu", 1)
_KERNEL = torch.DispatchKeySet(torch.DispatchKey.CPU)
_REAL = torch._C.TensorBase


def _is_on_device(tensor):
    has_storage = type(tensor) in (Tensor, torch.nn.Parameter) and torch._C._has_storage(tensor)
    return has_storage and hasattr(tensor.untyped_storage(), "is_on_device")


def _tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


class _Placement(TorchDispatchMode):
    """Results go where the operands are. Of the host's tensors, only scalars may join in."""

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def __torch_dispatch__(self, operator, types, arguments=(), options=None):
        options = options or {}
        if operator.namespace == "fastrnn" and not types:
            with self:  # what they do inside is checked instead
                return operator.redispatch(_KERNEL, *arguments, **options)
        is_copy = operator is torch.ops.aten.copy_.default
        operands = [] if is_copy else _tensors([arguments, options])
        on_device = any(map(_is_on_device, operands))
        if on_device and any(operand.dim() and operand.is_cpu for operand in operands):
            raise RuntimeError(f"{operator} expected all tensors to be on the same device")
        results = operator(*arguments, **options)
        if on_device or options.get("device") == DEVICE:
            for result in _tensors(results):
                if not result.is_meta:
                    result.untyped_storage().is_on_device = True
        return results


def _to_host(tensor):
    return torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)


def _to_dlpack(tensor):
    capsule = torch.utils.dlpack.to_dlpack(tensor)
    if _is_on_device(tensor):
        dlpack.move_to_gpu(capsule, DEVICE.index)
    return capsule


def _current():
    return controls().emulator_get_device()


def _empty(shape, strides, dtype):
    assert _current() == DEVICE.index
    return torch.empty_strided(shape, strides, dtype=dtype, device=DEVICE)


def _select(ordinal):
    previous = _current()
    controls().emulator_set_device(ordinal)
    return previous


def _select_if_used(ordinal):
    return _select(ordinal) if extension().has_context(ordinal) else None


@contextlib.contextmanager
def device():
    """Inside, `tensor.to(DEVICE)` works."""

    def where(tensor):
        return DEVICE if _is_on_device(tensor) else _REAL.device.__get__(tensor)

    with pytest.MonkeyPatch.context() as patch, _Placement():
        patch.setattr(Tensor, "device", property(where))
        patch.setattr(Tensor, "is_cpu", property(lambda t: where(t) == torch.device("cpu")))
        patch.setattr(Tensor, "cpu", _to_host)
        patch.setattr(torch.cuda, "_exchange_device", _select)
        patch.setattr(torch.cuda, "_maybe_exchange_device", _select_if_used)
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda ordinal: 0, raising=False)
        patch.setattr(torch._C, "_cuda_getDevice", _current, raising=False)
        patch.setattr(_private, "empty_on_current_gpu", _empty)
        # The mode above must not keep eager calls from their usual path.
        patch.setattr(_private, "in_dispatch_mode", lambda: False)
        yield


def _forget_layers():
    for cached in (_passes.layer_of, _aten._layer, _sweeps._native, _backend._has_cuda):
        cached.cache_clear()


@contextlib.contextmanager
def cuda_backend():
    """Inside, fastrnn takes the device's type for CUDA."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(_backend._KINDS, DEVICE.type, _backend.Cuda)
        patch.setattr(_backend.Cuda, "to_dlpack", staticmethod(_to_dlpack))
        _forget_layers()
        try:
            yield
        finally:
            _forget_layers()
