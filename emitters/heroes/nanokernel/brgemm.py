"""The first step: a batch-reduce GEMM on one register block, as a private function that kernels call.

    func.func private @brgemm(%a, %b, %c, %b_offset, %c_offset, %count, %resume, %row_offsets..., %loops...)

It adds the products of rows of A and a panel of B to a contiguous tile of C, which starts from zero unless `%resume`.
Each row of A has an offset of its own, so a row may be the patch of any pixel. The depth is a nest of loops, of which
the outermost runs `%count` times. Only the innermost loop's strides are fixed, and the other numbers are arguments, so
that kernels with the same block share one function whatever their shapes.
"""

from __future__ import annotations

import hashlib
from functools import cached_property
from itertools import chain
from typing import NamedTuple

from mlir import ir

from emitters.heroes.nanokernel.isa import TILE_ROWS, RegisterBlock
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.builder.marks import NANOKERNEL
from emitters.values.builder.memory import Memory
from emitters.values.builder.shared import call_shared
from emitters.values.builder.views import DYNAMIC, reinterpreted
from hlo.dtypes import BF16, F16, PRED, DType
from hlo.frozen import frozen

_SHORT_LOOP = 4  # an innermost loop of at most this many steps keeps its size, so that LLVM can unroll it


class DepthLoop(NamedTuple):
    """`size` groups along the depth, with the elements that A and B advance by."""

    size: int
    a_stride: int
    b_stride: int


class Arguments(NamedTuple):
    a: Memory
    b: Memory
    c: Memory
    b_offset: Value
    c_offset: Value
    trips: Value
    resume: Value
    rows: list[Value]


@frozen
class Brgemm:
    """The size of the outermost loop is not used.

    `member_stride` separates the members of a group in B. `row_stride` separates the rows of an AMX tile of A.
    """

    block: RegisterBlock
    loops: tuple[DepthLoop, ...]
    member_stride: int = 1
    row_stride: int = 1

    @property
    def height(self) -> int:
        """The rows that share one offset."""
        return TILE_ROWS if self.block.multiplier.tiles else 1

    @cached_property
    def fixed(self) -> tuple[int, ...]:
        """The numbers of `loops`, with `DYNAMIC` for those that are arguments."""
        *outer, last = self.loops
        return (*[DYNAMIC] * 3 * len(outer), last.size if outer and last.size <= _SHORT_LOOP else DYNAMIC, *last[1:])

    @cached_property
    def name(self) -> str:
        digest = hashlib.sha256(repr((self.fixed, self.member_stride, self.row_stride)).encode()).hexdigest()[:12]
        return f"brgemm_{self.block.multiplier.name}_{self.block.rows}x{self.block.columns}_{digest}"

    def call(self, builder: Builder, arguments: Arguments) -> None:
        _, *given = (number for number, known in zip(chain(*self.loops), self.fixed, strict=True) if known == DYNAMIC)
        call_shared(builder, self.name, arguments[:3], [*arguments[3:7], *arguments.rows, *given], self._define)

    def _define(self, builder: Builder, *_: object) -> None:
        """One `linalg.generic`: A is [row, loops..., group] at each row offset, and B is [loops..., column, group]."""
        multiplier, height, columns = self.block.multiplier, self.height, self.block.columns
        group, accumulator, count = multiplier.group, multiplier.accumulator, self.block.rows // height
        tile = [*[1] * (len(self.loops) - 1), multiplier.depth_multiple // group, group]
        builder.function.attributes[NANOKERNEL] = ir.DenseI64ArrayAttr.get(tile)

        a, b, c, b_offset, c_offset, trips, resume, *rest = builder.arguments
        given = iter([trips, *rest[count:]])
        numbers = [next(given) if number == DYNAMIC else number for number in self.fixed]
        # No loop is empty, and saying so spares each its test on entry.
        sizes = [n if isinstance(n, int) else Value(builder, n, INDEX).max(1).raw for n in numbers[::3]]
        a_strides, b_strides = [self.row_stride, *numbers[1::3], 1], [*numbers[2::3], 1 if multiplier.flat else group]
        rows = [reinterpreted(builder, a, offset, [height, *sizes, group], a_strides) for offset in rest[:count]]
        panel = reinterpreted(builder, b, b_offset, [*sizes, columns, group], [*b_strides, self.member_stride])
        starts = [Value(builder, c_offset, INDEX) + n * height * columns for n in range(count)]
        sums = [reinterpreted(builder, c, start.raw, [height, columns], [columns, 1]) for start in starts]

        scalar = builder.type(accumulator)
        with builder.when(~Value(builder, resume, PRED)):
            for view in sums:
                fill = builder.op("linalg.fill", [builder.constant(0, accumulator).raw, view], [], _segments(1, 1), 1)
                with builder.inside(body := builder.block(fill, 0, [scalar, scalar])):
                    builder.op("linalg.yield", [body.arguments[0]])

        depth = ", ".join(f"k{n}" for n in range(len(self.loops)))
        results = [f"m, {depth}, p"] * count + [f"{depth}, n, p"] + ["m, n"] * count
        maps = ", ".join(f"affine_map<(m, n, {depth}, p) -> ({result})>" for result in results)
        kinds = ", ".join(f"#linalg.iterator_type<{kind}>" for kind in ["parallel"] * 2 + ["reduction"] * len(tile))
        attributes = {
            "indexing_maps": builder.attribute(f"[{maps}]"),
            "iterator_types": builder.attribute(f"[{kinds}]"),
        }
        generic = builder.op("linalg.generic", [*rows, panel, *sums], [], attributes | _segments(count + 1, count), 1)
        dtypes = [*[multiplier.a] * count, multiplier.b, *[accumulator] * count]
        with builder.inside(body := builder.block(generic, 0, list(map(builder.type, dtypes)))):
            values = [_extended(builder, *pair, accumulator) for pair in zip(body.arguments, dtypes, strict=True)]
            pairs = zip(values[:count], values[count + 1 :], strict=True)
            builder.op("linalg.yield", [(total + row * values[count]).raw for row, total in pairs])


def _extended(builder: Builder, raw: ir.Value, dtype: DType, accumulator: DType) -> Value:
    if dtype not in (BF16, F16):
        return Value(builder, raw, dtype).to(accumulator)
    narrow = builder.op("arith.bitcast", [raw], [ir.Type.parse(dtype.name)]).result
    return Value(builder, builder.op("arith.extf", [narrow], [builder.type(accumulator)]).result, accumulator)


def _segments(*counts: int) -> dict[str, ir.Attribute]:
    return {"operandSegmentSizes": ir.DenseI32ArrayAttr.get(counts)}
