"""Folding within a thread, and then across the threads of a subgroup or a group."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from emitters.cpu.nest import Write
from emitters.gpu.kernel import GpuKernel
from emitters.values.builder import Value
from emitters.values.monoid import Monoid
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, Index, constant
from indexing.reads import delinearize, range_sizes

# No accumulator of a float sum takes many more steps than this before it joins a sum of sums.
_CHAIN = 32

Partial = list[Value]


class Folds:
    """Reductions that share a pass. A partial result has the accumulators of them all, `lanes` wide."""

    def __init__(self, kernel: GpuKernel, heroes: Sequence[Instruction], lanes: int) -> None:
        self.kernel, self.lanes = kernel, lanes
        self.monoids = [Monoid.of(hero) for hero in heroes]
        self.dtypes = [dtype for monoid in self.monoids for dtype in monoid.dtypes]

    def start(self) -> Partial:
        return [value.splat(self.lanes) for monoid in self.monoids for value in monoid.start(self.kernel)]

    def step(self, partial: Partial, index: Index, position: Expr) -> Partial:
        """Fold in the elements at a row-major `position` in the reduced range."""
        ranges = delinearize(position, range_sizes(self.monoids[0].instruction))
        return [v for monoid, own in self._split(partial) for v in monoid.step(self.kernel, own, index, ranges)]

    def merge(self, first: Partial, second: Partial) -> Partial:
        pairs = zip(self._split(first), self._split(second), strict=True)
        return [value for (monoid, a), (_, b) in pairs for value in monoid.merge(a, b)]

    def finish(self, partial: Partial, writes: Sequence[Write]) -> dict[Instruction, Value]:
        """The value of each target of `writes`, which has one entry for each hero."""
        found = {}
        for (monoid, own), write in zip(self._split(partial), writes, strict=True):
            values = monoid.finish(self.kernel, own)
            found.update({target: values[target["index"] if len(values) > 1 else 0] for target in write.targets})
        return found

    def over(self, steps: int, visit: Callable[[Expr, Partial], Partial], unrolled: bool = False) -> Partial:
        """Fold `steps` steps. `visit` may be given a few more, and must pass over those."""
        if not unrolled:
            return self._chain(ZERO, steps, visit)
        partial = self.start()
        for step in range(steps):
            partial = visit(constant(step), partial)
        return partial

    def _chain(self, first: Expr, steps: int, visit: Callable[[Expr, Partial], Partial]) -> Partial:
        blocked = any(m.rounds for m in self.monoids) and all(m.regroups for m in self.monoids)
        if not blocked or steps <= 2 * _CHAIN:
            return self.kernel.fold(0, steps, self.start(), lambda k, partial: visit(first + k, partial))
        block = _CHAIN  # a power of it, so that no inner chain runs on into the next block
        while block * _CHAIN < steps:
            block *= _CHAIN

        def outer(k: Expr, partial: Partial) -> Partial:
            return self.merge(partial, self._chain(first + k * block, block, visit))

        return self.kernel.fold(0, -(-steps // block), self.start(), outer)

    def across_lanes(self, partial: Partial) -> Partial:
        while (half := partial[0].lanes // 2) > 0:
            low, high = ([v.shuffle(range(first, first + half)) for v in partial] for first in (0, half))
            partial = self.merge(low, high)
        return partial

    def across_subgroup(self, partial: Partial, team: int) -> Partial:
        """A butterfly, after which each of `team` neighbouring threads has the same bits."""
        kernel = self.kernel
        for distance in (1 << k for k in range(team.bit_length() - 1)):
            other = [kernel.exchange(value, distance) for value in partial]
            if not all(monoid.opcodes for monoid in self.monoids):
                upper = kernel.is_upper(distance)
                pairs = list(zip(partial, other, strict=True))
                partial, other = [upper.select(b, a) for a, b in pairs], [upper.select(a, b) for a, b in pairs]
            partial = self.merge(partial, other)
        return partial

    def across_team(self, partial: Partial, team: int) -> Partial:
        """As `across_subgroup`, for a team of any size. Its subgroups meet in workgroup memory."""
        kernel, width = self.kernel, self.kernel.gpu.subgroup
        partial = self.across_subgroup(partial, min(team, width))
        if team <= width:
            return partial
        thread, parts = kernel.thread, team // width
        shared = [kernel.workgroup(dtype, kernel.spec.work.items // width) for dtype in self.dtypes]
        with kernel.within(thread % width, 1):
            for buffer, value in zip(shared, partial, strict=True):
                buffer.store((thread // width,), value)
        kernel.barrier()
        readers = min(parts, width)
        first = thread // team * parts + thread % readers
        partial, *rest = ([buffer.load((first + k,)) for buffer in shared] for k in range(0, parts, readers))
        for other in rest:
            partial = self.merge(partial, other)
        return self.across_subgroup(partial, readers)

    def _split(self, partial: Partial) -> Iterator[tuple[Monoid, Partial]]:
        values = iter(partial)
        for monoid in self.monoids:
            yield monoid, [next(values) for _ in monoid.dtypes]
