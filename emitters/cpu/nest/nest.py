"""A statement's chosen axes, and the loops that they stand for."""

from __future__ import annotations

import math
from dataclasses import replace

from emitters.cpu.nest.axis import Axis
from emitters.ir.building import groups, loops
from emitters.ir.schedule import Carry, Compute, Loop, Role, Schedule
from hlo.frozen import frozen
from indexing.expr import ZERO, Index, of_atom, variable_atom
from indexing.reads import identity_index

_EDGE_SHARE = 8  # a piece with less than one in this many of its loop's steps is an edge, and is not cut further


@frozen
class Nest:
    """Axes from the outermost in, with the reduced ones last. `leaf` is in terms of their variables."""

    axes: tuple[Axis, ...]
    leaf: Compute

    def in_groups(self) -> Schedule:
        return groups(self._blocks, *self._steps(0, (), cut=True))

    def in_order(self) -> Schedule:
        """The loops for use inside another work group: its own groups become serial loops."""
        return loops(Role.SERIAL, self._blocks, *self._steps(0, (), cut=True))

    def with_groups(self, wanted: int) -> Nest:
        """The same nest with smaller blocks, for at least about `wanted` work groups."""
        axes = list(self.axes)
        for number, axis in enumerate(axes):
            factor = wanted // math.prod(axis.blocks for axis in axes)
            if factor >= 2 and not axis.reduced and not axis.unrolled:
                most = max(1, (axis.block or axis.steps) // factor)
                even = (block for block in range(most, max(most // 2, most - 64), -1) if axis.steps % block == 0)
                axes[number] = replace(axis, block=next(even, most))
        return replace(self, axes=tuple(axes))

    @property
    def _blocks(self) -> Index:
        return identity_index([axis.blocks for axis in self.axes], "block")

    def _steps(self, number: int, inner: tuple[Loop, ...], cut: bool, folding: bool = False) -> Schedule:
        """The loops over the steps of the axes from `number` on. Their unrolled and lane loops wait in `inner`."""
        axis = self.axes[number] if number < len(self.axes) else None
        if axis is None or (axis.reduced and not folding):
            body: Schedule = (self.leaf,)
            if self.leaf.statement.ranges is not None and not folding:
                body = (Carry(self._steps(number, (), cut, folding=True), self.leaf),)
            for loop in sorted(inner, key=lambda loop: loop.role is Role.LANE)[::-1]:
                body = (replace(loop, body=body),)
            return body
        if axis.unrolled or axis.steps == 1:
            whole = Loop(axis.variable, Role.UNROLL if axis.unrolled else Role.LANE, axis.size, ())
            return self._steps(number + 1, (*inner, whole), cut, folding)
        step = axis.variable if axis.tile == 1 else variable_atom(f"step{number}", 0, axis.steps - 1)
        span, pieces, found = axis.block or axis.steps, axis.pieces(cut), []
        first = self._blocks[number] * span if axis.block else ZERO
        longest = max(len(piece) for piece, _ in pieces)
        for piece, lanes in pieces:
            vector = [Loop(axis.variable, Role.LANE, lanes, (), of_atom(step) * axis.tile)] * (axis.tile > 1)
            is_edge = axis.cuts and not folding and len(piece) * _EDGE_SHARE <= longest
            body = self._steps(number + 1, (*inner, *vector), cut and not is_edge, folding)
            role, unroll = Role.REDUCE if folding else Role.SERIAL, axis.llvm_unroll if len(piece) == longest else 1
            found.append(Loop(step, role, span, body, first, within=piece, unroll=unroll))
        return tuple(found)
