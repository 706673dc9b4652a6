"""Choosing a product's orientation, multiplier and register block, and how each operand reaches the nanokernel.

Nothing here depends on the thread count. Costs are cycles, fitted by eye to timings on Zen 3.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from emitters.heroes.nanokernel import isa
from emitters.heroes.nanokernel.epilogue import UNSIGNED_OFFSET
from emitters.heroes.nanokernel.isa import Multiplier, RegisterBlock
from emitters.heroes.nanokernel.operands import (
    OperandLoad,
    OperandPlace,
    Run,
    in_place,
    runs,
    source_of,
    staged,
    stride_penalty,
)
from emitters.heroes.nanokernel.packing import CHUNK
from emitters.heroes.nanokernel.product import Axes, Operand, Product, accumulator_of, product_of, spread
from emitters.ir.backend import Backend
from emitters.ir.fusion import Fusion
from emitters.ir.target import Config
from hlo import ops
from hlo.dtypes import S8, U8
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.expr import Expr, of_atom, variable_atom
from indexing.reads import offset_in

_CALL = 40  # one call of a nanokernel, with its loop's exit
_COPY, _TRANSPOSE, _MASK = 2.5, 7, 5  # for each vector
_STRIDED, _GATHERED = 1.5, 4  # for each element
_PACKING_CODE, _TRANSPOSING_CODE = 100, 200  # instructions
_TYPICAL_DEPTH = 512  # of a cache block


class Panels(NamedTuple):
    """B where it lies, with the strides between groups along the depth and between the members of a group."""

    place: OperandPlace
    stride: int
    member_stride: int


class Rows(NamedTuple):
    """One way to read A: its `loops` along the depth, its factor on the nanokernel's time, and its own cycles."""

    place: OperandPlace
    loops: tuple[Run, ...]
    penalty: float
    staging: float

    def cost(self, compute: float) -> float:
        return compute * self.penalty + self.staging


@frozen
class Layout:
    """The product's operands have the multiplier's types. `depth` has A's loops, in groups.

    B is read from `panels`, or is else packed. With `offset_a`, A is too large by `UNSIGNED_OFFSET`.
    """

    product: Product
    block: RegisterBlock
    a: OperandPlace
    depth: tuple[Run, ...]
    panels: Panels | None
    transposes_b: bool
    offset_a: bool
    cycles: float


def choose_layout(fusion: Fusion, backend: Backend, prepacked: Instruction | None = None) -> Layout:
    """`prepacked` is an operand that costs nothing to pack."""
    hero, config = fusion.stages[0].hero, backend.config
    accumulator = accumulator_of(hero)
    assert accumulator is not None
    straight = product_of(hero, fusion.inputs)
    result = offset_in(hero.shape, straight.result)
    found: list[Layout] = []
    for operand, whole in zip(hero.operands[::-1], (straight, straight.swapped()), strict=True):
        source = source_of(whole.b, fusion)
        for product in _column_choices(whole, source, result):
            for multiplier in isa.multipliers(product.a.array.dtype, product.b.array.dtype, accumulator, config):
                found += layouts(product, multiplier, source, result, fusion, backend, operand is prepacked)
    found = [layout for layout in found if layout.block.vectors == backend.tuning.block_vectors] or found
    return min(found, key=lambda layout: layout.cycles)


def layouts(
    product: Product,
    multiplier: Multiplier,
    source: OperandLoad,
    result: Expr,
    fusion: Fusion,
    backend: Backend,
    packs_free: bool = False,
) -> Iterator[Layout]:
    """The best layout for each register block. `source` is B's, and `result` is the offset of C's elements."""
    config, offset_a = backend.config, multiplier.a is U8 and product.a.array.dtype.is_signed
    if offset_a and product.b.depth_rank is None:
        return
    along_depth = runs(source.offset, product.depth) if source.offset else None
    product = product.padded(multiplier.depth_multiple)
    a = _offset(product.a) if offset_a else product.a.converted(multiplier.a)
    product = replace(product, a=a, b=product.b.converted(multiplier.b))
    batches, rows, columns, depth = product.sizes
    b_place = None if multiplier.tiles else in_place(product.b, fusion)
    if multiplier.flat and not b_place:
        return
    places = list(a_places(product, multiplier, fusion, config))
    result_runs = runs(result, product.columns)
    source_runs = runs(source.offset, product.columns) if source.offset else [Run(columns, 1)]
    for block in isa.blocks(multiplier, rows, columns, config):
        tiles, count = -(-rows // block.rows), batches * -(-columns // block.columns)
        steps = depth // multiplier.group
        compute = count * tiles * (steps * block.cycles + _CALL)
        stores = count * rows * block.vectors * _vector_cost(result_runs, block)
        packing = _vector_cost(source_runs, block)
        transposes = packing > _TRANSPOSE and _is_contiguous(along_depth, CHUNK * multiplier.group)
        packing = (_TRANSPOSE if transposes else packing) + _MASK * source.conditional
        packing *= count * steps * block.vectors
        packing += backend.code_price * (_TRANSPOSING_CODE if transposes else _PACKING_CODE)
        packing *= not (packs_free and columns % block.columns == 0)
        panels = _panels(product, b_place, block) if b_place else None
        if panels:
            slowdown = compute * (_b_penalty(panels, block, min(steps, _TYPICAL_DEPTH), config) - 1)
            panels, packing = (panels, slowdown) if multiplier.flat or slowdown <= packing else (None, packing)
        if places and (panels or not multiplier.flat):
            best = min(places, key=partial(Rows.cost, compute=compute))
            cycles = best.cost(compute) + packing + stores
            yield Layout(product, block, best.place, best.loops, panels, transposes, offset_a, cycles)


def a_places(product: Product, multiplier: Multiplier, fusion: Fusion, config: Config) -> Iterator[Rows]:
    group, array = multiplier.group, product.a.array
    for place in (None if multiplier.tiles else in_place(product.a, fusion), staged(product.a)):
        loops = place and runs(place.offset, product.depth)
        if not place or not loops or (group > 1 and loops[-1].stride != 1):
            continue
        if multiplier.tiles and len(runs(place.offset, product.rows) or ()) != 1:
            continue
        size, stride = loops[-1]
        grouped = (*loops[:-1], Run(size // group, stride * group))
        if place.staged:
            offset = source_of(product.a, fusion).offset
            cost = _COPY if not offset or _is_contiguous(runs(offset, product.depth[-1:]), 1) else _TRANSPOSE
            yield Rows(place, grouped, 1, (cost + 1) * array.shape.bytes / config.target.vector_bytes + 8 * _CALL)
        else:
            count = min(product.sizes[3], _TYPICAL_DEPTH)
            yield Rows(place, grouped, stride_penalty(stride * array.dtype.bytes, count, config.target), 0)


def _offset(a: Operand) -> Operand:
    unsigned = ops.elementwise("bitcast_convert", ops.convert(a.array, S8), dtype=U8)
    return replace(a, array=ops.elementwise("xor", unsigned, ops.full(unsigned.shape, UNSIGNED_OFFSET)))


def _column_choices(product: Product, source: OperandLoad, result: Expr) -> Iterator[Product]:
    """All the columns, and then only as many of their axes as are contiguous in both B and C."""
    yield product
    for count in range(len(product.columns), 0, -1):
        axes = product.columns[-count:]
        if count == 1 or all(len(runs(offset, axes) or ()) == 1 for offset in (source.offset, result) if offset):
            if count < len(product.columns):
                yield product.with_columns(count)
            return


def _is_contiguous(loops: list[Run] | None, width: int) -> bool:
    """Whether each aligned window of `width` elements is."""
    return loops is not None and loops[-1].stride == 1 and (len(loops) == 1 or loops[-1].size % width == 0)


def _vector_cost(loops: list[Run] | None, block: RegisterBlock) -> float:
    """Of moving one vector of a panel's row, if its columns lie like `loops`."""
    if loops is None or (len(loops) > 1 and loops[-1].size % block.columns):
        return _GATHERED * block.lanes
    return _COPY if abs(loops[-1].stride) <= 1 else _STRIDED * block.lanes


def _panels(product: Product, place: OperandPlace, block: RegisterBlock) -> Panels | None:
    """B's strides, if it already lies as the nanokernel reads it."""
    multiplier, (_, _, columns, depth) = block.multiplier, product.sizes
    if columns < block.columns or (multiplier.group == 1 and not _may_be_contiguous(place, product.columns)):
        return None
    width = columns if columns % block.columns else block.columns  # a ragged panel may start at any column
    sizes = {"panel": columns // width, "column": width, "step": depth // multiplier.group, "member": multiplier.group}
    panel, column, step, member = (variable_atom(name, 0, size - 1) for name, size in sizes.items())
    point = spread(product.columns, of_atom(panel) * width + of_atom(column))
    point |= spread(product.depth, of_atom(step) * multiplier.group + of_atom(member))
    offset = place.offset.substitute(point)
    if runs(offset, (column, step, member)) is None:
        return None
    member_stride = offset.coefficient(member) if multiplier.group > 1 else 1
    if offset.coefficient(column) != (1 if multiplier.flat else multiplier.group):
        return None
    return Panels(place, offset.coefficient(step), member_stride) if multiplier.flat or member_stride == 1 else None


def _may_be_contiguous(place: OperandPlace, columns: Axes) -> bool:
    """Whether B's columns could be contiguous: a cheap test that spares most layouts the full one."""
    found = runs(place.offset, columns)
    return found is None or found[-1].stride == 1


def _b_penalty(panels: Panels, block: RegisterBlock, steps: int, config: Config) -> float:
    multiplier = block.multiplier
    if panels.stride == block.columns * multiplier.group:
        return 1
    stride = panels.stride * multiplier.b.bytes
    if abs(stride) * steps > config.target.l2_bytes // 2:  # the prefetchers do not bring such rows in time
        return 2.5
    return 0.02 + stride_penalty(stride, steps, config.target)  # inputs need not be aligned
