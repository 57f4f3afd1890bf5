"""A step as a graph. Each node stands for some numbers in every row of the batch."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

# The kernels have each of these under its name, but for the two that pass their argument on.
POINTWISE = frozenset([
    "exp", "expm1", "log", "log1p", "sqrt", "erf", "erfc", "sigmoid", "tanh", "add", "subtract",
    "multiply", "divide", "maximum", "minimum", "less", "less_equal", "equal", "sigmoid_grad",
    "tanh_grad", "scale", "unscale", "select", "copy", "detach",
])  # fmt: skip
PARAMETERS = "vector", "matrix"


class Unsupported(Exception):
    """The step is for the framework's own loop. The text completes "it ..."."""


type Operand = Node | float


class Node:
    """Equal nodes are one object, so nothing is computed twice.

    A leaf is an "input", a "state", a "vector" or a "matrix", with its name as its detail.
    """

    __slots__ = "__weakref__", "args", "detail", "op", "width"
    _all: ClassVar[weakref.WeakValueDictionary[object, Node]] = weakref.WeakValueDictionary()
    op: str
    width: int
    args: tuple[Node, ...]
    detail: Any

    def __new__(cls, op: str, width: int, args: tuple[Node, ...] = (), detail: Any = None) -> Node:
        node = super().__new__(cls)
        node.op, node.width, node.args, node.detail = key = op, width, args, detail
        return cls._all.setdefault(key, node)

    def __add__(self, other: Operand) -> Node:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Node:
        return apply("add", self, other)

    def __sub__(self, other: Operand) -> Node:
        return apply("subtract", self, other)

    def __rsub__(self, other: float) -> Node:
        return apply("subtract", other, self)

    def __mul__(self, other: Operand) -> Node:
        return apply("multiply", self, other)

    def __rmul__(self, other: float) -> Node:
        return apply("multiply", self, other)

    def __truediv__(self, other: Operand) -> Node:
        return apply("divide", self, other)

    def __rtruediv__(self, other: float) -> Node:
        return apply("divide", other, self)

    def __neg__(self) -> Node:
        return self * -1.0

    def __lt__(self, other: Operand) -> Node:
        return apply("less", self, other)

    def __le__(self, other: Operand) -> Node:
        return apply("less_equal", self, other)

    def __gt__(self, other: Operand) -> Node:
        return apply("less", other, self)

    def __ge__(self, other: Operand) -> Node:
        return apply("less_equal", other, self)

    def apply(self, op: str, *others: Operand) -> Node:
        return apply(op, self, *others)


def number(value: float, width: int) -> Node:
    return Node("number", width, (), float(value).hex())  # as text, NaN equals itself


def value_of(node: Node) -> float | None:
    return float.fromhex(node.detail) if node.op == "number" else None


def spread(operand: Operand, width: int) -> Node:
    """A number, or a node of one column, in so many columns."""
    if not isinstance(operand, Node):
        return number(operand, width)
    if operand.op == "number":
        return Node("number", width, (), operand.detail)
    return operand if operand.width == width else Node("spread", width, (operand,))


def apply(op: str, *operands: Operand) -> Node:
    width = max(operand.width for operand in operands if isinstance(operand, Node))
    args = tuple(spread(operand, width) for operand in operands)
    if (op, value_of(args[-1])) in {("add", 0), ("subtract", 0), ("multiply", 1)}:
        return args[0]
    if op == "add":
        for sums, bias in args, args[::-1]:
            if sums.op == "product" and len(sums.args) == 2 and bias.op == "vector":
                return Node("product", width, (*sums.args, bias))
    return Node(op, width, args)


def select(condition: Node, chosen: Operand, otherwise: Operand) -> Node:
    return apply("select", condition, chosen, otherwise)


def product(x: Node, matrix: Node) -> Node:
    """x·Wᵀ. A matrix's width is its number of rows."""
    return Node("product", matrix.width, (x, matrix))


def row_sum(x: Node) -> Node:
    return x if x.width == 1 else Node("row_sum", 1, (x,))


def take(node: Node, start: int, width: int) -> Node:
    """Some of its columns."""
    if width == node.width:
        return node
    match node.op:
        case "take":
            return take(node.args[0], node.detail + start, width)
        case "number":
            return spread(node, width)
        case "spread":
            return spread(node.args[0], width)
        case "join":
            return join([take(part, *span) for part, span in overlaps(node, start, width)])
    return Node("take", width, (node,), start)


def join(parts: Iterable[Node]) -> Node:
    """Side by side."""
    joined: list[Node] = []
    for whole in parts:
        for part in whole.args if whole.op == "join" else [whole]:
            last = joined[-1] if joined else None
            if (
                last is not None
                and last.op == part.op == "take"
                and last.args == part.args
                and last.detail + last.width == part.detail
            ):
                joined[-1] = take(part.args[0], last.detail, last.width + part.width)
            else:
                joined.append(part)
    if len(joined) == 1:
        return joined[0]
    return Node("join", sum(part.width for part in joined), tuple(joined))


def placed(node: Node) -> list[tuple[int, Node]]:
    """The parts of a join, or else the node itself, each with its first column."""
    parts, start = [], 0
    for part in node.args if node.op == "join" else [node]:
        parts.append((start, part))
        start += part.width
    return parts


def overlaps(node: Node, start: int, width: int) -> list[tuple[Node, tuple[int, int]]]:
    """The parts of a join that some of its columns lie in, each with its own start and width."""
    found = []
    for first, part in placed(node):
        low, high = max(start, first), min(start + width, first + part.width)
        if low < high:
            found.append((part, (low - first, high - low)))
    return found


def walk(
    roots: Iterable[Node], sources: Callable[[Node], Sequence[Node]] = lambda node: node.args
) -> list[Node]:
    """All that the roots are made from, each after its sources."""
    done: dict[Node, None] = {}
    waiting = [(root, False) for root in roots][::-1]
    while waiting:
        node, is_ready = waiting.pop()
        if is_ready:
            done[node] = None
        elif node not in done:
            waiting += [(node, True), *((source, False) for source in sources(node)[::-1])]
    return list(done)


def remade(node: Node, args: Sequence[Node]) -> Node:
    """The same operation on other arguments."""
    if node.op == "take":
        return take(args[0], node.detail, node.width)
    if node.op == "spread":
        return spread(args[0], node.width)
    return join(args) if node.op == "join" else Node(node.op, node.width, tuple(args), node.detail)


def substituted(roots: Sequence[Node], leaves: Mapping[Node, Node]) -> list[Node]:
    new: dict[Node, Node] = {}
    for node in walk(roots):
        new[node] = leaves.get(node) or remade(node, [new[arg] for arg in node.args])
    return [new[root] for root in roots]


def narrowed(roots: Sequence[Node]) -> list[Node]:
    """Pointwise work whose result is only cut up moves to the pieces, and fuses with theirs."""
    nodes = walk(roots)
    spans: dict[Node, set[tuple[int, int]]] = {node: set() for node in nodes}
    for root in roots:
        spans[root].add((0, root.width))
    cut = set()
    for node in reversed(nodes):
        asked = sorted(spans[node])
        apart = all(a + width <= b for (a, width), (b, _) in itertools.pairwise(asked))
        if node.op == "take":
            spans[node.args[0]].update((node.detail + start, width) for start, width in asked)
        elif node.op == "join":
            for part, own in (found for span in asked for found in overlaps(node, *span)):
                spans[part].add(own)
        else:
            if node.op in POINTWISE and apart:
                cut.add(node)
            for arg in node.args if asked else ():
                spans[arg].update(asked if node in cut else [(0, arg.width)])

    @functools.cache
    def piece(node: Node, start: int, width: int) -> Node:
        if node.op == "take":
            return piece(node.args[0], node.detail + start, width)
        if node.op == "join":
            return join(piece(part, *span) for part, span in overlaps(node, start, width))
        if node in cut:
            return Node(node.op, width, tuple(piece(arg, start, width) for arg in node.args))
        return take(remade(node, [piece(arg, 0, arg.width) for arg in node.args]), start, width)

    for node in nodes:  # in this order, nothing recurses far
        for span in spans[node]:
            piece(node, *span)
    return [piece(root, 0, root.width) for root in roots]
