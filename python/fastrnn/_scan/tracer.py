"""From operations on whole arrays to a step's graph, for any framework.

A traced array is a NumPy array of the same shape, whose elements say where each number comes from:
a row of the batch, and a column of some node. So any function that only moves elements about works
on it as it is. An array that no step changes stays with the framework, as an operand.
"""

import bisect
import dataclasses
import itertools
import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from . import derivatives, graph
from .graph import Node, Unsupported
from .step import Step, input_leaf, state_leaves
from .sweep import Array

type Shape = tuple[int, ...]
type Traced = NDArray[np.int64]
type Value = Traced | Fixed | float

_ROW = 1 << 32
MAX_HEADS, MAX_PIECES = 64, 256  # of one operation, and of one operand


class Fixed(NamedTuple):
    key: int  # the front end's
    shape: Shape


class Source(NamedTuple):
    """How an operand is made from a fixed array."""

    key: int
    expanded: Shape  # after broadcasting
    axes: tuple[int, ...]  # in their new order
    shape: Shape
    head: int | None = None

    def made(self, xp: Any, array: Array) -> Array:
        """A view costs the frameworks more than a look at its shape."""
        if array.shape != self.expanded:
            array = xp.broadcast_to(array, self.expanded)
        if self.axes != (in_order := tuple(range(len(self.axes)))):
            array = xp.moveaxis(array, self.axes, in_order)
        if array.shape != self.shape:
            array = array.reshape(self.shape)
        return array if self.head is None else array[self.head]


@dataclasses.dataclass(frozen=True)
class Cell:
    """A traced step, and how to call it."""

    step: Step
    rows: int
    constants: tuple[Source, ...]  # a row each, which follow the inputs in x
    params: dict[str, Source]
    output_widths: tuple[int, ...]
    differentiable: frozenset[int]  # the keys of the fixed arrays that have a gradient

    def operands(
        self,
        xp: Any,
        xs: Sequence[Array],
        states: Sequence[Array],
        fixed: Callable[[int], Array],
        time_major: bool = True,
    ) -> dict[str, Array]:
        """Each of `xs` has its time axis first, or second."""
        steps = xs[0].shape[not time_major]
        grid = (steps, self.rows) if time_major else (self.rows, steps)
        parts = [x if x.shape[:-1] == grid else x.reshape(*grid, -1) for x in xs]
        for source in self.constants:
            row = source.made(xp, fixed(source.key))
            parts.append(
                xp.broadcast_to(row[None] if time_major else row[:, None], (*grid, row.shape[1]))
            )
        operands = {"x": parts[0] if len(parts) == 1 else xp.concatenate(parts, -1)}
        for leaf, state in zip(self.step.states, states, strict=True):
            operands[leaf.detail] = state.reshape(1, self.rows, leaf.width)
        return operands | {
            name: source.made(xp, fixed(source.key)) for name, source in self.params.items()
        }


def rows_of(shapes: Sequence[Shape]) -> int:
    """The size of the batch in a step's inputs and states. Without one, they are a single row."""
    is_batch = len({shape[:1] for shape in shapes}) == 1 and any(len(shape) > 1 for shape in shapes)
    return shapes[0][0] if is_batch else 1


class Tracer:
    def __init__(
        self, inputs: Sequence[Shape], states: Sequence[Shape], epsilon: float = 0, rows: int = 0
    ) -> None:
        self.epsilon = epsilon  # of the type that the step computes in
        self.rows, self._shapes = rows or rows_of([*inputs, *states]), states
        self._nodes: list[Node] = []
        self._starts = [0]  # each node's first column among those of them all
        self._inputs: list[Node] = []
        self._constants: dict[Source, Node] = {}
        self._params: dict[Source, Node] = {}
        if not all(map(math.prod, (*inputs, *states))):
            raise Unsupported("has an empty input or state")
        self.inputs = [self.batched(self._input(self._width(shape)), shape) for shape in inputs]
        leaves = state_leaves([self._width(shape) for shape in states])
        self.states = [self.batched(*pair) for pair in zip(leaves, states, strict=True)]

    def finish(self, outputs: Sequence[tuple[Value, Shape]], states: Sequence[Value]) -> Cell:
        results = [self.by_row(*output) for output in outputs]
        next = [self.by_row(*pair) for pair in zip(states, self._shapes, strict=True)]
        moving, leaves = derivatives.sources([*results, *next]), self._constants | self._params
        keys = frozenset(source.key for source, leaf in leaves.items() if leaf in moving)
        x = input_leaf(sum(leaf.width for leaf in self._inputs))
        starts = itertools.accumulate((leaf.width for leaf in self._inputs), initial=0)
        parts = {
            leaf: graph.take(x, start, leaf.width)
            for leaf, start in zip(self._inputs, starts, strict=False)
        }
        y, *next = graph.substituted([graph.join(results or [graph.number(0, 1)]), *next], parts)
        step = Step.of(x, y, next)
        params = {n.detail: source for source, n in self._params.items() if n.detail in step.params}
        widths = tuple(node.width for node in results)
        return Cell(step, self.rows, tuple(self._constants), params, widths, keys)

    # Operations.

    def pointwise(self, function: Callable[..., Node], *values: Value, shape: Shape = ()) -> Traced:
        shape = np.broadcast_shapes(shape, *(getattr(value, "shape", ()) for value in values))
        axis = self._common_axis(
            [np.broadcast_to(v, shape) for v in values if isinstance(v, np.ndarray)]
        )
        nodes = [self._node(value, shape, axis) for value in values]
        return self._array(function(*nodes), shape, axis)

    def along(
        self,
        function: Callable[[Node], Node],
        array: Traced,
        axes: Sequence[int],
        reduces: bool = False,
    ) -> Traced:
        """`function` of each line along those axes. If it `reduces`, they get a size of 1."""
        axis, columns = self._split(array)
        axes = sorted({a % array.ndim for a in axes}) if array.ndim else []
        if axis in axes:
            raise Unsupported("mixes the rows of its batch")
        last = range(array.ndim - len(axes), array.ndim)
        lines = np.moveaxis(columns, axes, last)
        outer, inner = lines.shape[: last.start], lines.shape[last.start :]
        results = [self._columns(function(node)) for node in self._lines(lines, math.prod(inner))]
        joined = np.reshape(results, outer + ((1,) * len(inner) if reduces else inner))
        return self._with_rows(np.moveaxis(joined, last, axes), axis)

    def contract(
        self,
        a: Value,
        a_axes: Sequence[Hashable],
        b: Value,
        b_axes: Sequence[Hashable],
        axes: Sequence[Hashable],
    ) -> Traced:
        """An einsum of a traced array and a fixed one. Axes that all three have are heads."""
        if isinstance(b, np.ndarray):
            a, a_axes, b, b_axes = b, b_axes, a, a_axes
        if not isinstance(a, np.ndarray):
            raise Unsupported("adds a value that changes to a matrix product of two that do not")
        if not isinstance(b, Fixed):
            raise Unsupported("takes a matrix product of two values that both change")
        sizes = dict(zip(a_axes, a.shape, strict=True))
        heads = [label for label in b_axes if label in sizes and label in axes]
        summed = [label for label in b_axes if label in sizes and label not in axes]
        new = [label for label in b_axes if label not in sizes]
        others = [label for label in a_axes if label not in b_axes]
        is_plain = (
            len(sizes) == a.ndim and len(set(b_axes)) == len(b_axes) and {*new, *others} <= {*axes}
        )
        if not is_plain or any(
            sizes.setdefault(k, n) != n for k, n in zip(b_axes, b.shape, strict=True)
        ):
            raise Unsupported("takes a product that broadcasts, or has a sum or a diagonal in it")
        axis, columns = self._split(a)
        if axis is not None and a_axes[axis] not in others:
            raise Unsupported("has another matrix for each row, or mixes the rows of its batch")

        count, height, depth = (
            math.prod(sizes[label] for label in group) for group in (heads, new, summed)
        )
        lines = columns.transpose([a_axes.index(label) for label in heads + others + summed])
        order = tuple(b_axes.index(label) for label in heads + new + summed)
        nodes, results = self._lines(lines, depth), []
        for i, node in enumerate(nodes):
            source = Source(b.key, b.shape, order, (height, depth))
            if count > 1:
                source = source._replace(shape=(count, height, depth), head=i * count // len(nodes))
            results.append(
                self._columns(graph.product(node, self._param("matrix", height, source)))
            )
        labels = heads + others + new
        joined = np.reshape(
            results, [*lines.shape[: len(heads + others)], *(sizes[label] for label in new)]
        )
        own_axis = None if axis is None else axes.index(a_axes[axis])
        return self._with_rows(joined.transpose([labels.index(label) for label in axes]), own_axis)

    def alike(self, values: Sequence[Value], shapes: Sequence[Shape]) -> list[Traced]:
        """For joining: those that are not traced get the others' batch axis."""
        axis = self._common_axis([value for value in values if isinstance(value, np.ndarray)])
        return [
            value
            if isinstance(value, np.ndarray)
            else self._array(self._node(value, shape, axis), shape, axis)
            for value, shape in zip(values, shapes, strict=True)
        ]

    def parameter(self, op: str, array: Fixed) -> Node:
        """A vector or a matrix as it is."""
        axes = tuple(range(len(array.shape)))
        return self._param(op, array.shape[0], Source(array.key, array.shape, axes, array.shape))

    # Between arrays and nodes. With a single row, no axis is the batch's.

    def _width(self, shape: Shape) -> int:
        return math.prod(shape) // self.rows

    def _input(self, width: int) -> Node:
        self._inputs.append(Node("input", width, (), len(self._inputs)))
        return self._inputs[-1]

    def _param(self, op: str, width: int, source: Source) -> Node:
        return self._params.setdefault(source, Node(op, width, (), f"p{len(self._params)}"))

    def batched(self, node: Node, shape: Shape) -> Traced:
        return self._array(node, shape, 0 if self.rows > 1 else None)

    def by_row(self, value: Value, shape: Shape) -> Node:
        axis = 0 if self.rows > 1 else None
        if isinstance(value, np.ndarray) and self._split(value)[0] != axis:
            raise Unsupported("returns a value whose first axis is not the batch")
        return self._node(value, shape, axis)

    def _columns(self, node: Node) -> Traced:
        self._nodes.append(node)
        self._starts.append(self._starts[-1] + node.width)
        return np.arange(*self._starts[-2:], dtype=np.int64)

    def _array(self, node: Node, shape: Shape, axis: int | None) -> Traced:
        return self._with_rows(self._columns(node).reshape(_one_row(shape, axis)), axis)

    def _with_rows(self, columns: Traced, axis: int | None) -> Traced:
        if axis is None:
            return columns
        rows = np.arange(self.rows, dtype=np.int64) * _ROW
        return columns + rows.reshape(-1, *[1] * (columns.ndim - axis - 1))

    def _split(self, array: Traced) -> tuple[int | None, Traced]:
        """Its batch axis, and its first row."""
        if not array.size:
            raise Unsupported("computes with an empty array")
        if self.rows == 1:
            return None, array
        for axis in (axis for axis, size in enumerate(array.shape) if size == self.rows):
            first = array.take([0], axis)
            if first.max() < _ROW and np.array_equal(array, self._with_rows(first, axis)):
                return axis, first
        raise Unsupported("mixes the rows of its batch")

    def _common_axis(self, arrays: Sequence[Traced]) -> int | None:
        axis, *others = {self._split(array)[0] for array in arrays}
        if others:
            raise Unsupported("mixes the rows of its batch")
        return axis

    def _node(self, value: Value, shape: Shape, axis: int | None) -> Node:
        """One row of the value, broadcast to that shape."""
        row = _one_row(shape, axis)
        width = math.prod(row)
        if axis is not None and shape[axis : axis + 1] != (self.rows,):
            raise Unsupported("mixes the rows of its batch")
        if isinstance(value, np.ndarray):
            return self._gathered(np.broadcast_to(self._split(value)[1], row).ravel())
        if not isinstance(value, Fixed):
            return graph.number(value, width)
        own = (1,) * (len(shape) - len(value.shape)) + value.shape
        if axis is None or own[axis] == 1:
            # Without the leading ones, a vector is its own operand.
            expanded = row[
                min(
                    len(shape) - len(value.shape),
                    next((i for i, n in enumerate(row) if n > 1), len(row)),
                ) :
            ]
            return self._param(
                "vector", width, Source(value.key, expanded, tuple(range(len(expanded))), (width,))
            )
        order = axis, *(other for other in range(len(own)) if other != axis)
        source = Source(value.key, own, order, (self.rows, self._width(own)))
        if source not in self._constants:
            self._constants[source] = self._input(self._width(own))
        return self._node(self._array(self._constants[source], own, axis), shape, axis)

    def _lines(self, columns: Traced, length: int) -> list[Node]:
        if columns.size > MAX_HEADS * length:
            raise Unsupported(f"has more than {MAX_HEADS} heads")
        return [self._gathered(line) for line in columns.reshape(-1, length)]

    def _gathered(self, columns: Traced) -> Node:
        """Runs that count up are parts of a node, and those that stand still spread one column."""
        pieces: list[Node] = []
        while len(columns):
            if len(pieces) == MAX_PIECES:
                raise Unsupported("shuffles its features in too many pieces")
            first = int(columns[0])
            index = bisect.bisect(self._starts, first) - 1
            node, start = self._nodes[index], first - self._starts[index]
            counted = _run(columns[: node.width - start], first + np.arange(node.width - start))
            repeated = _run(columns, np.full(len(columns), first))
            piece = graph.take(node, start, counted)
            pieces.append(graph.spread(piece, repeated) if repeated > 1 else piece)
            columns = columns[pieces[-1].width :]
        return graph.join(pieces)


def _one_row(shape: Shape, axis: int | None) -> Shape:
    return tuple(1 if i == axis else size for i, size in enumerate(shape))


def _run(columns: Traced, expected: Traced) -> int:
    """How many of the first are as expected."""
    return int(np.append(columns == expected[: len(columns)], False).argmin())
