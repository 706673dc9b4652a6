"""The backward pass of attention as one kernel. Only one panel of queries has its scores at a time.

Scores are [key, query], with lanes along the queries, as in the forward kernel. The op's body has three kinds of dot:
one that *scores* keys against queries, one that *mixes* along the keys, and one that *spreads* along the queries, whose
result is a sum over all panels. Between them, each reduction along the keys takes a pass over the panel.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property

from emitters.heroes.nanokernel import isa
from emitters.heroes.nanokernel.attention import farthest
from emitters.heroes.nanokernel.brgemm import Arguments, Brgemm, DepthLoop
from emitters.heroes.nanokernel.isa import RegisterBlock
from emitters.heroes.nanokernel.operands import runs, source_of
from emitters.heroes.nanokernel.packing import CHUNK, Packer, window_start
from emitters.heroes.nanokernel.product import product_of
from emitters.heroes.solo import live_results
from emitters.ir.accesses import op_cost
from emitters.ir.backend import Backend
from emitters.ir.building import allocate, below, counter, groups, in_turn, loop, share, where, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Access, Primitive, Repeats, Role, Schedule, Storage
from emitters.ir.target import Config
from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from emitters.values.monoid import Monoid
from emitters.values.site import Site
from hlo.dtypes import F64, PRED
from hlo.frozen import frozen
from hlo.ir import Instruction, copied, post_order
from indexing.expr import ZERO, Expr, Index, constant
from indexing.reads import delinearize, identity_index, offset_in
from indexing.rounding import round_up

_KEYS = 96  # of a block, whose weights stay in the L1 cache. Every height of a register block divides it
_HEIGHTS = (8, 6, 4, 3, 2, 1)
_WHOLE_TILES = math.lcm(*_HEIGHTS)  # keys: a tile that spreads must not reach into keys that were skipped
_MOST_VECTORS = 4
_COSTLY = 8  # instructions, from which a value is kept for a later pass and not computed again
_TASKS = 16  # fewer batches than this share out their panels, and each share has its own sums to spread into
_MOST_GROUPS = 64  # each has a panel of scores in the arena
_ELEMENTWISE_CYCLES = 24  # for each vector of scores


@frozen
class KeyPass:
    """One walk along the keys: it computes `dots`, and then `reductions`, and keeps some values for later."""

    dots: Sequence[Instruction]
    loaded: Sequence[Instruction]
    kept: Sequence[Instruction]
    reductions: Sequence[Instruction]


class Gradient:
    """The op's body in terms of its operands, cut into passes. The last pass feeds the `products`."""

    def __init__(self, fusion: Fusion, config: Config) -> None:
        self.fusion, self.op, self.config = fusion, (op := fusion.stages[0].hero), config
        everything = copied(op["body"].roots, dict(zip(op["body"].parameters, op.operands, strict=True)))
        self.results = {everything[number]: result for number, result in live_results(fusion).items()}
        self.steps = [step for step in post_order(everything, set(op.operands)) if step not in op.operands]
        self.reductions = [step for step in self.steps if step.opcode == "reduce"]
        self.scoring = [step for step in self.steps if step.opcode == "dot" and step not in everything]
        self.mixing = [dot for dot in self.results if dot.operands[0] in op.operands]
        self.spreading = [dot for dot in self.results if dot not in self.mixing]
        self.dims, self.dtype = self.scoring[0].dims, op.dtype
        *self.batch, self.keys, self.queries = self.dims
        self.block = self.block_for(self.queries)
        self.slots: dict[Instruction, int] = {}
        self.passes = self._passes()

    def block_for(self, columns: int) -> RegisterBlock:
        multiplier, target = isa.FMA_F64 if self.dtype is F64 else isa.FMA_F32, self.config.target
        lanes, spare = target.vector_bytes // self.dtype.bytes, not isa.fuses(self.config)
        widths = range(1, min(_MOST_VECTORS, -(-columns // lanes)) + 1)
        blocks = (RegisterBlock(multiplier, rows, vectors, lanes) for vectors in widths for rows in _HEIGHTS)
        fitting = (block for block in blocks if block.registers + spare <= target.vector_registers)
        return min(fitting, key=lambda block: -(-columns // block.columns) * block.cycles / block.rows)

    def weights_of(self, dot: Instruction) -> Instruction:
        return dot.operands[dot in self.mixing]

    def _passes(self) -> list[KeyPass]:
        """Also gives each value that is kept a slot, which a value that has died may have held."""
        levels = dict.fromkeys(self.op.operands, 0)
        for step in self.steps:
            levels[step] = max((levels[operand] for operand in step.operands), default=0) + (step.opcode == "reduce")
        reductions = [[r for r in self.reductions if levels[r] == n + 1] for n in range(max(levels.values()))]
        goals = [*([r.operands[0] for r in each] for each in reductions), list(map(self.weights_of, self.results))]
        given, costly, loads = {*self.op.operands, *self.reductions, *self.scoring}, list[Instruction](), []
        for values in goals:
            reached = post_order(values, {*given, *costly})
            loads.append(([step for step in reached if step in self.scoring or step in costly], reached))
            costly += [
                s for s in reached if s not in {*given, *costly} and s.dims == self.dims and op_cost(s) >= _COSTLY
            ]
        passes, held = [], dict[int, Instruction]()

        def place(value: Instruction) -> Instruction:
            self.slots[value] = next(slot for slot in range(len(held) + 1) if slot not in held)
            held[self.slots[value]] = value
            return value

        for number, ((loaded, reached), own) in enumerate(zip(loads, [*reductions, []], strict=True)):
            later = {value for each, _ in loads[number + 1 :] for value in each}
            dots = [place(dot) for dot in loaded if dot not in self.slots]
            held = {slot: value for slot, value in held.items() if value in later}
            passes.append(KeyPass(dots, loaded, [place(s) for s in reached if s in later and s not in self.slots], own))
        return passes

    @cached_property
    def panels(self) -> int:
        return -(-self.queries // self.block.columns)

    @cached_property
    def parts(self) -> int:
        return min(self.panels, -(-_TASKS // math.prod(self.batch)))

    @cached_property
    def groups(self) -> int:
        return min(math.prod(self.batch) * self.parts, _MOST_GROUPS)

    @cached_property
    def scores(self) -> Instruction:
        slots = max(self.slots.values()) + 1
        return workspace("scores", self.dtype, self.groups, slots, round_up(self.keys, _KEYS), self.block.columns)

    @cached_property
    def sums(self) -> dict[Instruction, Instruction]:
        """For each spreading dot: [task, panel of features, key, feature]."""
        tasks, keys = math.prod(self.batch) * self.parts, round_up(self.keys, _KEYS)
        widths = {dot: self.block_for(dot.dims[-1]).columns for dot in self.spreading}
        return {d: workspace("sums", self.dtype, tasks, -(-d.dims[-1] // n), keys, n) for d, n in widths.items()}

    @cached_property
    def scratch(self) -> dict[tuple[str, Instruction], Instruction]:
        dtype, width = self.dtype, self.block.columns
        shapes: dict[tuple[str, Instruction], Sequence[int]] = {("reduced", r): (width,) for r in self.reductions}
        shapes |= {("weights", self.weights_of(dot)): (_KEYS, width) for dot in self.results}
        shapes |= {("packed", dot): (round_up(dot.operands[1].dims[-1], CHUNK), width) for dot in self.scoring}
        shapes |= {("packed", dot): (sums.dims[1], width + CHUNK, sums.dims[3]) for dot, sums in self.sums.items()}
        shapes |= {("mixed", dot): (round_up(dot.dims[-2], self.block.rows), width) for dot in self.mixing}
        return {
            (name, value): workspace(name, value.dtype if name == "reduced" else dtype, *dims)
            for (name, value), dims in shapes.items()
        }


def is_stored(op: Instruction, number: int) -> bool:
    """Whether an operand is read in place by nanokernels, or once for each score, and so needs a buffer."""
    body = op["body"]
    parameter = body.parameters[number]
    return not all(user.opcode == "dot" and user.operands[0] is not parameter for user in body.users[parameter])


def plan_attention_gradient(fusion: Fusion, backend: Backend) -> Schedule:
    g = Gradient(fusion, backend.config)
    width, batches = g.block.columns, math.prod(g.batch)
    group, task, panel = counter("group", g.groups), counter("task", batches * g.parts), counter("panel", g.panels)
    turn, query = counter("turn", -(-g.panels // g.parts)), counter("query", width)
    number, part = delinearize(task if batches * g.parts > g.groups else group, (batches, g.parts))
    batch, inside = delinearize(number, g.batch), (below(panel * width + query, g.queries),)

    def step(method: Callable[[_Panel], None]) -> Callable[[KernelBuilder, Site], None]:
        return lambda kernel, site: method(_Panel(kernel, g, *site.each((group, number, part, panel))))

    def clear(kernel: KernelBuilder, site: Site) -> None:
        for sums in g.sums.values():
            memory, size, lanes = kernel.stored[sums].memory, math.prod(sums.dims[1:]), sums.dims[3]
            with kernel.loop(0, size // lanes) as row:
                at = kernel.indices.value(site(number * g.parts + part) * size + row * lanes)
                memory.store(at, kernel.builder.constant(0, g.dtype, lanes))

    depths = [dot.operands[0].dims[-1] for dot in (*g.scoring, *g.mixing)] + [dot.dims[-1] for dot in g.spreading]
    cycles = g.keys * (sum(depths) * g.block.cycles / g.block.rows + _ELEMENTWISE_CYCLES * g.block.vectors)
    reads = [Access(operand, identity_index(operand.dims, "e")) for operand in g.op.operands]
    writes = [Access(g.results[d], (*batch, counter("e", d.dims[-2]), panel * width + query), inside) for d in g.mixing]
    repeats = Repeats.OVERLAP if g.queries % width else Repeats.NEVER
    name = f"take a panel through {len(g.passes)} passes along the keys"
    core = Primitive(name, step(_Panel.emit), (counter("key", g.keys), query), reads, writes, cycles, repeats)
    # A part takes every so many panels, which evens out the work under a causal mask.
    body = (Primitive("clear the sums", clear), *loop(Role.SERIAL, turn, *where(panel, turn * g.parts + part, core)))
    body = share(task, group, *body) if batches * g.parts > g.groups else body
    first = groups([group], *allocate(Storage.SCRATCH, list(g.scratch.values()), *body))
    return allocate(Storage.ARENA, [g.scores, *g.sums.values()], *in_turn(first, *(_join(g, d) for d in g.spreading)))


def _join(g: Gradient, dot: Instruction) -> Schedule:
    """Add up the parts in order."""
    sums, features = g.sums[dot], dot.dims[-1]
    number, block = counter("batch", math.prod(g.batch)), counter("block", -(-g.keys // _KEYS))
    row, feature, width = counter("row", _KEYS), counter("feature", features), min(sums.dims[3], features)

    def emit(kernel: KernelBuilder, site: Site) -> None:
        first, task, zero = site(block) * _KEYS, site(number) * g.parts, kernel.builder.constant(0, g.dtype, width)
        with kernel.loop(first, first + _KEYS, range(g.keys)) as key, kernel.loop(0, sums.dims[1]) as panel:
            held = kernel.stored[sums]
            (total,) = kernel.fold(
                0, g.parts, [zero], lambda n, x: [x[0] + held.load((task + n, panel, key, lane(width)))]
            )
            columns = window_start(kernel, panel, width, features) + lane(width)
            kernel.outputs[g.results[dot]].store((*delinearize(site(number), g.batch), key, columns), total)

    key = block * _KEYS + row
    writes = [Access(g.results[dot], (*delinearize(number, g.batch), key, feature), (below(key, g.keys),))]
    repeats = Repeats.OVERLAP if features % width else Repeats.NEVER
    leaf = Primitive("add up the parts", emit, (row, feature), (), writes, _KEYS * features * g.parts / 2, repeats)
    return groups([number, block], leaf)


class _Panel:
    def __init__(self, kernel: KernelBuilder, g: Gradient, group: Expr, number: Expr, part: Expr, panel: Expr) -> None:
        self.kernel, self.g, self.group, self.number, self.panel = kernel, g, group, number, panel
        self.task, self.batch, self.width = number * g.parts + part, delinearize(number, g.batch), g.block.columns
        self.left, self.lanes = window_start(kernel, panel, self.width, g.queries), lane(self.width)
        self.scratch = {key: kernel.stored[array] for key, array in g.scratch.items()}
        self.scores = kernel.stored[g.scores]

    def emit(self) -> None:
        kernel, g, (*earlier, last) = self.kernel, self.g, self.g.passes
        builder, queries = kernel.builder, self.left + self.lanes
        self._pack()

        def attempt(state: list[Value]) -> list[Value]:
            """If a reduction is out of its bounds, the keys that were skipped may matter, and all are taken."""
            for each in earlier:
                self._walk(each, state[0])
            wrong = builder.constant(False, PRED)
            for reduction, (low, high) in zip(g.reductions, g.op["bounds"], strict=False):
                result = elemental.convert(self.scratch["reduced", reduction].load((self.lanes,)), g.dtype)
                wrong |= (~((result > low) & (result < high))).any()
            return [wrong.select(g.keys, state[0]), wrong & (state[0] < g.keys)]

        reach = builder.index(g.keys)
        if g.op["bounds"]:
            reach = farthest(kernel.value(g.op.operands[-1], (queries,))).max(1)
            reach = ((reach + _WHOLE_TILES - 1) / _WHOLE_TILES * _WHOLE_TILES).min(g.keys)
        reach, _ = builder.while_([reach, builder.constant(True, PRED)], lambda state: state[1], attempt)
        self._walk(last, reach, self._multiply)
        for dot in g.mixing:
            with kernel.loop(0, dot.dims[-2]) as feature:
                mixed = self.scratch["mixed", dot].load((feature, self.lanes))
                kernel.outputs[g.results[dot]].store((*self.batch, feature, queries), mixed)

    def _pack(self) -> None:
        kernel, g = self.kernel, self.g
        for dot in (*g.scoring, *g.spreading):
            product, packed = product_of(dot, g.op.operands), self.scratch["packed", dot]
            features, source = dot.operands[1].dims[-1], source_of(product.b, g.fusion).offset
            if dot in g.scoring:
                transposes = bool(source and runs(source, product.depth) == [(features, 1)])
                packer, span = Packer(kernel, product, g.block, transposes), (self.panel, self.panel + 1)
                packer.pack(self.number, span, ZERO, constant(features), packed.memory, lambda _, k: k * self.width)
            else:
                transposes = bool(source and runs(source, product.depth) == [(g.queries, 1)])
                packer, span = (
                    Packer(kernel, product, g.block_for(features), transposes),
                    (ZERO, constant(packed.shape.dims[0])),
                )
                packer.pack(
                    self.number, span, self.left, constant(self.width), packed.memory,
                    lambda panel, k, shape=packed.shape: offset_in(shape, (panel, k, ZERO)),  # type: ignore[misc]
                )  # fmt: skip

    def _walk(self, this: KeyPass, reach: Value, then: Callable[[Expr, Expr], None] | None = None) -> None:
        """`then` gets the first key and the count of each block, whose weights are in scratch."""
        kernel, g = self.kernel, self.g
        monoids, stop = list(map(Monoid.of, this.reductions)), kernel.indices.bind(reach, 1, g.keys)
        starts = [monoid.start(kernel)[0].splat(self.width) for monoid in monoids]

        def merged(first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
            return [monoid.merge([a], [b])[0] for monoid, a, b in zip(monoids, first, second, strict=True)]

        def block(number: Expr, totals: list[Value]) -> list[Value]:
            first = number * _KEYS
            count = kernel.indices.clamped(stop - first, 1, _KEYS)
            for dot in this.dots:
                self._score(dot, first, count)
            own = kernel.fold(
                0, count, starts, lambda k, partial: merged(partial, self._row(this, first, k, bool(then)))
            )
            if then:
                then(first, count)
            return merged(totals, own)

        totals = kernel.fold(0, (stop + _KEYS - 1) // _KEYS, starts, block)
        for monoid, total in zip(monoids, totals, strict=True):
            self.scratch["reduced", monoid.instruction].store((self.lanes,), monoid.finish(kernel, [total])[0])

    def _row(self, this: KeyPass, first: Expr, row: Expr, is_last: bool) -> list[Value]:
        """For one key, what the pass reduces."""
        kernel, g, key = self.kernel, self.g, first + row
        index: Index = (*self.batch, key, self.left + self.lanes)
        for value in this.loaded:
            held = self.scores.load((self.group, constant(g.slots[value]), key, self.lanes))
            kernel.assume(value, index, elemental.convert(held, value.dtype))
        for reduction in g.reductions:
            kernel.assume(reduction, (*self.batch, index[-1]), self.scratch["reduced", reduction].load((self.lanes,)))
        for value in this.kept:
            held = elemental.convert(kernel.value(value, index), g.dtype)
            self.scores.store((self.group, constant(g.slots[value]), key, self.lanes), held)
        for weights in dict.fromkeys(map(g.weights_of, g.results)) if is_last else ():
            self.scratch["weights", weights].store((row, self.lanes), kernel.value(weights, index))
        return [kernel.value(reduction.operands[0], index) for reduction in this.reductions]

    def _score(self, dot: Instruction, first: Expr, count: Expr) -> None:
        """Rows past the last key repeat it."""
        kernel, g, keys, height = self.kernel, self.g, self.kernel.stored[dot.operands[0]], self.g.block.rows
        with kernel.loop(0, (count + height - 1) // height) as tile:
            top = first + tile * height
            rows = [(*self.batch, kernel.indices.clamped(top + n, 0, g.keys - 1), ZERO) for n in range(height)]
            at = offset_in(g.scores.shape, (self.group, constant(g.slots[dot]), top, ZERO))
            a = keys.memory, [offset_in(keys.shape, row) for row in rows], 1
            b = self.scratch["packed", dot].memory, ZERO
            self._call(g.block, a, b, (self.scores.memory, at), constant(keys.shape.dims[-1]), ZERO)

    def _multiply(self, first: Expr, count: Expr) -> None:
        kernel, g = self.kernel, self.g
        for dot in g.mixing:
            keys, mixed, height = kernel.stored[dot.operands[0]], self.scratch["mixed", dot], g.block.rows
            with kernel.loop(0, mixed.shape.dims[0] // height) as tile:
                features = [kernel.indices.clamped(tile * height + n, 0, dot.dims[-2] - 1) for n in range(height)]
                a = keys.memory, [offset_in(keys.shape, (*self.batch, first, f)) for f in features], dot.dims[-2]
                b = self.scratch["weights", dot.operands[1]].memory, ZERO
                self._call(g.block, a, b, (mixed.memory, tile * height * self.width), count, first)
        done = kernel.indices.clamped(self.panel * self.width - self.left, 0, self.width - 1)  # by the panel before
        for dot in g.spreading:
            block, packed, sums = g.block_for(dot.dims[-1]), self.scratch["packed", dot], kernel.stored[g.sums[dot]]
            with (
                kernel.loop(0, sums.shape.dims[1]) as panel,
                kernel.loop(0, (count + block.rows - 1) // block.rows) as tile,
            ):
                rows = [(tile * block.rows + n) * self.width + done for n in range(block.rows)]
                a = self.scratch["weights", dot.operands[0]].memory, rows, 1
                b = packed.memory, offset_in(packed.shape, (panel, done, ZERO))
                c = sums.memory, offset_in(sums.shape, (self.task, panel, first + tile * block.rows, ZERO))
                self._call(block, a, b, c, self.width - done, constant(1))

    def _call(
        self, block: RegisterBlock, a: tuple[Memory, list[Expr], int], b: tuple[Memory, Expr], c: tuple[Memory, Expr],
        trips: Expr, resume: Expr,
    ) -> None:  # fmt: skip
        """A has its rows and its stride along the depth. C starts from zero where `resume` is 0."""
        value = self.kernel.indices.value
        scalars = value(b[1]), value(c[1]), value(trips), value(resume) > 0
        arguments = Arguments(a[0], b[0], c[0], *scalars, list(map(value, a[1])))
        Brgemm(block, (DepthLoop(0, a[2], block.columns),)).call(self.kernel.builder, arguments)
