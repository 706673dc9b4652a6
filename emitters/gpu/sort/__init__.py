"""The sort emitter of a GPU, for `sort` and `top_k`. Its records are the CPU's, so it gives the same result."""

from __future__ import annotations

from dataclasses import dataclass

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.sort.bitonic import Order, RecordSource, Sink, Sorter
from emitters.gpu.target import gpu_of
from emitters.heroes.solo import live_results, position, sole_hero
from emitters.heroes.sort.keys import keys_of
from emitters.heroes.sort.network import Exchange
from emitters.heroes.sort.records import Lines, Record, Records
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.values import elemental
from hlo.dtypes import S32, U32
from indexing.expr import Expr


@dataclass(frozen=True)
class _Comparator:
    """Orders positions by the op's own comparator, and by themselves where that finds a tie."""

    rows: Lines

    def pack(self, kernel: GpuKernel, row: Expr, step: Expr) -> Record:
        return [kernel.indices.value(step).to(U32)]

    def unpack(self, kernel: GpuKernel, row: Expr, step: Expr, record: Record) -> None:
        self.rows.move(kernel, row, step, record[0].to(S32))

    def ordered(self, kernel: GpuKernel, row: Expr, first: Record, second: Record) -> tuple[Record, Record]:
        rows, (a,), (b,) = self.rows, first, second
        x, y = (rows.elements(kernel, row, position(kernel, at.min(rows.length - 1), rows.length)) for at in (a, b))
        before, after = (
            elemental.call(rows.op["comparator"], [value for pair in zip(*sides, strict=True) for value in pair])[0]
            for sides in ((x, y), (y, x))
        )
        stays = ((before ^ after) & (a.max(b) < rows.length)).select(before, a < b)  # padding comes last
        return [stays.select(a, b)], [stays.select(b, a)]


def by_words(records: Records) -> Order:
    exchange = Exchange(records, as_floats=False)
    return Order(tuple(records.dtypes), lambda _, __, first, second: exchange.ordered(first, second))


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("sort", "top_k"), "a sort or a top-k")
    if isinstance(op, Refusal):
        return op
    if op.opcode == "sort" and not elemental.is_lanewise(op["comparator"]):
        return Refusal(f"the comparator of {op.name} holds more than elementwise ops on scalars")
    rows, keys = Lines(op, live_results(fusion)), keys_of(op)
    if rows.length >= Sorter.LONGEST:
        return Refusal(f"the rows of {op.name} have {Sorter.LONGEST:,} elements or more")
    if not op.shape.size:
        return KernelPlan(fusion, op, (), f"{op.name} has no elements")
    form = Records.of(rows, keys, stable=False) if keys else _Comparator(rows)
    order = by_words(form) if isinstance(form, Records) else Order((U32,), form.ordered)
    sorter = Sorter(gpu_of(backend.config), order, rows.count)
    schedule = sorter.schedule(
        RecordSource(rows.length, form.pack, rows.reads), Sink(rows.kept, form.unpack, rows.writes)
    )
    return KernelPlan(fusion, op, schedule, "it is a sort" if op.opcode == "sort" else "it is a top-k")


EMITTER = Emitter("sort", plan)
