"""The third step of a nanokernel: each vector of several rows becomes registers, and each contraction instructions.

The function's ops move in order into a new one. Those on such vectors are replaced on the way.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from itertools import chain, islice

from mlir import ir

from emitters.cpu.passes.registers import OperandView, Registers, Tiles
from emitters.cpu.passes.vectorize_brgemms import ADDS, CASTS, nanokernels, require
from emitters.heroes.nanokernel import isa
from emitters.ir.target import Config
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.builder.editing import body_of, defining_op, dimensions_of, find_ops, is_constant
from emitters.values.builder.views import strided_layout
from hlo import dtypes
from hlo.dtypes import DType


def lower_nanokernels(module: ir.Module, config: Config) -> None:
    for function in nanokernels(module):
        contractions = find_ops(function, "vector.contract")
        require(contractions, "it has no contraction")
        old = body_of(function)
        builder = Builder(module, function.attributes["sym_name"].value, [x.type for x in old.arguments], config)
        if "sym_visibility" in function.attributes:
            builder.function.attributes["sym_visibility"] = function.attributes["sym_visibility"]
        for before, after in zip(old.arguments, builder.arguments, strict=True):
            before.replace_all_uses_with(after)
        _Lowering(builder, _multiplier(contractions, config)).move(old, builder.entry)
        function.erase()
        for view in reversed(find_ops(builder.function, "memref.reinterpret_cast")):
            if not any(view.result.uses):
                view.erase()


def _is_matrix(value: ir.Value) -> bool:
    return isinstance(kind := value.type, ir.VectorType) and kind.rank > 1


def _read_behind(factor: ir.Value) -> tuple[ir.Operation, DType]:
    """The read that a factor is widened from, and the type that its elements are taken for."""
    op, casts = defining_op(factor), []
    while op and op.name in CASTS:
        casts.append(op.name)
        factor = op.operands[0] if op.name != "arith.bitcast" else factor
        op = defining_op(op.operands[0])
    require(op and op.name == "vector.transfer_read", "a factor is not read from memory")
    require(casts in ([], ["arith.extsi"], ["arith.extui"], ["arith.extf", "arith.bitcast"]), "of a factor's casts")
    assert op
    return op, _dtype(factor, "arith.extui" in casts)


def _dtype(vector: ir.Value, unsigned: bool = False) -> DType:
    return dtypes.from_name(str(vector.type.element_type).replace("i", "su"[unsigned]))


def _factors(contraction: ir.Operation) -> tuple[list[tuple[ir.Operation, DType, list[int]]], list[int]]:
    """A and B, each with the positions of its row or column and its reductions. And the sizes of those reductions."""
    *factors, result = map(dimensions_of, contraction.attributes["indexing_maps"])
    sides = sorted(zip(factors, contraction.operands, strict=False), key=lambda side: result[-1] in side[0])
    (a, rows), (b, _) = sides
    depth = [d for d in a if d not in result]
    plain = len(result) == 2 and [{*a}, {*b}] == [{own, *depth} for own in result]
    require(plain and "add" in str(contraction.attributes["kind"]), "a contraction is not a matrix product")
    depth = [d for d in depth if rows.type.shape[a.index(d)] > 1]
    found = [
        (*_read_behind(x), [ds.index(d) for d in (own, *depth)]) for own, (ds, x) in zip(result, sides, strict=True)
    ]
    return found, [rows.type.shape[a.index(d)] for d in depth]


def _multiplier(contractions: Sequence[ir.Operation], config: Config) -> isa.Multiplier:
    """The target's instruction for the types, the depth and the layout of the function's contractions."""
    needs = set()
    for contraction in contractions:
        ((a, a_type, a_axes), (b, b_type, b_axes)), depth = _factors(contraction)
        a_strides, b_strides = (strided_layout(read.operands[0])[2] for read in (a, b))
        group = depth[-1] if depth else 1
        require(group == 1 or a_strides[a_axes[-1]] == 1, "the members of a group of A are not neighbours")
        packed = b_strides[b_axes[0]] == group and (group == 1 or b_strides[b_axes[-1]] == 1)
        layouts = (False,) * packed + (True,) * (b_strides[b_axes[0]] == 1)
        needs.add((a_type, b_type, _dtype(contraction.result), group, math.prod(depth), layouts))
    require(len(needs) == 1, "its contractions differ in their types or layouts")
    a_type, b_type, accumulator, *shape, layouts = needs.pop()
    offered = isa.multipliers(a_type, b_type, accumulator, config) if accumulator.bits >= 32 else ()
    fitting = [
        m for m in offered if (m.a, m.b, m.group, m.depth_multiple) == (a_type, b_type, *shape) and m.flat in layouts
    ]
    require(fitting, f"{config.target.name} has no product of {a_type} and {b_type}, {shape[1]} deep, in this layout")
    return fitting[0]


class _Lowering:
    """`registers` has each matrix's, row by row. A read stays a window on memory until it is used."""

    def __init__(self, builder: Builder, multiplier: isa.Multiplier) -> None:
        self.builder, self.unit = builder, (Tiles if multiplier.tiles else Registers)(builder, multiplier)
        self.registers: dict[ir.Value, list[ir.Value]] = {}
        self.reads: set[ir.Operation] = set()  # since anything may have been written
        self.pending: list[ir.Operation] = []  # contractions that follow each other, and will share their loads

    def move(self, source: ir.Block, target: ir.Block, counters: Sequence[tuple[Value, Value]] = ()) -> None:
        """`counters` are yielded too, each with its step added."""
        self.reads.clear()
        for op in [view.operation for view in source.operations]:
            name = op.name
            if name == "vector.transfer_read":
                self.reads.add(op)
            elif name == "vector.contract":
                if op.operands[2].owner in self.pending:
                    self._contract()
                self.pending.append(op)
            elif name not in CASTS or not _is_matrix(op.result):  # the instruction widens its factors
                if name != "ub.poison":
                    self._contract()
                if name == "scf.yield":
                    self.builder.op(name, [*((k + step).raw for k, step in counters), *self._expanded(op.operands)])
                elif name in ("scf.for", "scf.if"):
                    (self._loop if name == "scf.for" else self._branch)(op)
                elif any(map(_is_matrix, (*op.operands, *op.results))):
                    self._replace(op)
                else:
                    require(not len(op.regions), f"it holds a {name}")
                    target.append(op)
                if not name.startswith(("arith.", "ub.")):
                    self.reads.clear()

    def _replace(self, op: ir.Operation) -> None:
        if op.name == "vector.transfer_write":
            self.unit.store(self._window(op, [0, 1]), self._expanded([op.operands[0]]))
        elif op.name in ADDS:
            pairs = zip(*(self._expanded([operand]) for operand in op.operands), strict=True)
            self.registers[op.result] = [self.builder.op(op.name, pair, [pair[0].type]).result for pair in pairs]
        else:
            value = op.attributes["value"] if is_constant(op.results[0]) else None
            require(value is not None and value.is_splat and not value.get_splat_value().value, f"it holds a {op.name}")
            self.registers[op.result] = [self.unit.zero() for _ in range(self.unit.count(op.result.type.shape))]

    def _expanded(self, values: Iterable[ir.Value]) -> list[ir.Value]:
        found = []
        for value in values:
            if _is_matrix(value) and value not in self.registers:
                require(defining_op(value) in self.reads, "a sum is cast, or is used far from where it is read")
                self.registers[value] = self.unit.load(self._window(value.owner.operation, [0, 1]))
            found += self.registers.get(value, [value])
        return found

    def _bind(self, old: Iterable[ir.Value], new: Iterable[ir.Value]) -> None:
        each = iter(new)
        for value in old:
            if _is_matrix(value):
                self.registers[value] = list(islice(each, self.unit.count(value.type.shape)))
            else:
                value.replace_all_uses_with(next(each))

    def _types(self, values: Iterable[ir.Value]) -> list[ir.Type]:
        each = ([self.unit.type] * self.unit.count(x.type.shape) if _is_matrix(x) else [x.type] for x in values)
        return list(chain.from_iterable(each))

    def _branch(self, op: ir.Operation) -> None:
        new = self.builder.op("scf.if", [op.operands[0]], self._types(op.results), None, 2)
        for number, region in enumerate(op.regions):
            for old in region.blocks:
                with self.builder.inside(block := self.builder.block(new, number)):
                    self.move(old, block)
        self._bind(op.results, new.results)

    def _loop(self, op: ir.Operation) -> None:
        """LLVM's strength reduction is off, so the loop counts by its largest stride and carries the others."""
        builder, (counter, *carried) = self.builder, body_of(op).arguments
        uses = [use for use in counter.uses if use.owner.name == "vector.transfer_read"]
        used = (strided_layout(use.owner.operands[0])[2][use.operand_number - 1] for use in uses)
        strides = sorted({1, *(stride for stride in used if isinstance(stride, int))}, reverse=True)
        bounds = start, _, step = [self._index(bound) for bound in op.operands[:3]]
        steps = [step * stride for stride in strides[1:]]
        scaled = [*(bound * strides[0] for bound in bounds), *(start * stride for stride in strides[1:])]
        operands = [*(value.raw for value in scaled), *self._expanded(op.operands[3:])]
        new = builder.op("scf.for", operands, [value.type for value in operands[3:]], None, 1)
        with builder.inside(block := builder.block(new, 0, [value.type for value in operands[2:]])):
            multiples = dict(zip(strides, map(self._index, block.arguments), strict=False))
            self._bind([counter, *carried], [multiples[1].raw, *block.arguments[len(strides) :]])
            builder.memo.update({(multiples[1].raw, stride): value for stride, value in multiples.items()})
            self.move(body_of(op), block, [(multiples[s], by) for s, by in zip(strides[1:], steps, strict=True)])
        self._bind(op.results, new.results[len(steps) :])

    def _index(self, number: int | ir.Value) -> Value:
        return self.builder.index(number) if isinstance(number, int) else Value(self.builder, number, INDEX)

    def _window(self, op: ir.Operation, axes: Sequence[int], dtype: DType | None = None) -> OperandView:
        builder, writes = self.builder, not len(op.results)
        vector, view, *index = op.operands if writes else (op.result, *op.operands)
        rank, attributes = view.type.rank, op.attributes
        plain = dimensions_of(attributes["permutation_map"]) == list(range(rank)) and all(attributes["in_bounds"])
        require(plain and len(index) == rank + (not writes), "a transfer is permuted, masked or out of bounds")
        base, start, strides = strided_layout(view)
        require(dtype or strides[-1] == 1, "the columns of its sums are not neighbours")
        offsets = [self._index(start)]
        for k, stride in zip(index, strides, strict=False):
            if not is_constant(k) or k.owner.attributes["value"].value:
                offsets.append(builder.cached((k, stride), lambda: self._index(k) * self._index(stride)))  # noqa: B023
        sizes, steps = [vector.type.shape[n] for n in axes], [self._index(strides[n]) for n in axes]
        return OperandView(base, dtype or self.unit.multiplier.accumulator, offsets, sizes, steps)

    def _contract(self) -> None:
        windows: dict[ir.Operation, OperandView] = {}
        jobs = []
        for op in self.pending:
            factors = _factors(op)[0]
            for read, dtype, axes in factors:
                require(read in self.reads, "a factor is used far from where it is read")
                windows[read] = windows.get(read) or self._window(read, axes, dtype)
            self.registers[op.result] = self._expanded([op.operands[2]])
            jobs.append((windows[factors[0][0]], windows[factors[1][0]], self.registers[op.result]))
        self.pending = []
        self.unit.accumulate(jobs)
