"""A sweep as a kernel."""

import dataclasses
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
from jax import Array

from .._scan.listing import Listing
from .._scan.sweep import Sweep, summed_by_name
from . import _primitives
from ._passes import Passes
from ._primitives import Inputs, Names


@dataclasses.dataclass(frozen=True)
class Scanned:
    """Its inputs are the sweep's operands, and lengths, mask, reset and seed if there are any."""

    sweep: Sweep
    plain = None

    def __repr__(self) -> str:
        return "scan"

    def __call__(self, inputs: Inputs) -> list[Array]:
        names = *self.sweep.step.names, "lengths", "mask", "reset", "seed"
        return _primitives.run(self, {name: inputs[name] for name in names if name in inputs})

    def forward(self, inputs: Inputs, wanted: Names) -> tuple[list[Array], list[Array]]:
        return self._passes(self.sweep.listing(wanted), inputs).forward(inputs, bool(wanted))

    def backward(
        self, inputs: Inputs, saved: list[Array], cotangents: list[Array | None], wanted: Names
    ) -> Inputs:
        listing = self.sweep.listing(wanted)
        passes = self._passes(listing, inputs)
        found, sums = passes.backward(inputs, saved, cotangents, wanted, listing.summed)
        found |= summed_by_name(listing, sums)
        return {n: found[n] if n in found else jnp.zeros_like(inputs[n]) for n in wanted}

    def jvp(self, inputs: Inputs, tangents: Inputs) -> tuple[Sequence[Array], Sequence[Array]]:
        sweep, joined = self.sweep.with_tangents(jnp, inputs, tangents)
        return self.sweep.halves(Scanned(sweep)(joined))

    def row_axes(self) -> tuple[Mapping[str, int], Sequence[int]]:
        return self.sweep.row_axes, [
            self.sweep.row_axes[name] for name in ("x", *self.sweep.state_names)
        ]

    def with_nan_rows(self, run: _primitives.Plain, inputs: Inputs) -> Sequence[Array]:
        return run(inputs)  # only a layer's lengths come here, and the layer has seen to them

    def _passes(self, listing: Listing, inputs: Inputs) -> Passes:
        options = self.sweep.options(listing, inputs["x"].dtype.name)
        return Passes(options, listing.params, self.sweep.state_names)
