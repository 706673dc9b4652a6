"""Transposes through workgroup memory, so that both the loads and the stores coalesce."""

from __future__ import annotations

from emitters.gpu.target import THREADS, gpu_of
from emitters.ir.accesses import stride_along
from emitters.ir.building import groups, loop, where
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.reductions import folds
from emitters.ir.schedule import Allocate, Barrier, Compute, Role, Schedule, Storage
from emitters.ir.statement import Statement, Write, stage_loads, statement_of
from emitters.ir.target import Config
from hlo import ops
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import Expr, Index, RuntimeValue, variable
from indexing.reads import identity_index, offset_in

_SIDE = 32
_ROWS = THREADS // _SIDE  # of the square, at a step
_LEAST_SIDE = 8  # an estimate: along a shorter dimension most of a tile's threads would be idle
_MOST_DENSE_STRIDE = 2  # one part of an interleaved complex array still counts as dense
_BANK_BYTES = 4


def plan_transpose(fusion: Fusion, stage: Stage, config: Config) -> Schedule | None:
    """The results are dense along dimension `written`, and the staged reads along `read`. A group takes a square."""
    dims = stage.hero.dims
    long = [d for d, size in enumerate(dims) if size > 1]
    if gpu_of(config).threads < THREADS:
        return None
    if folds(stage.hero) or len(long) < 2 or dims[long[-1]] < _LEAST_SIDE or 0 in dims:
        return None
    own, written = identity_index(dims), long[-1]
    across: dict[int, list[tuple[Instruction, Index]]] = {}
    for array, index in stage_loads(stage):
        offset = offset_in(fusion.stored_shape(array), index)
        looked_up = any(isinstance(atom, RuntimeValue) and atom.variables for atom in offset.atoms())
        if array in fusion.inputs and not looked_up and stride_along(offset, own[written]) >= _LEAST_SIDE:
            for d in long[:-1]:
                if dims[d] >= _LEAST_SIDE and 0 < stride_along(offset, own[d]) <= _MOST_DENSE_STRIDE:
                    across.setdefault(d, []).append((array, index))
    if not across:
        return None
    read = max(across, key=lambda d: len(across[d]))
    staged, room = {}, gpu_of(config).workgroup_bytes
    for array, index in across[read]:
        # A row of the square is one bank longer than it need be, so that a column lies in different banks.
        shape = Shape(array.dtype, (_SIDE, _SIDE + max(1, _BANK_BYTES // array.dtype.bytes)))
        if (room := room - shape.bytes) >= 0:
            staged[ops.elementwise("copy", array)] = shape, (array, index)

    squares = identity_index([-(-n // _SIDE) if d in (read, written) else n for d, n in enumerate(dims)], "square")
    point = tuple(own[d] if d in (read, written) else squares[d] for d in range(len(dims)))
    row, column = variable("row", 0, _ROWS - 1), variable("column", 0, _SIDE - 1)
    step = variable("step", 0, _SIDE // _ROWS - 1)

    def each_element(statement: Statement, role: Role, places: dict[int, Expr]) -> Schedule:
        body: Schedule = (Compute(statement, point),)
        for d, place in places.items():
            body = where(own[d], squares[d] * _SIDE + place, *body)
        return loop(Role.THREAD, row, *loop(Role.THREAD, column, *loop(role, step, *body)), stride=_SIDE)

    copies = tuple(Write(array, index, (copy,), index) for copy, (_, (array, index)) in staged.items())
    body = (
        *each_element(Statement(dims, copies, stage.stored), Role.UNROLL, {written: step * _ROWS + row, read: column}),
        Barrier(),
        *each_element(statement_of(stage), Role.SERIAL, {written: column, read: step * _ROWS + row}),
    )
    slot = own[written] % _SIDE, own[read] % _SIDE
    for copy, (shape, load) in staged.items():
        body = (Allocate(copy, Storage.WORKGROUP, shape, body, slot=slot, read=load),)
    return groups(squares, *body)
