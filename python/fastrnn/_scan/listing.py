"""A step and its gradient as the listing that csrc/api/listing.h describes."""

import functools
import itertools
import struct
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .derivatives import Gradients
from .graph import POINTWISE, Node, Unsupported, value_of, walk
from .schedule import AFTER, BEFORE, PRODUCTS, STEP, Phase, Schedule
from .step import Step

MAX_REGISTERS, MAX_NODES = 128, 4000
SHORT_STAGE = 16  # nodes
X, DX, Y, DY = range(1, 5)
# Computing these again costs less than keeping them.
_CHEAP = "add", "subtract", "multiply", "less", "less_equal", "equal", "select", "detach"

type Place = tuple[int, int]  # a value and a column of it
type Statement = tuple[str | int, ...]


class Listing(NamedTuple):
    text: str
    params: tuple[str, ...]  # the operand that each is; a matrix comes once for each of its sums
    summed: tuple[bool, ...]  # whether it gets a gradient


@functools.lru_cache(maxsize=256)
def listing_of(step: Step, wanted: frozenset[str]) -> Listing:
    """With the gradients of the states, and of the wanted operands."""
    if not step.order and len(walk([step.y, *step.next])) > MAX_NODES:
        raise Unsupported("is too long")
    try:
        return _Writer(step, None).listing(wanted)
    except _OutOfRegisters:
        return _Writer(step, SHORT_STAGE).listing(wanted)


class _OutOfRegisters(Unsupported):
    pass


class _Pass:
    """One pass's memory, and the statements that fill it."""

    def __init__(
        self,
        writer: "_Writer",
        flowing: dict[Node, Place],
        stored: dict[Node, Place],
        dense: Iterable[Node],
    ) -> None:
        self.writer, self.homes = writer, flowing | stored
        self.schedule = Schedule(flowing, stored, set(dense))
        self.stores: dict[Node, list[Place]] = defaultdict(list)

    def statements(
        self, states: dict[int, Node], results: dict[int, Node], kept: Sequence[Node]
    ) -> list[Statement]:
        """`states` and `results` say what those values get. `kept` nodes get their own."""
        schedule, ends = self.schedule, [*states.values(), *results.values(), *kept]
        uses = Counter([*ends, *(arg for node in walk(ends) for arg in node.args)])
        roots: dict[bool, list[Node]] = {True: [], False: list(kept)}
        for value, node in (states | results).items():
            is_state = value in states
            is_alone = node.op in PRODUCTS and uses[node] == 1 and schedule.is_computed(node)
            if is_alone and (schedule.follows_state(node) if is_state else value == DX):
                self.homes[node] = value, 0
                roots[is_state].append(node)
            else:
                roots[is_state] += self._store(node, value, is_state)

        phases = [
            Phase(phase.when, phase.level, list(nodes))
            for phase in schedule.phases(roots[True], roots[False])
            for nodes in itertools.batched(
                phase.nodes, self.writer.longest_stage or len(phase.nodes)
            )
        ]
        needs_memory = set(kept)
        for phase in phases:
            for node in phase.nodes:
                needs_memory.update(s for s in schedule.reads(node) if s not in phase.nodes)
        for node in walk([*roots[True], *roots[False]], schedule.reads):
            if node not in self.homes and (node in needs_memory or node.op not in POINTWISE):
                self.homes[node] = self.writer.value(node.width), 0
                if node.op == "join":
                    self._store(node, self.homes[node][0])
                elif node.op in POINTWISE:
                    self.stores[node].append(self.homes[node])

        statements: list[Statement] = []
        for when, word in (BEFORE, "before"), (STEP, "step"), (AFTER, "after"):
            statements.append((word,))
            for phase in phases:
                statements += self._phase(phase.nodes) if phase.when == when else []
        return statements

    def _store(self, node: Node, value: int, each_step: bool = False) -> list[Node]:
        writers = self.schedule.writers(node, each_step)
        for start, writer in writers:
            self.stores[writer].append((value, start))
        return [writer for _, writer in writers]

    def _phase(self, nodes: list[Node]) -> list[Statement]:
        node = nodes[0]
        if node.op in POINTWISE:
            return [("stage", node.width), *_Stage(self, nodes).statements()]
        params = [self.writer.params[param] for param in node.args[1:]]
        no_bias = [-1] * (node.op == "product" and len(params) == 1)
        source = self.homes[self.schedule.dense(node.args[0])][0]
        return [(node.op, source, self.homes[node][0], *params, *no_bias)]


class _Stage:
    """Instructions that each name their result by their own number, and then share registers."""

    def __init__(self, own: _Pass, nodes: list[Node]) -> None:
        self._pass = own
        self._code: list[tuple[str, list[int], tuple[int, ...]]] = []
        self._known: dict[tuple[Node, int, bool], int] = {}
        for node in nodes:
            self._known[node, 0, False] = result = self._compute(node, 0, False)
            for place in own.stores[node]:
                self._emit("store", [result], *place)

    def statements(self) -> list[Statement]:
        last_use = {source: i for i, (_, sources, _) in enumerate(self._code) for source in sources}
        free, held = set(range(MAX_REGISTERS)), dict[int, int]()
        statements: list[Statement] = []
        for i, (word, sources, numbers) in enumerate(self._code):
            registers = [held[source] for source in sources]
            free.update(held[source] for source in sources if last_use[source] == i)
            if word != "store":
                if not free:
                    raise _OutOfRegisters("keeps too many values at once")
                held[i] = min(free)
                free.remove(held[i])
                registers.insert(0, held[i])
            statements.append((word, *registers, *numbers))
        return statements

    def _emit(self, word: str, sources: list[int], *numbers: int) -> int:
        self._code.append((word, sources, numbers))
        return len(self._code) - 1

    def _operand(self, node: Node, column: int, spreads: bool) -> int:
        """The node from that column on or, if it `spreads`, that column alone."""
        key = node, column, spreads
        if key not in self._known:
            if place := self._pass.homes.get(node):
                word = "spread" if spreads else "load"
                self._known[key] = self._emit(word, [], place[0], place[1] + column)
            else:
                self._known[key] = self._compute(*key)
        return self._known[key]

    def _compute(self, node: Node, column: int, spreads: bool) -> int:
        if (number := value_of(node)) is not None:
            return self._emit("number", [], _bits(number))
        match node.op:
            case "draw":
                stream, threshold, scale, layer, each_step, first = node.detail
                rule = stream, threshold, _bits(scale)
                return self._emit("draw", [], *rule, layer, int(each_step), first + column)
            case "take":
                return self._operand(node.args[0], column + node.detail, spreads)
            case "spread":
                return self._operand(node.args[0], 0, True)
            case "copy" | "detach":
                return self._operand(node.args[0], column, spreads)
        return self._emit(node.op, [self._operand(arg, column, spreads) for arg in node.args])


def _bits(number: float) -> int:
    return int(struct.unpack("q", struct.pack("d", number))[0])


class _Writer:
    def __init__(self, step: Step, longest_stage: int | None) -> None:
        self.step, self.longest_stage = step, longest_stage
        self.declarations: list[Statement] = [("input", step.x.width), ("output", step.y.width)]
        self.declarations += [("state", state.width) for state in step.states]
        self.values = DY + 4 * len(step.states)
        self.names: list[str] = []
        self.params: dict[Node, int] = {}
        self.vectors: dict[Node, Place] = {}
        products = [node for node in walk([step.y, *step.next]) if node.op == "product"]
        self.columns = {node.args[1]: node.args[0].width for node in products}
        for param in step.params.values():
            self.params[param] = self._param(param)

    def value(self, width: int, word: str = "value") -> int:
        self.declarations.append((word, width))
        self.values += 1
        return self.values

    def listing(self, wanted: frozenset[str]) -> Listing:
        step, count = self.step, len(self.step.states)
        now, next, dnext, dnow = ([DY + 4 * i + k for i in range(count)] for k in range(1, 5))
        dy = Node("input", step.y.width, (), "dy")
        dstates = [Node("state", state.width, (), f"d{state.detail}") for state in step.states]
        leaves = [leaf for leaf in (step.x, *step.params.values()) if leaf.detail in wanted]
        found = Gradients([step.y, *step.next], [dy, *dstates], [*step.states, *leaves])

        ends = {value: found.of(state) for value, state in zip(dnow, step.states, strict=True)}
        dx = {DX: found.of(step.x)} if "x" in wanted else {}
        sums: list[tuple[Node, ...]] = [
            (leaf, found.of(leaf)) for leaf in leaves if leaf.op == "vector" and found.reaches(leaf)
        ]
        sums += found.outer_sums
        summands = [node for _, *nodes in sums for node in nodes]

        given = {step.x: (X, 0)} | {s: (v, 0) for s, v in zip(step.states, now, strict=True)}
        forward = _Pass(self, given, self.vectors, given)
        kept = _kept(step, forward.schedule, [*ends.values(), *dx.values()], summands)
        statements = forward.statements(
            dict(zip(next, step.next, strict=True)), {Y: step.y}, list(kept.values())
        )

        taped = {step.x: (X, 0)} | {node: forward.homes[held] for node, held in kept.items()}
        given = {dy: (DY, 0)} | {s: (v, 0) for s, v in zip(dstates, dnext, strict=True)}
        backward = _Pass(self, given, self.vectors | taped, [*taped, *dstates])
        dense = {node: backward.schedule.dense(node, by_position=True) for node in summands}
        statements += backward.statements(
            ends, dx, [node for node in dense.values() if node not in taped]
        )

        summed = set()
        for leaf, *nodes in sums:
            summed.add(
                param := self._param(leaf) if self.params[leaf] in summed else self.params[leaf]
            )
            word = "column_sum" if leaf.op == "vector" else "outer_sum"
            statements.append((word, *(backward.homes[dense[node]][0] for node in nodes), param))
        text = "".join(f"{word}," for line in self.declarations + statements for word in line)
        return Listing(text, tuple(self.names), tuple(i in summed for i in range(len(self.names))))

    def _param(self, leaf: Node) -> int:
        if leaf.op == "vector":
            self.vectors[leaf] = self.value(leaf.width, "vector"), 0
        else:
            self.declarations.append(("matrix", leaf.width, self.columns[leaf]))
        self.names.append(leaf.detail)
        return len(self.names) - 1


def _kept(
    step: Step, schedule: Schedule, results: list[Node], summands: list[Node]
) -> dict[Node, Node]:
    """The nodes of the forward pass that go on the tape, each as itself or as a copy."""
    order = walk([step.y, *step.next])
    is_forward = set(order).__contains__
    needed = set(walk([*results, *summands], lambda node: () if is_forward(node) else node.args))
    kept: dict[Node, Node] = {}
    at_hand: set[Node] = set()  # in the backward pass
    for node in order:
        is_cheap = node.op in (*_CHEAP, "take", "spread") or not schedule.flows(node)
        can_repeat = node is step.x or (is_cheap and at_hand.issuperset(node.args))
        if node in needed and node is not step.x and (not can_repeat or node in summands):
            kept[node] = schedule.dense(node, by_position=True)
        if can_repeat or node in kept:
            at_hand.add(node)
    return kept
