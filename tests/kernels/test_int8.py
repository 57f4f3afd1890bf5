"""freeze(precision="int8"): weights rounded for each output, and values for each row."""

import pickle

import numpy as np
import pytest

import fastrnn
from devices import has_integer_products
from fastrnn import reference
from helpers import assert_same, each_cell, inference_arguments, random_problem

norm = np.linalg.norm


@pytest.mark.pairwise
@each_cell
@pytest.mark.parametrize(("batch", "inputs", "hidden"), [(1, 1030, 97), (101, 33, 147)])
def test_the_error_is_that_of_eight_bits(cpu, route, cell, batch, inputs, hidden):
    layer = cpu.layer(cell, inputs, hidden, bidirectional=True)
    call = inference_arguments(random_problem(layer, batch, 3, "lengths"))
    call["lengths"][0] = 3
    y, exact = layer.freeze("int8")(**call)[0], reference.Layer(layer)(**call)[0]
    error = norm(y - exact) / norm(exact)
    assert 1e-3 < error < 2e-2 if has_integer_products("int8") else error < 1e-5


@pytest.mark.parametrize("batch", [1, 2, 7])
@pytest.mark.parametrize("inputs", [32, 61, 130, 1024])
@pytest.mark.parametrize("lowest", [0, -100, -255])
def test_whole_bytes_are_exact(cpu, batch, inputs, lowest, rng):
    """No rounding hides a term that is lost, counted twice or saturated."""
    layer = cpu.layer("tanh", inputs, 99, nonlinearity="linear", bias=False)
    weight = rng.choice([-127, -5, 0, 64, 127], (99, inputs))
    x = lowest + rng.choice([0, 1, 128, 255], (batch, 1, inputs))
    # AVX2 takes larger steps if two weights that lie a quarter of a row apart add up to over 127.
    quarter = -(-inputs // 4)
    weight[:, 0], x[..., 1:3] = 127, [lowest, lowest + 255]
    weight[:, quarter : 2 * quarter] = -weight[:, :quarter]
    weight[:, 3 * quarter :] = -weight[:, 2 * quarter : inputs - quarter] // 2
    layer.params["weight_ih_l0"][:] = weight
    np.testing.assert_allclose(layer.freeze("int8")(x)[0], x @ weight.T, rtol=1e-4, atol=2)


def test_large_weights_and_values_do_not_saturate(cpu):
    layer = cpu.layer("relu", 128, 96, bias=False)
    layer.params["weight_ih_l0"][:] = 1
    np.testing.assert_allclose(layer.freeze("int8")(np.ones((2, 1, 128)))[0], 128, rtol=0.01)


def test_a_row_does_not_depend_on_the_others(cpu, rng):
    frozen = cpu.layer("lstm", 40, 48).freeze("int8")
    x = rng.standard_normal((5, 4, 40), "float32")
    expected = frozen(x)[0]
    x[1] *= 1e6
    x[2, 1, 0], x[3] = np.nan, 0
    y = frozen(x)[0]
    assert_same(y[[0, 4]], expected[[0, 4]])
    assert np.isnan(y[2, 1:]).all()
    assert np.isfinite(y[[1, 3]]).all()


@pytest.mark.parametrize("precision", ["highest", "tf32", "bf16", "int8"])
def test_a_snapshot_keeps_its_precision(precision, rng):
    layer = fastrnn.GRU(40, 48, seed=0, precision="bf16")
    frozen, x = layer.freeze(precision), rng.standard_normal((30, 4, 40), "float32")
    copy = pickle.loads(pickle.dumps(frozen))
    assert (copy.precision, layer.freeze().precision) == (precision, "bf16")
    assert repr(copy).endswith(f".freeze(precision={precision!r})")
    assert_same(copy(x), frozen(x))
    if precision == "highest":
        assert_same(frozen(x), fastrnn.GRU(40, 48, params=layer.params).freeze()(x))


def test_what_cannot_be_int8_is_refused():
    with pytest.raises(ValueError, match="for freeze"):
        fastrnn.GRU(4, 4, precision="int8")
    with pytest.raises(ValueError, match="precision must be one of"):
        fastrnn.GRU(4, 4).freeze("int4")
    with pytest.raises(ValueError, match="must be 'highest' with dtype float64"):
        fastrnn.GRU(4, 4, dtype="float64").freeze("int8")
