"""The optimisers and the clipping of `fastrnn.train`."""

import copy
import pickle
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from train_helpers import arrays, gradients, leaf, to_numpy

import fastrnn
from fastrnn import Gradients, train
from helpers import assert_close, assert_same, build, map_arrays

each_optimiser = pytest.mark.parametrize("kind", [train.Adam, train.RMSProp])


def random_grads(layers, rng, scale=1.0):
    def noise(param):
        return (scale * rng.standard_normal(param.shape)).astype(param.dtype)

    return [Gradients(map_arrays(noise, layer.params), None) for layer in layers]


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (train.Adam, torch.optim.Adam, {}),
        (train.Adam, torch.optim.Adam, {"betas": (0.5, 0.8), "eps": 0.1}),
        (train.RMSProp, torch.optim.RMSprop, {}),
        (train.RMSProp, torch.optim.RMSprop, {"alpha": 0.7, "eps": 0.1}),
    ],
)
def test_optimisers_match_pytorch(dtype, ours, theirs, options, rng):
    layers = [build("gru", 4, 6, dtype=dtype), train.Linear(6, 3, dtype=dtype, seed=0)]
    params = arrays(layers)
    tensors = map_arrays(leaf, params)
    optimiser, peer = ours(layers, **options), theirs(tensors, **options)
    for step in range(20):
        if step == 10:
            optimiser.lr = peer.param_groups[0]["lr"] = 0.03
        grads = random_grads(layers, rng)
        optimiser.step(grads)
        for tensor, grad in zip(tensors, arrays(grads), strict=True):
            tensor.grad = torch.tensor(grad, dtype=torch.float64)
        peer.step()
    assert_close(params, to_numpy(tensors), dtype, terms=20)


@each_optimiser
@pytest.mark.parametrize(
    "spoil",
    [
        lambda grads: grads[:1],
        lambda grads: grads[0],
        lambda grads: grads[::-1],
        lambda grads: [grads[0], grads[1].params],
        lambda grads: [grads[0], Gradients(grads[1].params | {"bias": np.ones(1)}, None)],
        lambda grads: [grads[0], Gradients(grads[1].params | {"bias": np.ones(3, complex)}, None)],
    ],
    ids=["too-few", "no-list", "swapped", "a-dict", "shape", "dtype"],
)
def test_a_refused_step_changes_nothing(kind, spoil, rng):
    optimiser = kind([build("gru", 4, 6), train.Linear(6, 3)])
    twin, grads = copy.deepcopy(optimiser), random_grads(optimiser.layers, rng)
    with pytest.raises((TypeError, ValueError), match="grads"):
        optimiser.step(spoil(grads))
    optimiser.step(grads)
    twin.step(grads)
    assert_same(arrays(optimiser.layers), arrays(twin.layers))


@each_optimiser
def test_tied_weights_take_one_step_on_the_summed_gradient(kind, rng):
    embedding, head, alone = train.Embedding(5, 3), train.Linear(3, 5), train.Embedding(5, 3)
    alone.params["weight"][...] = head.params["weight"] = embedding.params["weight"]
    optimiser, peer = kind([embedding, head]), kind([alone])
    for _ in range(3):
        grads = random_grads([embedding, head], rng)
        optimiser.step(grads)
        peer.step([Gradients({"weight": sum(g.params["weight"] for g in grads)}, None)])
    assert_same(embedding.params, alone.params)


def test_a_frozen_layer_stops_the_whole_step(rng):
    layers = [train.Linear(6, 3), build("gru", 4, 6).freeze()]
    before, grads = copy.deepcopy(layers[0].params), random_grads(layers[:1], rng)
    with pytest.raises(ValueError, match=r"layers\[1\].params\['weight_ih_l0'\] must be writable"):
        train.Adam(layers).step([*grads, layers[1]])
    assert_same(layers[0].params, before)


@each_optimiser
def test_a_pickled_optimiser_resumes(kind, rng):
    optimiser = kind([build("gru", 4, 6)])
    optimiser.step(random_grads(optimiser.layers, rng))
    resumed, grads = pickle.loads(pickle.dumps(optimiser)), random_grads(optimiser.layers, rng)
    optimiser.step(grads)
    resumed.step(grads)
    assert_same(arrays(resumed.layers), arrays(optimiser.layers))


@given(scale=st.sampled_from([0, 1e-3, 1, 1e25]), max_norm=st.floats(0.01, 100) | st.just(np.inf))
def test_clipping_keeps_the_direction_and_bounds_the_norm(scale, max_norm):
    grads = random_grads(
        [train.Linear(4, 6), train.Embedding(5, 3)], np.random.default_rng(0), scale
    )
    before = np.concatenate(arrays(grads), axis=None, dtype=float)
    norm = np.linalg.norm(before)
    assert train.clip_grad_norm(grads, max_norm) == pytest.approx(norm)
    expected = before * max_norm / norm if norm > max_norm else before
    np.testing.assert_allclose(np.concatenate(arrays(grads), axis=None), expected, rtol=1e-6)


def tied_to_a_head(device, put):
    table, head = train.Embedding(5, 3, device=device), train.Linear(3, 5, device=device)
    head.params["weight"] = table.params["weight"]
    return [table, head], [gradients(table, [0, 1, 4]), gradients(head, table([2, 1]))]


def tied_to_the_linear_loss(device, put):
    layers, (table_grads, _) = tied_to_a_head(device, put)
    table, head = layers
    loss = fastrnn.linear_sequence_loss_with_grad
    return layers, [table_grads, loss(table([2, 1]), **head.params, targets=[0, 3])[1]]


def tied_in_a_stack(device, put):
    layer = fastrnn.GRU(3, 3, 2, device=device)
    layer.params["weight_hh_l1"] = layer.params["weight_ih_l0"]
    return [layer], [gradients(layer, put(np.ones((2, 4, 3))))]


def used_twice(device, put):
    layer = fastrnn.GRU(3, 3, device=device)
    return [layer, layer], [gradients(layer, put(np.ones((2, steps, 3)))) for steps in (2, 5)]


def listed_twice(device, put):
    layers, (grads, _) = used_twice(device, put)
    return layers, [grads, grads]


def built_by_hand_and_listed_twice(device, put):
    layers, (grads, _) = used_twice(device, put)
    return layers, [Gradients(grads.params, None)] * 2


def equal_but_not_tied(device, put):
    layers = [train.Embedding(5, 3, device=device, seed=0) for _ in range(2)]
    return layers, [gradients(layer, [0, 1]) for layer in layers]


def pickled_together(device, put):
    return pickle.loads(pickle.dumps(tied_to_a_head(device, put)))


@pytest.mark.parametrize(
    "model",
    [
        tied_to_a_head,
        tied_to_the_linear_loss,
        tied_in_a_stack,
        used_twice,
        listed_twice,
        built_by_hand_and_listed_twice,
        equal_but_not_tied,
        pickled_together,
    ],
)
def test_clipping_bounds_the_gradient_that_the_optimiser_follows(backend, device, model):
    layers, grads = model(device, backend.put)

    def followed():
        work = train.Adam(layers)._pair(grads)
        return np.concatenate([backend.get(grad) for _, grad, _ in work], axis=None, dtype=float)

    before = followed()
    norm = np.linalg.norm(before)
    assert float(train.clip_grad_norm(grads, norm / 3)) == pytest.approx(norm)
    np.testing.assert_allclose(followed(), before / 3, atol=1e-6 * norm)


def test_a_read_only_gradient_stops_clipping_before_any_is_scaled():
    grads = SimpleNamespace(params={"first": np.ones(4), "second": np.ones(4)})
    grads.params["second"].flags.writeable = False
    with pytest.raises(ValueError, match="gradient in grads must be writable"):
        train.clip_grad_norm([grads], 0.1)
    assert (grads.params["first"] == 1).all()
