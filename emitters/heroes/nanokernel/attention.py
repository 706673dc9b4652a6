"""Attention as one kernel, with an online softmax: only one block of scores exists at a time.

Both products are computed transposed, with lanes along the queries. So keys and values are the broadcast operands and
are read where they lie, the first product's tiles are the second's panels, and the softmax never crosses lanes.
The weights are scaled by a power of two to add up to less than one, so the sums overflow only where a softmax's would.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property

from emitters.heroes.nanokernel import isa
from emitters.heroes.nanokernel.brgemm import Arguments, Brgemm, DepthLoop
from emitters.heroes.nanokernel.epilogue import assume_in_step, epilogue_accesses, write_results
from emitters.heroes.nanokernel.isa import RegisterBlock
from emitters.heroes.nanokernel.layout import a_places
from emitters.heroes.nanokernel.operands import OperandPlace, runs, source_of
from emitters.heroes.nanokernel.packing import CHUNK, Packer, window_start
from emitters.heroes.nanokernel.product import Operand, Product, dot_product, extent
from emitters.ir.accesses import trace
from emitters.ir.backend import Backend
from emitters.ir.building import allocate, below, counter, groups, in_turn, loop, share, share_bounds, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Access, Primitive, Repeats, Role, Schedule, Storage
from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.elemental.bits import as_unsigned, format_of
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo import ops
from hlo.dtypes import F32, F64, PRED, S32
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction, copied
from indexing.expr import ZERO, Expr, Index, Variable, constant, of_atom, substitute, variable_atom, variables_of
from indexing.reads import delinearize, offset_in

MOST_FEATURES = 512  # of a key or a value: one panel's scratch then fits the stack
_LONG_AXIS = 32  # queries that fill panels by themselves
_BLOCK_KEYS = 128  # their scores for one panel stay in the L1 cache
_GROUP_QUERIES = 64  # that share each read of a block of keys and values
_SCRATCH_BYTES = 256 << 10
_EXP_VECTORS = 6  # in flight at once: on Zen 3, 20% faster than 3 for small heads
_SOFTMAX_CYCLES = 8  # for each vector of scores


@frozen
class Products:
    """`scoring` has keys as its rows, and its result is an element of `scores`.

    `mixing` has the features of a value as its rows and keys as its depth. Its B is the logits.
    """

    scores: Instruction
    scoring: Product
    mixing: Product


def products_of(op: Instruction) -> Products | None:
    """None unless each query meets the same keys as its neighbours do."""
    body = op["body"]
    dots = [step for step in body.instructions if step.opcode == "dot"]
    scores, last = copied(dots, dict(zip(body.parameters, op.operands, strict=True)))
    mixing = dot_product(last.operands[0], last.operands[1], last.attributes)
    mixing = mixing if op["logits"] else mixing.swapped()
    if mixing.columns and extent(mixing.columns[-1:]) >= _LONG_AXIS:
        mixing = mixing.with_columns(1)
    loads = trace([(mixing.b.array, mixing.b.index, None)], {scores, *op.operands}).loads
    indices = [index for array, index in loads if array is scores]
    if len(indices) != 1 or len(mixing.depth) != 1:
        return None

    own = dot_product(scores.operands[0], scores.operands[1], scores.attributes)
    features = tuple(variable_atom("f" + axis.name, 0, axis.high) for axis in own.depth)
    point = {old: of_atom(axis) for old, axis in zip(own.depth, features, strict=True)}
    point |= {e.atom: at for e, at in zip(own.result, indices[0], strict=True) if isinstance(e.atom, Variable)}
    a, b = (replace(operand, index=substitute(operand.index, point)) for operand in (own.a, own.b))
    for keys, queries in ((a, b), (b, a)):
        if variables_of(keys.index).isdisjoint(mixing.columns) and variables_of(queries.index).isdisjoint(mixing.depth):
            scoring = Product(mixing.batch, mixing.depth, mixing.columns, features, keys, queries, indices[0])
            return Products(scores, scoring, mixing)
    return None


@frozen
class Factor:
    """One of the two products, with where its A lies."""

    product: Product
    a: OperandPlace
    brgemm: Brgemm

    @property
    def tiles(self) -> int:
        return -(-self.product.sizes[1] // self.brgemm.block.rows)


@frozen
class Attention:
    """A work group takes one batch and one of the `column_blocks` of the panels through all the blocks of `keys`.

    With `squares`, a mask or a bias runs along the keys, so logits are computed in squares that transpose it.
    """

    scores: Instruction
    scoring: Factor
    mixing: Factor
    keys: int
    column_blocks: int
    transposes_queries: bool
    squares: bool
    cycles: float

    @property
    def block(self) -> RegisterBlock:
        return self.scoring.brgemm.block

    @property
    def panels(self) -> int:
        return -(-self.mixing.product.sizes[2] // self.block.columns)

    @cached_property
    def scratch(self) -> list[Instruction]:
        """Packed queries, the weighted sums, the maximum and the total of each query, a block of scores, and
        how many keys each panel needs.
        """
        dtype, width, panels = self.block.multiplier.b, self.block.columns, -(-self.panels // self.column_blocks)
        features, mixing = self.scoring.product.sizes[3], self.mixing
        return [
            workspace("queries", dtype, panels, features + -features % CHUNK, width),
            workspace("sums", dtype, panels, mixing.tiles * mixing.brgemm.block.rows, width),
            workspace("statistics", dtype, panels, 2, width),
            # The last tile starts early, and a square ends late.
            workspace("scores", dtype, self.block.rows + self.keys + CHUNK, width),
            workspace("reach", S32, panels),
        ]


def expanded(op: Instruction) -> Computation:
    """The body of an attention with its softmax spelled out."""
    body, side = op["body"], op["logits"]
    (dot,) = body.roots
    logits, (axis,) = dot.operands[side], dot[("lhs_contracting", "rhs_contracting")[side]]
    logits = ops.convert(logits, F64 if logits.dtype is F64 else F32)

    def fold(value: Instruction, opcode: str, start: float) -> Instruction:
        (folded,) = ops.reduce([value], [ops.constant(start, value.dtype)], [axis], ops.reducer(opcode, value.dtype))
        return ops.broadcast(folded, value.dims, (d for d in range(value.shape.rank) if d != axis))

    weights = ops.elementwise("exp", ops.elementwise("subtract", logits, fold(logits, "maximum", -math.inf)))
    operands = [ops.convert(operand, weights.dtype) for operand in dot.operands]
    operands[side] = ops.elementwise("divide", weights, fold(weights, "add", 0))
    result = ops.convert(dot.replace(operands, dot.shape.with_dtype(weights.dtype)), dot.dtype)
    return Computation(body.name, body.parameters, (result,))


def plan_attention(fusion: Fusion, backend: Backend) -> Schedule:
    hero, config = fusion.stages[0].hero, backend.config
    found = products_of(hero)
    assert found is not None
    dtype = F64 if F64 in (hero.dtype, found.scores.dtype) else F32
    multiplier = isa.FMA_F64 if dtype is F64 else isa.FMA_F32
    products = [replace(p, a=p.a.converted(dtype), b=p.b.converted(dtype)) for p in (found.scoring, found.mixing)]
    batches, keys, queries, features = found.scoring.sizes

    def cycles(product: Product, block: RegisterBlock) -> float:
        _, rows, columns, depth = product.sizes
        return batches * -(-rows // block.rows) * -(-columns // block.columns) * depth * block.cycles

    def side(product: Product, block: RegisterBlock) -> Factor:
        places = (each for each in a_places(product, multiplier, fusion, config) if len(each.loops) == 1)
        place = min(places, key=lambda each: each.cost(cycles(product, block)))
        return Factor(product, place.place, Brgemm(block, (DepthLoop(*place.loops[0], block.columns),)))

    pairs = zip(*(isa.blocks(multiplier, product.sizes[1], queries, config) for product in products), strict=True)
    blocks = min(pairs, key=lambda pair: sum(map(cycles, products, pair)))
    scoring, mixing = map(side, products, blocks)
    block, panels = blocks[0], -(-queries // blocks[0].columns)
    panel_bytes = (features + mixing.product.sizes[1]) * block.columns * dtype.bytes
    together = max(1, min(_GROUP_QUERIES // block.columns, _SCRATCH_BYTES // panel_bytes))
    if batches * panels < 4 * together * config.threads:
        together = 1
    key_blocks = max(1, round(keys / _BLOCK_KEYS))
    source = source_of(scoring.product.b, fusion).offset
    chosen = Attention(
        found.scores, scoring, mixing,
        keys=-(-keys // (key_blocks * block.rows)) * block.rows,
        column_blocks=-(-panels // together),
        transposes_queries=bool(source and runs(source, scoring.product.depth) == [(features, 1)]),
        squares=_runs_along_keys(mixing.product, found.scores, fusion),
        cycles=sum(map(cycles, products, blocks)) + _SOFTMAX_CYCLES * batches * keys * queries / block.lanes,
    )  # fmt: skip
    staged = [each.a.array for each in (scoring, mixing) if each.a.staged]
    phases = [*(backend.fill(fusion, value, value) for value in staged), _loops(fusion, chosen)]
    return allocate(Storage.ARENA, staged, *in_turn(*phases))


def _loops(fusion: Fusion, chosen: Attention) -> Schedule:
    scoring, mixing, block = chosen.scoring.product, chosen.mixing.product, chosen.block
    (batches, features, queries, keys), width = mixing.sizes, min(block.columns, mixing.sizes[2])
    batch, column_block = counter("batch", batches), counter("column_block", chosen.column_blocks)
    key_block, panel = counter("key_block", -(-keys // chosen.keys)), counter("panel", chosen.panels)
    panels, first = share_bounds(panel, column_block), key_block * chosen.keys
    hero = fusion.stages[0].hero
    may_skip = hero["least_maximum"] is not None

    def step(method: Callable[[_WorkGroup], None], is_online: bool = False) -> Callable[[KernelBuilder, Site], None]:
        def emit(kernel: KernelBuilder, site: Site) -> None:
            group = _WorkGroup(kernel, fusion, chosen, *site.each((batch, *panels, panel, first)))
            with group.if_needed() if may_skip and is_online else nullcontext():
                method(group)

        return emit

    key, query, feature = counter("key", chosen.keys), counter("query", width), counter("feature", features)
    column, depth = panel * block.columns + query, counter("depth", scoring.sizes[3])
    cycles = chosen.cycles / (batches * chosen.panels * (key_block.high + 1))
    values, logits = mixing.reads(batch, feature, column, first + key)
    loads = trace([(logits.array, logits.index, None)], {chosen.scores, *fusion.inputs}).loads
    masks = [Access(array, index, logits.where) for array, index in loads if array is not chosen.scores]
    meeting = scoring.reads(batch, first + key, column, depth)
    reach = [Access(hero.operands[-1], substitute(mixing.result, mixing.point(batch, ZERO, column)))]
    online = (
        *[Primitive("skip these keys if a mask hides them all", step(_WorkGroup.update_reach), (), reach)] * may_skip,
        Primitive(f"score {chosen.keys} keys by nanokernels", step(_WorkGroup.score, True), (key, query), meeting),
        Primitive("update the online softmax", step(_WorkGroup.softmax, True), (), masks),
        Primitive("add the weighted values by nanokernels", step(_WorkGroup.mix, True), (), [values], cycles=cycles),
    )
    index = substitute(mixing.result, mixing.point(batch, feature, column))
    accesses = epilogue_accesses(fusion, index, (below(column, queries),))
    repeats = Repeats.OVERLAP if queries % width else Repeats.NEVER
    finish = Primitive("divide by the totals", step(_WorkGroup.finish), (feature, query), *accesses, repeats=repeats)
    body = (
        Primitive("pack the queries, and clear the sums", step(_WorkGroup.start)),
        *loop(Role.SERIAL, key_block, *share(panel, column_block, *online)),
        *share(panel, column_block, finish),
    )
    (grid,) = groups([batch, column_block], *allocate(Storage.SCRATCH, chosen.scratch, *body))
    return (replace(grid, uneven=may_skip),)  # type: ignore[arg-type]


def _runs_along_keys(mixing: Product, scores: Instruction, fusion: Fusion) -> bool:
    logits: Operand = mixing.b
    loads = trace([(logits.array, logits.index, None)], {scores, *fusion.inputs}).loads
    offsets = [offset_in(fusion.stored_shape(array), index) for array, index in loads if array is not scores]
    return any(o.coefficient(mixing.depth[0]) == 1 and o.coefficient(mixing.columns[-1]) > 1 for o in offsets)


def power_below_reciprocal(total: Value) -> Value:
    """The power of two that takes a total of 1 or more into [1/2, 1)."""
    form = format_of(total.dtype)
    exponent = as_unsigned(total.max(1)) & form.sign_bit - (1 << form.mantissa_bits)
    return ((2 * form.bias - 1 << form.mantissa_bits) - exponent).bitcast(total.dtype)


def farthest(reach: Value) -> Value:
    """The greatest lane, as an index."""
    while reach.lanes > 1:
        half = -(-reach.lanes // 2)
        reach = reach.shuffle(range(half)).max(reach.shuffle(range(reach.lanes - half, reach.lanes)))
    return reach.builder.index(reach)


class _WorkGroup:
    """One leaf of the loops: at `panel`, among a group's from `start` to `stop`, and at the keys from `first`."""

    def __init__(
        self, kernel: KernelBuilder, fusion: Fusion, chosen: Attention, batch: Expr, start: Expr, stop: Expr, *at: Expr
    ) -> None:
        self.kernel, self.fusion, self.chosen, self.batch = kernel, fusion, chosen, batch
        self.panels, (self.panel, self.first) = (start, stop), at
        self.queries, self.sums, self.statistics, self.scores, self.reach = (
            kernel.stored[array] for array in chosen.scratch
        )
        self.block, self.mixing = chosen.block, chosen.mixing.product
        self.width = min(self.block.columns, self.mixing.sizes[2])
        self.lanes = lane(self.block.columns)

    @property
    def slot(self) -> Expr:
        return self.kernel.indices.clamped(self.panel - self.panels[0], 0, self.sums.shape.dims[0] - 1)

    @property
    def count(self) -> Expr:
        """The keys in this block."""
        return self.kernel.indices.clamped(self.mixing.sizes[3] - self.first, 1, self.chosen.keys)

    @property
    def left(self) -> Expr:
        return window_start(self.kernel, self.panel, self.block.columns, self.mixing.sizes[2])

    def start(self) -> None:
        kernel, chosen, block, panels = self.kernel, self.chosen, self.block, self.panels
        features = chosen.scoring.product.sizes[3]

        def place(panel: Expr, step: Expr) -> Expr:
            return offset_in(self.queries.shape, (panel - panels[0], step, ZERO))

        packer = Packer(kernel, chosen.scoring.product, block, chosen.transposes_queries)
        packer.pack(self.batch, panels, ZERO, constant(features), self.queries.memory, place)
        slots = range(self.sums.shape.dims[0])
        with kernel.loop(0, len(slots)) as slot:
            for row, start in enumerate((-math.inf, 0)):
                self.statistics.store((slot, constant(row), self.lanes), self._constant(start))
            with kernel.loop(0, self.sums.shape.dims[1]) as feature:
                self.sums.store((slot, feature, self.lanes), self._constant(0))

    def update_reach(self) -> None:
        """Hidden keys have no weight only beside a maximum that is high enough. Otherwise all keys are needed."""
        kernel, hero, first = self.kernel, self.fusion.stages[0].hero, self.kernel.indices.value(self.first)
        with kernel.builder.when(first.eq(0)):
            index = substitute(self.mixing.result, self.mixing.point(self.batch, ZERO, self.left + lane(self.width)))
            self.reach.store((self.slot,), farthest(kernel.value(hero.operands[-1], index)).to(S32))
        maximum, reach = self.statistics.load((self.slot, ZERO, self.lanes)), self.reach.load((self.slot,))
        is_low = (~(maximum > hero["least_maximum"])).any()
        self.reach.store((self.slot,), (is_low & (first.to(S32) >= reach)).select(self.mixing.sizes[3], reach))

    def if_needed(self) -> AbstractContextManager[None]:
        return self.kernel.builder.when(self.kernel.indices.value(self.first).to(S32) < self.reach.load((self.slot,)))

    def score(self) -> None:
        slot, first, count = self.slot, self.first, self.count
        kernel, side, rows = self.kernel, self.chosen.scoring, self.block.rows
        _, keys, _, features = side.product.sizes
        with kernel.loop(0, (count + rows - 1) // rows) as tile:
            top = kernel.indices.clamped(first + tile * rows, 0, keys - rows)
            offsets = [side.a.offset.substitute(side.product.point(self.batch, top + n)) for n in range(rows)]
            b, c = offset_in(self.queries.shape, (slot, ZERO, ZERO)), (top - first + rows) * self.block.columns
            self._call(side, offsets, (self.queries, b), (self.scores, c), constant(features), resume=False)

    def mix(self) -> None:
        slot, first, count = self.slot, self.first, self.count
        kernel, side = self.kernel, self.chosen.mixing
        rows = side.brgemm.block.rows
        with kernel.loop(0, side.tiles) as tile:
            top = window_start(kernel, tile, rows, self.mixing.sizes[1])
            offsets = [
                side.a.offset.substitute(self.mixing.point(self.batch, top + n, depth=first)) for n in range(rows)
            ]
            b, c = constant(self.block.rows * self.block.columns), offset_in(self.sums.shape, (slot, tile * rows, ZERO))
            self._call(side, offsets, (self.scores, b), (self.sums, c), count, resume=True)

    def _call(
        self, side: Factor, rows: list[Expr], b: tuple[Buffer, Expr], c: tuple[Buffer, Expr], trips: Expr, resume: bool
    ) -> None:
        value, builder = self.kernel.indices.value, self.kernel.builder
        memories = self.kernel.stored[side.a.array].memory, b[0].memory, c[0].memory
        scalars = value(b[1]), value(c[1]), value(trips), builder.constant(resume, PRED)
        side.brgemm.call(builder, Arguments(*memories, *scalars, [value(row) for row in rows]))

    def softmax(self) -> None:
        """Turn the block's scores into weights, and rescale what the blocks before it have added up."""
        slot, left, first, count = self.slot, self.left, self.first, self.count
        kernel, scores, margin, squares = self.kernel, self.scores, self.block.rows, self.chosen.squares
        if squares:
            side = min(CHUNK, self.block.lanes)
            down, across = delinearize(lane(side * side), (side, side))
            with kernel.loop(0, (count + side - 1) // side) as row, kernel.loop(0, -(-self.width // side)) as strip:
                key, column = row * side + down, strip * side + across
                at = margin + key, column
                scores.store(at, self._logits(first + key, left + column, scores.load(at)))

        def raise_maximum(key: Expr, maximum: list[Value]) -> list[Value]:
            at = margin + key, self.lanes
            logits = scores.load(at)
            if not squares:
                logits = self._logits(first + key, left + lane(self.width), logits.shuffle(range(self.width)))
                logits = logits.shuffle([min(n, self.width - 1) for n in range(self.block.columns)])
                scores.store(at, logits)
            return [logits.max(maximum[0])]  # this passes over a NaN, which reaches the total through its weight

        places = [(slot, constant(row), self.lanes) for row in range(2)]
        before = self.statistics.load(places[0])
        (maximum,) = kernel.fold(0, count, [before], raise_maximum)
        shift = maximum.eq(-math.inf).select(0, maximum)  # every key so far may be masked

        total = self._weigh(count, shift)
        factor = elemental.apply("exp", [before - shift])
        earlier = self.statistics.load(places[1])
        total = earlier * factor + total
        self.statistics.store_all(zip(places, (maximum, total), strict=True))
        scale = power_below_reciprocal(total)
        factor = factor * (scale / power_below_reciprocal(earlier))
        with kernel.loop(0, count) as key:
            scores.store((margin + key, self.lanes), scores.load((margin + key, self.lanes)) * scale)
        with kernel.loop(0, self.sums.shape.dims[1]) as feature:
            self.sums.store((slot, feature, self.lanes), self.sums.load((slot, feature, self.lanes)) * factor)

    def _weigh(self, count: Expr, shift: Value) -> Value:
        """The sum of the weights. Several keys go at once, since one exponential is a long chain of latencies."""
        kernel, memory, columns = self.kernel, self.scores.memory, self.block.columns
        together = max(1, _EXP_VECTORS // self.block.vectors)
        shifts = Value.join([shift] * together)
        for extra in range(together - 1):
            self.scores.store((self.block.rows + count + extra, self.lanes), self._constant(-math.inf))

        def step(number: Expr, total: list[Value]) -> list[Value]:
            at = kernel.indices.value((self.block.rows + number * together) * columns)
            weights = elemental.apply("exp", [memory.load(at, together * columns) - shifts])
            memory.store(at, weights)
            rows = [weights.shuffle(range(n * columns, (n + 1) * columns)) for n in range(together)]
            return [total[0] + sum(rows[1:], rows[0])]

        return kernel.fold(0, (count + together - 1) // together, [self._constant(0)], step)[0]

    def _logits(self, key: Expr, column: Expr, scores: Value) -> Value:
        kernel, dot, logits = self.kernel, self.chosen.scores, self.mixing.b
        index: Index = substitute(logits.index, self.mixing.point(self.batch, column=column, depth=key))
        assume_in_step(kernel, self.fusion, dot, elemental.convert(scores, dot.dtype), [logits.array], index)
        return kernel.value(logits.array, index).splat(scores.lanes)

    def finish(self) -> None:
        slot, left = self.slot, self.left
        kernel, side, lanes = self.kernel, self.chosen.mixing, lane(self.width)
        rows, features = side.brgemm.block.rows, self.mixing.sizes[1]
        total = self.statistics.load((slot, constant(1), lanes))
        scale = 1.0 / (total * power_below_reciprocal(total))
        with kernel.loop(0, side.tiles) as tile:
            top = window_start(kernel, tile, rows, features)
            with kernel.loop(tile * rows, top + rows, range(features)) as feature:
                at = offset_in(self.sums.shape, (slot, tile * rows + feature - top, ZERO))
                sums = self.sums.memory.load(kernel.indices.value(at), self.width)
                index = substitute(self.mixing.result, self.mixing.point(self.batch, feature, left + lanes))
                write_results(kernel, self.fusion, index, sums * scale)

    def _constant(self, number: float) -> Value:
        return self.kernel.builder.constant(number, self.block.multiplier.b, self.block.columns)
