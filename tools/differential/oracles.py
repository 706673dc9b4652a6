"""StableHLO's reference interpreter and XLA:CPU. They check the model, which stands between them and the compiler."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fusion.checking.export import to_stablehlo
from fusion.checking.reference import Xla
from hlo import ops
from hlo.dtypes import C128, F64, S64
from hlo.ir import Computation, Instruction, post_order
from hlo.passes.inline import callees_first
from hlo.read.parsing import new_context
from tools.differential.expanded import text_of, with_expansions
from tools.differential.harness import computation_of
from tools.differential.model import Model, difference

_MOST_INTERPRETED = 3000  # elements, over all ops
_MOST_SCANNED = 5000
_NOT_ON_XLA = ("quantised", "map")  # it does not compile a map whose region holds a call
_FOLDING = ("reduction", "hero")
_NOT_INTERPRETED = "asin acos atan sinh cosh asinh acosh atanh erf erfc erf_inv lgamma digamma next_after mulhi top_k"
_NOT_INTERPRETED += " fft cholesky triangular_solve"


def suits(oracle: str, results: Sequence[Instruction]) -> bool:
    computations = callees_first(with_expansions(computation_of(results)[0]))
    every = [op for each in computations for op in each.instructions]
    if oracle == "xla":  # its windows and scatters take time that is quadratic, or worse
        return not any(op.shape.size > _MOST_SCANNED for op in every if op.opcode in ("cumulative", "scatter"))
    work = sum(op.shape.size * (1 + op.operands[0].shape.size // 8 if op.kind in _FOLDING else 1) for op in every)
    return work <= _MOST_INTERPRETED and not any(op.opcode in _NOT_INTERPRETED.split() for op in every)


def disagreement(oracle: str, results: Sequence[Instruction], model: Model) -> str | None:
    """How the results of `interpreter` or `xla` differ from what the model allows, if they do."""
    expected = list(map(model, results))
    computation, inputs = computation_of(results)
    for op in post_order(results) if oracle == "xla" else ():
        # In the whole graph an oracle sees only what the importer made of these.
        if op.opcode == "custom_call" and op["target"] not in _NOT_ON_XLA:
            got = _xla().compile(text_of(op))(*(model(x).exact for x in op.operands))
            if wrong := next(filter(None, map(difference, got, model.values[op])), None):
                return wrong
    computation = with_expansions(computation)
    arrays = [model(op).array for op in inputs]
    if oracle == "interpreter":
        got = _interpret(computation, arrays)
    else:
        got = _xla().compile(to_stablehlo(computation))(*arrays)
    return next(filter(None, map(difference, got, expected)), None)


@cache
def _xla() -> Xla:
    return Xla()


def _interpret(computation: Computation, arrays: list[np.ndarray]) -> list[np.ndarray]:
    """The bindings hand over only the commonest types, so the inputs go in as constants and the results are widened."""
    shapes = [root.shape for root in computation.roots]
    call = Instruction("call", shapes, map(ops.constant, arrays), {"body": computation})
    parts = []
    for result in ops.results(call):
        if result.dtype.is_complex:
            result = ops.convert(result, C128)
            parts += [ops.elementwise(part, result, dtype=F64) for part in ("real", "imag")]
        else:
            parts.append(ops.convert(result, F64 if result.dtype.is_float else S64))
    text = to_stablehlo(Computation("main", (), tuple(parts)))
    with new_context(), ir.Location.unknown(), np.errstate(all="ignore"):
        values = (ir.DenseElementsAttr(value) for value in stablehlo.eval_module(ir.Module.parse(text), []))
        wide = (
            np.array(value) if part.shape.size else np.zeros(part.dims)
            for value, part in zip(values, parts, strict=True)
        )
        return [
            (
                np.stack([next(wide), next(wide)], -1).view(np.complex128)[..., 0] if s.dtype.is_complex else next(wide)
            ).astype(s.dtype.numpy)
            for s in shapes
        ]
