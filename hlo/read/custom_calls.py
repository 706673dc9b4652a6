"""Custom calls. Those that are plain maths or annotations become opcodes, and the rest stay foreign."""

from __future__ import annotations

import re
from collections.abc import Hashable, Sequence
from typing import Any

from hlo import ops
from hlo.ir import Instruction
from hlo.read import chlo, gpu_libraries
from hlo.read.attributes import flatten
from hlo.read.scope import Handler, Op, Value
from hlo.shape import Shape

# On one device and with logical arrays, each of these returns its operands.
_ANNOTATIONS = frozenset((
    "Sharding", "SPMDFullToShardShape", "SPMDShardToFullShape", "LayoutConstraint", "annotate_device_placement",
    "MoveToHost", "MoveToDevice", "xla.sdy.FuncResultSharding", "xla.sdy.GlobalToLocalShape",
    "xla.sdy.LocalToGlobalShape",
))  # fmt: skip
_UNINITIALISED = frozenset(("AllocateBuffer", "CreateBuffer"))
_MATHS = re.compile(r"(?:[mc]hlo\.|(?:cpu|cu|hip)_(?=\w+_ffi$))(\w+?)(?:_ffi)?")
_PURE_FOREIGN_OPS = ("stablehlo.partition_id", "stablehlo.replica_id")


def _custom_call(op: Op) -> Sequence[Value]:
    target = op["call_target_name"]
    target = target if isinstance(target, str) else target.decode(errors="replace")
    config = _config(op)
    if (known := _recognise(op, target, config)) is not None:
        return known
    foreign = op.importer.foreign
    if foreign is not None and (key := foreign(op.operation)) is not None:
        config["site"] = key
    return _foreign(op, target, config, op.get("has_side_effect", False))


def foreign_op(op: Op, key: Hashable) -> Sequence[Value]:
    """An op that the caller runs for us. Peers must meet their collectives in one order, so it counts as an effect."""
    return _foreign(op, op.kind, {"site": key}, op.kind not in _PURE_FOREIGN_OPS)


def opaque_op(op: Op, reason: str) -> Sequence[Value]:
    """An op that nobody can run. Nothing is known of it, so it counts as an effect."""
    return _foreign(op, op.kind, {"refusal": reason}, has_side_effect=True)


def _foreign(op: Op, target: str, config: dict[str, Any], has_side_effect: bool) -> Sequence[Value]:
    has_side_effect = has_side_effect or _has_token((*op.operands, *op.types))
    pairs = tuple(sorted(config.items(), key=lambda pair: pair[0]))
    instruction = op.make("custom_call", target=target, config=pairs, has_side_effect=has_side_effect)
    if has_side_effect:
        op.scope.effects.append(instruction)
    return op.results(instruction)


def _has_token(items: tuple[Any, ...]) -> bool:
    return any(isinstance(item, tuple) and (not item or _has_token(item)) for item in items)


def _config(op: Op) -> dict[str, Any]:
    config: dict[str, Any] = {}
    for name in ("backend_config", "mhlo.backend_config", "mhlo.attributes"):
        value = op.get(name)
        if isinstance(value, tuple):
            config.update(value)
        elif value:
            config["backend_config"] = value
    for name, values in (("operand_layouts", op.operands), ("result_layouts", op.types)):
        if (layouts := op.get(name)) is not None:
            tokens = {number for number, value in enumerate(values) if isinstance(value, tuple) and not value}
            config[name] = tuple(layout for number, layout in enumerate(layouts) if number not in tokens)
    if called := op.get("called_computations"):
        config["called_computations"] = called
    return config


def _recognise(op: Op, target: str, config: dict[str, Any]) -> Sequence[Value] | None:
    operands, shapes = flatten(op.operands), flatten(op.types)
    same = [(operand.dtype, operand.dims) for operand in operands] == [(shape.dtype, shape.dims) for shape in shapes]
    if target in _ANNOTATIONS and same:
        return op.results(operands)
    if target in ("dce_sink", "xla.sdy.ShardingGroup") and not shapes:
        return op.results([])
    if target in _UNINITIALISED and not operands:
        return op.results([ops.full(shape, 0) for shape in shapes])
    if (maths := _MATHS.fullmatch(target)) and maths[1] in chlo.WHOLE and same and len(operands) == 1:
        return op.results([Instruction(maths[1], shapes[0], operands, None, op.name, op.source)])
    if target in ("TopK", "mhlo.topk", "chlo.top_k") and len(operands) == 1 and len(shapes) == 2 and shapes[0].rank:
        return chlo.top_k(op, shapes[0].dims[-1], config.get("largest", True))
    if target == "ApproxTopK" and config.get("called_computations") and "reduction_dim" in config:
        return _approximate_top_k(op, operands, shapes, config)
    if target in gpu_libraries.GEMM_TARGETS:
        return gpu_libraries.gemm(op, config.get("backend_config", ""))
    return None


def _approximate_top_k(
    op: Op, operands: list[Instruction], shapes: list[Shape], config: dict[str, Any]
) -> Sequence[Value]:
    """The exact answer, as XLA:CPU gives it: a sort and a slice."""
    inputs, dimension = operands[: len(shapes)], config["reduction_dim"]
    attributes = {"dimension": dimension, "comparator": op.importer.function(config["called_computations"][0])}
    ordered = Instruction("sort", [each.shape for each in inputs], inputs, attributes, op.name, op.source)
    return op.results([ops.slice_along(each, dimension, 0, shapes[0].dims[dimension]) for each in ops.results(ordered)])


HANDLERS: dict[str, Handler] = {"stablehlo.custom_call": _custom_call}
