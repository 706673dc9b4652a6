"""Reading and writing arrays at symbolic indices. The lanes' offsets pick the instructions."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import field
from itertools import pairwise

import numpy as np

from emitters.values import shuffles
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import Indices, lane, lanes_of, split_by_lane, static_values
from hlo.dtypes import S32, U32, U64, DType
from hlo.frozen import frozen
from hlo.shape import Shape
from indexing.expr import Constraint, Expr, Index
from indexing.reads import offset_in

# Lanes at most this many elements apart are read as one run and shuffled. Wider strides take a load for each lane.
DENSE_STRIDE = 4
# A buffer of at most this many elements is read exactly, so that LLVM can keep it in registers.
_SMALL_BUFFER = 64
# Stores are interleaved in registers only up to this many lanes: past it, the shuffles take too long to compile.
_MOST_INTERLEAVED = 288
# Where the target has no masked load, LLVM branches for each lane, and its time grows with their square.
_MOST_BRANCHED = 16
# From this size a table's lookups are tested for locality, which halved the time of a sorted `jnp.interp` on a Zen 5.
_LEAST_TABLE = 256
_PERMUTES = {  # by the bytes of an element and the lanes
    (4, 8): ("avx2", "llvm.x86.avx2.permd"),
    (4, 16): ("avx512f", "llvm.x86.avx512.permvar.si.512"),
    (8, 8): ("avx512f", "llvm.x86.avx512.permvar.di.512"),
}
# Records of up to this many elements are read 16 bytes at a time.
_LONGEST_RECORD = 32


def square_side(dtype: DType) -> int:
    return 16 // dtype.bytes


def reads_squares(base: Expr, stride: int, lanes: int, dtype: DType) -> bool:
    """Whether lanes that are `stride` apart from `base` on each read a known field of a short record."""
    fits = DENSE_STRIDE < stride <= _LONGEST_RECORD and dtype.bytes >= 4 and lanes % square_side(dtype) == 0
    return fits and all(scale % stride == 0 for _, scale in base.terms)


@frozen(eq=False)
class Buffer:
    """An array in memory, or the tile of one that starts at `origin`. Nothing writes a `read_only` one."""

    indices: Indices
    memory: Memory
    shape: Shape
    origin: Index = ()
    read_only: bool = field(default=False, kw_only=True)
    searched: bool = field(default=False, kw_only=True)  # whether its lookups are likely the steps of a search

    def load(self, index: Index) -> Value:
        """The elements at `index`. A lane whose index is out of range gets some value, and never leaves the buffer.

        So a pad or a concatenate can compute all its operands and select afterwards.
        """
        index, lanes, size = self._local(index), lanes_of(index), self.memory.size
        offset = offset_in(self.shape, index)
        wanted = np.ones(lanes, bool)
        if outside := [d for d, e in enumerate(index) if e.low < 0 or e.high >= self.shape.dims[d]]:
            safe = list(index)
            for d in outside:
                if lanes_of([index[d]]) > 1:
                    if (values := static_values(index[d])) is not None:
                        wanted &= (values >= 0) & (values < self.shape.dims[d])
                elif offset.low < 0 or offset.high >= size:
                    safe[d] = self.indices.clamped(index[d], 0, self.shape.dims[d] - 1)
            offset = offset_in(self.shape, safe)
        if not wanted.any() or not size:
            return self.memory.builder.constant(0, self.memory.dtype)
        if lanes == 1:
            return self._run(offset, 1)
        base, static, varying = split_by_lane(offset)
        if varying.terms:
            if offset.low < 0 or offset.high >= size:
                return self._gather(0, self.indices.value(offset).max(0).min(size - 1))
            if not base.terms and len(static) == 1 and [factor for _, factor in varying.terms] == [1]:
                return (self._descend if self.searched else self._look_up)(self.indices.value(offset))
            return self._gather(self.indices.value(base), self.indices.value(offset - base))
        return self._run(base + int(static[0]), 1) if len(static) == 1 else self._pattern(base, static, wanted)

    def store(self, index: Index, value: Value) -> None:
        self.store_all([(index, value)])

    def store_all(self, items: Iterable[tuple[Index, Value]]) -> None:
        """Write each value at its index. Strided stores that fill each other's gaps become contiguous ones."""
        strided: dict[Expr, list[tuple[list[int], Value]]] = {}
        for index, value in items:
            offset = offset_in(self.shape, self._local(index))
            value = value.splat(lanes_of(index))
            base, static, varying = split_by_lane(offset)
            offsets = static.tolist()
            if varying.terms:
                self.memory.scatter(self.indices.value(base), self.indices.value(offset - base), value)
            elif offsets == list(range(offsets[0], offsets[0] + value.lanes)):
                self.memory.store(self.indices.value(base + offsets[0]), value)
            else:
                strided.setdefault(base, []).append((offsets, value))
        for base, parts in strided.items():
            together = sum(value.lanes for _, value in parts) <= _MOST_INTERLEAVED
            for group in [parts] if together else [[part] for part in parts]:
                self._store_runs(base, group)

    def _local(self, index: Index) -> Index:
        return tuple(e - start for e, start in zip(index, self.origin, strict=True)) if self.origin else index

    def _gather(self, base: Value | int, offsets: Value) -> Value:
        """The offsets are a scalar if the lanes turn out to agree, as those of a broadcast index do."""
        if offsets.lanes == 1:
            return self.memory.load(self.memory.builder.index(offsets) + base)
        return self.memory.gather(base, offsets)

    def _descend(self, offsets: Value) -> Value:
        """The lanes of a search start at one element, and those with nearby keys stay together until its last steps."""
        memory, builder = self.memory, self.memory.builder
        if offsets.lanes == 1 or memory.size < _LEAST_TABLE:
            return self._gather(0, offsets)
        first, like = offsets.lane(0), [builder.constant(0, memory.dtype, offsets.lanes)]
        gathered, shared = lambda: [self._gather(0, offsets)], lambda: [memory.load(first).splat(offsets.lanes)]
        return builder.branch(offsets.ne(first).any(), like, gathered, shared)[0]

    def _look_up(self, offsets: Value) -> Value:
        """Sorted queries mostly fall into one register's run of a table, which a load and a permute then serve."""
        memory, builder, lanes = self.memory, self.memory.builder, offsets.lanes
        feature, permute = _PERMUTES.get((memory.dtype.bytes, lanes), ("", ""))
        if feature not in builder.target.features or not _LEAST_TABLE <= memory.size < 1 << 31:
            return self._gather(0, offsets)
        start, bits = offsets.lane(0).min(memory.size - lanes), U32 if memory.dtype.bytes == 4 else U64
        within = (offsets - start).to(S32).to(bits)

        def permuted() -> list[Value]:
            run = memory.load(start, lanes).bitcast(bits)
            return [builder.intrinsic(permute, [run.raw, within.raw], bits, lanes).bitcast(memory.dtype)]

        like = [builder.constant(0, memory.dtype, lanes)]
        return builder.branch((within >= lanes).any(), like, lambda: [self._gather(0, offsets)], permuted)[0]

    def _store_runs(self, base: Expr, parts: Sequence[tuple[list[int], Value]]) -> None:
        source = {offset: number for number, offset in enumerate(o for offsets, _ in parts for o in offsets)}
        joined = Value.join([value for _, value in parts])
        for first, last in _runs(sorted(source), 1):
            self.memory.store(
                self.indices.value(base + first), joined.shuffle([source[o] for o in range(first, last + 1)])
            )

    def _pattern(self, base: Expr, static: np.ndarray, wanted: np.ndarray) -> Value:
        """Lane k is at `base + static[k]`."""
        offsets, lanes = static.tolist(), len(static)
        contiguous = offsets == list(range(offsets[0], offsets[0] + lanes))
        if contiguous and (wanted.all() or self._inside(base + offsets[0], lanes)):
            return self._run(base + offsets[0], lanes)
        needed = sorted(set(static[wanted].tolist()))
        if len(needed) == 1:
            return self._run(base + needed[0], 1)
        if wanted.all() and (field := self._field(base, offsets)) is not None:
            return field
        runs = _runs(needed, DENSE_STRIDE)
        if len(runs) == 1:
            runs = [self._convenient(base, needed)]
        parts, position, count = [], {}, 0
        for first, last in runs:
            parts.append(self._run(base + first, last - first + 1))
            position.update({first + k: count + k for k in range(last - first + 1)})
            count += last - first + 1
        # An unwanted lane repeats a real element: LLVM's poison there could reach a branch or an address.
        return shuffles.pick(parts, [position.get(offset, 0) for offset in offsets])

    def _field(self, base: Expr, offsets: list[int]) -> Value | None:
        """One field of consecutive records. It is read with its neighbours, which are then transposed as squares."""
        stride, lanes, side = offsets[1] - offsets[0], len(offsets), square_side(self.memory.dtype)
        regular = stride > 0 and offsets == list(range(offsets[0], offsets[0] + lanes * stride, stride))
        if (
            not regular
            or not reads_squares(base, stride, lanes, self.memory.dtype)
            or self.memory.size <= _SMALL_BUFFER
        ):
            return None
        field = offsets[0] % stride
        first = min(field - field % side, stride - side)
        start = base + (offsets[0] - field + first)
        if not self._inside(start, (lanes - 1) * stride + side):
            return None

        def fields() -> list[Value]:
            records = [self._run(start + k * stride, side) for k in range(lanes)]
            return shuffles.transposed_in_units([Value.join(records[k::side]) for k in range(side)])

        builder = self.memory.builder
        version = None if self.read_only else builder.writes
        return builder.cached((self, start, stride, lanes, version), fields)[field - first]

    def _convenient(self, base: Expr, needed: list[int]) -> tuple[int, int]:
        """A run that covers `needed` in whole registers, and that the other fields of a strided record share."""
        first, last = needed[0], needed[-1]
        if self.memory.size > _SMALL_BUFFER:
            stride = needed[1] - first
            regular = stride > 1 and last - first == stride * (len(needed) - 1)
            length = stride * len(needed) if regular else 1 << (last - first).bit_length()
            for start in (first - first % stride if regular else first, last + 1 - length):
                if length - (last - first) <= self.memory.builder.target.lanes(self.memory.dtype) and self._inside(
                    base + start, length
                ):
                    return start, start + length - 1
        return first, last

    def _inside(self, start: Expr, length: int) -> bool:
        return start.low >= 0 and start.high + length <= self.memory.size

    def _run(self, start: Expr, length: int) -> Value:
        builder = self.memory.builder
        version = None if self.read_only else builder.writes
        return builder.cached((self, start, length, version), lambda: self._guarded_run(start, length))

    def _guarded_run(self, start: Expr, length: int) -> Value:
        indices, memory, builder = self.indices, self.memory, self.memory.builder
        if length == 1:
            start = indices.clamped(start, 0, memory.size - 1)
        at = indices.value(start)
        if self._inside(start, length):
            return memory.load(at, length)

        def masked() -> list[Value]:
            if length > _MOST_BRANCHED and not builder.target.masks_loads(memory.dtype):
                return [self._clamped_run(at, length)]
            return [memory.load(at, length, indices.holds([Constraint(start + lane(length), 0, memory.size - 1)]))]

        if builder.target.has_mask_registers or length > memory.size:
            return masked()[0]
        whole = indices.holds([Constraint(start, 0, memory.size - length)])
        like = [builder.constant(0, memory.dtype, length)]
        return builder.branch(whole, like, lambda: [memory.load(at, length)], masked)[0]

    def _clamped_run(self, start: Value, length: int) -> Value:
        """A run that may leave the buffer, copied to the stack by a loop of clamped scalar loads."""
        memory, builder = self.memory, self.memory.builder
        copy = Memory.on_stack(builder, memory.dtype, length)
        with builder.loop(0, length) as k:
            copy.store(k, memory.load((start + k).max(0).min(memory.size - 1)))
        return copy.load(0, length)


def _runs(offsets: list[int], gap: int) -> list[tuple[int, int]]:
    """Sorted offsets as (first, last) runs, broken wherever two lie more than `gap` apart."""
    breaks = [0, *(k for k in range(1, len(offsets)) if offsets[k] - offsets[k - 1] > gap), len(offsets)]
    return [(offsets[start], offsets[stop - 1]) for start, stop in pairwise(breaks)]
