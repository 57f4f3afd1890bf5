"""Softmax cross-entropy over sequences."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Unpack

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from .. import _options
from ..losses import LossOptions, loss_settings
from . import _arguments, _primitives, _xla
from ._primitives import Inputs, Names, Plain

_REDUCTIONS = "mean", "per_sequence", "per_step", "sum", "none"


def sequence_loss(
    logits: ArrayLike,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    **options: Unpack[LossOptions],
) -> Array:
    """`fastrnn.sequence_loss`, differentiable in the logits.

    >>> loss = fastrnn.jax.sequence_loss(logits, targets, lengths=lengths)
    """
    return _loss(
        {"logits": _arguments.floats("logits", logits)}, targets, weights, "highest", **options
    )


def linear_sequence_loss(
    x: ArrayLike,
    weight: ArrayLike,
    bias: ArrayLike | None,
    targets: ArrayLike,
    weights: ArrayLike | None = None,
    *,
    precision: str = "highest",
    **options: Unpack[LossOptions],
) -> Array:
    """`sequence_loss` of `x @ weight.T + bias`, without ever holding all the logits.

    >>> loss = fastrnn.jax.linear_sequence_loss(y, weight, bias, targets)
    """
    precision = _options.choice("precision", precision, _options.PRECISIONS)
    matrix = _arguments.floats("weight", weight)
    scores = {"x": _arguments.floats("x", x, matrix.dtype), "weight": matrix}
    if bias is not None:
        scores["bias"] = _arguments.floats("bias", bias, matrix.dtype)
    return _loss(scores, targets, weights, precision, **options)


def _loss(
    scores: Inputs, targets: object, weights: object, precision: str, /, **options: Any
) -> Array:
    inputs = {**scores, "targets": _arguments.integers("targets", targets)}
    if weights is not None:
        inputs["weights"] = _arguments.floats("weights", weights)
    if (lengths := options.pop("lengths", None)) is not None:
        inputs["lengths"] = _arguments.integers("lengths", lengths)
    ignore_index, smoothing, time_major, reduction = loss_settings(**options)
    reduction = _options.choice("reduction", reduction, _REDUCTIONS)
    return _primitives.run(
        _Loss(ignore_index, smoothing, time_major, reduction, precision), inputs
    )[0]


@dataclasses.dataclass(frozen=True)
class _Loss:
    """Either loss as a kernel.

    A scalar's gradients come in the same pass, and `backward` scales them. Those of any other
    shape depend on the cotangent, so they take a second pass.
    """

    ignore_index: int
    label_smoothing: float
    time_major: bool
    reduction: str
    precision: str
    plain = None

    def forward(self, inputs: Inputs, wanted: Names) -> tuple[list[Array], list[Array]]:
        loss, grads = self._call(inputs, wanted if self.reduction in ("mean", "sum") else ())
        return [loss], list(grads.values())

    def backward(
        self, inputs: Inputs, saved: list[Array], cotangents: list[Array | None], wanted: Names
    ) -> Inputs:
        if "weights" in wanted:
            raise NotImplementedError(
                "fastrnn.jax does not support a gradient for weights: use jax.lax.stop_gradient, "
                "or multiply the result of reduction='none'"
            )
        (dloss,) = cotangents
        assert dloss is not None
        if saved:
            return {name: dloss * grad for name, grad in zip(wanted, saved, strict=True)}
        return self._call({**inputs, "dloss": dloss}, wanted)[1]

    def jvp(self, inputs: Inputs, tangents: Inputs) -> NoReturn:
        raise NotImplementedError(
            "fastrnn.jax does not support second derivatives or forward-mode derivatives "
            "(jvp, jacfwd) of its losses"
        )

    def row_axes(self) -> tuple[Mapping[str, int], Sequence[int]]:
        return {}, ()

    def with_nan_rows(self, run: Plain, inputs: Inputs) -> Sequence[Array]:
        """A bad position gets valid arguments, and a NaN among its scores."""
        name = "logits" if "logits" in inputs else "x"
        classes = inputs[name].shape[-1] if name == "logits" else len(inputs["weight"])
        targets, weights, valid = inputs["targets"], inputs.get("weights"), dict(inputs)
        bad, limits = (targets < 0) | (targets >= classes), np.iinfo(targets.dtype)
        if weights is not None:
            bad &= weights != 0
            if self.reduction not in ("sum", "none"):
                bad |= weights < 0
        if limits.min <= self.ignore_index <= limits.max:
            bad &= targets != self.ignore_index
        if (lengths := inputs.get("lengths")) is not None:
            time_axis = int(not self.time_major)
            steps = targets.shape[time_axis]
            wrong = (lengths < 0) | (lengths > steps)
            # Without a step to hold the NaN, the extension must still refuse the length.
            valid["lengths"] = jnp.where(wrong, steps or -1, lengths)
            bad &= jnp.moveaxis(jnp.arange(steps)[:, None] < lengths[None], 0, time_axis)
            bad |= jnp.expand_dims(wrong, time_axis)
        valid["targets"] = jnp.where(bad, int(self.ignore_index == 0), targets)
        if weights is not None:
            valid["weights"] = jnp.where(bad, 1, weights)
        valid[name] = inputs[name].at[..., :1].add(jnp.where(bad, jnp.nan, 0)[..., None])
        return run(valid)

    def _call(self, inputs: Inputs, wanted: Names) -> tuple[Array, Inputs]:
        name = "loss" if "logits" in inputs else "linear_loss"
        scores = ["logits"] if "logits" in inputs else ["x", "weight", "bias"]
        options = {"pass": name, "wanted": _xla.flags(score in wanted for score in scores)}
        operands = map(inputs.get, ("targets", "weights", "lengths", "dloss", *scores))
        loss, *grads = _xla.call(options | dataclasses.asdict(self), list(operands))
        return loss, dict(zip((score for score in scores if score in wanted), grads, strict=True))
