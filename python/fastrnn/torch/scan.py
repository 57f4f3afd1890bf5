"""Any cell over a sequence, on the kernels."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from .. import _options
from .._call import Call
from .._scan.graph import Unsupported
from .._scan.report import Report
from .._scan.sweep import Sweep
from . import _private, _purity, _sweeps
from ._arguments import as_tensor
from ._backend import can_run_on, kind_of
from ._dispatch import are_plain
from ._loop import Loop, State
from ._recorder import Recorder
from ._replay import cell_of

_LIBRARIES = tuple(f"{os.path.dirname(file)}{os.sep}" for file in (__file__, torch.__file__))


class Scan(nn.Module):
    """The loop `state = cell(x, state, *constants)` over a sequence, fused.

    >>> y, state = fastrnn.torch.Scan(cell)(xs, state, lengths=[5, 2, 3])

    The cell returns its next state: a tensor, or a tuple whose first item is the output. It must be
    pure, since only its first two steps run in Python. One that cannot be fused runs in a plain
    loop, with a warning that says why or, with `strict`, an error.
    """

    def __init__(
        self,
        cell: Callable[..., Any],
        batch_first: bool = False,
        reverse: bool = False,
        strict: bool = False,
    ) -> None:
        super().__init__()
        if not callable(cell):
            raise TypeError(f"cell must be a module or a function, got {type(cell).__name__}")
        self.cell = cell
        self.batch_first = _options.flag("batch_first", batch_first)
        self.reverse = _options.flag("reverse", reverse)
        self.strict = _options.flag("strict", strict)
        self._has_warned = False

    def forward(
        self,
        xs: Tensor,
        state: State,
        *constants: object,
        lengths: Tensor | ArrayLike | None = None,
        mask: Tensor | ArrayLike | None = None,
        reset: Tensor | ArrayLike | None = None,
        return_sequences: bool = True,
    ) -> tuple[Tensor, Any]:
        """Return the output at every step, and the final state.

        Args:
            xs: [T, B, ...], or [B, T, ...] with `batch_first`.
            state: the first state, with the batch first in each tensor.
            constants: what every step shares. Tensors among them take gradients.
            lengths, mask, reset, return_sequences: as for `fastrnn.torch.LSTM`.
        """
        padding = as_tensor("lengths", lengths), as_tensor("mask", mask), as_tensor("reset", reset)
        call = Call(*padding, return_sequences=_options.flag("return_sequences", return_sequences))
        if torch.compiler.is_exporting() or _private.is_tracing():  # their graphs hold plain steps
            return Loop(xs, state, call, self.batch_first, self.reverse).run(self.cell, constants)
        return _run(self, xs, state, constants, call)

    def extra_repr(self) -> str:
        names = "batch_first", "reverse", "strict"
        return ", ".join(f"{name}=True" for name in names if getattr(self, name))


@_private.always_eager
def _run(
    scan: Scan, xs: Tensor, state: State, constants: Sequence[object], call: Call
) -> tuple[Tensor, Any]:
    loop = Loop(xs, state, call, scan.batch_first, scan.reverse)
    if loop.length < 2 or not xs.numel():  # there is nothing to gain
        return loop.run(scan.cell, constants)
    report = Report("torch", "Scan", scan.cell)
    try:
        results = _fused(scan, loop, constants)
    except Unsupported as reason:
        message = report.refused(reason, scan.strict)
        if not scan._has_warned:
            warnings.warn(
                f"{message}. It runs as a plain loop.", stacklevel=2, skip_file_prefixes=_LIBRARIES
            )
            scan._has_warned = True
        return loop.run(scan.cell, constants)
    report.fused()
    return results


def _fused(scan: Scan, loop: Loop, constants: Sequence[object]) -> tuple[Tensor, Any]:
    """It takes the loop's first two steps, so that giving up leaves no trace."""
    xs, states, call = loop.xs, loop.states, loop.call
    # Otherwise the shapes tell whether there is a batch.
    batch = loop.batch if loop.is_padded or scan.batch_first else 0
    for fault in _faults(xs, states, batch):
        raise Unsupported(fault)
    first, record = _watch(scan, loop, constants)
    if isinstance(cell := cell_of(record, call.return_sequences, batch), str):
        raise Unsupported(cell)

    def fixed(slot: int) -> Tensor:
        tensor = first.tensors[slot]
        tensor = tensor if slot in cell.differentiable else tensor.detach()
        is_ready = tensor.dtype is xs.dtype and tensor.device == xs.device
        return tensor if is_ready else tensor.to(xs.device, xs.dtype)

    time_major = not scan.batch_first
    sweep = Sweep(
        cell.step, time_major, scan.reverse, kind_of(xs.device).precision(xs.dtype, None, "matmul")
    )
    y, *final = _sweeps.run(sweep, cell.operands(torch, [xs], states, fixed, time_major), call)
    # `detach_`, between the pieces of a long sequence, refuses a view.
    final = [part.view(like.shape).clone() for part, like in zip(final, states, strict=True)]
    if not call.return_sequences:
        return final[0], loop.packed(final)
    shape = (
        (loop.length, *states[0].shape)
        if time_major
        else (loop.batch, loop.length, *states[0].shape[1:])
    )
    return y if y.shape == shape else y.view(shape), loop.packed(final)


def _faults(xs: Tensor, states: Sequence[Tensor], batch: int) -> Iterator[str]:
    if xs.dtype not in (torch.float32, torch.float64):
        yield f"takes {xs.dtype}, not float32 or float64"
    if any((part.dtype, part.device) != (xs.dtype, xs.device) for part in states):
        yield "has a state of another type, or on another device, than its input"
    if xs.is_meta or not can_run_on(xs.device):
        yield f"runs on {xs.device.type}"
    if torch.is_autocast_enabled(xs.device.type):
        yield "runs under autocast"
    if _private.in_dispatch_mode() or not are_plain(xs, *states):
        yield "runs under a dispatch mode, or on a tensor subclass"
    if batch and any(part.shape[:1] != (batch,) for part in states):
        yield "has a state whose first axis is not the batch"


def _watch(scan: Scan, loop: Loop, constants: Sequence[object]) -> tuple[Recorder, Any]:
    """The first step's recorder and record, if the second step is the same."""
    seen, form = [], loop.form

    def watched(x: Tensor, state: State, *constants: object) -> State:
        # Views of their own, since two states may be one tensor.
        parts = [part.view_as(part) for part in loop.unpacked(state)]
        recorder = Recorder([x, *parts])
        # A list that comes back as a tuple is no change.
        given = parts if form is list and loop.form is tuple else loop.packed(parts)
        result: State = recorder.watch(scan.cell, x, given, *constants)
        record = recorder.record(loop.unpacked(result))
        seen.append((recorder, record, _purity.variables(scan.cell, recorder.modules)))
        return result

    with _private.outside_transforms():
        drawn = _purity.random_state(loop.xs.device)
    loop.advance(watched, constants, 2)
    (first, record, before), (second, again, after) = seen
    with _private.outside_transforms():
        if _purity.random_state(loop.xs.device) != drawn:
            raise Unsupported("draws random numbers")
    if fault := first.fault or second.fault:
        raise Unsupported(fault)
    if record != again or first.found != second.found:
        raise Unsupported("does something else at its second step than at its first")
    if name := _purity.changed(before, after, second):
        raise Unsupported(f"changes {name!r} at each step")
    return first, record
