"""Softmax cross-entropy over sequences."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._gradients import Gradients
from ._arrays import Array, float64

type Loss = np.float64 | Array


def _cross_entropy(
    logits: Array,
    targets: ArrayLike,
    weights: ArrayLike | None,
    *,
    lengths: ArrayLike | None = None,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    time_major: bool = False,
    reduction: str = "mean",
    dloss: ArrayLike | None = None,
) -> tuple[Loss, Array, Array]:
    """The loss, its gradient, and which positions are live."""
    shape, classes = logits.shape[:-1], logits.shape[-1]
    if logits.ndim == 2:
        grid, time_major = (shape[0], 1), False  # sequences of one step
    else:
        grid = (shape[0], shape[1])
    batch_axis, time_axis = (1, 0) if time_major else (0, 1)
    targets = np.reshape(targets, grid).astype(np.int64)
    weights = np.ones(grid) if weights is None else float64(weights).reshape(grid)
    live = (targets != ignore_index) & (weights != 0)
    if lengths is not None:
        live &= np.indices(grid)[time_axis] < np.expand_dims(lengths, time_axis)
    weights = np.where(live, weights, 0)

    rows = logits[live.reshape(shape)]
    rows = rows - rows.max(axis=1, keepdims=True)
    log_p = rows - np.log(np.exp(rows).sum(axis=1, keepdims=True))
    one_hot = targets[live][:, None] == np.arange(classes)
    wanted_p = (1 - label_smoothing) * one_hot + label_smoothing / classes
    losses = np.zeros(grid)
    losses[live] = -(wanted_p * np.where(wanted_p > 0, log_p, 0)).sum(axis=1)  # 0 log 0 is 0

    axes = {"none": (), "per_sequence": (time_axis,), "per_step": (batch_axis,)}.get(reduction)
    total = weights.sum(axis=axes, keepdims=True)
    if reduction not in ("sum", "none"):
        weights = weights / np.where(total == 0, 1, total)
    loss = (weights * losses).sum(axis=axes)
    loss = loss.reshape(shape) if reduction == "none" else loss

    upstream = np.broadcast_to(1.0 if dloss is None else dloss, loss.shape).reshape(total.shape)
    factors = weights[live] * np.broadcast_to(upstream, grid)[live]
    dlogits = np.zeros(logits.shape)
    dlogits[live.reshape(shape)] = factors[:, None] * (np.exp(log_p) - wanted_p)
    return loss, dlogits, live.reshape(shape)


def sequence_loss_with_grad(
    logits: ArrayLike, targets: ArrayLike, weights: ArrayLike | None = None, **options: Any
) -> tuple[Loss, Array]:
    """`loss, dlogits = sequence_loss_with_grad(logits, targets, reduction="sum", dloss=0.5)`"""
    return _cross_entropy(float64(logits), targets, weights, **options)[:2]


def sequence_loss(*arguments: Any, **options: Any) -> Loss:
    """`loss = sequence_loss(logits, targets, weights, lengths=lengths)`"""
    return sequence_loss_with_grad(*arguments, **options)[0]


def linear_sequence_loss_with_grad(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    precision: str = "highest",
    **options: Any,
) -> tuple[Loss, Gradients]:
    """`loss, grads = linear_sequence_loss_with_grad(x, weight, bias, targets)`. It never rounds."""
    x, weight = float64(x), float64(weight)
    with np.errstate(invalid="ignore"):  # dead positions may hold anything
        logits = x @ weight.T + (0 if bias is None else float64(bias))
    loss, dlogits, live = _cross_entropy(logits, targets, weights, **options)
    grads = {"weight": dlogits[live].T @ x[live]}
    if bias is not None:
        grads["bias"] = dlogits[live].sum(axis=0)
    return loss, Gradients(grads, dlogits @ weight)


def linear_sequence_loss(*arguments: Any, **options: Any) -> Loss:
    """`loss = linear_sequence_loss(x, weight, bias, targets)`"""
    return linear_sequence_loss_with_grad(*arguments, **options)[0]
