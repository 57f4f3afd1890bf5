"""precision="tf32" on the CPU: 16-bit integers, held to the error of real TF32 rounding."""

from functools import partial

import numpy as np
import pytest

import fastrnn
from devices import has_integer_products
from fastrnn import _cpu, reference
from fastrnn.reference import _cells
from helpers import HOST, assert_same, leaves, random_problem

ALLOWED = 1.5
norm = np.linalg.norm


def tf32(array, scale=1):
    """Each scale gives other rounding errors of the same kind."""
    mantissa, exponent = np.frexp(np.float64(array) * scale)
    return np.ldexp(np.round(mantissa * 2**11), exponent - 11) / scale


# A line that hangs on a few values can be rounded well by luck, so TF32 gets several tries.
ROUNDINGS = [partial(tf32, scale=scale) for scale in 2 ** (np.arange(16) / 16)]


def affine_in(rounded, params, name, v):
    weight = rounded(params[f"weight_{name}"])

    def backward(grads, da):
        grads[f"bias_{name}"] += da.sum(axis=0)
        grads[f"weight_{name}"] += rounded(da).T @ rounded(v)
        return rounded(da) @ weight

    return rounded(v) @ weight.T + params[f"bias_{name}"], backward


def decades(low, high, count, rng):
    return rng.permutation(np.logspace(low, high, count, dtype="float32"))


def plain(params, x, dy, rng):
    pass


def small_features(params, x, dy, rng):
    x *= decades(-6, 0, x.shape[2], rng)


def features_of_all_sizes(params, x, dy, rng):
    x *= decades(-3, 3, x.shape[2], rng)


def one_huge_feature(params, x, dy, rng):
    x[..., 3] *= 1e3


def features_with_fitting_weights(params, x, dy, rng):
    scales = decades(-3, 3, x.shape[2], rng)
    x *= scales
    params["weight_ih_l0"] /= scales


def one_hot(params, x, dy, rng):
    x[...] = x == x.max(axis=2, keepdims=True)


def sparse(params, x, dy, rng):
    x *= rng.random(x.shape) < 0.03


def rows_of_gradients(params, x, dy, rng):
    dy *= decades(-12, 0, len(dy), rng)[:, None, None]


def tiny_gradients(params, x, dy, rng):
    dy *= 1e-24


def features_where_gradients_have_faded(params, x, dy, rng):
    dy[:, :-1], x[:, 1:, ::7] = 0, 0


def units_that_learn_from_faint_rows(params, x, dy, rng):
    params["weight_hh_l0"] *= 1e-6
    dy[1:, :, :3], dy[0] = 0, dy[0] * 1e-3


def outliers(params, x, dy, rng):
    x[3, 2, 5], dy[5, 1, 7] = 30, 1e4


def an_outlier_among_the_weights(params, x, dy, rng):
    params["weight_ih_l0"][3, 4] = 1e4
    x[..., 4] = 1


def zero_rows(params, x, dy, rng):
    x[::3], dy[::2], params["weight_ih_l0"][:, 9], params["weight_hh_l0"][11] = 0, 0, 0, 0


CASES = [
    *(plain, small_features, features_with_fitting_weights, one_hot, sparse, rows_of_gradients),
    *(tiny_gradients, features_where_gradients_have_faded, units_that_learn_from_faint_rows),
    *(outliers, an_outlier_among_the_weights, zero_rows, features_of_all_sizes, one_huge_feature),
]


def results(layer, x, dy):
    y, _, tape = layer.forward(x)
    grads = layer.backward(tape, dy)
    return {"y": y, "dx": grads.x, **{k: v for k, v in grads.params.items() if v.ndim == 2}}


def assert_within_tf32(name, ours, tries, exact):
    """Rows of the batch, and each row and column of a weight's gradient, stand alone."""
    for axes in [0, 1] if exact.ndim == 2 else [(1, 2)]:
        theirs = np.max([norm(rounded - exact, axis=axes) for rounded in tries], axis=0)
        worst = np.max(norm(ours - exact, axis=axes) / np.maximum(theirs, 1e-300))
        assert worst <= ALLOWED, (name, axes, worst)


def check(layer, change, rng, monkeypatch):
    fastrnn.set_num_threads(1)  # so that each product has enough positions to be rounded
    x, dy = (rng.standard_normal((32, 6, width), "float32") for width in (131, 192))
    change(layer.params, x, dy, rng)
    ours, exact, tries = results(layer, x, dy), results(reference.Layer(layer), x, dy), []
    # Beside huge values, many lines hang on a single value.
    for rounded in ROUNDINGS[:: 1 if max(x.max(), dy.max()) > 1e3 else 4]:
        monkeypatch.setattr(_cells, "_affine", partial(affine_in, rounded))
        tries.append(results(reference.Layer(layer), x, dy))
    # A saturated unit's slope is lost in float32 states, whatever the products are.
    plain = type(layer)(**layer.config | {"precision": "highest"}, params=layer.params)
    tries.append(results(plain, x, dy))
    for name in exact:
        assert_within_tf32(name, ours[name], [each[name] for each in tries], exact[name])


@pytest.mark.pairwise
@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("cell", ["lstm", "gru", "linear"])
def test_the_error_is_within_that_of_tf32(cpu, cell, case, rng, monkeypatch):
    kind, options = ("tanh", {"nonlinearity": "linear"}) if cell == "linear" else (cell, {})
    check(cpu.layer(kind, 131, 192, precision="tf32", **options), case, rng, monkeypatch)


def test_relu_states_are_within_tf32_too(cpu, rng, monkeypatch):
    def far_from_the_corner(params, x, dy, rng):
        """There, any rounding would make gradients jump."""
        params["bias_ih_l0"][:] = rng.choice([-6, 6], 192)
        params["weight_hh_l0"] *= 0.1

    check(cpu.layer("relu", 131, 192, precision="tf32"), far_from_the_corner, rng, monkeypatch)


@pytest.mark.parametrize("precision", ["highest", "tf32"])
def test_each_product_rounds_if_and_only_if_it_may(cpu, precision, rng):
    """Error bounds cannot show this: float32 meets them too."""
    fastrnn.set_num_threads(1)
    layer = cpu.layer("tanh", 128, 128, nonlinearity="linear", bias=False, precision=precision)
    x, dy = rng.standard_normal((2, 256, 1, 128), "float32")
    ours, exact = results(layer, x, dy), results(reference.Layer(layer), x, dy)
    rounds = precision == "tf32" and has_integer_products("tf32")
    for name in ("y", "dx", "weight_ih_l0"):
        assert (norm(ours[name] - exact[name]) > 1e-5 * norm(exact[name])) == rounds, name


@pytest.mark.pairwise
@pytest.mark.parametrize("cell", ["tanh", "lstm-projected", "gru", "gru-reset-before"])
@pytest.mark.parametrize(("batch", "inputs", "hidden"), [(1, 515, 97), (101, 99, 147)])
def test_odd_sizes_on_every_route(cpu, route, cell, batch, inputs, hidden):
    layer = cpu.layer(cell, inputs, hidden, precision="tf32")
    cpu.check(layer, random_problem(layer, batch, 5, "lengths"))


def test_the_largest_sums_do_not_overflow(cpu):
    layer = cpu.layer("relu", 1024, 96, bias=False, precision="tf32")
    layer.params["weight_ih_l0"][:] = 1
    np.testing.assert_allclose(layer.freeze()(np.ones((2, 1, 1024)))[0], 1024, rtol=1e-3)


@pytest.mark.parametrize("threads", [1, 3])
def test_an_infinite_input_saturates_as_in_float32(cpu, threads, rng):
    fastrnn.set_num_threads(threads)
    _cpu.override_plan(split="units", grain=1, min_lines=1)
    layer, x = cpu.layer("lstm", 40, 50), rng.standard_normal((3, 4, 40), "float32")
    x[1, 1, 7] = -np.inf
    np.testing.assert_allclose(layer.freeze("tf32")(x)[0], layer(x)[0], atol=2e-4, equal_nan=False)


@pytest.mark.parametrize("where", ["x", "dy"])
def test_a_nan_reaches_what_it_reaches_in_float32(cpu, where):
    layer, exact = (cpu.layer("gru", 99, 97, precision=name) for name in ("tf32", "highest"))
    problem = random_problem(layer, 60, 5)
    problem[where][1, 2, 0] = np.nan
    found, expected = (dict(leaves(HOST.run(each, **problem))) for each in (layer, exact))
    assert_same(*({k: np.isnan(v) for k, v in run.items()} for run in (found, expected)))


@pytest.mark.parametrize(("width", "classes"), [(128, 200), (520, 700)])
def test_the_linear_loss_is_within_tf32(cpu, width, classes, rng):
    x = rng.standard_normal((20, 13, width), "float32")
    weight = rng.standard_normal((classes, width), "float32") * np.float32(width**-0.5)
    targets = rng.integers(classes, size=x.shape[:2])
    loss, grads = fastrnn.linear_sequence_loss_with_grad(x, weight, None, targets, precision="tf32")
    exact_loss, exact = reference.linear_sequence_loss_with_grad(x, weight, None, targets)
    dx, dweight = [], []
    for rounded in ROUNDINGS[::4]:
        _, dlogits = reference.sequence_loss_with_grad(rounded(x) @ rounded(weight).T, targets)
        dx.append(rounded(dlogits) @ rounded(weight))
        dweight.append(rounded(dlogits).reshape(-1, classes).T @ rounded(x).reshape(-1, width))
    assert loss == pytest.approx(exact_loss, rel=2e-5)
    assert_within_tf32("dx", grads.x, dx, exact.x)
    assert_within_tf32("dweight", grads.params["weight"], dweight, exact.params["weight"])
    assert (norm(grads.x - exact.x) > 1e-5 * norm(exact.x)) == has_integer_products("tf32")
