"""The sparse emitter: a matrix in compressed rows (CSR) times a dense one, row by row.

Offsets and columns that are out of range are clamped, so that no input reads outside an array.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from emitters.heroes.solo import position, sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import counter, groups, share
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Loop, Primitive
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.number import multiply_add
from emitters.values.site import Site
from hlo import dtypes
from hlo.ir import Instruction
from indexing.expr import Expr, constant
from indexing.reads import identity_index
from indexing.rounding import power_of_two_above

_STRIP_VECTORS = 4  # of a row of the result, which stay in registers
_RUN = 4  # entries that are summed apart, so that they do not wait for the row's total
_GROUP_CYCLES, _MOST_GROUPS = 8000, 256
_ROW_CYCLES, _ENTRY_CYCLES = 15, 1.5  # a row's length is seldom predicted


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("csr_dot",), "a sparse product")
    if isinstance(op, Refusal):
        return op
    (rows, columns), lanes = op.dims, backend.config.lanes(op.dtype)
    cycles = _ROW_CYCLES + _ENTRY_CYCLES * op.operands[0].shape.size / rows * -(-columns // lanes)
    group = counter("group", max(1, min(rows, _MOST_GROUPS, int(rows * cycles / _GROUP_CYCLES))))
    row, column = counter("row", rows), counter("column", columns)
    reads = [Access(operand, identity_index(operand.dims, "e")) for operand in op.operands]
    emit = partial(_emit, op, row, _STRIP_VECTORS * lanes)
    leaf = Primitive("sum a row's entries", emit, (column,), reads, [Access(op, (row, column))], cycles)
    (grid,) = groups([group], *share(row, group, leaf))
    assert isinstance(grid, Loop)
    return KernelPlan(fusion, op, (replace(grid, uneven=True),), "it is a sparse product")


def _emit(op: Instruction, counter: Expr, widest: int, kernel: KernelBuilder, site: Site) -> None:
    (values, offsets, columns, dense), row, builder = op.operands, site(counter), kernel.builder
    entries, unsigned = values.shape.size, dtypes.unsigned(offsets.dtype.bits)

    def clamped(array: Instruction, at: Expr, most: int) -> Value:
        return builder.index(kernel.value(array, (at,)).to(unsigned).min(min(most, unsigned.integer_range[1])))

    start = clamped(offsets, row, entries)
    stop = clamped(offsets, row + 1, entries).max(start)
    middle = stop - (stop - start & _RUN - 1)

    def strip(left: Expr, width: int) -> None:
        lanes = power_of_two_above(width)

        def factors(entry: Value) -> tuple[Value, Value]:
            at = position(kernel, entry, entries)
            source = position(kernel, clamped(columns, at, dense.dims[0] - 1), dense.dims[0])
            return kernel.value(values, (at,)), kernel.value(dense, (source, left + lane(width))).splat(width).widened(
                lanes
            )

        def add(entry: Value, total: Value) -> Value:
            a, b = factors(entry)
            return multiply_add(a, b, total) if op.dtype.is_float else a * b + total

        def add_run(entry: Value, total: list[Value]) -> list[Value]:
            run = Value.__mul__(*factors(entry))
            for step in range(1, _RUN):
                run = add(entry + step, run)
            return [total[0] + run]

        total = builder.fold(start, middle, _RUN, [builder.constant(0, op.dtype, lanes)], add_run)
        total = builder.fold(middle, stop, 1, total, lambda entry, total: [add(entry, total[0])])
        kernel.outputs[op].store((row, left + lane(width)), total[0].shuffle(range(width)))

    whole, rest = divmod(op.dims[1], widest)
    if whole:
        with kernel.loop(0, whole) as number:
            strip(number * widest, widest)
    if rest:
        strip(constant(whole * widest), rest)


EMITTER = Emitter("sparse", plan)
