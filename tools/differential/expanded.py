"""The StableHLO ops that have no opcode, because the importer expands them.

In a graph each is a `custom_call` whose `target` names it. It reaches the compiler and the oracles as text.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, NamedTuple

from fusion.checking.export import to_stablehlo
from hlo.ir import Computation, Instruction, Module
from hlo.passes.rewrite import everywhere, rewrite
from hlo.read.attributes import mlir_type_text
from hlo.read.importer import import_stablehlo
from hlo.read.parsing import new_context, parse
from hlo.shape import Shape


class Quantisation(NamedTuple):
    """With an `axis`, each position along it has a scale and a zero point of its own."""

    storage: str
    low: int
    high: int
    scales: tuple[float, ...]
    zeros: tuple[int, ...]
    axis: int | None


def imported(text: str) -> Module:
    return import_stablehlo(parse(text, new_context(), "<graph>"))


def with_expansions(computation: Computation) -> Computation:
    """The computation with a call of what the importer makes of each of these ops."""

    def expansion(op: Instruction) -> Instruction | None:
        if op.opcode != "custom_call":
            return None
        return Instruction("call", op.shapes, op.operands, {"body": imported(text_of(op)).entry})

    return everywhere(computation, lambda each: rewrite(each, expansion))


def text_of(op: Instruction) -> str:
    """A module whose `main` is the op alone."""
    operands = [(f"%x{number}", mlir_type_text(operand.shape)) for number, operand in enumerate(op.operands)]
    types, target, callee = ", ".join(map(mlir_type_text, op.shapes)), op["target"], ""
    if target == "quantised":
        code = _quantised(op, operands)
    elif target == "map":
        code = _map(op, operands)
        callee = to_stablehlo(with_expansions(op["body"])).strip().removeprefix("module {").removesuffix("}")
    elif target == "rng_bit_generator":
        algorithm = f"rng_algorithm = #stablehlo<rng_algorithm {op['algorithm']}>"
        code = _line("%y:2", target, operands, types, f"{{{algorithm}}}")
    else:
        attributes = f"{{epsilon = {op['epsilon']:e} : f32, feature_index = {op['feature']} : i64}}"
        code = _line(f"%y:{len(op.shapes)}", target, operands, types, attributes)
    results = ", ".join(f"%y#{number}" for number in range(len(op.shapes)))
    main = f"func.func @main({_declared(operands)}) -> ({types}) {{\n{code}return {results} : {types}\n}}"
    return main + callee.replace("@main", "private @body")


def _declared(values: Iterable[tuple[str, str]]) -> str:
    return ", ".join(map(": ".join, values))


def _line(result: str, name: str, operands: list[tuple[str, str]], types: str, attributes: str = "") -> str:
    names, operand_types = map(", ".join, zip(*operands, strict=True))
    name = name if "." in name else f"stablehlo.{name}"
    return f'{result} = "{name}"({names}) {attributes} : ({operand_types}) -> ({types})\n'


def _map(op: Instruction, operands: list[tuple[str, str]]) -> str:
    """The region captures the operands that follow the `mapped` ones, which are scalars."""
    count, scalar = op["mapped"], mlir_type_text(Shape(op.dtype))
    elements = [(f"%e{n}", mlir_type_text(Shape(each.dtype))) for n, each in enumerate(op.operands[:count])]
    call = _line("%z", "func.call", elements + operands[count:], scalar, "{callee = @body}")
    region = f"({{ ^bb0({_declared(elements)}): {call} stablehlo.return %z : {scalar} }})"
    axes = ", ".join(map(str, range(op.shape.rank)))
    attributes = f"{region} {{dimensions = array<i64{': ' * bool(axes)}{axes}>}}"
    return _line("%y", "map", operands[:count], mlir_type_text(op.shape), attributes)


def _quantised(op: Instruction, operands: list[tuple[str, str]]) -> str:
    """Quantise the operands, apply `function`, and dequantise. A value whose quantisation is None stays a float."""
    types = list(map(_quantised_type, [*(each.shape for each in op.operands), op.shape], op["quantisations"]))
    code, arguments, numbers = "", [], ""
    for (name, plain), quantised in zip(operands, types, strict=False):
        if quantised != plain:
            code += _line(f"{name}q", "uniform_quantize", [(name, plain)], quantised)
        arguments.append((name + "q" * (quantised != plain), quantised))
    if op["function"] == "dot_general":
        contracting = f"lhs_contracting_dimensions = [{op.shape.rank - 1}], rhs_contracting_dimensions = [0]"
        numbers = f"{{dot_dimension_numbers = #stablehlo.dot<{contracting}>}}"
    if op["quantisations"][-1] is None:
        return code + _line("%y", op["function"], arguments, types[-1], numbers)
    code += _line("%q", op["function"], arguments, types[-1], numbers)
    return code + _line("%y", "uniform_dequantize", [("%q", types[-1])], mlir_type_text(op.shape))


def _quantised_type(shape: Shape, fields: tuple[Any, ...] | None) -> str:
    if fields is None:
        return mlir_type_text(shape)
    q = Quantisation(*fields)
    pairs = ", ".join(f"{scale:e}:{zero}" for scale, zero in zip(q.scales, q.zeros, strict=True))
    parameters = f", {pairs}" if q.axis is None else f":{q.axis}, {{{pairs}}}"
    return mlir_type_text(shape).replace("f32", f"!quant.uniform<{q.storage}<{q.low}:{q.high}>:f32{parameters}>")
