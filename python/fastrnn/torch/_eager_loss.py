"""The commonest loss, with little around it: one number, from logits on the CPU, in eager mode.

The gradient is formed with the loss, and kept in place of the logits, as PyTorch keeps their log.
"""

from typing import Any

import torch
from torch import Tensor

from .._call import Criterion
from . import _private
from ._backend import CPU
from ._dispatch import is_eager
from ._gradients import Differentiable, beyond_the_kernels, unsupported

_TYPES = torch.float32, torch.float64  # a float32 gradient would be twice the size of half logits


def takes(logits: Tensor) -> bool:
    return (
        is_eager(logits)
        and logits.is_cpu
        and logits.dtype in _TYPES
        and logits.layout is torch.strided
        and not (logits.is_nested or logits.is_neg())
    )


@_private.hidden_from_dynamo
def loss(logits: Tensor, criterion: Criterion) -> Tensor:
    """The reduction must be "mean" or "sum"."""
    with CPU.running("fastrnn::cross_entropy"):
        if logits.requires_grad and torch.is_grad_enabled():
            return _apply(logits, criterion)  # type: ignore[no-any-return]
        return CPU.extension.loss(logits, criterion, False, None, CPU)[0]


class _Loss(Differentiable):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, criterion: Criterion) -> Tensor:
        # In the layout of transposed logits, to which autograd would otherwise copy it.
        out = None if logits.is_contiguous() else torch.empty_like(logits)
        value, grad = CPU.extension.loss(logits, criterion, True, out, CPU)
        ctx.save_for_backward(grad)
        return value

    @staticmethod
    def backward(ctx: Any, dloss: Tensor) -> tuple[Tensor, None]:
        (grad,) = ctx.saved_tensors
        if what := beyond_the_kernels((dloss,)):
            raise unsupported(what)
        if torch.compiler.is_compiling() or _private.keeps_graph():
            return grad * dloss, None
        return grad if dloss.item() == 1 else grad.mul_(dloss), None


_apply = _private.quick_apply(_Loss)
