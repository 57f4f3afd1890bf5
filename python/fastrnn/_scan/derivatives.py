"""Tangents and gradients of a graph, as more graph."""

import functools
import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from .graph import (
    POINTWISE,
    Node,
    apply,
    join,
    number,
    placed,
    product,
    remade,
    row_sum,
    select,
    spread,
    take,
    walk,
)


def _share(wins: Node, a: Node, b: Node, d: Node) -> Node:
    """Equal arguments share the derivative of a maximum."""
    return select(wins, d, select(apply("equal", a, b), d * 0.5, 0))


def _times(d: Node, factor: Node) -> Node:
    return apply("scale", factor, d)


def _over(d: Node, divisor: Node) -> Node:
    return apply("unscale", divisor, d)


# For each argument, d times the derivative of y by it. Both modes use these. Where d is zero they
# are too, even at an infinite slope: the loop would not have taken that derivative at all.
_SLOPES: dict[str, Sequence[Callable[..., Node] | None]] = {
    "exp": [lambda d, y, a: _times(d, y)],
    "expm1": [lambda d, y, a: _times(d, y + 1)],
    "log": [lambda d, y, a: _over(d, a)],
    "log1p": [lambda d, y, a: _over(d, a + 1)],
    "sqrt": [lambda d, y, a: _over(d, y + y)],
    "erf": [lambda d, y, a: _times(d, (-a * a).apply("exp") * (2 / math.sqrt(math.pi)))],
    "erfc": [lambda d, y, a: _times(d, (-a * a).apply("exp") * (-2 / math.sqrt(math.pi)))],
    "sigmoid": [lambda d, y, a: y.apply("sigmoid_grad", d)],
    "tanh": [lambda d, y, a: y.apply("tanh_grad", d)],
    "add": [lambda d, y, a, b: d, lambda d, y, a, b: d],
    "subtract": [lambda d, y, a, b: d, lambda d, y, a, b: -d],
    "multiply": [lambda d, y, a, b: _times(d, b), lambda d, y, a, b: _times(d, a)],
    "divide": [lambda d, y, a, b: _over(d, b), lambda d, y, a, b: -_times(_over(d, b), y)],
    "maximum": [
        lambda d, y, a, b: _share(a > b, a, b, d),
        lambda d, y, a, b: _share(a < b, a, b, d),
    ],
    "minimum": [
        lambda d, y, a, b: _share(a < b, a, b, d),
        lambda d, y, a, b: _share(a > b, a, b, d),
    ],
    "scale": [lambda d, y, a, b: _times(b, d), lambda d, y, a, b: _times(d, a)],
    "unscale": [lambda d, y, a, b: -_times(y, _over(d, a)), lambda d, y, a, b: _over(d, a)],
    "sigmoid_grad": [
        lambda d, y, a, b: _times(_times(d, b), 1 - (a + a)),
        lambda d, y, a, b: a.apply("sigmoid_grad", d),
    ],
    "tanh_grad": [
        lambda d, y, a, b: _times(_times(d, b), a * -2.0),
        lambda d, y, a, b: a.apply("tanh_grad", d),
    ],
    "select": [None, lambda d, y, c, a, b: select(c, d, 0), lambda d, y, c, a, b: select(c, 0, d)],
}


def _moved_by(node: Node) -> list[int]:
    """The arguments by which it has a derivative."""
    if node.op in POINTWISE:
        return [i for i, slope in enumerate(_SLOPES.get(node.op, ())) if slope]
    return list(range(len(node.args)))


def sources(roots: Iterable[Node]) -> set[Node]:
    """All by which the roots have a derivative."""
    return set(walk(roots, lambda node: [node.args[i] for i in _moved_by(node)]))


def _slope(node: Node, i: int, d: Node) -> Node:
    slope = _SLOPES[node.op][i]
    assert slope
    return slope(d, node, *node.args)


def _total(terms: Iterable[Node]) -> Node:
    return functools.reduce(operator.add, terms)


def tangents(roots: Sequence[Node], given: Mapping[Node, Node]) -> list[Node]:
    """Those of the roots, from those of the nodes that move."""
    known = dict(given)

    def of(node: Node) -> Node:
        return known.get(node) or number(0, node.width)

    for node in walk(roots, lambda node: () if node in given else node.args):
        moving = [i for i in _moved_by(node) if node.args[i] in known]
        if node in given or not moving:
            continue
        if node.op in POINTWISE:
            known[node] = _total(_slope(node, i, known[node.args[i]]) for i in moving)
        elif node.op == "product":
            x, matrix, bias = node.args[0], node.args[1], node.args[-1]
            terms = (of(x), matrix), (x, of(matrix))
            known[node] = _total(product(*terms[i]) if i < 2 else of(bias) for i in moving)
        else:
            known[node] = remade(node, [of(arg) for arg in node.args])
    return [of(root) for root in roots]


class Gradients:
    """Those of the wanted leaves, from those of the roots."""

    def __init__(
        self, roots: Sequence[Node], upstream: Sequence[Node], wanted: Collection[Node]
    ) -> None:
        # A matrix's gradient is the sum over these, and over the positions, of a ⊗ b.
        self.outer_sums: list[tuple[Node, Node, Node]] = []
        self._terms: dict[Node, list[tuple[int, Node]]] = defaultdict(list)
        nodes, self._leads = walk(roots), set(wanted)
        for node in nodes:
            if any(node.args[i] in self._leads for i in _moved_by(node)):
                self._leads.add(node)
        for root, gradient in zip(roots, upstream, strict=True):
            self._add(root, gradient)
        for node in reversed(nodes):
            if node.args and self.reaches(node):
                self._pass_on(node, self.of(node))

    def reaches(self, node: Node) -> bool:
        return node in self._terms

    def of(self, node: Node) -> Node:
        """Terms may cover only some of its columns."""
        terms = self._terms.get(node, [])
        edges = {0, node.width}.union(*((start, start + term.width) for start, term in terms))
        pieces = []
        for low, high in itertools.pairwise(sorted(edges)):
            found = [take(t, low - at, high - low) for at, t in terms if at <= low < at + t.width]
            pieces.append(_total(found) if found else number(0, high - low))
        return join(pieces)

    def _add(self, node: Node, term: Node, start: int = 0) -> None:
        if node in self._leads:
            self._terms[node].append((start, term))

    def _pass_on(self, node: Node, d: Node) -> None:
        x = node.args[0]
        match node.op:
            case "take":
                self._add(x, d, node.detail)
            case "join":
                for start, part in placed(node):
                    self._add(part, take(d, start, part.width))
            case "spread":
                self._add(x, row_sum(d))
            case "row_sum":
                self._add(x, spread(d, x.width))
            case "product":
                _, matrix, *bias = node.args
                self._add(x, Node("back_product", x.width, (d, matrix)))
                if matrix in self._leads:
                    self.outer_sums.append((matrix, d, x))
                if bias:
                    self._add(bias[0], d)
            case _:
                for i in _moved_by(node):
                    self._add(node.args[i], _slope(node, i, d))
