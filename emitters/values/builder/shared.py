"""Functions that take their sizes at run time, so that kernels of every shape share one, compiled once for a machine.

The name of such a function, with the `Config`, says all about it. It calls nothing and uses no global.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from emitters.values.builder.core import Builder
from emitters.values.builder.marks import SHARED
from emitters.values.builder.memory import Memory, memref_type
from emitters.values.builder.value import Value
from emitters.values.builder.views import reinterpreted

_ANY_SIZE = 1 << 40  # a bare pointer needs a static type, and the function serves buffers of every size

Define = Callable[[Builder, list[Memory], list[Value]], None]


def call_shared(
    builder: Builder, name: str, memories: Sequence[Memory], numbers: Sequence[Value | int], define: Define
) -> None:
    """`define` builds the body from its own view of the arguments. It is not asked if `builder.linked` has the name."""
    values = [number if isinstance(number, Value) else builder.index(number) for number in numbers]
    flat = [reinterpreted(builder, m.raw, 0, [_ANY_SIZE], [1], memref_type(m.dtype, _ANY_SIZE)) for m in memories]
    operands = [*flat, *(value.raw for value in values)]
    if name not in ir.SymbolTable(builder.module.operation):
        types, marks = [operand.type for operand in operands], {SHARED: ir.UnitAttr.get()}
        marks["sym_visibility"] = ir.StringAttr.get("private")
        if name in builder.linked:
            marks |= {
                "sym_name": ir.StringAttr.get(name),
                "function_type": ir.TypeAttr.get(ir.FunctionType.get(types, [])),
            }
            with builder.inside(builder.module.body):
                builder.op("func.func", [], [], marks, 1)
        else:
            inner = Builder(builder.module, name, types, builder.config)
            for key, mark in marks.items():
                inner.function.attributes[key] = mark
            raw = iter(inner.arguments)
            views = [Memory(inner, next(raw), memory.dtype, _ANY_SIZE) for memory in memories]
            define(inner, views, [Value(inner, next(raw), value.dtype) for value in values])
            inner.finish()
    builder.op("func.call", operands, [], {"callee": ir.FlatSymbolRefAttr.get(name)})
