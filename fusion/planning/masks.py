"""Proving that keys which a mask hides add exactly nothing, so that an attention kernel may skip them.

The proof is by intervals, on restated scores. It assumes bounds on the products' operands and on the reductions, which
are checked at run time. Where one fails, as with a NaN or a row that is wholly masked, no key is skipped.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

import ml_dtypes

from fusion.planning.scores import Scores
from hlo import ops
from hlo.dtypes import PRED, S32
from hlo.ir import Instruction, post_order
from hlo.passes.expand.array import Array
from hlo.passes.simplify.bodies import commutative_opcode

Interval = tuple[float, float]

_LEAST_KEYS = 256  # with fewer, finding the reach costs as much as it saves
_OPERAND, _REDUCTION = 2.0**10, 2.0**40  # sizes that are assumed not to be reached
_UNDERFLOW = -800.0  # below this, exp is 0 in f64 too
_LOWEST = -1e30


class Skipping(NamedTuple):
    """Query q needs no key from `reach[q]` on, provided that each reduction's result lies strictly in its `bounds`."""

    reach: Instruction
    bounds: dict[Instruction, Interval]


def find_skipping(scores: Scores, products: Sequence[Instruction]) -> Skipping | None:
    leaves, keys = set(scores.leaves.values()), scores.sizes[scores.key]
    graph = post_order(products, leaves)
    masks = (op.operands[0] for op in graph if op.opcode == "select" and op not in leaves)
    for mask, hidden in itertools.product(dict.fromkeys(map(_unspread, masks)), (False, True)):
        steps = set(post_order([mask], leaves)) - leaves
        if (
            keys < _LEAST_KEYS
            or scores.labels_of(mask)[-2:] != (scores.key, scores.query)
            or any(op.kind == "reduction" for op in steps)
        ):
            continue
        proof = _Proof(mask, hidden, leaves)
        # A reduction that only visible keys use still runs along the hidden ones.
        reductions = (op for op in graph if op.opcode == "reduce" and op not in leaves)
        if all(proof.interval(product) == (0, 0) for product in products) and all(map(proof.interval, reductions)):
            positions = Array.iota(S32, mask.dims, mask.shape.rank - 2) + 1
            ends = (~Array(mask) if hidden else Array(mask)).where(positions, 0)
            reach = _reduced(ends, "maximum", 0, range(mask.shape.rank - 1))
            for operand in proof.bounded:
                is_small = _reduced(abs(Array(operand)) < _OPERAND, "and", True, range(operand.shape.rank))
                reach = is_small.broadcast(reach.dims).where(reach, keys)
            return Skipping(reach.instruction, proof.bounds)
    return None


def _unspread(value: Instruction) -> Instruction:
    return value.operands[0] if value.opcode == "broadcast" else value


def _reduced(array: Array, opcode: str, start: int, dimensions: range) -> Array:
    init = ops.constant(start, array.dtype)
    return Array(ops.reduce([array.instruction], [init], dimensions, ops.reducer(opcode, array.dtype))[0])


class _Proof:
    """Bounds on values at the places where `mask` is `hidden`. None allows anything, NaN included."""

    def __init__(self, mask: Instruction, hidden: bool, leaves: set[Instruction]) -> None:
        self.mask, self.hidden, self.leaves = mask, hidden, leaves
        self.bounded: dict[Instruction, None] = {}
        self.bounds: dict[Instruction, Interval] = {}
        self._known: dict[Instruction, Interval | None] = {}

    def interval(self, op: Instruction) -> Interval | None:
        if op not in self._known:
            found = None if op in self.leaves or op.dtype is PRED else self._interval(op)
            if found and op.dtype.is_float:  # rounding may reach infinity
                largest = float(ml_dtypes.finfo(op.dtype.numpy).max)
                found = (-math.inf if found[0] < -largest else found[0], math.inf if found[1] > largest else found[1])
            self._known[op] = found if found and op.dtype.is_float and found[0] <= found[1] else None
        return self._known[op]

    def _interval(self, op: Instruction) -> Interval | None:
        if op.opcode == "constant":
            return (float(op["value"].array),) * 2
        if op.opcode == "reduce":
            return self._reduction(op)
        if op.opcode == "select":
            is_mask = _unspread(op.operands[0]) is self.mask
            operands = [op.operands[2 - self.hidden]] if is_mask else list(op.operands[1:])
        else:
            operands = list(op.operands)
        if op.opcode == "dot":
            self.bounded.update(dict.fromkeys(operand for operand in operands if operand in self.leaves))
        known = [
            (-_OPERAND, _OPERAND) if op.opcode == "dot" and x in self.leaves else self.interval(x) for x in operands
        ]
        ends = [each for each in known if each]
        if not ends or len(ends) < len(known):
            return None
        a, b = ends[0], ends[1 % len(ends)]
        match op.opcode:
            case "broadcast" | "convert" | "select":
                return _hull((*a, *b))
            case "negate":
                return -a[1], -a[0]
            case "tanh":
                return -1, 1
            case "exp" if a[1] < _UNDERFLOW:
                return 0, 0
            case "add" | "subtract":
                return _hull([x + y if op.opcode == "add" else x - y for x in a for y in b])
            case "multiply":
                return _product(a, b)
            case "fma" if product := _product(a, b):
                return _hull([x + y for x in product for y in ends[2]])
            case "divide" if b[0] > 0:
                return _product(a, (1 / b[1], 1 / b[0]))
            case "dot" if product := _product(a, b):
                depth = op.operands[0].dims[op["lhs_contracting"][0]]
                return _product(product, (depth, depth))
        return None

    def _reduction(self, op: Instruction) -> Interval | None:
        """Hidden keys must not change the result."""
        found = self.interval(op.operands[0])
        if commutative_opcode(op["body"]) == "maximum":
            if not found or found[1] > 4 * _UNDERFLOW:
                return None
            self.bounds[op] = max(found[1], _LOWEST) / 2, _REDUCTION
        elif found == (0, 0):
            source = op.operands[0]
            while source.opcode == "convert":
                source = source.operands[0]
            self.bounds[op] = 0.5 if source.opcode == "exp" else -_REDUCTION, _REDUCTION
        return self.bounds.get(op)


def _hull(numbers: Sequence[float]) -> Interval | None:
    return None if any(map(math.isnan, numbers)) else (min(numbers), max(numbers))


def _product(a: Interval, b: Interval) -> Interval | None:
    """Zero times infinity is NaN."""
    for x, y in ((a, b), (b, a)):
        if x[0] <= 0 <= x[1] and math.inf in map(abs, y):
            return None
    return _hull([x * y for x in a for y in b])
