"""The layers that go before and after a recurrent one."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .. import _cupy, _options, _params
from .._arrays import Array
from .._gradients import Gradients
from .._initial import glorot_uniform
from .._params import Values
from . import _operations, _sums
from ._arguments import as_array, beside, device_of, shaped
from ._fingerprint import fingerprint


@dataclass(frozen=True)
class _Tape:
    layer: object
    x: Array
    weight: Any = None
    fingerprint: Any = None  # of `weight`, unless that is the tape's own copy


class _Plain(_params.Parametrised):
    """A layer that is nothing but its `params`."""

    def _place(
        self, params: Values, shapes: dict[str, tuple[int, ...]], dtype: DTypeLike, device: str
    ) -> None:
        values = _params.copies("params", params, shapes, _options.float_type(dtype))
        place = _cupy.device_named(_options.device(device))
        self.params = {name: place.put(param) for name, param in values.items()}

    def __getstate__(self) -> dict[str, Any]:
        self._checked_params()
        return {key: value for key, value in vars(self).items() if key != "_stored_names"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _stored_names=frozenset(state.get("params", ())))


class Linear(_Plain):
    """`y = Linear(128, 10)(x)` is `x @ weight.T + bias` over the last axis of `x`.

    `weight` is `[out_size,in_size]` and starts Glorot-uniform; `bias` starts at zero.
    """

    _names = frozenset({"weight", "bias"})

    def __init__(
        self,
        in_size: int,
        out_size: int,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
        seed: int | None = None,
        params: Values | None = None,
    ) -> None:
        shape = (_options.integer("out_size", out_size, 1), _options.integer("in_size", in_size, 1))
        rng = np.random.default_rng(_options.seed(seed))
        if params is None:
            params = {"weight": glorot_uniform(rng, shape), "bias": np.zeros(out_size)}
        self._place(params, {"weight": shape, "bias": shape[:1]}, dtype, device)

    def __call__(self, x: ArrayLike) -> Array:
        weight = self._checked_params()["weight"]
        out_size, in_size = weight.shape
        x = beside(weight, "x", x)
        if x.shape[-1:] != (in_size,):
            raise ValueError(f"x has shape {x.shape}, expected [..., {in_size}]")
        with device_of(weight):
            # One large product, not one per batch row.
            rows = x.astype(weight.dtype, copy=False).reshape(-1, in_size)
            y = _operations.product(rows, weight.T, self.params["bias"])
            return y.reshape(*x.shape[:-1], out_size)

    def forward(self, x: ArrayLike) -> tuple[Array, _Tape]:
        """`y, tape = linear.forward(x)`: the tape keeps its own copy of `x`.

        It copies `weight` too if that is small beside `x` and `y`, and otherwise keeps its hash.
        """
        weight = self._checked_params()["weight"]
        with device_of(weight):
            x = _operations.copy(beside(weight, "x", x), weight.dtype)
            y = self(x)
            if weight.size <= 256 + (x.size + y.size) // 16:
                return y, _Tape(self, x, weight.copy())
            return y, _Tape(self, x, weight, fingerprint(weight))

    def backward(self, tape: _Tape, dy: ArrayLike) -> Gradients:
        """`grads = linear.backward(tape, dy)` has `.params` and `.x`."""
        x, weight = _recorded_input(self, tape), tape.weight
        wrt = dict(self._checked_params())
        out_size, in_size = weight.shape
        dy = shaped("dy", dy, (*x.shape[:-1], out_size), weight)
        with device_of(weight):
            dy = dy.astype(weight.dtype, copy=False).reshape(-1, out_size)
            if tape.fingerprint is not None:
                dy = _if_unchanged(tape, dy)
            dweight = _sums.sum_of_outer_products(dy, x.reshape(-1, in_size))
            params = {"weight": dweight, "bias": _sums.sum_of_rows(dy)}
            return Gradients(params, _operations.product(dy, weight).reshape(x.shape), wrt=wrt)


class Embedding(_Plain):
    """`y = Embedding(10_000, 64)(x)` is the row of `weight` for each integer in `x`.

    `weight` is `[count,size]` and starts standard normal.
    """

    _names = frozenset({"weight"})

    def __init__(
        self,
        count: int,
        size: int,
        *,
        dtype: DTypeLike = "float32",
        device: str = "cpu",
        seed: int | None = None,
        params: Values | None = None,
    ) -> None:
        shape = (_options.integer("count", count, 1), _options.integer("size", size, 1))
        rng = np.random.default_rng(_options.seed(seed))
        if params is None:
            params = {"weight": rng.standard_normal(shape)}
        self._place(params, {"weight": shape}, dtype, device)

    def __call__(self, x: ArrayLike) -> Array:
        return self.forward(x)[0]

    def forward(self, x: ArrayLike) -> tuple[Array, _Tape]:
        """`y, tape = embedding.forward(x)`: the tape keeps its own copy of `x`."""
        weight, x = self._checked_params()["weight"], as_array("x", x)
        if x.size and x.dtype.kind not in "iu":
            raise TypeError(f"x has dtype {x.dtype}, expected integers")
        if not isinstance(x, np.ndarray):
            beside(weight, "x", x)
        with device_of(weight):
            tokens = x.astype(np.int64, order="C")
            outside = tokens.view(np.uint64) >= len(weight)  # a negative one is huge
            if isinstance(x, np.ndarray):
                if np.count_nonzero(outside):
                    raise ValueError(f"x holds {x[outside][0]}, expected 0 to {len(weight) - 1}")
                tokens = _cupy.device_of(weight).put(tokens, blocking=False)
                return _operations.look_up(weight, tokens), _Tape(self, tokens)
            # Raising would mean waiting for the device.
            tokens *= ~outside
            y = np.where(outside[..., None], weight.dtype.type("nan"), weight.take(tokens, axis=0))
            return y, _Tape(self, tokens)

    def backward(self, tape: _Tape, dy: ArrayLike) -> Gradients:
        """`grads = embedding.backward(tape, dy)` has `.params`; its `.x` is `None`."""
        weight, x = self._checked_params()["weight"], _recorded_input(self, tape)
        dy = shaped("dy", dy, (*x.shape, weight.shape[1]), weight)
        with device_of(weight):
            rows = dy.astype(weight.dtype, copy=False).reshape(-1, weight.shape[1])
            dweight = _sums.sums_by_token(rows, x.reshape(-1), weight)
        return Gradients({"weight": dweight}, None, wrt={"weight": weight})


def _if_unchanged(tape: _Tape, dy: Array) -> Array:
    is_unchanged = fingerprint(tape.weight) == tape.fingerprint
    if _cupy.is_on_gpu(dy):  # raising would mean waiting for the device
        marked: Array = np.where(is_unchanged, dy, dy.dtype.type("nan"))
        return marked
    if not is_unchanged:
        raise ValueError(
            "params changed between forward and backward: call backward before the optimiser's step"
        )
    return dy


def _recorded_input(layer: object, tape: object) -> Array:
    if not (isinstance(tape, _Tape) and tape.layer is layer):
        raise ValueError("tape comes from elsewhere, expected one from this layer's forward")
    return tape.x
