"""A step over all of a sequence: what the frameworks differentiate, and the kernels run.

Its operands go by name. x is [T,B,·], or [B,T,·], or packed; states are [1,B,·]. Its results are y
and the final states. `xp` is PyTorch or jax.numpy.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from .listing import Listing, listing_of
from .step import Step

type Array = Any
type Operands = Mapping[str, Array]


@dataclasses.dataclass(frozen=True)
class Sweep:
    step: Step
    time_major: bool = True
    reverse: bool = False
    precision: str = "highest"

    @property
    def state_names(self) -> tuple[str, ...]:
        return self.step.names[1 : 1 + len(self.step.next)]

    @property
    def row_axes(self) -> dict[str, int]:
        """The batch axis of each operand that has one, and of the padding's arrays."""
        axes = dict.fromkeys(("x", "mask", "reset"), int(self.time_major))
        return axes | dict.fromkeys(self.state_names, 1) | {"lengths": 0}

    def listing(self, wanted: Sequence[str]) -> Listing:
        return listing_of(self.step, frozenset(wanted).difference(self.state_names))

    def options(self, listing: Listing, dtype: str) -> dict[str, object]:
        """The keywords of the extension's Layer. The frameworks guard the parameters."""
        order = {"time_major": self.time_major, "reverse": self.reverse, "guard_params": False}
        return {"program": listing.text, "dtype": dtype, "precision": self.precision, **order}

    def with_tangents(
        self, xp: Any, operands: Operands, tangents: Operands
    ) -> tuple["Sweep", dict[str, Array]]:
        """The sweep that carries these tangents along, and its operands.

        x and its tangent may both be the y of another such sweep.
        """
        step, joined = self.step, dict(operands)
        for name in self.step.names[1:]:
            if name in tangents:
                joined[step.tangent_name(name)] = tangents[name]
            elif name not in step.params:
                joined[step.tangent_name(name)] = xp.zeros_like(operands[name])
        if "x" in tangents and operands["x"].shape[-1] == step.x.width:
            joined["x"] = xp.concatenate([operands["x"], tangents["x"]], -1)
        return dataclasses.replace(self, step=step.with_tangents(frozenset(tangents))), joined

    def halves(self, results: Sequence[Array]) -> tuple[list[Array], list[Array]]:
        """From the results of `with_tangents`, this sweep's and their tangents."""
        (y, *states), width, count = results, self.step.y.width, len(self.step.next)
        return [y[..., :width], *states[:count]], [y[..., width:], *states[count:]]


def summed_by_name(listing: Listing, gradients: Sequence[Array]) -> dict[str, Array]:
    """From one for each parameter that gets one."""
    totals: dict[str, Array] = {}
    names = (name for name, summed in zip(listing.params, listing.summed, strict=True) if summed)
    for name, gradient in zip(names, gradients, strict=True):
        totals[name] = totals[name] + gradient if name in totals else gradient
    return totals
