"""Remove layouts. They change the meaning of `bitcast` alone, which becomes transposes around a reshape."""

from __future__ import annotations

from hlo import dtypes, ops
from hlo.ir import Computation, Instruction, copied
from hlo.passes.expand.bits import reinterpret
from hlo.passes.inline import callees_first
from hlo.passes.rewrite import everywhere, rewrite
from hlo.shape import Shape


def normalize_layouts(computation: Computation) -> Computation:
    """The same function of logical arrays, with every shape row-major and no `bitcast`, at any depth."""
    if not any(map(_has_layouts, callees_first(computation))):
        return computation
    return everywhere(everywhere(computation, _keep_stored_layouts), _normalize)


def _has_layouts(computation: Computation) -> bool:
    return any(shape.layout or each.opcode == "bitcast" for each in computation.instructions for shape in each.shapes)


def _keep_stored_layouts(computation: Computation) -> Computation:
    """Pass each array between two formed fusions in the order that its layout states.

    Each fusion then does the work that its author gave it. A copy that only changes the layout stays a kernel, and
    does not move into the fusion that reads it.
    """
    users, roots = computation.users, set(computation.roots)

    def stays_between_fusions(value: Instruction) -> bool:
        return value not in roots and all(user.opcode in ("fusion", "bitcast") for user in users[value])

    kept: dict[Computation, set[int]] = {}
    for op in computation.instructions:
        if op.opcode == "fusion" and not op["body"].effects:
            values = [(0, op)] if len(op.shapes) == 1 else [(user["index"], user) for user in users[op]]
            leaving = {number for number, value in values if not stays_between_fusions(value)}
            kept[op["body"]] = kept.get(op["body"], set(range(len(op.shapes)))) - leaving

    def rule(op: Instruction) -> list[Instruction] | None:
        if op.opcode != "fusion" or op["body"] not in kept:
            return None
        body = op["body"]
        operands = [_in_memory(x) if x.opcode == "bitcast" else x for x in op.operands]
        parameters = [old.replace((), new.shape) for old, new in zip(body.parameters, operands, strict=True)]
        inputs = {
            old: _seen_as(new, x.shape) for old, new, x in zip(body.parameters, parameters, op.operands, strict=True)
        }
        results = [_in_memory(root) if n in kept[body] else root for n, root in enumerate(body.roots)]
        if operands == list(op.operands) and results == list(body.roots):
            return None
        inner = Computation(body.name, tuple(parameters), copied(results, inputs))
        stored = ops.results(op.replace(operands, [root.shape for root in inner.roots], body=inner))
        return [_seen_as(value, shape) for value, shape in zip(stored, op.shapes, strict=True)]

    return rewrite(computation, rule) if kept else computation


def _in_memory(value: Instruction) -> Instruction:
    """The same bytes as a row-major array."""
    dims = tuple(value.dims[d] for d in reversed(value.shape.minor_to_major))
    return _seen_as(value, Shape(value.dtype, dims))


def _seen_as(value: Instruction, shape: Shape) -> Instruction:
    return value if value.shape == shape else Instruction("bitcast", shape, [value], None, value.name, value.source)


def _normalize(computation: Computation) -> Computation:
    if not _has_layouts(computation):
        return computation
    new: dict[Instruction, Instruction] = {}
    for old in computation.instructions:
        operands = [new[operand] for operand in old.operands]
        if old.opcode == "bitcast":
            new[old] = _bitcast(operands[0], old.operands[0].shape, old.shape)
            if new[old].serial > old.serial and new[old] is not operands[0]:
                new[old].name, new[old].source = old.name, old.source
        else:
            new[old] = old.replace(operands, [Shape(shape.dtype, shape.dims) for shape in old.shapes])
    parameters, roots, effects = (
        tuple(new[each] for each in group) for group in (computation.parameters, computation.roots, computation.effects)
    )
    return Computation(computation.name, parameters, roots, effects)


def _bitcast(operand: Instruction, source: Shape, result: Shape) -> Instruction:
    in_memory = ops.transpose(operand, reversed(source.minor_to_major))
    order = result.minor_to_major[::-1]
    dims = tuple(result.dims[d] for d in order)
    if source.dtype is result.dtype:
        same_bytes = reinterpret(in_memory, Shape(result.dtype, dims))
    else:  # in memory a predicate is a byte
        stored = ops.convert(in_memory, dtypes.U8) if source.dtype is dtypes.PRED else in_memory
        dtype = dtypes.U8 if result.dtype is dtypes.PRED else result.dtype
        same_bytes = ops.convert(reinterpret(stored, Shape(dtype, dims)), result.dtype)
    return ops.transpose(same_bytes, [order.index(d) for d in range(result.rank)])
