"""Attention as one kernel, with an online softmax. Scores and weights never leave the registers.

A group keeps its queries in workgroup memory, while blocks of keys and values pass through. Four neighbouring threads
share a query: each has a quarter of its scores and of its sums. As on the CPU, the weights are scaled by a power of two
to add up to less than one, so the sums overflow only where a softmax's would.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from emitters.gpu.kernel import GpuKernel
from emitters.gpu.matmul import tensor_cores
from emitters.gpu.matmul.multipliers import SumRun, multiply_add, vectors_of
from emitters.gpu.matmul.staging import OperandTile, Stager, pipelined, plan_side, with_stages
from emitters.gpu.matmul.tensor_cores import TensorCores
from emitters.gpu.target import ALIGNMENT, THREADS, gpu_of
from emitters.heroes.nanokernel.attention import power_below_reciprocal, products_of
from emitters.heroes.nanokernel.epilogue import assume_in_step, epilogue_accesses, write_results
from emitters.heroes.nanokernel.product import Product
from emitters.heroes.solo import position
from emitters.ir.accesses import trace
from emitters.ir.building import below, counter, groups, loop
from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Access, Primitive, Role, Schedule
from emitters.ir.target import Config, Variant
from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.site import Site
from hlo.dtypes import BF16, F32, F64, S32, U32, DType
from hlo.ir import Instruction
from indexing.expr import ZERO, Expr, Index, substitute
from indexing.rounding import round_up

_MATES = 4
_MOST_SUM_BYTES = 256  # of one thread's registers; an estimate
_TENSOR_TILES = ((128, 64), (128, 32))  # queries and keys
_SCALAR_TILES = ((128, 32), (128, 16), (64, 32), (64, 16), (64, 8))


@dataclass(frozen=True)
class _Quarters:
    """Multiply-adds in the layout of the tensor cores. A thread has every fourth run of columns, in one or two rows."""

    a: OperandTile
    b: OperandTile

    @property
    def run(self) -> int:
        return 1 if self.b.depth_minor else min(self.b.tile // _MATES, ALIGNMENT // self.b.dtype.bytes)

    @property
    def count(self) -> int:
        return self.a.tile * self.b.tile // THREADS

    def rows(self, thread: Expr) -> list[Expr]:
        return [thread // _MATES + first for first in range(0, self.a.tile, THREADS // _MATES)]

    def columns(self, thread: Expr) -> list[Expr]:
        return [thread % _MATES * self.run + first for first in range(0, self.b.tile, _MATES * self.run)]

    def pieces(self, thread: Expr) -> Iterator[SumRun]:
        corners = [(row, column) for row in self.rows(thread) for column in self.columns(thread)]
        return (SumRun(*corner, range(n * self.run, (n + 1) * self.run)) for n, corner in enumerate(corners))

    def accumulate(self, kernel: GpuKernel, stagers: Sequence[Stager], tile: Expr, sums: list[Value]) -> list[Value]:
        deep, thread = ALIGNMENT // self.a.dtype.bytes, kernel.thread

        def step(number: Expr, sums: list[Value]) -> list[Value]:
            lhs = stagers[0].factors(tile, self.rows(thread), 1, number * deep, deep)
            rhs = stagers[1].factors(tile, self.columns(thread), self.run, number * deep, deep)
            return reduce(_add_outer_product, zip(lhs, rhs, strict=True), sums)

        return kernel.fold(0, self.a.depth_tile // deep, sums, step)


def _add_outer_product(sums: list[Value], factors: tuple[list[Value], list[Value]]) -> list[Value]:
    pairs = [(x, y) for x in factors[0] for y in factors[1]]
    return [multiply_add(x, y, total) for (x, y), total in zip(pairs, sums, strict=True)]


@dataclass(frozen=True)
class GroupAttention:
    """`scoring` multiplies queries by keys, and `mixing` the weights by the values. Its A is never staged."""

    scores: Instruction
    scoring: _Quarters | TensorCores
    mixing: _Quarters | TensorCores
    dtype: DType

    @property
    def product(self) -> Product:
        """Its rows are the queries, its columns the features of a value, and its depth the keys."""
        return self.mixing.b.product

    def results(self, block: Expr, thread: Expr) -> Iterator[tuple[Expr, Expr, Sequence[int]]]:
        return vectors_of(self.mixing.pieces(thread), self.product, block * self.mixing.a.tile, ZERO)

    def index(self, batch: Expr, query: Expr, feature: Expr) -> Index:
        return substitute(self.product.result, self.product.point(batch, query, feature))

    def schedule(self, fusion: Fusion) -> Schedule:
        (batches, queries, features, keys), scoring = self.product.sizes, self.scoring.a.product
        batch, block = counter("batch", batches), counter("block", -(-queries // self.scoring.a.tile))
        thread, key, depth = counter("thread", THREADS), counter("key", keys), counter("depth", scoring.sizes[3])
        reads, writes = list[Access](), list[Access]()
        for query, vector, sums in self.results(block, thread):
            feature = vector * len(sums) + counter("element", len(sums))
            logits, values = self.product.reads(batch, query, feature, key)
            masks = trace([(logits.array, logits.index, None)], {self.scores, *fusion.inputs}).loads
            reads += [values, *scoring.reads(batch, query, key, depth)]
            reads += [Access(array, index, logits.where) for array, index in masks if array is not self.scores]
            inside = below(query, queries), below(feature, features)
            others, results = epilogue_accesses(fusion, self.index(batch, query, feature), inside)
            reads, writes = reads + others, writes + results
        kind = "tensor cores" if isinstance(self.scoring, TensorCores) else "multiply-adds"
        core = Primitive(
            f"online softmax of {self.scoring.a.tile} queries over blocks of {self.scoring.b.tile} keys, by {kind}",
            lambda kernel, site: _Group(self, fusion, kernel, site, batch, block).emit(),
            (counter("sum", self.mixing.count),), list(dict.fromkeys(reads)), writes, 2 * self.mixing.count * keys,
        )  # fmt: skip
        return groups([batch, block], *loop(Role.THREAD, thread, core))


def choose_attention(op: Instruction, stored: Container[Instruction], config: Config) -> GroupAttention | None:
    """None if a block does not fit in registers and workgroup memory."""
    found, gpu = products_of(op), gpu_of(config)
    assert found is not None
    scoring, mixing = found.scoring.swapped(), found.mixing.swapped()
    dtype, cuda = F64 if F64 in (op.dtype, found.scores.dtype) else F32, gpu.name == "cuda"
    narrow = scoring.a.array.dtype
    tensor = cuda and config.variant != Variant.SCALAR and narrow.is_narrow_float and mixing.b.array.dtype is narrow
    tensor = tensor and tensor_cores.takes(scoring, dtype, stored)
    staged = narrow if tensor else dtype
    depth, features = round_up(scoring.sizes[3], 16 if tensor else 4), round_up(mixing.sizes[2], 16)
    for queries, keys in _TENSOR_TILES if tensor else _SCALAR_TILES:
        q, k = (
            plan_side(scoring, bool(n), staged, (size, depth), stored, cuda) for n, size in enumerate((queries, keys))
        )
        q, v = replace(q, stages=1), plan_side(mixing, True, staged, (features, keys), stored, cuda)
        if (
            q.bytes + k.bytes + v.bytes > gpu.workgroup_bytes
            or queries * features * dtype.bytes > THREADS * _MOST_SUM_BYTES
        ):
            continue
        k, v = with_stages([k, v], -(-mixing.sizes[3] // keys), gpu.roomy_bytes - q.bytes)
        pairs = (q, k), (replace(q, depth_tile=keys, depth_minor=True), v)
        first, second = (TensorCores(*pair, across=1) if tensor else _Quarters(*pair) for pair in pairs)
        return GroupAttention(found.scores, first, second, dtype)
    return None


class _Group:
    def __init__(self, chosen: GroupAttention, fusion: Fusion, kernel: GpuKernel, site: Site, *at: Expr) -> None:
        self.chosen, self.fusion, self.kernel, (self.batch, self.block) = chosen, fusion, kernel, site.each(at)
        self.queries = Stager(kernel, chosen.scoring.a, self.batch, lambda _: (self.block, ZERO))
        self.keys = Stager(kernel, chosen.scoring.b, self.batch, lambda tile: (tile, ZERO))
        self.values = Stager(kernel, chosen.mixing.b, self.batch, lambda tile: (ZERO, tile))
        # The numbers of each of the thread's rows among its scores, with their columns, and among its sums.
        self.scored, self.summed = (_by_row(each.pieces(kernel.thread)) for each in (chosen.scoring, chosen.mixing))

    def emit(self) -> None:
        kernel, chosen, rows = self.kernel, self.chosen, len(self.scored)
        _, queries, features, keys = chosen.product.sizes
        initial = [self._constant(-math.inf)] * rows + [self._constant(0)] * (rows + chosen.mixing.count)
        tiles = -(-keys // chosen.scoring.b.tile)
        state = pipelined(kernel, [self.keys, self.values], tiles, initial, self._step, once=[self.queries])
        sums = state[2 * rows :]
        for total, own in zip(state[rows : 2 * rows], self.summed.values(), strict=True):
            scale = 1.0 / (total * power_below_reciprocal(total))
            for number in own:
                sums[number] *= scale
        for query, vector, numbers in chosen.results(self.block, kernel.thread):
            lanes = len(numbers)
            with kernel.within(query, queries) as query, kernel.within(vector, features // lanes) as vector:
                index = chosen.index(self.batch, query, vector * lanes + lane(lanes))
                write_results(kernel, self.fusion, index, Value.join([sums[n] for n in numbers]))

    def _step(self, tile: Expr, state: list[Value]) -> list[Value]:
        kernel, scoring, rows = self.kernel, self.chosen.scoring, len(self.scored)
        maxima, totals, sums = state[:rows], state[rows : 2 * rows], state[2 * rows :]
        weights = scoring.accumulate(kernel, [self.queries, self.keys], tile, [self._constant(0)] * scoring.count)
        for n, (row, own) in enumerate(self.scored.items()):
            query = self.block * scoring.a.tile + row
            logits = {k: self._logit(query, tile * scoring.b.tile + column, weights[k]) for k, column in own.items()}
            # This passes over a NaN, which reaches the total through its weight.
            maximum = self._among_mates(Value.max, reduce(lambda best, x: x.max(best), logits.values(), maxima[n]))
            shift = maximum.eq(-math.inf).select(0, maximum)  # every key so far may be masked
            factor, *fresh = (elemental.apply("exp", [logit - shift]) for logit in (maxima[n], *logits.values()))
            total = totals[n] * factor + self._among_mates(Value.__add__, reduce(Value.__add__, fresh))
            scale = power_below_reciprocal(total)
            factor *= scale / power_below_reciprocal(totals[n])
            maxima[n], totals[n] = maximum, total
            for number, weight in zip(own, fresh, strict=True):
                weights[number] = weight * scale
            for number in self.summed[row]:
                sums[number] *= factor
        return [*maxima, *totals, *self._mix(tile, weights, sums)]

    def _logit(self, query: Expr, key: Expr, score: Value) -> Value:
        """Places past the end may share the index of the last, which has come before them."""
        kernel, dot, product = self.kernel, self.chosen.scores, self.chosen.product
        (_, queries, _, keys), clamped = product.sizes, kernel.indices.clamped
        point = product.point(self.batch, clamped(query, 0, queries - 1), depth=clamped(key, 0, keys - 1))
        index = substitute(product.a.index, point)
        assume_in_step(kernel, self.fusion, dot, elemental.convert(score, dot.dtype), [product.a.array], index)
        logit = elemental.convert(kernel.value(product.a.array, index), self.chosen.dtype)
        return logit if key.high < keys else kernel.indices.holds([below(key, keys)]).select(logit, -math.inf)

    def _among_mates(self, combine: Callable[[Value, Value], Value], value: Value) -> Value:
        for distance in (1, 2):
            value = combine(value, self.kernel.exchange(value, distance))
        return value

    def _mix(self, tile: Expr, weights: list[Value], sums: list[Value]) -> list[Value]:
        kernel, mixing = self.kernel, self.chosen.mixing
        if isinstance(mixing, TensorCores):  # the sums of two fragments lie just as one fragment of A does
            registers = [_packed(weights[n], weights[n + 1], mixing.a.dtype) for n in range(0, len(weights), 2)]
            for n in range(0, len(registers), 4):
                sums = mixing.multiply([registers[n : n + 4]], self.values, tile, 4 * n, sums)
            return sums
        scoring, columns, rows = self.chosen.scoring, mixing.columns(kernel.thread), list(self.scored.values())
        assert isinstance(scoring, _Quarters)
        run, mate = scoring.run, kernel.indices.value(kernel.thread % _MATES).to(S32)
        for distance in range(_MATES):
            theirs = [kernel.exchange(weight, distance) for weight in weights] if distance else weights
            first = position(kernel, mate ^ distance, _MATES) * run
            for k, numbers in enumerate(zip(*rows, strict=True)):
                (values,) = self.values.factors(tile, columns, mixing.run, first + k // run * _MATES * run + k % run, 1)
                sums = _add_outer_product(sums, ([theirs[number] for number in numbers], values))
        return sums

    def _constant(self, number: float) -> Value:
        return self.kernel.builder.constant(number, self.chosen.dtype)


def _by_row(pieces: Iterator[SumRun]) -> dict[Expr, dict[int, Expr]]:
    found: dict[Expr, dict[int, Expr]] = {}
    for row, column, sums in pieces:
        found.setdefault(row, {}).update({number: column + k for k, number in enumerate(sums)})
    return found


def _packed(low: Value, high: Value, dtype: DType) -> Value:
    """Two f32 rounded into the halves of one register."""
    builder, name = low.builder, "bf16" if dtype is BF16 else "f16"
    attributes = {
        "intrin": builder.attribute(f'"llvm.nvvm.ff2{name}x2.rn"'),
        "op_bundle_sizes": builder.attribute("array<i32>"),
        "operandSegmentSizes": builder.attribute("array<i32: 2, 0>"),
    }
    pair = builder.op(
        "llvm.call_intrinsic", [high.raw, low.raw], [builder.attribute(f"vector<2x{name}>").value], attributes
    )
    return Value(builder, builder.op("llvm.bitcast", [pair.result], [builder.type(U32)]).result, U32)
