"""Small operations on modules in jaxlib's MLIR, and the custom call that stands for a compiled program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fusion.jax_backend.bridge import TARGET
from hlo.errors import UnsupportedError
from hlo.read.attributes import element_type
from hlo.shape import Shape

TYPED_FFI = 4


def is_token(kind: Any) -> bool:
    return not isinstance(kind, ir.ShapedType) and str(kind) == "!stablehlo.token"


def shape_of(kind: Any) -> Shape | None:
    """None for anything but a static array of a type that we know."""
    if not isinstance(kind, ir.RankedTensorType) or not kind.has_static_shape:
        return None
    try:
        return Shape(element_type(kind.element_type), tuple(kind.shape))
    except UnsupportedError:
        return None


def tokens_last(values: Iterable[Any]) -> list[Any]:
    return sorted(values, key=lambda value: is_token(value.type))


def functions(module: Any) -> dict[str, Any]:
    ops = (view.operation for view in module.body.operations)
    return {op.attributes["sym_name"].value: op for op in ops if op.name == "func.func"}


def body_of(op: Any) -> Any:
    return op.regions[0].blocks[0]


def ops_of(block: Any) -> list[Any]:
    """The ops of a block but for its terminator."""
    return [view.operation for view in block.operations][:-1]


def terminator(block: Any) -> Any:
    return block.operations[len(block.operations) - 1].operation


def nested_ops(op: Any) -> list[Any]:
    """`op` and every op in its regions, at any depth."""
    found = [op]
    for outer in found:
        for region in outer.regions:
            for block in region.blocks:
                found.extend(view.operation for view in block.operations)
    return found


def replace_operands(op: Any, replacements: Mapping[Any, Any]) -> None:
    """In `op` and in its regions."""
    for inner in nested_ops(op):
        for number, value in enumerate(list(inner.operands)):
            if value in replacements:
                inner.operands[number] = replacements[value]


def inline_calls(module: Any) -> None:
    """Replace each call in `main`, at any depth, by a copy of its function's body. jaxlib's inliner declines them."""
    defined = functions(module)
    pending = [op for op in nested_ops(defined["main"]) if op.name == "func.call"]
    while pending:
        call = pending.pop()
        copy = defined[call.attributes["callee"].value].clone(ip=ir.InsertionPoint(call)).operation
        body = body_of(copy)
        for parameter, operand in zip(body.arguments, call.operands, strict=True):
            parameter.replace_all_uses_with(operand)
        for result, returned in zip(call.results, terminator(body).operands, strict=True):
            result.replace_all_uses_with(returned)
        for op in ops_of(body):
            op.move_before(call)
            pending += [inner for inner in nested_ops(op) if inner.name == "func.call"]
        call.erase()
        copy.erase()


def copy_module(module: Any) -> Any:
    copy = shell_of(module)
    for view in module.body.operations:
        view.operation.clone(ip=ir.InsertionPoint(copy.body))
    return copy


def shell_of(module: Any) -> Any:
    """An empty module with the same attributes."""
    shell = ir.Module.create()
    for name, attribute in attributes_of(module.operation).items():
        shell.operation.attributes[name] = attribute
    return shell


def attributes_of(op: Any) -> dict[str, Any]:
    return {named.name: named.attr for named in (op.attributes[i] for i in range(len(op.attributes)))}


def create_function(module: Any, attributes: Mapping[str, Any]) -> Any:
    """Append a `func.func`, and give its empty body."""
    function = ir.Operation.create("func.func", [], [], dict(attributes), regions=1, ip=ir.InsertionPoint(module.body))
    return function.regions[0].blocks.append(*attributes["function_type"].value.inputs)


def create_call(operands: Sequence[Any], results: Sequence[Any], at: Any) -> Any:
    """A call of our target with row-major buffers, which `bind_call` completes."""
    attributes = {
        "call_target_name": ir.StringAttr.get(TARGET),
        "api_version": ir.IntegerAttr.get(ir.IntegerType.get_signless(32), TYPED_FFI),
        "operand_layouts": ir.ArrayAttr.get([_row_major(operand.type) for operand in operands]),
        "result_layouts": ir.ArrayAttr.get([_row_major(kind) for kind in results]),
    }
    return ir.Operation.create("stablehlo.custom_call", list(results), list(operands), attributes, ip=at)


def bind_call(call: Any, key: int, has_effects: bool, donated: Mapping[int, int]) -> None:
    single = len(call.results) == 1
    aliases = [
        stablehlo.OutputOperandAlias.get([] if single else [result], operand, []) for result, operand in donated.items()
    ]
    program = ir.IntegerAttr.get(ir.IntegerType.get_signless(64), key)
    call.attributes["backend_config"] = ir.DictAttr.get({"program": program})
    call.attributes["has_side_effect"] = ir.BoolAttr.get(has_effects)
    call.attributes["output_operand_aliases"] = ir.ArrayAttr.get(aliases)


def with_result(call: Any, kind: Any) -> Any:
    """Replace a bound call by one with a further result, which nothing reads."""
    results = [*(result.type for result in call.results), kind]
    longer = create_call(list(call.operands), results, ir.InsertionPoint(call))
    aliases = map(stablehlo.OutputOperandAlias, call.attributes["output_operand_aliases"])
    donated = {(alias.output_tuple_indices or [0])[0]: alias.operand_index for alias in aliases}
    bind_call(
        longer, call.attributes["backend_config"]["program"].value, call.attributes["has_side_effect"].value, donated
    )
    for old, new in zip(call.results, longer.results, strict=False):
        old.replace_all_uses_with(new)
    call.erase()
    return longer


def _row_major(kind: Any) -> Any:
    rank = kind.rank if isinstance(kind, ir.RankedTensorType) else 0
    return ir.DenseIntElementsAttr.get(np.arange(rank, dtype=np.int64)[::-1].copy(), type=ir.IndexType.get())
