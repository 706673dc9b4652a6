"""The FFT emitter of a GPU: a team takes a signal through Stockham passes.

The first pass reads global memory and the last writes it. Between them the signal lies in workgroup memory, just once:
each thread has all its butterflies in registers before any is stored.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import GpuTarget, gpu_of
from emitters.gpu.teams import Team, Teams
from emitters.heroes.fft.butterfly import radices
from emitters.heroes.fft.twiddles import stockham_step, untangled
from emitters.heroes.solo import index_along, live_results, sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import counter, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive, Schedule
from emitters.values.number import Number
from emitters.values.site import Site
from hlo.ir import Instruction
from indexing.expr import Constraint, Expr, Index, constant
from indexing.rounding import power_of_two_above

_POINTS_PER_THREAD = 8
_BANKS = 32


@dataclass(frozen=True)
class _Transform:
    """A real signal of twice as many samples counts as `points` complex ones."""

    op: Instruction
    results: dict[int, Instruction]
    gpu: GpuTarget

    @property
    def from_real(self) -> bool:
        return len(self.op.operands) == 1

    @property
    def to_real(self) -> bool:
        return len(self.op.shapes) == 1

    @cached_property
    def points(self) -> int:
        op = self.op
        length = max(op.operands[0].dims[op["dimension"]], op.dims[op["result_dimension"]])
        return length // 2 if self.from_real or self.to_real else length

    @property
    def is_staged(self) -> bool:
        return self.from_real or len(radices(self.points)) > 1

    @cached_property
    def gaps(self) -> int:
        """One after each row of banks, so that a pass's strided stores do not meet, if there is room for them."""
        gaps = (self.points - 1) // _BANKS
        return gaps if 2 * (self.points + gaps) * self.op.dtype.bytes <= self.gpu.workgroup_bytes else 0

    @cached_property
    def teams(self) -> Teams:
        op, members = self.op, min(self.gpu.threads, power_of_two_above(-(-self.points // _POINTS_PER_THREAD)))
        side_by_side = math.prod(op.operands[0].dims[op["dimension"] + 1 :]) > 1
        task_bytes = 2 * (self.points + self.gaps) * op.dtype.bytes * self.is_staged
        return Teams.of(self.gpu, op.shape.size // op.dims[op["result_dimension"]], members, task_bytes, side_by_side)

    @cached_property
    def shared(self) -> list[Instruction]:
        slots, room = self.teams.slots, self.points + self.gaps
        dims = (room, slots) if self.teams.interleaved else (slots, room)
        return [workspace(name, self.op.dtype, *dims) for name in ("real", "imaginary") if self.is_staged]

    def given(self, signal: Expr, point: Expr) -> Index:
        return index_along(self.op.operands[0].dims, self.op["dimension"], signal, point)

    def made(self, signal: Expr, point: Expr) -> Index:
        return index_along(self.op.dims, self.op["result_dimension"], signal, point)

    def schedule(self) -> Schedule:
        op, teams, passes = self.op, self.teams, radices(self.points)
        read, inside = teams.spread(op.operands[0].dims[op["dimension"]])
        written, where = teams.spread(self.points + 1 if self.from_real else self.points // passes[-1])
        if not self.from_real:
            written += counter("output", passes[-1]) * (self.points // passes[-1])
            written = written * 2 + counter("sample", 2) if self.to_real else written
        core = Primitive(
            f"Stockham passes of radix {', '.join(map(str, passes))}", partial(_emit, self),
            (counter("point", -(-self.points // teams.members)),),
            [Access(operand, self.given(teams.task, read), inside) for operand in op.operands],
            [Access(result, self.made(teams.task, written), where) for result in self.results.values()],
            cycles=4 * self.points * self.points.bit_length() / teams.members,
        )  # fmt: skip
        return teams.schedule(core, self.shared)


class _Signal:
    """One team's signal in its three places."""

    def __init__(self, transform: _Transform, team: Team) -> None:
        self.transform, self.team, self.kernel, self.op = transform, team, team.kernel, transform.op

    def read(self, point: Expr) -> Number:
        transform, kernel, points = self.transform, self.kernel, self.transform.points

        def sample(at: Expr) -> Number:
            return Number(kernel.value(part, transform.given(self.team.task, at)) for part in self.op.operands)

        if transform.from_real:
            return Number([sample(point * 2).re, sample(point * 2 + 1).re])
        if not transform.to_real:
            return sample(point)
        pair = [sample(point), sample(points - point)]
        if not point.low:  # a real signal has no imaginary part at either end of its spectrum
            at_end = kernel.indices.holds([Constraint(point, 0, 0)])
            pair = [Number([each.re, at_end.select(0, each.im)]) for each in pair]
        return untangled(kernel, pair[0], pair[1], point, points, inverse=True)[0]

    def write(self, point: Expr, number: Number) -> None:
        transform, divisor = self.transform, self.op["divisor"]
        with self.team.storing():
            for part, value in enumerate((number if divisor == 1 else number.scaled(1 / divisor)).parts):
                own, at = (0, point * 2 + part) if transform.to_real else (part, point)
                if result := transform.results.get(own):
                    self.kernel.outputs[result].store(transform.made(self.team.task, at), value)

    def load(self, point: Expr) -> Number:
        return Number(self.kernel.stored[part].load(self._place(point)) for part in self.transform.shared)

    def store(self, point: Expr, number: Number) -> None:
        for part, value in zip(self.transform.shared, number.parts, strict=True):
            self.kernel.stored[part].store(self._place(point), value)

    def _place(self, point: Expr) -> Index:
        point += point // _BANKS if self.transform.gaps else constant(0)
        return (point, self.team.slot) if self.transform.teams.interleaved else (self.team.slot, point)


def _emit(transform: _Transform, kernel: GpuKernel, site: Site) -> None:
    team, points, done = Team(transform.teams, kernel, site), transform.points, 1
    signal = _Signal(transform, team)
    for radix in radices(points):
        load: Callable[[Expr], Number] = signal.load if done > 1 else signal.read
        stays, count = done * radix < points or transform.from_real, points // radix
        numbers, held = [first + team.member for first in range(0, count, team.members)], []
        for number in (kernel.indices.clamped(number, 0, count - 1) for number in numbers):
            step = number // done, number % done, radix, done, count // done, transform.op["inverse"]
            held.append(stockham_step(kernel, load, *step))
        if stays and done > 1:
            kernel.barrier()
        for number, outputs in zip(numbers, held, strict=True):
            with kernel.within(number, count):
                for point, value in outputs:
                    (signal.store if stays else signal.write)(point, value)
        if stays:
            kernel.barrier()
        done *= radix
    if transform.from_real:
        with team.each(points + 1) as k:
            pair = signal.load(k % points), signal.load((points - k) % points)
            signal.write(k, untangled(kernel, *pair, k, points, inverse=False)[0])


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("dft",), "a Fourier transform")
    if isinstance(op, Refusal):
        return op
    schedule = _Transform(op, live_results(fusion), gpu_of(backend.config)).schedule()
    return KernelPlan(fusion, op, schedule, "it is a Fourier transform")


EMITTER = Emitter("fft", plan)
