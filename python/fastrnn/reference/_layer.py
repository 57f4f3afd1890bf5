"""Cells taken through time, directions and layers."""

from __future__ import annotations

import secrets
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from .._gradients import Gradients
from ._arrays import Array, float64
from ._cells import CELLS, Named, State, StepBackward, with_zoneout
from ._masks import DROPOUT, RECURRENT_DROPOUT, ZONEOUT_C, ZONEOUT_H, dropout_factors


@dataclass
class _Step:
    """One time step of one direction of one layer."""

    t: int
    rows: Array  # the batch rows that are live
    continues: Array  # for each of them, as a column: False where its state was reset
    backward: StepBackward


@dataclass
class _Tape:
    input_shapes: list[tuple[int, ...]]  # for each layer
    dropout: list[Array]  # the factors on each layer's output
    steps: list[list[_Step]]  # for each layer and direction, numbered like the state
    return_sequences: bool
    return_cells: bool


class Layer:
    """`Layer(fastrnn.GRU(3, 5))` is called like that layer, on a copy of its parameters."""

    def __init__(self, layer: Any) -> None:
        self.kind = next(c.__name__ for c in type(layer).__mro__ if c.__name__ in CELLS)
        self.config: dict[str, Any] = dict(layer.config)
        params = (layer if self.config.get("device", "cpu") == "cpu" else layer.to("cpu")).params
        self.params: Named = {name: float64(value) for name, value in params.items()}
        self._directions = 2 if self.config["bidirectional"] else 1
        hidden = self.config["hidden_size"]
        self._width = self.config.get("proj_size") or hidden
        self._state_widths = [self._width, hidden] if self.kind == "LSTM" else [hidden]

    def __call__(self, x: ArrayLike, state: Any = None, **options: Any) -> tuple[Any, Any]:
        y, state, _ = self.forward(x, state, training=False, **options)
        return y, state

    def forward(
        self,
        x: ArrayLike,
        state: Any = None,
        *,
        lengths: ArrayLike | None = None,
        mask: ArrayLike | None = None,
        reset: ArrayLike | None = None,
        return_sequences: bool = True,
        return_cells: bool = False,
        training: bool = True,
        seed: int | None = None,
    ) -> tuple[Any, Any, _Tape]:
        y = self._swap_if_time_major(x)
        if self.config["tokens"]:
            y = float64(y[..., None] == np.arange(self.config["input_size"]))
        batch, steps = y.shape[:2]
        live = np.full((batch, steps), True) if mask is None else self._swap_if_time_major(mask) > 0
        if lengths is not None:
            live = np.arange(steps) < np.asarray(lengths)[:, None]
        segment = np.zeros(live.shape) if reset is None else self._swap_if_time_major(reset)
        segment = segment.cumsum(axis=1)
        state = self._split_state(state, batch)
        seed = secrets.randbits(64) if seed is None else seed

        tape = _Tape([], [], [], return_sequences, return_cells)
        for layer in range(self.config["num_layers"]):
            tape.input_shapes.append(y.shape)
            outputs = []
            for run in self._runs(layer):
                factors = self._factors(run, batch, steps, seed, training)
                own_state = [s[run] for s in state]
                output, record = self._scan(run, y, own_state, live, segment, *factors)
                outputs.append(output)
                tape.steps.append(record)
            y, *cells = (np.concatenate(parts, axis=2) for parts in zip(*outputs, strict=True))
            p = self.config["dropout"] if training and layer + 1 < self.config["num_layers"] else 0
            tape.dropout.append(dropout_factors(seed, 4 * layer + DROPOUT, y.shape, p))
            y = y * tape.dropout[-1]
        last = np.hstack(list(state[0][-self._directions :]))
        y = self._swap_if_time_major(y) if return_sequences else last
        result = (y, self._swap_if_time_major(cells[0])) if return_cells else y
        return result, _join_state(state), tape

    def backward(
        self,
        tape: _Tape,
        dy: Any = None,
        dstate: Any = None,
        *,
        input_grad: bool = True,
        state_grad: bool = True,
    ) -> Gradients:
        batch, steps, _ = tape.input_shapes[0]
        grads = {name: np.zeros_like(value) for name, value in self.params.items()}
        dstate = self._split_state(dstate, batch)
        dy, dcells = dy if tape.return_cells and dy is not None else (dy, None)
        dout = np.zeros((batch, steps, self._directions * self._width))
        if dy is not None and tape.return_sequences:
            dout = self._swap_if_time_major(dy)
        elif dy is not None:
            dstate[0][-self._directions :] += np.split(float64(dy), self._directions, axis=1)

        for layer in reversed(range(self.config["num_layers"])):
            doutputs = [dout * tape.dropout[layer]]
            if dcells is not None and layer + 1 == self.config["num_layers"]:
                doutputs.append(self._swap_if_time_major(dcells))
            dout = np.zeros(tape.input_shapes[layer])
            for direction, run in enumerate(self._runs(layer)):
                parts = [np.split(d, self._directions, axis=2)[direction] for d in doutputs]
                for step in reversed(tape.steps[run]):
                    dnew = [s[run, step.rows] for s in dstate]
                    for d, part in zip(dnew, parts, strict=False):
                        d += part[step.rows, step.t]
                    dx, dold = step.backward(self._select(grads, run), dnew)
                    dout[step.rows, step.t] += dx
                    for s, old in zip(dstate, dold, strict=True):
                        s[run, step.rows] = np.where(step.continues, old, 0)
        wanted = input_grad and not self.config["tokens"]
        dx_or_none = self._swap_if_time_major(dout) if wanted else None
        return Gradients(grads, dx_or_none, _join_state(dstate) if state_grad else None)

    def _factors(
        self, run: int, batch: int, steps: int, seed: int, training: bool
    ) -> tuple[Array, State]:
        """Recurrent dropout's `keep`, [B,width], and zoneout's `fresh`, [B,T,width] for h and c."""
        layer, direction = divmod(run, self._directions)

        def draw(stream: int, steps: int, width: int, p: float) -> Array:
            shape = batch, steps, self._directions * width
            factors = dropout_factors(seed, 4 * layer + stream, shape, p)
            return factors[:, :, direction * width : (direction + 1) * width]

        dropout, zoneout = self.config["recurrent_dropout"], self.config["zoneout"]
        keep = draw(RECURRENT_DROPOUT, 1, self._width, dropout if training else 0)[:, 0]
        fresh = [
            np.sign(draw(stream, steps, width, zoneout))
            if training
            else np.full((batch, steps, width), 1 - zoneout)
            for stream, width in zip((ZONEOUT_H, ZONEOUT_C), self._state_widths, strict=False)
        ]
        return keep, fresh

    def _scan(
        self,
        run: int,
        x: Array,
        state: State,
        live: Array,
        segment: Array,
        keep: Array,
        fresh: State,
    ) -> tuple[State, list[_Step]]:
        """Take one direction of one layer through time, and return its state at every step.

        `state` is updated in place.
        """
        cell, params = CELLS[self.kind], self._select(self.params, run)
        batch, steps = live.shape
        backwards = self.config["reverse"] or run % self._directions == 1
        # The segment that each row's state belongs to: at first, the one the direction starts in.
        current = (segment * live).max(axis=1, initial=0) if backwards else np.zeros(batch)
        outputs, record = [np.zeros((batch, steps, width)) for width in self._state_widths], []
        for t in reversed(range(steps)) if backwards else range(steps):
            rows = np.flatnonzero(live[:, t])
            continues = (segment[rows, t] == current[rows])[:, None]
            current[rows] = segment[rows, t]
            old = [np.where(continues, s[rows], 0) for s in state]
            step = cell(self.config, params, x[rows, t], old, keep[rows])
            if self.config["zoneout"]:
                step = with_zoneout(step, old, [f[rows, t] for f in fresh])
            new, backward = step
            for s, output, value in zip(state, outputs, new, strict=True):
                s[rows] = output[rows, t] = value
            record.append(_Step(t, rows, continues, backward))
        return outputs, record

    def _runs(self, layer: int) -> range:
        return range(layer * self._directions, (layer + 1) * self._directions)

    def _select(self, arrays: Named, run: int) -> Named:
        """The arrays of one direction of one layer, without the suffix that says which."""
        layer, direction = divmod(run, self._directions)
        suffix = f"_l{layer}" + "_reverse" * direction
        return {k.removesuffix(suffix): v for k, v in arrays.items() if k.endswith(suffix)}

    def _swap_if_time_major(self, sequence: ArrayLike) -> Array:
        return float64(np.swapaxes(sequence, 0, 1) if self.config["time_major"] else sequence)

    def _split_state(self, state: Any, batch: int) -> State:
        runs = self.config["num_layers"] * self._directions
        parts = state if self.kind == "LSTM" and state is not None else (state, None)
        return [
            np.zeros((runs, batch, width)) if part is None else float64(part)
            for part, width in zip(parts, self._state_widths, strict=False)
        ]


def _join_state(state: State) -> Any:
    return state[0] if len(state) == 1 else tuple(state)
