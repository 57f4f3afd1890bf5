"""When a call must be visible to PyTorch as an operator, and what autograd cannot do with it.

Eager calls go straight to the extension: the dispatcher costs more than a small layer does.
"""

from collections.abc import Callable, Sequence
from typing import NoReturn, cast

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _private
from ._backend import can_run_on

_PLAIN = Tensor, torch.nn.Parameter
_PLAIN_OR_NONE = frozenset([*_PLAIN, type(None)])
_unpack_dual: Callable[[Tensor], tuple[Tensor, Tensor | None]] = forward_ad.unpack_dual
_LIBRARY = torch.library.Library("fastrnn", "FRAGMENT")  # type: ignore[no-untyped-call]


def composite[R](function: Callable[..., R]) -> Callable[..., R]:
    """Register a differentiable function as the operator that captured graphs hold.

    It decomposes when autograd runs, and only then learns whether a backward pass will follow.
    """
    name = function.__name__
    torch.library.define(
        f"fastrnn::{name}", torch.library.infer_schema(function, mutates_args=()), lib=_LIBRARY
    )
    torch.library.impl(f"fastrnn::{name}", "CompositeImplicitAutograd", function, lib=_LIBRARY)
    operator: Callable[..., R] = getattr(torch.ops.fastrnn, name).default

    def call(*arguments: object) -> R:
        if _private.in_torch_func():
            raise unsupported("torch.func's transforms, such as vmap")
        return operator(*arguments) if is_captured() else function(*arguments)

    return call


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
    return type(tensor) in _PLAIN and not (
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
    return type(tensor) in _PLAIN and not tensor.is_meta and not torch.compiler.is_compiling()


def kernel[R](function: Callable[..., R], fake: Callable[..., R]) -> Callable[..., R]:
    """Register a call of the extension as an operator. Its first argument is a tensor."""
    operator = torch.library.custom_op(f"fastrnn::{function.__name__}", function, mutates_args=())
    operator.register_fake(fake)

    def call(*arguments: object) -> R:
        if has_memory(cast(Tensor, arguments[0])) and not _private.in_dispatch_mode():
            return function(*arguments)
        result: R = operator(*arguments)
        return result

    return call


def needs_autograd(*tensors: Tensor | None) -> bool:
    # Forward-mode inputs look like any others: `Differentiable` tells them apart.
    return _private.in_forward_mode() or (
        torch.is_grad_enabled() and _private.any_requires_grad(*tensors)
    )


class Differentiable(torch.autograd.Function):
    """A function with a first derivative in reverse mode, and no other."""

    @staticmethod
    def jvp(ctx: object, *tangents: object) -> NoReturn:
        raise unsupported("forward-mode differentiation")


def beyond_the_kernels(gradients: Sequence[Tensor | None], eager: bool = False) -> str | None:
    """What, if anything, they cannot do about the backward pass that received these."""
    # `once_differentiable` would let a gradient penalty count as a constant, without a word.
    if torch.is_grad_enabled():
        return "double backward (create_graph=True)"
    return _unusual(gradients, eager)


def are_usual(gradients: Sequence[Tensor | None]) -> bool:
    return not (_private.in_torch_func() or _unusual(gradients, True))


def _unusual(gradients: Sequence[Tensor | None], eager: bool) -> str | None:
    for gradient in () if torch.compiler.is_compiling() else gradients:
        if gradient is None:
            continue
        if not _private.has_storage(gradient) or (eager and type(gradient) is not Tensor):
            return "batched or sparse upstream gradients"
        if _private.in_forward_mode() and _unpack_dual(gradient)[1] is not None:
            return "forward-mode differentiation"
    return None


def primal_of(tensor: Tensor) -> Tensor:
    return _unpack_dual(tensor)[0] if tensor.is_floating_point() else tensor


def in_memory(gradients: Sequence[Tensor | None]) -> Sequence[Tensor | None]:
    """Some of PyTorch's derivatives are zeros without memory."""
    for gradient in () if torch.compiler.is_compiling() else gradients:
        if gradient is not None and _private.is_zero_tensor(gradient):
            return [g if g is None else torch.empty_like(g).copy_(g) for g in gradients]
    return gradients


def spread(gradients: Sequence[Tensor | None], needed: Sequence[bool]) -> tuple[Tensor | None, ...]:
    """What `backward` returns: the gradients, with None for each input that needs none."""
    remaining = iter(gradients)
    return tuple([next(remaining) if need else None for need in needed])


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(
        f"fastrnn.torch does not support {what} in its losses, nor in a captured graph: "
        "use torch.nn's own loss or module"
    )
