"""The built-in layers as sweeps, which have derivatives of any order and in both modes.

The extension runs a layer's own program on nodes, so no mathematics stands here.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from .. import _cpu
from .._description import Description
from . import functions, graph
from .graph import Node, Operand
from .step import Step, input_leaf, state_leaves
from .sweep import Array, Operands, Sweep

type Rows = tuple[int, slice]  # of the parameter of that number


class Symbols:
    """What csrc/bindings/symbolic.h calls. `leaf` gives the node for some rows of a parameter."""

    take, join = staticmethod(graph.take), staticmethod(graph.join)

    def __init__(
        self,
        leaf: Callable[[str, int, int, int], Node],
        layer: int = 0,
        direction: int = 0,
        gathered: Node | None = None,
    ) -> None:
        self._leaf, self._layer, self._direction, self._gathered = leaf, layer, direction, gathered

    def vector(self, param: int, first: int, width: int) -> Operand:
        return 0.0 if param < 0 else self._leaf("vector", param, first, width)

    def product(self, x: Node, weight: int, bias: int, first: int, width: int) -> Node:
        if weight == 0 and self._gathered is not None:
            return self._gathered + self.vector(bias, first, width)
        matrix = self._leaf("matrix", weight, first, width)
        return graph.product(x, matrix) + self.vector(bias, first, width)

    def norm(self, x: Node, gain: int, bias: int, epsilon: float) -> Node:
        scaled = functions.standardised(x, epsilon) * self.vector(gain, 0, x.width)
        return scaled + self.vector(bias, 0, x.width)

    def mask(self, stream: int, threshold: int, scale: float, each_step: bool, width: int) -> Node:
        if not threshold:
            return graph.number(scale, width)
        detail = stream, threshold, scale, self._layer, each_step, self._direction * width
        return Node("draw", width, (), detail)


@functools.lru_cache(maxsize=256)
def _step_of(
    description: Description, layer: int, direction: int, training: bool, cells: bool
) -> tuple[Step, dict[str, Rows]]:
    native, rows = _cpu.Layer(**description.native), {}

    def leaf(op: str, param: int, first: int, width: int) -> Node:
        rows[name := f"{param}[{first}]"] = param, slice(first, first + width)
        return Node(op, width, (), name)

    states = state_leaves(list(native.state_widths().values()))
    read = x = input_leaf(
        states[0].width * (1 + description.bidirectional) if layer else description.input_size
    )
    gathered = None
    if layer and training:
        read = x * Symbols(leaf, layer - 1).mask(*_cpu.dropout_rule(native), True, x.width)
    elif description.tokens and not layer:
        gathered = x = input_leaf(native.param_shapes()["weight_ih_l0"][0])
    symbols = Symbols(leaf, layer, direction, gathered)
    next = _cpu.symbolic_step(native, layer, training, symbols, read, list(states))
    return Step.of(x, graph.join(next[: 1 + cells]), next), rows


class Arguments(NamedTuple):
    """Of a stack. Among tangents, those that do not move are None."""

    x: Array
    states: Sequence[Array]
    params: Sequence[Array]


@dataclasses.dataclass(frozen=True)
class Layers:
    xp: Any
    run: Callable[[Sweep, Operands], Sequence[Array]]
    description: Description
    precision: str
    training: bool
    return_sequences: bool
    return_cells: bool

    def __call__(self, *both: Arguments) -> list[list[Array]]:
        """y, each state and perhaps the cells; and their tangents, if the arguments' follow."""
        layers, directions = self.description.num_layers, 1 + self.description.bidirectional
        found: list[list[Sequence[Array]]] = [[] for _ in both]  # each sweep's results
        for layer in range(layers):
            for direction in range(directions):
                y, halves = self._sweep(layer, direction, both)
                for own, results in zip(found, halves, strict=True):
                    own.append(results)
            if layer + 1 < layers:
                xs = [
                    y if directions == 1 else self._joined([own[-2][0], own[-1][0]])
                    for own in found
                ]
                both = tuple(own._replace(x=x) for own, x in zip(both, xs, strict=True))
        return [self._results(own, own[-directions:]) for own in found]

    def _sweep(
        self, layer: int, direction: int, both: Sequence[Arguments]
    ) -> tuple[Array, Sequence[Sequence[Array]]]:
        """Its whole y, and the results for each of `both`."""
        description = self.description
        cells = self.return_cells and layer + 1 == description.num_layers
        step, rows = _step_of(description, layer, direction, self.training, cells)
        sweep = Sweep(
            step, description.time_major, description.reverse or direction == 1, self.precision
        )
        directions = 1 + description.bidirectional
        index, each = (
            layer * directions + direction,
            len(both[0].params) // description.num_layers // directions,
        )

        def operands(x: Array, states: Sequence[Array], params: Sequence[Array]) -> Operands:
            params = params[index * each : (index + 1) * each]
            if description.tokens and not layer:
                x = None if params[0] is None else params[0].T[both[0].x]
            named = {"x": x} | {name: _part(params[i], part) for name, (i, part) in rows.items()}
            for name, state in zip(sweep.state_names, states, strict=True):
                named[name] = _part(state, slice(index, index + 1))
            return {name: array for name, array in named.items() if array is not None}

        if len(both) == 1:
            results = self.run(sweep, operands(*both[0]))
            return results[0], [results]
        results = self.run(*sweep.with_tangents(self.xp, *(operands(*own) for own in both)))
        return results[0], sweep.halves(results)

    def _results(
        self, sweeps: Sequence[Sequence[Array]], top: Sequence[Sequence[Array]]
    ) -> list[Array]:
        ys, hs, *_ = zip(*top, strict=True)
        width, cells = hs[0].shape[-1], []
        if self.return_cells:
            ys, cells = (
                tuple(y[..., :width] for y in ys),
                [self._joined([y[..., width:] for y in ys])],
            )
        _, *finals = zip(*sweeps, strict=True)
        y = self._joined(ys if self.return_sequences else [h[0] for h in hs])
        return [y, *(self._joined(parts, 0) for parts in finals), *cells]

    def _joined(self, parts: Sequence[Array], axis: int = -1) -> Array:
        return parts[0] if len(parts) == 1 else self.xp.concatenate(list(parts), axis)


def _part(array: Array, rows: slice) -> Array:
    return array if array is None or rows.stop - rows.start == len(array) else array[rows]
