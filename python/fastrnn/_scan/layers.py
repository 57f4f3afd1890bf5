"""The built-in layers as sweeps, which have derivatives of any order and in both modes.

The extension runs a layer's own program on nodes, so no mathematics stands here.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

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


def run_layers(
    xp: Any,
    run: Callable[[Sweep, Operands], Sequence[Array]],
    description: Description,
    x: Array,
    states: Sequence[Array],
    params: Sequence[Array],
    *,
    training: bool,
    return_sequences: bool,
    return_cells: bool,
    precision: str,
) -> list[Array]:
    """y, each state and perhaps the cells."""
    directions = 1 + description.bidirectional
    each, width = len(params) // description.num_layers // directions, states[0].shape[-1]
    finals: list[Sequence[Array]] = []

    def joined(parts: Sequence[Array], axis: int = -1) -> Array:
        return parts[0] if len(parts) == 1 else xp.concatenate(list(parts), axis)

    for layer in range(description.num_layers):
        cells, outputs = return_cells and layer + 1 == description.num_layers, []
        for direction in range(directions):
            index = layer * directions + direction
            own = params[index * each : (index + 1) * each]
            step, rows = _step_of(description, layer, direction, training, cells)
            operands = {"x": own[0].T[x] if description.tokens and not layer else x}
            operands |= {
                leaf.detail: state[index : index + 1]
                for leaf, state in zip(step.states, states, strict=True)
            }
            for name, (param, part) in rows.items():
                is_whole = part.stop - part.start == len(own[param])
                operands[name] = own[param] if is_whole else own[param][part]
            reverse = description.reverse or direction == 1
            y, *final = run(Sweep(step, description.time_major, reverse, precision), operands)
            outputs.append((y[..., :width], y[..., width:]) if cells else (y,))
            finals.append(final)
        x, *others = map(joined, zip(*outputs, strict=True))
    y = x if return_sequences else joined([final[0][0] for final in finals[-directions:]])
    return [y, *(joined(parts, 0) for parts in zip(*finals, strict=True)), *others]
