"""The linear algebra emitter: Cholesky and LU factorisations and triangular solves, of batches of matrices."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext

from emitters.heroes.linalg import cholesky, lu, solve
from emitters.heroes.linalg.interleaved import interleaved
from emitters.heroes.linalg.matrices import Matrices, Position, Workspace, part_count, working_type
from emitters.heroes.solo import STACK_BYTES, live_results, sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import allocate, below, counter, groups, share, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive, Repeats, Schedule, Storage
from emitters.ir.target import Config
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr
from indexing.reads import delinearize, identity_index
from indexing.rounding import power_of_two_above, round_up

OPCODES = ("cholesky", "potrf", "getrf", "triangular_solve")

# Estimates. Up to the first size a batch runs one matrix in each lane, and up to the second a matrix is unrolled.
_TINY, _SMALL = 4, 8
_MOST_INTERLEAVED_BYTES = 96 << 10  # of one operand; an estimate
_MOST_ROWS = 6  # of a solve, at once: the code for the diagonal grows with their square
_STRIP_VECTORS = 4  # independent accumulators, to cover the latency of a multiply-add


@frozen
class Tasks:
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


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, OPCODES, "a factorisation or a triangular solve")
    if isinstance(op, Refusal):
        return op
    tasks, parts, dtype = _choose_tasks(op, live_results(fusion), backend.config), part_count(op), working_type(op)
    count, task = tasks.side_by_side, counter("task", math.prod(tasks.grid))
    rows = (*(tasks.workspace or (0, 0)), count)
    shared = parts * math.prod(rows) * dtype.bytes > STACK_BYTES  # then each thread has a slot in the arena
    group = counter("group", min(task.high + 1, backend.config.threads) if shared else task.high + 1)
    arrays = [workspace("matrix", dtype, group.high + 1 if shared else 1, *rows) for _ in range(parts)]
    sources = op.operands if tasks.workspace and count > 1 else ()
    copies = [workspace("interleaved", dtype, 1, *source.dims[-2:], count) for source in sources]
    number, strip = delinearize(task if shared else group, tasks.grid)

    def emit(kernel: KernelBuilder, site: Site) -> None:
        def held(arrays: Sequence[Instruction], slot: Expr = ZERO) -> Workspace:
            return Workspace(tuple(kernel.stored[array] for array in arrays), slot)

        own = held(arrays, site(group) if shared else ZERO) if tasks.workspace else None
        operands = tuple(held(copies[first : first + parts]) for first in range(0, len(copies), parts))
        _emit_task(kernel, tasks, own, operands, site(number), site(strip))

    body: Schedule = (_primitive(tasks, emit, number, strip),)
    if shared:
        schedule = allocate(Storage.ARENA, arrays, *groups([group], *share(task, group, *body)))
    else:
        schedule = groups([group], *allocate(Storage.SCRATCH, [*arrays, *copies] if tasks.workspace else [], *body))
    return KernelPlan(fusion, op, schedule, f"it is a {op.opcode}")


def _primitive(tasks: Tasks, emit: Callable[[KernelBuilder, Site], None], number: Expr, strip: Expr) -> Primitive:
    op, count, order = tasks.op, tasks.side_by_side, tasks.op.operands[0].dims[-1]
    matrix, solves = counter("matrix", count), op.opcode == "triangular_solve"
    batch, inside = delinearize(number * count + matrix, op.dims[:-2]), [below(number * count + matrix, tasks.batch)]
    tile, own = identity_index(op.dims[-2:], "e"), list(identity_index(op.dims[-2:], "e"))
    if solves:
        side = int(op["left_side"])
        tile = (tile[1 - side], counter("side", tasks.columns))
        own[side] = strip * tasks.columns + tile[1]
        inside.append(below(own[side], solve.right_hand_sides(op)))

    def access(value: Instruction, is_strip: bool) -> Access:
        within = own if is_strip else identity_index(value.dims[len(batch) :], "e")
        return Access(value, (*batch, *within), tuple(inside))

    reads = [access(operand, solves and n >= part_count(op)) for n, operand in enumerate(op.operands)]
    steps = count * math.prod(each.high + 1 for each in tile) * order / (count * tasks.lanes)
    name = f"{op.opcode} {'in loops' if tasks.workspace else 'in registers'}" + ", a matrix in each lane" * (count > 1)
    exact = not (tasks.workspace or tasks.batch % count or (solves and solve.right_hand_sides(op) % tasks.columns))
    return Primitive(
        name, emit, (matrix, *tile), reads, [access(result, solves) for result in tasks.results.values()],
        steps * (part_count(op) ** 2 + tasks.lanes * count / order), Repeats.NEVER if exact else Repeats.OVERLAP,
    )  # fmt: skip


def _choose_tasks(op: Instruction, results: Mapping[int, Instruction], config: Config) -> Tasks:
    lanes, (height, width) = config.lanes(working_type(op)), op.dims[-2:]
    solves, order = op.opcode == "triangular_solve", op.operands[0].dims[-1]
    sides, fills_lanes = max(1, solve.right_hand_sides(op)) if solves else 1, math.prod(op.dims[:-2]) >= lanes
    most = lanes * _STRIP_VECTORS // part_count(op) if lanes > 1 else 1
    if max(height, width) <= _TINY and (not solves or fills_lanes):
        return Tasks(op, results, lanes if fills_lanes else 1, columns=sides)
    if op.opcode == "getrf":
        return Tasks(op, results, lanes=lanes, workspace=(height, round_up(width, lanes)))
    fits = order * order * lanes * part_count(op) * working_type(op).bytes <= _MOST_INTERLEAVED_BYTES
    if fills_lanes and lanes > 1 and fits and (sides == 1 or 2 * sides <= lanes):
        strip = 1 if solves else _STRIP_VECTORS
        return Tasks(op, results, lanes, sides, strip, (order, 1) if solves else (round_up(order, strip),) * 2)
    if order <= _SMALL:
        return Tasks(op, results, columns=min(sides, lanes), lanes=min(sides, lanes))
    if not solves:
        strip = min(most, round_up(order, lanes))
        odd = lanes * (strip > lanes)  # a stride that spreads a strip's rows over the cache
        return Tasks(
            op, results, lanes=strip, workspace=(round_up(order, cholesky.PANEL), round_up(order, strip) + odd)
        )
    strip = min(sides, most)
    padded = round_up(strip, lanes) if strip > lanes else power_of_two_above(strip)
    return Tasks(op, results, columns=strip, lanes=strip, workspace=(order, padded))


def _emit_task(
    kernel: KernelBuilder, tasks: Tasks, own: Workspace | None, copies: tuple[Workspace, ...], number: Expr, strip: Expr
) -> None:
    op, count = tasks.op, tasks.side_by_side
    first = kernel.indices.clamped(number * count, 0, tasks.batch - count)

    def matrices(step: Position) -> Matrices:
        return Matrices(kernel, op, tasks.results, delinearize(first + step, op.dims[:-2]))

    together = matrices(lane(count))
    with interleaved(together, matrices, copies, count) if copies else nullcontext(together) as view:
        if op.opcode == "triangular_solve":
            _solve(tasks, solve.TriangularSystem(view), own, strip)
        elif own:
            (lu.in_loops if op.opcode == "getrf" else cholesky.in_loops)(view, own, tasks.lanes)
        else:
            (lu.unrolled if op.opcode == "getrf" else cholesky.unrolled)(view)


def _solve(tasks: Tasks, system: solve.TriangularSystem, workspace: Workspace | None, strip: Expr) -> None:
    kernel, columns, lanes = system.matrices.kernel, tasks.columns, tasks.lanes
    first = kernel.indices.clamped(strip * columns, 0, solve.right_hand_sides(tasks.op) - columns)
    if workspace is None:
        solve.unrolled(system, [first + start + lane(lanes) for start in range(0, columns, lanes)])
        return
    parts, target = part_count(tasks.op), kernel.config.target
    vectors = parts * -(-workspace.columns // kernel.config.lanes(working_type(tasks.op)))
    height = max(1, min(_MOST_ROWS // parts, target.vector_registers // 2 // vectors))
    height = next((rows for rows in range(height, height // 2, -1) if system.size % rows == 0), height)
    if tasks.side_by_side > 1:
        with kernel.loop(0, columns) as column:
            solve.in_blocks(system, workspace, column, 1, height)
    else:
        solve.in_blocks(system, workspace, first, columns, height)


EMITTER = Emitter("linalg", plan)
