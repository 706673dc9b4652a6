"""Arrays in global, workgroup and private memory. A thread has only scalar and aligned vector accesses."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from mlir import ir

from emitters.gpu.indices import is_multiple
from emitters.gpu.target import ALIGNMENT
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory, storage_dtype
from emitters.values.indices import lanes_of, split_by_lane
from hlo.frozen import frozen
from indexing.expr import Expr, Index
from indexing.reads import offset_in


@frozen(eq=False)
class DeviceMemory(Memory):
    """A vector access must be aligned to its own size, which may be up to `widest` bytes."""

    widest: int = ALIGNMENT

    def load_aligned(self, offset: Value, lanes: int) -> Value:
        if lanes == 1:
            return self.load(offset)
        kind = self.builder.type(storage_dtype(self.dtype), lanes)
        op = self.builder.op("vector.load", [self.raw, offset.raw], [kind], self._aligned(lanes))
        return self._loaded(op.result, lanes)

    def store_aligned(self, offset: Value, value: Value) -> None:
        if value.lanes == 1:
            self.store(offset, value)
        else:
            self.builder.op("vector.store", [self._stored(value), self.raw, offset.raw], [], self._aligned(value.lanes))

    def _aligned(self, lanes: int) -> dict[str, ir.Attribute]:
        return {"alignment": self.builder.attribute(f"{lanes * self.dtype.bytes} : i64")}


@frozen(eq=False)
class DeviceBuffer(Buffer):
    """It remembers no load, since other threads may write it."""

    memory: DeviceMemory

    def load(self, index: Index) -> Value:
        """As on the CPU, a lane whose index is out of range gets some value and never leaves the buffer."""
        memory, indices, offset = self.memory, self.indices, offset_in(self.shape, index)
        if not memory.size:
            return memory.builder.constant(0, memory.dtype)
        base, static, varying = split_by_lane(offset)
        if varying.terms:
            offsets = indices.value(offset)
            if offset.low < 0 or offset.high >= memory.size:
                offsets = offsets.max(0).min(memory.size - 1)
            return Value.join([memory.load(offsets.lane(k)) for k in range(offsets.lanes)])
        wanted, found = static.tolist(), {}
        for first, count in self._accesses(base, wanted):
            start = indices.clamped((base + first) // count, 0, memory.size // count - 1) * count
            run = memory.load_aligned(indices.value(start), count)
            if wanted == list(range(first, first + count)):
                return run
            found.update({first + k: run.lane(k) for k in range(count)})
        return Value.join([found[position] for position in wanted])

    def store_all(self, items: Iterable[tuple[Index, Value]]) -> None:
        memory, indices = self.memory, self.indices
        for index, value in items:
            offset, value = offset_in(self.shape, index), value.splat(lanes_of(index))
            base, static, varying = split_by_lane(offset)
            if varying.terms:
                offsets = indices.value(offset)
                for k in range(value.lanes):
                    memory.store(offsets.lane(k), value.lane(k))
                continue
            wanted = static.tolist()
            for first, count in self._accesses(base, wanted):
                run = value.shuffle([wanted.index(first + k) for k in range(count)])
                memory.store_aligned(indices.value(base + first), run)

    def _accesses(self, base: Expr, offsets: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The (first, count) of the fewest aligned accesses that touch just these offsets from `base`."""
        left, size = set(offsets), self.memory.size
        while left:
            first, count = min(left), max(1, self.memory.widest // self.memory.dtype.bytes)
            start = base + first
            while count > 1:
                # A run that may be clamped must lie wholly inside the buffer or wholly outside.
                whole = size % count == 0 or (start.low >= 0 and start.high + count <= size)
                if whole and is_multiple(start, count) and left.issuperset(range(first, first + count)):
                    break
                count //= 2
            left.difference_update(range(first, first + count))
            yield first, count
