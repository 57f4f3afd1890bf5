"""Softmax cross-entropy over sequences, with autograd."""

from typing import Any, TypedDict, Unpack

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from .. import _options
from ..losses import loss_settings
from . import _eager_loss, _private
from ._arguments import as_tensor, check_floats
from ._backend import CPU, can_run_on, kind_of
from ._loss import cross_entropy

_DEFAULTS = loss_settings()


class LossOptions(TypedDict, total=False):
    """The keywords that both losses take; `sequence_loss` describes them."""

    lengths: Tensor | ArrayLike | None
    ignore_index: int
    label_smoothing: float
    batch_first: bool | None
    reduction: str


def sequence_loss(
    logits: Tensor,
    targets: Tensor | ArrayLike,
    weights: Tensor | ArrayLike | None = None,
    **options: Unpack[LossOptions],
) -> Tensor:
    """`fastrnn.sequence_loss` on tensors. The classes are the last axis of `logits`.

    >>> fastrnn.torch.sequence_loss(logits, targets, lengths=n, batch_first=True).backward()

    `batch_first` stands for `time_major`. It has no default, and is needed with `lengths`
    and with the reductions "per_sequence" and "per_step". Half types give a float32 loss.
    """
    # The checks below would take as long as a small loss.
    if weights is None and not options and _is_int64(targets) and _eager_loss.takes(logits):
        return _eager_loss.loss(logits, (targets, None, None, None, *_DEFAULTS))
    check_floats("logits", logits)
    return _loss(logits, None, None, targets, weights, "highest", **options)


def linear_sequence_loss(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor | ArrayLike,
    weights: Tensor | ArrayLike | None = None,
    *,
    precision: str | None = None,
    **options: Unpack[LossOptions],
) -> Tensor:
    """`sequence_loss` of `F.linear(x, weight, bias)`, without ever holding all the logits.

    >>> loss = fastrnn.torch.linear_sequence_loss(output, head.weight, head.bias, targets)

    `precision` is how far the operands of the products may be rounded: "highest", "tf32" or "bf16".
    None follows autocast, half weights and PyTorch's `fp32_precision` for matrix products.
    """
    check_floats("x", x)
    check_floats("weight", weight)
    if bias is not None:
        check_floats("bias", bias)
    if precision is not None:
        _options.choice("precision", precision, _options.PRECISIONS)
    return _loss(x, weight, bias, targets, weights, _precision(weight, precision), **options)


def _is_int64(value: object) -> bool:
    """And on the host, as the extension takes it."""
    return (
        type(value) is Tensor and value.dtype is torch.int64 and value.is_cpu and not value.is_neg()
    )


def _precision(weight: Tensor, chosen: str | None) -> str:
    dtype, device = weight.dtype, weight.device
    if dtype is torch.float64 or weight.is_meta or not can_run_on(device):
        return "highest"
    casts = torch.is_autocast_enabled(device.type)
    return chosen or _allowed(device, torch.get_autocast_dtype(device.type) if casts else dtype)


@_private.constant_to_dynamo
def _allowed(device: torch.device, dtype: torch.dtype) -> str:
    if dtype is torch.float16 and not kind_of(device).is_host:
        return "fp16"  # a GPU's tensor cores are twice as fast in it as in TF32
    return kind_of(device).precision(dtype, operation="matmul")


def _loss(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    targets: object,
    weights: object,
    precision: str,
    /,
    *,
    lengths: object = None,
    batch_first: bool | None = None,
    **others: Any,
) -> Tensor:
    if "time_major" in others:
        raise TypeError("this loss has no option 'time_major'")
    time_major = batch_first is not None and not _options.flag("batch_first", batch_first)
    options = loss_settings(time_major=time_major, **others)
    reduction = options[-1]
    if batch_first is None and (lengths is not None or reduction in ("per_sequence", "per_step")):
        cause = "lengths" if lengths is not None else f"reduction={reduction!r}"
        raise ValueError(f"batch_first must be True or False with {cause}, got None")
    if (targets := as_tensor("targets", targets)) is None:
        raise TypeError("targets must hold integers, got None")
    weights = as_tensor("weights", weights)
    if weights is not None and weights.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "weights must not require a gradient: detach them, or multiply them with the result "
            "of reduction='none'"
        )
    lengths = as_tensor("lengths", lengths)
    if weight is None and reduction in ("mean", "sum") and _eager_loss.takes(x):
        criterion = CPU.criterion(targets, weights, lengths, None, options)
        return _eager_loss.loss(x, criterion)
    return cross_entropy(x, weight, bias, targets, weights, lengths, *options, precision)
