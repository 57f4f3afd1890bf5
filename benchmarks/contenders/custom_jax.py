"""The cells of examples/custom_cells.py in JAX, each as what follows its product with x."""

from __future__ import annotations

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.nn import log_sigmoid, relu, sigmoid

import fastrnn.jax

from ..rows import Arrays, CustomCell
from . import Job, gradients
from .jax_scan import compiled, use_dtype_of


def _slstm(p: Any, a: Any, h: Any, c: Any, n: Any, m: Any) -> list[Any]:
    mixed = jnp.einsum("bki,kigo->bgko", h.reshape(len(h), len(p["r"]), -1), p["r"])
    i, f, z, o = jnp.split(a + mixed.reshape(a.shape), 4, 1)
    kept = log_sigmoid(f) + m
    m = jnp.maximum(kept, i)
    i, f = jnp.exp(i - m), jnp.exp(kept - m)
    c, n = f * c + i * jnp.tanh(z), f * n + i
    return [sigmoid(o) * c / jnp.maximum(n, 1e-6), c, n, m]


def _ea_lstm(p: Any, a: Any, h: Any, c: Any) -> list[Any]:
    f, g, o = jnp.split(a + h @ p["u.weight"], 3, 1)
    c = sigmoid(f) * c + p["gate"] * jnp.tanh(g)
    return [sigmoid(o) * jnp.tanh(c), c]


def _normed_lstm(p: Any, a: Any, h: Any, c: Any) -> list[Any]:
    normed = jax.nn.standardize(a + h @ p["u.weight"]) * p["norm.weight"] + p["norm.bias"]
    i, f, g, o = jnp.split(normed, 4, 1)
    c = sigmoid(f) * c + sigmoid(i) * jnp.tanh(g)
    return [sigmoid(o) * jnp.tanh(c), c]


def _min_gru(p: Any, a: Any, h: Any) -> list[Any]:
    z, candidate = jnp.split(a, 2, 1)
    return [h + sigmoid(z) * (candidate - h)]


def _li_gru(p: Any, a: Any, h: Any) -> list[Any]:
    z, candidate = jnp.split(a + h @ p["u.weight"], 2, 1)
    return [relu(candidate) + sigmoid(z) * (h - relu(candidate))]


def _spiking(p: Any, a: Any, spike: Any, voltage: Any) -> list[Any]:
    voltage = sigmoid(p["leak"]) * voltage + a - jax.lax.stop_gradient(spike)
    smooth = sigmoid(4 * (voltage - 1))
    return [(voltage > 1) + (smooth - jax.lax.stop_gradient(smooth)), voltage]


_CELLS: dict[str, Any] = {
    "SLSTM": _slstm,
    "EALSTM": _ea_lstm,
    "NormedLSTM": _normed_lstm,
    "IndRNN": lambda p, a, h: [relu(a + jnp.clip(p["u"], -1, 1) * h)],
    "MinGRU": _min_gru,
    "LiGRU": _li_gru,
    "Spiking": _spiking,
}


def _job(scan: Any, hoist: bool, row: CustomCell, inputs: Arrays) -> Job:
    use_dtype_of(inputs["x"])

    def forward(p: Any) -> Any:
        def project(x: Any) -> Any:
            return x @ p["w.weight"] + p.get("w.bias", 0)

        def step(state: Any, item: Any) -> Any:
            state = _CELLS[row.cell](p, item if hoist else project(item), *state)
            return state, state[0]

        state = [jnp.zeros((row.batch, row.hidden), p["x"].dtype)] * row.CELLS[row.cell][2]
        return scan(step, state, project(p["x"]) if hoist else p["x"])[1]

    def both(p: Any, dy: Any) -> Any:
        y, backward = jax.vjp(forward, p)
        return y, backward(dy)[0]

    leaves = {
        n: a.T if n in ("w.weight", "u.weight") else a for n, a in inputs.items() if n != "dy"
    }
    return Job(
        compiled(both, leaves, inputs["dy"]),
        lambda out: {"y": out[0], **gradients(out[1], out[1].values())},
    )


def train(
    row: CustomCell, inputs: Arrays, threads: int, unroll: int = 1, hoist: bool = True
) -> Job:
    return _job(partial(jax.lax.scan, unroll=unroll), hoist, row, inputs)


train_unhoisted = partial(train, hoist=False)


def scanned(row: CustomCell, inputs: Arrays, threads: int) -> Job:
    return _job(partial(fastrnn.jax.scan, strict=True), False, row, inputs)
