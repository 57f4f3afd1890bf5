"""The cells of examples/custom_cells.py: under `Scan`, and in eager and scripted loops."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from fastrnn.torch import Scan

from ..rows import PARAMETERS, Arrays, CustomCell, Recurrent
from . import Job, gradients, pytorch
from .pytorch_cells import CELLS

sys.path.append(str(Path(__file__).parents[2] / "examples"))

# From a cell and the arguments of its first step, a function (xs, state, *constants) -> y.
Loop = Callable[..., Callable[..., torch.Tensor]]


def _job(loop: Loop, row: CustomCell, inputs: Arrays, threads: int) -> Job:
    torch.set_num_threads(threads)
    cell = getattr(importlib.import_module("custom_cells"), row.cell)(row.input, row.hidden)
    cell.load_state_dict({n: torch.tensor(inputs[n]) for n in cell.state_dict()}, assign=True)
    given = {n: torch.tensor(inputs[n], requires_grad=True) for n in ("x", "gate") if n in inputs}
    (xs, *constants), dy = given.values(), torch.tensor(inputs["dy"])
    parts = tuple(torch.zeros_like(dy[0]) for _ in range(cell.states))
    state = parts if cell.states > 1 else parts[0]
    function, leaves = loop(cell, xs[0], state, *constants), given | dict(cell.named_parameters())

    def run() -> Any:
        y = function(xs, state, *constants)
        return y.detach(), torch.autograd.grad(y, list(leaves.values()), dy)

    return Job(run, lambda out: {"y": out[0], **gradients(leaves, out[1])})


def scanned(row: CustomCell, inputs: Arrays, threads: int) -> Job:
    def loop(cell: Any, *first: Any) -> Any:
        scan = Scan(cell, strict=True)
        return lambda *arguments: scan(*arguments)[0]

    return _job(loop, row, inputs, threads)


def eager(row: CustomCell, inputs: Arrays, threads: int) -> Job:
    def loop(cell: Any, *first: Any) -> Any:
        def function(xs: torch.Tensor, state: Any, *constants: torch.Tensor) -> torch.Tensor:
            ys = []
            for x in xs.unbind():
                state = cell(x, state, *constants)
                ys.append(state[0] if cell.states > 1 else state)
            return torch.stack(ys)

        return function

    return _job(loop, row, inputs, threads)


class _Scripted(torch.jit.ScriptModule):
    def __init__(self, cell: Any, source: str) -> None:
        super().__init__()
        self.cell = cell
        self.define(source)


def scripted(row: CustomCell, inputs: Arrays, threads: int) -> Job:
    """The cells have no annotations, so each is traced, and the loop around it is scripted."""

    def loop(cell: Any, x: torch.Tensor, state: Any, *constants: torch.Tensor) -> Any:
        several, rest = cell.states > 1, ", gate" * len(constants)
        kind = f"Tuple[{', '.join(['Tensor'] * cell.states)}]" if several else "Tensor"
        source = f"""
def forward(self, xs, state: {kind}{rest}):
    ys = []
    for x in xs.unbind():
        state = self.cell(x, state{rest})
        ys.append(state{"[0]" * several})
    return torch.stack(ys)
"""
        return _Scripted(torch.jit.trace(cell, (x, state, *constants)), source)

    job = _job(loop, row, inputs, threads)
    for _ in range(3):  # it profiles its first runs, and then optimises
        job.run()
    return job


def as_custom(row: Recurrent, inputs: Arrays, threads: int) -> Job:
    def swap(module: Any) -> Any:
        scans = []
        for layer, width in enumerate(row.input_widths):
            cell = CELLS[row.cell](width, row.hidden)
            for name in PARAMETERS:
                setattr(cell, name, module.get_parameter(f"{name}_l{layer}"))
            scans.append(Scan(cell, strict=True))

        def forward(x: torch.Tensor, state: Any) -> Any:
            is_pair, finals = row.cell == "lstm", []
            for scan, own in zip(
                scans, zip(*state, strict=True) if is_pair else state, strict=True
            ):
                x, final = scan(x, own)
                finals.append(final)
            return x, tuple(
                map(torch.stack, zip(*finals, strict=True))
            ) if is_pair else torch.stack(finals)

        module.forward = forward
        return module

    return pytorch.train(row, inputs, threads, swap)
