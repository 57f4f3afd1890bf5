"""A native layer's two passes as custom calls, laid out as csrc/bindings/xla_passes.cpp reads."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from jax import Array

from . import _xla
from ._primitives import Inputs, Names


class Passes(NamedTuple):
    options: Mapping[str, object]
    held: Sequence[str]  # the constants, and then the parameters
    states: Sequence[str]

    def forward(self, inputs: Inputs, keep_tape: bool) -> tuple[list[Array], list[Array]]:
        """The outputs, and the tape if it is kept."""
        rest = [inputs.get(name) for name in (*self.states, "x", "mask", "reset")]
        results = self._call({"pass": "forward", "keep_tape": keep_tape}, inputs, rest)
        return (results[:-1], results[-1:]) if keep_tape else (results, [])

    def backward(
        self,
        inputs: Inputs,
        saved: Sequence[Array],
        cotangents: Sequence[Array | None],
        wanted: Names,
        summed: Iterable[bool],
    ) -> tuple[dict[str, Array], list[Array]]:
        """The gradients of x and the states by name, and those of the `summed` parameters."""
        dy, *dstates = cotangents
        dcells = dstates.pop() if len(dstates) > len(self.states) else None
        of_x, of_states = "x" in wanted, any(name in wanted for name in self.states)
        outer, inner = inputs["x"].shape[:2]
        flags = _xla.flags([of_x, of_states, *summed])
        options = {"pass": "backward", "wanted": flags, "outer": outer, "inner": inner}
        grads = self._call(options, inputs, [*dstates, *saved, dy, dcells])
        names = ["x"] * of_x + list(self.states) * of_states
        return dict(zip(names, grads, strict=False)), grads[len(names) :]

    def _call(
        self, options: Mapping[str, object], inputs: Inputs, rest: Sequence[Array | None]
    ) -> list[Array]:
        first = [inputs.get(name) for name in ("lengths", "seed", *self.held)]
        return _xla.call({**options, **self.options}, [*first, *rest])
