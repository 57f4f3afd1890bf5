"""Softmax cross-entropy over sequences."""

from typing import Any, TypedDict, Unpack

import numpy as np
from numpy.typing import ArrayLike

from . import _arrays, _options
from ._arrays import Array, NumPyLike
from ._call import Criterion
from ._cupy import device_of, is_on_gpu
from ._device import DType
from ._gradients import Gradients


class LossOptions(TypedDict, total=False):
    """The keywords that every loss takes; `sequence_loss` describes them."""

    lengths: ArrayLike | None
    ignore_index: int
    label_smoothing: float
    time_major: bool
    reduction: str


def sequence_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    **options: Unpack[LossOptions],
) -> Any:
    """Softmax cross-entropy at each position, weighted and reduced.

    >>> loss = fastrnn.sequence_loss(logits, targets, lengths=[5, 2, 3])

    A position that is ignored, past its length or of weight 0 is never read.

    Args:
        logits: [B, T, V], or [B, V].
        targets: integers, without the last axis.
        weights: a factor for each position.
        lengths: [B] live steps of each row.
        ignore_index: a target that marks a position to skip; -100 by default.
        label_smoothing: the share of each target that is spread evenly over all classes.
        time_major: the first two axes are [T, B].
        reduction: "mean" (default) divides the weighted sum by the sum of the live weights, and is
            0 if that is 0; "per_sequence" and "per_step" do so for each row and each step; "sum" is
            the weighted sum, and "none" the weighted loss at each position.
    """
    device = device_of(logits)
    given = device.real("logits", logits)
    criterion = _criterion(device, targets, weights, None, **options)
    rows = device.rows("logits", given, device.logits_type(given))
    loss, _ = _loss(device, rows, criterion, False, None)
    return loss[()]


def sequence_loss_with_grad(
    logits: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    dloss: ArrayLike | None = None,
    out: Array | None = None,
    **options: Unpack[LossOptions],
) -> tuple[Any, Array]:
    """`sequence_loss` and its gradient with respect to the logits, in one pass.

    >>> loss, dlogits = fastrnn.sequence_loss_with_grad(logits, targets, out=logits)

    `dloss` is the upstream gradient: a number, or an array of the loss's shape. `out` receives the
    gradient, and may be `logits` itself.
    """
    device = device_of(logits)
    given = device.real("logits", logits)
    rows = device.rows("logits", given, device.logits_type(given))
    criterion = _criterion(device, targets, weights, dloss, **options)
    grad_type = given.dtype if given.dtype == np.float16 else rows.dtype
    if out is None:
        loss, dlogits = _loss(device, rows, criterion, True, None)
        return loss[()], dlogits.astype(grad_type, copy=False)

    _check_out(out, rows, grad_type)
    if _can_fill_directly(device, out, rows):
        loss, _ = _loss(device, rows, criterion, True, out)
    else:
        with device.current():
            loss, out[...] = _loss(device, rows, criterion, True, None)
    return loss[()], out


def linear_sequence_loss(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    precision: str = "highest",
    **options: Unpack[LossOptions],
) -> Any:
    """`sequence_loss` of `x @ weight.T + bias`, without ever holding all the logits.

    >>> loss = fastrnn.linear_sequence_loss(y, weight, bias, targets)

    `x` is [B, T, H] or [B, H], `weight` is [V, H], and `bias` is [V] or None. `precision` is a
    layer's: how far the operands of the products may be rounded.
    """
    device = device_of(weight)
    criterion = _criterion(device, targets, weights, None, **options)
    loss, *_ = _linear_loss(device, x, weight, bias, criterion, False, precision)
    return loss[()]


def linear_sequence_loss_with_grad(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    dloss: ArrayLike | None = None,
    precision: str = "highest",
    **options: Unpack[LossOptions],
) -> tuple[Any, Gradients]:
    """`linear_sequence_loss` and its gradients.

    >>> loss, grads = fastrnn.linear_sequence_loss_with_grad(y, weight, bias, targets)
    >>> grads.x, grads.params["weight"], grads.params["bias"]

    `dloss` is the upstream gradient: a number, or an array of the loss's shape.
    """
    device = device_of(weight)
    criterion = _criterion(device, targets, weights, dloss, **options)
    loss, dx, dweight, dbias = _linear_loss(device, x, weight, bias, criterion, True, precision)
    params = {"weight": dweight} if dbias is None else {"weight": dweight, "bias": dbias}
    return loss[()], Gradients(params, dx, wrt={"weight": weight, "bias": bias})


def _criterion(
    device: NumPyLike,
    targets: object,
    weights: object,
    dloss: object,
    /,
    *,
    lengths: object = None,
    **options: Any,
) -> Criterion:
    return device.criterion(targets, weights, lengths, dloss, loss_settings(**options))


def loss_settings(
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    time_major: bool = False,
    reduction: str = "mean",
    **unknown: object,
) -> tuple[int, float, bool, str]:
    """The options that are not arrays, checked."""
    if unknown:
        raise TypeError(f"this loss has no option {next(iter(unknown))!r}")
    return (
        _options.integer("ignore_index", ignore_index, -(2**63), 2**63 - 1),
        _options.probability("label_smoothing", label_smoothing),
        _options.flag("time_major", time_major),
        _options.name("reduction", reduction),
    )


def _loss(
    device: NumPyLike, logits: Array, criterion: Criterion, with_grad: bool, out: Array | None
) -> tuple[Array, Array]:
    with device.current():
        return device.extension.loss(logits, criterion, with_grad, out, device)


def _linear_loss(
    device: NumPyLike,
    x: object,
    weight: object,
    bias: object,
    criterion: Criterion,
    grads: bool,
    precision: str,
) -> tuple[Array, Array, Array, Array | None]:
    dtype = device.working_type(weight := device.real("weight", weight))
    x, weight = device.rows("x", x, dtype), device.convert(weight, dtype)
    bias = None if bias is None else device.dense("bias", bias, dtype)
    precision = _options.choice("precision", precision, _options.PRECISIONS)
    with device.current():
        return device.extension.linear_loss(
            x, weight, bias, criterion, grads, grads, grads, precision, device
        )


def _check_out(out: Any, logits: Array, dtype: DType) -> None:
    alike = is_on_gpu(out) if is_on_gpu(logits) else isinstance(out, np.ndarray)
    if not alike or out.dtype.type is not dtype.type:
        found = out.dtype if alike else f"{type(out).__module__}.{type(out).__name__}"
        raise TypeError(f"out must be an array of {dtype.name} where logits is, got {found}")
    if out.shape != logits.shape:
        raise ValueError(f"out must have the shape of logits, {logits.shape}, got {out.shape}")
    _arrays.check_writable("out", out)


def _can_fill_directly(device: NumPyLike, out: Array, logits: Array) -> bool:
    """Whether writing a row of `out` can spoil no row of `logits` but its own."""
    if out.dtype != logits.dtype or not device.has_dense_rows(out):
        return False
    same = device.address(out) == device.address(logits) and out.strides == logits.strides
    return same or not np.may_share_memory(out, logits)
