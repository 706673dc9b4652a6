"""Loops over many elements that are independent, nearly so, or coupled, and loops whose trips may be independent."""

from __future__ import annotations

from collections.abc import Sequence

from hlo import ops
from hlo.dtypes import PRED, S32
from hlo.ir import Computation, Instruction
from hlo.shape import Shape
from tools.differential.generate import algebra, arithmetic, control, folds, movement
from tools.differential.generate.draw import Draw, Step

Values = list[Instruction]

_EXTENTS = (16, 17, 31, 32, 33, 64, 65, 100, 127, 129, 192, 257, 300, 523, 1030)
_FIELDS = ((), (), (), (2,), (3,), (3,), (1,), (4,), (2, 3), (7,), (20,), (5, 8), (48,), (70,))
_ENDINGS = ("count", "count", "count", "select", "select", "select", "flag", "all", "restless", "limit")
_STEPS: Sequence[Step] = (
    *[arithmetic.any_op, arithmetic.binary, arithmetic.fields, folds.reduce, movement.slice_, algebra.dot] * 2,
    arithmetic.select, arithmetic.convert, arithmetic.with_itself, arithmetic.stencil, arithmetic.normalise,
    movement.reshape, movement.transpose, movement.pad, movement.concatenate, movement.broadcast, movement.reverse,
    movement.dynamic_slice, movement.dynamic_update_slice, movement.gather, folds.scatter, folds.argmax,
    folds.reduce_window, folds.cumulative, folds.sort, algebra.convolution, algebra.triangular, control.case,
    control.loop,
)  # fmt: skip


class _Elements:
    """Draws values that have an axis of `extent`, and mostly keep its elements apart."""

    def __init__(self, draw: Draw, extent: int) -> None:
        self.draw, self.extent = draw, extent

    def axis(self, value: Instruction) -> int:
        return value.dims.index(self.extent)

    def shape(self, like: Shape) -> Shape:
        dims = list(self.draw.choice(_FIELDS))
        dims.insert(self.draw.choice((0, 0, self.draw.randint(0, len(dims)))), self.extent)
        return like.with_dims(dims)

    def spread(self, value: Instruction, like: Instruction) -> Instruction:
        return ops.broadcast(value, like.dims, [self.axis(like)] if value.dims else [])

    def grow(self, count: int) -> None:
        draw = self.draw
        for _ in range(6 * count):
            x = draw.choice([value for value in draw.pool if self.extent in value.dims][-4:])
            step = draw.choice((*_STEPS, *[self.look_up, self.write] * 3, self.nested))
            made = step(draw, x) or []
            values = [made] if isinstance(made, Instruction) else made
            if values and all(self.extent in value.dims and draw.known(value) for value in values):
                draw.pool += values
                if not (count := count - 1):
                    return

    def nested(self, draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
        return _ensemble(self, x) if draw.depth < control.MOST_DEPTH else None

    def _indices(self, x: Instruction) -> tuple[Instruction, int, int] | None:
        """An index for each element into another axis of `x`, with both axes."""
        axis = self.axis(x)
        if x.shape.rank != 2:
            return None
        return self.draw.indices(Shape(S32, (self.extent, 1)), x.dims[1 - axis]), axis, 1 - axis

    def look_up(self, draw: Draw, x: Instruction) -> Instruction | None:
        if not (found := self._indices(x)):
            return None
        attributes = {
            "offset_dims": (), "collapsed_slice_dims": (found[2],), "operand_batching_dims": (found[1],),
            "start_indices_batching_dims": (0,), "start_index_map": (found[2],), "index_vector_dim": 1,
            "slice_sizes": (1, 1),
        }  # fmt: skip
        return Instruction("gather", x.shape.with_dims([self.extent]), [x, found[0]], attributes)

    def write(self, draw: Draw, x: Instruction) -> Instruction | None:
        """An update of one field, perhaps under a guard."""
        if not (found := self._indices(x)):
            return None
        indices, axis, other = found
        if draw.chance(0.5):
            attributes = {
                "update_window_dims": (), "inserted_window_dims": (other,), "input_batching_dims": (axis,),
                "scatter_indices_batching_dims": (0,), "scatter_dims_to_operand_dims": (other,), "index_vector_dim": 1,
                "unique_indices": True, "body": ops.computation("second", [Shape(x.dtype)] * 2, lambda _, new: new),
            }  # fmt: skip
            new = Instruction("scatter", x.shape, [x, indices, draw.like(x.shape.with_dims([self.extent]))], attributes)
        else:
            starts = [draw.indices(Shape(S32), x.dims[d]) if d == other else ops.constant(0, S32) for d in range(2)]
            update = draw.like(x.shape.with_dims(1 if d == other else size for d, size in enumerate(x.dims)))
            new = Instruction("dynamic_update_slice", x.shape, [x, update, *starts])
        guard = self.spread(draw.like(Shape(PRED, draw.choice(((), (self.extent,), (self.extent,))))), x)
        return ops.elementwise("select", guard, *draw.sample([new, x], 2)) if draw.chance(0.7) else new

    def fitted(self, like: Instruction) -> Instruction:
        """A recent value, cut or repeated to the shape of `like`, and mixed with it."""
        draw = self.draw
        for _ in range(3):
            value = draw.choice([v for v in draw.pool if self.extent in v.dims and v.shape.size][-3:])
            if value.dims != like.dims:
                axis, count = self.axis(value), like.shape.size // self.extent
                value = ops.transpose(value, [axis, *(d for d in range(value.shape.rank) if d != axis)])
                value = ops.reshape(value, (self.extent, value.shape.size // self.extent))
                if value.dims[1] < count:
                    value = ops.concatenate([value] * -(-count // value.dims[1]), 1)
                axis, order = self.axis(like), list(range(1, like.shape.rank))
                rest = [size for d, size in enumerate(like.dims) if d != axis]
                value = ops.reshape(
                    ops.slice_along(value, 1, value.dims[1] - count, value.dims[1]), (self.extent, *rest)
                )
                value = ops.transpose(value, [*order[:axis], 0, *order[axis:]])
            value = ops.convert(value, like.dtype)
            if draw.known(value := arithmetic.mix(draw, value, like) if draw.chance(0.7) else value):
                return value
        return like


def _fold_all(opcode: str, predicate: Instruction) -> Instruction:
    init = ops.constant(opcode == "and", PRED)
    return ops.reduce([predicate], [init], range(predicate.shape.rank), ops.reducer(opcode, PRED))[0]


def plus(value: Instruction, amount: int) -> Instruction:
    return ops.elementwise("add", value, ops.full(value.shape, amount))


def _row(draw: Draw, trip: Instruction, rows: int, rank: int) -> Values:
    """The starts of a row for this trip: its own, or one that others have too."""
    backwards = ops.elementwise("subtract", ops.constant(rows - 1, S32), trip)
    halved = ops.elementwise("divide", trip, ops.constant(2, S32))
    return [
        draw.choice((trip, trip, trip, trip, backwards, backwards, plus(trip, 1), halved)),
        *[ops.constant(0, S32)] * rank,
    ]


def _scanned(draw: Draw, trip: Instruction, rows: int, row: Shape) -> Instruction:
    inputs = draw.input(row.with_dims((rows, *row.dims)))
    return ops.reshape(
        Instruction("dynamic_slice", row.with_dims((1, *row.dims)), [inputs, *_row(draw, trip, rows, row.rank)]),
        row.dims,
    )


def _stacked(draw: Draw, trip: Instruction, stack: Instruction, row: Instruction) -> Instruction:
    operands = [stack, ops.reshape(row, (1, *row.dims)), *_row(draw, trip, stack.dims[0], row.shape.rank)]
    return Instruction("dynamic_update_slice", stack.shape, operands)


def closed_while(inits: Values, carries: Values, results: Values, test: Instruction) -> Values:
    outer = control.captured([*results, test])
    attributes: dict[str, Computation] = {
        "condition": control.closed(carries + outer, [test]),
        "body": control.closed(carries + outer, results + outer),
    }
    return ops.results(Instruction("while", [value.shape for value in inits + outer], inits + outer, attributes))


def _ensemble(elements: _Elements, x: Instruction) -> Values:
    """The carries are the trip, the trips left to each element, two flags for each, the states and the stacks."""
    draw, vector = elements.draw, Shape(S32, (elements.extent,))
    ending, trips = draw.choice(_ENDINGS), draw.choice((2, 3, 4, 5, 17, 17) if not draw.depth else (2, 3))
    states = [x, *(draw.like(elements.shape(Shape(draw.dtype()))) for _ in range(draw.choice((0, 0, 1, 2))))]
    stacks = [
        draw.like(s.shape.with_dims((trips + draw.choice((0, 0, 0, 1)), *s.dims))) for s in states if draw.chance(0.3)
    ]
    left = ops.elementwise(
        "add",
        ops.convert(draw.input(vector.with_dtype(PRED)), S32),
        ops.elementwise("divide", ops.iota(vector, 0), ops.full(vector, draw.choice((30, 70, 400)))),
    )
    going = ops.compare("GT", left, ops.full(vector, draw.choice((0, 0, 0, -1))))
    inits = [ops.constant(0, S32), left, going, draw.choice((going, ops.full(going.shape, True))), *states, *stacks]
    carries = [Instruction("parameter", init.shape) for init in inits]
    draw.model.values.update((new, [draw.model(old)]) for new, old in zip(carries, inits, strict=True))
    (trip, left, flag, first), old = carries[:4], carries[4 : 4 + len(states)]

    outer, draw.pool, draw.depth = draw.pool, [trip, *reversed(old)], draw.depth + 1
    if draw.chance(0.4):
        draw.pool.append(_scanned(draw, trip, trips, elements.shape(x.shape)))
    if draw.chance(0.3):  # one value that all elements share, and perhaps all have a say in
        shared = draw.choice(
            (
                ops.compare("GT", trip, ops.constant(1, S32)),
                _fold_all("or", first),
                _fold_all("or", first),
                _fold_all("and", flag),
            )
        )
        draw.pool.append(ops.elementwise("select", elements.spread(shared, old[0]), old[0], draw.like(old[0].shape)))
    elements.grow(draw.randint(1, 4))
    new = [elements.fitted(state) for state in old]
    for stack in carries[len(new) + 4 :]:
        new.append(
            _stacked(draw, trip, stack, next(v for v in new if v.shape == stack.shape.with_dims(stack.dims[1:])))
        )
    draw.pool, draw.depth = outer, draw.depth - 1

    def unfinished(count: Instruction) -> Instruction:
        return ops.compare("GT", count, ops.full(vector, 0))

    guard = flag if ending == "flag" else unfinished(left)
    test, bounded = _fold_all("or", unfinished(left)), ops.compare("LT", trip, ops.constant(trips, S32))
    if ending == "all":
        test = ops.elementwise("not", _fold_all("and", ops.elementwise("not", guard)))
    test = (
        bounded if ending == "count" else ops.elementwise("and", test, bounded) if ending in ("limit", "flag") else test
    )
    new = [plus(left, -1), *new]
    for n, carry in enumerate([left, *carries[4:]]) if ending != "count" else ():
        if ending != "restless" or not n or draw.chance(0.3):  # a restless loop goes on changing finished elements
            new[n] = ops.elementwise("select", elements.spread(guard, carry), new[n], carry)
    flags = [
        ops.elementwise("and", flag, unfinished(new[0])),
        ops.elementwise("and", first, ops.compare("EQ", left, ops.full(vector, 2))),
    ]
    results = closed_while(inits, carries, [plus(trip, 1), new[0], *flags, *new[1:]], test)
    return [*(results[n] for n in draw.subset(4, 0.08)), *reversed(results[4:])]


def ensemble(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    if draw.depth or draw.scale < 200:
        return None
    extent = next((size for size in x.dims if size in _EXTENTS), 0) if x.shape.size <= 4 * draw.scale else 0
    elements = _Elements(draw, extent or draw.choice([n for n in _EXTENTS if n <= max(draw.scale // 4, 65)]))
    return _ensemble(elements, x if extent and x.shape.size else draw.like(elements.shape(x.shape)))


def mapped(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    """As `lax.map` does, but that a trip may read a carry, or write a row that another does."""
    if draw.depth or not x.shape.size or x.shape.size > 4000:
        return None
    trips = draw.choice((4, 18, 19, 33))
    stack = draw.like(x.shape.with_dims((trips + draw.choice((0, 0, 1)), *x.dims)))
    inits = [ops.constant(0, S32), stack, x]

    def finish(carries: Values) -> Values:
        trip, stack, state = carries
        draw.pool[:] = [trip, state, _scanned(draw, trip, trips, x.shape)]
        draw.grow(draw.randint(1, 3))
        row = draw.like(x.shape)
        if x.shape.size * trips < 20_000:  # enough work for threads
            wide = ops.broadcast(ops.convert(row, S32), (*x.dims, 64), range(x.shape.rank))
            wide = ops.elementwise("remainder", ops.iota(wide.shape, x.shape.rank), wide)
            total = ops.reduce([wide], [ops.constant(0, S32)], [x.shape.rank], ops.reducer("add", S32))[0]
            row = new if draw.known(new := ops.convert(total, x.dtype)) else row
        row = new if draw.known(new := arithmetic.mix(draw, row, draw.pool[2])) else draw.pool[2]
        return [plus(trip, 1), _stacked(draw, trip, stack, row), row if draw.chance(0.15) else state]

    carries, results = control.inside(draw, inits, finish)
    outputs = closed_while(inits, carries, results, ops.compare("LT", carries[0], ops.constant(trips, S32)))
    return [*(outputs[n] for n in draw.subset(3, 0.15)), outputs[1]]
