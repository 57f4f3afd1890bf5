"""`fastrnn.torch.freeze`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn
import fastrnn.torch as fast
from fastrnn.torch._layer import Layer
from torch_helpers import (
    WIDTH,
    B,
    T,
    assert_close,
    assert_same,
    build,
    build_cell,
    each_cell,
    each_module,
    original,
    randn,
    random_input,
    run,
)


@pytest.fixture
def packings(monkeypatch):
    """One entry for each time that weights are packed."""
    made, frozen = [], Layer.frozen
    monkeypatch.setattr(Layer, "frozen", lambda *arguments: made.append(1) or frozen(*arguments))
    return made


@each_module
def test_a_copy_that_packs_once(cell, packings):
    module = original(build(cell, bidirectional=True, dropout=0.5))
    frozen, (x, state) = fast.freeze(module), random_input(module)
    assert (module.training, frozen.training) == (True, False)
    assert type(module).__module__.startswith("torch")
    assert repr(frozen).endswith("frozen)")
    with torch.no_grad():
        calls = [(x,), (x, state), (x[:, 0],), (pack_padded_sequence(x, [5, 2, 1]),)]
        expected = [module.eval()(*call) for call in calls]
        module.reset_parameters()
        assert_close([frozen(*call) for call in calls], expected)
    assert not frozen(x.detach())[0].requires_grad
    assert packings == [1]


@each_cell
def test_cells_run_on_the_packed_weights(cell, packings):
    step, x = build_cell(cell), randn(B, WIDTH).detach()
    frozen = fast.freeze(nn.Sequential(step))
    assert_close(frozen(x), step(x))
    frozen[0].weight_ih.data.zero_()  # as the manual says, this goes unseen
    assert_close(frozen(x), step(x))
    assert packings == [1]


@pytest.mark.parametrize(
    "change",
    [
        lambda module: module.load_state_dict({k: 2 * v for k, v in module.state_dict().items()}),
        lambda module: module.half().double(),
        lambda module: setattr(module, "bias_hh_l0", nn.Parameter(0 * module.bias_hh_l0, False)),
        lambda module: setattr(module, "batch_first", True),
    ],
)
def test_a_change_that_pytorch_sees_takes_effect(change):
    module, x = build("gru"), randn(T, B, WIDTH).detach()
    frozen = fast.freeze(module)
    change(module), change(frozen)
    assert_close(frozen(x), module(x))


def test_an_input_that_needs_a_gradient_gets_it():
    module, x = build().requires_grad_(False), randn(T, B, WIDTH)
    assert_close(run(fast.freeze(module), x), run(module, x))


@pytest.mark.parametrize("remake", [lambda module: module, copy.deepcopy, nn.Module.double])
def test_changes_in_inference_mode_take_effect(remake):
    with torch.inference_mode():
        frozen = remake(fast.freeze(build("gru", dtype=torch.float32)))
        x = torch.ones(T, B, WIDTH, dtype=frozen.weight_hh_l0.dtype)
        frozen(x)
        frozen.load_state_dict({name: 0 * value for name, value in frozen.state_dict().items()})
        assert not frozen(x)[0].any()


def test_fine_tuning_by_a_fused_optimiser_takes_effect():
    frozen, x = fast.freeze(build("gru")).requires_grad_(), randn(T, B, WIDTH).detach()
    frozen(x)[0].sum().backward()
    torch.optim.Adam(frozen.parameters(), 0.1, fused=True).step()
    assert_close(frozen.requires_grad_(False)(x), original(frozen)(x))


def test_copies_and_pickles_stay_frozen(packings):
    x = randn(T, B, WIDTH)
    with torch.no_grad():
        frozen = fast.freeze(build())
        for twin in (copy.deepcopy(frozen), pickle.loads(pickle.dumps(frozen))):
            assert_same([twin(x), twin(x)], [frozen(x)] * 2)
        assert len(packings) == 3
        assert_close(fast.restore(frozen)(x), twin(x))
    assert b"fastrnn" not in pickle.dumps(frozen)


@pytest.mark.parametrize(
    ("compute", "packed"),
    [
        (parametrizations.weight_norm, [1]),
        (lambda m, name: prune.l1_unstructured(m, name, 0.5), []),
    ],
)
def test_computed_weights(compute, packed, packings):
    module, x = compute(original(build()), "weight_hh_l0"), randn(T, B, WIDTH).detach()
    expected = module(x)
    assert_close(fast.freeze(module)(x), expected)
    assert_same(module(x), expected)
    assert packings == packed


@pytest.mark.parametrize("precision", ["tf32", "bf16", "int8"])
def test_precision(precision):
    torch.manual_seed(0)
    module, x = nn.GRU(64, 64), torch.randn(3, 2, 64)
    layer = fastrnn.GRU(64, 64, time_major=True, params=module.state_dict())
    expected = torch.from_numpy(layer.freeze(precision)(x.numpy())[0])
    frozen = fast.freeze(module, precision)
    assert_same(frozen(x)[0], expected)
    assert_same(copy.deepcopy(frozen)(x)[0], expected)
    frozen(x.requires_grad_())[0].sum().backward()  # on the unpacked weights
    assert x.grad.any()
    with pytest.raises(ValueError, match="precision must be one of"):
        fast.freeze(module, "fp4")
