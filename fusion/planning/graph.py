"""A graph of steps that can be merged without making a cycle, and then put in order."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Sequence

from emitters.ir.fusion import Stage
from hlo.ir import Instruction


class Node:
    """Stages that will be one kernel, or one `control` instruction."""

    def __init__(
        self, number: int, stages: Sequence[Stage], reads: Iterable[Instruction], defines: Iterable[Instruction],
        control: Instruction | None = None,
    ) -> None:  # fmt: skip
        self.number, self.stages, self.control = number, list(stages), control
        self.reads, self.defines = dict.fromkeys(reads), dict.fromkeys(defines)
        self.before: dict[Node, None] = {}
        self.after: dict[Node, None] = {}
        self.members = 1 << number  # bit sets over the numbers of the first nodes
        self.ancestors = 0


class Graph:
    def __init__(self, nodes: Sequence[Node]) -> None:
        """`nodes` come producers first."""
        self.nodes = dict.fromkeys(nodes)
        self.maker = {value: node for node in nodes for value in node.defines}
        self.readers: dict[Instruction, dict[Node, None]] = {}
        for node in nodes:
            for value in node.reads:
                self.readers.setdefault(value, {})[node] = None
                if value in self.maker:
                    self.order(self.maker[value], node)

    def order(self, first: Node, second: Node) -> bool:
        """Make `first` run before `second`, unless the opposite is already required."""
        if first is second or first.ancestors & second.members:
            return False
        first.after[second] = second.before[first] = None
        self._inherit(second, first.ancestors | first.members)
        return True

    def can_merge(self, a: Node, b: Node) -> bool:
        """Whether no third node has to run between the two."""
        return not any(
            other is not first and other.ancestors & first.members
            for first, second in ((a, b), (b, a))
            if second.ancestors & first.members
            for other in second.before
        )

    def merge(self, kept: Node, gone: Node, stages: Sequence[Stage]) -> None:
        del self.nodes[gone]
        kept.stages, kept.number = list(stages), max(kept.number, gone.number)
        kept.defines.update(gone.defines)
        self.maker.update(dict.fromkeys(gone.defines, kept))
        for value in gone.reads:
            del self.readers[value][gone]
            self.readers[value][kept] = None
        kept.reads.update(gone.reads)
        for value in [value for value in kept.reads if value in kept.defines]:
            del kept.reads[value], self.readers[value][kept]
        for other in gone.before:
            del other.after[gone]
            other.after[kept] = kept.before[other] = None
        for other in gone.after:
            del other.before[gone]
            other.before[kept] = kept.after[other] = None
        kept.before.pop(kept, None)
        kept.after.pop(kept, None)
        kept.members |= gone.members
        kept.ancestors = (kept.ancestors | gone.ancestors) & ~kept.members
        for other in kept.after:
            self._inherit(other, kept.ancestors | kept.members)

    def schedule(self, kept: Iterable[Instruction]) -> list[Node]:
        """The nodes in the program's order, except that one which frees as much as it takes runs as soon as it can."""
        waiting = {node: len(node.before) for node in self.nodes}
        unread = {value: len(readers) for value, readers in self.readers.items()}
        for value in kept:
            unread[value] = unread.get(value, 0) + 1
        ready = [(1, node.number, node) for node in self.nodes if not node.before]  # a node may be in it twice
        heapq.heapify(ready)
        order: dict[Node, None] = {}
        while ready:
            node = heapq.heappop(ready)[2]
            if node in order:
                continue
            order[node] = None
            changed = list(node.after)
            for other in changed:
                waiting[other] -= 1
            for value in node.reads:
                unread[value] -= 1
                if unread[value] == 1:  # its last reader now frees it
                    changed += self.readers[value]
            for other in changed:
                if not waiting[other] and other not in order:
                    freed = sum(
                        value.shape.bytes for value in other.reads if unread[value] == 1 and value in self.maker
                    )
                    taken = sum(value.shape.bytes for value in other.defines if unread.get(value))
                    heapq.heappush(ready, (int(taken > freed), other.number, other))
        return list(order)

    def _inherit(self, start: Node, ancestors: int) -> None:
        stack = [start]
        while stack:
            node = stack.pop()
            if ancestors & ~node.ancestors:
                node.ancestors |= ancestors
                stack.extend(node.after)
