"""The step between a layer's public methods and the extension."""

import multiprocessing
import os
import secrets
import threading
from typing import Any

import numpy as np

from . import _cupy, _options
from ._arrays import Array, NumPyLike
from ._call import Call, Results
from ._description import Description

type Seed = tuple[int, Array | None]  # and what the device adds to it

_IMPORTING_PROCESS = os.getpid()
_PLAIN = Call()


def _in_a_worker() -> bool:
    """Whether this is anything but the main thread of a program's first process."""
    return (
        os.getpid() != _IMPORTING_PROCESS
        or multiprocessing.parent_process() is not None
        or threading.current_thread() is not threading.main_thread()
    )


def runner_of(description: Description) -> "Runner":
    device = _cupy.device_named(description.device)
    if isinstance(device, _cupy.Gpu):
        return GpuRunner(description, device)
    return Runner(description, device)


class Runner:
    """Converts a call's arguments for the extension's layer."""

    def __init__(self, description: Description, device: NumPyLike) -> None:
        self.device, self.native = device, device.extension.Layer(**description.native)
        self.dtype = np.dtype(description.dtype)
        self.tokens = description.tokens
        self.state_names = tuple(self.native.state_widths())
        self.seeded = description.seed is not None

    def draw_seed(self, rng: np.random.Generator) -> Seed:
        # Workers hold copies of one stream, by fork or by pickle. Only a seed asks for equal masks.
        afresh = not self.seeded and _in_a_worker()
        return secrets.randbits(64) if afresh else rng.bit_generator.random_raw(), None

    def call(
        self,
        lengths: object,
        mask: object,
        reset: object,
        return_sequences: bool,
        return_cells: bool,
        training: bool = False,
        seed: Seed | None = None,
    ) -> Call:
        """With a seed, the call keeps a tape."""
        if lengths is None and mask is None and reset is None:
            if seed is None and return_sequences is True and return_cells is False:
                return _PLAIN
        else:
            lengths, mask, reset = self._steps(lengths, mask, reset)
        sequences = return_sequences is True or _options.flag("return_sequences", return_sequences)
        cells = return_cells is not False and _options.flag("return_cells", return_cells)
        taped = () if seed is None else (training, True, False, *seed)
        return Call(lengths, mask, reset, None, None, (), sequences, cells, *taped)

    def forward(self, params: dict[str, Array], x: object, state: object, call: Call) -> Results:
        device = self.device
        x = device.integers("x", x) if self.tokens else device.rows("x", x, self.dtype)
        state = None if state is None else self._parts("state", state)
        return self.native.forward(params, x, state, call, device)

    def backward(
        self,
        params: dict[str, Array],
        tape: Array,
        x_shape: tuple[int, ...],
        dy: object,
        dstate: object,
        call: Call,
        input_grad: bool,
        state_grad: bool,
    ) -> Results:
        device, dtype, dcells = self.device, self.dtype, None
        if call.return_cells and dy is not None:
            dy, cells = _options.parts("dy", dy, ("dy", "dcells"))
            dcells = None if cells is None else device.rows("dy", cells, dtype)
        convert = device.rows if call.return_sequences else device.dense
        dy = None if dy is None else convert("dy", dy, dtype)
        dstate = None if dstate is None else self._parts("dstate", dstate)
        return self.native.backward(
            params, tape, x_shape, dy, dcells, dstate, call, input_grad, state_grad, (), device
        )

    def _steps(self, lengths: object, mask: object, reset: object) -> tuple[object, object, object]:
        device = self.device
        return (
            None if lengths is None else device.integers("lengths", lengths).copy(),  # for the tape
            None if mask is None else device.booleans("mask", mask),
            None if reset is None else device.booleans("reset", reset),
        )

    def _parts(self, name: str, state: object) -> tuple[Array | None, ...]:
        device, dtype, names = self.device, self.dtype, self.state_names
        if len(names) == 1:
            return (device.dense(name, state, dtype),)
        parts: tuple[Array | None, ...] = ()
        for part in _options.parts(name, state, names):  # a comprehension would take longer
            parts += (None if part is None else device.dense(name, part, dtype),)
        return parts


class GpuRunner(Runner):
    """Does all that with its GPU current."""

    device: _cupy.Gpu

    def __init__(self, description: Description, device: _cupy.Gpu) -> None:
        super().__init__(description, device)
        self._replays = device.put(np.zeros((), np.int64))
        with device.current():
            self._replays += 0  # compiles the increment now, not under capture

    def draw_seed(self, rng: np.random.Generator) -> Seed:
        """The caller did not choose it, so each replay of a graph must get other masks."""
        seed, _ = super().draw_seed(rng)
        with self.device.current():
            if not self.device.is_capturing():
                return seed, None
            self._replays += 1
            return seed, self._replays

    def forward(self, params: dict[str, Array], x: object, state: object, call: Call) -> Results:
        with self.device.current():
            return super().forward(params, x, state, call)

    def backward(self, *arguments: Any) -> Results:
        with self.device.current():
            return super().backward(*arguments)

    def _steps(self, lengths: object, mask: object, reset: object) -> tuple[object, object, object]:
        with self.device.current():
            return super()._steps(lengths, mask, reset)
