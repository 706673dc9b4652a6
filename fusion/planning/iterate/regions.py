"""A region: an independent loop, with the ops and the other loops around it that can share its tiles."""

from __future__ import annotations

import math
from collections.abc import Container
from dataclasses import dataclass, field, replace

from emitters.ir.target import CACHE_LINE, Config
from emitters.model.work import likely_cycles
from fusion.planning.iterate.independence import Independence, Split, changing_carries, result_of
from fusion.planning.iterate.shrink import RegionFrame, Tiling, is_rebuilt
from fusion.planning.iterate.stacks import allocate, is_overwritten, is_write_only
from fusion.planning.iterate.tiles import MOST_PRIVATE_BYTES, most_fields
from fusion.planning.iterate.trips import parallel_loop
from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Computation, Instruction
from hlo.shape import Shape
from indexing.reads import range_sizes
from indexing.separable import separable_axes

_LONGEST_PRODUCT = 16  # terms; a longer one does better on the whole array, in a kernel of its own


@dataclass
class Region:
    """`axes` has its values, each with its dimension along the tile or None. `splits` has its loops."""

    outer: Computation
    tiling: Tiling
    axes: dict[Instruction, int | None] = field(default_factory=dict)
    splits: dict[Instruction, Split] = field(default_factory=dict)
    _dependents: set[Instruction] = field(default_factory=set)  # outside it, and waiting for all of its tiles

    def add_loop(self, loop: Instruction, split: Split) -> None:
        self.splits[loop] = split
        self.axes[loop] = None
        for value in self._results(loop):
            found = result_of(value)
            assert found
            self.axes[value] = split.axes.get(loop["body"].parameters[found[1]])

    def _results(self, op: Instruction) -> list[Instruction]:
        return [op] if len(op.shapes) == 1 else self.outer.users[op]

    def split_for(self, loop: Instruction) -> Split | None:
        """The axis on which a later loop could share the tiles."""
        if any(x in self._dependents or (x in self.axes and not self._fits(x)) for x in loop.operands):
            return None
        given = {n: axis for n, x in enumerate(loop.operands) if (axis := self.axes.get(x)) is not None}
        splits = Independence(loop, given).splits(given)
        return next((split for split in splits if split.extent == self.tiling.extent), None)

    def offer(self, op: Instruction) -> None:
        """Take in an op that follows, if it reads the region tile by tile. Ops must come in order."""
        inside = [x for x in op.operands if x in self.axes]
        waits = any(x in self._dependents for x in op.operands)
        if op in self.axes or not (inside or waits):
            return
        tiled = any(self.axes[x] is not None for x in inside)
        if tiled and not waits and self._is_light(op) and all(map(self._fits, inside)) and self._fits(op):
            for axis, found in separable_axes(op).items():
                fed = all(self.axes[x] == k for x, k in zip(op.operands, found, strict=True) if x in self.axes)
                if fed and not self._splits_lines(op, axis):
                    self.axes[op] = axis
                    return
        self._dependents.add(op)

    def take_producers(self, taken: Container[Instruction]) -> None:
        """Take in the ops that come before and serve only the region, so that their results never exist whole."""
        wanted: dict[Instruction, set[int | None]] = {}
        roots = {*self.outer.roots, *self.outer.effects}
        for op in reversed(self.outer.instructions):
            if op not in self.axes:
                axes = wanted.get(op, {None})
                private = op not in roots and op not in taken and all(u in self.axes for u in self.outer.users[op])
                (axis, *others) = axes
                if axis is None or others or not private or not self._is_light(op) or not self._fits(op):
                    continue
                if axis not in separable_axes(op) or op.kind == "source" or len(op.shapes) > 1 or op.kind == "control":
                    continue
                if self._splits_lines(op, axis):
                    continue
                self.axes[op] = axis
            for operand, axis in zip(op.operands, self._operand_axes(op), strict=True):
                wanted.setdefault(operand, set()).add(axis)

    def _operand_axes(self, op: Instruction) -> tuple[int | None, ...]:
        if op in self.splits:
            return tuple(self._carry_axis(op, parameter) for parameter in op["body"].parameters)
        axis = self.axes[op]
        return (None,) * len(op.operands) if axis is None else separable_axes(op)[axis]

    def _carry_axis(self, loop: Instruction, carry: Instruction) -> int | None:
        """For an invariant, the axis that the body's ops ask of it, if they agree."""
        axes, body = self.splits[loop].axes, loop["body"]
        if carry in axes:
            return axes[carry]
        asked = {
            None if (axis := axes.get(user)) is None or user.kind == "control" else separable_axes(user)[axis][n]
            for user in body.users[carry]
            for n, operand in enumerate(user.operands)
            if operand is carry
        }
        return asked.pop() if len(asked) == 1 else None

    def _fits(self, value: Instruction) -> bool:
        return (
            value.shape.bytes * self.tiling.tile <= (self.tiling.room or MOST_PRIVATE_BYTES // 4) * self.tiling.extent
        )

    def _splits_lines(self, op: Instruction, axis: int) -> bool:
        """Whether a transpose would have each tile touch a small part of many cache lines."""
        if op.opcode != "transpose" or self.tiling.team:
            return False
        sides = (op.dims, axis), (op.operands[0].dims, op["permutation"][axis])
        runs = (math.prod(dims[d + 1 :]) * op.dtype.bytes for dims, d in sides if math.prod(dims[:d]) > 1)
        return any(self.tiling.tile * run < CACHE_LINE for run in runs)

    def _is_light(self, op: Instruction) -> bool:
        if op.opcode in ("dot", "convolution"):
            return all(size <= _LONGEST_PRODUCT for size in range_sizes(op)) and op.opcode == "dot"
        light = op.kind in ("elementwise", "movement", "reduction") or op.opcode in ("cumulative", "get_tuple_element")
        return light and op not in self.outer.effects

    def outputs(self, served: Container[Instruction] = ()) -> dict[Instruction, int]:
        """The tiled values that are used outside, by any but the ops that are `served` tile by tile."""
        users, roots = self.outer.users, set(self.outer.roots)
        return {
            value: axis
            for value, axis in self.axes.items()
            if axis is not None and len(value.shapes) == 1
            if value in roots or any(user not in self.axes and user not in served for user in users[value])
        }

    def replacements(self, config: Config, parallel: bool) -> dict[Instruction, Instruction]:
        """For each tiled value that is used outside, the same from a loop over tiles.

        A value that has no axis is left to the loop as it was, of which dead code elimination keeps just that part.
        """
        tiling, outputs = self.tiling, self.outputs()
        if tiling.most_fields:
            tiling = replace(tiling, most_fields=most_fields([self.axes, *(s.axes for s in self.splits.values())]))
        captured: list[Instruction] = []
        if tiling.count == 1:
            frame = RegionFrame(tiling, self.axes, self.splits, None, {}, captured)
            return {value: frame.get(value, axis) for value, axis in outputs.items()}

        counter = ops.parameter(0, Shape(S32), "tile")
        wholes = {value: ops.parameter(-1, value.shape, value.name) for value in outputs}
        direct = {value: found for value in outputs if (found := self._direct_stack(value))}
        through: dict[Instruction, dict[int, Instruction]] = {}
        for value, (loop, number) in direct.items():
            through.setdefault(loop, {})[number] = wholes[value]
        frame = RegionFrame(tiling, self.axes, self.splits, tiling.start_of(counter), through, captured)
        written, inits = [], []
        for value, axis in outputs.items():
            if value in direct:
                loop, number = direct[value]
                written.append(frame.stack_written(loop, number))
                inits.append(allocate(value) if is_overwritten(loop, number) else loop.operands[number])
            else:
                operands = [wholes[value], frame.get(value, axis), *frame.starts(value, axis)]
                written.append(
                    Instruction("dynamic_update_slice", value.shape, operands, None, value.name, value.source)
                )
                inits.append(allocate(value))
        step = ops.elementwise("add", counter, ops.constant(1, S32))
        body = frame.close("tile", [counter, *wholes.values()], [step, *written], carried=True)
        first = next(iter(self.splits))
        each = likely_cycles(body.instructions, config.target) if parallel else 0
        loop = parallel_loop(first, body, [*inits, *captured], tiling.count, each, tiling.is_ragged)
        loop = loop.replace(team=tiling.team) if tiling.team else loop
        return dict(zip(outputs, ops.results(loop)[1:], strict=False))

    def _direct_stack(self, value: Instruction) -> tuple[Instruction, int] | None:
        """A stack that nothing in the region reads goes straight into the whole array."""
        found = result_of(value)
        if not found or found[1] not in changing_carries(found[0]) or not is_write_only(*found):
            return None
        init = found[0].operands[found[1]]
        unread = all(user not in self.axes for user in self.outer.users[value])
        alone = sum(result_of(other) == found for other in self._results(found[0])) == 1
        return (
            found
            if unread and alone and (is_overwritten(*found) or init not in self.axes or is_rebuilt(init))
            else None
        )
