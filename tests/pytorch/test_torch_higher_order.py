"""Second derivatives, forward mode, batched gradients and torch.func, on the kernels."""

import contextlib

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.nn.utils.rnn import pack_padded_sequence
from torch.testing._internal.two_tensor import TwoTensor

import fastrnn.torch as fast
from torch_helpers import (
    WIDTH,
    B,
    T,
    assert_close,
    build,
    build_cell,
    each_cell,
    each_module,
    original,
    randn,
    random_input,
    switched_on,
    tensors,
)


def penalty(function, x, params):
    """The gradients of WGAN-GP's and of MAML's kind."""
    torch.manual_seed(1)
    score = sum(part.sin().sum() for part in tensors(function(x)))
    first = torch.autograd.grad(score, [x, *params], create_graph=True)
    return first, torch.autograd.grad(score + sum(g.square().sum() for g in first), [x, *params])


@each_module
@pytest.mark.parametrize("packed", [False, True])
def test_a_gradient_penalty(cell, packed):
    module = build(cell, bidirectional=True, batch_first=True, dropout=0.3).eval()
    plain, (x, state) = original(module), random_input(module)

    def of(model):
        def function(x):
            given = pack_padded_sequence(x, [2, 5, 3], True, enforce_sorted=False) if packed else x
            return model(given, state)

        return penalty(function, x, [*tensors(state), *model.parameters()])

    assert_close(of(module), of(plain))
    expected = of(plain.train())
    with switched_on():
        assert_close(of(plain), expected)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("batch_first", [False, True])
def test_our_own_dropout_keeps_its_masks(packed, batch_first):
    module = build("gru", 3, dropout=0.5, bidirectional=True, batch_first=batch_first)
    x, _ = random_input(module)
    given = pack_padded_sequence(x, [2, 5, 3], batch_first, enforce_sorted=False) if packed else x
    score, leaves = sum(t.sin().sum() for t in tensors(module(given))), [x, *module.parameters()]
    fused = torch.autograd.grad(score, leaves, retain_graph=True)
    assert_close(torch.autograd.grad(score, leaves, create_graph=True), fused)


OPTIONS = [
    ("lstm", {"layer_norm": True, "zoneout": 0.3, "dropout": 0.3, "bidirectional": True}),
    ("lstm-projected", {"peepholes": True, "recurrent_dropout": 0.3, "reverse": True}),
    ("lstm", {"activation": "softsign", "gate_activation": "hard_sigmoid", "bias": False}),
    ("gru", {"reset_after": False, "recurrent_dropout": 0.3, "bidirectional": True}),
    ("gru", {"layer_norm": True, "batch_first": True, "activation": "sigmoid"}),
    ("relu", {"zoneout": 0.3}),
]


@pytest.mark.parametrize(("cell", "options"), OPTIONS)
def test_every_option_has_tangents_and_second_derivatives(cell, options):
    padding = "mask" if options.keys() & {"dropout", "recurrent_dropout"} else "lengths"
    module = build(cell, **options).train(padding == "mask")
    (x, state), names = random_input(module), [name for name, _ in module.named_parameters()]
    keywords = {"reset": torch.rand(x.shape[:2]) < 0.3, "return_cells": "lstm" in cell}
    if padding == "mask":
        keywords["mask"] = torch.rand(x.shape[:2]) < 0.7
    else:
        keywords |= {"lengths": [2, T, 0], "return_sequences": False}
    count = len(tensors(state))

    def function(x, *rest):
        torch.manual_seed(2)
        arguments = x, rest[:count] if count > 1 else rest[0]
        params = dict(zip(names, rest[count:], strict=True))
        return tuple(tensors(torch.func.functional_call(module, params, arguments, keywords)))

    leaves = (
        x,
        *tensors(state),
        *(torch.randn_like(p).div(3).requires_grad_() for p in module.parameters()),
    )
    assert gradcheck(function, leaves, fast_mode=True, check_forward_ad=True)
    assert gradgradcheck(function, leaves, fast_mode=True, check_fwd_over_rev=True)


def test_vmap_folds_inputs_into_the_batch_and_takes_parameters_in_turn():
    module, xs = build("gru", bidirectional=True), randn(4, T, B, WIDTH)
    with torch.profiler.profile() as profile:
        mapped = torch.vmap(lambda x: module(x, lengths=[2, T, 3])[0])(xs)
    assert sum(event.name == "fastrnn::scan" for event in profile.events()) == 4  # its sweeps
    expected = torch.stack([module(x, lengths=[2, T, 3])[0] for x in xs])
    assert_close(
        *(
            [y, torch.autograd.grad(y.sin().sum(), [xs, *module.parameters()])]
            for y in (mapped, expected)
        )
    )

    def call(params):
        return torch.func.functional_call(module, params, xs[0])[0]

    stacked = {name: torch.stack([p, -p]) for name, p in module.named_parameters()}
    each = [call({name: p[i] for name, p in stacked.items()}) for i in range(2)]
    assert_close(torch.vmap(call)(stacked), torch.stack(each))


@each_cell
def test_a_loop_whose_state_has_a_history(cell):
    step, x = build_cell(cell), randn(T, B, WIDTH)

    def loop(x, state=None):
        for row in x:
            state = step(row, state)
        return state

    expected = penalty(loop, x, list(step.parameters()))
    with switched_on():
        assert_close(penalty(loop, x, list(step.parameters())), expected)
    fast.accelerate(step)
    assert_close(penalty(loop, x, list(step.parameters())), expected)


def test_an_input_that_was_written_to_is_never_recomputed_from():
    module, x = build("gru"), 2 * randn(T, B, WIDTH)
    score = module(x)[0].sum()
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        torch.autograd.grad(score, module.weight_hh_l0, create_graph=True)
    score.backward(retain_graph=True)
    with pytest.raises(NotImplementedError, match="double backward"):
        torch.autograd.grad(score, module.weight_hh_l0, create_graph=True)


@pytest.mark.parametrize("way", ["switch", "modules"])
def test_a_vectorised_jacobian(way):
    module, x = build("gru"), randn(T, B, WIDTH)

    def jacobian(model):
        return torch.autograd.functional.jacobian(lambda x: model(x)[1], x, vectorize=True)

    expected = jacobian(original(module))
    with switched_on() if way == "switch" else contextlib.nullcontext():
        assert_close(jacobian(original(module) if way == "switch" else module), expected)


def test_a_gradient_that_is_a_subclass():
    module = build(bidirectional=True)
    x, state = random_input(module)
    y, _ = module(pack_padded_sequence(x, [2, 5, 3], enforce_sorted=False), state)
    a, b = torch.randn_like(y.data), torch.randn_like(y.data)
    leaves = [*state, *module.parameters()]
    pairs, *each = (
        torch.autograd.grad(y.data, leaves, dy, retain_graph=True) for dy in (TwoTensor(a, b), a, b)
    )
    assert_close([[pair.a for pair in pairs], [pair.b for pair in pairs]], list(map(list, each)))


def pytorchs_samples(name):
    from torch.testing._internal.common_modules import module_db

    info = next(info for info in module_db if info.module_cls is getattr(torch.nn, name))
    options = {"device": "cpu", "dtype": torch.float64, "requires_grad": True, "training": True}
    return info.module_inputs_func(info, **options)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell"])
def test_pytorchs_own_samples(name):
    torch.manual_seed(0)
    for index, sample in enumerate(pytorchs_samples(name)):
        made, called = sample.constructor_input, sample.forward_input
        module = getattr(torch.nn, name)(*made.args, **made.kwargs).double()
        leaves = [t for t in tensors([called.args, *called.kwargs.values()]) if t.requires_grad]
        leaves += module.parameters()

        def function(*_, module=module, called=called):  # gradcheck changes the leaves in place
            return tuple(tensors(module(*called.args, **called.kwargs)))

        expected = function()
        with switched_on():
            assert_close(function(), expected)
            assert gradcheck(function, leaves, fast_mode=True, check_batched_grad=True)
            if index % 3 == 0:  # the batched gradients above take the same way
                assert gradgradcheck(function, leaves, fast_mode=True)
