"""Rules for reduce, reduce-window and dot."""

from __future__ import annotations

from hlo import ops
from hlo.dtypes import S8, S16, S32
from hlo.ir import Computation, Instruction
from hlo.passes.simplify.bodies import apply_body, commutative_opcode
from hlo.passes.simplify.graph import Outcome, RuleTable, ValueGraph
from hlo.passes.simplify.movement import is_unit_reshape, long_axes
from hlo.shape import Shape


def _fold_one_element(op: Instruction) -> Outcome:
    count = len(op.shapes)
    inputs, inits = [ops.reshape(x, op.dims) for x in op.operands[:count]], op.operands[count:]
    # The spec lets a reduction use its init any number of times, and XLA leaves this zero out.
    if commutative_opcode(op["body"]) == "add" and ops.splat_value(inits[0]) == 0:
        return ops.convert(inputs[0], op.dtype)
    return apply_body(op["body"], [*(ops.broadcast(init, op.dims, ()) for init in inits), *inputs])


def _reduce_of_one_element(op: Instruction, _: ValueGraph) -> Outcome:
    return _fold_one_element(op) if op.operands[0].shape.size == op.shape.size else None


def _reduce_through_movement(op: Instruction, _: ValueGraph) -> Outcome:
    if len(op.shapes) > 1 or op.operands[0].shape.size == op.shape.size:
        return None
    x, init = op.operands
    reduced = op["dimensions"]
    if is_unit_reshape(x) and x.shape.rank > x.operands[0].shape.rank:
        pairs = zip(long_axes(x.dims), long_axes(x.operands[0].dims), strict=True)
        dimensions = [inner for outer, inner in pairs if outer in reduced]
        return ops.reshape(ops.reduce(x.operands, [init], dimensions, op["body"])[0], op.dims)
    if x.opcode == "transpose" and commutative_opcode(op["body"]):
        kept = [inner for outer, inner in enumerate(x["permutation"]) if outer not in reduced]
        result = ops.reduce(x.operands, [init], [x["permutation"][d] for d in reduced], op["body"])[0]
        return ops.transpose(result, map(sorted(kept).index, kept))
    if x.opcode == "broadcast":
        used = sorted({*x["dimensions"], *(d for d in reduced if x.dims[d] > 1)})
        if len(used) < x.shape.rank:
            small = ops.broadcast(x.operands[0], [x.dims[d] for d in used], map(used.index, x["dimensions"]))
            result = ops.reduce([small], [init], [n for n, d in enumerate(used) if d in reduced], op["body"])[0]
            kept = [d for d in range(x.shape.rank) if d not in reduced]
            return ops.broadcast(result, op.dims, [kept.index(d) for d in used if d not in reduced])
    return None


def _narrow_positions(op: Instruction, _: ValueGraph) -> Outcome:
    """An argmax counts in a type no wider than its values need, so that both fill the same lanes."""
    if len(op.shapes) != 2:
        return None
    values, positions, init, start = op.operands
    iota = positions.operands[0] if positions.opcode == "broadcast" else positions
    body, first = op["body"], ops.splat_value(start)
    if iota.opcode != "iota" or not iota.dtype.is_integer or first is None or not 0 <= first < iota.shape.size:
        return None
    fitting = (t for t in (S8, S16, S32) if t.bits >= values.dtype.bits and iota.shape.size <= t.integer_range[1])
    dtype = next(fitting, iota.dtype)
    if dtype.bits >= iota.dtype.bits:
        return None
    new = {p: p.replace(shapes=Shape(dtype)) if n % 2 else p for n, p in enumerate(body.parameters)}
    narrow = set(body.parameters[1::2])
    for step in body.instructions[len(new) :]:  # positions may only be compared with each other, and chosen among
        own = step.operands[1:] if step.opcode == "select" else step.operands if step.opcode == "compare" else ()
        if not narrow.isdisjoint(step.operands) and not (own and narrow.issuperset(own)):
            return None
        if step.opcode == "select" and step.operands[1] in narrow:
            narrow.add(step)
        new[step] = step.replace([new[x] for x in step.operands], Shape(dtype) if step in narrow else None)
    if [root in narrow for root in body.roots] != [False, True]:
        return None
    body = Computation(body.name, *(tuple(new[x] for x in each) for each in (body.parameters, body.roots)))
    inits = [init, ops.convert(start, dtype)]
    found, where = ops.reduce([values, ops.convert(positions, dtype)], inits, op["dimensions"], body)
    return [found, ops.convert(where, positions.dtype)]


def _reduce_window(op: Instruction, _: ValueGraph) -> Outcome:
    """JAX writes a cumulative op as a window as long as the axis, padded on one side."""
    if any(step != 1 for name in ("window_strides", "base_dilations", "window_dilations") for step in op[name]):
        return None
    window, padding, x = op["window_dimensions"], [tuple(pair) for pair in op["padding"]], op.operands[0]
    axes = [d for d, size in enumerate(window) if size > 1 or padding[d] != (0, 0)]
    if not axes:
        return _fold_one_element(op)
    if len(axes) > 1 or len(op.shapes) > 1:
        return None
    axis, size = axes[0], x.dims[axes[0]]
    if window[axis] != size or padding[axis] not in ((size - 1, 0), (0, size - 1)):
        return None
    attributes = {"dimension": axis, "reverse": padding[axis][0] == 0, "body": op["body"]}
    return Instruction("cumulative", op.shape, [ops.convert(x, op.dtype), op.operands[1]], attributes, op.name)


def _free_dims(dot: Instruction, number: int) -> list[int]:
    side = ("lhs", "rhs")[number]
    taken = (*dot[f"{side}_batch"], *dot[f"{side}_contracting"])
    return [d for d in range(dot.operands[number].shape.rank) if d not in taken]


def _dot_of_transpose(op: Instruction, _: ValueGraph) -> Outcome:
    for number, side in enumerate(("lhs", "rhs")):
        operand = op.operands[number]
        if operand.opcode != "transpose":
            continue
        permutation = operand["permutation"]
        free = [permutation[d] for d in _free_dims(op, number)]
        if free == sorted(free):
            operands = [operand.operands[0] if n == number else other for n, other in enumerate(op.operands)]
            names = (f"{side}_batch", f"{side}_contracting")
            return op.replace(operands, None, **{name: tuple(permutation[d] for d in op[name]) for name in names})
    return None


def _transpose_of_dot(op: Instruction, graph: ValueGraph) -> Outcome:
    dot = op.operands[0]
    if dot.opcode != "dot" or not graph.has_one_use(dot) or dot.operands[0].dtype is not dot.operands[1].dtype:
        return None
    batch = len(dot["lhs_batch"])
    middle = batch + len(_free_dims(dot, 0))
    if op["permutation"] != (*range(batch), *range(middle, op.shape.rank), *range(batch, middle)):
        return None
    sides = (("lhs", "rhs"), ("rhs", "lhs"))
    swapped = {f"{to}_{role}": dot[f"{of}_{role}"] for to, of in sides for role in ("batch", "contracting")}
    return dot.replace(dot.operands[::-1], op.shape, **swapped)


def _dot_without_sum(op: Instruction, _: ValueGraph) -> Outcome:
    """An outer product is an elementwise multiply, which fuses."""
    lhs, rhs = op.operands
    if any(lhs.dims[d] != 1 for d in op["lhs_contracting"]) or not lhs.dtype is rhs.dtype is op.dtype:
        return None
    start, factors = len(op["lhs_batch"]), []
    for number, side in enumerate(("lhs", "rhs")):
        operand, free = op.operands[number], _free_dims(op, number)
        places = {d: n for n, d in enumerate(op[f"{side}_batch"])} | {d: start + n for n, d in enumerate(free)}
        kept = sorted(places)
        factors.append(
            ops.broadcast(ops.reshape(operand, [operand.dims[d] for d in kept]), op.dims, [places[d] for d in kept])
        )
        start += len(free)
    return ops.elementwise("multiply", *factors)


RULES: RuleTable = [
    ("reduce", _reduce_of_one_element),
    ("reduce", _reduce_through_movement),
    ("reduce", _narrow_positions),
    ("reduce_window", _reduce_window),
    ("dot", _dot_without_sum),
    ("dot", _dot_of_transpose),
    ("transpose", _transpose_of_dot),
]
