"""The sort emitter, for `sort` and `top_k`. Every method is stable, so they all give the same result."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from emitters.heroes.solo import STACK_BYTES, live_results, sole_hero
from emitters.heroes.sort import merge, network, selection
from emitters.heroes.sort.keys import keys_of
from emitters.heroes.sort.network import Bitonic, Exchange
from emitters.heroes.sort.radix import Radix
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
    op = sole_hero(fusion, ("sort", "top_k"), "a sort or a top-k")
    if isinstance(op, Refusal):
        return op
    if op.opcode == "sort" and not elemental.is_lanewise(op["comparator"]):
        return Refusal(f"the comparator of {op.name} holds more than elementwise ops on scalars")
    return KernelPlan(fusion, op, _schedule(Lines(op, live_results(fusion)), backend.config), f"it is a {op.opcode}")


def _schedule(rows: Lines, config: Config) -> Schedule:
    keys, length = keys_of(rows.op), rows.length
    if keys is None:
        cycles: float = length * length.bit_length() * merge.CYCLES_PER_COMPARISON
        method = _Method("merge sort with the comparator itself", partial(merge.sort_row, rows), cycles, 2 * length)
        return _each_row(rows, method, [rows.position_type], config)
    records, lanes = Records.of(rows, keys, stable=False), config.lanes(U32)
    many = rows.count >= lanes > 1 and len(records.bits) == 1
    if length <= (_SHORT_ROW_OF_MANY if many else _SHORT_ROW):
        return _side_by_side(Exchange.of(records, config), max(1, min(lanes, rows.count)))
    if selection.capacity(rows.kept) <= min(length // _SELECTED_SHARE, _MOST_CANDIDATES):
        best = Bitonic.of(records, selection.capacity(rows.kept), config)
        cycles = (length // best.size).bit_length() * (best.cycles + 10 * best.size) + length / 4
        method = _Method("select the best few", partial(selection.select_row, best), cycles, best.size)
        return _each_row(rows, method, records.dtypes, config)
    bitonic, radix = Bitonic.of(records, length, config), Radix(Records.of(rows, keys, stable=True))
    if bitonic.cycles <= radix.cycles and bitonic.size * records.bytes <= STACK_BYTES:
        method = _Method(
            "bitonic network", partial(network.sort_row, bitonic), bitonic.cycles + 3 * length, bitonic.size
        )
        return _each_row(rows, method, records.dtypes, config)
    chunks = min(config.threads // max(1, rows.count), length // _CHUNK, _MOST_CHUNKS) if config.threaded else 1
    if chunks > 1:
        return radix.in_chunks(chunks, lanes)
    return _each_row(
        rows, _Method("radix sort", radix.sort_row, radix.cycles, 2 * length), radix.records.dtypes, config
    )


class _Method(NamedTuple):
    """Sorts one row in `cycles`, with a table of `size` records."""

    name: str
    sort_row: Callable[[KernelBuilder, Table, Expr], None]
    cycles: float
    size: int


def _each_row(rows: Lines, method: _Method, words: Sequence[DType], config: Config) -> Schedule:
    """A table that is too large for scratch lies in the arena, and rows then take turns in one for each thread."""
    row, shared = counter("row", rows.count), method.size * sum(word.bytes for word in words) > STACK_BYTES
    slot = counter("slot", min(rows.count, config.threads) if shared else 1)
    arrays = [workspace("records", word, (slot.high + 1) * method.size) for word in words]

    def emit(kernel: KernelBuilder, site: Site) -> None:
        method.sort_row(kernel, Table.of(kernel, arrays, site(slot) * method.size), site(row))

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
