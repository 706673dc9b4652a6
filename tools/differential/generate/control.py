"""Steps with whole computations inside: loops, branches, calls and formed fusions."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Computation, Instruction, copied, post_order
from hlo.shape import Shape
from tools.differential.generate import arithmetic, folds, movement
from tools.differential.generate.draw import Draw

Values = list[Instruction]

MOST_DEPTH = 2


def inside(draw: Draw, arguments: Values, finish: Callable[[Values], Values]) -> tuple[Values, Values]:
    """Draw a body on stand-ins for `arguments`, and give them and its results. It may use inputs of the graph."""
    stand_ins = [Instruction("parameter", argument.shape) for argument in arguments]
    draw.model.values.update((new, [draw.model(old)]) for new, old in zip(stand_ins, arguments, strict=True))
    outer, draw.pool, draw.depth = draw.pool, list(stand_ins), draw.depth + 1
    draw.grow(draw.randint(0, 4))
    results = finish(stand_ins)
    draw.pool, draw.depth = outer, draw.depth - 1
    return stand_ins, results


def captured(results: Values) -> Values:
    return [op for op in post_order(results) if op.opcode == "parameter" and op.attributes]


def closed(given: Values, results: Values, replaced: Mapping[Instruction, Instruction] | None = None) -> Computation:
    parameters = tuple(ops.parameter(number, value.shape) for number, value in enumerate(given))
    new = {**dict(zip(given, parameters, strict=True)), **(replaced or {})}
    return Computation("body", parameters, copied(results, new))


def _next_carry(draw: Draw, carry: Instruction) -> Instruction:
    """The carry as it is, another one, an update in place, or something computed."""
    alike = [value for value in draw.pool if (value.dims, value.dtype) == (carry.dims, carry.dtype)]
    for _ in range(3):
        source = draw.choice((carry, draw.choice(alike)))
        match draw.choice(("keep", "other", "other", "update", "update", "scatter", "mix", "mix", "move")):
            case "keep":
                new = carry
            case "other":
                new = draw.choice(alike)
            case "update":
                *old, new = movement.dynamic_update_slice(draw, source)
                draw.pool += filter(draw.known, old)
            case "scatter":
                new = (folds.scatter(draw, source) or [source])[0]
            case "mix":
                new = arithmetic.mix(draw, source, draw.like(carry.shape))
            case _:
                new = arithmetic.fields(draw, source) or arithmetic.with_itself(draw, source)
        if draw.known(new):
            draw.pool.append(new)
            return new
    return carry


def loop(draw: Draw, x: Instruction, by_field: bool = False) -> Sequence[Instruction] | None:
    if draw.depth >= MOST_DEPTH:
        return None
    step, start = draw.choice((1, 1, 1, 2, -1)), draw.choice((0, 0, 0, -3, 5))
    trips = draw.choice((0, 1, 2, 2, 3, 3, 4, 5, 18 if draw.scale < 1000 and not draw.depth else 3))
    limit = ops.constant(start + step * trips, S32) if draw.chance(0.6) else draw.input(Shape(S32), "small")
    others = [draw.choice((x, draw.choice(draw.pool), draw.like(x.shape))) for _ in range(draw.randint(0, 3))]
    inits = [ops.constant(start, S32), limit, *others, x]

    def finish(carries: Values) -> Values:
        counter = ops.elementwise("add", carries[0], ops.constant(step, S32))
        results = [counter, carries[1], *(_next_carry(draw, carry) for carry in carries[2:])]
        if by_field and (moved := arithmetic.fields(draw, carries[-1])):
            results[-1] = arithmetic.mix(draw, moved, draw.like(x.shape))
        return results

    carries, results = inside(draw, inits, finish)
    outer, direction = captured(results), draw.choice(("LT", "LT", "LE") if step > 0 else ("GT", "GE"))
    shapes = [value.shape for value in inits + outer]
    attributes = {
        "condition": ops.computation("condition", shapes, lambda i, n, *_: ops.compare(direction, i, n)),
        "body": closed(carries + outer, results + outer),
    }
    return ops.results(Instruction("while", shapes, inits + outer, attributes))[2 : len(inits)]


def particles(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    """A loop over many short records, whose fields are used one by one."""
    if draw.scale < 1000:
        return None
    dims = *draw.choice(((), (), (2,))), 255 + draw.size(300), draw.choice((2, 3, 3, 4, 5))
    return loop(draw, draw.like(x.shape.with_dims(dims)), by_field=True)


def case(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    if draw.depth >= MOST_DEPTH:
        return None
    arguments = [*(draw.choice((x, *draw.pool)) for _ in range(draw.randint(0, 2))), x]
    count = draw.randint(1, len(arguments))
    bodies = [
        inside(draw, arguments, lambda given: [_next_carry(draw, value) for value in given[-count:]])
        for _ in range(draw.choice((1, 2, 2, 3)))
    ]
    outer = captured([result for _, results in bodies for result in results])
    branches = tuple(closed(given + outer, results) for given, results in bodies)
    operands = [draw.indices(Shape(S32), len(branches) - 1), *arguments, *outer]
    return ops.results(
        Instruction("case", [value.shape for value in arguments[-count:]], operands, {"branches": branches})
    )


def fusion(draw: Draw, x: Instruction) -> Sequence[Instruction] | None:
    if draw.depth >= MOST_DEPTH:
        return None
    arguments = [*(draw.choice(draw.pool) for _ in range(draw.randint(0, 2))), x]
    given, results = inside(
        draw, arguments, lambda _: [*draw.choices(draw.pool, k=draw.choice((0, 0, 1, 2))), draw.pool[-1]]
    )
    outer, opcode = captured(results), draw.choice(("fusion",) * 5 + ("call",))
    body = closed(given + outer, results)
    return ops.results(Instruction(opcode, [result.shape for result in results], arguments + outer, {"body": body}))


def barrier(draw: Draw, x: Instruction) -> list[Instruction]:
    operands = [x, *draw.choices(draw.pool, k=draw.randint(0, 2))]
    return ops.results(Instruction("optimization_barrier", [operand.shape for operand in operands], operands))
