"""fastrnn.torch's losses on CUDA, against themselves on the CPU."""

from functools import partial

import pytest
import torch
from torch._subclasses import FakeTensorMode

import fastrnn.torch as fast
from fastrnn.torch import _backend
from torch_device import LENGTHS, each_place, opened
from torch_helpers import (
    B,
    H,
    T,
    randn,
)
from torch_helpers import with_gradients as differentiate


@pytest.fixture
def device(cuda):
    with opened(cuda) as device:
        yield device


def run_loss(function, *arguments, **options):
    return differentiate(function(*arguments, **options), arguments)


def criterion(classes):
    targets = torch.randint(classes, (T, B), dtype=torch.int32)
    targets[0, 0] = -100
    return {"targets": targets, "weights": torch.rand(B, T).T, "lengths": torch.tensor(LENGTHS)}


@pytest.mark.parametrize(
    ("tf32", "half", "given", "precision"),
    [
        (False, None, None, "highest"),
        (True, None, None, "tf32"),
        (False, torch.bfloat16, None, "bf16"),
        (False, torch.float16, None, "fp16"),
        (True, torch.bfloat16, "highest", "highest"),
    ],
)
def test_the_linear_loss_follows_pytorchs_precision(
    device, tf32, half, given, precision, monkeypatch, request
):
    torch.manual_seed(0)
    arrays = device.put(tuple(randn(*shape, dtype=torch.float32) for shape in [(B, H), (9, H)]))
    seen, loss = [], device.cuda.extension.linear_loss
    monkeypatch.setattr(
        device.cuda.extension, "linear_loss", lambda *a: seen.append(a[-2]) or loss(*a)
    )
    matmul = torch.backends.cuda.matmul
    request.addfinalizer(partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32" if tf32 else "ieee"
    with device():
        with torch.autocast(device.where.type, half, enabled=half is not None):
            value = fast.linear_sequence_loss(
                *arrays, None, [0] * B, reduction="none", precision=given
            )
        differentiate(value, arrays)
    assert seen == [precision] * 2


@pytest.mark.parametrize("reduction", ["mean", "sum", "none", "per_step"])
@pytest.mark.parametrize("scale", [0, 1e-12, 1, 1e9])
def test_float16_products_keep_gradients_of_any_size(device, reduction, scale):
    torch.manual_seed(0)
    arrays = [randn(*shape, dtype=torch.float32) for shape in [(T, B, H), (300, H), (300,)]]
    options = criterion(300) | {"batch_first": False, "reduction": reduction}
    options["weights"] *= scale or 1

    def run(arrays, options, casts):
        with torch.autocast(arrays[0].device.type, torch.float16, enabled=casts):
            loss = fast.linear_sequence_loss(*arrays, **options)
        return torch.autograd.grad(scale * loss.sum(), arrays)

    moved = device.put(tuple(arrays)), {name: device.put(v) for name, v in options.items()}
    with device():
        found = [grad.cpu() for grad in run(*moved, True)]
    for ours, exact in zip(found, run(arrays, options, False), strict=True):
        error, size = (ours - exact).double().norm(), exact.double().norm()
        assert 1e-5 * size <= error <= 2e-3 * size


@each_place
@pytest.mark.parametrize("reduction", ["mean", "none", "per_step"])
def test_losses(device, on_host, reduction):
    torch.manual_seed(0)
    options = criterion(9) | {"batch_first": False, "reduction": reduction, "on_host": on_host}
    device.compare(run_loss, fast.sequence_loss, randn(T, B, 9), **options)
    linear = randn(T, B, H), randn(9, H), randn(9)
    device.compare(run_loss, fast.linear_sequence_loss, *linear, **options)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_logits_reach_the_kernel_uncopied(device, dtype, monkeypatch):
    torch.manual_seed(0)
    logits, options = randn(T, B, 9, dtype=dtype), criterion(9) | {"batch_first": False}
    device.compare(run_loss, fast.sequence_loss, logits, tolerance=2e-3, **options)
    seen, loss, logits = [], device.cuda.extension.loss, device.put(logits)
    monkeypatch.setattr(device.cuda.extension, "loss", lambda *a: seen.append(a[0]) or loss(*a))
    with device():
        run_loss(fast.sequence_loss, logits, **options)
    assert [tensor.data_ptr() for tensor in seen] == [logits.data_ptr()] * 2


def test_bad_values_raise_on_the_host_and_give_nan_on_the_device(device):
    logits = device.put(torch.zeros(2, 4))
    targets = torch.tensor([1, 2**64 - 100], dtype=torch.uint64)  # as int64, it is ignore_index
    with device():
        with pytest.raises(ValueError, match="targets must lie between 0 and 3"):
            fast.sequence_loss(logits, targets)
        loss = fast.sequence_loss(logits, device.put(targets), reduction="none")
        assert loss.isnan().tolist() == [False, True]
        with pytest.raises(TypeError, match="targets must hold integers, got float32"):
            fast.sequence_loss(logits, logits[:, 0])
        with pytest.raises(ValueError, match="weight must be on the input's device"):
            fast.linear_sequence_loss(logits, logits.to("meta"), None, [0, 1])


def test_the_linear_loss_compiles_whole_on_cuda(emulated, monkeypatch):
    monkeypatch.setattr(_backend, "_has_cuda", lambda: True)
    graphs = []
    compiled = torch.compile(
        lambda x, weight, targets: fast.linear_sequence_loss(x, weight, None, targets),
        backend=lambda graph, inputs: graphs.append(graph) or graph,
        fullgraph=True,
    )
    with FakeTensorMode(allow_non_fake_inputs=True):
        x, weight = torch.empty(4, 8, device="cuda"), torch.empty(9, 8, device="cuda")
        compiled(x, weight, torch.empty(4, dtype=torch.long, device="cuda"))
    assert "fastrnn.cross_entropy" in graphs[0].code
