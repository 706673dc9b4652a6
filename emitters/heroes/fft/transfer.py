"""Moving signals between a `dft`'s arrays and a workspace that holds one signal in each lane."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from emitters.heroes.fft.passes import Ahead, shared_transpose
from emitters.heroes.solo import index_along
from emitters.values import shuffles
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane, lanes_of
from emitters.values.kernel import KernelBuilder
from emitters.values.number import Number
from hlo.fourier import SignalArray
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import Expr, Index

_LEAST_SHARED_LANES = 8  # a smaller square is too little work for a call


@frozen
class Signals:
    """A vector for each sample, in slots from offset `first`. Point j of a complex signal takes slots 2j and 2j + 1."""

    kernel: KernelBuilder
    memory: Memory
    first: Expr
    lanes: int

    def offset(self, slot: Expr | int) -> Value:
        return self.kernel.indices.value(self.first + slot * self.lanes)

    def load_slot(self, slot: Expr) -> Value:
        return self.memory.load(self.offset(slot), self.lanes)

    def store_slot(self, slot: Expr, value: Value) -> None:
        self.memory.store(self.offset(slot), value.splat(self.lanes))

    def load(self, point: Expr, parts: int = 2) -> Number:
        return Number(self.load_slot(point * parts + part) for part in range(parts))

    def store(self, point: Expr, number: Number) -> None:
        for part, value in enumerate(number.parts):
            self.store_slot(point * len(number.parts) + part, value)


def is_tiled(side: SignalArray, lanes: int) -> bool:
    """Whether each signal is contiguous, so that square tiles are transposed on the way."""
    return math.prod(side.dims[side.axis + 1 :]) == 1 and side.array_dims[side.axis] >= lanes > 1


def element_indices(side: SignalArray, signal: Expr, point: Expr) -> list[Index]:
    """Where one array holds a sample: at two places if its parts are interleaved."""
    index = index_along(side.dims, side.axis, signal, point)
    return [(*index[:-1], index[-1] * 2 + part) for part in (0, 1)] if side.interleaved else [index]


@frozen
class Terminal:
    """The operands or the results, with signal `first + order` in each lane. A dead result is None."""

    kernel: KernelBuilder
    arrays: Sequence[Instruction | None]
    side: SignalArray
    first: Expr
    order: Expr
    divisor: int = 1

    @property
    def lanes(self) -> int:
        return lanes_of([self.order])

    def far_rows(self, blocks: int) -> Ahead | None:
        """The signals that lie so many blocks on, if they are one run in an array that is beyond the L2 cache."""
        kernel, array = self.kernel, self.arrays[0]
        if not array or len(self.arrays) > 1 or not is_tiled(self.side, self.lanes):
            return None
        buffer, start = kernel.stored.get(array) or kernel.outputs.get(array), self.first + blocks * self.lanes
        is_far = array.shape.bytes > 2 * kernel.config.target.l2_bytes
        return Ahead(buffer.memory, kernel.indices.value(start * self._row_length)) if buffer and is_far else None

    def load(self, point: Expr) -> Number:
        indices = element_indices(self.side, self.first + self.order, point)
        values = (self.kernel.value(array, index) for array in self.arrays if array for index in indices)
        return Number(values).splat(self.lanes)

    def store(self, point: Expr, number: Number) -> None:
        indices, values = element_indices(self.side, self.first + self.order, point), iter(number.parts)
        for array in self.arrays:
            items = [(index, next(values)) for index in indices]
            if array:
                self._store(array, items)

    def read_tiles(self, signals: Signals) -> None:
        if self._transposed_by_calls(signals, self.kernel.stored, None):
            return
        with self._tiles() as start:
            indices = [self._row(row, start) for row in range(self.lanes)]
            for number, array in enumerate(filter(None, self.arrays)):
                rows = [self.kernel.value(array, index).splat(self.lanes) for index in indices]
                for step, value in enumerate(shuffles.transposed(rows)):
                    signals.store_slot((start + step) * len(self.arrays) + number, value)

    def write_tiles(self, signals: Signals) -> None:
        if self._transposed_by_calls(signals, self.kernel.outputs, 1 / self.divisor):
            return
        with self._tiles() as start:
            for number, array in enumerate(self.arrays):
                if array:
                    slots = ((start + step) * len(self.arrays) + number for step in range(self.lanes))
                    rows = shuffles.transposed(list(map(signals.load_slot, slots)))
                    self._store(array, [(self._row(row, start), value) for row, value in enumerate(rows)])

    def _transposed_by_calls(
        self, signals: Signals, buffers: Mapping[Instruction, Buffer], scale: float | None
    ) -> bool:
        """That is possible if the arrays are row-major, and so neither computed here nor laid out by field."""
        found = {number: buffers.get(array) for number, array in enumerate(self.arrays) if array}
        plain = {n: buffer for n, buffer in found.items() if buffer and not buffer.shape.layout and not buffer.origin}
        if len(plain) < len(found) or self.lanes < _LEAST_SHARED_LANES:
            return False
        builder, length, spacing = self.kernel.builder, self._row_length, len(self.arrays)
        first = builder.index(self.kernel.indices.value(self.first * length))
        for n, buffer in plain.items():
            offset = signals.offset(n)
            shared_transpose(builder, buffer.memory, first, length, signals.memory, offset, spacing, self.lanes, scale)
        return True

    @contextmanager
    def _tiles(self) -> Iterator[Expr]:
        """A loop over the first elements of tiles. The last tile overlaps the one before it."""
        with self.kernel.loop(0, -(-self._row_length // self.lanes)) as tile:
            yield self.kernel.indices.clamped(tile * self.lanes, 0, self._row_length - self.lanes)

    @property
    def _row_length(self) -> int:
        return self.side.array_dims[self.side.axis]

    def _row(self, signal: int, start: Expr) -> Index:
        return index_along(self.side.array_dims, self.side.axis, self.first + signal, start + lane(self.lanes))

    def _store(self, array: Instruction, items: Sequence[tuple[Index, Value]]) -> None:
        scaled = [(index, value if self.divisor == 1 else value * (1 / self.divisor)) for index, value in items]
        self.kernel.outputs[array].store_all(scaled)
