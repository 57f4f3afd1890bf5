"""A whole step: what it reads, and what it gives."""

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Self

from .derivatives import sources, tangents
from .graph import PARAMETERS, Node, join, narrowed, substituted, take, walk


def state_leaves(widths: Sequence[int]) -> tuple[Node, ...]:
    return tuple(Node("state", width, (), f"s{i}") for i, width in enumerate(widths))


def input_leaf(width: int) -> Node:
    return Node("input", width, (), "x")


@dataclasses.dataclass(frozen=True)
class Step:
    x: Node
    y: Node
    next: tuple[Node, ...]  # of `states`
    order: int = 0  # how often tangents have been added

    @classmethod
    def of(cls, x: Node, y: Node, next: Sequence[Node], order: int = 0) -> Self:
        y, *next = narrowed([y, *next])
        return cls(x, y, tuple(next), order)

    @functools.cached_property
    def states(self) -> tuple[Node, ...]:
        return state_leaves([node.width for node in self.next])

    @functools.cached_property
    def params(self) -> dict[str, Node]:
        return {node.detail: node for node in walk([self.y, *self.next]) if node.op in PARAMETERS}

    @functools.cached_property
    def names(self) -> tuple[str, ...]:
        """Of its operands: x, the states and the parameters."""
        return "x", *(state.detail for state in self.states), *self.params

    def reached(self, used: tuple[bool, ...]) -> frozenset[str]:
        """The operands that get a gradient, if y and each final state are used or not."""
        return _reached(self, used)

    def tangent_name(self, name: str) -> str:
        """In `with_tangents`, of a state or a parameter."""
        if name in self.params:
            return f"{name}'{self.order}"
        return f"s{len(self.next) + self.names.index(name) - 1}"

    def with_tangents(self, moving: frozenset[str]) -> "Step":
        """The tangents follow x, if that moves, and y in their columns, and the states as more."""
        return _with_tangents(self, moving & {"x", *self.params})


@functools.lru_cache(maxsize=256)
def _reached(step: Step, used: tuple[bool, ...]) -> frozenset[str]:
    roots, found = list(itertools.compress([step.y, *step.next], used)), set[Node]()
    while roots:
        new = sources(roots) - found
        roots = [next for state, next in zip(step.states, step.next, strict=True) if state in new]
        found |= new
    return frozenset(node.detail for node in found if node.op in ("input", "state", *PARAMETERS))


@functools.lru_cache(maxsize=256)
def _with_tangents(step: Step, moving: frozenset[str]) -> Step:
    width = step.x.width
    both = input_leaf(2 * width if "x" in moving else width)
    x, dx = step.x, Node("input", width, (), "dx")
    given = {x: dx} if "x" in moving else {}
    for leaf in (*step.states, *(step.params[name] for name in moving - {"x"})):
        given[leaf] = Node(leaf.op, leaf.width, (), step.tangent_name(leaf.detail))
    dy, *dnext = tangents([step.y, *step.next], given)
    halves = {x: take(both, 0, width), dx: take(both, width, width)}
    y, *next = substituted([join([step.y, dy]), *step.next, *dnext], halves)
    return Step.of(both, y, next, step.order + 1)
