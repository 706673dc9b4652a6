"""The second step of a nanokernel: its block becomes a `vector.contract` between transfer reads and writes."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from emitters.heroes.nanokernel.brgemm import Arguments, Brgemm, extended, take_brgemms
from emitters.ir.target import Config
from emitters.values.builder import INDEX, Builder
from hlo.dtypes import DType

_CONTRACTION = {
    "indexing_maps": "[affine_map<(m, n, k, p) -> (m, k, p)>, affine_map<(m, n, k, p) -> (k, n, p)>,"
    " affine_map<(m, n, k, p) -> (m, n)>]",
    "iterator_types": "[#vector.iterator_type<parallel>, #vector.iterator_type<parallel>,"
    " #vector.iterator_type<reduction>, #vector.iterator_type<reduction>]",
    "kind": "#vector.kind<add>",
}


def vectorize_brgemms(module: ir.Module, config: Config) -> None:
    for brgemm in take_brgemms(module, config):
        builder, arguments = brgemm.begin(module, config)
        _Contraction(builder, brgemm, arguments).emit()
        builder.finish()


class _Contraction:
    def __init__(self, builder: Builder, brgemm: Brgemm, arguments: Arguments) -> None:
        self.builder, self.brgemm, self.arguments = builder, brgemm, arguments
        self.views, self.multiplier = brgemm.views(builder, arguments), brgemm.multiplier
        self.step = self.multiplier.depth_multiple // self.multiplier.group
        self.origin = builder.index(0).raw

    def emit(self) -> None:
        builder, block, dtype = self.builder, self.brgemm.block, self.multiplier.accumulator
        shape, corner = [block.rows, block.columns], [self.origin] * 2
        zeros = self._zeros(dtype, shape)
        total = self._loop([], zeros)
        before = self._read(self.views.c, corner, dtype, shape)
        before = builder.op("arith.select", [self.arguments.resume.raw, before, zeros], [zeros.type]).result
        total = builder.op("arith.addf" if dtype.is_float else "arith.addi", [before, total], [zeros.type]).result
        builder.op("vector.transfer_write", [total, self.views.c, *corner], [], self._transfer(2, 2, "1, 1, 2, 0"))

    def _loop(self, counters: list[ir.Value], total: ir.Value) -> ir.Value:
        builder, loops, level = self.builder, self.arguments.loops, len(counters)
        if level == len(loops):
            return self._contract(counters, total)
        bounds = 0, loops[level].size, self.step if level == len(loops) - 1 else 1
        loop = builder.op("scf.for", [*(builder.index(n).raw for n in bounds), total], [total.type], None, 1)
        with builder.inside(body := builder.block(loop, 0, [builder.type(INDEX), total.type])):
            builder.op("scf.yield", [self._loop([*counters, body.arguments[0]], body.arguments[1])])
        return loop.result

    def _contract(self, counters: list[ir.Value], total: ir.Value) -> ir.Value:
        builder, multiplier, block, height = self.builder, self.multiplier, self.brgemm.block, self.brgemm.height
        a = self._zeros(multiplier.a, [block.rows, self.step, multiplier.group])
        for number, view in enumerate(self.views.a):
            at = [self.origin, *counters, self.origin]
            rows = self._read(view, at, multiplier.a, [height, self.step, multiplier.group], leading=True)
            place = {
                "offsets": builder.attribute(f"[{number * height}, 0, 0]"),
                "strides": builder.attribute("[1, 1, 1]"),
            }
            a = builder.op("vector.insert_strided_slice", [rows, a], [a.type], place).result
        at = [*counters, self.origin, self.origin]
        b = self._read(self.views.b, at, multiplier.b, [self.step, block.columns, multiplier.group])
        factors = [extended(builder, x, t, multiplier.accumulator) for x, t in ((a, multiplier.a), (b, multiplier.b))]
        attributes = {name: builder.attribute(text) for name, text in _CONTRACTION.items()}
        return builder.op("vector.contract", [*factors, total], [total.type], attributes).result

    def _read(
        self, view: ir.Value, at: Sequence[ir.Value], dtype: DType, shape: list[int], leading: bool = False
    ) -> ir.Value:
        builder = self.builder
        attributes = self._transfer(len(at), len(shape), f"1, {len(at)}, 1, 0", leading)
        operands = [view, *at, builder.constant(0, dtype).raw]
        kind = ir.VectorType.get(shape, builder.type(dtype))
        return builder.op("vector.transfer_read", operands, [kind], attributes).result

    def _transfer(self, rank: int, count: int, segments: str, leading: bool = False) -> dict[str, ir.Attribute]:
        """The vector spans the last `count` dimensions. With `leading`, it starts with the very first instead."""
        dims = [f"d{n}" for n in range(rank)]
        spanned = [dims[0 if leading else -count], *dims[1 - count :]]
        texts = {
            "permutation_map": f"affine_map<({', '.join(dims)}) -> ({', '.join(spanned)})>",
            "in_bounds": f"[{', '.join(['true'] * count)}]",
            "operandSegmentSizes": f"array<i32: {segments}>",
        }
        return {name: self.builder.attribute(text) for name, text in texts.items()}

    def _zeros(self, dtype: DType, shape: list[int]) -> ir.Value:
        kind = ir.VectorType.get(shape, self.builder.type(dtype))
        return self.builder.op("vector.broadcast", [self.builder.constant(0, dtype).raw], [kind]).result
