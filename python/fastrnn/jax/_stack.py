"""A stack of layers as a kernel."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from .. import _cpu
from .._call import NativeLayer
from .._description import Description
from .._scan.layers import Arguments, Layers
from .._scan.sweep import Sweep
from ._passes import Passes
from ._primitives import Inputs, Names, Plain, jvp_of
from ._sweeps import Scanned


@dataclasses.dataclass(frozen=True)
class Stack:
    """Its inputs are x, lengths, mask, reset, seed, and each state, parameter and constant.

    Its outputs are y, each state and perhaps the cells. With a seed, it draws masks.
    """

    description: Description
    return_sequences: bool = True
    return_cells: bool = False
    gate_masks: bool = False
    plain: Plain | None = None

    def __repr__(self) -> str:
        return self.description.cell

    @property
    def _layer_options(self) -> dict[str, object]:
        # JAX's arrays never change, so the parameters need no guard.
        return self.description.native | {"gate_masks": self.gate_masks, "guard_params": False}

    @functools.cached_property
    def native(self) -> NativeLayer:
        return _cpu.Layer(**self._layer_options)

    def forward(self, inputs: Inputs, wanted: Names) -> tuple[list[Array], list[Array]]:
        return self._passes.forward(inputs, bool(wanted))

    def backward(
        self, inputs: Inputs, saved: list[Array], cotangents: list[Array | None], wanted: Names
    ) -> Inputs:
        params = self.native.param_shapes()
        summed = [name in wanted for name in params]
        grads, sums = self._passes.backward(inputs, saved, cotangents, wanted, summed)
        return grads | dict(zip(itertools.compress(params, summed), sums, strict=True))

    def jvp(self, inputs: Inputs, tangents: Inputs) -> tuple[Sequence[Array], Sequence[Array]]:
        if self.plain:  # Keras's loop can run on any platform, and knows the masks of its gates
            return jvp_of(self.plain, inputs, tangents)
        description, widths = self.description, self.native.state_widths()
        sweeps, batch = (
            description.num_layers * (1 + description.bidirectional),
            inputs["x"].shape[description.time_major],
        )
        given = {
            name: jnp.zeros((sweeps, batch, width), description.dtype)
            for name, width in widths.items()
        } | dict(inputs)

        def run(sweep: Sweep, operands: Inputs) -> list[Array]:
            return Scanned(sweep)({**inputs, **operands})

        def arguments(named: Inputs) -> Arguments:
            states, params = (
                list(map(named.get, names)) for names in (widths, self.native.param_shapes())
            )
            return Arguments(named.get("x"), states, params)

        layers = Layers(
            jnp,
            run,
            description,
            description.precision,
            "seed" in inputs,
            self.return_sequences,
            self.return_cells,
        )
        results, derivatives = layers(arguments(given), arguments(tangents))
        return results, derivatives

    def row_axes(self) -> tuple[Mapping[str, int], Sequence[int]]:
        axis, states = int(self.description.time_major), self.native.state_widths()
        inputs = dict.fromkeys(("lengths", *self.native.constant_shapes()), 0)
        inputs |= dict.fromkeys(("x", "mask", "reset"), axis) | dict.fromkeys(states, 1)
        y, cells = axis if self.return_sequences else 0, [axis] if self.return_cells else []
        return inputs, [y, *[1] * len(states), *cells]

    def with_nan_rows(self, run: Plain, inputs: Inputs) -> Sequence[Array]:
        x, lengths, tokens = inputs["x"], inputs.get("lengths"), self.description.tokens
        if lengths is None and not tokens:
            return run(inputs)
        time_axis = int(not self.description.time_major)
        steps, valid = x.shape[time_axis], dict(inputs)
        live, bad = inputs.get("mask", True), jnp.zeros(x.shape[1 - time_axis], bool)
        if lengths is not None:
            bad = (lengths < 0) | (lengths > steps)
            valid["lengths"] = jnp.where(bad, steps, lengths)
            live = jnp.moveaxis(jnp.arange(steps)[:, None] < lengths[None], 0, time_axis)
        if tokens:
            valid["x"] = x.clip(0, self.description.input_size - 1)
            bad |= (live & (valid["x"] != x)).any(time_axis)
        # A factor, so that the row's gradients are NaN too.
        factors = jnp.where(bad, jnp.nan, 1)
        return [
            y * factors.reshape([len(bad) if i == axis else 1 for i in range(y.ndim)])
            for y, axis in zip(run(valid), self.row_axes()[1], strict=True)
        ]

    @property
    def _passes(self) -> Passes:
        returned = {"return_sequences": self.return_sequences, "return_cells": self.return_cells}
        held = *self.native.constant_shapes(), *self.native.param_shapes()
        return Passes(returned | self._layer_options, held, tuple(self.native.state_widths()))
