"""The sort emitter, for `sort`, `ranks` and `top_k`. Every method is stable, so they all give the same result."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from emitters.heroes.solo import STACK_BYTES, live_results, sole_hero
from emitters.heroes.sort import merge, network, selection
from emitters.heroes.sort.keys import keys_of
from emitters.heroes.sort.network import Bitonic, Exchange
from emitters.heroes.sort.radix import Radix
from emitters.heroes.sort.ranks import Ranks
from emitters.heroes.sort.records import Lines, Records, Table
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import allocate, below, counter, groups, share, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Primitive, Repeats, Schedule, Storage
from emitters.ir.target import Config
from emitters.values import elemental
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.dtypes import U32, DType
from indexing.expr import Expr

_SHORT_ROW, _SHORT_ROW_OF_MANY = 8, 32  # rows that get a network of their exact length, unrolled
_CHUNK = 1 << 15  # the fewest elements of a row that are worth a thread; an estimate
_MOST_CHUNKS = 64  # each sums the counts of all the others, and with 128 that took longer than the sort
_SELECTED_SHARE = 4  # a row must be this many times longer than the candidates that are held
_MOST_CANDIDATES = 1 << 13


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("sort", "ranks", "top_k"), "a sort or a top-k")
    if isinstance(op, Refusal):
        return op
    if op.opcode == "sort" and not elemental.is_lanewise(op["comparator"]):
        return Refusal(f"the comparator of {op.name} holds more than elementwise ops on scalars")
    return KernelPlan(fusion, op, _schedule(Lines(op, live_results(fusion)), backend.config), f"it is a {op.opcode}")


def _schedule(rows: Lines, config: Config) -> Schedule:
    keys, length = keys_of(rows.op), rows.length
    if keys is None:
        cycles: float = length * length.bit_length() * merge.CYCLES_PER_COMPARISON
        table = _Room([rows.position_type], 2 * length)
        name = "merge sort with the comparator itself"
        return _each_row(rows, _Method(name, partial(merge.sort_row, rows), cycles, [table]), config)
    records, lanes = Records.of(rows, keys, stable=False), config.lanes(U32)
    many = rows.count >= lanes > 1 and len(records.bits) == 1
    if length <= (_SHORT_ROW_OF_MANY if many else _SHORT_ROW):
        return _side_by_side(Exchange.of(records, config), max(1, min(lanes, rows.count)))
    sorter, chunks = _sorter(records, length, config), 1
    if isinstance(sorter, Radix) and config.threaded:
        chunks = max(1, min(config.threads // max(1, rows.count), length // _CHUNK, _MOST_CHUNKS))
    whole = _sorting(sorter)
    best = min(_selections(records, config), key=lambda method: method.cycles, default=whole)
    if best.cycles < whole.cycles / chunks:
        return _each_row(rows, best, config)
    return (
        sorter.in_chunks(chunks, lanes) if isinstance(sorter, Radix) and chunks > 1 else _each_row(rows, whole, config)
    )


class _Room(NamedTuple):
    """For a table of `size` records."""

    words: Sequence[DType]
    size: int


class _Method(NamedTuple):
    """`sort_row` takes the kernel, the first table, the row, and any other tables."""

    name: str
    sort_row: Callable[..., None]
    cycles: float
    tables: Sequence[_Room]


def _sorter(records: Records, length: int, config: Config) -> Bitonic | Radix:
    bitonic = Bitonic.of(records, length, config)
    radix = Radix(Records.of(records.rows, records.keys, stable=True), length)
    return bitonic if bitonic.cycles <= radix.cycles and bitonic.size * records.bytes <= STACK_BYTES else radix


def _sorting(sorter: Bitonic | Radix) -> _Method:
    records, rows = sorter.records, sorter.records.rows

    def sort_row(kernel: KernelBuilder, table: Table, row: Expr) -> None:
        records.fill(kernel, table, row, rows.length)
        sorter.finish(kernel, table, row, rows.first)

    name, writing = ("bitonic network", 3 * rows.kept) if isinstance(sorter, Bitonic) else ("radix sort", 0)
    return _Method(name, sort_row, sorter.cycles + writing, [_Room(records.dtypes, sorter.size)])


def _selections(records: Records, config: Config) -> Iterator[_Method]:
    """The methods that sort less than the whole row."""
    rows, held = records.rows, selection.capacity(records.rows.needed)
    if len(records.keys) > 1:
        return
    if held <= min(rows.length // _SELECTED_SHARE, _MOST_CANDIDATES):
        best = Bitonic.of(records, held, config)
        sorts = 2 + math.log(rows.length / held) * rows.needed / (held - rows.needed)  # for a row in random order
        cycles = sorts * (best.cycles + 5 * held) + rows.length / 4
        yield _Method("select the best few", partial(selection.select_row, best), cycles, [_Room(records.dtypes, held)])
    if rows.kept < rows.length and config.lanes(U32) > 1:
        ranks = Ranks(_sorter(records, rows.kept, config), config)
        tables = [_Room(ranks.records.dtypes, ranks.sorter.size + selection.STEP), _Room([ranks.word], ranks.room)]
        yield _Method("select a run of ranks", ranks.sort_row, ranks.cycles + 3 * rows.kept, tables)


def _each_row(rows: Lines, method: _Method, config: Config) -> Schedule:
    """Tables that are too large for scratch lie in the arena, and rows then take turns in those of each thread."""
    row = counter("row", rows.count)
    shared = sum(size * word.bytes for words, size in method.tables for word in words) > STACK_BYTES
    slot = counter("slot", min(rows.count, config.threads) if shared else 1)
    own = [[workspace("records", word, (slot.high + 1) * size) for word in words] for words, size in method.tables]
    arrays = [array for each in own for array in each]

    def emit(kernel: KernelBuilder, site: Site) -> None:
        first, *others = (
            Table.of(kernel, x, site(slot) * room.size) for x, room in zip(own, method.tables, strict=True)
        )
        method.sort_row(kernel, first, site(row), *others)

    step = counter("position", rows.length)
    core = Primitive(method.name, emit, (step,), rows.reads(row, step), rows.writes(row), method.cycles)
    if shared:
        return allocate(Storage.ARENA, arrays, *groups([slot], *share(row, slot, core)))
    return groups([row], *allocate(Storage.SCRATCH, arrays, core))


def _side_by_side(exchange: Exchange, lanes: int) -> Schedule:
    rows = exchange.records.rows
    group, own, step = (
        counter("group", -(-rows.count // lanes)),
        counter("row", lanes),
        counter("position", rows.length),
    )
    arrays = [workspace("records", word, rows.length * lanes) for word in exchange.records.dtypes]

    def emit(kernel: KernelBuilder, site: Site) -> None:
        first = kernel.indices.clamped(site(group) * lanes, 0, rows.count - lanes)
        network.sort_side_by_side(kernel, exchange, Table.of(kernel, arrays), first, lanes)

    row, inside = group * lanes + own, below(group * lanes + own, rows.count)
    core = Primitive(
        "sorting network with a row in each lane", emit, (own, step), rows.reads(row, step, inside),
        rows.writes(row, None, inside), rows.length * (8 + 3 * lanes),
        Repeats.OVERLAP if rows.count % lanes else Repeats.NEVER,
    )  # fmt: skip
    return groups([group], *allocate(Storage.SCRATCH, arrays, core))


EMITTER = Emitter("sort", plan)
