"""The layers and the loss of `fastrnn.train`, against PyTorch."""

import numpy as np
import pytest
import torch
from train_helpers import arrays, gradients, leaf, to_numpy

import fastrnn
from fastrnn import Gradients, _cpu, train
from fastrnn.train import _operations
from helpers import assert_close, assert_same, build, map_arrays


@pytest.mark.parametrize("grid", [(), (0,), (3,), (3, 5)])
def test_linear_matches_pytorch(dtype, grid, rng):
    layer = train.Linear(4, 6, dtype=dtype, seed=0)
    layer.params["bias"][...] = rng.standard_normal(6)
    x, dy = rng.standard_normal((*grid, 4)).astype(dtype), rng.standard_normal((*grid, 6))
    params, inputs = map_arrays(leaf, (layer.params, x))
    expected = torch.nn.functional.linear(inputs, **params)
    expected.backward(torch.tensor(dy))

    y, tape = layer.forward(x)
    assert_same(layer(x), y)
    x[...] = layer.params["weight"][...] = np.nan  # the tape has its own copies
    grads = Gradients(*map_arrays(lambda tensor: tensor.grad, (params, inputs)))
    assert_close((y, layer.backward(tape, dy)), to_numpy((expected, grads)), dtype, terms=15)


@pytest.mark.parametrize("grid", [(), (0,), (3, 5)])
def test_embedding_matches_pytorch(dtype, grid, rng):
    layer = train.Embedding(4, 6, dtype=dtype, seed=0)
    x, dy = rng.integers(4, size=grid), rng.standard_normal((*grid, 6))
    weight = leaf(layer.params["weight"])
    expected = torch.nn.functional.embedding(torch.tensor(x), weight)
    expected.backward(torch.tensor(dy))

    y, tape = layer.forward(x)
    assert_same(layer(x), y)
    x[...] = 0
    grads = Gradients({"weight": weight.grad}, None)
    assert_close((y, layer.backward(tape, dy)), to_numpy((expected, grads)), dtype, terms=15)


def train_once(sizes, dtype, order):
    """Everything that a step of an embedding and a linear layer computes."""
    (entries, width, outputs, count), rng = sizes, np.random.default_rng(0)
    table = train.Embedding(entries, width, dtype=dtype, seed=0)
    head = train.Linear(width, outputs, dtype=dtype, seed=1)
    head.params["bias"] += 1
    layers, tokens = [table, head], rng.integers(entries, size=count) // 2 * 2
    for layer in layers:
        layer.params["weight"] = np.asarray(layer.params["weight"], order=order)
    x, table_tape = table.forward(tokens)
    y, head_tape = head.forward(x)
    head_grads = head.backward(head_tape, np.asarray(np.sin(y), order=order))
    grads = [table.backward(table_tape, head_grads.x), head_grads]
    norm = train.clip_grad_norm(grads, 0.5)
    for kind in (train.Adam, train.RMSProp):
        kind(layers, eps=0.1).step(grads)
    return (
        y,
        head_grads.x,
        np.asarray(norm, dtype),
        arrays(grads),
        map_arrays(np.ravel, arrays(layers)),
    )


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    "sizes", [(1, 1, 1, 1), (7, 17, 1, 301), (300, 1, 33, 90), (40, 1031, 9, 23), (9, 65, 3, 4200)]
)
def test_the_extension_computes_what_numpy_does(cpu, dtype, sizes, order, monkeypatch):
    """NumPy's way is the one that CuPy's arrays take."""
    _cpu.override_plan(grain=1)
    fastrnn.set_num_threads(3)
    got = train_once(sizes, dtype, order)
    monkeypatch.setattr(_operations, "are_native", lambda *_, **__: False)
    assert_close(got, train_once(sizes, dtype, order), dtype, terms=sum(sizes))


def test_the_thread_count_changes_no_bit_of_a_step(dtype):
    _cpu.override_plan(grain=1)
    results = []
    for threads in (1, 2, 5):
        fastrnn.set_num_threads(threads)
        layers = [train.Embedding(301, 67, dtype=dtype, seed=0)]
        grads = [gradients(layers[0], np.arange(999) ** 2 % 301)]
        norm = train.clip_grad_norm(grads, 1.0)
        train.Adam(layers).step(grads)
        results.append((norm, arrays(grads), arrays(layers)))
    assert_same(tuple(results[1:]), (results[0],) * 2)


@pytest.mark.parametrize("kind", [train.Linear, train.Embedding])
def test_the_seed_fixes_the_initial_values(kind):
    first, twin, other = (kind(4, 6, seed=seed).params["weight"] for seed in (0, 0, 1))
    assert_same(first, twin)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_mse_matches_pytorch(dtype, reduction, rng):
    y, target = rng.standard_normal((3, 5)).astype(dtype), rng.standard_normal((3, 5))
    output = leaf(y)
    loss = torch.nn.functional.mse_loss(output, torch.tensor(target), reduction=reduction)
    loss.sum().backward()
    got = train.mse_loss_with_grad(y, target, reduction)
    assert_close(got, to_numpy((loss, output.grad)), dtype, terms=15)


def test_mse_of_unsigned_and_of_empty_arrays():
    assert train.mse_loss_with_grad(np.uint8([0]), np.uint8([200]))[0] == 40_000
    assert train.mse_loss_with_grad([], [])[0] == 0


@pytest.mark.parametrize(("in_size", "out_size"), [(1, 1), (4, 1), (1, 4), (3, 2)])
def test_linear_sums_millions_of_positions_precisely(backend, device, in_size, out_size):
    layer, count = train.Linear(in_size, out_size, device=device), 2_000_003
    _, tape = backend.call(layer.forward, np.full((count, in_size), 0.3, "float32"))
    grads = backend.call(layer.backward, tape, np.full((count, out_size), 0.1, "float32"))
    np.testing.assert_allclose(grads.params["weight"], 0.03 * count, rtol=5e-5)
    np.testing.assert_allclose(grads.params["bias"], 0.1 * count, rtol=3e-6)


def test_a_frequent_token_is_summed_precisely(backend, device):
    layer, count = train.Embedding(3, 2, device=device), 1_000_003
    _, tape = backend.call(layer.forward, np.ones(count, int))
    grads = backend.call(layer.backward, tape, np.full((count, 2), 0.1, "float32"))
    np.testing.assert_allclose(grads.params["weight"].T, [[0, 0.1 * count, 0]] * 2, rtol=2e-7)


def test_mse_sums_millions_of_positions_precisely():
    y = np.full((2_000_000, 3), 0.1, "float32")
    assert train.mse_loss_with_grad(y, 0 * y)[0] == pytest.approx(0.01, rel=2e-5)


@pytest.mark.parametrize("count", [256, 257, 512, 4096, 4097, 9000])
def test_long_sums_count_each_position_once(backend, device, dtype, count, rng):
    """Small integers add up exactly."""
    tokens, dy = 2 * rng.integers(4, size=count), rng.integers(-9, 9, (count, 3)).astype(dtype)
    x = np.eye(9, dtype=dtype)[tokens]
    for kind, inputs, expected in (
        (train.Linear, x, {"weight": dy.T @ x, "bias": dy.sum(axis=0)}),
        (train.Embedding, tokens, {"weight": x.T @ dy}),
    ):
        layer = kind(9, 3, dtype=dtype, device=device)
        _, tape = backend.call(layer.forward, inputs)
        assert_same(backend.call(layer.backward, tape, dy).params, expected)


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("in_size", lambda: train.Linear(0, 3)),
        ("size", lambda: train.Embedding(4, 2.5)),
        ("dtype", lambda: train.Linear(4, 3, dtype="int32")),
        ("dtype", lambda: train.Linear(4, 3, dtype="nonsense")),
        ("seed", lambda: train.Linear(4, 3, seed=-1)),
        ("x", lambda: train.Linear(4, 3)(np.zeros((4, 3)))),
        ("x", lambda: train.Linear(4, 3)([[1], [1, 2]])),
        ("x", lambda: train.Embedding(4, 3)([4])),
        ("x", lambda: train.Embedding(4, 3)([-1])),
        ("x", lambda: train.Embedding(4, 3)([1.0])),
        ("tape", lambda: train.Linear(1, 1).backward(train.Linear(1, 1).forward([0])[1], [0])),
        ("dy", lambda: (layer := train.Linear(1, 2)).backward(layer.forward([0])[1], [0])),
        ("target", lambda: train.mse_loss_with_grad(np.zeros((3, 1)), np.zeros(3))),
        ("target", lambda: train.mse_loss_with_grad([0, 0], np.ma.masked_equal([1, -999], -999))),
        ("x", lambda: train.Linear(1, 1)(torch.ones(1, requires_grad=True))),
        ("reduction", lambda: train.mse_loss_with_grad([0], [0], "average")),
        ("layers", lambda: train.Adam(train.Linear(4, 3))),
        ("layers", lambda: train.Adam([train.Linear(4, 3).params])),
        ("lr", lambda: train.Adam([], -1)),
        ("lr", lambda: train.RMSProp([], np.nan)),
        ("betas", lambda: train.Adam([], betas=(0.9, 1))),
        ("alpha", lambda: train.RMSProp([], alpha=2)),
        ("max_norm", lambda: train.clip_grad_norm([], 0)),
    ],
)
def test_errors_name_the_argument(name, call):
    with pytest.raises((TypeError, ValueError), match=rf"^{name}\b"):
        call()


def test_a_model_learns_to_recall_its_first_token(rng):
    layers = embedding, rnn, head = (
        train.Embedding(4, 5, seed=0),
        build("gru", 5, 16),
        train.Linear(16, 1, seed=0),
    )
    optimiser = train.Adam(layers, 0.02)
    for _ in range(200):
        tokens = rng.integers(4, size=(32, 6))
        x, embedding_tape = embedding.forward(tokens)
        h, _, rnn_tape = rnn.forward(x, return_sequences=False)
        y, head_tape = head.forward(h)
        loss, dy = train.mse_loss_with_grad(y, tokens[:, :1])
        head_grads = head.backward(head_tape, dy)
        rnn_grads = rnn.backward(rnn_tape, head_grads.x)
        grads = [embedding.backward(embedding_tape, rnn_grads.x), rnn_grads, head_grads]
        train.clip_grad_norm(grads, 1.0)
        optimiser.step(grads)
    assert loss < 0.02  # guessing the mean gives 1.25
