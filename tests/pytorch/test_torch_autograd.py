"""fastrnn.torch's modules under autograd and the other things that people do to a module."""

import copy
import io
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import fastrnn.torch as fast
from fastrnn import _cpu
from helpers import run_python
from torch_helpers import (
    WIDTH,
    B,
    H,
    T,
    assert_close,
    assert_same,
    build,
    each_module,
    original,
    randn,
    random_input,
    run,
    tensors,
    with_gradients,
)


@each_module
def test_gradcheck_with_dropout_and_lengths(cell):
    module = build(cell, bidirectional=True, dropout=0.3, recurrent_dropout=0.3, zoneout=0.3)
    x, state = random_input(module)
    params = dict(module.named_parameters())

    def function(x, *rest):
        torch.manual_seed(2)
        weights, parts = dict(zip(params, rest, strict=False)), rest[len(params) :]
        arguments = x, parts if parts[1:] else parts[0]
        outputs = torch.func.functional_call(module, weights, arguments, {"lengths": [5, 0, 3]})
        return tuple(tensors(outputs))

    inputs = x, *(p.detach().requires_grad_() for p in params.values()), *tensors(state)
    assert torch.autograd.gradcheck(function, inputs, fast_mode=True)


@pytest.mark.parametrize("output", range(3), ids=["y", "h", "c"])
@pytest.mark.parametrize("loss", [torch.sum, lambda t: t.sgn().sum()], ids=["sum", "sgn"])
def test_a_loss_on_one_output(output, loss):
    def gradients(module):
        value = loss(tensors(module(*arguments))[output])
        return torch.autograd.grad(value, [*tensors(arguments), *module.parameters()])

    module = build()
    arguments = random_input(module)
    assert_close(gradients(module), gradients(original(module)))


@pytest.mark.parametrize("frozen", ["weight_ih_l0", "weight_hh", "bias", "_l0", "_l"])
def test_frozen_parameters_get_no_gradient(frozen, monkeypatch):
    module = build("lstm-projected", dropout=0.5).eval()
    for name, param in module.named_parameters():
        param.requires_grad_(frozen not in name)
    x, _ = random_input(module)
    expected = run(original(module), x)

    results, backward = [], _cpu.Layer.backward
    monkeypatch.setattr(
        _cpu.Layer, "backward", lambda *a: results.append(backward(*a)) or results[-1]
    )
    assert_close(run(module, x), expected)
    assert list(results[-1][0]) == [name for name in module.state_dict() if frozen not in name]


def test_retain_graph_and_two_forwards_before_their_backwards():
    module = build()
    first, second = randn(T, B, WIDTH), randn(2, 6, WIDTH)
    expected = run(module, first), run(module, second)
    outputs = module(first), module(second)
    for _ in range(2):
        for output, x, wanted in zip(outputs, (first, second), expected, strict=True):
            assert_same(with_gradients(output, [x, *module.parameters()]), wanted)
    outputs[0][0].sum().backward()
    with pytest.raises(RuntimeError, match="second time"):
        outputs[0][0].sum().backward()


def test_writing_to_inputs_and_outputs_changes_no_gradient():
    module, x, lengths = build(), randn(T, B, WIDTH).detach(), torch.tensor([5, 2, 3])
    params = list(module.parameters())
    expected = with_gradients(module(x, lengths=lengths)[0].relu(), params)
    y, _ = module(x, lengths=lengths)
    x.zero_()
    lengths.zero_()
    assert_same(with_gradients(y.relu_(), params), expected)


def test_inputs_may_come_from_inference_mode():
    module = build()
    x, state = random_input(module)
    expected = with_gradients(module(x, state), list(module.parameters()))
    with torch.inference_mode():
        x, state = x.clone(), tuple(part.clone() for part in state)
    assert_same(with_gradients(module(x, state), list(module.parameters())), expected)


def test_a_step_between_forward_and_backward_raises():
    module = build()
    y, _ = module(randn(T, B, WIDTH))
    with torch.no_grad():
        module.weight_hh_l1.add_(0.1)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        y.sum().backward()


@pytest.mark.parametrize("cell", ["tanh", "lstm", "gru"])
def test_a_change_that_autograd_cannot_see_acts_as_in_torch_nn(cell):
    """Through `.data`, as here, or from another process that shares the memory."""

    def gradients(module, x):
        y, _ = module(x)
        for param in module.parameters():
            param.data.clamp_(-0.1, 0.1)
        return with_gradients(y, [x, list(module.parameters())])

    module, x = build(cell), randn(T, B, WIDTH)
    expected = gradients(original(module), x)
    assert_close(gradients(module, x), expected)


@pytest.mark.parametrize("every_type", [False, True])
def test_hooks_may_compress_the_saved_tensors(every_type):
    def pack(tensor):
        compressed = every_type or tensor.is_floating_point()
        return tensor.dtype, tensor.bfloat16() if compressed else tensor

    def gradients():
        module = build(dropout=0.5)
        return run(module, *random_input(module))

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda saved: saved[1].to(saved[0])):
        got = gradients()
    torch.testing.assert_close(got, gradients(), rtol=0, atol=0.03)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing_with_dropout(reentrant):
    def gradients(wrap):
        module = build(dropout=0.5)
        x, _ = random_input(module)
        wrap(lambda x: module(x, lengths=[5, 2, 3])[0], x).square().sum().backward()
        return [leaf.grad for leaf in (x, *module.parameters())]

    checkpointed = gradients(lambda f, x: checkpoint(f, x, use_reentrant=reentrant))
    assert_same(checkpointed, gradients(lambda f, x: f(x)))


def test_the_tape_can_be_moved_by_hooks_and_is_then_freed():
    module, x, tapes = build(), randn(T, B, WIDTH), []

    def pack(tensor):
        if tensor.dtype == torch.uint8:
            tapes.append(weakref.ref(tensor))
        return tensor.clone()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        outputs = module(x)
    assert [tape() for tape in tapes] == [None]
    assert_same(with_gradients(outputs, [x, *module.parameters()]), run(module, x))


def drop_connections(module, name):
    """As AWD-LSTM does: the weight becomes an attribute that a hook computes before each call."""
    module.raw = getattr(module, name)
    delattr(module, name)
    module.register_forward_pre_hook(lambda m, _: setattr(m, name, m.raw * (m.raw > 0)))


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "apply",
    [
        parametrizations.weight_norm,
        parametrizations.orthogonal,
        lambda module, name: parametrizations.spectral_norm(module, name).eval(),
        nn.utils.weight_norm,
        lambda module, name: prune.l1_unstructured(module, name, 0.5),
        drop_connections,
    ],
    ids=["weight-norm", "orthogonal", "spectral", "hooked-weight-norm", "pruning", "weight-drop"],
)
def test_computed_weights_train_as_in_torch_nn(apply):
    def train(module):
        torch.manual_seed(3)
        apply(module, "weight_hh_l1")
        optimiser, x = torch.optim.SGD(module.parameters(), 0.05), randn(T, B, WIDTH)
        for _ in range(3):
            optimiser.zero_grad()
            module(x)[0].square().sum().backward()
            optimiser.step()
        return module.state_dict()

    assert_close(train(build()), train(original(build())))


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded]
)
def test_copies_are_equal_and_independent(duplicate):
    module, x = build("gru", reverse=True, reset_after=False), randn(T, B, WIDTH)
    expected, twin = run(module, x), duplicate(module)
    module.reset_parameters()
    assert type(twin) is fast.GRU
    assert_same(run(twin, x), expected)


def test_conversions_and_replaced_parameters_take_effect():
    module, x = build(dtype=torch.float32), randn(T, B, WIDTH)
    module(x.float())
    module.to(torch.float64).share_memory().flatten_parameters()
    module.bias_hh_l0 = nn.Parameter(randn(4 * H))
    module.weight_ih_l1.data = randn(4 * H, H).data
    assert_close(run(module, x), run(original(module), x))


def test_the_meta_device_gives_shapes_and_loads_later():
    module = build(device="meta")
    y, _ = module(torch.empty(T, B, WIDTH, device="meta", dtype=torch.float64))
    y.sum().backward()
    assert (y.shape, module.weight_hh_l0.grad.shape) == ((T, B, H), (4 * H, H))
    module.load_state_dict(build().state_dict(), assign=True)
    x = randn(T, B, WIDTH)
    assert_same(module(x), build()(x))


def test_threads_share_a_module():
    module = build()
    inputs = [randn(steps, B, WIDTH) for steps in range(1, 21)]
    serial = [tensors(run(module, x)) for x in inputs]

    def agrees(i):
        return all(map(torch.equal, tensors(run(module, inputs[i])), serial[i]))

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(agrees, torch.randint(20, (2000,)).tolist()))


def test_a_forked_child_can_call_and_import_is_light():
    script = """if True:
        import os, sys, fastrnn
        assert "torch" not in sys.modules
        import torch, fastrnn.torch
        module, x = fastrnn.torch.LSTM(64, 128), torch.randn(20, 32, 64)
        y = module(x)[0].detach().numpy()
        assert "torch._dynamo" not in sys.modules
        if os.fork() == 0:
            os._exit(int((module(x)[0].detach().numpy() != y).any()))
        sys.exit(os.wait()[1] != 0)
    """
    result = run_python("-c", script)
    assert result.returncode == 0, result.stderr


def forward_mode(function, x):
    with torch.no_grad(), forward_ad.dual_level():
        function(forward_ad.make_dual(x, torch.ones_like(x)))


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda f, x: torch.autograd.grad(f(x), x, create_graph=True), "double backward"),
        (lambda f, x: torch.vmap(f)(x[None]), "vmap"),
        (lambda f, x: torch.func.grad(f)(x), "torch.func"),
        (lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True), "batched"),
        (forward_mode, "forward-mode"),
    ],
)
def test_what_the_losses_lack_raises(use, message):
    targets = torch.zeros(T, B, dtype=torch.int64)
    with pytest.raises(NotImplementedError, match=message):
        use(lambda x: fast.sequence_loss(x, targets), randn(T, B, WIDTH))


class Subclass(nn.GRU):
    pass


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.lstm = self.alias = nn.LSTM(WIDTH, H)
        self.rest = nn.ModuleList([nn.GRU(H, H), nn.RNN(H, H, nonlinearity="relu"), Subclass(H, H)])

    def forward(self, x):
        x = self.alias(x)[0]
        for module in self.rest:
            x = module(x)[0]
        return x


@pytest.mark.filterwarnings("ignore:accelerate leaves")
def test_accelerate_keeps_the_parameters_the_optimiser_and_hooks():
    def train(swaps):
        model, calls = Model().double(), []
        optimiser, x = torch.optim.Adam(model.parameters(), 0.01), randn(T, B, WIDTH)
        model.lstm.register_forward_hook(lambda *_: calls.append(1))
        before = list(map(id, model.parameters()))
        for swap in swaps:
            assert swap(model) is model
            optimiser.zero_grad()
            model(x).square().sum().backward()
            optimiser.step()
        assert list(map(id, model.parameters())) == before
        assert len(calls) == len(swaps)
        return model.state_dict()

    swaps = [fast.restore, fast.accelerate, fast.accelerate, fast.restore]
    torch.testing.assert_close(train(swaps), train([lambda model: model] * 4))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_accelerate_warns_of_each_module_that_it_leaves():
    left = {
        "normed": parametrizations.weight_norm(nn.LSTM(2, 3), "weight_hh_l0"),
        "scripted": torch.jit.script(nn.Sequential(nn.Linear(2, 2), nn.GRUCell(2, 3))),
        "layer": torch.jit.script(nn.LSTM(2, 3)),
    }
    with pytest.warns(UserWarning, match=r"enable\(\)") as caught:
        fast.accelerate(nn.ModuleDict(left | {"ours": build(), "plain": nn.RNNCell(2, 3)}))
    assert [str(w.message).split()[2] for w in caught] == ["normed", "scripted.1", "layer"]


def test_accelerate_swaps_exact_types_and_the_root():
    with pytest.warns(UserWarning, match=r"leaves rest\.2 .* subclass"):
        model = fast.accelerate(Model())
    assert [type(m) for m in (model.lstm, *model.rest)] == [fast.LSTM, fast.GRU, fast.RNN, Subclass]
    fast.restore(model)
    assert [type(m) for m in (model.lstm, *model.rest)] == [nn.LSTM, nn.GRU, nn.RNN, Subclass]
    assert type(fast.accelerate(nn.GRU(2, 3))) is fast.GRU
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got dict"):
        fast.accelerate({})


@pytest.mark.parametrize("attribute", [{"reverse": True}, {"activation": torch.relu}])
def test_accelerate_leaves_a_module_whose_attribute_would_become_an_option(attribute):
    module = nn.LSTM(WIDTH, H)
    vars(module).update(attribute)
    with pytest.warns(UserWarning, match=f"attribute '{next(iter(attribute))}'"):
        assert type(fast.accelerate(module)) is nn.LSTM


def test_restore_refuses_options_that_it_would_lose():
    model = nn.ModuleDict({"plain": build(), "odd": build("gru", reset_after=False)})
    with pytest.raises(ValueError, match=r"odd has options .*'reset_after': False"):
        fast.restore(model)
    assert type(model["plain"]) is fast.LSTM


@pytest.mark.filterwarnings("ignore:.*torch.jit.script.*deprecated")
def test_scripting_needs_restore():
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = build()

        def forward(self, x):
            return self.lstm(x)[0]

    model, x = Encoder(), randn(T, B, WIDTH)
    with pytest.raises(NotImplementedError, match="restore"):
        torch.jit.script(model)
    assert_close(torch.jit.script(original(model))(x), model(x))
