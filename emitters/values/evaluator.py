"""The value of an instruction at a symbolic index, as many lanes wide as the index is."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence

import numpy as np
from mlir import ir

from emitters.ir.reductions import range_points
from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import INDEX, Builder, Value
from emitters.values.builder.memory import Memory, memref_type
from emitters.values.indices import Indices, static_elements
from emitters.values.monoid import Monoid
from hlo.dtypes import S32, S64
from hlo.ir import Instruction
from hlo.provenance import Source
from indexing.expr import Index
from indexing.reads import Read, live_reads


def location_of(op: Instruction) -> ir.Location:
    """`"layer/name"("file":line:0)`"""
    source = op.source or Source()
    line = ir.Location.file(source.file.encode(errors="replace").decode(), source.line, 0) if source.file else None
    return ir.Location.name(f"{source.layer}/{op.name}".lstrip("/"), line)


class Evaluator:
    """Emits each (instruction, index) once in a region. Instructions in `stored` are loaded, and the rest computed."""

    def __init__(self, builder: Builder, index_bits: int = 64) -> None:
        self.builder = builder
        self.indices = Indices(builder, self.value, index_bits)
        self.stored: dict[Instruction, Buffer] = {}

    def value(self, instruction: Instruction, index: Index) -> Value:
        """The result is a scalar if all lanes agree on it. A reduction that is met on the way is unrolled."""
        memo = self.builder.memo
        stack: list[tuple[Instruction, Index, list[Read] | None]] = [(instruction, index, None)]
        while stack:
            op, at, reads = stack.pop()
            if (op, at) in memo:
                continue
            if op in self.stored:
                memo[op, at] = self.stored[op].load(at)
            elif reads is not None:
                memo[op, at] = (self._located if self.builder.config.located else self._combine)(op, at, reads)
            else:
                reads = self._reads(op, at)
                stack.append((op, at, reads))
                stack.extend((op.operands[read.number], read.index, None) for read in reversed(reads))
        return memo[instruction, index]

    def assume(self, instruction: Instruction, index: Index, value: Value) -> None:
        """For the rest of this region, `instruction` at `index` is `value`. This is how an epilogue meets its hero."""
        self.builder.memo[instruction, index] = value

    def contracts(self, instruction: Instruction) -> bool:
        """Whether a sum may take this value's factors straight into a fused multiply-add."""
        product = instruction.opcode == "multiply" and instruction not in self.stored
        return (
            product
            and instruction.dtype.is_float
            and instruction.dtype.bits >= 32
            and not self.builder.config.strict_ieee
        )

    def _reads(self, op: Instruction, at: Index) -> list[Read]:
        if op.kind != "reduction":
            return live_reads(op, at)
        return [read for point in range_points(op) for read in live_reads(op, at, point)]

    def _located(self, op: Instruction, at: Index, reads: list[Read]) -> Value | Sequence[Value]:
        outer = self.builder.location
        self.builder.location = location_of(op) if op.source else outer
        result = self._combine(op, at, reads)
        self.builder.location = outer
        return result

    def _combine(self, op: Instruction, at: Index, reads: list[Read]) -> Value | Sequence[Value]:
        memo = self.builder.memo
        values = [memo[op.operands[read.number], read.index] for read in reads]
        if op.kind == "elementwise":
            return elemental.apply(op.opcode, values, op.dtype, op.attributes)
        if op.kind == "reduction":
            results = Monoid.of(op).unrolled(self, at, range_points(op))
            return results if len(results) > 1 else results[0]
        match op.opcode:
            case "constant":
                return self._constant(op, at)
            case "iota":
                position = at[op["dimension"]]
                value = self.indices.value(position)
                if value.dtype is INDEX:
                    value = value.to(S32 if max(position.high, -position.low) < 1 << 31 else S64)
                return elemental.convert(value, op.dtype)
            case "get_tuple_element":
                return values[0][op["index"]]
            case "pad":
                choices = list(zip(reads, values, strict=True))
            case "concatenate" if reads:
                choices = list(zip(reads, values, strict=True))
            case "concatenate":  # the index is out of range, and the value will be selected away
                return self.builder.constant(0, op.dtype)
            case "dynamic_update_slice":
                choices = [(read, value) for read, value in zip(reads, values, strict=True) if read.number < 2][::-1]
            case _:
                return values[-1]
        result = choices[-1][1]
        for read, value in reversed(choices[:-1]):
            result = self.indices.holds(read.conditions).select(value, result) if read.conditions else value
        return result

    def _constant(self, op: Instruction, at: Index) -> Value:
        if (elements := static_elements(op, at)) is not None:
            return self.builder.constant(elements, op.dtype)
        return self.builder.cached((op, "table"), lambda: self.table(op)).load(at)

    def table(self, op: Instruction) -> Buffer:
        """A small constant as a private global, named after its content."""
        builder, array = self.builder, op["value"].array.reshape(-1)
        kind = memref_type(op.dtype, array.size)
        name = "table_" + hashlib.sha256(array.tobytes() + str(kind).encode()).hexdigest()[:16]
        if name not in ir.SymbolTable(builder.module.operation):
            data = array if op.dtype.is_float and op.dtype.bits >= 32 else array.view(f"i{array.itemsize}")
            attributes = {
                "sym_name": ir.StringAttr.get(name),
                "sym_visibility": ir.StringAttr.get("private"),
                "type": ir.TypeAttr.get(kind),
                "initial_value": ir.DenseElementsAttr.get(np.array(data), type=kind.element_type),
                "constant": ir.UnitAttr.get(),
            }
            at = ir.InsertionPoint.at_block_begin(builder.module.body)
            ir.Operation.create("memref.global", attributes=attributes, loc=builder.location, ip=at)
        raw = builder.op("memref.get_global", [], [kind], {"name": ir.FlatSymbolRefAttr.get(name)}).result
        return Buffer(self.indices, Memory(builder, raw, op.dtype, array.size), op.shape, read_only=True)
