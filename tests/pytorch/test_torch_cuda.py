"""fastrnn.torch's modules on CUDA, against themselves on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from torch.utils.checkpoint import checkpoint

import fastrnn.torch as fast
from devices import PERSISTENT, CudaBackend
from emulator import controls
from emulator import pytorch as stand_in
from fastrnn import _gpu
from fastrnn.torch import _backend, _enable, _passes, _wins
from torch_device import LENGTHS, Device, each_place, opened
from torch_helpers import (
    MODULES,
    WIDTH,
    B,
    H,
    T,
    build,
    build_cell,
    each_module,
    original,
    randn,
    random_input,
    run,
    switched_on,
    tensors,
)
from torch_helpers import with_gradients as differentiate


@pytest.fixture
def device(cuda):
    with opened(cuda) as device:
        yield device


@each_module
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.float64, 1e-10)])
def test_modules(device, cell, dtype, tolerance):
    module = build(cell, dtype=dtype, bidirectional=True, batch_first=True)
    device.compare(run, module, *random_input(module), tolerance=tolerance)


@each_place
@pytest.mark.parametrize("padding", ["lengths", "mask"])
def test_padding_and_resets(device, on_host, padding):
    module = build("gru", 1, bidirectional=True)
    given = {"lengths": torch.tensor(LENGTHS).short(), "mask": torch.randint(2, (B, T)).T}
    options = {padding: given[padding], "reset": torch.rand(B, T).T < 0.3}
    device.compare(run, module, *random_input(module), on_host=on_host, **options)
    device.compare(run, module, randn(T, B, WIDTH), on_host=True, lengths=LENGTHS)


@pytest.mark.parametrize("lengths", [LENGTHS, [5, 2, 1]])
def test_packed_sequences(device, lengths):
    module = build(num_layers=1, bidirectional=True)
    x, state = random_input(module)
    packed = pack_padded_sequence(x, lengths, enforce_sorted=lengths != LENGTHS)
    device.compare(run, module, packed, state)


@pytest.mark.parametrize(("batch", "steps"), [(None, T), (0, T), (B, 0)])
def test_unbatched_and_empty_input(device, batch, steps):
    module = build(num_layers=1)
    device.compare(run, module, *random_input(module, batch, steps))


@pytest.mark.parametrize("forced", [None, "stepwise"])
def test_views_are_read_where_they_lie(device, forced):
    """cuDNN leaves a module's weights in one buffer, where they are aligned to one element."""
    device.cuda.force(route=forced)

    def on_views(module, x):
        flat = torch.cat([x.new_zeros(1), nn.utils.parameters_to_vector(module.parameters())])
        nn.utils.vector_to_parameters(flat[1:].detach(), module.parameters())
        y = module(x[:, :, 1:].expand(T, B, WIDTH))[0]
        return y, torch.autograd.grad(y.sum((0, 1)).square().sum(), [x, *module.parameters()])

    module, x = build("gru", dtype=torch.float32), randn(T, 1, WIDTH + 1, dtype=torch.float32)
    device.compare(on_views, module, x, tolerance=1e-4)


@pytest.mark.parametrize("option", ["dropout", "recurrent_dropout", "zoneout"])
def test_masks_equal_the_cpus_for_the_same_draw(device, option, monkeypatch):
    module = build(**{option: 0.5})
    monkeypatch.setattr(torch, "randint", lambda high, *a, **k: torch.full(*a, high - 1, **k))
    device.compare(run, module, *random_input(module))


def test_masks_follow_manual_seed_and_checkpointing(device):
    module, x = device.put((build("gru", dropout=0.5), randn(T, B, WIDTH)))
    with device():
        torch.manual_seed(1)
        first, second = run(module, x), run(module, x)
        torch.manual_seed(1)
        again = checkpoint(module, x, use_reentrant=False)
        again = differentiate(again, [x, list(module.parameters())])
    torch.testing.assert_close(again, first, rtol=0, atol=0)
    assert not torch.equal(first[0][0], second[0][0])


@pytest.mark.parametrize(
    ("tf32", "half", "precision"),
    [
        (False, None, "highest"),
        (True, None, "tf32"),
        (False, torch.float16, "tf32"),
        (True, torch.bfloat16, "bf16"),
    ],
)
def test_precision_follows_the_tf32_switch_and_autocast(device, tf32, half, precision, monkeypatch):
    module, x = build(num_layers=1, dtype=torch.float32), randn(T, B, WIDTH, dtype=torch.float32)
    expected, seen, layer = run(module, x), [], device.cuda.extension.Layer
    monkeypatch.setattr(
        device.cuda.extension, "Layer", lambda **k: seen.append(k["precision"]) or layer(**k)
    )
    with device(tf32=tf32), torch.autocast(device.where.type, half, enabled=half is not None):
        got = run(*device.put((module, x)))
    assert seen == [precision]
    assert {output.dtype for output in got[0]} == {half or torch.float32}
    loose = {"rtol": 0.05, "atol": 0.05, "check_device": False, "check_dtype": False}
    torch.testing.assert_close(got, expected, **loose)


@pytest.mark.parametrize("name", ["stepwise", *PERSISTENT])
@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("case", ["lstm", "gru", "tanh", "options", "autocast"])
def test_half_types_on_each_route(device, name, half, case):
    """Against float64 on the same numbers."""
    torch.manual_seed(0)
    device.cuda.force(route=name, slices=2, rows=2)
    extras = {"peepholes": True, "zoneout": 0.2} if case == "options" else {}
    cell = case if case in ("gru", "tanh") else "lstm"
    module = MODULES[cell][0](WIDTH, 12, 2, batch_first=case == "gru", bidirectional=True, **extras)
    module.to(half).eval()
    x = random_input(module)[0]
    options = {"lengths": LENGTHS, "return_cells": True} if extras else {}
    expected = run(copy.deepcopy(module).double(), x.detach().double().requires_grad_(), **options)
    given = (
        (module.float(), x.detach().float().requires_grad_()) if case == "autocast" else (module, x)
    )
    with device(), torch.autocast(device.where.type, half, enabled=case == "autocast"):
        got = run(*device.put(given), **options)
    if device.cuda.has_hopper_memory():  # other GPUs may lack the route
        assert device.cuda.extension.last_routes()[0] == name
    for ours, exact in zip(tensors(got), tensors(expected), strict=True):
        assert (ours.cpu() - exact).norm() < 3 * torch.finfo(half).eps * exact.norm()


def test_tensors_on_two_devices_do_not_mix(device):
    module, x = device.put((build(), randn(T, B, WIDTH)))
    with device():
        y = module(x)[0]
        with pytest.raises(RuntimeError, match="same device"):
            y + torch.ones(y.shape)
        with pytest.raises((RuntimeError, ValueError), match=r"device|on cuda:1"):
            y.backward(torch.ones(y.shape, dtype=y.dtype))
        with pytest.raises(ValueError, match="hx must be on the input's device"):
            module(x, random_input(module)[1])


@pytest.mark.parametrize("first_is_used", [False, True])
def test_a_call_on_the_second_gpu_leaves_the_first_as_it_was(emulated, first_is_used):
    device = Device(CudaBackend("emulated"))
    if first_is_used:
        controls().emulator_set_device(0)
    with stand_in.device(), device():
        training_step(*device.put((build(), randn(T, B, WIDTH))))
    assert [emulated.has_context(ordinal) for ordinal in (0, 1)] == [first_is_used, True]
    assert not first_is_used or controls().emulator_get_device() == 0


def test_the_switch_takes_cuda_tensors_when_told_or_where_it_wins(device, monkeypatch):
    if device.cuda.emulated:  # the stand-in is a dispatch mode
        monkeypatch.setattr(_enable, "_reasons", {})
        monkeypatch.setattr(_enable, "_special", lambda keys: None)
    module, cell, x = original(build(batch_first=True)), build_cell("gru"), randn(T, B, WIDTH)
    with switched_on(cuda=True):
        device.compare(run, module, x)
        device.compare(run, cell, x[0])
    with device(), switched_on("cuda=True"):
        device.put(cell)(*device.put((x[0], randn(B, H))))

    wide, long = device.put((nn.LSTM(1, 128), torch.randn(32, 1, 1)))
    packed = device.put(pack_padded_sequence(torch.randn(32, 1, 1), [32]))
    for capability, given, settings, reason in [
        ((9, 0), long, {}, None),
        ((9, 0), packed, {}, None),
        ((9, 0), long, {"cuda": False}, "cuda=False"),
        ((9, 0), long[:2], {}, "not measured"),
        ((7, 5), long, {}, "not measured"),
    ]:
        monkeypatch.setattr(_wins, "_capability", lambda _, found=capability: found)
        with device(), torch.no_grad(), switched_on(reason, **settings):
            wide(given)


def test_cells_frozen_modules_and_second_derivatives(device):
    def penalty(module, x):
        (dx,) = torch.autograd.grad(module(x)[0].sin().sum(), x, create_graph=True)
        return torch.autograd.grad(dx.square().sum(), [x, module.weight_hh_l0])

    x = randn(T, B, WIDTH)
    device.compare(run, fast.accelerate(build_cell()), x[0])
    device.compare(lambda module, x: fast.freeze(module)(x.detach()), build(), x)
    device.compare(penalty, build("gru"), x)


def test_without_the_cuda_build_pytorch_does_the_work(device, monkeypatch):
    def missing():
        raise RuntimeError("this build of fastrnn has no CUDA")

    module, x = build("gru"), randn(T, B, WIDTH)
    monkeypatch.setattr(_gpu, "extension", missing)
    _backend._has_cuda.cache_clear()
    _passes.layer_of.cache_clear()
    device.compare(run, module, *random_input(module))
    with device(), pytest.raises(RuntimeError, match="has no CUDA"):
        device.put(module)(device.put(x), lengths=LENGTHS)
    _backend._has_cuda.cache_clear()


def training_step(module, x):
    y = module(x, lengths=LENGTHS)[0]
    loss = fast.sequence_loss(y, torch.ones(T, B, dtype=torch.int64))
    return y, *torch.autograd.grad(loss, list(module.parameters()))


def test_nothing_waits_for_the_device(device, monkeypatch, request):
    module, x = build(dropout=0.5), randn(T, B, WIDTH)
    packed = pack_padded_sequence(x, LENGTHS, enforce_sorted=False)
    module, x, packed = device.put((module, x, packed))
    if device.cuda.emulated:
        monkeypatch.setattr(torch.Tensor, "item", None)
    else:
        request.addfinalizer(lambda: torch.cuda.set_sync_debug_mode("default"))
        torch.cuda.set_sync_debug_mode("error")
    with device():
        assert training_step(module, x)[0].shape == (T, B, H)
        assert module(packed)[0].data.shape == (sum(LENGTHS), H)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_a_captured_graph_replays_on_new_input_with_new_masks(device, dropout):
    if device.cuda.emulated:
        pytest.skip("the emulator has no graphs")
    module, x = device.put((build(dtype=torch.float32, dropout=dropout), torch.zeros(T, B, WIDTH)))
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with device(), torch.cuda.stream(stream):
        training_step(module, x)
        with torch.cuda.graph(graph, stream=stream):
            results = training_step(module, x)
        x.normal_()
        graph.replay()
        first = [result.detach().clone() for result in results]
        graph.replay()
        assert torch.equal(first[0], results[0]) == (dropout == 0)
        if not dropout:
            assert all(map(torch.equal, first, training_step(module, x)))


def test_compiled_graphs_have_the_devices_tape_and_types(device):
    def step(module, x, targets):
        return fast.sequence_loss(module(x)[0], targets)

    module = device.put(build(num_layers=1, dtype=torch.bfloat16))
    x, targets = device.put((randn(T, B, WIDTH, dtype=torch.bfloat16), torch.ones(T, B).long()))
    torch.compiler.reset()
    with device():
        with torch._dynamo.config.patch(allow_rnn=True):
            compiled = torch.compile(step, backend="aot_eager", fullgraph=True)
            got = differentiate(compiled(module, x, targets), x)
        expected = differentiate(step(module, x, targets), x)
        spec, weights = module._spec(), [w.detach().float() for w in module.parameters()]
        layer = x.detach().float(), [None, None], weights, None, None, None, None, spec, "bf16"
        loss = x.detach(), None, None, targets, None, None, None, -100, 0.0, True, "mean"
        for operator, arguments in [
            (torch.ops.fastrnn.stack_forward, (*layer, [0.0] * 3, True, False, True)),
            (torch.ops.fastrnn.loss_and_grads, (*loss, [True, False, False])),
        ]:
            torch.library.opcheck(operator.default, arguments, test_utils="test_faketensor")
    torch.testing.assert_close(got, expected, rtol=0, atol=0)
