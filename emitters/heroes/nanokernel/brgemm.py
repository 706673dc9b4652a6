"""The first step: a batch-reduce GEMM on one register block, as a private function that kernels call.

    func.func private @brgemm(%a, %b, %c, %b_offset, %c_offset, %count, %resume, %row_offsets..., %loops...)

It adds the products of rows of A and a panel of B to a contiguous tile of C, which starts from zero unless `%resume`.
Each row of A has an offset of its own, so a row may be the patch of any pixel. The depth is a nest of loops, of which
the outermost runs `%count` times. Only the innermost loop's strides are fixed, and the other numbers are arguments, so
that kernels with the same block share one function whatever their shapes. The function's strided views say all of
this, and the passes `vectorize_brgemms` and `lower_nanokernels` work from them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from mlir import ir

from emitters.cpu.passes.views import DYNAMIC, reinterpreted
from emitters.heroes.nanokernel.isa import MULTIPLIERS, TILE_ROWS, Block, Multiplier
from emitters.ir.target import Config
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.builder.memory import Memory, memref_type
from hlo.dtypes import BF16, F16, PRED, DType

# On a function that is not yet lowered: the name of its multiplier.
NANOKERNEL = "fusion.nanokernel"

_ANY_SIZE = 1 << 40  # a bare pointer needs a static type, and the function serves buffers of every size
_SHORT_LOOP = 4  # an innermost loop of at most this many steps keeps its size, so that LLVM can unroll it


class Loop(NamedTuple):
    """`size` groups along the depth, with the elements that A and B advance by."""

    size: int
    a_stride: int
    b_stride: int


class GivenLoop(NamedTuple):
    """A `Loop` inside the function."""

    size: Value | int
    a_stride: Value | int
    b_stride: Value | int


class Arguments(NamedTuple):
    """A caller leaves `loops` out. Inside the function, the first has `trips` as its size."""

    a: Memory
    b: Memory
    c: Memory
    b_offset: Value
    c_offset: Value
    trips: Value
    resume: Value
    rows: list[Value]
    loops: tuple[GivenLoop, ...] = ()


class Views(NamedTuple):
    """A is [row, loops..., group] for each row offset, B is [loops..., column, group], and C is [row, column]."""

    a: list[ir.Value]
    b: ir.Value
    c: ir.Value


@dataclass(frozen=True)
class Brgemm:
    """The size of the outermost loop is not used.

    `member_stride` separates the members of a group in B. `row_stride` separates the rows of an AMX tile of A.
    """

    block: Block
    loops: tuple[Loop, ...]
    member_stride: int = 1
    row_stride: int = 1

    @property
    def multiplier(self) -> Multiplier:
        return self.block.multiplier

    @property
    def height(self) -> int:
        """The rows that share one offset."""
        return TILE_ROWS if self.multiplier.tiles else 1

    @cached_property
    def shared(self) -> Brgemm:
        """What the function knows of its loops. The rest is `DYNAMIC`, and an argument."""
        *outer, last = self.loops
        last = last if outer and last.size <= _SHORT_LOOP else last._replace(size=DYNAMIC)
        return replace(self, loops=(*[Loop(DYNAMIC, DYNAMIC, DYNAMIC)] * len(outer), last))

    @cached_property
    def name(self) -> str:
        strides = repr((self.shared.loops, self.member_stride, self.row_stride))
        digest = hashlib.sha256(strides.encode()).hexdigest()[:12]
        return f"brgemm_{self.multiplier.name}_{self.block.rows}x{self.block.columns}_{digest}"

    def call(self, builder: Builder, arguments: Arguments) -> None:
        if self.name not in ir.SymbolTable(builder.module.operation):
            self.shared._define(builder.module, builder.config)
        numbers = zip(chain(*self.loops), chain(*self.shared.loops), strict=True)
        _, *given = (number for number, known in numbers if known == DYNAMIC)
        memories = [
            strided_view(builder, m, 0, [_ANY_SIZE], [1], memref_type(m.dtype, _ANY_SIZE)) for m in arguments[:3]
        ]
        scalars = [value.raw for value in (*arguments[3:7], *arguments.rows, *map(builder.index, given))]
        builder.op("func.call", [*memories, *scalars], [], {"callee": ir.FlatSymbolRefAttr.get(self.name)})

    def begin(self, module: ir.Module, config: Config) -> tuple[Builder, Arguments]:
        """Start the function, with an empty body."""
        dtypes = self.multiplier.a, self.multiplier.b, self.multiplier.accumulator
        index, flag = ir.IndexType.get(), ir.IntegerType.get_signless(1)
        rows, given = self.block.rows // self.height, list(chain(*self.shared.loops)).count(DYNAMIC) - 1
        scalars = [index, index, index, flag, *[index] * (rows + given)]
        builder = Builder(module, self.name, [*(memref_type(t, _ANY_SIZE) for t in dtypes), *scalars], config)
        builder.function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        a, b, c = (Memory(builder, raw, t, _ANY_SIZE) for raw, t in zip(builder.arguments, dtypes, strict=False))
        values = [Value(builder, raw, PRED if n == 3 else INDEX) for n, raw in enumerate(builder.arguments[3:])]
        b_offset, c_offset, trips, resume, *rest = values
        numbers = iter([trips, *rest[rows:]])
        loops = tuple(GivenLoop(*(next(numbers) if n == DYNAMIC else n for n in loop)) for loop in self.shared.loops)
        return builder, Arguments(a, b, c, b_offset, c_offset, trips, resume, rest[:rows], loops)

    def views(self, builder: Builder, arguments: Arguments) -> Views:
        """Mark the function, and give it the views that describe it."""
        builder.function.attributes[NANOKERNEL] = ir.StringAttr.get(self.multiplier.name)
        block, group = self.block, self.multiplier.group
        sizes, a_steps, b_steps = zip(*arguments.loops, strict=True)
        a_strides = [self.row_stride, *a_steps, 1]
        b_strides = [*b_steps, 1 if self.multiplier.flat else group, self.member_stride]
        return Views(
            [
                strided_view(builder, arguments.a, row, [self.height, *sizes, group], a_strides)
                for row in arguments.rows
            ],
            strided_view(builder, arguments.b, arguments.b_offset, [*sizes, block.columns, group], b_strides),
            strided_view(builder, arguments.c, arguments.c_offset, [block.rows, block.columns], [block.columns, 1]),
        )

    def _define(self, module: ir.Module, config: Config) -> None:
        builder, arguments = self.begin(module, config)
        views, multiplier, columns = self.views(builder, arguments), self.multiplier, self.block.columns
        scalar = builder.type(multiplier.accumulator)
        with builder.when(~arguments.resume):
            zero = builder.constant(0, multiplier.accumulator).raw
            fill = builder.op("linalg.fill", [zero, views.c], [], _segments(builder, 1, 1), 1)
            with builder.inside(body := builder.block(fill, 0, [scalar, scalar])):
                builder.op("linalg.yield", [body.arguments[0]])

        count = len(views.a)
        starts = [arguments.c_offset + n * self.height * columns for n in range(count)]
        tiles = [strided_view(builder, arguments.c, start, [self.height, columns], [columns, 1]) for start in starts]
        depth = ", ".join(f"k{n}" for n in range(len(self.loops)))
        results = [f"m, {depth}, p"] * count + [f"{depth}, n, p"] + ["m, n"] * count
        maps = ", ".join(f"affine_map<(m, n, {depth}, p) -> ({result})>" for result in results)
        kinds = ["parallel"] * 2 + ["reduction"] * (len(self.loops) + 1)
        attributes = _segments(builder, count + 1, count) | {
            "indexing_maps": builder.attribute(f"[{maps}]"),
            "iterator_types": builder.attribute("[" + ", ".join(f"#linalg.iterator_type<{k}>" for k in kinds) + "]"),
        }
        generic = builder.op("linalg.generic", [*views.a, views.b, *tiles], [], attributes, 1)
        body = builder.block(
            generic, 0, [builder.type(multiplier.a)] * count + [builder.type(multiplier.b)] + [scalar] * count
        )
        with builder.inside(body):
            raws = list(body.arguments)
            *rows, column = (
                Value(builder, extended(builder, raw, dtype, multiplier.accumulator), multiplier.accumulator)
                for raw, dtype in zip(raws, [*[multiplier.a] * count, multiplier.b], strict=False)
            )
            totals = [Value(builder, raw, multiplier.accumulator) for raw in raws[count + 1 :]]
            builder.op("linalg.yield", [(t + row * column).raw for t, row in zip(totals, rows, strict=True)])
        builder.finish()


def take_brgemms(module: ir.Module, config: Config) -> Iterator[Brgemm]:
    """Remove each marked function, and give what its views describe. The caller defines it again."""
    functions = [op.operation for op in module.body.operations if NANOKERNEL in op.attributes]
    for function in functions:
        multiplier = MULTIPLIERS[function.attributes[NANOKERNEL].value]
        block = function.regions[0].blocks[0]
        a, b = (next(iter(argument.uses)).owner.results[0].type for argument in list(block.arguments)[:2])
        (row_stride, *a_strides, _), (*b_strides, _, member_stride) = (kind.layout.strides for kind in (a, b))
        lanes = config.target.vector_bytes // multiplier.accumulator.bytes
        rows = sum(1 for _ in block.arguments[0].uses) * a.shape[0]
        loops = tuple(map(Loop, b.shape, a_strides, b_strides))
        function.erase()
        yield Brgemm(Block(multiplier, rows, b.shape[-2] // lanes, lanes), loops, member_stride, row_stride)


def extended(builder: Builder, raw: ir.Value, dtype: DType, accumulator: DType) -> ir.Value:
    """A scalar or a vector of any rank, in the accumulator's type."""

    def of(element: ir.Type) -> list[ir.Type]:
        return [ir.VectorType.get(raw.type.shape, element) if isinstance(raw.type, ir.VectorType) else element]

    if dtype is accumulator:
        return raw
    if dtype in (BF16, F16):
        raw = builder.op("arith.bitcast", [raw], of(ir.BF16Type.get() if dtype is BF16 else ir.F16Type.get())).result
    name = "arith.extf" if dtype.is_float else "arith.extsi" if dtype.is_signed else "arith.extui"
    return builder.op(name, [raw], of(builder.type(accumulator))).result


def _segments(builder: Builder, *counts: int) -> dict[str, ir.Attribute]:
    return {"operandSegmentSizes": builder.attribute(f"array<i32: {', '.join(map(str, counts))}>")}


def strided_view(
    builder: Builder,
    memory: Memory,
    offset: Value | int,
    sizes: Sequence[Value | int],
    strides: Sequence[Value | int],
    kind: ir.Type | None = None,
) -> ir.Value:
    (start,), shape, steps = (
        [n.raw if isinstance(n, Value) else n for n in each] for each in ([offset], sizes, strides)
    )
    return reinterpreted(builder, memory.raw, start, shape, steps, kind)
