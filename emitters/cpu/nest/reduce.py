"""The reduced loops of a nest: accumulators in registers, folded across lanes at the end."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence

from emitters.cpu.nest.nest import Nest
from emitters.cpu.nest.point import Step, lane_point
from emitters.values.builder import Value
from emitters.values.kernel import KernelBuilder
from emitters.values.monoid import Monoid
from indexing.expr import Expr, Variable, constant, substitute

# No accumulator of a float sum takes more steps than this before it joins a sum of sums, which bounds the error
# as pairwise summation with blocks of this length does.
_CHAIN = 32

Partials = list[list[Value]]


def reduce_writes(
    kernel: KernelBuilder,
    nest: Nest,
    copies: Sequence[Mapping[Variable, Step]],
    outer: Mapping[Variable, Expr],
    cut: bool,
) -> Partials:
    """The results of each reduction among the nest's writes, for each of `copies` in turn. They share one pass."""
    if all(write.ranges is None for write in nest.writes):
        return []
    return _Reduction(kernel, nest, copies, outer, cut).results()


class _Reduction:
    def __init__(
        self,
        kernel: KernelBuilder,
        nest: Nest,
        copies: Sequence[Mapping[Variable, Step]],
        outer: Mapping[Variable, Expr],
        cut: bool,
    ) -> None:
        self.kernel, self.nest, self.outer, self.cut = kernel, nest, outer, cut
        self.axes = [axis for axis in nest.axes if axis.reduced]
        self.jobs = [(Monoid.of(w.value), w, copy) for copy in copies for w in nest.writes if w.ranges is not None]
        self.rows = math.prod(step.lanes for step in copies[0].values())
        self.across = math.prod(axis.tile for axis in self.axes)  # at most one reduced axis has lanes
        monoids = [monoid for monoid, _, _ in self.jobs]
        self.blocked = any(m.rounds for m in monoids) and all(m.regroups for m in monoids)

    def results(self) -> Partials:
        partials = self._descend({}, self._start())
        return [
            monoid.finish(self.kernel, self._fold_lanes(monoid, partial))
            for (monoid, _, _), partial in zip(self.jobs, partials, strict=True)
        ]

    def _start(self) -> Partials:
        return [[value.splat(self.rows * self.across) for value in m.start(self.kernel)] for m, _, _ in self.jobs]

    def _merged(self, first: Partials, second: Partials) -> Partials:
        return [monoid.merge(a, b) for (monoid, _, _), a, b in zip(self.jobs, first, second, strict=True)]

    def _descend(self, steps: dict[Variable, Step], partials: Partials) -> Partials:
        if len(steps) == len(self.axes):
            return self._step(steps, partials)
        axis = self.axes[len(steps)]
        inner = math.prod(other.steps for other in self.axes[len(steps) + 1 :])
        for piece, lanes in axis.pieces(self.cut):

            def body(k: Expr, carried: Partials, lanes: int = lanes) -> Partials:
                here = {**steps, axis.variable: Step(k * axis.tile, lanes)}
                if self.blocked and inner * 2 > _CHAIN:
                    return self._merged(carried, self._descend(here, self._start()))
                return self._descend(here, carried)

            chain = _CHAIN if inner * 2 > _CHAIN else _CHAIN // inner
            partials = self._loop(constant(piece.start), len(piece), piece, chain, partials, body)
        return partials

    def _loop(
        self,
        start: Expr,
        count: int,
        piece: range,
        chain: int,
        partials: Partials,
        body: Callable[[Expr, Partials], Partials],
    ) -> Partials:
        """Fold `count` steps from `start`, as far as `piece` goes. A long float sum becomes a tree of short ones."""
        if not self.blocked or count <= chain * 3 // 2:
            if start.high + count <= piece.stop:
                return self._fold(0, count, None, partials, lambda k, carried: body(start + k, carried))
            return self._fold(start, start + count, piece, partials, body)
        block = chain
        while block * _CHAIN < count:
            block *= _CHAIN

        def outer(k: Expr, carried: Partials) -> Partials:
            return self._merged(carried, self._loop(start + k * block, block, piece, chain, self._start(), body))

        return self._fold(0, -(-count // block), None, partials, outer)

    def _fold(
        self,
        start: Expr | int,
        stop: Expr | int,
        within: range | None,
        partials: Partials,
        body: Callable[[Expr, Partials], Partials],
    ) -> Partials:
        def grouped(values: Sequence[Value]) -> Partials:
            each = iter(values)
            return [[next(each) for _ in partial] for partial in partials]

        def flat(groups: Partials) -> list[Value]:
            return [value.splat(self.rows * self.across) for group in groups for value in group]

        return grouped(self.kernel.fold(start, stop, flat(partials), lambda k, vs: flat(body(k, grouped(vs))), within))

    def _step(self, steps: dict[Variable, Step], partials: Partials) -> Partials:
        across = math.prod(step.lanes for step in steps.values())
        lanes = self.rows * self.across
        busy = [k for k in range(lanes) if k % self.across < across]
        restored = [
            lanes + k // self.across * across + k % self.across if k % self.across < across else k for k in range(lanes)
        ]
        results = []
        for (monoid, write, copy), partial in zip(self.jobs, partials, strict=True):
            point = lane_point(self.nest.axes, {**copy, **steps}, self.outer)
            index, ranges = substitute(write.index, point), substitute(write.ranges or (), point)
            stepped = monoid.step(self.kernel, [value.shuffle(busy) for value in partial], index, ranges)
            if across < self.across:  # the lanes that a ragged step does not reach keep what they hold
                stepped = [old.shuffle(restored, new.widened(lanes)) for old, new in zip(partial, stepped, strict=True)]
            results.append(stepped)
        return results

    def _fold_lanes(self, monoid: Monoid, partial: list[Value]) -> list[Value]:
        across = self.across
        while across > 1:
            half = across // 2
            low = [row * across + k for row in range(self.rows) for k in range(half)]
            partial = monoid.merge(
                [v.shuffle(low) for v in partial], [v.shuffle([k + half for k in low]) for v in partial]
            )
            across = half
        return partial
