"""Roles on a CPU: groups are dealt to the thread pool, and scratch lies on the stack of the thread that runs one."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from emitters.cpu.overlap.staging import transferring
from emitters.ir.schedule import Allocate, Compute, Fetch, Function, Loop, Node, Where, nodes
from emitters.model.costs import cycles
from emitters.values.buffer import Buffer
from emitters.values.lowering import Lowering
from emitters.values.site import Site
from indexing.expr import Expr, of_atom


class CpuLowering(Lowering):
    def groups(self, loop: Loop, count: int) -> AbstractContextManager[Expr]:
        each = cycles((loop,), self.kernel.config.target) / count if count > 1 else 0
        return self.kernel.work_groups(count, each, loop.uneven)

    @contextmanager
    def where(self, node: Where, site: Site) -> Iterator[Site]:
        """As a loop of at most one trip, which tells the pass that spreads prefetches how often it runs."""
        position = site(node.position)
        with self.kernel.loop(position, position + 1, node.bounds) as narrowed:
            yield site.binding(node.variable, narrowed)

    def allocate(self, node: Allocate) -> Buffer:
        return self.kernel.scratch(node.shape)

    def special(self, node: Node, sites: list[Site]) -> None:
        """A barrier needs no code, since every loop over work groups ends in a join."""
        if isinstance(node, Fetch):
            outer = self.buffers
            with transferring(self.kernel, node.transfers, sites[0](node.tile), outer) as self.buffers:
                self.walk(node.body, sites)
            self.buffers = outer
        elif isinstance(node, Function):
            statements = dict.fromkeys(leaf.statement for leaf, _ in nodes(node.body) if isinstance(leaf, Compute))
            touched = (array for each in statements for array in (*(a for a, _ in each.accesses.loads), *each.targets))
            buffers = {array: self.buffers[array] for array in touched if array in self.buffers}
            with self.kernel.subroutine(node.name, buffers, sites[0](of_atom(node.variable))) as (inner, given):
                CpuLowering(inner).walk(node.body, [Site({node.variable: given})])
