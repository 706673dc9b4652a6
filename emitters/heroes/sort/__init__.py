"""The sort emitter, for `sort` and `top_k`. Every method is stable, so they all give the same result."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum

from emitters.heroes.solo import STACK_BYTES, flat, live_results, share_of, sole_hero
from emitters.heroes.sort import merge, network, selection
from emitters.heroes.sort.keys import keys_of
from emitters.heroes.sort.network import Bitonic, Exchange
from emitters.heroes.sort.radix import Radix
from emitters.heroes.sort.records import Records, Rows, Table
from emitters.ir.fusion import Fusion
from emitters.ir.plan import Emitter, KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.values import elemental
from emitters.values.kernel import KernelBuilder
from hlo.dtypes import U32, DType
from hlo.shape import Shape
from indexing.expr import Expr
from indexing.rounding import power_of_two_above
from indexing.work import WorkDimensions

_SHORT_ROW, _SHORT_ROW_OF_MANY = 8, 32  # rows that get a network of their exact length, unrolled
_CHUNK = 1 << 15  # the fewest elements of a row that are worth a thread; an estimate
_SELECTED_SHARE = 4  # a row must be this many times longer than the candidates that are held
_MOST_CANDIDATES = 1 << 13


class Method(Enum):
    SIDE_BY_SIDE = "a network with one row in each lane"
    BITONIC = "a network along each row"
    SELECTION = "a scan for the best few"
    RADIX = "radix sort of each row"
    CHUNKED_RADIX = "radix sort with several threads to a row"
    MERGE = "merge sort with the comparator itself"


@dataclass(frozen=True)
class SortSchedule:
    """A work group takes `lanes` rows, or one of a row's `chunks`, or the rows that take turns in one of `slots`."""

    method: Method
    rows: Rows
    records: Records | None = None
    lanes: int = 1
    chunks: int = 1
    slots: int = 0

    @property
    def groups(self) -> int:
        return self.slots or -(-self.rows.count // self.lanes) * self.chunks

    @property
    def words(self) -> list[DType]:
        return self.records.dtypes if self.records else [self.rows.position_type]

    @property
    def workspace_bytes(self) -> int:
        held = {
            Method.SELECTION: selection.capacity(self.rows.kept),
            Method.BITONIC: power_of_two_above(self.rows.length),
        }.get(self.method, 2 * self.rows.length)
        return held * self.lanes * sum(dtype.bytes for dtype in self.words)


def plan(fusion: Fusion, config: Config) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("sort", "top_k"), "a sort or a top-k")
    if isinstance(op, Refusal):
        return op
    if op.opcode == "sort" and not elemental.is_lanewise(op["comparator"]):
        return Refusal(f"the comparator of {op.name} holds more than elementwise ops on scalars")
    schedule = _schedule(Rows(op, live_results(fusion)), config)
    rows, temporaries = schedule.rows, list[Shape]()
    if schedule.records and schedule.chunks > 1:
        radix = Radix(schedule.records)
        temporaries = [flat(dtype, 2 * rows.length * rows.count) for dtype in schedule.words]
        temporaries.append(flat(radix.counter, schedule.groups * radix.buckets))
    elif schedule.method in (Method.RADIX, Method.MERGE) and schedule.workspace_bytes > STACK_BYTES:
        schedule = replace(schedule, slots=min(rows.count, config.threads))
        temporaries = [flat(dtype, 2 * rows.length * schedule.slots) for dtype in schedule.words]
    items = rows.count * rows.length * rows.length.bit_length() // max(1, schedule.groups * schedule.lanes)
    work = WorkDimensions(schedule.groups, items, (schedule.lanes,))
    scratch = 0 if temporaries else schedule.workspace_bytes
    return KernelPlan(fusion, op, work, schedule, temporaries=tuple(temporaries), scratch_bytes=scratch)


def _schedule(rows: Rows, config: Config) -> SortSchedule:
    keys = keys_of(rows.op)
    if keys is None:
        return SortSchedule(Method.MERGE, rows)
    records, lanes = Records.of(rows, keys, stable=False), config.lanes(U32)
    many = rows.count >= lanes > 1 and len(records.bits) == 1
    if rows.length <= (_SHORT_ROW_OF_MANY if many else _SHORT_ROW):
        return SortSchedule(Method.SIDE_BY_SIDE, rows, records, lanes=max(1, min(lanes, rows.count)))
    if selection.capacity(rows.kept) <= min(rows.length // _SELECTED_SHARE, _MOST_CANDIDATES):
        return SortSchedule(Method.SELECTION, rows, records)
    bitonic, radix = Bitonic.of(records, rows.length, config), Radix(Records.of(rows, keys, stable=True))
    if bitonic.cycles <= radix.cycles and bitonic.size * records.bytes <= STACK_BYTES:
        return SortSchedule(Method.BITONIC, rows, records)
    records = radix.records
    chunks = min(config.threads // max(1, rows.count), rows.length // _CHUNK) if config.threaded else 1
    if chunks > 1:
        return SortSchedule(Method.CHUNKED_RADIX, rows, records, chunks=chunks)
    return SortSchedule(Method.RADIX, rows, records)


def emit(plan: KernelPlan, kernel: KernelBuilder) -> None:
    schedule: SortSchedule = plan.schedule
    rows, records, config = schedule.rows, schedule.records, kernel.config
    if records is None or schedule.method is Method.RADIX:
        _emit_in_two_tables(schedule, kernel)
    elif schedule.method is Method.CHUNKED_RADIX:
        Radix(records).sort_in_chunks(kernel, schedule.chunks)
    elif schedule.method is Method.SIDE_BY_SIDE:
        with kernel.work_groups(schedule.groups, rows.length * (8 + 3 * schedule.lanes)) as group:
            first = kernel.indices.clamped(group * schedule.lanes, 0, rows.count - schedule.lanes)  # the last overlaps
            network.sort_side_by_side(kernel, Exchange.of(records, config), first, schedule.lanes)
    elif schedule.method is Method.BITONIC:
        bitonic = Bitonic.of(records, rows.length, config)
        with kernel.work_groups(rows.count, bitonic.cycles + 3 * rows.length) as row:
            network.sort_row(kernel, bitonic, row)
    else:
        bitonic = Bitonic.of(records, selection.capacity(rows.kept), config)
        sorts = (rows.length // bitonic.size).bit_length()
        with kernel.work_groups(rows.count, sorts * (bitonic.cycles + 10 * bitonic.size) + rows.length / 4) as row:
            selection.select_row(kernel, bitonic, row)


def _emit_in_two_tables(schedule: SortSchedule, kernel: KernelBuilder) -> None:
    """The methods that move records to and fro between two halves of a workspace."""
    rows, radix = schedule.rows, Radix(schedule.records) if schedule.records else None
    cycles = radix.cycles if radix else rows.length * rows.length.bit_length() * merge.CYCLES_PER_COMPARISON

    def table(group: Expr) -> Table:
        if not schedule.slots:
            return Table.on_stack(kernel, schedule.words, 2 * rows.length)
        memories = tuple(buffer.memory for buffer in kernel.temporaries)
        return Table(memories, kernel.indices.value(group * (2 * rows.length)))

    with kernel.work_groups(schedule.groups, cycles * rows.count / schedule.groups) as group:
        workspace = table(group)
        with share_of(kernel, group, schedule.groups, rows.count) as row:
            if radix:
                radix.sort_row(kernel, workspace, row)
            else:
                merge.sort_row(kernel, rows, workspace, row)


EMITTER = Emitter("sort", plan, emit)
