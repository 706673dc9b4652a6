"""Handlers for calls and for the ops that have regions. What a region captures becomes an operand of its op."""

from __future__ import annotations

from collections.abc import Sequence

from jaxlib.mlir.dialects import stablehlo

from hlo import dtypes, ops
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction
from hlo.passes.expand.mapping import apply_elementwise
from hlo.read.attributes import flatten
from hlo.read.operations import dimension_numbers
from hlo.read.scope import Handler, Op, RegionScope, Value
from hlo.shape import Shape

_SCATTER = dimension_numbers(
    stablehlo.ScatterDimensionNumbers,
    "update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims "
    "scattered_dims_to_operand_dims index_vector_dim",
)


def call(op: Op, body: Computation) -> Sequence[Value]:
    return op.control(op.make("call", body=body))


def _call(op: Op) -> Sequence[Value]:
    return call(op, op.importer.function(op["callee"]))


def _while(op: Op) -> Sequence[Value]:
    condition, body = op.regions()
    operands = flatten(op.operands) + body.captures
    attributes = {"condition": condition.finish("condition"), "body": body.finish("body", None, body.captured())}
    shapes = flatten(op.types) + [capture.shape for capture in body.captures]
    return op.control(Instruction("while", shapes, operands, attributes, op.name, op.source))


def _case(op: Op) -> Sequence[Value]:
    scopes, index = op.regions(), op.operands[0]
    if index.dtype is dtypes.PRED:
        scopes, index = scopes[::-1], ops.convert(index, dtypes.S32)
    branches = tuple(scope.finish("branch") for scope in scopes)
    return op.control(op.make("case", [ops.reshape(index, ()), *scopes[0].captures], branches=branches))


def _fusion(op: Op) -> Sequence[Value]:
    operands = flatten(op.operands)
    layouts = [operand.shape.layout for operand in operands] if len(operands) == len(op.operands) else []
    scope = op.importer.region(op.operation.regions[0], RegionScope(op.scope, []), layouts)
    for parameter in scope.parameters:  # they all carry the fusion's own name
        parameter.name = f"p{parameter['number']}"
    body = scope.finish(op.name or "fused")
    shapes = [root.shape for root in body.roots]
    return op.control(Instruction("fusion", shapes, operands + scope.captures, {"body": body}, op.name, op.source))


def _inlined_region(op: Op) -> Sequence[Value]:
    (scope,) = op.regions()
    arguments = flatten(op.operands)
    if [parameter.dims for parameter in scope.parameters] != [argument.dims for argument in arguments] or [
        root.dims for root in scope.roots
    ] != [shape.dims for shape in flatten(op.types)]:
        raise UnsupportedError("it spans several devices")
    return op.control(op.make("call", arguments + scope.captures, body=scope.finish("body")))


def _scalar_region(op: Op) -> RegionScope:
    (scope,) = op.regions()
    if scope.effects:
        raise UnsupportedError("its region has side effects")
    if any(parameter.dims for parameter in scope.parameters):
        raise UnsupportedError("its region takes arrays, and only scalars are supported")
    for capture in scope.captures:
        if capture.dims:
            raise UnsupportedError(f"its region uses the array {capture.name} from outside; only scalars may be")
    return scope


def _unused(captures: Sequence[Instruction]) -> list[Instruction]:
    return [ops.parameter(-1, Shape(capture.dtype)) for capture in captures]


def _spread(captures: Sequence[Instruction], like: Instruction) -> list[Instruction]:
    return [ops.broadcast(capture, like.dims, ()) for capture in captures]


def _combiner(op: Op) -> tuple[Computation, list[Instruction]]:
    """The body of a reduction or scatter, and the scalars that it captures.

    Each of those is folded as one more input, whose elements are all the same and which the body passes through.
    """
    scope = _scalar_region(op)
    count, captured = len(scope.parameters) // 2, scope.captured()
    parameters = [*scope.parameters[:count], *captured, *scope.parameters[count:], *_unused(captured)]
    return scope.finish("combine", parameters, captured), scope.captures


def _promoted(values: Sequence[Instruction], body: Computation) -> list[Instruction]:
    """Convert the operands to the types of the body's parameters, which may be wider."""
    return [ops.convert(value, root.dtype) for value, root in zip(values, body.roots, strict=True)]


def _folded(op: Op, opcode: str, operands: list[Instruction], body: Computation, **attributes: object) -> list[Value]:
    shapes = op.types + [Shape(root.dtype, op.shape.dims) for root in body.roots[len(op.types) :]]
    instruction = Instruction(opcode, shapes, operands, {**attributes, "body": body}, op.name, op.source)
    return ops.results(instruction)[: len(op.types)]


def _reduction(op: Op, opcode: str, **attributes: object) -> Sequence[Value]:
    body, captures = _combiner(op)
    count = len(op.types)
    inputs = _promoted(op.operands[:count] + _spread(captures, op.operands[0]), body)
    inits = _promoted(op.operands[count:] + captures, body)
    return _folded(op, opcode, inputs + inits, body, **attributes)


def _reduce(op: Op) -> Sequence[Value]:
    return _reduction(op, "reduce", dimensions=tuple(sorted(op["dimensions"])))


def _window(op: Op, names: str) -> dict[str, object]:
    rank = op.operands[0].shape.rank
    return {name: op.get(name) or (1,) * rank for name in names.split()} | {
        "padding": op.get("padding") or ((0, 0),) * rank
    }


def _reduce_window(op: Op) -> Sequence[Value]:
    window = _window(op, "window_dimensions window_strides base_dilations window_dilations")
    return _reduction(op, "reduce_window", **window)


def _scatter(op: Op) -> Sequence[Value]:
    body, captures = _combiner(op)
    count = len(op.types)
    inputs = _promoted(op.operands[:count] + _spread(captures, op.operands[0]), body)
    updates = _promoted(op.operands[count + 1 :] + _spread(captures, op.operands[-1]), body)
    numbers = dict(op.get("scatter_dimension_numbers", decode=_SCATTER))
    numbers["scatter_dims_to_operand_dims"] = numbers.pop("scattered_dims_to_operand_dims")
    operands = [*inputs, op.operands[count], *updates]
    return _folded(op, "scatter", operands, body, **numbers, unique_indices=op.get("unique_indices", False))


def _select_and_scatter(op: Op) -> Instruction:
    select, scatter = op.regions()
    if select.captures or select.effects or scatter.effects:
        raise UnsupportedError("its regions have side effects or use values from outside")
    operand, source, init = op.operands
    dtype = op.shape.dtype
    return op.make(
        "select_and_scatter",
        [operand, ops.convert(source, dtype), ops.convert(init, dtype)],
        **_window(op, "window_dimensions window_strides"),
        select=select.finish("select"),
        scatter=scatter.finish("scatter"),
    )


def _sort(op: Op) -> Sequence[Value]:
    scope = _scalar_region(op)
    captured = scope.captured()
    pairs = flatten(list(zip(captured, _unused(captured), strict=True)))
    attributes = {
        "dimension": op.get("dimension", -1) % op.shape.rank,
        "comparator": scope.finish("comparator", scope.parameters + pairs),
    }
    extra = _spread(scope.captures, op.operands[0])
    shapes = op.types + [operand.shape for operand in extra]
    return op.results(Instruction("sort", shapes, op.operands + extra, attributes, op.name, op.source))


def _map(op: Op) -> Sequence[Value]:
    scope = _scalar_region(op)
    return apply_elementwise(scope.finish("map"), op.operands + _spread(scope.captures, op.operands[0]))


HANDLERS: dict[str, Handler] = {
    "func.call": _call,
    "mhlo.fusion": _fusion,
    "sdy.manual_computation": _inlined_region,
    "sdy.named_computation": _inlined_region,
    "stablehlo.case": _case,
    "stablehlo.if": _case,
    "stablehlo.map": _map,
    "stablehlo.reduce": _reduce,
    "stablehlo.reduce_window": _reduce_window,
    "stablehlo.scatter": _scatter,
    "stablehlo.select_and_scatter": _select_and_scatter,
    "stablehlo.sort": _sort,
    "stablehlo.while": _while,
}
