"""Bad input to fastrnn.jax, and what it does not support."""

import shutil
import subprocess
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fastrnn.jax
from fastrnn import _cpu
from fastrnn.jax import _xla

LSTM = fastrnn.jax.LSTM(3, 5, recurrent_dropout=0.5)
X, H = np.ones((2, 4, 3), "float32"), np.ones((1, 2, 5), "float32")
TARGETS = np.zeros((2, 4), int)


@pytest.fixture(scope="module")
def params():
    return LSTM.init(jax.random.key(0))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", X[0]),
        ("x", X[..., :2]),
        ("x", X[None, None]),
        ("x", X.astype("complex64")),
        ("state", H),
        ("state", (H, H[0])),
        ("lengths", np.ones(3, int)),
        ("lengths", np.ones(2)),
        ("mask", np.ones((4, 2), bool)),
        ("reset", np.ones(2, bool)),
        ("key", np.ones(3)),
        ("params", {}),
    ],
)
def test_a_bad_argument_is_named_while_tracing(params, name, value):
    arguments = {"params": params, "x": X, name: value}
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        jax.eval_shape(lambda given: LSTM.apply(**given), arguments)


def test_a_bad_shape_is_that_of_one_example_under_vmap(params):
    with pytest.raises(ValueError, match=r"lengths must have shape \(2,\), .* got \(\)"):
        jax.vmap(lambda n: LSTM.apply(params, X, lengths=n))(np.array([1, 2]))
    with pytest.raises(ValueError, match=r"params\['bias_hh_l0'\] must have shape \(20,\)"):
        LSTM.apply(params | {"bias_hh_l0": np.ones(3)}, X)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("logits", X[0, 0]),
        ("targets", TARGETS.T),
        ("targets", TARGETS + 0.5),
        ("weights", np.ones(2)),
        ("lengths", np.ones(4, int)),
        ("reduction", "mean given=0"),
        ("label_smoothing", 2),
    ],
)
def test_a_bad_argument_of_a_loss_is_named_while_tracing(name, value):
    arguments = {"logits": X, "targets": TARGETS, name: value}
    with pytest.raises((ValueError, TypeError), match=rf"^{name}\b"):
        jax.eval_shape(lambda: fastrnn.jax.sequence_loss(**arguments))


@pytest.mark.parametrize("bad", [-1, 5, 2**31 - 1, -(2**31)])
def test_a_bad_value_is_an_error_in_a_compiled_function(params, bad):
    rnn, numbers = fastrnn.jax.RNN(5, 2, tokens=True), jnp.array([1, bad])
    functions = {
        "lengths": lambda n: jax.grad(lambda x: LSTM.apply(params, x, lengths=n)[0].sum())(X),
        "x": lambda n: rnn.apply(rnn.init(jax.random.key(0)), n[None]),
        "targets": lambda n: fastrnn.jax.sequence_loss(H[0], n),
    }
    for name, function in functions.items():
        with pytest.raises(jax.errors.JaxRuntimeError, match=rf"{name} must .* got {bad} in row"):
            jax.block_until_ready(jax.jit(function)(numbers))


def in_shard_map(function):
    mesh = jax.make_mesh((1,), ("rows",), (jax.sharding.AxisType.Auto,))
    return jax.jit(jax.shard_map(function, mesh=mesh, in_specs=jax.P(), out_specs=jax.P()))


# The rows have a bad length, a bad number, one that is only padding, and none.
NUMBERS, LENGTHS = np.array([[1, 2], [5, 2], [1, -1], [1, 2]]), np.array([3, 2, 1, 2])


@pytest.mark.parametrize("time_major", [False, True])
def test_in_shard_map_a_bad_length_or_token_costs_only_its_row(time_major):
    rnn = fastrnn.jax.RNN(5, 3, tokens=True, time_major=time_major)
    params = rnn.init(jax.random.key(0))

    def rows(tokens, lengths):
        y, h = rnn.apply(params, tokens.T if time_major else tokens, lengths=lengths)
        return y.swapaxes(0, 1) if time_major else y, h[0]

    expected = rows(NUMBERS[2:], LENGTHS[2:])
    for got, good in zip(in_shard_map(rows)(NUMBERS, LENGTHS), expected, strict=True):
        assert np.isnan(got[:2]).all()
        np.testing.assert_allclose(got[2:], good, 1e-5, equal_nan=False)


@pytest.mark.parametrize("linear", [False, True])
def test_in_shard_map_a_bad_length_or_target_costs_only_its_row(linear):
    def rows(x, targets, lengths):
        options = {"lengths": lengths, "reduction": "per_sequence", "ignore_index": 0}
        if linear:
            return fastrnn.jax.linear_sequence_loss(x, np.eye(5), None, targets, **options)
        return fastrnn.jax.sequence_loss(x, targets, **options)

    def both(x, *rest):
        return rows(x, *rest), jax.grad(lambda x: rows(x, *rest).sum())(x)[:, 0]

    x = np.ones((4, 2, 5), "float32")
    expected = both(x[2:], NUMBERS[2:], LENGTHS[2:])
    for got, good in zip(in_shard_map(both)(x, NUMBERS, LENGTHS), expected, strict=True):
        assert np.isnan(got[:2]).all()
        np.testing.assert_allclose(got[2:], good, 1e-5, equal_nan=False)


def test_the_linear_loss_takes_a_precision():
    arguments = X, np.ones((5, 3)), None, TARGETS
    assert fastrnn.jax.linear_sequence_loss(*arguments, precision="bf16") == pytest.approx(
        np.log(5)
    )
    with pytest.raises(ValueError, match="precision must be"):
        fastrnn.jax.linear_sequence_loss(*arguments, precision="int4")


@pytest.mark.parametrize("targets", [np.array([0, 2**32]), lambda: jnp.uint32([0, 2**32 - 100])])
def test_a_large_integer_does_not_wrap_round_to_a_valid_one(targets):
    with pytest.raises(jax.errors.JaxRuntimeError, match="targets must lie between"):
        float(fastrnn.jax.sequence_loss(H[0], targets() if callable(targets) else targets))


def test_what_is_unsupported_says_so(params):
    def loss(x):
        return LSTM.apply(params, x)[0].sum()

    def entropy(x):
        return fastrnn.jax.sequence_loss(x, TARGETS)

    symbolic = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4, 3"), "float32")
    attempts = {
        "forward-mode": lambda: jax.jvp(entropy, [X], [X]),
        "second derivatives": lambda: jax.grad(lambda x: jax.grad(entropy)(x).sum())(X),
        "the platform cuda": lambda: jax.jit(loss).trace(X).lower(lowering_platforms=("cuda",)),
        "jax.export": lambda: jax.export.export(jax.jit(loss))(X),
        "symbolic shapes": lambda: jax.eval_shape(loss, symbolic),
        "a gradient for weights": lambda: jax.grad(fastrnn.jax.sequence_loss, 2)(
            X, TARGETS, X[..., 0]
        ),
    }
    for name, attempt in attempts.items():
        with pytest.raises(NotImplementedError, match=f"does not support .*{name}"):
            attempt()


def test_options_are_checked_at_once():
    with pytest.raises(ValueError, match="device must be 'cpu'"):
        fastrnn.jax.RNN(1, 1, device="cuda")
    with pytest.raises(ValueError, match="bidirectional or reverse"):
        fastrnn.jax.RNN(1, 1, bidirectional=True, reverse=True)
    with pytest.raises(ValueError, match="jax_enable_x64"):
        fastrnn.jax.RNN(1, 1, dtype="float64").init(jax.random.key(0))


def test_a_refused_handler_is_an_error_that_says_so(params, monkeypatch):
    def refuse(*arguments, **options):
        raise jax.errors.JaxRuntimeError("incompatible version")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    monkeypatch.setattr(_xla, "refusal", _xla.refusal.__wrapped__)
    with pytest.raises(RuntimeError, match=r"refuses fastrnn's handler.*incompatible version"):
        LSTM.apply(params, X)


def test_a_tape_of_another_size_is_never_written(params):
    if len(isas := _cpu.available_isas()) < 2:
        pytest.skip("needs two instruction sets")
    _cpu.set_isa(isas[-1])
    compiled = jax.jit(jax.grad(lambda x: LSTM.apply(params, x[:, :3])[0].sum())).lower(X).compile()
    _cpu.set_isa(isas[0])
    with pytest.raises(jax.errors.JaxRuntimeError, match="another instruction set"):
        jax.block_until_ready(compiled(X))


@pytest.mark.skipif(not shutil.which("c++"), reason="needs a compiler")
def test_our_declarations_are_those_of_xlas_header():
    here = Path(__file__).parent
    headers = ["-I", here.parents[1] / "csrc", "-isystem", jax.ffi.include_dir()]
    subprocess.run(
        ["c++", "-std=c++20", "-fsyntax-only", *headers, here / "check_abi.cpp"], check=True
    )
