"""Cholesky and LU factorisations and triangular solves on a GPU.

A tiny matrix is unrolled in one thread's registers, by the CPU's code. A team takes a larger one in workgroup memory,
and at each step subtracts one outer product from all that is left. A finished column is scaled only as it is written,
which spares a barrier in each step.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import GpuTarget, gpu_of
from emitters.gpu.teams import Team, Teams
from emitters.heroes.linalg import OPCODES, cholesky, lu, solve
from emitters.heroes.linalg.matrices import Matrices, Position, part_count, working_type
from emitters.heroes.solo import live_results, position, sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import below, counter, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive, Schedule
from emitters.values.builder import Value
from emitters.values.number import Number
from emitters.values.site import Site
from hlo.dtypes import S32
from hlo.ir import Instruction
from indexing.expr import ZERO, Constraint, Expr, Index
from indexing.reads import delinearize, identity_index
from indexing.rounding import power_of_two_above

# Estimates. Up to these orders a real matrix is unrolled, and a complex one up to two thirds of them.
_UNROLLED = {"cholesky": 8, "potrf": 8, "getrf": 6, "triangular_solve": 15}
_ELEMENTS_PER_THREAD = 8
_STRIP = 16  # right-hand sides that one team takes


def workspace_bytes(op: Instruction, height: int, width: int) -> int:
    """An odd pitch puts the elements of a column in different banks."""
    return height * (width | 1) * part_count(op) * working_type(op).bytes


@dataclass(frozen=True)
class _Tasks:
    """A task is a matrix, and of a solve `columns` of its right-hand sides."""

    op: Instruction
    results: dict[int, Instruction]
    gpu: GpuTarget

    @property
    def solves(self) -> bool:
        return self.op.opcode == "triangular_solve"

    @property
    def unrolled(self) -> bool:
        return max(self.op.operands[0].dims[-2:]) * (1 + part_count(self.op)) <= 2 * _UNROLLED[self.op.opcode]

    @property
    def sides(self) -> int:
        return solve.right_hand_sides(self.op) if self.solves else 1

    @cached_property
    def dims(self) -> tuple[int, int]:
        """Of what a task works on."""
        if not self.solves:
            return self.op.dims[-2], self.op.dims[-1]
        return self.op.operands[0].dims[-1], 1 if self.unrolled else min(_STRIP, power_of_two_above(self.sides))

    @property
    def strips(self) -> int:
        return -(-self.sides // self.dims[1]) if self.solves else 1

    @cached_property
    def teams(self) -> Teams:
        tasks = math.prod(self.op.dims[:-2]) * self.strips
        if self.unrolled:
            return Teams.of(self.gpu, tasks)
        each = _ELEMENTS_PER_THREAD if tasks >= self.gpu.units else 1
        members = min(self.gpu.threads, power_of_two_above(-(-math.prod(self.dims) // each)))
        return Teams.of(self.gpu, tasks, members, workspace_bytes(self.op, *self.dims))

    @cached_property
    def shared(self) -> list[Instruction]:
        dims, count = (self.teams.slots, self.dims[0], self.dims[1] | 1), part_count(self.op) * (not self.unrolled)
        return [workspace("matrix", working_type(self.op), *dims) for _ in range(count)]

    def batch(self, task: Expr) -> Index:
        return delinearize(task // self.strips, self.op.dims[:-2])

    def schedule(self) -> Schedule:
        op, teams, size = self.op, self.teams, math.prod(self.dims)
        batch, (number, where) = self.batch(teams.task), teams.spread(size)
        element = delinearize(number, self.dims)
        if self.solves:
            column = teams.task % self.strips * self.dims[1] + element[1]
            element, where = solve.place_of(op, element[0], column), (*where, below(column, self.sides))
        writes = []
        for result in self.results.values():
            rest, first = result.dims[len(batch) :], (teams.is_real, below(teams.member, 1))
            own = (element, where) if len(rest) == 2 else (identity_index(rest, "pivot"), first)
            writes.append(Access(result, (*batch, *own[0]), own[1]))
        reads = [Access(x, (*batch, *identity_index(x.dims[-2:], "element")), (teams.is_real,)) for x in op.operands]
        name, steps = (
            f"{op.opcode} in {'registers' if self.unrolled else 'workgroup memory'}",
            -(-size // teams.members),
        )
        core = Primitive(name, self._emit, (counter("element", steps),), reads, writes, steps * self.dims[0])
        return teams.schedule(core, self.shared)

    def _emit(self, kernel: GpuKernel, site: Site) -> None:
        team = Team(self.teams, kernel, site)
        matrices, first = Matrices(kernel, self.op, self.results, self.batch(team.task)), team.task % self.strips
        if self.unrolled:
            with team.storing():
                if self.solves:
                    solve.unrolled(solve.TriangularSystem(matrices), [first])
                else:
                    (lu.unrolled if self.op.opcode == "getrf" else cholesky.unrolled)(matrices)
        elif self.solves:
            _solve(
                solve.TriangularSystem(matrices),
                _Shared(team, self.shared, self.dims),
                first * self.dims[1],
                self.sides,
            )
        else:
            (_lu if self.op.opcode == "getrf" else _cholesky)(matrices, _Shared(team, self.shared, self.dims))


@dataclass(frozen=True)
class _Shared:
    """A team's matrix."""

    team: Team
    parts: Sequence[Instruction]
    dims: tuple[int, int]

    def load(self, row: Position, column: Position) -> Number:
        index = self.team.slot, ZERO + row, ZERO + column
        return Number(self.team.kernel.stored[part].load(index) for part in self.parts)

    def store(self, row: Expr, column: Expr, number: Number) -> None:
        for part, value in zip(self.parts, number.parts, strict=True):
            self.team.kernel.stored[part].store((self.team.slot, row, column), value)

    def update(self, value: Callable[[Expr, Expr], Number], where: Callable[..., list[Expr]] | None = None) -> None:
        """Set each element for which none of `where` is negative. All the team then sees them."""
        kernel = self.team.kernel
        with self.team.each(math.prod(self.dims)) as number:
            row, column = delinearize(number, self.dims)
            conditions = [Constraint(each, 0, max(0, each.high)) for each in where(row, column)] if where else []
            if conditions:
                with kernel.builder.when(kernel.indices.holds(conditions)):
                    self.store(row, column, value(row, column))
            else:
                self.store(row, column, value(row, column))
        kernel.barrier()

    def write(self, store: Callable[[Expr, Expr], None]) -> None:
        with self.team.storing(), self.team.each(math.prod(self.dims)) as number:
            store(*delinearize(number, self.dims))

    def once(self, store: Callable[[], None]) -> None:
        with self.team.storing(), self.team.kernel.within(self.team.member, 1):
            store()


def _cholesky(matrices: Matrices, lower: _Shared) -> None:
    kernel, size = matrices.kernel, lower.dims[0]
    lower.update(lambda i, j: matrices.load(0, *cholesky.oriented(matrices, i, j)))

    def eliminate(j: Expr, carried: list[Value]) -> list[Value]:
        root, info = cholesky.next_root(lower.load(j, j), carried[0], kernel.indices.value(j + 1).to(S32))
        inverse = 1.0 / root

        def rest(i: Expr, k: Expr) -> Number:
            x, y = (lower.load(row, j).scaled(inverse) for row in (i, k))
            return lower.load(i, k).minus_product(x, y.conjugate())

        lower.update(rest, lambda i, k: [k - j - 1, i - k])
        return [info]

    (info,) = kernel.fold(0, size, [kernel.builder.constant(0, S32)], eliminate)

    def store(row: Expr, column: Expr) -> None:
        i, j = cholesky.oriented(matrices, row, column)
        diagonal, holds = lower.load(j, j), kernel.indices.holds
        root = cholesky.next_root(diagonal, info, info)[0]
        value = diagonal.of_real(root).where(holds([Constraint(i - j, 0, 0)]), lower.load(i, j).scaled(1.0 / root))
        value = value.where(holds([Constraint(i - j, 0, size)]), cholesky.other_triangle(matrices, row, column))
        cholesky.finish(matrices, info, [(row, column, value)])

    lower.write(store)
    lower.once(lambda: cholesky.store_info(matrices, info))


def _lu(matrices: Matrices, rows: _Shared) -> None:
    kernel, team, (height, width) = rows.team.kernel, rows.team, rows.dims
    indices, steps = kernel.indices, min(height, width)
    rows.update(lambda i, j: matrices.load(0, i, j))

    def eliminate(k: Expr, carried: list[Value]) -> list[Value]:
        def consider(i: Expr, best: list[Value]) -> list[Value]:
            return lu.larger(best, rows.load(i, k), indices.value(i).to(S32))

        _, pivot = kernel.fold(k + 1, height, [rows.load(k, k).magnitude(), indices.value(k).to(S32)], consider)
        rows.once(lambda: matrices.store_pivots([(k, pivot + 1)]))
        chosen = position(kernel, pivot, height)
        kernel.barrier()
        with team.each(width) as j:
            upper, lower = rows.load(k, j), rows.load(chosen, j)
            rows.store(chosen, j, upper)
            rows.store(k, j, lower)
        kernel.barrier()
        divisor, info = lu.next_divisor(rows.load(k, k), carried[0], indices.value(k + 1).to(S32))
        rows.update(
            lambda i, j: rows.load(i, j).minus_product(rows.load(k, j), rows.load(i, k) / divisor),
            lambda i, j: [i - k - 1, j - k - 1],
        )
        return [info]

    (info,) = kernel.fold(0, steps, [kernel.builder.constant(0, S32)], eliminate)

    def store(i: Expr, j: Expr) -> None:
        value, k = rows.load(i, j), indices.clamped(j, 0, steps - 1)
        ratio = value / lu.next_divisor(rows.load(k, k), info, info)[0]
        matrices.store([(i, j, ratio.where(indices.holds([Constraint(i - j, 1, height)]), value))])

    rows.write(store)
    rows.once(lambda: matrices.store_info(info))


def _solve(system: solve.TriangularSystem, rest: _Shared, first: Expr, sides: int) -> None:
    kernel = rest.team.kernel
    rest.update(lambda i, c: system.given(i, kernel.indices.clamped(first + c, 0, sides - 1)))
    with kernel.loop(0, system.size - 1) as k:
        rest.update(
            lambda i, c: rest.load(i, c).minus_product(system.divided(rest.load(k, c), k), system.coefficient(i, k)),
            lambda i, _: [i - k - 1],
        )

    def store(i: Expr, c: Expr) -> None:
        with kernel.within(first + c, sides) as column:
            system.store([(i, column, system.divided(rest.load(i, c), i))])

    rest.write(store)


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, OPCODES, "a factorisation or a triangular solve")
    if isinstance(op, Refusal):
        return op
    tasks = _Tasks(op, live_results(fusion), gpu_of(backend.config))
    if workspace_bytes(op, *tasks.dims) > tasks.gpu.workgroup_bytes:
        return Refusal(f"a matrix of {op.name} does not fit in workgroup memory")
    return KernelPlan(fusion, op, tasks.schedule() if op.shape.size else (), f"it is a {op.opcode}")


EMITTER = Emitter("linalg", plan)
