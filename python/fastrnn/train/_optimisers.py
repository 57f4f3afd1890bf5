"""From gradients to a step: clipping and the optimisers."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .. import _arrays
from .._arrays import Array
from .._params import Parametrised
from . import _operations
from ._arguments import device_of, shaped


class _HasParams(Protocol):
    """A layer, or its gradients."""

    @property
    def params(self) -> Mapping[str, Array]: ...


def clip_grad_norm(grads: Sequence[_HasParams], max_norm: float) -> Any:
    """`norm = clip_grad_norm([rnn_grads, head_grads], 5.0)` scales `.params` in place.

    Afterwards their joint Euclidean norm is at most `max_norm`. Returns the norm from before,
    which is not finite if a gradient is not: skip the step then. As in an optimiser's step, the
    gradient of a parameter that occurs several times is the sum of its parts.
    """
    if not (isinstance(max_norm, numbers.Real) and max_norm > 0):
        raise ValueError(f"max_norm is {max_norm!r}, expected a positive number")
    groups = _by_parameter(grads)
    arrays = {id(grad): grad for group in groups for grad in group}  # each is scaled once
    for grad in arrays.values():
        _arrays.check_writable("each gradient in grads", grad)
    with device_of(groups[0][0] if groups else None):
        norm = np.sqrt(sum(_squared_norm_of_sum(*group) for group in groups))
        scale = 1 / np.maximum(norm / max_norm, 1)
        for grad in arrays.values():
            _operations.scale(grad, scale)
    return norm


def _by_parameter(grads: Sequence[_HasParams]) -> list[list[Array]]:
    """The gradient arrays, with those of one parameter array together."""
    groups: dict[object, list[Array]] = {}
    for params, owner in zip(_params("grads", grads), grads, strict=True):
        wrt = getattr(owner, "wrt", {})
        for name, grad in params.items():
            key = id(wrt[name]) if name in wrt else (id(params), name)
            groups.setdefault(key, []).append(grad)
    return list(groups.values())


def _squared_norm_of_sum(total: Array, *others: Array) -> Any:
    for other in others:
        total = np.add(total, other, dtype=np.float64)
    return _operations.sum_of_squares(total)


class _Optimiser(ABC):
    """Pairs each parameter with its gradient and its running averages."""

    def __init__(self, layers: Iterable[_HasParams], lr: float, eps: float, averages: int) -> None:
        self.layers = list(layers) if isinstance(layers, Iterable) else layers
        self.lr = _number("lr", lr)
        self.eps = _number("eps", eps)
        self.steps = 0
        self._averages = [
            {name: [_zeros_like(p) for _ in range(averages)] for name, p in params.items()}
            for params in _params("layers", self.layers)
        ]

    def step(self, grads: Sequence[_HasParams]) -> None:
        """`optimiser.step([rnn_grads, head_grads])` changes each layer's `params` in place."""
        lr = _number("lr", self.lr)
        work = self._pair(grads)  # every check comes before the first change
        self.steps += 1
        for param, grad, averages in work:
            with device_of(param):
                self._update(param, grad.astype(param.dtype, copy=False), averages, lr)

    def _pair(self, grads: Sequence[_HasParams]) -> list[tuple[Array, Array, list[Array]]]:
        given = _params("grads", grads)
        if len(given) != len(self.layers):
            raise ValueError(
                f"grads has {len(given)} entries, expected {len(self.layers)}: one for each layer"
            )
        work: dict[int, tuple[Array, Array, list[Array]]] = {}
        for i, params in enumerate(_params("layers", self.layers)):
            if given[i].keys() != params.keys():
                raise ValueError(
                    f"grads[{i}].params has {sorted(given[i])}, expected {sorted(params)}"
                )
            for name, param in params.items():
                grad = shaped(f"grads[{i}].params[{name!r}]", given[i][name], param.shape, param)
                _arrays.check_writable(f"layers[{i}].params[{name!r}]", param)
                if tied := work.get(id(param)):  # one array in two places takes one step
                    with device_of(param):
                        grad = grad + tied[1]
                work[id(param)] = param, grad, self._averages[i][name]
        return list(work.values())

    @abstractmethod
    def _update(self, param: Array, grad: Array, averages: list[Array], lr: float) -> None: ...


class Adam(_Optimiser):
    """`optimiser = Adam([rnn, head], lr=2e-3)`, then `optimiser.step(grads)`.

    The update and the defaults are those of `torch.optim.Adam`. `lr` may be set between steps.
    """

    def __init__(
        self,
        layers: Iterable[_HasParams],
        lr: float = 1e-3,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(layers, lr, eps, averages=2)
        if np.shape(betas) != (2,):
            raise ValueError(f"betas is {betas!r}, expected a pair of numbers")
        self.betas = [_number("betas", beta, below=1) for beta in betas]

    def _update(self, param: Array, grad: Array, averages: list[Array], lr: float) -> None:
        mean, mean_square = averages
        # Both averages start at zero; dividing by these removes that bias.
        mean_weight, square_weight = (1 - beta**self.steps for beta in self.betas)
        momentum, decay = self.betas
        eps = self.eps * math.sqrt(square_weight)
        rate = lr * (1 - momentum) * math.sqrt(square_weight) / mean_weight
        _operations.update(param, grad, mean_square, mean, decay, momentum, eps, rate)


class RMSProp(_Optimiser):
    """`optimiser = RMSProp([rnn, head], lr=2e-3)`, then `optimiser.step(grads)`.

    The update and the defaults are those of `torch.optim.RMSprop`. `lr` may be set between steps.
    """

    def __init__(
        self,
        layers: Iterable[_HasParams],
        lr: float = 1e-2,
        *,
        alpha: float = 0.99,
        eps: float = 1e-8,
    ) -> None:
        super().__init__(layers, lr, eps, averages=1)
        self.alpha = _number("alpha", alpha, below=1)

    def _update(self, param: Array, grad: Array, averages: list[Array], lr: float) -> None:
        _operations.update(param, grad, averages[0], None, self.alpha, 0, self.eps, lr)


def _zeros_like(array: Array) -> Array:
    with device_of(array):
        return np.zeros_like(array)


def _params(name: str, owners: Any) -> list[Mapping[str, Array]]:
    if not isinstance(owners, Sequence):
        raise TypeError(f"{name} is a {type(owners).__name__}, expected a list")
    for i, owner in enumerate(owners):
        if not isinstance(getattr(owner, "params", None), Mapping):
            raise TypeError(f"{name}[{i}] is a {type(owner).__name__}, expected it to have .params")
    return [o._checked_params() if isinstance(o, Parametrised) else o.params for o in owners]


def _number(name: str, value: Any, below: float = math.inf) -> float:
    if not (isinstance(value, numbers.Real) and 0 <= float(value) < below):
        raise ValueError(f"{name} is {value!r}, expected a number in [0, {below})")
    return float(value)
