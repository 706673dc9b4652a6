"""From a schedule to MLIR. A backend says what groups, threads and memories are; the rest is the same everywhere."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from typing import cast

from emitters.ir.schedule import (
    Allocate,
    Carry,
    Compute,
    Loop,
    Node,
    Opaque,
    Primitive,
    Role,
    Schedule,
    Storage,
    Where,
    grid_of,
    group_count,
)
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.folding import Folding, Folds, Partial
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import Division, Expr, Index, Variable, substitute
from indexing.reads import delinearize


@frozen
class _Slot:
    """Stands for a buffer that the schedule reads only at the element that a leaf has in hand."""

    buffer: Buffer
    slot: Index

    def load(self, index: Index) -> Value:
        return self.buffer.load(self.slot)


class Lowering(ABC):
    """Walks a schedule with a list of sites: the copies of unrolled loops, which share the loops inside them."""

    def __init__(self, kernel: KernelBuilder) -> None:
        self.kernel = kernel
        self.buffers = {**kernel.stored, **kernel.outputs}
        self._outputs = dict(kernel.outputs)
        self._allocated: dict[Instruction, Allocate] = {}

    # What a backend decides

    @abstractmethod
    def groups(self, loop: Loop, count: int) -> AbstractContextManager[Expr]:
        """Give the number of the group, among the `count` of `loop` and the group loops in it."""

    @abstractmethod
    def where(self, node: Where, site: Site) -> AbstractContextManager[Site]:
        """Guard the body of a `Where` whose position may be out of bounds."""

    @abstractmethod
    def allocate(self, node: Allocate) -> Buffer: ...

    @abstractmethod
    def special(self, node: Node, sites: list[Site]) -> None:
        """A barrier, or a node that only this backend's schedules have."""

    def thread(self, loop: Loop, site: Site) -> Site:
        raise NotImplementedError

    def meet(self, folds: Folds, partial: Partial, loop: Loop) -> Partial:
        """The accumulators of a thread loop's threads as one, in each of them."""
        raise NotImplementedError

    def update_where(self, node: Where, site: Site, partial: Partial, update: Callable[[Site], Partial]) -> Partial:
        """What `update` gives where the position is in bounds, and `partial` elsewhere."""
        raise NotImplementedError

    def storing(self, site: Site) -> AbstractContextManager[None]:
        """The guard around stores to memory that other threads could write too."""
        return nullcontext()

    # The walk

    def walk(self, schedule: Schedule, sites: list[Site]) -> None:
        for node in schedule:
            match node:
                case Loop():
                    with self._loop(node, sites) as inner:
                        self.walk(grid_of(node)[-1].body if node.role is Role.GROUP else node.body, inner)
                case Where():
                    self._where(node, sites)
                case Allocate(array, storage):
                    if storage is not Storage.ARENA:
                        self.buffers[array], self._allocated[array] = self.allocate(node), node
                    self.walk(node.body, sites)
                case Compute():
                    self._store(node, sites, [self._values(node, site) for site in sites])
                case Carry():
                    self._store(node.result, sites, Folding(self, node, sites).results())
                case Primitive():
                    targets = {access.array: self.buffers[access.array] for access in node.writes}
                    for site in sites:
                        self.kernel.stored = {array: b for array, b in self.buffers.items() if array not in targets}
                        self.kernel.outputs = targets
                        node.emit(self.kernel, site)
                case Opaque():
                    node.emit(self.kernel)
                case _:
                    self.special(node, sites)

    @contextmanager
    def _loop(self, loop: Loop, sites: list[Site]) -> Iterator[list[Site]]:
        match loop.role:
            case Role.GROUP:
                counts, (site,) = {each.variable: each.count for each in grid_of(loop)}, sites
                with self.groups(loop, group_count(loop)) as group:
                    digits = map(self._plain, delinearize(group, list(counts.values())))
                    yield [replace(site, bound={**site.bound, **dict(zip(counts, digits, strict=True))})]
            case Role.THREAD:
                yield [self.thread(loop, site) for site in sites]
            case Role.UNROLL:
                yield [copy for site in sites for copy in site.unrolled(loop)]
            case Role.LANE:
                yield [site.in_lanes(loop) for site in sites]
            case _:
                start, bounds = sites[0](loop.start), loop.bounds
                stop = start + loop.count if loop.stop is None else sites[0](loop.stop)
                whole = loop.stop is None and start.terms and bounds.start <= start.low and stop.high <= bounds.stop
                first, last = (0, loop.count) if whole else (start, stop)
                with self.kernel.loop(first, last, None if whole else bounds, loop.unroll) as step:
                    yield [site.binding(loop.variable, start + step if whole else step) for site in sites]

    def _plain(self, digit: Expr) -> Expr:
        """As a variable. Merged axes divide it again, and their digits would not rejoin around a nested remainder."""
        indices = self.kernel.indices
        return indices.bind(indices.value(digit), digit.low, digit.high) if isinstance(digit.atom, Division) else digit

    def _where(self, node: Where, sites: list[Site]) -> None:
        if all(site.condition(node).always for site in sites):
            self.walk(node.body, [site.binding(node.variable, site(node.position)) for site in sites])
            return
        for site in sites:
            with self.where(node, site) as inner:
                self.walk(node.body, [inner])

    # Statements

    def enter(self, leaf: Compute, site: Site) -> dict[Variable, Expr]:
        """Make the kernel load what the leaf's statement takes for stored. The result is the statement's point."""
        kernel, statement, point = self.kernel, leaf.statement, site.point_of(leaf)
        kernel.stored = {array: self._buffer(array, site) for array in self.buffers if array in statement.stored}
        copies = [node for node in self._allocated.values() if node.read and node.array not in statement.targets]
        if copies:  # plain variables simplify as the statement's own did, so the evaluator asks for these very reads
            point = {v: kernel.indices.bind(kernel.indices.value(e), v.low, v.high) for v, e in point.items()}
        for node in copies:
            assert node.read is not None
            kernel.assume(node.read[0], substitute(node.read[1], point), self._buffer(node.array, site).load(()))
        return point

    def _buffer(self, array: Instruction, site: Site) -> Buffer:
        buffer, node = self.buffers[array], self._allocated.get(array)
        if node and node.slot is not None:
            return cast(Buffer, _Slot(buffer, site.each(node.slot)))
        return replace(buffer, origin=site.each(node.origin)) if node and node.origin else buffer

    def _values(self, leaf: Compute, site: Site) -> list[list[Value]]:
        point = self.enter(leaf, site)
        return [[self.kernel.value(write.value, substitute(write.index, point))] for write in leaf.statement.writes]

    def _store(self, leaf: Compute, sites: list[Site], results: Sequence[Sequence[Sequence[Value]]]) -> None:
        """`results` has the values of each write at each site, so all loads have come before any store."""
        stores: dict[tuple[Instruction, bool], list[tuple[Index, Value]]] = {}
        for site, own in zip(sites, results, strict=True):
            point = site.point_of(leaf)
            for write, values in zip(leaf.statement.writes, own, strict=True):
                for target in write.targets:
                    value, node = values[target["index"] if len(values) > 1 else 0], self._allocated.get(target)
                    slot = node.slot if node else None
                    if slot is not None:
                        stores.setdefault((target, True), []).append((site.each(slot), value))
                    if target in (self.buffers if slot is None else self._outputs):
                        stores.setdefault((target, False), []).append((substitute(write.at, point), value))
        for (target, slotted), items in stores.items():
            if slotted:  # the thread's own element
                self.buffers[target].store_all(items)
        if shared := {target: items for (target, slotted), items in stores.items() if not slotted}:
            with self.storing(sites[0]):
                for target, items in shared.items():
                    is_copied = target in self._allocated and target in self._outputs
                    (self._outputs[target] if is_copied else self._buffer(target, sites[0])).store_all(items)
