"""PyTorch's modules and losses on a GPU, with and without fastrnn."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence

import fastrnn.torch

from ..rows import Arrays, Loss, OnGpu
from . import Job
from .pytorch import MODULES

HALVES = {"bf16": torch.bfloat16, "fp16": torch.float16}
SAMPLE = 50_000  # About so many elements of each result go to the check.

Run = Callable[[], Sequence[Tensor]]


def machine(dtype: str, threads: int) -> dict[str, Any]:
    fastrnn._gpu.extension()  # It says what is missing.
    gpu = f"{torch.cuda.get_device_name()}, cuDNN {torch.backends.cudnn.version()}"
    return {"gpu": gpu, "isa": "cuda"}


def _uniform(row: OnGpu, *shape: int, bound: float = 1) -> Tensor:
    values = torch.empty(shape, device=row.device).uniform_(-bound, bound)
    return values.to(HALVES.get(row.precision, torch.float32))


def _by_steps(module: torch.nn.Module, x: Tensor, reset: Tensor) -> Tensor:
    state, outputs = None, []
    for one, kept in zip(x.split(1), (~reset)[:, None, :, None].to(x.dtype), strict=True):
        if state is not None:
            state = state * kept if isinstance(state, Tensor) else tuple(s * kept for s in state)
        y, state = module(one, state)
        outputs.append(y)
    return torch.cat(outputs)


def _layers(row: OnGpu, ours: bool, training: bool) -> Run:
    """Rows called "ragged" are packed, which is not timed, with lengths from T/2 to T. In "resets",
    one state in 20 is dropped."""
    sizes = row.problem
    module = MODULES[sizes.cell](sizes.input, sizes.hidden, sizes.layers, device=row.device)
    module.to(HALVES.get(row.precision, torch.float32)).flatten_parameters()
    x, dy = (_uniform(row, sizes.steps, sizes.batch, n) for n in (sizes.input, sizes.hidden))
    packed = reset = None
    if sizes.name.startswith("ragged"):
        lengths = torch.linspace(sizes.steps, sizes.steps // 2, sizes.batch).long()
        packed = pack_padded_sequence(x, lengths)
        x, dy = packed.data, pack_padded_sequence(dy, lengths).data
    if sizes.name == "resets":
        reset = torch.rand(sizes.steps, sizes.batch, device=row.device) < 1 / 20
        module = fastrnn.torch.accelerate(copy.deepcopy(module)) if ours else module
    leaves = [x.requires_grad_(), *module.parameters()]

    def forward() -> list[Tensor]:
        if reset is not None:
            return [module(x, reset=reset)[0] if ours else _by_steps(module, x, reset)]
        return [module(x)[0] if packed is None else module(packed)[0].data]

    def train() -> list[Tensor]:
        y = forward()
        return [*y, *torch.autograd.grad(y, leaves, dy)]

    return train if training else torch.no_grad()(forward)


def _loss(row: OnGpu, ours: bool) -> Run:
    """The linear loss has float32 weights, and autocast for the half types."""
    sizes, half = row.problem, None
    positions = sizes.steps * sizes.batch
    targets = torch.randint(sizes.classes, (positions,), device=row.device)
    if isinstance(sizes, Loss):
        leaves = [_uniform(row, positions, sizes.classes, bound=4)]
        function = fastrnn.torch.sequence_loss if ours else F.cross_entropy
    else:
        strict, half = replace(row, precision="highest"), HALVES.get(row.precision)
        weight = _uniform(strict, sizes.classes, sizes.hidden, bound=sizes.hidden**-0.5)
        leaves = [_uniform(row, positions, sizes.hidden), weight, weight[:, 0].clone()]
        function = fastrnn.torch.linear_sequence_loss if ours else _linear_cross_entropy
    leaves = [leaf.requires_grad_() for leaf in leaves]

    def run() -> Sequence[Tensor]:
        with torch.autocast(row.device, half) if half else nullcontext():
            loss = function(*leaves, targets, reduction="sum")
        return torch.autograd.grad(loss, leaves)

    return run


def _linear_cross_entropy(*arguments: Tensor, **options: Any) -> Tensor:
    return F.cross_entropy(F.linear(*arguments[:3]), arguments[3], **options)


def train(
    row: OnGpu, inputs: Arrays, threads: int, ours: bool = False, training: bool = True
) -> Job:
    # Without "tf32", PyTorch also denies cuDNN the tensor cores in bfloat16.
    setting = "ieee" if row.precision == "highest" else "tf32"
    torch.backends.cudnn.rnn.fp32_precision = torch.backends.cuda.matmul.fp32_precision = setting
    fastrnn.torch.enable(cuda=True) if ours else fastrnn.torch.disable()
    torch.manual_seed(0)
    launch = _layers(row, ours, training) if row.cell else _loss(row, ours)
    wait = torch.get_device_module(row.device).synchronize

    def run() -> Sequence[Tensor]:
        tensors = launch()
        wait()
        return tensors

    def results(tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        if refused := [entry for entry in fastrnn.usage() if entry.reason]:
            raise RuntimeError(f"some calls did not run on fastrnn: {refused}")
        return {
            str(i): tensor.detach().flatten()[:: tensor.numel() // SAMPLE | 1].float().cpu()
            for i, tensor in enumerate(tensors)
        }

    return Job(run, results)


def train_exact(row: OnGpu, *arguments: Any, **options: Any) -> Job:
    return train(replace(row, precision="highest"), *arguments, **options)


train_ours = partial(train, ours=True)
infer, infer_ours, infer_exact = (
    partial(function, training=False) for function in (train, train_ours, train_exact)
)
