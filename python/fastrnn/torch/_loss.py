"""Both losses as one differentiable function of tensors. Without a weight, x holds the logits."""

from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from ._arguments import working_type
from ._backend import backend_of, kind_of
from ._gradients import (
    Differentiable,
    beyond_the_kernels,
    in_memory,
    needs_autograd,
    spread,
    unsupported,
)
from ._operators import composite, kernel


def loss_and_grads(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor | None,
    lengths: Tensor | None,
    dloss: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    time_major: bool,
    reduction: str,
    wanted: list[bool],
    precision: str = "highest",
) -> list[Tensor]:
    """Return the loss, then the gradients that are `wanted` among those of x, weight and bias."""
    backend = backend_of(x.device)
    options = ignore_index, label_smoothing, time_major, reduction
    criterion = backend.criterion(targets, weights, lengths, dloss, options)
    results: tuple[Tensor | None, ...]
    with backend.running("fastrnn::cross_entropy"):
        if weight is None:
            logits = backend.rows("logits", x)
            results = backend.extension.loss(logits, criterion, wanted[0], None, backend)
        else:
            x, weight = backend.rows("x", x), backend.array("weight", weight.contiguous())
            grads = wanted[0], wanted[1], wanted[2]
            results = backend.extension.linear_loss(
                x, weight, backend.dense("bias", bias), criterion, *grads, precision, backend
            )
    return [result for result in results if result is not None]


def _fake(x: Tensor, weight: Tensor, bias: Tensor, *arguments: Any) -> list[Tensor]:
    time_major, reduction, wanted = arguments[6:9]
    batch, steps = (x.shape[0], 1) if x.dim() == 2 else (x.shape[0], x.shape[1])
    if time_major and x.dim() == 3:
        batch, steps = steps, batch
    shape = {"none": x.shape[:-1], "per_sequence": (batch,), "per_step": (steps,)}.get(reduction)
    grads = [
        t.new_empty(t.shape) for t, want in zip((x, weight, bias), wanted, strict=True) if want
    ]
    return [x.new_empty(shape or (), dtype=working_type(x.dtype)), *grads]


_loss_and_grads = kernel(loss_and_grads, _fake)
_NO_GRADS = [False, False, False]


def _converted(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, *others: Tensor | None
) -> list[Any]:
    """The operator's tensors, with the first three in the type that the kernels compute in."""
    dtype = (x if weight is None else weight).dtype
    if weight is not None or not kind_of(x.device).reads_half_logits:
        dtype = working_type(dtype)
    # Float16 would lose a gradient that is scaled only afterwards.
    stays = weight is not None and weight.dtype is torch.bfloat16 and weight.is_cpu

    def converted(tensor: Tensor | None) -> Tensor | None:
        return tensor if tensor is None or tensor.dtype is dtype else tensor.to(dtype)

    return [converted(x), weight if stays else converted(weight), converted(bias), *others]


class _EarlyGrads(list[Tensor]):
    """Gradients that wait for `backward`. Unlike a plain list, it can be referred to weakly."""


# By the weight's shape, the one call of few positions that may hold its gradient.
_waiting: WeakValueDictionary[torch.Size, _EarlyGrads] = WeakValueDictionary()


def _may_hold_weight_grad(x: Tensor, weight: Tensor, grads: _EarlyGrads) -> bool:
    """A call may if it is no larger than the logits. A loop over steps must not pile them up."""
    # A symbolic comparison is not `True`, and so adds no guard to a compiled graph.
    if (x.numel() < weight.shape[-1] ** 2) is not True:
        return True
    # A compiled graph cannot tell how often it is called.
    return type(x) is Tensor and _waiting.setdefault(weight.shape, grads) is grads


class CrossEntropy(Differentiable):
    @staticmethod
    def forward(ctx: Any, settings: tuple[tuple[object, ...], str], *tensors: Any) -> Tensor:
        # The gradients of a single number can be formed now and scaled later, which spares the
        # linear loss a second product for its logits. Without a product, waiting costs about as
        # much as scaling, and holds no second copy of the logits.
        (x, weight, *_), (options, precision) = tensors, settings
        ctx.scales = weight is not None and weight.dim() == 2 and options[-1] in ("mean", "sum")
        wanted, ctx.grads = ctx.needs_input_grad[1:4], _EarlyGrads()
        if not ctx.scales or (wanted[1] and not _may_hold_weight_grad(x, weight, ctx.grads)):
            wanted = _NO_GRADS
        loss, *ctx.grads[:] = _loss_and_grads(
            *_converted(*tensors), None, *options, wanted, precision
        )
        ctx.save_for_backward(*tensors)  # as they came: float32 copies would pile up too
        ctx.settings = settings
        return loss

    @staticmethod
    def backward(ctx: Any, dloss: Any) -> tuple[Tensor | None, ...]:
        if what := beyond_the_kernels([dloss]):
            raise unsupported(what)
        (dloss,), tensors, needed = in_memory([dloss]), ctx.saved_tensors, ctx.needs_input_grad
        # Early gradients are handed over: a second backward pass computes its own.
        grads, ctx.grads = ctx.grads, []
        if not grads:
            factor = None if ctx.scales else dloss  # so that late ones have the same bits
            options, precision = ctx.settings
            _, *grads = _loss_and_grads(
                *_converted(*tensors), factor, *options, needed[1:4], precision
            )
        return spread([grad.mul_(dloss) for grad in grads] if ctx.scales else grads, needed)


@composite
def cross_entropy(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    targets: Tensor,
    weights: Tensor | None,
    lengths: Tensor | None,
    ignore_index: int,
    label_smoothing: float,
    time_major: bool,
    reduction: str,
    precision: str = "highest",
) -> Tensor:
    tensors: Any = x, weight, bias, targets, weights, lengths
    options = ignore_index, label_smoothing, time_major, reduction
    if needs_autograd(x, weight, bias):
        loss: Tensor = CrossEntropy.apply((options, precision), *tensors)  # type: ignore[no-untyped-call]
        return loss
    return _loss_and_grads(*_converted(*tensors), None, *options, _NO_GRADS, precision)[0]
