"""Bad input raises ValueError or TypeError, and the message names the argument."""

import numpy as np
import pytest

import fastrnn
from fastrnn import train
from helpers import build, random_loss_problem, random_problem


def refused(name):
    return pytest.raises((TypeError, ValueError), match=rf"\b{name}\b")


def cases(**values):
    """Parametrise over `name` and each of its bad values."""
    rows = [
        pytest.param(name, value, id=f"{name}-{i}")
        for name, bad_values in values.items()
        for i, value in enumerate(bad_values)
    ]
    return pytest.mark.parametrize(("name", "value"), rows)


H = np.zeros((2, 3, 6))  # a state of the layer below, whose x is [3,5,4]
BAD_LENGTHS = [[5, -1, 2], [5, 6, 2], [5, 2**32 + 1, 2], [5, 2], [[5, 2, 2]], 3, [1.5, 2, 2], "abc"]
BAD_FLAGS = [np.ones((5, 3), bool), np.ones(5, bool), np.full((3, 5), 2), np.full((3, 5), 0.5)]
BAD_STATES = [H, (H,), (H, H, H), (H, H[:1]), (H[:, :1], H), (H[0], H[0]), (H, H[..., :5]), "hc"]


@pytest.fixture
def layer():
    return build("lstm", 4, 6, 2)


@cases(
    input_size=[0, -1, 2.5, "4", None],
    hidden_size=[0, -1, 2.5],
    num_layers=[0, 1.5],
    dropout=[-0.1, 1.1, np.nan, "0.5"],
    recurrent_dropout=[-0.1, 1.1, np.nan, "0.5", None],
    zoneout=[-0.1, 1.1, np.nan, (0.5, 0.05)],
    layer_norm=["no", 0.5],
    dtype=["float16", "int32", "nonsense"],
    proj_size=[-1, 6, 7, 1.5],
    seed=[-1, 1.5, "a"],
    bidirectional=["no"],
    nonlinearity=["relu"],
    reset_after=[True],
)
def test_constructor(name, value):
    with refused(name):
        fastrnn.LSTM(**{"input_size": 4, "hidden_size": 6, "num_layers": 2, name: value})


def test_options_of_one_cell_or_in_conflict():
    with refused("nonlinearity"):
        fastrnn.RNN(4, 6, nonlinearity="gelu")
    with refused("proj_size"):
        fastrnn.GRU(4, 6, proj_size=3)
    with refused("time_major"):
        fastrnn.GRU(4, 6, batch_first=True)
    with refused("freeze"):
        fastrnn.GRU(4, 6, precision="int8")
    with refused("reverse"):
        fastrnn.GRU(4, 6, bidirectional=True, reverse=True)
    with refused("layer_norm"):
        fastrnn.GRU(4, 6, layer_norm=True, reset_after=False)


@pytest.mark.parametrize("kind", [fastrnn.GRU, fastrnn.RNN])
def test_only_an_lstm_returns_cells(kind):
    layer = kind(4, 6)
    for call in (layer, layer.forward, layer.freeze()):
        with refused("return_cells"):
            call(np.zeros((3, 5, 4)), return_cells=True)


def test_dropout_on_one_layer_warns():
    with pytest.warns(UserWarning, match="dropout"):
        fastrnn.LSTM(4, 6, dropout=0.5)


@cases(
    x=[
        np.zeros((3, 5, 7)),
        np.zeros((5, 4)),
        np.zeros((1, 3, 5, 4)),
        np.zeros((3, 5, 4), complex),
        np.full((3, 5, 4), "1"),
        [[[1, 2, 3, 4]], [[1, 2]]],
        None,
    ],
    state=BAD_STATES,
    lengths=BAD_LENGTHS,
    mask=BAD_FLAGS,
    reset=BAD_FLAGS,
    return_cells=["no"],
)
def test_calls(layer, name, value):
    for call in (layer, layer.forward, layer.freeze()):
        with refused(name):
            call(**{"x": np.zeros((3, 5, 4)), name: value})


def test_a_message_says_what_came_and_what_was_expected():
    with pytest.raises(ValueError, match=r"\bx\b") as error:
        fastrnn.GRU(41, 6)(np.zeros((3, 5, 73)))
    assert "41" in str(error.value)
    assert "73" in str(error.value)


def test_lengths_with_a_mask(layer):
    with refused("mask"):
        layer(np.zeros((3, 5, 4)), lengths=[5, 5, 5], mask=np.ones((3, 5), bool))


def test_a_pair_is_no_state_for_a_gru():
    with refused("state"):
        fastrnn.GRU(4, 6, 2)(np.zeros((3, 5, 4)), (H, H))


@cases(seed=[-1, 2**64, 0.5])
def test_forward(name, value):
    with refused(name):
        fastrnn.GRU(4, 6, 2, dropout=0.5).forward(np.zeros((3, 5, 4)), **{name: value})


@cases(
    x=[[[0, 4]], [[0, -1]], [[0, 2**32]], np.uint64([[2**64 - 1]]), [[0.5, 1]], [0, 1], [[[0] * 4]]]
)
def test_tokens(name, value):
    layer = fastrnn.GRU(4, 6, tokens=True)
    for call in (layer, layer.forward, layer.freeze()):
        with refused(name):
            call(value)


@cases(
    tape=[None, "tape"],
    dy=[np.zeros((3, 5, 4)), np.zeros((5, 3, 6)), np.zeros((3, 6)), np.zeros((1, 5, 6)), 1.0],
    dstate=BAD_STATES,
)
def test_backward(layer, name, value):
    _, _, tape = layer.forward(np.zeros((3, 5, 4)))
    with refused(name):
        layer.backward(**{"tape": tape, name: value})


@cases(dy=[np.zeros((2, 5, 6)), (None,), (None,) * 3, (None, H), (H, None), (None, "cells")])
def test_backward_through_cells(layer, name, value):
    _, _, tape = layer.forward(np.zeros((2, 5, 4)), return_cells=True)
    with refused(name):
        layer.backward(tape, value)


def test_a_pair_of_gradients_without_cells(layer):
    y, _, tape = layer.forward(np.zeros((2, 5, 4)))
    for dy in [(y, y), (y, None)]:
        with refused("dy"):
            layer.backward(tape, dy)


def test_the_tape_of_an_identical_layer(layer):
    _, _, tape = build("lstm", 4, 6, 2).forward(np.zeros((3, 5, 4)))
    with refused("tape"):
        layer.backward(tape)


@pytest.mark.parametrize("tokens", [False, True])
def test_an_optimiser_step_between_forward_and_backward(tokens):
    layer = build("lstm", 40, 60, tokens=tokens)
    problem = random_problem(layer, 3, 5)
    _, _, tape = layer.forward(problem["x"])
    train.Adam([layer], 1e-3).step([layer.backward(tape, problem["dy"])])
    with refused("param(eter)?s"):
        layer.backward(tape, problem["dy"])


@cases(weight_hh_l1=[np.zeros((24, 5), np.float32), np.zeros(3, np.float32), None])
def test_a_parameter_replaced_by_something_else(layer, name, value):
    layer.params[name] = value
    for call in (lambda: layer(np.zeros((3, 5, 4))), layer.freeze):
        with refused(name):
            call()


@pytest.mark.parametrize("hidden", [None, 4], ids=["logits", "linear"])
@cases(
    targets=[
        *(np.full((3, 5), target) for target in (7, -1, 2**32, 0.5)),
        *(np.full((3, 5), 2**64 - 100, order + "u8") for order in "<>"),
        np.zeros((5, 3), int),
        np.zeros((3, 5, 7), int),
        None,
    ],
    weights=[np.ones(7), np.ones((3, 1)), -np.ones((3, 5)), np.full((3, 5), "1")],
    lengths=BAD_LENGTHS,
    reduction=["average", None],
    label_smoothing=[-0.1, 1.1, np.nan, "0.1"],
    ignore_index=[0.5, "pad"],
    dloss=[np.ones(3), "1"],
)
def test_losses(hidden, name, value):
    problem = random_loss_problem((3, 5), 7, "float32", hidden, ragged=False) | {name: value}
    loss = fastrnn.linear_sequence_loss_with_grad if hidden else fastrnn.sequence_loss_with_grad
    with refused(name):
        loss(**problem)


@cases(
    logits=[np.zeros(7), np.zeros((1, 3, 5, 7)), np.zeros((3, 5, 0)), np.zeros((3, 5, 7), complex)],
    out=[
        np.zeros((3, 5, 6), np.float32),
        np.zeros((3, 5, 7), np.int32),
        np.broadcast_to(np.float32(0), (3, 5, 7)),
        [0.0],
    ],
)
def test_sequence_loss(name, value):
    with refused(name):
        fastrnn.sequence_loss_with_grad(**random_loss_problem((3, 5), 7, "float32") | {name: value})


@cases(
    x=[np.zeros((3, 5, 6)), np.zeros(4)],
    weight=[np.zeros((4, 7)), np.zeros(7)],
    bias=[np.zeros(4), np.zeros((1, 7))],
)
def test_linear_sequence_loss(name, value):
    problem = random_loss_problem((3, 5), 7, "float32", 4) | {name: value}
    with refused(name):
        fastrnn.linear_sequence_loss_with_grad(**problem)


def test_lengths_without_a_time_axis():
    with refused("lengths"):
        fastrnn.sequence_loss(np.zeros((2, 7)), [0, 1], lengths=[1, 1])


def test_a_refused_loss_leaves_out_alone():
    logits = np.ones((3, 7), np.float32)
    with refused("targets"):
        fastrnn.sequence_loss_with_grad(logits, [0, 1, 7], out=logits)
    assert (logits == 1).all()


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_thread_count(count):
    before = fastrnn.get_num_threads()
    with pytest.raises((TypeError, ValueError), match=r"\bn\b|thread"):
        fastrnn.set_num_threads(count)
    assert fastrnn.get_num_threads() == before
