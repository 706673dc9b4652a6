"""Rewriting a region, with the loops and branches in it, as what one tile of it computes."""

from __future__ import annotations

import math
from collections.abc import Generator, Mapping, Sequence

from emitters.model.work import trips_of
from fusion.planning.iterate import fields
from fusion.planning.iterate.fields import STATIC_MOVES, Position, field_count, positions, widened
from fusion.planning.iterate.forms import TileLayout, minor, on_tile, operand_layouts, tile_shape, works_in_lanes
from fusion.planning.iterate.independence import Split, arguments, callees, changing_carries, result_of
from hlo import ops
from hlo.dtypes import S32
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction
from indexing.separable import separable_axes

Form = TileLayout | Position  # an array, or one field
_Want = tuple[Instruction, int | None, Form]  # a value, its axis in the tile or None for all of it, and a form
Building = Generator[_Want, Instruction, Instruction]

_LOOKUPS = ("dynamic_slice", "gather")
_SMALL_CONSTANT = 128  # elements: each computation gets a copy, which its kernels embed


@frozen
class Tiling:
    """With `most_fields`, vectors run across the tile, and a value of up to that many elements is held as fields."""

    extent: int
    tile: int
    most_fields: int = 0
    contracts: bool = True
    room: int = 0  # the most bytes of one value that a tile keeps between its loops, if not as many as on a CPU
    team: int = 0  # the threads of a GPU that share a tile

    @property
    def layout(self) -> TileLayout:
        return TileLayout.LANES if self.most_fields else TileLayout.ROWS

    @property
    def count(self) -> int:
        return -(-self.extent // self.tile)

    @property
    def is_ragged(self) -> bool:
        """Whether the last tile starts early, and so computes some elements again."""
        return self.extent % self.tile > 0

    def start_of(self, counter: Instruction) -> Instruction:
        start = ops.elementwise("multiply", counter, ops.constant(self.tile, S32))
        last = ops.constant(self.extent - self.tile, S32)
        return ops.elementwise("minimum", start, last) if self.is_ragged else start

    def describe(self, loop: Instruction) -> str:
        tiles = f"{self.count} tiles of {self.tile} each run" if self.count > 1 else "one tile runs"
        trips = (
            "until their own elements are done" if loop.attributes.get("settles") and self.count > 1 else "all trips"
        )
        across = ", with vectors across the elements" if self.most_fields else ""
        return f"its {self.extent} elements are independent: {tiles} {trips}{across}"


class Frame:
    """The new values of one computation, made on demand.

    `axes` has the values that exist only as tiles, or that each tile computes for itself. Any other is cut on request.
    """

    def __init__(self, tiling: Tiling, axes: Mapping[Instruction, int | None], captured: list[Instruction]) -> None:
        self.tiling, self.axes = tiling, axes
        self._captured = captured  # the outer values that this computation and its siblings take as parameters
        self._parameters: dict[Instruction, Instruction] = {}
        self._built: dict[_Want, Instruction] = {}
        self._results: dict[Instruction, dict[tuple[int, Form], Instruction]] = {}
        self._cut: dict[
            Instruction, TileLayout | None
        ] = {}  # how the parameters with an axis arrive; None is as fields

    # What differs between a region and the computations inside it

    def start(self) -> Instruction:
        """The position of the tile, as an s32."""
        raise NotImplementedError

    def _outside(self, value: Instruction, axis: int | None, form: Form) -> Instruction | None:
        """A value that this computation does not compute. None asks for it to be made from its whole."""
        raise NotImplementedError

    def is_outside(self, value: Instruction) -> bool:
        raise NotImplementedError

    def is_stored_whole(self, value: Instruction) -> bool:
        """Whether the value lies in memory before the tiles start."""
        raise NotImplementedError

    def _inside(self, op: Instruction) -> tuple[Mapping[Instruction, int | None], Mapping[int, Instruction]]:
        """For a `while` or a `case`: the axes within it, and the whole array that each of some stacks writes into."""
        return self.axes, {}

    # Parameters

    def take(self, outer: Instruction) -> Instruction:
        if outer.opcode == "constant" and outer.shape.size <= _SMALL_CONSTANT:
            return self._parameters.setdefault(outer, outer.replace())
        if outer not in self._parameters:
            self._parameters[outer] = ops.parameter(-1, outer.shape, outer.name)
            if outer not in self._captured:
                self._captured.append(outer)
        return self._parameters[outer]

    def close(
        self, name: str, own: Sequence[Instruction], roots: Sequence[Instruction], carried: bool = False
    ) -> Computation:
        """The computation, once its siblings are built too. With `carried`, it hands back what it captured."""
        taken = [self.take(value) for value in self._captured]
        for number, parameter in enumerate((*own, *taken)):
            parameter.attributes = {"number": number}
        return Computation(name, (*own, *taken), (*roots, *(taken if carried else ())))

    # Values

    def get(self, value: Instruction, axis: int | None = None, form: Form = TileLayout.ROWS) -> Instruction:
        built, want = self._built, self._normal(value, axis, form)
        if want in built:
            return built[want]
        stack: list[tuple[_Want, Building]] = [(want, self._build(*want))]
        answer: Instruction | None = None
        while stack:
            key, building = stack[-1]
            try:
                need = self._normal(*building.send(answer))  # type: ignore[arg-type]
            except StopIteration as done:
                answer = built[key] = done.value
                done.value.source = done.value.source or key[0].source
                stack.pop()
                continue
            if (answer := built.get(need)) is None:
                stack.append((need, self._build(*need)))
        return built[want]

    def _normal(self, value: Instruction, axis: int | None, form: Form) -> _Want:
        return value, axis, TileLayout.ROWS if axis is None and (form is TileLayout.LANES or not value.dims) else form

    def _build(self, op: Instruction, axis: int | None, form: Form) -> Building:
        tiling = self.tiling
        if self.is_outside(op) and (found := self._outside(op, axis, form)):
            return found
        if (
            (given := result_of(op))
            and given[0].opcode == "while"
            and given[1] not in changing_carries(given[0])
            and not self.is_outside(op)
        ):
            return (yield given[0].operands[given[1]], axis, form)
        if axis is None:
            return (yield from self._whole(op, form))
        if op.opcode == "broadcast" and axis not in op["dimensions"] and not isinstance(form, TileLayout):
            return (yield from fields.build_field(op, axis, form, tiling.tile, tiling.contracts))  # type: ignore[misc]
        native = self._native(op, axis)
        if (native is None and not isinstance(form, TileLayout)) or native is form:
            return (yield from self._compute(op, axis, form))
        if isinstance(form, TileLayout) and native is None:
            parts = []
            for position in positions(op, axis):
                parts.append((yield op, axis, position))
            rest, across = minor(op.dims, axis)[:-1], form is TileLayout.LANES or math.prod(op.dims[axis + 1 :]) == 1
            whole = fields.joined(parts, rest, tiling.tile, across)
            source = len(rest) if across else 0
            return whole if form is TileLayout.LANES else _moved(whole, source, axis)
        assert native is not None
        array, last = (yield op, axis, native), op.shape.rank - 1
        if isinstance(form, TileLayout):
            return _moved(array, axis, last) if form is TileLayout.LANES else _moved(array, last, axis)
        limits = [tiling.tile if d == axis else k + 1 for d, k in enumerate(form)]
        bounds = (form, limits) if native is TileLayout.ROWS else (minor(form, axis), minor(limits, axis))
        return ops.reshape(ops.slice_(array, *bounds), (tiling.tile,))

    def _native(self, op: Instruction, axis: int) -> TileLayout | None:
        """The layout in which a tile of `op` is computed, or None if that is field by field."""
        tiling = self.tiling
        if op in self._cut:
            return self._cut[op]
        if self._is_sliced(op, axis):
            return TileLayout.ROWS
        if found := result_of(op):
            return self._carried(found[0], found[1], op, axis)
        source = op.operands[0] if op.opcode == "get_tuple_element" else op
        if field_count(op, axis) <= tiling.most_fields and fields.has_field_rule(op, axis, tiling.most_fields):
            return None
        return tiling.layout if works_in_lanes(source, axis) else TileLayout.ROWS

    def _is_sliced(self, op: Instruction, axis: int) -> bool:
        """Whether a tile of `op` is cut from all of it."""
        if op in self.axes:  # every tile computes all of a result with no axis, and a later loop may want a part of it
            return self.axes[op] is None
        source = op.operands[0] if op.opcode == "get_tuple_element" else op
        return self.is_outside(op) or op.opcode in ("constant", "iota") or axis not in separable_axes(source)

    def _compute(self, op: Instruction, axis: int, form: Form) -> Building:
        tiling = self.tiling
        if self._is_sliced(op, axis):
            return (yield from self._sliced(op, axis))
        if found := result_of(op):
            return self._control(found[0])[found[1], form]
        if not isinstance(form, TileLayout):
            return (yield from fields.build_field(op, axis, form, tiling.tile, tiling.contracts))  # type: ignore[misc]
        if op.opcode == "get_tuple_element":
            source = yield from self._array(op.operands[0], axis, form)
            return op.replace([source], source.shapes[op["index"]])
        return (yield from self._array(op, axis, form))

    def _array(self, op: Instruction, axis: int, layout: TileLayout) -> Building:
        if (op, axis, layout) not in self._built:
            axes = separable_axes(op)[axis]
            layouts, operands = operand_layouts(op, axes, layout, bool(self.tiling.most_fields)), []
            for want in zip(op.operands, axes, layouts, strict=True):
                operands.append((yield want))
            self._built[op, axis, layout] = on_tile(op, operands, axis, axes, self.tiling.tile, [*layouts, layout])
        return self._built[op, axis, layout]

    def _sliced(self, op: Instruction, axis: int) -> Building:
        tiling = self.tiling
        shape = tile_shape(op.shape, axis, tiling.tile, TileLayout.ROWS)
        if tiling.count == 1:
            return (yield op, None, TileLayout.ROWS)
        if op.opcode == "iota" and op["dimension"] == axis:
            counted = ops.iota(shape.with_dtype(S32), axis)
            return ops.convert(ops.elementwise("add", counted, ops.broadcast(self.start(), shape.dims, ())), op.dtype)
        whole = yield op, None, TileLayout.ROWS
        return Instruction("dynamic_slice", shape, [whole, *self.starts(op, axis)], name=op.name)

    def starts(self, op: Instruction, axis: int) -> list[Instruction]:
        return [self.start() if d == axis else ops.constant(0, S32) for d in range(op.shape.rank)]

    def _whole(self, op: Instruction, form: Form) -> Building:
        if not isinstance(form, TileLayout):
            if op.opcode == "constant":
                return ops.constant(op["value"].array[form])
            if op.opcode in STATIC_MOVES and not self.is_outside(op):
                return (yield from fields.build_field(op, None, form, 1, False))  # type: ignore[misc]
            return ops.reshape(ops.slice_((yield op, None, TileLayout.ROWS), form, [k + 1 for k in form]), ())
        if found := result_of(op):
            return self._control(found[0])[found[1], form]
        if op.opcode == "reduce" and self.axes.get(op.operands[0]) is not None:  # whether this tile is unfinished
            return (yield from self._any(op))
        operands = []
        for operand in op.operands:
            operands.append((yield operand, None, TileLayout.ROWS))
        return op.replace(operands)

    def _any(self, op: Instruction) -> Building:
        source = op.operands[0]
        axis = self.axes[source]
        array = yield source, axis, self.tiling.layout
        return op.replace([array, (yield op.operands[1], None, TileLayout.ROWS)])

    # Loops and branches

    def _carried(self, op: Instruction, number: int, value: Instruction, axis: int) -> TileLayout | None:
        """How a tile of a loop's carry, or of a branch's result, is held."""
        tiling = self.tiling
        if field_count(value, axis) > tiling.most_fields:
            return tiling.layout
        if op.opcode == "while":
            body = op["body"]
            indexed = (*_LOOKUPS, "dynamic_update_slice", "scatter")
            if any(
                u.opcode in indexed and u.operands[0] is body.parameters[number]
                for u in body.users[body.parameters[number]]
            ):
                return tiling.layout
        return None

    def _forms(self, op: Instruction, number: int, value: Instruction, axis: int | None) -> list[Form]:
        if axis is None:
            return [TileLayout.ROWS]
        layout = self._carried(op, number, value, axis)
        return [layout] if layout else list(positions(value, axis))

    def _delivered(self, value: Instruction, axis: int | None, form: Form) -> Instruction:
        found = self.get(value, axis, form)
        return found if isinstance(form, TileLayout) else widened(found, self.tiling.tile)

    def _control(self, op: Instruction) -> dict[tuple[int, Form], Instruction]:
        if op not in self._results:
            self._results[op] = self._while(op) if op.opcode == "while" else self._case(op)
        return self._results[op]

    def _while(self, loop: Instruction) -> dict[tuple[int, Form], Instruction]:
        (axes, wholes), body, captured = self._inside(loop), loop["body"], list[Instruction]()
        keys, inits = list[tuple[int, Form]](), []
        for n, (parameter, root) in enumerate(zip(body.parameters, body.roots, strict=True)):
            if root is not parameter:
                for form in [TileLayout.ROWS] if n in wholes else self._forms(loop, n, parameter, axes[parameter]):
                    keys.append((n, form))
                    inits.append(wholes.get(n) or self._delivered(loop.operands[n], axes[parameter], form))
        frames = [_Inner(self, loop, inner, axes, captured) for inner in callees(loop)]
        carries = [[frame.bind(n, form, init) for (n, form), init in zip(keys, inits, strict=True)] for frame in frames]
        predicate = frames[0].get(loop["condition"].roots[0])
        roots = [
            frames[1].written_through(body.roots[n], carry)
            if n in wholes
            else frames[1]._delivered(body.roots[n], axes[body.parameters[n]], form)
            for (n, form), carry in zip(keys, carries[1], strict=True)
        ]
        condition = frames[0].close(loop["condition"].name, carries[0], [predicate])
        inner = frames[1].close(body.name, carries[1], roots, carried=True)
        operands = [*inits, *captured]
        new = loop.replace(
            operands,
            [operand.shape for operand in operands],
            condition=condition,
            body=inner,
            form=self.tiling.describe(loop),
            repeats=self.tiling.count * trips_of(loop),
        )
        return dict(zip(keys, ops.results(new), strict=False))

    def _case(self, op: Instruction) -> dict[tuple[int, Form], Instruction]:
        axes, captured = self._inside(op)[0], list[Instruction]()
        values = [value for value in self.axes if (found := result_of(value)) and found[0] is op]
        wanted = {(value["index"] if value is not op else 0): value for value in values}
        keys = [(n, form) for n, value in wanted.items() for form in self._forms(op, n, value, self.axes[value])]
        frames = [_Inner(self, op, branch, axes, captured) for branch in callees(op)]
        roots = [
            [frame._delivered(branch.roots[n], self.axes[wanted[n]], form) for n, form in keys]
            for frame, branch in zip(frames, callees(op), strict=True)
        ]
        branches = tuple(f.close(b.name, [], r) for f, b, r in zip(frames, callees(op), roots, strict=True))
        new = op.replace([self.get(op.operands[0]), *captured], [root.shape for root in roots[0]], branches=branches)
        return dict(zip(keys, ops.results(new), strict=True))

    def stack_written(self, loop: Instruction, number: int) -> Instruction:
        """The whole array that a stack was written into."""
        return self._control(loop)[number, TileLayout.ROWS]


class _Inner(Frame):
    """The condition or the body of a loop, or a branch."""

    def __init__(
        self,
        parent: Frame,
        caller: Instruction,
        computation: Computation,
        axes: Mapping[Instruction, int | None],
        captured: list[Instruction],
    ) -> None:
        super().__init__(parent.tiling, axes, captured)
        self._parent, self._computation, self._is_loop = parent, computation, caller.opcode == "while"
        self._arguments = dict(zip(computation.parameters, arguments(caller), strict=True))

    def bind(self, number: int, form: Form, like: Instruction) -> Instruction:
        """A parameter for one form of a carry that changes."""
        old = self._computation.parameters[number]
        self._arguments.pop(old, None)
        self._cut[old] = form if isinstance(form, TileLayout) else None
        new = self._built[old, self.axes[old], form] = ops.parameter(-1, like.shape, old.name)
        return new

    def written_through(self, update: Instruction, whole: Instruction) -> Instruction:
        axis = self.axes[update]
        assert axis is not None
        starts = [self.start() if d == axis else self.get(start) for d, start in enumerate(update.operands[2:])]
        return update.replace([whole, self.get(update.operands[1], axis), *starts])

    def start(self) -> Instruction:
        return self.take(self._parent.start())

    def is_outside(self, value: Instruction) -> bool:
        return value in self._arguments

    def is_stored_whole(self, value: Instruction) -> bool:
        return value in self._arguments and self._parent.is_stored_whole(self._arguments[value])

    def _outside(self, value: Instruction, axis: int | None, form: Form) -> Instruction | None:
        if axis is None and not isinstance(form, TileLayout) and value.dims:
            return None
        if axis is not None and self.is_stored_whole(value) and self._reads_in_place(value, axis):
            return None
        return self.take(self._parent.get(self._arguments[value], axis, form))

    def _is_sliced(self, op: Instruction, axis: int) -> bool:
        return self.is_outside(op) or super()._is_sliced(op, axis)

    def _reads_in_place(self, value: Instruction, axis: int) -> bool:
        """Whether a trip reads so little of the array, in such runs, that a copy of the tile would gain nothing."""

        def in_runs(user: Instruction) -> bool:
            if user.opcode not in _LOOKUPS or user.operands[0] is not value:
                return False
            return user.opcode == "gather" or not self.tiling.most_fields or user.dims[axis:] == value.dims[axis:]

        return all(map(in_runs, self._computation.users[value])) and field_count(value, axis) > self.tiling.most_fields


class RegionFrame(Frame):
    """The body of the loop over tiles. `start` is None if one tile is all, and then there is no such loop."""

    def __init__(
        self,
        tiling: Tiling,
        axes: Mapping[Instruction, int | None],
        splits: Mapping[Instruction, Split],
        start: Instruction | None,
        wholes: Mapping[Instruction, Mapping[int, Instruction]],
        captured: list[Instruction],
    ) -> None:
        super().__init__(tiling, axes, captured)
        self._splits, self._start, self._wholes = splits, start, wholes

    def start(self) -> Instruction:
        assert self._start
        return self._start

    def take(self, outer: Instruction) -> Instruction:
        return super().take(outer) if self._start else outer

    def is_outside(self, value: Instruction) -> bool:
        return value not in self.axes and not is_rebuilt(value)

    def is_stored_whole(self, value: Instruction) -> bool:
        return self.is_outside(value)

    def _outside(self, value: Instruction, axis: int | None, form: Form) -> Instruction | None:
        return self.take(value) if axis is None and form is TileLayout.ROWS else None

    def _inside(self, op: Instruction) -> tuple[Mapping[Instruction, int | None], Mapping[int, Instruction]]:
        return self._splits[op].axes, self._wholes.get(op, {})


def is_rebuilt(value: Instruction) -> bool:
    """Whether a tile makes its own part of a value from outside the region."""
    return value.opcode in ("broadcast", "iota")


def _moved(value: Instruction, source: int, target: int) -> Instruction:
    order = [d for d in range(value.shape.rank) if d != source]
    order.insert(target, source)
    long = [d for d in order if value.dims[d] > 1]
    return ops.reshape(value, [value.dims[d] for d in order]) if long == sorted(long) else ops.transpose(value, order)
