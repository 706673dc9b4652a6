"""Recognising a comparator as a lexicographic order on keys, each of which maps to an unsigned integer."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.elemental.floats import total_order_key
from hlo import dtypes, ops
from hlo.dtypes import PRED, DType
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction, post_order, structural_key


@frozen
class Key:
    """`function` takes one element of each operand. Without `total_order`, the two zeros of a float are equal."""

    function: Computation
    descending: bool
    total_order: bool

    @property
    def dtype(self) -> DType:
        return self.function.roots[0].dtype

    @property
    def bits(self) -> int:
        return 1 if self.dtype is PRED else 8 * self.dtype.bytes

    @property
    def operand(self) -> int | None:
        """The operand that `decode` gives back, if this key is no more than that operand."""
        root = self.function.roots[0]
        exact = root.dtype.is_integer and root.opcode == "parameter"
        return self.function.parameters.index(root) if exact else None

    def encode(self, elements: Sequence[Value]) -> Value:
        """An unsigned integer that is less for the element that comes first."""
        (key,) = elemental.call(self.function, elements)
        if key.dtype.is_float:
            key = total_order_key(key) if self.total_order else _partial_order_key(key, self.descending)
        if key.dtype is PRED:
            return (~key if self.descending else key).to(dtypes.U8)
        return self._flipped(key.to(dtypes.unsigned(self.bits)), key.dtype.is_signed)

    def decode(self, key: Value) -> Value:
        return self._flipped(key.to(dtypes.unsigned(self.bits)), self.dtype.is_signed).to(self.dtype)

    def _flipped(self, key: Value, signed: bool) -> Value:
        mask = (signed << self.bits - 1) ^ ((1 << self.bits) - 1 if self.descending else 0)
        return key ^ mask if mask else key


def _partial_order_key(x: Value, descending: bool) -> Value:
    """`<` leaves the place of a NaN open. Here it comes last."""

    def compare(direction: str, other: Value) -> Value:
        return elemental.apply("compare", [x, other], attributes={"direction": direction})

    key, zero = total_order_key(x), x.like(0)
    if not np.isnan(zero.known):  # one format has no zero
        key = compare("EQ", zero).select(0, key)
    return compare("NE", x).select(key.dtype.integer_range[not descending], key)


def keys_of(op: Instruction) -> tuple[Key, ...] | None:
    """The keys of a sort or a top-k, the most significant first, or None if its comparator is something else."""
    if op.opcode == "top_k":
        return (Key(ops.computation("key", [op.shape.with_dims(())], lambda x: x), op["largest"], True),)
    comparator, keys = op["comparator"], []
    rest = comparator.roots[0]
    while step := _tie_break(rest):
        less, equal, rest = step
        key, tie = _key(comparator, less), _key(comparator, equal, "EQ", "NE")
        if not key or not tie or _identity(key) != _identity(tie) or less["direction"] not in ("LT", "GT"):
            return None
        keys.append(key)
    last = _key(comparator, rest)
    return (*keys, last) if last else None


def _tie_break(op: Instruction) -> tuple[Instruction, Instruction, Instruction] | None:
    """(less, a test for a tie, what decides a tie), from `less or (equal and rest)` or its form as a select."""
    if op.opcode == "select" and _compares(op.operands[0], "EQ", "NE"):
        test, rest, less = op.operands
        return (less, test, rest) if test["direction"] == "EQ" else (rest, test, less)
    if op.opcode == "or":
        for less, both in (op.operands, op.operands[::-1]):
            if both.opcode == "and" and _compares(less, "LT", "GT"):
                for equal, rest in (both.operands, both.operands[::-1]):
                    if _compares(equal, "EQ"):
                        return less, equal, rest
    return None


def _compares(op: Instruction, *directions: str) -> bool:
    return op.opcode == "compare" and op["direction"] in directions


def _key(comparator: Computation, op: Instruction, *directions: str) -> Key | None:
    """The key, if `op` compares one function of the two elements."""
    if not _compares(op, *(directions or ("LT", "GT"))):
        return None
    left, right = comparator.parameters[::2], comparator.parameters[1::2]
    for swapped, (ours, theirs) in enumerate((op.operands, op.operands[::-1])):
        one_sided = set(right).isdisjoint(post_order([ours])) and set(left).isdisjoint(post_order([theirs]))
        if one_sided and structural_key([ours], left) == structural_key([theirs], right):
            descending = (op["direction"] == "GT") != swapped
            return Key(Computation("key", left, (ours,)), descending, op["total_order"] and ours.dtype.is_float)
    return None


def _identity(key: Key) -> tuple[bytes, bool]:
    return key.function.key, key.total_order
