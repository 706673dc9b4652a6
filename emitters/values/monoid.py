"""What a reduction does with each element, and how freely its elements may be regrouped."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from emitters.values import elemental
from emitters.values.builder import Value
from hlo.dtypes import F32, F64, PRED, DType
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction
from indexing.expr import Index
from indexing.reads import live_reads

if TYPE_CHECKING:
    from emitters.values.evaluator import Evaluator

_COMMUTATIVE = ("add", "multiply", "maximum", "minimum", "and", "or", "xor")
_SELECTING = ("parameter", "compare", "select", "and", "or", "not")


@frozen
class Monoid:
    """The algebra of one reduce, reduce-window, dot or convolution.

    `opcodes` has the commutative op of each accumulator, if the reducer is nothing more. `position` is the
    accumulator that holds an element's position, if the reducer only selects, as argmax does. With neither, the
    elements must be folded in order.
    """

    instruction: Instruction
    dtypes: tuple[DType, ...]
    opcodes: tuple[str, ...] = ()
    position: int | None = None

    @staticmethod
    def of(instruction: Instruction) -> Monoid:
        if "body" not in instruction.attributes:
            operands = [operand.dtype for operand in instruction.operands]
            dtype = instruction.dtype
            if dtype.is_float:
                dtype = F64 if F64 in (dtype, *operands) else F32
            return Monoid(instruction, (dtype,), ("add",))
        body = instruction["body"]
        dtypes = tuple(root.dtype for root in body.roots)
        if opcodes := commutative_opcodes(body):
            return Monoid(instruction, dtypes, opcodes)
        if instruction.opcode == "reduce" and all(op.opcode in _SELECTING for op in body.instructions):
            counting = [n for n, operand in enumerate(instruction.operands[: len(dtypes)]) if _counts_up(operand)]
            return Monoid(instruction, dtypes, position=counting[0] if counting else None)
        return Monoid(instruction, dtypes)

    @property
    def regroups(self) -> bool:
        """Whether lanes may each fold their own share of the elements."""
        return bool(self.opcodes) or self.position is not None

    @property
    def rounds(self) -> bool:
        """Whether the error grows with the length of a chain of steps."""
        return any(op == "add" and dtype.is_float for op, dtype in zip(self.opcodes, self.dtypes, strict=False))

    def start(self, evaluator: Evaluator) -> list[Value]:
        """Accumulators that hold no element yet."""
        if not self.opcodes:
            return self._inits(evaluator)
        return [evaluator.builder.constant(identity(op, t), t) for op, t in zip(self.opcodes, self.dtypes, strict=True)]

    def step(self, evaluator: Evaluator, partial: Sequence[Value] | None, index: Index, ranges: Index) -> list[Value]:
        """`partial` with one more element folded in. None stands for `start`."""
        op, count = self.instruction, len(self.dtypes)
        reads = live_reads(op, index, ranges)
        if "body" not in op.attributes:
            return self._multiply_add(evaluator, partial, reads)
        reads = [read for read in reads if read.number < count]
        if self.opcodes == ("add",) and partial and op.opcode == "reduce" and evaluator.contracts(op.operands[0]):
            lhs, rhs = (_fitted(evaluator.value(factor, reads[0].index), partial) for factor in op.operands[0].operands)
            return [lhs.multiply_add(rhs, partial[0])]
        elements = [evaluator.value(op.operands[read.number], read.index) for read in reads] or self._inits(evaluator)
        elements = [elemental.convert(element, dtype) for element, dtype in zip(elements, self.dtypes, strict=True)]
        if reads and reads[0].conditions:
            inside = evaluator.indices.holds(reads[0].conditions)
            elements = [inside.select(e, init) for e, init in zip(elements, self._inits(evaluator), strict=True)]
        if partial is None and self.opcodes:
            return elements
        return self._call([*(partial or self.start(evaluator)), *(_fitted(e, partial) for e in elements)])

    def merge(self, first: Sequence[Value], second: Sequence[Value]) -> list[Value]:
        """Two partial results as one, whichever elements each holds."""
        if self.opcodes:
            return [elemental.apply(op, pair) for op, *pair in zip(self.opcodes, first, second, strict=True)]
        assert self.position is not None
        ordered = first[self.position] <= second[self.position]  # such reducers prefer the earlier of two NaNs
        earlier = [ordered.select(a, b) for a, b in zip(first, second, strict=True)]
        later = [ordered.select(b, a) for a, b in zip(first, second, strict=True)]
        return self._call([*earlier, *later])

    def finish(self, evaluator: Evaluator, partial: Sequence[Value] | None) -> list[Value]:
        """The results, with the initial value counted once."""
        op = self.instruction
        partial = partial or self.start(evaluator)
        if "body" not in op.attributes:
            partial = [partial[0] + 0.0] if partial[0].dtype.is_float else partial  # a sum starts from +0
        elif self.opcodes:
            partial = self.merge(self._inits(evaluator), partial)
        return [elemental.convert(value, shape.dtype) for value, shape in zip(partial, op.shapes, strict=True)]

    def unrolled(self, evaluator: Evaluator, index: Index, points: Sequence[Index]) -> list[Value]:
        partial = None
        for ranges in points:
            partial = self.step(evaluator, partial, index, ranges)
        return self.finish(evaluator, partial)

    def _call(self, arguments: Sequence[Value]) -> list[Value]:
        """The reducer. LLVM packs the masks of several vectors into one for any logic on them.

        So one that selects takes a register at a time, which halves the time of an argmax on Zen 3.
        """
        body, target = self.instruction["body"], arguments[0].builder.target
        lanes, width = max(value.lanes for value in arguments), min(map(target.lanes, self.dtypes))
        if self.position is None or not target.packs_masks or lanes <= width or lanes % width:
            return elemental.call(body, arguments)
        pieces = (
            elemental.call(body, [value.splat(lanes).shuffle(range(first, first + width)) for value in arguments])
            for first in range(0, lanes, width)
        )
        return [Value.join(each) for each in zip(*pieces, strict=True)]

    def _inits(self, evaluator: Evaluator) -> list[Value]:
        inits = self.instruction.operands[len(self.dtypes) :]
        return [elemental.convert(evaluator.value(i, ()), t) for i, t in zip(inits, self.dtypes, strict=True)]

    def _multiply_add(self, evaluator: Evaluator, partial: Sequence[Value] | None, reads: list[Any]) -> list[Value]:
        """A tap that falls in the padding multiplies a zero, so that a weight that is not finite still gives NaN."""
        operands, (dtype,) = self.instruction.operands, self.dtypes
        if len(reads) < 2 and not dtype.is_float:
            return list(partial or self.start(evaluator))
        *image, rhs = (elemental.convert(evaluator.value(operands[read.number], read.index), dtype) for read in reads)
        lhs = image[0] if image else rhs.like(0)
        if reads[0].conditions:
            lhs = evaluator.indices.holds(reads[0].conditions).select(lhs, 0)
        if dtype.is_float and partial and not evaluator.builder.config.strict_ieee:
            return [_fitted(lhs, partial).multiply_add(_fitted(rhs, partial), partial[0])]
        product = elemental.apply("multiply", [lhs, rhs])
        return [elemental.apply("add", [partial[0], _fitted(product, partial)]) if partial else product]


def _fitted(element: Value, partial: Sequence[Value] | None) -> Value:
    """Accumulators may have idle lanes at their end."""
    return element.widened(partial[0].lanes) if partial and 1 < element.lanes < partial[0].lanes else element


def commutative_opcodes(body: Computation) -> tuple[str, ...]:
    """The op of each accumulator, if each is one commutative op on its own two parameters. Otherwise nothing."""
    count = len(body.roots)
    plain = all(
        root.opcode in _COMMUTATIVE and set(root.operands) == {body.parameters[n], body.parameters[count + n]}
        for n, root in enumerate(body.roots)
    )
    return tuple(root.opcode for root in body.roots) if plain and all(map(_has_identity, body.roots)) else ()


def identity(opcode: str, dtype: DType) -> Any:
    if dtype.is_float:
        return {"add": -0.0, "multiply": 1.0, "maximum": -np.inf, "minimum": np.inf}[opcode]
    least, most = dtype.integer_range
    ones = -1 if dtype.is_signed else most
    value = {"add": 0, "or": 0, "xor": 0, "multiply": 1, "and": ones, "maximum": least, "minimum": most}[opcode]
    return bool(value) if dtype is PRED else value


def _has_identity(op: Instruction) -> bool:
    return not op.dtype.is_float or op.dtype.bits >= 16  # the smaller floats may lack infinities, or a zero


def _counts_up(operand: Instruction) -> bool:
    while operand.opcode in ("reshape", "slice", "broadcast"):
        operand = operand.operands[0]
    if operand.opcode == "constant" and operand.dtype.is_integer and operand.shape.rank == 1:
        return bool((np.diff(operand["value"].array.astype(np.int64)) > 0).all())
    return (
        operand.opcode == "iota"
        and operand.dtype.is_integer
        and operand.dims[operand["dimension"]] <= operand.dtype.integer_range[1]
    )
