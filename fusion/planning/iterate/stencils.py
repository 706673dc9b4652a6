"""The proof that the body of a loop is a stencil along an axis, and the same body on a smaller grid.

In a stencil each row of the result is the same function of the rows near it. Only the first and last few rows may be
anything else, as walls and wrap-arounds are, and those may read only rows near either end.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import NamedTuple

from fusion.planning.iterate.forms import TileLayout, on_tile
from fusion.planning.iterate.independence import changing_carries
from hlo import ops
from hlo.ir import Computation, Instruction, dependents
from hlo.passes.simplify.movement import constant_starts
from indexing.separable import OperandAxes, separable_axes

MOST_EDGE = 16  # rows at one end that an op may add, drop or treat apart


class Reach(NamedTuple):
    """But for the first `head` rows and the last `tail`, row i depends on the grids' rows i + low to i + high."""

    low: int = 0
    high: int = 0
    head: int = 0
    tail: int = 0

    def padded(self, front: int, back: int) -> Reach:
        return Reach(self.low - front, self.high - front, max(0, self.head + front), max(0, self.tail + back))

    def union(self, other: Reach) -> Reach:
        return Reach(min(self.low, other.low), *map(max, self[1:], other[1:]))

    @property
    def radius(self) -> int:
        return max(-self.low, *self[1:])


class _Rule(NamedTuple):
    """How an op treats the axis. It spans `dimension` of the result, or None if that is a few rows from one end."""

    dimension: int | None
    operands: OperandAxes
    reach: Reach = Reach()
    span: int = 0  # a row at some distance from an end reads rows up to this much further from an end


@dataclass
class Stencil:
    """A body along one axis. `rules` has the values that depend on the grids.

    A trip spreads a wrong row by `radius`. The rows that are treated apart read no further than `depth` from an end.
    """

    rules: dict[Instruction, _Rule] = field(default_factory=dict)
    radius: int = 0
    depth: int = 0

    @staticmethod
    def of(body: Computation, grids: Sequence[int], axis: int) -> Stencil | None:
        """`grids` has the numbers of the carries that are to be cut. No other carry may depend on them."""
        stencil = Stencil({body.parameters[n]: _Rule(axis, ()) for n in grids})
        rules = stencil.rules
        depths = dict.fromkeys(rules, 0)
        for op in body.instructions:
            if inputs := [operand for operand in op.operands if operand in rules]:
                if not (rule := stencil._rule(op)):
                    return None
                rules[op], depths[op] = rule, rule.span + max(depths[operand] for operand in inputs)
        for number, root in enumerate(body.roots):
            if (root in rules) != (number in grids) or (root in rules and rules[root].dimension != axis):
                return None
        stencil.radius = max(rules[body.roots[n]].reach.radius for n in grids)
        stencil.depth = 2 * max(depths.values())
        return stencil

    def _dimension(self, value: Instruction) -> int | None:
        return self.rules[value].dimension if value in self.rules else None

    def _reach(self, value: Instruction) -> Reach:
        return self.rules[value].reach if value in self.rules else Reach()

    def _rule(self, op: Instruction) -> _Rule | None:
        spanning = [(n, d) for n, operand in enumerate(op.operands) if (d := self._dimension(operand)) is not None]
        if not spanning:
            return _Rule(None, (None,) * len(op.operands))
        number, k = spanning[0]
        d = next((d for d, axes in separable_axes(op).items() if axes[number] == k), None)
        if d is None:
            rule, takes_edges = self._shifting(op, number, k), op.opcode in ("concatenate", "dynamic_update_slice")
        else:
            axes, takes_edges = separable_axes(op)[d], False
            rows = [x for x, axis in zip(op.operands, axes, strict=True) if axis is not None and not _is_splat(x)]
            rule = _Rule(d, axes, reduce(Reach.union, map(self._reach, rows)))
        for n, (operand, axis) in enumerate(zip(op.operands, rule.operands, strict=True)) if rule else ():
            is_piece = takes_edges and (op.opcode == "concatenate" or n < 2)
            if operand in self.rules and (self._dimension(operand) != axis or (axis is None and not is_piece)):
                return None
        return rule

    def _shifting(self, op: Instruction, number: int, k: int) -> _Rule | None:
        """For an op that does not keep the rows of operand `number`, its dimension `k`, apart."""
        axes, source = [None] * len(op.operands), op.operands[number]
        only = (*axes[:number], k, *axes[number + 1 :])
        d, width = k, 1
        match op.opcode:
            case "slice" if op["strides"][k] == 1:
                front, back = -op["starts"][k], op["limits"][k] - source.dims[k]
                if (near := min(op["limits"][k], source.dims[k] + front)) <= MOST_EDGE:
                    return _Rule(None, only, span=near)
            case "pad" if not op["interior"][k]:
                front, back = op["low"][k], op["high"][k]
            case "concatenate" if op["dimension"] == k:
                front = sum(operand.dims[k] for operand in op.operands[:number])
                back = op.dims[k] - front - source.dims[k]
            case "dynamic_update_slice":
                return self._update(op, k)
            case "reduce_window" if len(op.shapes) == op["window_strides"][k] == op["base_dilations"][k] == 1:
                (front, back), width = (
                    op["padding"][k],
                    (op["window_dimensions"][k] - 1) * op["window_dilations"][k] + 1,
                )
            case "convolution" if not number and k in op["lhs_dims"][2:]:
                n = op["lhs_dims"].index(k) - 2
                if op["window_strides"][n] > 1 or op["lhs_dilation"][n] > 1:
                    return None
                (front, back), d = op["padding"][n], op["out_dims"][2 + n]
                width = (op.operands[1].dims[op["rhs_dims"][2 + n]] - 1) * op["rhs_dilation"][n] + 1
            case _:
                return None
        span = max(abs(front), abs(back))
        reach = self._reach(source).padded(front, back)
        if span > MOST_EDGE or not 0 < width <= 2 * MOST_EDGE:
            return None
        return _Rule(d, only, reach._replace(high=reach.high + width - 1), span + width - 1)

    def _update(self, op: Instruction, k: int) -> _Rule | None:
        whole, update, *starts = op.operands
        if (front := constant_starts(starts, op.dims, update.dims)[k]) is None:
            return None
        back, rest = op.dims[k] - front - update.dims[k], (None,) * len(starts)
        if max(front, back) <= MOST_EDGE:
            reach = self._reach(update).padded(front, back).union(self._reach(whole))
            return _Rule(k, (k, k, *rest), reach, max(front, back))
        if (near := min(front, back) + update.dims[k]) > MOST_EDGE:
            return None
        apart = Reach(head=near) if front < back else Reach(tail=near)
        return _Rule(k, (k, None, *rest), self._reach(whole).union(apart), near)

    def shrunk(self, op: Instruction, new: Instruction, cut: int) -> Instruction:
        """`new`, which is `op` on other operands, once `cut` rows have left the middle of the axis."""
        d, axes, *_ = self.rules[op]
        k, dims, operands = axes[0], list(new.dims), list(new.operands)
        if d is not None and separable_axes(op).get(d) == axes:
            return on_tile(new, operands, d, axes, dims[d] - cut, [TileLayout.ROWS] * 2)
        attributes = {}
        if op.opcode == "slice" and k is not None:
            for name in ("starts", "limits"):
                if op[name][k] > MOST_EDGE:
                    attributes[name] = (*new[name][:k], new[name][k] - cut, *new[name][k + 1 :])
        if op.opcode == "dynamic_update_slice" and k is not None:
            start = constant_starts(op.operands[2:], op.dims, op.operands[1].dims)[k] or 0
            operands[2 + k] = ops.constant(start - cut if start > MOST_EDGE else start, operands[2 + k].dtype)
        if d is None:
            return new.replace(**attributes)
        dims[d] -= cut
        return new.replace(operands, new.shape.with_dims(dims), **attributes)


def _is_splat(value: Instruction) -> bool:
    return value.opcode == "broadcast" and not value["dimensions"]


Part = tuple[Instruction, tuple[int | None, ...]]  # a value, and its dimension along each axis that is cut


def shrink_body(
    loop: Instruction, stencils: Sequence[Stencil], cuts: Sequence[int]
) -> tuple[dict[int, Instruction], dict[Part, Instruction]] | None:
    """On a smaller grid: the root of each carry that changes, and the parameters for the carries and the invariants."""
    body, changing = loop["body"], changing_carries(loop)
    varying = dependents(body, [body.parameters[n] for n in changing])
    rules, nowhere = stencils[0].rules, (None,) * len(stencils)

    def own(value: Instruction) -> Part:
        return value, tuple(stencil.rules[value].dimension for stencil in stencils) if value in rules else nowhere

    wanted: dict[Instruction, dict[Part, list[Part] | None]] = {op: {} for op in body.instructions}
    for n in changing:
        for value in (body.parameters[n], body.roots[n]):
            wanted[value][own(value)] = None
    for op in reversed(body.instructions):
        for part in wanted[op]:
            dimensions, rebuilt = part[1], op.opcode == "broadcast" or (op.opcode == "constant" and not op.dims)
            if op.opcode == "parameter" or (op not in varying and not rebuilt):
                if op not in rules and op in varying and dimensions != nowhere:
                    return None
                continue
            if op in rules:
                columns = [stencil.rules[op].operands for stencil in stencils]
            elif all(d is None or d in separable_axes(op) for d in dimensions):
                columns = [(None,) * len(op.operands) if d is None else separable_axes(op)[d] for d in dimensions]
            else:
                return None
            needs = wanted[op][part] = list(zip(op.operands, zip(*columns, strict=True), strict=True))
            for need in needs:
                wanted[need[0]].setdefault(need, None)

    built: dict[Part, Instruction] = {}
    leaves: dict[Part, Instruction] = {}
    for op in body.instructions:
        for part, operands in wanted[op].items():
            if operands is None:
                dims = [
                    size - sum(c for c, k in zip(cuts, part[1], strict=True) if k == d)
                    for d, size in enumerate(op.dims)
                ]
                built[part] = leaves[part] = ops.parameter(-1, op.shape.with_dims(dims), op.name)
                continue
            new = op.replace(built[operand] for operand in operands)
            for stencil, cut, d in zip(stencils, cuts, part[1], strict=True):
                if op in rules:
                    new = stencil.shrunk(op, new, cut)
                elif d is not None:
                    new = on_tile(
                        new, list(new.operands), d, separable_axes(op)[d], op.dims[d] - cut, [TileLayout.ROWS] * 2
                    )
            built[part] = new
    return {n: built[own(body.roots[n])] for n in changing}, leaves
