"""fastrnn.jax computes what the reference does, with any options."""

import pickle

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrnn
import fastrnn.jax
from fastrnn import reference
from helpers import (
    HOST,
    assert_close,
    assert_same,
    build,
    comparison,
    inference_arguments,
    random_loss_problem,
    random_problem,
)
from random_cases import call_options, independent, layer_options, loss_options

# Each case is compiled, which takes a tenth of a second.
fewer = settings(max_examples=settings().max_examples * 2 // 3)


def twin_of(layer):
    return getattr(fastrnn.jax, type(layer).__name__)(**layer.config)


def on_host(tree):
    return jax.tree.map(np.array, tree)


def seed_of(key):
    low, high = map(int, jax.random.bits(key, (2,), np.uint32))
    return high << 32 | low


def run(layer, x, state, dy, dstate, seed, training, **options):
    """Like `Backend.run`, in one compiled function. The seed makes a key."""
    key = jax.random.key(seed % 2**31) if training else None
    flags = {name: options.pop(name) for name in list(options) if name.startswith("return")}

    @jax.jit
    def both(params, x, state, arrays, upstream):
        def apply(params, x, state):
            return twin_of(layer).apply(params, x, state, key=key, **arrays, **flags)

        (y, final), backward = jax.vjp(apply, params, x, state)
        dparams, dx, dh0 = backward(upstream)
        dx = None if layer.config["tokens"] else dx
        return {"y": y, "state": final, "dparams": dparams, "dx": dx, "dh0": dh0}

    return on_host(both(layer.params, x, state, options, (dy, dstate))), key


@st.composite
def cases(draw):
    options = draw(layer_options())
    return options, draw(call_options("lstm" in options["cell"]))


@fewer
@given(independent(cases()))
def test_any_layer_has_the_bits_of_the_numpy_layer(case):
    layer = build(**case[0])
    problem = random_problem(layer, **case[1])
    with jax.enable_x64(layer.config["dtype"] == "float64"):
        got, key = run(layer, **problem)
        problem["seed"] = 0 if key is None else seed_of(key)
    assert_same(got, HOST.run(layer, **problem))


@pytest.mark.parametrize("cell", ["lstm-projected", "gru", "tanh"])
def test_training_and_inference_agree_with_the_reference(cell, dtype):
    rates = {"dropout": 0.2, "recurrent_dropout": 0.3, "zoneout": 0.25}
    layer = build(cell, 5, 18, 2, bidirectional=True, dtype=dtype, **rates)
    problem = random_problem(layer, 4, 6, "lengths", resets=True, training=True)
    oracle, close, call = (
        reference.Layer(layer),
        comparison(layer, problem),
        inference_arguments(problem),
    )
    with jax.enable_x64(dtype == "float64"):
        got, key = run(layer, **problem)
        close(got, HOST.run(oracle, **problem | {"seed": seed_of(key)}))
        close(on_host(twin_of(layer).apply(layer.params, **call)), oracle(**call))


@fewer
@given(independent(loss_options()))
def test_any_loss(options):
    problem = random_loss_problem(**options)
    linear = "x" in problem
    scores = [problem.pop(name) for name in (("x", "weight", "bias") if linear else ["logits"])]
    oracle = (
        reference.linear_sequence_loss_with_grad if linear else reference.sequence_loss_with_grad
    )
    loss, grads = oracle(*scores, **problem)
    expected = (grads.x, *grads.params.values()) if linear else (grads,)

    function = fastrnn.jax.linear_sequence_loss if linear else fastrnn.jax.sequence_loss
    arrays = {name: problem.pop(name) for name in list(problem) if hasattr(problem[name], "shape")}

    @jax.jit
    def both(scores, dloss, **arrays):
        value, backward = jax.vjp(lambda *s: function(*s, **arrays, **problem), *scores)
        return value, backward(dloss)

    with jax.enable_x64(options["dtype"] == "float64"):
        got = on_host(both(scores, **arrays))
    terms = 4 * (np.prod(options["grid"]) + options["classes"] + (options["hidden"] or 0))
    assert_close(got, (np.asarray(loss), expected), options["dtype"], terms)


def test_only_the_wanted_gradients_are_computed_and_they_are_the_same():
    layer = build("lstm", 3, 5)
    x, twin = random_problem(layer, 2, 4)["x"], twin_of(layer)

    def loss(some):
        return twin.apply(layer.params | some, x)[1][1].sum()

    some = {"bias_hh_l0": layer.params["bias_hh_l0"]}
    assert_same(jax.grad(loss)(some), {"bias_hh_l0": jax.grad(loss)(layer.params)["bias_hh_l0"]})
    assert "wanted=000001" in jax.jit(jax.grad(loss)).lower(some).as_text()


def test_initial_parameters_follow_the_numpy_layers_rules(dtype):
    layer = fastrnn.jax.LSTM(7, 16, 2, proj_size=4, layer_norm=True, dtype=dtype)
    keys = jax.random.split(jax.random.key(0), 2)
    with jax.enable_x64(dtype == "float64"):
        params, many = on_host((layer.init(keys[0]), jax.jit(jax.vmap(layer.init))(keys)))
    assert list(params) == sorted(fastrnn.LSTM(**layer.config, params=params).params)
    assert_same(params, {name: both[0] for name, both in many.items()})
    assert not np.array_equal(*many["weight_ih_l0"])
    hh = params["weight_hh_l1"]
    assert hh.dtype == dtype
    np.testing.assert_allclose(hh.T @ hh, np.eye(4), atol=1e-6)


def test_a_layer_is_a_value_without_arrays():
    layer = fastrnn.jax.GRU(3, 4, reverse=True)
    assert {layer: 1}[pickle.loads(pickle.dumps(layer))] == 1
    assert layer != fastrnn.jax.GRU(3, 4)
    assert layer == fastrnn.jax.GRU(3, 4, reverse=True, seed=5)
    assert repr(layer) == "GRU(3, 4, reverse=True)"
    params, x = layer.init(jax.random.PRNGKey(0)), np.ones((2, 5, 3))
    passed_in = jax.jit(lambda layer, params: layer.apply(params, x))(layer, params)
    assert_same(passed_in, layer.apply(params, x.tolist()))


def test_halves_are_cast_and_get_their_own_type_of_gradient():
    layer = build("gru", 3, 5)
    x = jax.numpy.asarray(random_problem(layer, 2, 4)["x"], "bfloat16")
    grad = jax.grad(lambda x: twin_of(layer).apply(layer.params, x)[0].sum())
    assert_same(grad(x), grad(x.astype("float32")).astype("bfloat16"))
