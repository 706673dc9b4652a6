"""Moving signals between a `dft`'s arrays and a workspace that holds one signal in each lane."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from emitters.heroes.fft.passes import shared_transpose
from emitters.heroes.solo import index_along
from emitters.values import shuffles
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.number import Number
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import Expr, Index

_LEAST_SHARED_LANES = 8  # a smaller square is too little work for a call


@frozen
class Signals:
    """A vector for each sample, in slots. Point j of a complex signal takes slots 2j and 2j + 1."""

    kernel: KernelBuilder
    memory: Memory
    lanes: int

    def load_slot(self, slot: Expr) -> Value:
        return self.memory.load(self.kernel.indices.value(slot * self.lanes), self.lanes)

    def store_slot(self, slot: Expr, value: Value) -> None:
        self.memory.store(self.kernel.indices.value(slot * self.lanes), value.splat(self.lanes))

    def load(self, point: Expr) -> Number:
        return Number(self.load_slot(point * 2 + part) for part in (0, 1))

    def store(self, point: Expr, number: Number) -> None:
        for part, value in enumerate(number.parts):
            self.store_slot(point * 2 + part, value)


@frozen
class Terminal:
    """The operands or the results, for the `lanes` signals from number `first` on. A dead result is None."""

    kernel: KernelBuilder
    parts: Sequence[Instruction | None]
    dims: tuple[int, ...]
    axis: int
    first: Expr
    lanes: int
    divisor: int = 1

    @property
    def is_tiled(self) -> bool:
        """Whether each signal is contiguous, so that square tiles are transposed on the way."""
        return math.prod(self.dims[self.axis + 1 :]) == 1 and self.dims[self.axis] >= self.lanes > 1

    def load(self, point: Expr) -> Number:
        index = self._index(lane(self.lanes), point)
        return Number(self.kernel.value(part, index) for part in self.parts if part).splat(self.lanes)

    def store(self, point: Expr, number: Number) -> None:
        for part, value in zip(self.parts, number.parts, strict=True):
            if part:
                self._store(part, self._index(lane(self.lanes), point), value)

    def read_into(self, signals: Signals) -> None:
        if not self.is_tiled:
            with self.kernel.loop(0, self.dims[self.axis]) as point:
                for number, value in enumerate(self.load(point).parts):
                    signals.store_slot(point * len(self.parts) + number, value)
            return
        if self._transposed_by_calls(signals, self.kernel.stored, None):
            return
        with self._tiles() as start:
            indices = [self._index(row, start + lane(self.lanes)) for row in range(self.lanes)]
            for number, part in enumerate(filter(None, self.parts)):
                rows = [self.kernel.value(part, index).splat(self.lanes) for index in indices]
                for step, value in enumerate(shuffles.transposed(rows)):
                    signals.store_slot((start + step) * len(self.parts) + number, value)

    def write_from(self, signals: Signals) -> None:
        count = len(self.parts)
        if not self.is_tiled:
            with self.kernel.loop(0, self.dims[self.axis]) as point:
                self.store(point, Number(signals.load_slot(point * count + number) for number in range(count)))
            return
        if self._transposed_by_calls(signals, self.kernel.outputs, 1 / self.divisor):
            return
        with self._tiles() as start:
            for number, part in enumerate(self.parts):
                if part:
                    columns = [signals.load_slot((start + step) * count + number) for step in range(self.lanes)]
                    for row, value in enumerate(shuffles.transposed(columns)):
                        self._store(part, self._index(row, start + lane(self.lanes)), value)

    def _transposed_by_calls(
        self, signals: Signals, buffers: Mapping[Instruction, Buffer], scale: float | None
    ) -> bool:
        """That is possible if the parts are row-major arrays, and so neither computed here nor laid out by field."""
        found = {number: buffers.get(part) for number, part in enumerate(self.parts) if part}
        plain = {n: buffer for n, buffer in found.items() if buffer and not buffer.shape.layout and not buffer.origin}
        if len(plain) < len(found) or self.lanes < _LEAST_SHARED_LANES:
            return False
        builder, length = self.kernel.builder, self.dims[self.axis]
        first = builder.index(self.kernel.indices.value(self.first * length))
        for n, buffer in plain.items():
            shared_transpose(
                builder, buffer.memory, first, length, signals.memory, n, len(self.parts), self.lanes, scale
            )
        return True

    @contextmanager
    def _tiles(self) -> Iterator[Expr]:
        """A loop over the first points of tiles. The last tile overlaps the one before it."""
        length = self.dims[self.axis]
        with self.kernel.loop(0, -(-length // self.lanes)) as tile:
            yield self.kernel.indices.clamped(tile * self.lanes, 0, length - self.lanes)

    def _store(self, part: Instruction, index: Index, value: Value) -> None:
        self.kernel.outputs[part].store(index, value if self.divisor == 1 else value * (1 / self.divisor))

    def _index(self, signal: Expr | int, point: Expr) -> Index:
        return index_along(self.dims, self.axis, self.first + signal, point)
