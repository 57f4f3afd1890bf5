"""fastrnn.torch's modules compute what torch.nn's and the reference do."""

import copy

import numpy as np
import pytest
import torch
from hypothesis import assume, given
from hypothesis import strategies as st
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import fastrnn.torch as fast
import helpers
from fastrnn import reference
from fastrnn.torch import _passes, modules
from torch_helpers import (
    MODULES,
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

shapes = {
    "cell": st.sampled_from(list(MODULES)),
    "options": st.fixed_dictionaries(
        {
            "num_layers": st.integers(1, 3),
            **dict.fromkeys(["bias", "batch_first", "bidirectional"], st.booleans()),
        }
    ),
    "with_state": st.booleans(),
}


@given(**shapes, batch=st.none() | st.integers(1, 9), steps=st.integers(1, 6))
def test_equals_torch_nn(cell, options, with_state, batch, steps):
    module = build(cell, **options)
    arguments = random_input(module, batch, steps)[: 1 + with_state]
    assert_close(run(module, *arguments), run(original(module), *arguments))
    with torch.inference_mode():
        assert_close(module(*arguments), original(module)(*arguments))


@given(**shapes, lengths=st.lists(st.integers(1, 6), min_size=1, max_size=7), sort=st.booleans())
def test_packed_sequences_equal_torch_nn(cell, options, with_state, lengths, sort):
    module = build(cell, **options)
    x, state = random_input(module, len(lengths), max(lengths))
    lengths = sorted(lengths, reverse=True) if sort else lengths
    packed = pack_padded_sequence(x, lengths, module.batch_first, enforce_sorted=sort)
    arguments = (packed, state)[: 1 + with_state]
    assert_close(run(module, *arguments), run(original(module), *arguments))
    assert_same(module(packed)[0][1:], packed[1:])


@each_module
@pytest.mark.filterwarnings("ignore:LSTM with projections")
def test_float32_on_several_threads_equals_torch_nn(cell):
    kind, options = MODULES[cell]
    torch.manual_seed(0)
    module = kind(33, 70, 2, bidirectional=True, **options)
    arguments = random_input(module, 37, 11)
    expected = run(original(module), *arguments)
    torch.testing.assert_close(run(module, *arguments), expected, rtol=1e-4, atol=1e-4)


@given(
    cell=st.sampled_from(list(helpers.CELLS)),
    direction=st.sampled_from([{}, {"reverse": True}, {"bidirectional": True}]),
    time_major=st.booleans(),
    batch=st.integers(0, 4),
    steps=st.integers(0, 6),
    padding=st.sampled_from([None, "lengths", "mask"]),
    resets=st.booleans(),
    sequences=st.booleans(),
    as_tensors=st.booleans(),
    cells=st.booleans(),
    extras=st.fixed_dictionaries(
        {},
        optional={
            **dict.fromkeys(["dropout", "recurrent_dropout", "zoneout"], st.just(0.25)),
            **dict.fromkeys(["layer_norm", "peepholes"], st.just(True)),
            "activation": st.sampled_from(helpers.ACTIVATIONS),
            "gate_activation": st.sampled_from(helpers.GATE_ACTIVATIONS),
        },
    ),
    training=st.booleans(),
)
def test_added_options_equal_the_reference(
    cell,
    direction,
    time_major,
    batch,
    steps,
    padding,
    resets,
    sequences,
    as_tensors,
    cells,
    extras,
    training,
):
    assume(cell != "gru-reset-before" or "layer_norm" not in extras)
    options = direction | helpers.for_cell(cell, extras)
    layer = helpers.build(cell, WIDTH, H, 2, dtype="float64", time_major=time_major, **options)
    options |= {
        k: v for k, v in layer.config.items() if k in ("proj_size", "reset_after", "nonlinearity")
    }
    kind = getattr(fast, type(layer).__name__)
    module = kind(WIDTH, H, 2, batch_first=not time_major, dtype=torch.float64, **options)
    module.train(training).load_state_dict(helpers.map_arrays(torch.tensor, layer.params))
    returns = {"return_sequences": sequences, "return_cells": cells and kind is fast.LSTM}
    problem = helpers.random_problem(layer, batch, steps, padding, resets, **returns)
    torch.manual_seed(0)
    problem |= {"seed": torch.randint(2**63 - 1, ()).item(), "training": training}
    torch.manual_seed(0)  # so that the module draws that seed
    expected = helpers.HOST.run(reference.Layer(layer), **problem)

    given = helpers.map_arrays(torch.tensor, problem)
    keywords = helpers.inference_arguments(given if as_tensors else problem)
    del keywords["x"], keywords["state"]
    inputs = [tensor.requires_grad_() for tensor in tensors([given["x"], given["state"]])]
    outputs = tensors(module(given["x"], given["state"], **keywords))
    upstream = tensors([given["dy"], given["dstate"]])
    grads = torch.autograd.grad(
        outputs, [*map(module.get_parameter, expected["dparams"]), *inputs], upstream
    )
    exact = list(map(torch.tensor, helpers.leaves(expected).values()))
    torch.testing.assert_close([*outputs, *grads], exact, rtol=1e-8, atol=1e-8)


def test_layer_norm_adds_parameters_that_start_as_the_identity():
    plain, module = build(bidirectional=True), build(bidirectional=True, layer_norm=True)
    assert_same(
        plain.state_dict(), {name: module.state_dict()[name] for name in plain.state_dict()}
    )
    assert [len(weights) for weights in module.all_weights] == [8] * 4
    for _ in range(2):
        assert_same(module.ln_weight_hh_l1_reverse, torch.ones(4 * H, dtype=torch.float64))
        assert not module.ln_bias_c_l0.any()
        module.reset_parameters()
    zeros = torch.zeros(40, B, WIDTH)
    assert all(t.isfinite().all() for t in tensors(run(copy.deepcopy(module).float(), zeros)))


def test_peepholes_start_at_zero_and_leave_the_other_weights_alone():
    plain, module = build(bidirectional=True), build(bidirectional=True, peepholes=True)
    assert_same(module.weight_ch_l1_reverse, torch.zeros(3 * H, dtype=torch.float64))
    x, state = random_input(module)
    assert_close(module(x, state), plain(x, state))
    with pytest.raises(ValueError, match=r"lacks: .*peepholes"):
        fast.restore(module)


def test_reset_parameters_zeroes_no_submodule():
    module = fast.GRU(3, 4, layer_norm=True)
    module.ln_out = torch.nn.LayerNorm(4)
    module.reset_parameters()
    assert module.ln_out.weight.any()


def test_recurrent_dropout_spares_the_carry():
    module = build("gru", 1, recurrent_dropout=0.5)
    module.bias_ih_l0.data[H : 2 * H] = 1e4
    y, _ = module(randn(100, B, WIDTH), torch.ones(1, B, H, dtype=torch.float64))
    assert_close(y, torch.ones_like(y))


def test_cells_take_the_form_of_the_input():
    module, x, lengths = build(), randn(T, B, WIDTH), [2, 5, 3]
    (_, cells), _ = module(x, lengths=lengths, return_cells=True)
    packed = pack_padded_sequence(x, lengths, enforce_sorted=False)
    expected = pack_padded_sequence(cells, lengths, enforce_sorted=False)
    assert_same(module(packed, return_cells=True)[0][1], expected)
    assert_close(module(x[:, 1], return_cells=True)[0][1], cells[:, 1])
    with pytest.raises(ValueError, match="return_cells needs an LSTM"):
        build("gru")(x, return_cells=True)


@pytest.mark.parametrize(
    ("switch", "dtype", "expected"),
    [
        ("none", torch.float32, "highest"),
        ("tf32", torch.float32, "tf32"),
        ("bf16", torch.float32, "bf16"),
        ("tf32", torch.float64, "highest"),
        ("none", torch.bfloat16, "bf16"),
        ("none", torch.float16, "tf32"),
    ],
)
def test_precision_follows_the_type_and_the_switch(switch, dtype, expected, monkeypatch):
    seen, module = [], build(dtype=dtype)
    monkeypatch.setattr(modules, "layer_of", lambda *a: seen.append(a[3]) or _passes.layer_of(*a))
    torch.backends.mkldnn.rnn.fp32_precision = switch
    try:
        run(module, *random_input(module))
    finally:
        torch.backends.mkldnn.rnn.fp32_precision = "none"
    assert seen == [expected]


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("sequences", [False, True])
def test_keywords_with_unbatched_input(batch_first, sequences):
    module, axis = build("gru", batch_first=batch_first), int(not batch_first)
    x, reset = randn(T, WIDTH), torch.tensor([0, 0, 1, 0, 0])
    y, h = module(x, lengths=4, reset=reset, return_sequences=sequences)
    batched = module(
        x.unsqueeze(axis), lengths=[4], reset=reset.unsqueeze(axis), return_sequences=sequences
    )
    assert_same((y, h), (batched[0].squeeze(axis if sequences else 0), batched[1][:, 0]))


@pytest.mark.parametrize("batch_first", [False, True])
def test_keywords_with_a_packed_sequence(batch_first):
    module, lengths = build(batch_first=batch_first, bidirectional=True), [2, 5, 3]
    x, _ = random_input(module)
    reset = torch.rand(x.shape[:2]) < 0.3
    packed = pack_padded_sequence(x, lengths, batch_first, enforce_sorted=False)
    y, _ = pad_packed_sequence(module(packed, reset=reset)[0], batch_first)
    assert_same(y, module(x, lengths=lengths, reset=reset)[0])
    last = module(x, lengths=lengths, return_sequences=False)
    assert_same(module(packed, return_sequences=False), last)


@each_module
def test_padding_has_no_effect_and_empty_rows_keep_their_state(cell):
    module, lengths = build(cell, bidirectional=True), torch.tensor([0, 3, 2], dtype=torch.int32)
    x, state = random_input(module)
    padding = torch.arange(T)[:, None] >= lengths
    dirty = x.detach().masked_fill(padding[..., None], torch.nan).requires_grad_()
    dirty.data[-1] = torch.inf
    (y, *final), (dx, *_) = results = run(module, dirty, state, lengths=lengths)
    assert_same(results, run(module, x, state, mask=(~padding).bfloat16()))
    assert not y[padding].any()
    assert not dx[padding].any()
    assert_same([part[:, 0] for part in final], [part[:, 0] for part in tensors(state)])


VIEWS = {
    "transposed": lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
    "last-axis-first": lambda t: t.transpose(0, 2).contiguous().transpose(0, 2),
    "sliced": lambda t: torch.stack([t, t], -1)[..., 1],
    "offset": lambda t: torch.cat([t, t], -1)[..., 1 : 1 + t.shape[-1]],
    "negated": torch._neg_view,
    "broadcast": lambda t: t[:1].expand(t.shape),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views_equal_dense_copies(view):
    module = build()
    x, h, c = map(view, tensors(random_input(module)))
    upstream = [view(torch.randn_like(output)) for output in tensors(module(x))]
    dense = module(x.contiguous(), (h.contiguous(), c.contiguous()))
    expected = torch.autograd.grad(tensors(dense), [x, h, c], [u.contiguous() for u in upstream])
    module.weight_hh_l0.data = module.weight_hh_l0.data.T.contiguous().T
    strided = module(x, (h, c))
    assert_same(strided, dense)
    assert_same(torch.autograd.grad(tensors(strided), [x, h, c], upstream), expected)


def test_usable_layouts_are_not_copied():
    module = build()
    x, state = random_input(module)
    x = VIEWS["transposed"](x)
    dy = torch.randn(H, dtype=torch.float64).expand(T, B, H)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        torch.autograd.grad(module(x, state)[0], [x, *module.parameters()], dy)
    names = {event.name for event in profile.events()}
    assert "RecurrenceBackward" in names
    assert "aten::copy_" not in names


def test_inputs_and_parameters_stay_resizable():
    module = build()
    x, _ = random_input(module)
    run(module, x)
    assert all(t.untyped_storage().resizable() for t in (x, *module.parameters()))


@each_module
def test_same_seed_gives_the_same_weights_and_checkpoints_load_both_ways(cell):
    kind, options = MODULES[cell]
    ours = build(cell, bidirectional=True, dtype=None)
    torch.manual_seed(0)
    theirs = getattr(nn, kind.__name__)(WIDTH, H, 2, bidirectional=True, **options)
    assert isinstance(ours, type(theirs))
    assert repr(ours) == repr(theirs)
    assert list(ours.state_dict()) == list(theirs.state_dict())
    assert_same(ours.state_dict(), theirs.state_dict())
    for source, target in ((ours, theirs), (theirs, ours)):
        source.reset_parameters()
        target.load_state_dict(source.state_dict())
        assert_same(ours.all_weights, theirs.all_weights)


def test_positional_arguments_and_repr():
    module = fast.RNN(WIDTH, H, 2, "relu", False, True, 0.5, reverse=True)
    assert module.nonlinearity == "relu"
    assert repr(module) == (
        "RNN(4, 7, num_layers=2, bias=False, batch_first=True, dropout=0.5, reverse=True)"
    )


def test_attributes_set_later_take_effect():
    module, x = build("gru"), randn(T, B, WIDTH)
    expected = module(x)[0]
    module.batch_first = True
    assert_close(module(x.transpose(0, 1))[0], expected.transpose(0, 1))


@each_module
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_types_are_within_their_rounding_of_float64(cell, dtype):
    module = build(cell, dtype=dtype)
    x, state = random_input(module)
    got = tensors(run(module, x, state))
    wide = [tensor.double() for tensor in tensors(state)]
    expected = run(original(module).double(), x.double(), tuple(wide) if wide[1:] else wide[0])
    for ours, exact in zip(got, tensors(expected), strict=True):
        assert ours.dtype == dtype
        assert (ours - exact).abs().max() <= 4 * torch.finfo(dtype).eps * exact.abs().max()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(dtype):
    module, x = build(dtype=torch.float32), randn(T, B, WIDTH, dtype=torch.float32)
    with torch.autocast("cpu", dtype):
        _, state = module(x.to(dtype))
        outputs = module(x, state)  # a half state with a float32 input
        assert build()(x.double())[0].dtype == torch.float64
    outputs, grads = with_gradients(outputs, list(module.parameters()))
    assert {output.dtype for output in outputs} == {dtype}
    exact = with_gradients(module(x, module(x)[1]), list(module.parameters()))
    torch.testing.assert_close(([o.float() for o in outputs], grads), exact, rtol=0.03, atol=0.03)


def test_dropout_follows_manual_seed_and_training_mode():
    def two_runs():
        module = build(dropout=0.5)
        x, _ = random_input(module)
        return module, x, run(module, x), run(module, x)

    (module, x, first, second), (*_, first_again, second_again) = two_runs(), two_runs()
    assert_same((first, second), (first_again, second_again))
    assert not torch.equal(first[0][0], second[0][0])
    with torch.no_grad():
        assert not torch.equal(module(x)[0], module(x)[0])
    generator = torch.get_rng_state()
    evaluated = run(module.eval(), x)
    assert torch.equal(generator, torch.get_rng_state())
    assert_same(evaluated, run(build(), x))


def test_calls_leave_threads_and_denormals_as_they_were():
    module = fast.LSTM(64, 128)
    run(module, torch.randn(20, 32, 64))
    # Large enough for PyTorch to use the workers that the call borrowed.
    assert (torch.full((1 << 18,), np.finfo(np.float32).tiny) / 2).view(torch.int32).all()
