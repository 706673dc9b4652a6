"""Bitonic sorts of rows of records: in a thread's registers, in workgroup memory, and then through global memory.

Every comparison puts the lesser record first, because each merge starts by mirroring its upper half. So padding, which
is the greatest record, never moves, and a row needs no room for it. A thread takes 8 records through three rounds at a
time. Whatever the comparisons say, a row ends up as a permutation of itself.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import ClassVar, NamedTuple

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.target import GpuTarget
from emitters.gpu.teams import Team, Teams
from emitters.heroes.solo import position
from emitters.heroes.sort.network import comparators
from emitters.heroes.sort.records import Record
from emitters.ir.building import allocate, below, counter, in_turn, workspace
from emitters.ir.schedule import Access, Primitive, Schedule, Storage
from emitters.values.builder import Value
from emitters.values.site import Site
from hlo.dtypes import S32, DType
from hlo.ir import Instruction
from indexing.expr import Constraint, Expr, constant
from indexing.rounding import power_of_two_above

_ROUNDS, _HELD = 3, 8
# Estimates.
LONGEST_IN_THREAD = 16
_MOST_MEMBERS = 512
_LEAST_HEAT, _HEAT_PER_WINNER = 512, 16  # records that compete for the best k of a long row

Pairs = Iterable[tuple[int, int]]
_CLEAN = [(low, low + gap) for gap in (4, 2, 1) for low in range(_HELD) if not low & gap]
_MIRROR = [(low, _HELD - 1 - low) for low in range(_HELD // 2)] + _CLEAN[_HELD // 2 :]


class Order(NamedTuple):
    """`ordered(kernel, row, first, second)` gives the lesser record and the greater. All ones is the greatest."""

    words: tuple[DType, ...]
    ordered: Callable[[GpuKernel, Expr, Record, Record], tuple[Record, Record]]


class RecordSource(NamedTuple):
    """Rows of `length` records. `accesses(row, step, *where)` are the reads of `load(kernel, row, step)`."""

    length: int
    load: Callable[[GpuKernel, Expr, Expr], Record]
    accesses: Callable[..., list[Access]]


class Sink(NamedTuple):
    """Where the first `length` records of each row go."""

    length: int
    store: Callable[[GpuKernel, Expr, Expr, Record], None]
    accesses: Callable[..., list[Access]]


@dataclass(frozen=True)
class ArenaTable:
    """Rows of records in the arena, with an array for each word."""

    arrays: tuple[Instruction, ...]

    @staticmethod
    def of(words: Sequence[DType], rows: int, length: int) -> ArenaTable:
        return ArenaTable(tuple(workspace("records", word, rows, length) for word in words))

    @property
    def source(self) -> RecordSource:
        return RecordSource(self.arrays[0].dims[1], self.load, self.accesses)

    @property
    def sink(self) -> Sink:
        return Sink(self.arrays[0].dims[1], self.store, self.accesses)

    def load(self, kernel: GpuKernel, row: Expr, step: Expr) -> Record:
        return [(kernel.outputs | kernel.stored)[array].load((row, step)) for array in self.arrays]

    def store(self, kernel: GpuKernel, row: Expr, step: Expr, record: Record) -> None:
        for array, word in zip(self.arrays, record, strict=True):
            kernel.outputs[array].store((row, step), word)

    def accesses(self, row: Expr, step: Expr, *where: Constraint) -> list[Access]:
        return [Access(array, (row, step), where) for array in self.arrays]


@dataclass(frozen=True)
class Sorter:
    gpu: GpuTarget
    order: Order
    rows: int

    LONGEST: ClassVar[int] = 1 << 30  # positions are computed in 32 bits

    @property
    def capacity(self) -> int:
        """The most records that one team sorts."""
        size = _HELD * min(_MOST_MEMBERS, self.gpu.max_threads)
        while size > 2 * _HELD and self._bytes(size) > self.gpu.roomy_bytes:
            size //= 2
        return size

    def schedule(self, source: RecordSource, sink: Sink) -> Schedule:
        length, kept, capacity = source.length, sink.length, self.capacity
        if length <= LONGEST_IN_THREAD:
            return self._in_threads(source, sink)
        heat = min(capacity, max(_LEAST_HEAT, power_of_two_above(_HEAT_PER_WINNER * kept)))
        if 4 * kept <= heat and length > min(capacity, 4 * heat):  # only the best of each heat go on
            winners = ArenaTable.of(self.order.words, self.rows, length // heat * kept + min(kept, length % heat))
            phases = self._in_groups(source, winners.sink, heat, kept), self.schedule(winners.source, sink)
            return allocate(Storage.ARENA, winners.arrays, *in_turn(*phases))
        if length <= capacity:
            return self._in_groups(source, sink, size := power_of_two_above(length), min(size, kept))
        table, bits = ArenaTable.of(self.order.words, self.rows, length), capacity.bit_length() - 1
        steps, levels = [self._in_groups(source, table.sink, capacity, capacity)], (length - 1).bit_length()
        for level in range(bits + 1, levels + 1):
            lows = range(level - _ROUNDS, bits - _ROUNDS, -_ROUNDS)
            steps += [self._across_groups(table, low, mirror=low == lows[0]) for low in lows]
            last = sink if level == levels else table.sink
            steps.append(self._in_groups(table.source, last, capacity, capacity, merging=True))
        return allocate(Storage.ARENA, table.arrays, *in_turn(*steps))

    def _bytes(self, size: int) -> int:
        return _padded(size) * sum(word.bytes for word in self.order.words)

    def _run(self, kernel: GpuKernel, row: Expr, held: list[Record], pairs: Pairs) -> list[Record]:
        for low, high in pairs:
            held[low], held[high] = self.order.ordered(kernel, row, held[low], held[high])
        return held

    def _in_threads(self, source: RecordSource, sink: Sink) -> Schedule:
        teams = Teams.of(self.gpu, self.rows)

        def emit(kernel: GpuKernel, site: Site) -> None:
            with Team(teams, kernel, site).storing() as row:
                held = [source.load(kernel, row, constant(step)) for step in range(source.length)]
                for rank, record in enumerate(self._run(kernel, row, held, comparators(len(held)))[: sink.length]):
                    sink.store(kernel, row, constant(rank), record)

        step, rank = counter("position", source.length), counter("rank", sink.length)
        accesses = source.accesses(teams.task, step, teams.is_real), sink.accesses(teams.task, rank, teams.is_real)
        return teams.schedule(Primitive("sorting network in registers", emit, (step,), *accesses, 4 * source.length))

    def _in_groups(self, source: RecordSource, sink: Sink, size: int, kept: int, merging: bool = False) -> Schedule:
        """Sort each chunk of `size` records, and pass on its first `kept`. If `merging`, the chunks are bitonic."""
        chunks, bits = (
            -(-(min(source.length, sink.length) if merging else source.length) // size),
            size.bit_length() - 1,
        )
        teams = Teams.of(self.gpu, self.rows * chunks, size // _HELD, self._bytes(size))
        shared = [workspace("records", word, teams.slots, _padded(size)) for word in self.order.words]
        assert teams.members == size // _HELD

        def emit(kernel: GpuKernel, site: Site) -> None:
            team = Team(teams, kernel, site)
            row, chunk, member = team.task // chunks, team.task % chunks, kernel.indices.value(team.member).to(S32)
            buffers, run = [kernel.stored[array] for array in shared], partial(self._run, kernel, row)

            def place(at: Value) -> tuple[Expr, Expr]:
                return team.slot, position(kernel, at + (at >> _ROUNDS), _padded(size))

            def put(places: Sequence[Value], held: Sequence[Record]) -> None:
                for at, record in zip(map(place, places), held, strict=True):
                    for buffer, word in zip(buffers, record, strict=True):
                        buffer.store(at, word)
                kernel.barrier()

            def get(at: Value) -> Record:
                index = place(at)
                return [buffer.load(index) for buffer in buffers]

            def three_rounds(low: Value, mirror: bool) -> None:
                places = _places(member, low, mirror)
                put(places, run([*map(get, places)], _MIRROR if mirror else _CLEAN))

            def clean_below(bit: Value) -> None:
                """The last step may repeat rounds, which then change nothing."""
                with kernel.loop(0, -(-(bits - _ROUNDS) // _ROUNDS)) as step:
                    top = bit - kernel.indices.value(step).to(S32) * _ROUNDS
                    with kernel.builder.when(top > 0):
                        three_rounds((top - _ROUNDS).max(0), mirror=False)

            firsts = (chunk * size + number * teams.members + team.member for number in range(_HELD))
            held = [_padded_load(kernel, source, row, first) for first in firsts]
            if merging:
                put(_places(member, member.like(bits - _ROUNDS), False), run(held, _CLEAN))
                clean_below(member.like(bits - _ROUNDS))
            else:
                put(_places(member, member.like(0), False), run(held, comparators(_HELD)))
                with kernel.loop(1, bits - _ROUNDS + 1) as low:
                    three_rounds(bit := kernel.indices.value(low).to(S32), mirror=True)
                    clean_below(bit)
            with team.storing(), team.each(kept) as rank, kernel.within(chunk * kept + rank, sink.length) as step:
                sink.store(kernel, row, step, get(kernel.indices.value(rank).to(S32)))

        row, chunk = teams.task // chunks, teams.task % chunks
        (given, real), (rank, wanted) = teams.spread(size), teams.spread(kept)
        reads = source.accesses(row, chunk * size + given, *real, below(chunk * size + given, source.length))
        writes = sink.accesses(row, chunk * kept + rank, *wanted, below(chunk * kept + rank, sink.length))
        name = f"bitonic {'merge' if merging else 'sort'} of {size} records in workgroup memory"
        cycles = 4 * _HELD * (bits if merging else bits * (bits + 1) // 2)
        return teams.schedule(Primitive(name, emit, (counter("record", _HELD),), reads, writes, cycles), shared)

    def _across_groups(self, table: ArenaTable, low: int, mirror: bool) -> Schedule:
        """The three rounds from bit `low` of the position up, in place."""
        source = table.source
        threads = -(-source.length // (_HELD << low)) << low
        teams = Teams.of(self.gpu, self.rows * threads)

        def emit(kernel: GpuKernel, site: Site) -> None:
            with Team(teams, kernel, site).storing() as task:
                row, number = task // threads, kernel.indices.value(task % threads).to(S32)
                places = [position(kernel, at, _HELD * threads) for at in _places(number, number.like(low), mirror)]
                held = [_padded_load(kernel, source, row, at) for at in places]
                for at, record in zip(places, self._run(kernel, row, held, _MIRROR if mirror else _CLEAN), strict=True):
                    with kernel.within(at, source.length) as step:
                        table.store(kernel, row, step, record)

        record, number, gap = counter("record", _HELD), teams.task % threads, 1 << low
        step = (number // gap * _HELD + record) * gap + number % gap  # but for the mirroring
        accesses = table.accesses(teams.task // threads, step, teams.is_real, below(step, source.length))
        name = f"bitonic rounds between records {gap} or more apart"
        return teams.schedule(Primitive(name, emit, (record,), accesses, accesses, 4 * _HELD * _ROUNDS))


def _padded(size: int) -> int:
    """With a gap after each 8 records, threads that take 8 neighbours use different banks."""
    return size + size // _HELD


def _places(thread: Value, low: Value, mirror: bool) -> list[Value]:
    """The positions that differ in the three bits from `low` up. With `mirror`, the upper half counts backwards."""
    mask = (thread.like(1) << low) - 1
    high, rest = (thread & ~mask) << _ROUNDS, thread & mask
    halves = high | rest, high | (rest ^ mask if mirror else rest)
    return [halves[number >= _HELD // 2] | thread.like(number) << low for number in range(_HELD)]


def _padded_load(kernel: GpuKernel, source: RecordSource, row: Expr, step: Expr) -> Record:
    record = source.load(kernel, row, kernel.indices.clamped(step, 0, source.length - 1))
    if step.high < source.length:
        return record
    inside = kernel.indices.holds([below(step, source.length)])
    return [inside.select(word, word.dtype.integer_range[1]) for word in record]
