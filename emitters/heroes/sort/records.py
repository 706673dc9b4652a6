"""The rows of a sort, and the records that stand for their elements while they are sorted."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from enum import Enum
from functools import cached_property
from typing import NamedTuple

from emitters.heroes.solo import each_vector, index_along
from emitters.heroes.sort.keys import Key
from emitters.ir.building import counter
from emitters.ir.schedule import Access
from emitters.values.builder import Value
from emitters.values.builder.memory import Memory
from emitters.values.elemental.bits import as_unsigned
from emitters.values.indices import lanes_of
from emitters.values.kernel import KernelBuilder
from hlo import dtypes
from hlo.dtypes import PRED, S32, S64, U32, U64, DType
from hlo.frozen import frozen
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Constraint, Expr, Index, runtime_value

Record = list[Value]  # its words, the most significant first


@frozen
class Lines:
    """`count` rows of `length` elements. Once one is sorted, `kept` from rank `first` on go to the live `results`."""

    op: Instruction
    results: Mapping[int, Instruction]

    @property
    def axis(self) -> int:
        return self.op.shape.rank - 1 if self.op.opcode == "top_k" else self.op["dimension"]

    @property
    def length(self) -> int:
        return self.op.operands[0].dims[self.axis]

    @property
    def kept(self) -> int:
        return self.op.dims[self.axis]

    @property
    def first(self) -> int:
        return self.op.attributes.get("first", 0)

    @property
    def needed(self) -> int:
        return self.first + self.kept

    @property
    def count(self) -> int:
        return math.prod(size for d, size in enumerate(self.op.dims) if d != self.axis)

    @property
    def position_type(self) -> DType:
        return S32 if self.length < 1 << 31 else S64

    def index(self, row: Expr, step: Expr) -> Index:
        return index_along(self.op.dims, self.axis, row, step)

    def reads(self, row: Expr, step: Expr, *where: Constraint) -> list[Access]:
        return [Access(operand, self.index(row, step), where) for operand in self.op.operands]

    def writes(self, row: Expr, step: Expr | None = None, *where: Constraint) -> list[Access]:
        """At `step`, or else all of the row."""
        index = self.index(row, counter("rank", self.kept) if step is None else step)
        return [Access(result, index, where) for result in self.results.values()]

    def elements(self, kernel: KernelBuilder, row: Expr, step: Expr) -> list[Value]:
        return [kernel.value(operand, self.index(row, step)) for operand in self.op.operands]

    def unsorted(self, kernel: KernelBuilder, number: int, row: Expr, step: Expr) -> Value:
        """What result `number` gets from the element at `step`."""
        if number == len(self.op.operands):  # a top-k's indices
            return kernel.indices.value(step).to(S32)
        return kernel.value(self.op.operands[number], self.index(row, step))

    def move(self, kernel: KernelBuilder, row: Expr, step: Expr, origin: Value) -> None:
        """Write every result at `step` from the element at `origin`."""
        name = Instruction("parameter", Shape(origin.dtype))
        kernel.assume(name, (row, step), origin)
        source = runtime_value(name, (row, step), 0, self.length - 1)
        for number, result in self.results.items():
            kernel.outputs[result].store(self.index(row, step), self.unsorted(kernel, number, row, source))


class Payload(Enum):
    POSITION = "where the element was, which also breaks ties"
    RESULT = "the bits of the only result, for a method that is stable by itself"
    NONE = "nothing, because the only result is the only key"


class Field(NamedTuple):
    word: int
    shift: int
    bits: int


@frozen
class Records:
    """Keys and a payload, packed into unsigned words so that records compare as their words do."""

    rows: Lines
    keys: tuple[Key, ...]
    payload: Payload

    @staticmethod
    def of(rows: Lines, keys: tuple[Key, ...], stable: bool) -> Records:
        """The smallest records. `stable` says whether the method keeps equal keys in order by itself."""
        if len(keys) == 1 and list(rows.results) == [keys[0].operand]:
            return Records(rows, keys, Payload.NONE)
        records = Records(rows, keys, Payload.POSITION)
        carried = replace(records, payload=Payload.RESULT)
        return carried if stable and len(rows.results) == 1 and carried.bytes <= records.bytes else records

    @cached_property
    def fields(self) -> list[Field]:
        """One for each key, and then the payload's."""
        widths = [key.bits for key in self.keys]
        if self.payload is Payload.POSITION:
            widths.append(max(1, (self.rows.length - 1).bit_length()))
        elif self.payload is Payload.RESULT:
            widths.append(8 * next(iter(self.rows.results.values())).dtype.bytes)
        words: list[list[int]] = [[]]
        for width in widths:
            if sum(words[-1]) + width > 64:
                words.append([])
            words[-1].append(width)
        return [Field(n, sum(word[k + 1 :]), bits) for n, word in enumerate(words) for k, bits in enumerate(word)]

    @cached_property
    def bits(self) -> list[int]:
        """How many low bits of each word are in use."""
        return [sum(f.bits for f in self.fields if f.word == word) for word in range(self.fields[-1].word + 1)]

    @property
    def dtypes(self) -> list[DType]:
        return [U32 if bits <= 32 else U64 for bits in self.bits]

    @property
    def bytes(self) -> int:
        return sum(dtype.bytes for dtype in self.dtypes)

    def pack(self, kernel: KernelBuilder, row: Expr, step: Expr) -> Record:
        elements = self.rows.elements(kernel, row, step)
        values = [key.encode(elements) for key in self.keys]
        if self.payload is Payload.POSITION:
            values.append(kernel.indices.value(step))
        elif self.payload is Payload.RESULT:
            value = self.rows.unsorted(kernel, next(iter(self.rows.results)), row, step)
            values.append(value if value.dtype is PRED else as_unsigned(value))
        return [word.splat(lanes_of([row, step])) for word in self.join(values)]

    def join(self, values: Sequence[Value]) -> Record:
        words: dict[int, Value] = {}
        for value, (word, shift, _) in zip(values, self.fields, strict=True):
            part = value.to(self.dtypes[word]) << shift if shift else value.to(self.dtypes[word])
            words[word] = words[word] | part if word in words else part
        return list(words.values())

    def field(self, record: Record, number: int) -> Value:
        word, shift, bits = self.fields[number]
        value = record[word] >> shift if shift else record[word]
        return value & (1 << bits) - 1 if shift + bits < self.bits[word] else value

    def unpack(self, kernel: KernelBuilder, row: Expr, step: Expr, record: Record) -> None:
        """Write the results at `step` from the record that ended up there."""
        last = self.field(record, -1)
        if self.payload is Payload.POSITION:
            self.rows.move(kernel, row, step, last.to(self.rows.position_type))
            return
        (result,) = self.rows.results.values()
        if self.payload is Payload.NONE:
            value = self.keys[0].decode(last)
        else:
            value = last.to(dtypes.unsigned(8 * result.dtype.bytes))
            value = value.ne(0) if result.dtype is PRED else value.bitcast(result.dtype)
        kernel.outputs[result].store(self.rows.index(row, step), value)

    def fill(self, kernel: KernelBuilder, table: Table, row: Expr, size: int) -> None:
        """Pack the first `size` elements of a row."""
        lanes = kernel.config.lanes(U32)
        each_vector(kernel, size, lanes, lambda step: table.store(Table.at(kernel, step), self.pack(kernel, row, step)))


@frozen
class Table:
    """Records in memory, from `base` on. Each word has an array of its own."""

    memories: tuple[Memory, ...]
    base: Value

    @staticmethod
    def of(kernel: KernelBuilder, words: Sequence[Instruction], base: Expr = ZERO) -> Table:
        return Table(tuple(kernel.stored[word].memory for word in words), kernel.indices.value(base))

    @staticmethod
    def at(kernel: KernelBuilder, step: Expr) -> Value:
        """The offset of the first lane of consecutive positions."""
        lanes = {variable: step * 0 for variable in step.variables if lanes_of([variable]) > 1}
        return kernel.indices.value(step.substitute(lanes))

    def shifted(self, offset: Value | int) -> Table:
        return Table(self.memories, self.base + offset)

    def load(self, offset: Value | int, lanes: int = 1) -> Record:
        at = self.base + offset
        return [memory.load(at, lanes) for memory in self.memories]

    def store(self, offset: Value | int, record: Record) -> None:
        at = self.base + offset
        for memory, word in zip(self.memories, record, strict=True):
            memory.store(at, word)
