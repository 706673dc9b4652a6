"""Loops whose elements are coupled: stencils, sums over the rows of a table, and what only nearly is either."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from hlo import ops
from hlo.dtypes import F32, F64, S16, S32, S64
from hlo.ir import Instruction
from hlo.shape import Shape
from tools.differential.generate.draw import Draw
from tools.differential.generate.loops import Values, closed_while, plus

_LEAST_SCALE = 3000


def _counted(draw: Draw, inits: Values, trips: int, step: Callable[..., Values]) -> Values:
    """`step` takes the trip and the carries. The number of trips may be known only at run time."""
    inits = [ops.constant(0, S32), *inits]
    carries = [Instruction("parameter", init.shape) for init in inits]
    limit = ops.constant(trips, S32)
    if draw.chance(0.3):
        limit = plus(ops.elementwise("and", draw.input(Shape(S32)), ops.constant(3, S32)), trips)
    results = [plus(carries[0], 1), *step(*carries)]
    return closed_while(inits, carries, results, ops.compare("LT", carries[0], limit))[1:]


def _pad(x: Instruction, axis: int, low: int, high: int) -> Instruction:
    low_, high_ = (tuple(n * (d == axis) for d in range(x.shape.rank)) for n in (low, high))
    attributes = {"low": low_, "high": high_, "interior": (0,) * x.shape.rank}
    shape = x.shape.with_dims(map(sum, zip(x.dims, low_, high_, strict=True)))
    return Instruction("pad", shape, [x, ops.constant(3, x.dtype)], attributes)


def _put(x: Instruction, update: Instruction, axis: int, start: int) -> Instruction:
    starts = [ops.constant(start * (d == axis), S32) for d in range(x.shape.rank)]
    return Instruction("dynamic_update_slice", x.shape, [x, update, *starts])


def _moved(draw: Draw, x: Instruction, trip: Instruction) -> Instruction:
    """An array like `x`, most of whose rows come from nearby ones."""
    axis = draw.choice([d for d, size in enumerate(x.dims) if size > 8])
    size, by = x.dims[axis], draw.choice((1, 1, 1, 1, 2))

    def rows(start: int, stop: int, of: Instruction = x) -> Instruction:
        return ops.slice_along(of, axis, start, stop)

    def windows() -> Instruction:
        ones, low = (1,) * x.shape.rank, draw.randint(0, by)
        attributes = {
            "window_dimensions": tuple(1 + by * (d == axis) for d in range(len(ones))), "window_strides": ones,
            "base_dilations": ones, "window_dilations": ones, "body": ops.reducer("add", x.dtype),
            "padding": tuple((low, by - low) if d == axis else (0, 0) for d in range(len(ones))),
        }  # fmt: skip
        return Instruction("reduce_window", x.shape, [x, ops.constant(0, x.dtype)], attributes)

    def with_field(given: Instruction) -> Instruction:
        inner = ops.elementwise("xor", rows(by, size), rows(0, size - by, given))
        return _put(x, inner, axis, draw.choice((0, by)))

    timed = ops.broadcast(ops.convert(trip, x.dtype), x.dims, ())
    near = (
        lambda: ops.concatenate([rows(by, size), rows(0, by)], axis),
        lambda: ops.concatenate([rows(size - by, size), rows(0, size - by)], axis),
        lambda: ops.concatenate([rows(by, size), rows(size - 1 - by, size - 1)], axis),
        lambda: _pad(x, axis, *draw.sample((by, -by), 2)),
        lambda: rows(0, size, _pad(x, axis, by, by)),
        lambda: _put(x, ops.elementwise("add", rows(0, size - 2), rows(2, size)), axis, 1),
        lambda: _put(x, draw.choice((rows(1, 2), rows(size - 3, size - 2))), axis, draw.choice((0, 1, size - 1))),
        lambda: with_field(draw.input(x.shape)),
        lambda: with_field(ops.elementwise("multiply", ops.iota(x.shape, axis), timed)),
        lambda: with_field(ops.broadcast(draw.input(x.shape.with_dims([size])), x.dims, [axis])),
        windows,
    )
    far = (
        lambda: _put(x, rows(0, 1), axis, size // 2),
        lambda: _put(x, rows(size // 3, size // 3 + 1), axis, 0),
        lambda: ops.concatenate([rows(size // 3, size), rows(0, size // 3)], axis),
        lambda: ops.concatenate([rows(0, 1)] * 2 + [ops.slice_along(_spread(rows(0, 1), x), axis, 2, size)], axis),
        lambda: Instruction("reverse", x.shape, [x], {"dimensions": (axis,)}),
    )
    return draw.choice(far if draw.chance(0.04) else near)()


def _spread(row: Instruction, like: Instruction) -> Instruction:
    kept = [d for d, size in enumerate(row.dims) if size == like.dims[d]]
    return ops.broadcast(ops.reshape(row, [like.dims[d] for d in kept]), like.dims, kept)


def grid(draw: Draw, _: Instruction) -> Sequence[Instruction] | None:
    """Integers, so that a wrong row at any distance shows in the bits."""
    if draw.depth or draw.scale < _LEAST_SCALE:
        return None
    size, side = draw.randint(2 * draw.scale, 4 * draw.scale), int((4 * draw.scale) ** 0.5)
    width = draw.choice((3, 8, 20, side // 2, side, side, 2 * side))
    dims = draw.choice(((size,), (size // width, width), (size // width, width), (2, size // 2), (size // 60, 6, 10)))
    shape, kind = Shape(draw.choice((S32, S32, S64, S64, S16)), dims), draw.choice(("one", "one", "leap", "staggered"))
    axis = dims.index(max(dims))
    second = shape.with_dims(n - (kind == "staggered" and d == axis) for d, n in enumerate(dims))

    def step(trip: Instruction, u: Instruction, v: Instruction) -> Values:
        new = u
        for _ in range(draw.randint(1, 3)):
            new = ops.elementwise(draw.choice(("add", "subtract")), new, _moved(draw, draw.choice((u, u, new)), trip))
        if kind == "staggered":
            ends = (ops.slice_along(new, axis, n, n + dims[axis] - 1) for n in (0, 1))
            v = ops.elementwise("add", v, ops.elementwise("subtract", *ends))
            return [ops.elementwise("add", new, _pad(v, axis, *draw.sample((0, 1), 2))), v]
        return [ops.elementwise("xor", new, v), u] if kind == "leap" else [new, v]

    return _counted(draw, [draw.input(shape, "bits"), draw.input(second, "bits")], draw.choice((17, 24, 37)), step)


def table(draw: Draw, _: Instruction) -> Sequence[Instruction] | None:
    """Weights that follow sums over rows. They are kept small, so that floats stay exact."""
    if draw.depth or draw.scale < _LEAST_SCALE:
        return None
    dtype, width = draw.choice((S32, F32, F32, F64)), draw.choice((2, 3, 10, 24, 64, 100))
    count = draw.randint(256, max(300, min(5000, 4 * draw.scale // width)))
    axis, zero = draw.choice((0, 0, 0, 1)), ops.constant(0, dtype)
    x = draw.input(Shape(dtype, (width, count) if axis else (count, width)), "unit")

    def contract(vector: Instruction, along: int) -> Instruction:
        if draw.chance(0.5):
            numbers = {"lhs_batch": (), "rhs_batch": (), "lhs_contracting": (along,), "rhs_contracting": (0,)}
            return Instruction("dot", x.shape.with_dims([x.dims[1 - along]]), [x, vector], numbers)
        terms = ops.elementwise("multiply", x, ops.broadcast(vector, x.dims, [along]))
        return ops.reduce([terms], [zero], [along], ops.reducer(draw.choice(("add", "add", "maximum")), dtype))[0]

    def small(value: Instruction) -> Instruction:
        return ops.elementwise("remainder", value, ops.full(value.shape, 7))

    def step(_: Instruction, weights: Instruction, kept: Instruction, total: Instruction) -> Values:
        scores = small(
            ops.elementwise("add", contract(weights, 1 - axis), draw.choice((kept, draw.input(kept.shape, "unit"))))
        )
        (whole,) = ops.reduce([scores], [ops.constant(draw.choice((0, 0, 5)), dtype)], [0], ops.reducer("add", dtype))
        if draw.chance(0.2):  # the second sum needs all of the first
            scores = small(ops.elementwise("add", scores, ops.broadcast(whole, scores.dims, ())))
        weights = small(ops.elementwise("add", weights, contract(scores, axis)))
        return [weights, draw.choice((kept, scores)), draw.choice((total, ops.elementwise("add", total, whole)))]

    inits = [draw.input(Shape(dtype, dims), "unit") for dims in ((width,), (count,), ())]
    return _counted(draw, inits, draw.choice((8, 17)), step)


def recurrence(draw: Draw, _: Instruction) -> Sequence[Instruction] | None:
    """A table whose slices come from those that the last trip wrote, or from others nearby. Starts may be clamped."""
    if draw.depth:
        return None
    dims = [draw.randint(3, 20) for _ in range(draw.randint(1, 3))]
    axis, height, stride = draw.randint(0, len(dims) - 1), draw.choice((1, 1, 2)), draw.choice((1, 1, 2, -1))
    shape, first = Shape(draw.choice((S16, S32, S64)), tuple(dims)), draw.choice((0, 1, dims[axis] - 1))

    def starts(trip: Instruction, behind: int) -> Values:
        start = plus(ops.elementwise("multiply", trip, ops.constant(stride, S32)), first - behind * stride)
        return [start if d == axis else ops.constant(0, S32) for d in range(len(dims))]

    def step(trip: Instruction, x: Instruction) -> Values:
        part = shape.with_dims(height if d == axis else size for d, size in enumerate(dims))
        reads = (Instruction("dynamic_slice", part, [x, *starts(trip, draw.choice((1, 1, 0, 2)))]) for _ in range(2))
        new = plus(ops.elementwise("add", *reads), 1)
        return [Instruction("dynamic_update_slice", shape, [x, new, *starts(trip, 0)])]

    return _counted(draw, [draw.input(shape)], draw.randint(5, 24), step)


def accumulated(draw: Draw, _: Instruction) -> Sequence[Instruction] | None:
    """Independent elements, with sums across them that the loop accumulates and may also read."""
    if draw.depth or draw.scale < _LEAST_SCALE:
        return None
    dtype, width, count = draw.choice((S32, F32, F32, F64)), draw.choice((2, 3, 5, 20)), draw.randint(40, 600)
    shape = Shape(dtype, (count, width))

    def step(trip: Instruction, x: Instruction, matrix: Instruction, vector: Instruction) -> Values:
        new = ops.elementwise("add", x, draw.input(shape, "unit"))
        if draw.chance(0.15):
            new = ops.elementwise("add", new, ops.broadcast(vector, shape.dims, [1]))
        new = ops.elementwise("remainder", new, ops.full(shape, 3))
        numbers = {"lhs_batch": (), "rhs_batch": (), "lhs_contracting": (0,), "rhs_contracting": (0,)}
        product = ops.transpose(Instruction("dot", matrix.shape, [x, new], numbers), draw.permutation(2))
        (total,) = ops.reduce([new], [ops.constant(draw.choice((0, 0, 0, 1)), dtype)], [0], ops.reducer("add", dtype))
        other = draw.choice((total, ops.broadcast(ops.convert(trip, dtype), [width], ())))
        total = ops.elementwise(draw.choice(("add", "add", "subtract", "maximum")), total, other)
        return [new, ops.elementwise("add", matrix, product), ops.elementwise("add", total, vector)]

    inits = [draw.input(shape.with_dims(dims), "unit") for dims in (shape.dims, (width, width), (width,))]
    return _counted(draw, inits, 17, step)
