"""What our autograd functions share, and what they cannot do with the gradients that they get."""

from collections.abc import Callable, Sequence
from typing import NoReturn

import torch
from torch import Tensor
from torch.autograd import forward_ad

from . import _private

_unpack_dual: Callable[[Tensor], tuple[Tensor, Tensor | None]] = forward_ad.unpack_dual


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
