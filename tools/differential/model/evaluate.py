"""Walking a graph, with its control flow."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from hlo.ir import Computation, Instruction, post_order
from tools.differential.inputs import input_array
from tools.differential.model import algebra, expanded, folds
from tools.differential.model.elementwise import elementwise
from tools.differential.model.movement import movement
from tools.differential.model.values import OpenResultError, Value, cast

_MOST_ITERATIONS = 64


class Model:
    """Remembers each value, so a graph can be evaluated while it grows."""

    def __init__(self, strict_ieee: bool) -> None:
        self.strict = strict_ieee
        self.values: dict[Instruction, list[Value]] = {}

    def __call__(self, root: Instruction) -> Value:
        if root not in self.values:
            with np.errstate(all="ignore"):
                for op in post_order([root], self.values):
                    if op not in self.values:
                        self.values[op] = self._apply(op, self.values)
        return self.values[root][0]

    def call(self, computation: Computation, arguments: Sequence[Value]) -> list[Value]:
        """The results of a computation. A scalar one takes arrays too, and its constants spread to match."""
        values = {p: [argument] for p, argument in zip(computation.parameters, arguments, strict=True)}
        spread = arguments[0].array.shape if arguments and not computation.parameters[0].dims else ()
        for op in computation.instructions[len(arguments) :]:
            values[op] = self._apply(op, values)
            if spread and op.opcode == "constant":
                values[op] = [Value(np.broadcast_to(op["value"].array, spread), given=True)]
        return [values[root][0] for root in computation.roots]

    def _apply(self, op: Instruction, values: dict[Instruction, list[Value]]) -> list[Value]:
        x = [values[operand][0] for operand in op.operands]
        if op.kind in ("elementwise", "movement"):
            result = elementwise(op, x, self.strict) if op.kind == "elementwise" else movement(op, x)
            return [result._replace(array=np.asarray(result.array))]
        match op.opcode:
            case "parameter":
                return [Value(input_array(op.shape, op["style"], op["seed"]), given=True)]
            case "constant":
                return [Value(op["value"].array, given=True)]
            case "iota":
                counts = np.indices(op.dims, sparse=True)[op["dimension"]]
                counts = counts.astype(np.float64) if op.dtype.is_float else counts
                return [Value(np.broadcast_to(cast(counts, op.dtype), op.dims))]
            case "get_tuple_element":
                return [values[op.operands[0]][op["index"]]]
            case "optimization_barrier":
                return x
            case "call" | "fusion":
                return self.call(op["body"], x)
            case "case":
                index, branches = int(x[0].exact), op["branches"]
                return self.call(branches[index if 0 <= index < len(branches) else -1], x[1:])
            case "while":
                for _ in range(_MOST_ITERATIONS):
                    if not self.call(op["condition"], x)[0].exact:
                        return x
                    x = self.call(op["body"], x)
                raise OpenResultError("the loop runs too long")
            case "dot" | "convolution":
                return [algebra.product(op, x, self.strict)]
            case "fft":
                return [algebra.fft(op, x[0])]
            case "cholesky" | "triangular_solve":
                return [algebra.triangular(op, x)]
            case "sort":
                return folds.sort(op, x, self.call)
            case "top_k":
                return folds.top_k(op, x[0])
            case "custom_call":
                return self._expanded(op, x)
        return folds.fold(op, x, self.call, self.strict)

    def _expanded(self, op: Instruction, x: list[Value]) -> list[Value]:
        match op["target"]:
            case "map":
                return [self._map(op, [np.broadcast_to(value.exact, op.dims) for value in x])]
            case "rng_bit_generator":
                return expanded.random_bits(op, x[0])
            case "quantised":
                return [expanded.quantised(op, x)]
        return expanded.batch_norm(op, x)

    def _map(self, op: Instruction, arrays: list[np.ndarray]) -> Value:
        body = op["body"]
        if op.dims and all(each.kind in ("source", "elementwise") and not each.dims for each in body.instructions):
            return self.call(body, list(map(Value, arrays)))[0]
        results = [self.call(body, [Value(array[(*at, ...)]) for array in arrays])[0] for at in np.ndindex(op.dims)]
        error = np.array([result.bounds for result in results]).reshape(op.dims)
        array = np.array([result.array for result in results], op.dtype.numpy).reshape(op.dims)
        return Value(array, error if error.any() else None)
