"""precision="bf16": products of rounded operands, which the CPU forms from 32 units on."""

import numpy as np
import pytest

from devices import has_bf16_products
from fastrnn import reference
from helpers import (
    HOST,
    assert_same,
    each_cell,
    inference_arguments,
    leaves,
    map_arrays,
    random_problem,
)


@pytest.mark.parametrize("precision", ["highest", "bf16"])
def test_each_product_rounds_its_operands_if_and_only_if_it_may(backend, precision):
    """Error bounds cannot show this: float32 meets them too."""
    batch, width, fine = 32, 32, np.float32(1 + 2**-10)  # in bfloat16 that is 1
    seen = 1 if precision == "bf16" and has_bf16_products(backend) else fine
    layer = backend.layer("relu", width, width, bias=False, precision=precision)
    layer.load_params(dict.fromkeys(layer.params, np.eye(width)))
    x, h = np.full((batch, 1, width), fine), np.full((1, batch, width), fine)
    expected = {
        "y": 2 * seen,
        "state": 2 * seen,
        "dx": seen,
        "dh0": seen,
        "dparams": batch * seen**2,
    }
    for path, result in leaves(backend.run(layer, x, h, dy=x)).items():
        np.testing.assert_allclose(result, expected[path.split("/")[1]], rtol=1e-5, err_msg=path)
    np.testing.assert_allclose(backend.call(layer.freeze(), x, h)[0], 2 * seen, rtol=1e-5)


@pytest.mark.parametrize("cell", ["tanh", "lstm-projected", "gru", "gru-reset-before"])
def test_odd_depths_on_every_route(backend, route, cell):
    layer = backend.layer(cell, 37, 33, 2, bidirectional=True, precision="bf16")
    backend.check(layer, random_problem(layer, 27, 3, "lengths"))


@pytest.mark.parametrize(
    ("batch", "steps", "inputs", "hidden"),
    [(1, 5, 1, 33), (25, 3, 31, 47), (199, 3, 25, 35), (9, 3, 515, 197)],
)
def test_small_integers_are_exact(backend, route, batch, steps, inputs, hidden, rng):
    """No rounding hides a term that is lost or counted twice, such as the last of an odd depth."""
    if not has_bf16_products(backend):
        pytest.skip("scaled integers may take bfloat16's place")
    layer = backend.layer("relu", inputs, hidden, precision="bf16")
    params = {name: rng.integers(-1, 2, p.shape) for name, p in layer.params.items()}
    params["weight_hh_l0"] = rng.permutation(np.eye(hidden))  # keeps h below 256
    layer.load_params(params)
    problem = map_arrays(np.sign, random_problem(layer, batch, steps))
    exact = HOST.run(reference.Layer(layer), **problem)
    assert_same(backend.run(layer, **problem), map_arrays(np.float32, exact))


@each_cell
def test_a_nan_stays_in_its_row(backend, cell):
    layer = backend.layer(cell, 37, 33, precision="bf16")
    call = inference_arguments(random_problem(layer, 27, 3))
    expected, _ = backend.call(layer, **call)
    call["x"][1, 1, 0], expected[1, 1:] = np.nan, np.nan
    assert_same(backend.call(layer, **call)[0], expected)
