"""Applying a scalar computation to every element of arrays, at once or in a loop."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from hlo import dtypes, ops
from hlo.ir import Computation, Instruction
from hlo.passes.expand.array import Array
from hlo.passes.inline import inline
from hlo.shape import Shape


def apply_elementwise(body: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
    """The results of `body` at each index of `arguments`, which all have the same dimensions."""
    body, dims = inline(body), arguments[0].dims
    new = dict(zip(body.parameters, arguments, strict=True))
    for old in body.instructions[len(arguments) :]:
        if len(old.shapes) != 1 or old.shape.size != 1:
            return _one_at_a_time(body, arguments)
        if old.opcode == "constant":
            new[old] = ops.broadcast(ops.reshape(old.replace(), ()), dims, ())
        elif old.opcode in ("reshape", "broadcast"):
            new[old] = new[old.operands[0]]
        elif old.kind == "elementwise" or old.opcode == "optimization_barrier":
            new[old] = old.replace([new[operand] for operand in old.operands], Shape(old.dtype, dims))
        else:
            return _one_at_a_time(body, arguments)
    return [new[root] for root in body.roots]


def _one_at_a_time(body: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
    """A loop over the elements, for a body with control flow or arrays of its own."""
    dims = arguments[0].dims
    size = math.prod(dims)
    outputs = [ops.full(Shape(root.dtype, (size,)), 0) for root in body.roots]
    if not size:
        return [ops.reshape(output, dims) for output in outputs]

    def step(index: Instruction, *arrays: Instruction) -> list[Instruction]:
        inputs, written = arrays[: len(arguments)], arrays[len(arguments) :]
        elements = [element(x, index) for x in inputs]
        results = ops.results(Instruction("call", [root.shape for root in body.roots], elements, {"body": body}))
        return [*inputs, *(with_element(array, index, result) for array, result in zip(written, results, strict=True))]

    results = repeat(size, [*(ops.reshape(argument, (size,)) for argument in arguments), *outputs], step)
    return [ops.reshape(result, dims) for result in results[len(arguments) :]]


def repeat(count: int, carries: Sequence[Instruction], step: Callable[..., Sequence[Instruction]]) -> list[Instruction]:
    """The carries after `count` steps. `step` gets the counter and then the carries."""
    carries = [ops.constant(0, dtypes.S64), *carries]
    shapes = [Shape(carry.dtype, carry.dims) for carry in carries]
    attributes = {
        "condition": ops.computation("condition", shapes, lambda k, *_: (Array(k) < count).instruction),
        "body": inline(ops.computation("body", shapes, lambda k, *xs: [(Array(k) + 1).instruction, *step(k, *xs)])),
    }
    return ops.results(Instruction("while", shapes, carries, attributes))[1:]


def element(array: Instruction, position: Instruction) -> Instruction:
    return ops.reshape(Instruction("dynamic_slice", Shape(array.dtype, (1,)), [array, position]), ())


def with_element(array: Instruction, position: Instruction, value: Instruction) -> Instruction:
    return Instruction("dynamic_update_slice", array.shape, [array, ops.reshape(value, (1,)), position])
