"""Turning captured constants into parameters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from jaxlib.mlir import ir

from fusion.jax_backend.captured import value_of
from fusion.jax_backend.stablehlo import attributes_of, body_of, copy_module, functions, nested_ops


def with_parameters_for(module: Any, constants: Sequence[Any]) -> Any:
    """A copy whose `main` takes `constants` after its arguments, and passes each to the functions that need it."""
    module, numbers = copy_module(module), {value: number for number, value in enumerate(constants)}
    defined = functions(module)
    ops = {name: nested_ops(function) for name, function in defined.items()}
    held = {name: [op for op in inner if value_of(op) in numbers] for name, inner in ops.items()}
    calls = {name: [op for op in inner if op.name == "func.call"] for name, inner in ops.items()}
    needs = {name: {numbers[value_of(op)] for op in inner} for name, inner in held.items()}
    needs["main"] = set(numbers.values())
    edges = {(name, call.attributes["callee"].value) for name, inner in calls.items() for call in inner}
    while behind := [(caller, callee) for caller, callee in edges if not needs[callee] <= needs[caller]]:
        for caller, callee in behind:
            needs[caller] |= needs[callee]

    for name, function in defined.items():
        if not needs[name]:
            continue
        body, results = body_of(function), function.attributes["function_type"].value.results
        given = {number: body.add_argument(constants[number].type, function.location) for number in sorted(needs[name])}
        function.attributes["function_type"] = ir.TypeAttr.get(ir.FunctionType.get(list(body.arguments.types), results))
        if "arg_attrs" in function.attributes:
            del function.attributes["arg_attrs"]
        for op in held[name]:
            op.result.replace_all_uses_with(given[numbers[value_of(op)]])
            op.erase()
        for call in calls[name]:
            if passed := sorted(needs[call.attributes["callee"].value]):
                _pass_more(call, [given[number] for number in passed])
    return module


def _pass_more(call: Any, values: Sequence[Any]) -> None:
    types, operands, at = [result.type for result in call.results], [*call.operands, *values], ir.InsertionPoint(call)
    longer = ir.Operation.create(call.name, types, operands, attributes_of(call), loc=call.location, ip=at)
    for old, new in zip(call.results, longer.results, strict=True):
        old.replace_all_uses_with(new)
    call.erase()
