"""Cumulative sums and the like. A subgroup scans a line that lies along memory, and one thread any other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from emitters.cpu.nest import Write
from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import THREADS, gpu_of
from emitters.gpu.thread_maps import GpuSchedule, Placement, below
from emitters.heroes.scan import Scan, plan_scan
from emitters.heroes.solo import sole_hero
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.values import elemental
from emitters.values.builder import Value
from indexing.expr import Expr, Index, variable
from indexing.rounding import power_of_two_above
from indexing.work import WorkDimensions


@dataclass(frozen=True)
class Lines(GpuSchedule):
    scan: Scan
    team: int

    @property
    def count(self) -> int:
        return self.scan.outer * self.scan.inner

    @property
    def steps(self) -> int:
        return -(-self.scan.length // self.team)

    def line(self, group: Expr, thread: Expr) -> Expr:
        return group * (THREADS // self.team) + thread // self.team

    def position(self, thread: Expr, step: Expr) -> Expr:
        return step * self.team + thread % self.team

    def index(self, line: Expr, position: Expr) -> Index:
        return self.scan.index(line // self.scan.inner, position, line % self.scan.inner)

    def placements(self, plan: KernelPlan, group: Expr, thread: Expr) -> Iterator[Placement]:
        line, position = self.line(group, thread), self.position(thread, variable("s0", 0, self.steps - 1))
        op, index = self.scan.op, self.index(line, position)
        inside = [below(line, self.count), below(position, self.scan.length)]
        yield Placement(Write(op.operands[0], index, (op,), index), [self.steps], inside)


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("cumulative",), "a cumulative op")
    if isinstance(op, Refusal):
        return op
    if not elemental.is_lanewise(op["body"]):
        return Refusal(f"the body of {op.name} holds more than elementwise ops on scalars")
    scan = plan_scan(op, config)
    lines = Lines(scan, min(gpu_of(config).subgroup, power_of_two_above(scan.length)) if scan.inner == 1 else 1)
    return KernelPlan(fusion, op, WorkDimensions(-(-lines.count * lines.team // THREADS), THREADS), lines)


def emit(plan: KernelPlan, kernel: GpuKernel) -> None:
    lines: Lines = plan.schedule
    scan, clamped, (source, init) = lines.scan, kernel.indices.clamped, plan.hero.operands
    line = lines.line(kernel.group, kernel.thread)

    def step(number: Expr, carried: list[Value]) -> list[Value]:
        """A thread past the end reads the last element again, which only those further on take in."""
        position = lines.position(kernel.thread, number)
        index = lines.index(clamped(line, 0, lines.count - 1), clamped(position, 0, scan.length - 1))
        prefix = total = kernel.value(source, index)
        for distance in (1 << k for k in range(lines.team.bit_length() - 1)):
            other, upper = kernel.exchange(total, distance), kernel.is_upper(distance)
            prefix = upper.select(scan.combine(other, prefix), prefix)
            total = scan.combine(upper.select(other, total), upper.select(total, other))
        with kernel.within(line, lines.count), kernel.within(position, scan.length):
            kernel.outputs[plan.hero].store(index, scan.total(carried, prefix))
        return scan.advance(carried, total)

    kernel.fold(0, lines.steps, scan.start(kernel.value(init, ())), step)
