"""Lowering a `Carry`: accumulators in registers, sums in blocks, and the meeting of lanes and threads at the end."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Protocol

from emitters.ir.schedule import Carry, Compute, Loop, Role, Schedule, Where, loops_of, nodes
from emitters.values.builder import Value
from emitters.values.kernel import KernelBuilder
from emitters.values.monoid import Monoid
from emitters.values.site import Site
from indexing.expr import Expr, Variable, constant, substitute
from indexing.rounding import power_of_two_above

# No accumulator of a float sum takes many more steps than this before it joins a sum of sums, which bounds the error
# as pairwise summation with blocks of this length does.
_CHAIN = 32
_FEW_LANES = 4

Partial = list[Value]  # the accumulators of all the reductions


class Folds:
    """Reductions that share a pass, each with accumulators that are `lanes` wide."""

    def __init__(self, kernel: KernelBuilder, monoids: Sequence[Monoid], lanes: int) -> None:
        self.kernel, self.monoids, self.lanes = kernel, monoids, lanes

    def start(self) -> Partial:
        return [value.splat(self.lanes) for monoid in self.monoids for value in monoid.start(self.kernel)]

    def merge(self, first: Partial, second: Partial) -> Partial:
        pairs = zip(self.split(first), self.split(second), strict=True)
        return [value for (monoid, a), (_, b) in pairs for value in monoid.merge(a, b)]

    def split(self, partial: Partial) -> Iterator[tuple[Monoid, Partial]]:
        values = iter(partial)
        for monoid in self.monoids:
            yield monoid, [next(values) for _ in monoid.dtypes]


class _Walker(Protocol):
    """What the `Lowering` around a carry does for it."""

    kernel: KernelBuilder

    def enter(self, leaf: Compute, site: Site) -> dict[Variable, Expr]: ...

    def thread(self, loop: Loop, site: Site) -> Site: ...

    def meet(self, folds: Folds, partial: Partial, loop: Loop) -> Partial: ...

    def update_where(self, node: Where, site: Site, partial: Partial, update: Callable[[Site], Partial]) -> Partial: ...


class Folding:
    """Each of `rows` lanes around the carry has `across` accumulators, for the lanes inside it."""

    def __init__(self, walker: _Walker, carry: Carry, sites: list[Site]) -> None:
        self.walker, self.kernel, self.carry, self.sites = walker, walker.kernel, carry, sites
        paths = [path for leaf, path in nodes(carry.body) if isinstance(leaf, Compute)]
        self.threads = loops_of(paths[0], Role.THREAD)
        self.rows = sites[0].lane_count
        self.across = power_of_two_above(max(math.prod(n.count for n in loops_of(path, Role.LANE)) for path in paths))
        monoids = [Monoid.of(write.value) for write in carry.result.statement.writes]
        self.folds = Folds(self.kernel, monoids * len(sites), self._padded(self.rows * self.across))
        self.blocked = any(monoid.rounds for monoid in monoids) and all(monoid.regroups for monoid in monoids)

    def _padded(self, lanes: int) -> int:
        """LLVM passes an accumulator of several registers through the stack, unless its last one is full."""
        return power_of_two_above(lanes) if self.across == 1 and not self.threads and lanes > _FEW_LANES else lanes

    def results(self) -> list[list[list[Value]]]:
        """For each site, the results of each write."""
        self.walker.enter(self.carry.result, self.sites[0])  # the initial values may be stored
        partial = self._across_lanes(self._walk(self.carry.body, self.sites, self.folds.start()))
        partial = [value.shuffle(range(self.rows)) for value in partial]
        for loop in self.threads:
            partial = self.walker.meet(self.folds, partial, loop)
        finished = (monoid.finish(self.kernel, own) for monoid, own in self.folds.split(partial))
        return [[next(finished) for _ in self.carry.result.statement.writes] for _ in self.sites]

    def _walk(self, schedule: Schedule, sites: list[Site], partial: Partial) -> Partial:
        for node in schedule:
            match node:
                case Compute():
                    partial = self._step(node, sites, partial)
                case Where():
                    partial = self._where(node, sites, partial)
                case Loop(role=Role.LANE):
                    partial = self._walk(node.body, [site.in_lanes(node) for site in sites], partial)
                case Loop(role=Role.THREAD):
                    partial = self._walk(node.body, [self.walker.thread(node, site) for site in sites], partial)
                case Loop(role=Role.UNROLL):
                    for copies in zip(*(site.unrolled(node) for site in sites), strict=True):
                        partial = self._walk(node.body, list(copies), partial)
                case Loop():
                    partial = self._reduce(node, sites, partial)
        return partial

    def _where(self, node: Where, sites: list[Site], partial: Partial) -> Partial:
        (site,) = sites
        return self.walker.update_where(node, site, partial, lambda inner: self._walk(node.body, [inner], partial))

    def _reduce(self, loop: Loop, sites: list[Site], partial: Partial) -> Partial:
        inner = _steps(loop.body)
        apart = self.blocked and inner * 2 > _CHAIN  # each step is a block of its own

        def body(step: Expr, carried: Partial) -> Partial:
            here = [site.binding(loop.variable, step) for site in sites]
            if apart:
                return self.folds.merge(carried, self._walk(loop.body, here, self.folds.start()))
            return self._walk(loop.body, here, carried)

        chain = _CHAIN if inner * 2 > _CHAIN else _CHAIN // inner
        return self._blocks(constant(loop.bounds.start), len(loop.bounds), loop.bounds, chain, partial, body)

    def _blocks(
        self,
        start: Expr,
        count: int,
        bounds: range,
        chain: int,
        partial: Partial,
        body: Callable[[Expr, Partial], Partial],
    ) -> Partial:
        """Fold `count` steps from `start`, as far as `bounds` go. A long float sum becomes a tree of short ones."""
        fold = self.kernel.fold
        if not self.blocked or count <= chain * 3 // 2:
            if start.high + count <= bounds.stop:
                return fold(0, count, partial, lambda step, carried: body(start + step, carried))
            return fold(start, start + count, partial, body, bounds)
        block = chain
        while block * _CHAIN < count:
            block *= _CHAIN

        def outer(number: Expr, carried: Partial) -> Partial:
            own = self._blocks(start + number * block, block, bounds, chain, self.folds.start(), body)
            return self.folds.merge(carried, own)

        return fold(0, -(-count // block), partial, outer)

    def _step(self, leaf: Compute, sites: list[Site], partial: Partial) -> Partial:
        lanes, across = self.folds.lanes, sites[0].lane_count // self.rows
        busy = [k for k in range(lanes) if k % self.across < across]
        restored = [
            lanes + k // self.across * across + k % self.across if k % self.across < across else k for k in range(lanes)
        ]
        jobs, results = self.folds.split(partial), []
        for site in sites:
            point = self.walker.enter(leaf, site)
            for write, (monoid, own) in zip(leaf.statement.writes, jobs, strict=False):
                index, ranges = substitute(write.index, point), substitute(write.ranges or (), point)
                stepped = monoid.step(self.kernel, [value.shuffle(busy) for value in own], index, ranges)
                if across < self.across:  # the lanes that a ragged step does not reach keep what they hold
                    stepped = [old.shuffle(restored, new.widened(lanes)) for old, new in zip(own, stepped, strict=True)]
                results += [value.splat(lanes) for value in stepped]
        return results

    def _across_lanes(self, partial: Partial) -> Partial:
        across = self.across
        while across > 1:
            half = across // 2
            low = [row * across + k for row in range(self.rows) for k in range(half)]
            high = [k + half for k in low]
            partial = self.folds.merge([v.shuffle(low) for v in partial], [v.shuffle(high) for v in partial])
            across = half
        return partial


def _steps(schedule: Schedule) -> int:
    """How many times an accumulator is updated."""
    paths = (path for leaf, path in nodes(schedule) if isinstance(leaf, Compute))
    return sum(math.prod(len(loop.bounds) for loop in loops_of(path, Role.REDUCE, Role.UNROLL)) for path in paths)
