"""Cutting a module around the ops that stay with XLA. Each part between them becomes a function and a custom call."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

from jaxlib.mlir import ir

from fusion.jax_backend import stablehlo
from fusion.jax_backend.stablehlo import body_of, is_token, nested_ops, ops_of, terminator, tokens_last
from fusion.jax_backend.stages import CONSTANTS, OrderedOp, arrange, needs
from hlo.frozen import frozen

MANUAL = "sdy.manual_computation"
_CONTROL = ("stablehlo.while", "stablehlo.case", "stablehlo.if", MANUAL)

# For some of a block's results, by number, the value whose buffer XLA would like that result to take.
Reuse = Mapping[int, Any]


@frozen
class Segment:
    """A function that we compile, and the custom call that stands for it. `donated` maps results to parameters."""

    function: str
    call: Any
    donated: dict[int, int]


class Splitter:
    """Rewrites one module in place. `stays` tells which ops XLA must run; control flow around them stays too."""

    def __init__(self, module: Any, stays: Callable[[Any], bool]) -> None:
        self.segments: list[Segment] = []
        self._module, self._stays = module, stays
        self._functions = stablehlo.functions(module)
        self._function_stays: dict[str, bool] = {}
        self._split_functions: set[str] = set()

    def holds_staying_op(self, op: Any) -> bool:
        return any(self._stays(inner) or self._callee_stays(inner) for inner in nested_ops(op))

    def _callee_stays(self, op: Any) -> bool:
        if op.name != "func.call":
            return False
        name = op.attributes["callee"].value
        if name not in self._function_stays:
            self._function_stays[name] = self.holds_staying_op(self._functions[name])
        return self._function_stays[name]

    def split(self, block: Any, reuse: Reuse) -> None:
        """Leave in `block` only the ops that stay, and custom calls between them."""
        nodes = [
            OrderedOp(op, op.name in CONSTANTS or _touches_tuple(op) or self.holds_staying_op(op))
            for op in ops_of(block)
        ]
        for node in nodes:
            if node.stays:
                self.split_inside(node.op, reuse)
        end = terminator(block)
        turns: dict[tuple[int, bool], list[Any]] = defaultdict(list)
        last_read = dict.fromkeys(end.operands, (math.inf, True))
        for node in arrange(nodes):
            turn = node.stage, node.stays
            turns[turn].append(node.op)
            for value in needs(node.op):
                last_read[value] = max(last_read.get(value, turn), turn)
        for turn in sorted(turns):
            if turn[1]:
                for op in turns[turn]:
                    op.move_before(end)
            else:
                outputs = [value for op in turns[turn] for value in op.results if last_read.get(value, turn) > turn]
                spent = {number: value for number, value in reuse.items() if last_read.get(value) == turn}
                self._outline(turns[turn], tokens_last(outputs), end, spent)

    def split_inside(self, op: Any, reuse: Reuse) -> None:
        """Split the bodies of a control-flow op that stays."""
        if op.name == "func.call":
            name = op.attributes["callee"].value
            if name not in self._split_functions:
                self._split_functions.add(name)
                body = body_of(self._functions[name])
                self.split(body, _reuse_inside(op, body, reuse))
        elif op.name == "stablehlo.while":
            condition, body = (region.blocks[0] for region in op.regions)
            self.split(condition, {})
            self.split(body, dict(enumerate(body.arguments)))
        elif op.name in _CONTROL:
            for body in (region.blocks[0] for region in op.regions):
                self.split(body, _reuse_inside(op, body, reuse) if op.name == MANUAL else {})

    def _outline(self, ops: list[Any], outputs: list[Any], end: Any, reuse: Reuse) -> None:
        """Move `ops` into a new function, and put a custom call before `end`."""
        defined = {result for op in ops for result in op.results}
        inputs = tokens_last(dict.fromkeys(value for op in ops for value in needs(op) if value not in defined))
        result_numbers, parameter_numbers = ({value: n for n, value in enumerate(side)} for side in (outputs, inputs))
        donated: dict[int, int] = {}
        for number, value in reuse.items():
            result = end.operands[number]
            if result in result_numbers and result.type == value.type and not is_token(value.type):
                donated.setdefault(result_numbers[result], parameter_numbers[value])

        name = f"fusion_segment_{len(self.segments)}"
        kind = ir.FunctionType.get([value.type for value in inputs], [value.type for value in outputs])
        attributes = {"sym_name": ir.StringAttr.get(name), "function_type": ir.TypeAttr.get(kind)}
        body = stablehlo.create_function(self._module, attributes)
        call = stablehlo.create_call(inputs, [*kind.results, *_spare_result(outputs)], ir.InsertionPoint(end))
        results = list(call.results)[: len(outputs)]
        for old, new in zip(outputs, results, strict=True):
            old.replace_all_uses_with(new)
        inside = dict(zip((*inputs, *results), (*body.arguments, *outputs), strict=True))
        done = ir.Operation.create("func.return", operands=outputs, ip=ir.InsertionPoint(body))
        for op in ops:
            op.move_before(done)
            stablehlo.replace_operands(op, inside)
        self.segments.append(Segment(name, call, donated))


def _spare_result(outputs: list[Any]) -> list[Any]:
    """An empty result that nothing reads, which keeps a call with several results from becoming a root.

    XLA replaces a tuple of all the results of a call by the call. Its passes on loops then take operand `i` of the
    body's root for the next value of carry `i`, and so take a counter that the call reads for an invariant.
    """
    return [ir.RankedTensorType.get([0], ir.IntegerType.get_signless(8))] if len(outputs) > 1 else []


def _touches_tuple(op: Any) -> bool:
    """Whether an op takes or gives a tuple. It then stays with XLA, since our custom calls take none."""
    return any(isinstance(value.type, ir.TupleType) for value in (*op.operands, *op.results))


def _reuse_inside(op: Any, body: Any, reuse: Reuse) -> Reuse:
    """The same wishes for the body of a call, whose arguments and results match the op's."""
    returned, operands, results = terminator(op.block).operands, list(op.operands), list(op.results)
    return {
        results.index(returned[number]): body.arguments[operands.index(value)]
        for number, value in reuse.items()
        if returned[number] in results and value in operands
    }
