"""The linear algebra emitter: Cholesky and LU factorisations and triangular solves, of batches of matrices."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass

from emitters.heroes.linalg import cholesky, lu, solve
from emitters.heroes.linalg.interleaved import interleaved
from emitters.heroes.linalg.matrices import Matrices, Position, Workspace, part_count, working_type
from emitters.heroes.solo import STACK_BYTES, live_results, share_of, sole_hero
from emitters.ir.fusion import Fusion
from emitters.ir.plan import Emitter, KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import Expr
from indexing.reads import delinearize
from indexing.rounding import round_up
from indexing.work import WorkDimensions

OPCODES = ("cholesky", "potrf", "getrf", "triangular_solve")

# Estimates. Up to the first size a batch runs one matrix in each lane, and up to the second a matrix is unrolled.
_TINY, _SMALL = 4, 8
_MOST_INTERLEAVED_BYTES = 96 << 10  # of one operand; an estimate
_STRIP_VECTORS = 4  # independent accumulators, to cover the latency of a multiply-add


@dataclass(frozen=True)
class LinalgSchedule:
    """A task takes `side_by_side` matrices, and of a solve `columns` of the right-hand sides.

    `workspace` has the rows and columns that a task needs in memory, or is None if it is unrolled in registers.
    `lanes` is how many elements of one matrix it works on at once.
    """

    op: Instruction
    results: Mapping[int, Instruction]
    side_by_side: int = 1
    columns: int = 1
    lanes: int = 1
    workspace: tuple[int, int] | None = None

    @property
    def batch(self) -> int:
        return math.prod(self.op.dims[:-2])

    @property
    def grid(self) -> tuple[int, int]:
        sides = solve.right_hand_sides(self.op) if self.op.opcode == "triangular_solve" else 1
        return -(-self.batch // self.side_by_side), -(-sides // self.columns)


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    op = sole_hero(fusion, OPCODES, "a factorisation or a triangular solve")
    if isinstance(op, Refusal):
        return op
    schedule = _schedule(op, live_results(fusion), config)
    tasks, order = math.prod(schedule.grid), op.operands[0].dims[-1]
    groups, temporaries, scratch = tasks, list[Shape](), 0
    if schedule.workspace:
        scratch = part_count(op) * Shape(working_type(op), (*schedule.workspace, schedule.side_by_side)).bytes
        if scratch > STACK_BYTES:
            groups, scratch = min(tasks, config.threads), 0
            temporaries = [Shape(working_type(op), (groups, *schedule.workspace, 1))] * part_count(op)
        elif schedule.side_by_side > 1:
            copied = sum(math.prod(operand.dims[-2:]) for operand in op.operands)
            scratch += copied * schedule.side_by_side * working_type(op).bytes
    lanes = schedule.side_by_side * schedule.lanes
    work = WorkDimensions(groups, -(-op.shape.size * order // max(1, 2 * groups * lanes)), (lanes,))
    return KernelPlan(fusion, op, work, schedule, temporaries=tuple(temporaries), scratch_bytes=scratch)


def _schedule(op: Instruction, results: Mapping[int, Instruction], config: Config) -> LinalgSchedule:
    lanes, (height, width) = config.lanes(working_type(op)), op.dims[-2:]
    solves, order = op.opcode == "triangular_solve", op.operands[0].dims[-1]
    sides, fills_lanes = max(1, solve.right_hand_sides(op)) if solves else 1, math.prod(op.dims[:-2]) >= lanes
    most = lanes * _STRIP_VECTORS // part_count(op) if lanes > 1 else 1
    if max(height, width) <= _TINY and (not solves or fills_lanes):
        return LinalgSchedule(op, results, lanes if fills_lanes else 1, columns=sides)
    if op.opcode == "getrf":
        return LinalgSchedule(op, results, lanes=lanes, workspace=(height, round_up(width, lanes)))
    fits = order * order * lanes * part_count(op) * working_type(op).bytes <= _MOST_INTERLEAVED_BYTES
    if fills_lanes and lanes > 1 and fits and (sides == 1 or 2 * sides <= lanes):
        strip = 1 if solves else _STRIP_VECTORS
        return LinalgSchedule(op, results, lanes, sides, strip, (order, 1 if solves else round_up(order, strip)))
    if order <= _SMALL:
        return LinalgSchedule(op, results, columns=min(sides, lanes), lanes=min(sides, lanes))
    if not solves:
        strip = min(most, round_up(order, lanes))
        return LinalgSchedule(op, results, lanes=strip, workspace=(order, round_up(order, strip)))
    if sides == 1 or lanes == 1 or 2 * sides < lanes:
        return LinalgSchedule(op, results, lanes=min(lanes, _SMALL), workspace=(1, order))
    strip = min(sides, most)
    return LinalgSchedule(op, results, columns=strip, lanes=strip, workspace=(order, round_up(strip, lanes)))


def emit(plan: KernelPlan, kernel: KernelBuilder) -> None:
    schedule: LinalgSchedule = plan.schedule
    op, groups, count = schedule.op, plan.work.groups, schedule.side_by_side
    cycles = 2 * plan.work.items * part_count(op) ** 2 + op.shape.size / groups
    with kernel.work_groups(groups, cycles) as group:
        workspace = _workspace(kernel, schedule, group)
        with share_of(kernel, group, groups, math.prod(schedule.grid)) as task:
            number, strip = delinearize(task, schedule.grid)
            first = kernel.indices.clamped(number * count, 0, schedule.batch - count)  # the last task overlaps

            def matrices(step: Position) -> Matrices:
                return Matrices(kernel, op, schedule.results, delinearize(first + step, op.dims[:-2]))

            together = matrices(lane(count))
            with interleaved(together, matrices, count) if workspace and count > 1 else nullcontext(together) as view:
                if op.opcode == "triangular_solve":
                    _solve(schedule, solve.System(view), workspace, strip)
                elif workspace:
                    (lu.in_loops if op.opcode == "getrf" else cholesky.in_loops)(view, workspace, schedule.lanes)
                else:
                    (lu.unrolled if op.opcode == "getrf" else cholesky.unrolled)(view)


def _workspace(kernel: KernelBuilder, schedule: LinalgSchedule, group: Expr) -> Workspace | None:
    if schedule.workspace is None:
        return None
    if kernel.temporaries:
        return Workspace(tuple(kernel.temporaries), group)
    return Workspace.on_stack(kernel, schedule.op, schedule.workspace, schedule.side_by_side)


def _solve(schedule: LinalgSchedule, system: solve.System, workspace: Workspace | None, strip: Expr) -> None:
    kernel, columns, lanes = system.matrices.kernel, schedule.columns, schedule.lanes
    first = kernel.indices.clamped(strip * columns, 0, solve.right_hand_sides(schedule.op) - columns)
    if workspace is None:
        solve.unrolled(system, [first + start + lane(lanes) for start in range(0, columns, lanes)])
    elif schedule.side_by_side > 1:
        with kernel.loop(0, columns) as column:
            solve.across_columns(system, workspace, column, 1)
    elif columns == 1:
        solve.down_a_column(system, workspace, first, lanes)
    else:
        solve.across_columns(system, workspace, first, lanes)


EMITTER = Emitter("linalg", plan, emit)
