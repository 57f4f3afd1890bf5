"""A caller's factors on x and on h, with a set for each gate, as Keras's dropout has them.

One row with such factors is a plain layer whose weights have been multiplied by them.
"""

import numpy as np
import pytest

from fastrnn import reference
from helpers import HOST, comparison, each_cell, map_arrays, random_problem


def with_masks(backend, layer, masks, monkeypatch):
    """No public option reaches them from NumPy."""
    runner, call = layer._runner, layer._runner.call
    runner.native = runner.device.extension.Layer(**layer._description.native, gate_masks=True)
    assert runner.native.constant_shapes() == {name: m.shape[1:] for name, m in masks.items()}
    constants = tuple(map(backend.put, masks.values()))
    monkeypatch.setattr(runner, "call", lambda *a: call(*a)._replace(constants=constants))
    return layer


def one_row(layer, masks, problem, row):
    oracle, hidden = reference.Layer(layer), layer.config["hidden_size"]
    factors = dict.fromkeys(oracle.params, 1)
    for name, mask in masks.items():
        weight = name.replace("mask", "weight")
        factors[weight] = mask[row].reshape(-1, oracle.params[weight].shape[1]).repeat(hidden, 0)
    oracle.params = {name: param * factors[name] for name, param in oracle.params.items()}
    own = {key: problem[key][[row]] for key in ("x", "dy", "lengths")}
    own |= map_arrays(lambda state: state[:, [row]], {k: problem[k] for k in ("state", "dstate")})
    result = HOST.run(oracle, **own)
    return result | {"dparams": {name: g * factors[name] for name, g in result["dparams"].items()}}


@pytest.mark.pairwise
@each_cell
def test_each_gate_sees_its_own_factors(backend, route, dtype, cell, sizes, rng, monkeypatch):
    layer = backend.layer(cell, *sizes[:2], 2, bidirectional=True, dtype=dtype)
    batch, steps = sizes[2] // 2 + 2, sizes[3]  # the reference takes one row at a time
    masks = {
        name.replace("weight", "mask"): rng.choice([0, 1.5], (batch, p.size // sizes[1])).astype(
            dtype
        )
        for name, p in layer.params.items()
        if name.startswith(("weight_ih", "weight_hh"))
    }
    problem = random_problem(layer, batch, steps, "lengths")
    rows = [one_row(layer, masks, problem, row) for row in range(batch)]
    expected = {key: np.concatenate([row[key] for row in rows]) for key in ("y", "dx")}
    expected["dparams"] = {name: sum(row["dparams"][name] for row in rows) for name in layer.params}
    for key in ("state", "dh0"):
        parts = [row[key] for row in rows]
        is_pair = isinstance(parts[0], tuple)
        expected[key] = (
            tuple(map(np.hstack, zip(*parts, strict=True))) if is_pair else np.hstack(parts)
        )
    got = backend.run(with_masks(backend, layer, masks, monkeypatch), **problem)
    comparison(layer, problem)(got, expected)
