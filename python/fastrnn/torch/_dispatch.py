"""When a call must be visible to PyTorch as an operator.

Eager calls go straight to the extension: the dispatcher costs more than a small layer does.
"""

import torch
from torch import Tensor

from . import _private
from ._backend import can_run_on

PLAIN_TYPES = Tensor, torch.nn.Parameter
_PLAIN_OR_NONE = frozenset([*PLAIN_TYPES, type(None)])


def is_captured() -> bool:
    return torch.compiler.is_compiling() or _private.is_tracing()


def is_transformed() -> bool:
    """Whether torch.func or forward-mode differentiation is at work."""
    return _private.in_torch_func() or _private.in_forward_mode()


def is_eager(tensor: Tensor) -> bool:
    """Whether a call on it can run at once, with nothing in PyTorch that would want to see it."""
    return is_uncaptured(tensor) and not is_transformed()


def is_uncaptured(tensor: Tensor) -> bool:
    """The same, but for `is_transformed`."""
    return type(tensor) in PLAIN_TYPES and not (
        tensor.is_meta or is_captured() or _private.in_dispatch_mode()
    )


def are_plain(*tensors: object) -> bool:
    return _PLAIN_OR_NONE.issuperset(map(type, tensors))


def needs_torch_nn(tensor: Tensor, *others: Tensor | None) -> bool:
    """Whether a call on it would fail, or go uncounted, with our operators."""
    if is_transformed() or not (tensor.is_cpu or tensor.is_meta or can_run_on(tensor.device)):
        return True
    if is_captured():
        return torch.onnx.is_in_onnx_export()
    return _private.is_counting_flops() or (is_eager(tensor) and not are_plain(*others))


def has_memory(tensor: Tensor) -> bool:
    """Whether it is a plain tensor with values, which no compiler is tracing."""
    return type(tensor) in PLAIN_TYPES and not tensor.is_meta and not torch.compiler.is_compiling()
