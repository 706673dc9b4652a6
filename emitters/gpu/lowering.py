"""Roles on a GPU: a fork is a launch, groups are its blocks, and threads meet by shuffles or in workgroup memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace

from emitters.gpu.kernel import GpuKernel
from emitters.ir.schedule import Allocate, Barrier, Loop, Node, Role, Storage, Where, is_folding, nodes
from emitters.ir.work import threads_in_group
from emitters.values.buffer import Buffer
from emitters.values.folding import Folds, Partial
from emitters.values.indices import lane
from emitters.values.lowering import Lowering
from emitters.values.site import Site
from indexing.expr import Constraint, Expr, constant, linear_sum, of_atom


class GpuLowering(Lowering):
    kernel: GpuKernel

    def groups(self, loop: Loop, count: int) -> AbstractContextManager[Expr]:
        return self.kernel.launch(count, max(1, threads_in_group((loop,))))

    def thread(self, loop: Loop, site: Site) -> Site:
        inner = site.binding(loop.variable, self.kernel.thread // loop.stride % loop.count)
        return replace(inner, threads=(*site.threads, loop))

    @contextmanager
    def where(self, node: Where, site: Site) -> Iterator[Site]:
        """If threads meet in the body, those out of bounds repeat the nearest position and store nothing."""
        position, first, last = condition = site.condition(node)
        if _threads_meet(node):
            inner = site.binding(node.variable, self.kernel.indices.clamped(position, first, last))
            yield replace(inner, storing=(*site.storing, condition))
        else:
            with self.kernel.within(position - first, len(node.bounds)) as narrowed:
                yield site.binding(node.variable, narrowed + first)

    def update_where(self, node: Where, site: Site, partial: Partial, update: Callable[[Site], Partial]) -> Partial:
        position, first, _ = site.condition(node)
        return self.kernel.update_within(
            position - first, len(node.bounds), partial, lambda at: update(site.binding(node.variable, at + first))
        )

    def storing(self, site: Site) -> AbstractContextManager[None]:
        """Threads that no loop tells apart hold the same values, and the first of them stores."""
        kernel, conditions = self.kernel, list(site.storing)
        if math.prod(loop.count for loop in site.threads) < kernel.threads:
            first = linear_sum((site(of_atom(loop.variable)), loop.stride) for loop in site.threads)
            conditions.append(Constraint(kernel.thread - first, 0, 0))
        return kernel.builder.when(kernel.indices.holds(conditions)) if conditions else nullcontext()

    def allocate(self, node: Allocate) -> Buffer:
        make = self.kernel.workgroup if node.storage is Storage.WORKGROUP else self.kernel.private
        return make(node.shape.dtype, *node.shape.dims)

    def special(self, node: Node, sites: list[Site]) -> None:
        assert isinstance(node, Barrier)
        if self.kernel.threads:  # between launches there is nothing to do
            self.kernel.barrier()

    def meet(self, folds: Folds, partial: Partial, loop: Loop) -> Partial:
        kernel, width, team = self.kernel, self.kernel.gpu.subgroup, loop.count
        thread, threads, lanes = kernel.thread, kernel.threads, partial[0].lanes
        if loop.stride == 1:
            partial = self._butterfly(folds, partial, min(team, width))
            if team <= width:
                return partial
        # One thread of each subgroup puts its partial result in workgroup memory, or every thread if they lie apart.
        apart = 1 if loop.stride > 1 else width
        shared = [kernel.workgroup(value.dtype, threads // apart, lanes) for value in partial]
        with kernel.within(thread % apart, 1):
            for buffer, value in zip(shared, partial, strict=True):
                buffer.store((thread // apart, lane(lanes)), value)
        kernel.barrier()
        if loop.stride > 1:
            first = thread - thread // loop.stride % team * loop.stride
            places, readers = [first + constant(k * loop.stride) for k in range(team)], 1
        else:
            parts = team // width
            readers = min(parts, width)
            places = [thread // team * parts + thread % readers + k for k in range(0, parts, readers)]
        partial, *rest = ([buffer.load((place, lane(lanes))) for buffer in shared] for place in places)
        for other in rest:
            partial = folds.merge(partial, other)
        return self._butterfly(folds, partial, readers)

    def _butterfly(self, folds: Folds, partial: Partial, team: int) -> Partial:
        """After it, each of `team` neighbouring threads of a subgroup has the same bits."""
        kernel = self.kernel
        for distance in (1 << k for k in range(team.bit_length() - 1)):
            other = [kernel.exchange(value, distance) for value in partial]
            if not all(monoid.opcodes for monoid in folds.monoids):
                upper = kernel.is_upper(distance)
                pairs = list(zip(partial, other, strict=True))
                partial, other = [upper.select(b, a) for a, b in pairs], [upper.select(a, b) for a, b in pairs]
            partial = folds.merge(partial, other)
        return partial


def _threads_meet(node: Where) -> bool:
    return any(
        isinstance(inner, Barrier) or (isinstance(inner, Loop) and inner.role is Role.THREAD and is_folding(path))
        for inner, path in nodes(node.body)
    )
