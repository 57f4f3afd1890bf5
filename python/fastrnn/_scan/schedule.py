"""When each node of one pass is computed, and which are computed together."""

import dataclasses
from collections import defaultdict
from collections.abc import Collection, Sequence

from .graph import POINTWISE, Node, placed, walk

PRODUCTS = "product", "back_product"
BEFORE, STEP, AFTER = range(3)


@dataclasses.dataclass
class Phase:
    """A product, a row sum, or pointwise nodes of one width."""

    when: int
    level: int
    nodes: list[Node]


def copy(node: Node, each_step: bool = False) -> Node:
    return Node("copy", node.width, (node,), each_step)


class Schedule:
    """`flowing` are the pass's own leaves, and `stored` other nodes that are in memory already.

    What depends on neither a flowing leaf nor a product is not scheduled: each stage that needs it
    computes it again. `dense` are the leaves and stored nodes that a product may read in place.
    """

    def __init__(
        self, flowing: Collection[Node], stored: Collection[Node], dense: Collection[Node]
    ) -> None:
        self._leaves, self._dense = {*flowing, *stored}, dense
        self._flows = dict.fromkeys(flowing, True)
        self._follows_state = {leaf: leaf.op == "state" for leaf in flowing}

    def flows(self, node: Node) -> bool:
        self._survey(node)
        return self._flows[node]

    def is_computed(self, node: Node) -> bool:
        return self.flows(node) and node.op not in ("take", "spread") and node not in self._leaves

    def dense(self, node: Node, by_position: bool = False) -> Node:
        """The node or a copy of it, with memory of its own."""
        in_place = node in self._dense and not (by_position and self.follows_state(node))
        return node if in_place or self.is_computed(node) else copy(node)

    def writers(self, node: Node, each_step: bool = False) -> list[tuple[int, Node]]:
        """For each part, its first column and a node that a stage can store there."""

        def writer(part: Node) -> Node:
            fits = self.is_computed(part) and part.op in POINTWISE
            return (
                part
                if fits and (self._follows_state[part] or not each_step)
                else copy(part, each_step)
            )

        return [(start, writer(part)) for start, part in placed(node)]

    def follows_state(self, node: Node) -> bool:
        self._survey(node)
        return self._follows_state[node]

    def reads(self, node: Node) -> list[Node]:
        """The computed nodes and the leaves that a computed node is made from."""
        if node in self._leaves:
            return []
        self._survey(node)
        if node.op == "join":
            return [writer for _, writer in self.writers(node)]
        if node.op not in POINTWISE:
            return [self.dense(node.args[0])]
        return [source for source in map(self._viewed, node.args) if self._flows[source]]

    def fuses(self, source: Node, node: Node) -> bool:
        """Whether the one needs no memory to reach the other."""
        if source.op not in POINTWISE or node.op not in POINTWISE:
            return node.op == "join"
        return all(arg is source or self._viewed(arg) is not source for arg in node.args)

    def phases(self, carried: Sequence[Node], others: Sequence[Node]) -> list[Phase]:
        """In the order in which they run. `carried` are what the next states are written from."""
        nodes = [node for node in walk([*carried, *others], self.reads) if node not in self._leaves]
        # A state's memory lasts for one step.
        hurried = [n for n in nodes if any(source.op == "state" for source in self.reads(n))]
        in_step = set(walk([*carried, *hurried], self.reads))
        users, levels = defaultdict(list), dict.fromkeys(self._leaves, 0)
        groups: dict[object, Phase] = {}
        phase_of = {}
        for node in nodes:
            sources = self.reads(node)
            levels[node] = max((levels[s] + (not self.fuses(s, node)) for s in sources), default=1)
            for source in sources:
                users[source].append(node)
            when = BEFORE if not self.follows_state(node) else STEP if node in in_step else AFTER
            key = (when, levels[node], node.width) if node.op in POINTWISE else node
            phase_of[node] = groups.setdefault(key, Phase(when, levels[node], []))
            phase_of[node].nodes.append(node)

        phases = sorted(groups.values(), key=lambda phase: (phase.when, phase.level))
        stages = [phase for phase in phases if phase.nodes[0].op in POINTWISE]

        def latest_level(node: Node, own: Phase) -> float:
            limits = [
                latest_level(user, own)
                if user.op == "join"
                else phase_of[user].level - (not self.fuses(node, user))
                for user in users[node]
                if user.op == "join"
                or (phase_of[user] is not own and phase_of[user].when == own.when)
            ]
            return min(limits, default=float("inf"))

        # A stage that can wait joins a later one.
        for i, stage in enumerate(stages):
            limit = min(latest_level(node, stage) for node in stage.nodes)
            for later in stages[i + 1 :]:
                if (later.when, later.nodes[0].width) == (
                    stage.when,
                    stage.nodes[0].width,
                ) and later.level <= limit:
                    later.nodes[:0], stage.nodes = stage.nodes, []
                    phase_of |= dict.fromkeys(later.nodes, later)
                    break
        return [phase for phase in phases if phase.nodes and phase.nodes[0].op != "join"]

    def _survey(self, root: Node) -> None:
        def unseen(node: Node) -> Sequence[Node]:
            return () if node in self._flows or node in self._leaves else node.args

        for node in walk([root], unseen) if root not in self._flows else ():
            if node not in self._flows:
                args = unseen(node)
                needs_memory = bool(args) and node.op in ("copy", "join", "row_sum", *PRODUCTS)
                self._flows[node] = needs_memory or any(self._flows[arg] for arg in args)
                is_held = needs_memory and node.op == "copy" and node.detail
                self._follows_state[node] = is_held or any(self._follows_state[arg] for arg in args)

    def _viewed(self, node: Node) -> Node:
        while node.op in ("take", "spread") and node not in self._leaves:
            node = node.args[0]
        return node
