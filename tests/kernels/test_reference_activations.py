"""The reference's activations and peepholes against finite differences, Keras and ONNX Runtime."""

import os

import numpy as np
import onnx
import onnxruntime
import pytest
import torch

os.environ["KERAS_BACKEND"] = "torch"

import keras

from fastrnn import reference
from fastrnn.convert import from_keras
from helpers import (
    HOST,
    assert_layer_gradients_match_differences,
    build,
    every_option,
    leaves,
    random_problem,
)

ACTIVATIONS = ["tanh", "relu", "linear", "sigmoid", "softsign"]
GATES = ["sigmoid", "hard_sigmoid", ("hard_sigmoid", 0.2), ["hard_sigmoid", 0.75]]
# Each activation and each kind of gate at least once.
each_pair = pytest.mark.parametrize(
    ("activation", "gate"),
    list(zip(ACTIVATIONS, [*GATES[::-1], "hard_sigmoid"], strict=True)),
    ids=str,
)
B, T, WIDTH, H = 3, 5, 4, 6


def reference_of(layer, activation="tanh", gate="sigmoid", peepholes=False):
    """The reference of `layer` with these options added."""
    params, rng = dict(layer.params), np.random.default_rng(2)
    options = {"activation": activation, "gate_activation": gate}
    if "nonlinearity" in layer.config:
        options = {"nonlinearity": activation}
    if peepholes:
        options["peepholes"] = True
        for key in [key for key in params if key.startswith("weight_hh")]:
            params[key.replace("hh", "ch")] = rng.uniform(-1, 1, 3 * layer.config["hidden_size"])
    return reference.Layer(type(layer)(**layer.config | options, params=params))


def saturating_problem(layer, *arguments, **options):
    """Some of its hard gates are clipped."""
    problem = random_problem(layer, *arguments, **options)
    return problem | {"x": 4 * problem["x"]}


def assert_agree(got, expected):
    for ours, theirs in zip(leaves(got).values(), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5 * np.abs(theirs).max())


@each_pair
@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru", "gru-reset-before"])
def test_gradients_match_finite_differences(cell, activation, gate):
    layer = build(cell, 2, 3, dtype="float64")
    oracle = reference_of(layer, activation, gate, peepholes=cell == "lstm")
    assert_layer_gradients_match_differences(oracle, saturating_problem(layer, 2, 3))


@pytest.mark.parametrize("cell", ["lstm-projected", "gru"])
def test_gradients_match_finite_differences_with_every_other_option(cell):
    config, call = every_option(cell)
    layer = build(cell, 2, 3, 2, reverse=True, dtype="float64", **config)
    oracle = reference_of(layer, "softsign", GATES[-1], peepholes="lstm" in cell)
    problem = random_problem(layer, 2, 3, "mask", resets=True, **call)
    assert_layer_gradients_match_differences(oracle, problem)


@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("SimpleRNN", {}),
        ("LSTM", {"recurrent_activation": "sigmoid"}),
        ("LSTM", {"recurrent_activation": "hard_sigmoid"}),
        ("GRU", {"recurrent_activation": "hard_sigmoid", "reset_after": True}),
        ("GRU", {"recurrent_activation": "hard_sigmoid", "reset_after": False}),
    ],
    ids=str,
)
def test_activations_match_keras(kind, options, activation, rng):
    def built(**options):
        peer = getattr(keras.layers, kind)(H, return_sequences=True, **options)
        peer.build((B, T, WIDTH))
        return peer

    peer = built(activation=activation, **options)
    plain = built(**{key: value for key, value in options.items() if key == "reset_after"})
    weights = [rng.uniform(-0.5, 0.5, weight.shape) for weight in peer.get_weights()]
    peer.set_weights(weights)
    plain.set_weights(weights)
    layer = from_keras(plain)
    problem = saturating_problem(layer, B, T)
    x = torch.tensor(problem["x"], requires_grad=True)
    y = peer(x)
    y.backward(torch.tensor(problem["dy"]))

    oracle = reference_of(layer, activation, options.get("recurrent_activation"))
    got = HOST.run(oracle, problem["x"], dy=problem["dy"])
    assert_agree((got["y"], got["dx"]), (y.detach().numpy(), x.grad.numpy()))


def onnx_functions(*options):
    """The attributes that name these functions. Only some of them take an alpha and a beta."""
    attributes = {"activations": [], "activation_alpha": [], "activation_beta": []}
    for option in options:
        name, slope = (option, 1 / 6) if isinstance(option, str) else option
        with_numbers = {"hard_sigmoid": ("HardSigmoid", slope, 0.5), "linear": ("Affine", 1.0, 0.0)}
        values = with_numbers.get(name, [name.title()])
        for attribute, value in zip(attributes.values(), values, strict=False):
            attribute.append(value)
    return {key: value for key, value in attributes.items() if value}


@each_pair
@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru", "gru-reset-before"])
def test_activations_and_peepholes_match_onnx_runtime(cell, activation, gate):
    layer = build(cell, WIDTH, H, time_major=True)
    kind, problem = type(layer).__name__, saturating_problem(layer, B, T)
    oracle = reference_of(layer, activation, gate, peepholes=kind == "LSTM")
    order, functions = {
        "RNN": ([0], [activation]),
        "LSTM": ([0, 3, 1, 2], [gate, activation, activation]),
        "GRU": ([1, 0, 2], [gate, activation]),
    }[kind]

    def blocks(name, order=order):
        parts = np.split(oracle.params[f"{name}_l0"].astype("float32"), len(order))
        return np.concatenate([parts[i] for i in order])[None]

    feed = {"X": problem["x"], "W": blocks("weight_ih"), "R": blocks("weight_hh")}
    feed |= {"B": np.hstack([blocks("bias_ih"), blocks("bias_hh")])}
    feed |= {"lengths": np.full(B, T, np.int32), **leaves(problem["state"], "state")}
    attributes = onnx_functions(*functions) | {"hidden_size": H}
    if kind == "LSTM":
        feed["P"] = blocks("weight_ch", [0, 2, 1])
    if kind == "GRU":
        attributes["linear_before_reset"] = int(layer.config["reset_after"])
    outputs, helper = ["y", "h", "c"][: 2 + (kind == "LSTM")], onnx.helper
    graph = helper.make_graph(
        [helper.make_node(kind, list(feed), outputs, **attributes)],
        cell,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(v.dtype), v.shape)
            for name, v in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in outputs],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)], ir_version=8)
    y, *state = onnxruntime.InferenceSession(model.SerializeToString()).run(None, feed)
    assert_agree(oracle(problem["x"], problem["state"]), (y[:, 0], *state))


def test_a_hard_sigmoid_has_no_gradient_at_or_beyond_its_corners():
    layer = build("gru", 1, 1, bias=False, dtype="float64")
    layer.params["weight_ih_l0"][:, 0], layer.params["weight_hh_l0"][:] = [0, 1, 0], 0
    x, ones = np.reshape([-3, -2, -1, 1, 2, 3], (6, 1, 1)), np.ones((6, 1, 1))
    oracle = reference_of(layer, gate=("hard_sigmoid", 0.25))
    got = HOST.run(oracle, x, ones.swapaxes(0, 1), ones)  # y is the gate z
    assert got["y"].ravel().tolist() == [0, 0, 0.25, 0.75, 1, 1]
    assert got["dx"].ravel().tolist() == [0, 0, 0.25, 0.25, 0, 0]


def test_the_output_peephole_sees_c_before_the_norm_and_zoneout():
    layer = build("lstm", WIDTH, H, layer_norm=True, zoneout=0.25, dtype="float64")
    for name in ("ln_weight_ih", "ln_weight_hh", "bias_ih", "bias_hh"):
        layer.params[f"{name}_l0"][:] = 0  # the gates see nothing but their peepholes
    oracle, problem = reference_of(layer, "sigmoid", peepholes=True), random_problem(layer, B, 1)
    p = {name.removesuffix("_l0"): torch.tensor(value) for name, value in oracle.params.items()}
    (h, c), (p_i, p_f, p_o) = map(torch.tensor, problem["state"]), p["weight_ch"].chunk(3)
    new_c = (p_f * c).sigmoid() * c + (p_i * c).sigmoid() * 0.5
    normed = torch.nn.functional.layer_norm(new_c, [H], p["ln_weight_c"], p["ln_bias_c"])
    new_h = (p_o * new_c).sigmoid() * normed.sigmoid()
    expected = new_h.lerp(h, 0.25).numpy(), new_c.lerp(c, 0.25).numpy()
    assert_agree(oracle(problem["x"], problem["state"])[1], expected)
