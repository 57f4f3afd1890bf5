"""`fastrnn.jax.scan` against `jax.lax.scan`."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import fastrnn.jax
from random_steps import ACTIVATIONS, ARRAY_FUNCTIONS, RandomStep

OPS = types.SimpleNamespace(
    **{name: getattr(jnp, name) for name in ARRAY_FUNCTIONS},
    **{name: getattr(jax.nn, name) for name in ACTIVATIONS},
    sigmoid=jax.nn.sigmoid,
    detach=jax.lax.stop_gradient,
    layer_norm=lambda a: jax.nn.standardize(a, epsilon=0.01),
    rms_norm=lambda a: a * jax.lax.rsqrt(jnp.mean(a**2, -1, keepdims=True) + 0.01),
)
fused = functools.partial(fastrnn.jax.scan, strict=True)


@pytest.fixture(autouse=True)
def _in_float64():
    with jax.enable_x64():
        yield


def total(tree):
    return sum(jnp.sin(leaf + 0.3).sum() for leaf in jax.tree.leaves(tree))


def assert_same(function, *arguments):
    """`function(scan, ...)` with either scan."""
    found, expected = (
        jax.jit(functools.partial(function, scan))(*arguments) for scan in (fused, jax.lax.scan)
    )
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    scale = max(1, *(np.abs(leaf).max(initial=0) for leaf in jax.tree.leaves(expected)))
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-8 * scale, strict=True)


def check(seed):
    step = RandomStep(seed)

    def run(scan, arrays):
        xs, constant, states, params = arrays
        return scan(
            lambda state, x: step(OPS, params, x, state, constant)[::-1],
            states,
            xs,
            reverse=bool(seed % 2),
        )

    def with_derivatives(scan, arrays):
        gradient = jax.grad(lambda arrays: total(run(scan, arrays)))
        second = (
            jax.grad(lambda arrays: total(gradient(arrays)))(arrays)
            if seed % 3
            else jax.jvp(gradient, [arrays], [arrays])
        )
        return run(scan, arrays), gradient(arrays), second

    assert_same(with_derivatives, step.arrays())


@settings(max_examples=max(settings().max_examples // 20, 1))
@given(st.integers(0, 2**32))
def test_a_random_step(seed):
    check(seed)


def normal(*shapes):
    rng = np.random.default_rng(0)
    return [rng.normal(size=shape) / 2 for shape in shapes]


def elman(scan, w, h, xs):
    return scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, h, xs)


@pytest.mark.parametrize("name", ["LSTMCell", "GRUCell"])
def test_the_cells_of_equinox_under_vmap(name):
    equinox = pytest.importorskip("equinox")
    cell = getattr(equinox.nn, name)(3, 5, key=jax.random.key(0))
    h, xs = normal((5,), (4, 6, 3))

    def loss(cell, scan):
        def step(state, x):
            state = cell(x, state)
            return state, jax.tree.leaves(state)[0]

        return total(jax.vmap(lambda xs: scan(step, (h, h) if name == "LSTMCell" else h, xs))(xs))

    assert_same(lambda scan, cell: jax.value_and_grad(loss)(cell, scan), cell)


@pytest.mark.libraries
@pytest.mark.parametrize("name", ["LSTMCell", "OptimizedLSTMCell", "GRUCell", "MGUCell"])
def test_the_cells_of_flax(name):
    cell = getattr(pytest.importorskip("flax.linen"), name)(5, param_dtype=jnp.float64)
    (xs,) = normal((6, 4, 3))
    carry = cell.initialize_carry(jax.random.key(0), xs.shape[1:])

    def loss(params, scan):
        return total(scan(functools.partial(cell.apply, params), carry, xs))

    assert_same(
        lambda scan, params: jax.value_and_grad(loss)(params, scan),
        cell.init(jax.random.key(1), carry, xs[0]),
    )


def test_trees_flags_and_a_scan_without_inputs():
    def run(scan, w, h, xs):
        def step(carry, x):
            h = jnp.where(x["done"][:, None], 0.0, carry["h"])
            h = jax.nn.soft_sign(h @ w) * (1 - x["done"][:, None]) + jax.lax.clamp(
                -0.3, x["x"], 0.3
            )
            return {"h": h, "sum": carry["sum"] + h.sum(1)}, (
                h > 0,
                None,
                h[:, :2],
                jnp.ones(2),
                1.0,
            )

        first = scan(step, {"h": h, "sum": h[:, 0]}, {"x": xs, "done": xs[..., 0] > 0.3})
        return (
            first,
            scan(lambda h, _: (jnp.tanh(h @ w), None), h, None, 5),
            scan(lambda c, x: (c * x, c), 1.0, xs[:, 0, 0]),
        )

    assert_same(run, *normal((3, 3), (4, 3), (6, 4, 3)))


@pytest.mark.parametrize(
    "transform",
    [
        lambda f: jax.hessian(lambda w, h, xs: total(f(w, h, xs)), (0, 1)),
        lambda f: jax.jacfwd(f, (0, 1, 2)),
        lambda f: jax.grad(
            lambda *a: total(jax.grad(lambda *a: total(jax.grad(lambda *a: total(f(*a)))(*a)))(*a))
        ),
        lambda f: jax.grad(lambda *a: total(jax.jvp(f, a, a)), (0, 2)),
        lambda f: (
            lambda w, h, xs: jax.vmap(jax.grad(lambda *a: total(f(*a))), (None, 0, 1))(w, h, xs)
        ),
        lambda f: jax.grad(lambda *a: total(jax.checkpoint(f)(*a))),
    ],
    ids=["hessian", "jacfwd", "third", "reverse over forward", "per example", "checkpoint"],
)
def test_transforms(transform):
    assert_same(
        lambda scan, *a: transform(functools.partial(elman, scan))(*a),
        *normal((3, 3), (2, 3), (4, 2, 3)),
    )


def test_an_unused_output_with_an_infinite_slope_and_a_weak_type():
    def run(scan, xs):
        def loss(xs):
            return scan(lambda h, x: (h + x, (h + x, jnp.linalg.norm(h))), jnp.zeros(2), xs)[1][
                0
            ].sum()

        return jax.grad(loss)(xs), scan(lambda c, x: (c + x, c), 0.0, xs[:, 0])[1] * jnp.float32(2)

    assert_same(run, np.zeros((3, 2)))


@jax.custom_vjp
def reversed_gradient(x):
    return x


reversed_gradient.defvjp(lambda x: (x, None), lambda _, dy: (-dy,))


@jax.custom_jvp
def relu(x):
    return jnp.maximum(x, 0)


relu.defjvp(lambda primals, tangents: (relu(*primals), tangents[0]))


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (jnp.sin, r"lack \(sin\)"),
        (reversed_gradient, "gradient rule"),
        (relu, "gradient rule"),
        (lambda h: h - h.mean(0), "mixes the rows"),
        (lambda h: h[::-1], "mixes the rows"),
        (lambda h: h @ h.T @ h, "both change"),
        (lambda h: jax.lax.cond(h[0, 0] > 0, jnp.tanh, jnp.exp, h), "lack|mixes|int32"),
        (lambda h: h.astype("float32").astype("float64"), "float32"),
        (lambda h: (jax.debug.callback(lambda _: None, h), h)[1], "side effect"),
    ],
)
def test_what_cannot_be_fused_runs_plainly_and_says_why(function, cause):
    def loss(h, scan):
        return total(scan(lambda h, x: (function(h + x) / 4, h), h, xs))

    h, xs = normal((2, 3), (4, 2, 3))
    with pytest.raises(NotImplementedError, match=cause):
        loss(h, fused)
    with pytest.warns(UserWarning, match=cause):
        found = jax.grad(loss)(h, fastrnn.jax.scan)
    np.testing.assert_array_equal(found, jax.grad(loss)(h, jax.lax.scan))


def test_bad_arguments_raise_jaxs_own_errors():
    with pytest.raises(TypeError, match="carry"):
        fused(lambda h, x: (h[:1], None), jnp.ones(3), jnp.ones((4, 3)))
    with pytest.raises(ValueError, match="length"):
        fused(lambda h, x: (h, None), jnp.ones(3), jnp.ones((4, 3)), 5)
