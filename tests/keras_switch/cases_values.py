"""With the switch on, every back end computes what Keras's own code does."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from keras_helpers import (
    BACKEND,
    assert_close,
    assert_same_with_the_switch,
    built,
    framework,
    gradients,
    normal,
    switched,
    total,
)

import fastrnn.keras
from devices import has_bf16_products
from helpers import ACTIVATIONS, HOST
from random_cases import SEEDS, chance, choice, independent

BATCH, STEPS, INPUTS, UNITS = 5, 4, 3, 6
X = normal(BATCH, STEPS, INPUTS)
# Left padding, a hole, right padding, no live step and no padding.
MASK = np.array([[0, 0, 1, 1], [1, 0, 0, 1], [0, 1, 1, 0], [0, 0, 0, 0], [1, 1, 1, 1]], bool)
GATES = "sigmoid" if BACKEND == "torch" else "hard_sigmoid"  # PyTorch's has no second derivative

pytestmark = pytest.mark.filterwarnings("ignore:.*input with a mask attached")


def compiled(function):
    """Quicker than compiling each operation by itself. It traces anew at each call."""
    return lambda *a: (
        framework.jit(lambda *a: function(*a))(*a) if BACKEND == "jax" else function(*a)
    )


def as_function(layer, state=False, mask=None, training=False):
    """The layer's outputs as a function of x, its state and its weights, and those."""
    directions = (
        [layer.forward_layer, layer.backward_layer] if hasattr(layer, "merge_mode") else [layer]
    )
    widths = [width for direction in directions for width in direction.state_size] * state
    states = [normal(BATCH, width, seed=i) for i, width in enumerate(widths)]
    fixed = [variable.numpy() for variable in layer.non_trainable_variables]
    mask = None if mask is None else ops.array(mask)

    def call(x, *rest):
        initial, weights = list(rest[: len(states)]), rest[len(states) :]
        arguments = {"initial_state": initial or None, "mask": mask, "training": training}
        variables = *layer.trainable_variables, *layer.non_trainable_variables
        values = *weights, *map(ops.array, fixed)
        with keras.StatelessScope(zip(variables, values, strict=True)):
            return layer(x, **arguments)

    values = [X, *states, *(variable.numpy() for variable in layer.trainable_variables)]
    return call, [ops.array(value, layer.variable_dtype) for value in values]


def check(layer, tolerance=2e-5, **options):
    call, arguments = as_function(built(layer, X.shape), **options)
    both = compiled(lambda *a: (call(*a), gradients(lambda *a: total(call(*a)), a)))
    assert_same_with_the_switch(lambda: both(*arguments), tolerance=tolerance)


@st.composite
def any_layer(draw):
    kind = draw(choice("SimpleRNN", "LSTM", "GRU"))
    options = {name: draw(st.booleans()) for name in ("return_sequences", "return_state")}
    options |= {name: draw(chance(30)) for name in ("go_backwards", "zero_output_for_mask")}
    options |= {name: 0.4 * draw(chance(40)) for name in ("dropout", "recurrent_dropout")}
    options |= {"use_bias": not draw(chance(25)), "activation": draw(choice(*ACTIVATIONS))}
    options |= {"units": draw(choice(UNITS, UNITS, 17)), "seed": 1}
    if kind != "SimpleRNN":
        options["recurrent_activation"] = draw(choice("sigmoid", "hard_sigmoid"))
    if kind == "GRU":
        options["reset_after"] = draw(st.booleans())
    merge = draw(choice("sum", "mul", "ave", "concat", None)) if draw(chance(30)) else False
    call = {"state": draw(st.booleans()), "training": not draw(chance(25))}
    if draw(chance(70)):
        call["mask"] = np.random.default_rng(draw(SEEDS)).random(MASK.shape) < 0.5
    return kind, options, merge, call


@settings(max_examples=settings().max_examples // (8 if BACKEND == "jax" else 4))
@given(independent(any_layer()))
def test_any_layer(case):
    kind, options, merge, call = case
    options = options | {"kernel_initializer": "zeros", "recurrent_initializer": "zeros"}
    layer = getattr(layers, kind)(**options | ({} if merge is False else {"go_backwards": False}))
    check(layer if merge is False else layers.Bidirectional(layer, merge), **call)


@pytest.mark.parametrize("sequences", [False, True])
@pytest.mark.parametrize(
    "options",
    [{}, {"go_backwards": True}, {"zero_output_for_mask": True}, {"unroll": True}],
    ids=str,
)
def test_the_output_at_masked_steps(sequences, options):
    layer = built(layers.SimpleRNN(UNITS, return_sequences=sequences, **options), X.shape)
    call, arguments = as_function(layer, state=True, mask=MASK[..., None])
    assert_same_with_the_switch(lambda: compiled(call)(*arguments))


@pytest.mark.parametrize(
    "make",
    [
        lambda: layers.LSTM(UNITS, return_sequences=True, go_backwards=True),
        lambda: layers.GRU(
            UNITS, dropout=0.3, recurrent_dropout=0.3, seed=1, recurrent_activation=GATES
        ),
    ],
    ids=["lstm", "gru"],
)
def test_a_gradient_penalty(make):
    call, arguments = as_function(built(make(), X.shape), mask=MASK, training=True)

    def penalty(x, *weights):
        (dx,) = gradients(lambda x: total(call(x, *weights)), [x])
        return ops.sum(dx**2)

    assert_same_with_the_switch(lambda: compiled(lambda *a: gradients(penalty, a))(*arguments))


@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_float16", 0.01), ("mixed_bfloat16", 0.08)]
)
def test_mixed_precision(policy, tolerance):
    layer = layers.LSTM(UNITS, return_sequences=True, dropout=0.5, seed=1, dtype=policy)
    check(layer, tolerance, mask=MASK, training=True)
    with switched():
        assert keras.backend.standardize_dtype(layer(X).dtype) == layer.compute_dtype


@pytest.mark.parametrize(
    ("activation", "calls"), [("softmax", 1), (lambda x: ops.softmax(x, axis=0), STEPS)]
)
def test_a_dense_head_is_one_product_and_gives_the_same_loss(activation, calls, monkeypatch):
    layer = built(layers.TimeDistributed(layers.Dense(2, activation)), X.shape)
    own, seen = layers.Dense.call, []
    monkeypatch.setattr(layers.Dense, "call", lambda *a, **k: seen.append(1) or own(*a, **k))

    def loss(x):  # so sure that it matters whether the loss clips probabilities or finds the logits
        y = layer(30 * x, mask=ops.array(MASK))
        return ops.sum(keras.losses.categorical_crossentropy(ops.ones_like(y), y))

    def compute():
        return compiled(lambda x: (loss(x), gradients(loss, [x])))(ops.array(X))

    expected = compute()
    seen.clear()
    with fastrnn.keras.enable():
        assert_close(compute(), expected)
    assert len(seen) == 2 * calls


def test_float64():
    layer = built(layers.GRU(UNITS, dtype="float64"), X.shape)
    tolerance = 1e-5 if keras.config.x64_mode() == "off" else 1e-12
    assert_same_with_the_switch(lambda: layer(X.astype("float64")), tolerance=tolerance)


def test_a_whole_fit_ends_in_the_same_weights():
    rng = np.random.default_rng(0)
    words, labels = rng.integers(4, size=(12, STEPS)), rng.random((12, 1), "float32")

    def fit():
        keras.utils.set_random_seed(0)
        rates = {"dropout": 0.2, "recurrent_dropout": 0.2}
        model = keras.Sequential(
            [
                keras.Input([None], batch_size=4, dtype="int32"),
                layers.Embedding(4, INPUTS, mask_zero=True),
                layers.Bidirectional(layers.GRU(UNITS, return_sequences=True, **rates)),
                layers.LSTM(1, stateful=True),
            ]
        )
        model.compile(keras.optimizers.SGD(0.5), "mse")
        before = model.get_weights()
        losses = model.fit(words, labels, 4, epochs=2, shuffle=False, verbose=0).history["loss"]
        assert all(
            np.abs(a - b).max() > 1e-5 for a, b in zip(before, model.get_weights(), strict=True)
        )
        return ops.array(losses), model.get_weights(), model.predict_on_batch(words[:4, :3])

    assert_same_with_the_switch(fit)


def test_the_switch_may_allow_rounded_products():
    x = normal(2, 3, 32)
    layer = built(layers.SimpleRNN(32), x.shape)
    exact = layer(x)
    with switched(precision="bf16"):
        rounded = layer(x)
    assert_close(rounded, exact, 0.1)
    assert np.allclose(*map(ops.convert_to_numpy, (rounded, exact)), 0, 1e-4) != has_bf16_products(
        HOST
    )
