"""Recognising the backward pass of attention, so that its weights are computed again and never stored.

Whatever lies between the dots is taken as it is: elementwise ops, and sums or maxima along the keys.
"""

from __future__ import annotations

import math
from collections.abc import Mapping

from fusion.planning.masks import find_skipping
from fusion.planning.scores import ScoreProduct, Scores, softmax_scores
from hlo import ops
from hlo.ir import Computation, Instruction, copied, post_order
from hlo.passes.rewrite import substituted
from hlo.passes.simplify.bodies import commutative_opcode

# Estimates. Smaller scores stay in the cache, and computing them twice costs more than storing them.
_LEAST_SIDE = 128
_LEAST_BYTES = 4 << 20
_LEAST_NARROW_BYTES = 256 << 20  # separate products of 16-bit floats may be twice as fast as ours in f32


def form_attention_gradients(computation: Computation) -> Computation:
    """Each dot that consumes scores becomes a result of one op, but for the softmax's own product with the values."""
    new: dict[Instruction, Instruction] = {}
    for op in computation.instructions:
        is_maximum = op.opcode == "reduce" and commutative_opcode(op["body"]) == "maximum"
        if is_maximum and op.operands[0].shape.size >= _LEAST_SIDE**2 and (scores := softmax_scores(op, computation)):
            found = _formed(scores) if new.keys().isdisjoint(scores.sinks) else {}
            if not _is_circular(found, new):
                new |= found
    return substituted(computation, new) if new else computation


def _formed(scores: Scores) -> dict[Instruction, Instruction]:
    keys, queries = scores.sizes[scores.key], scores.sizes[scores.query]
    sinks = [sink for sink in scores.sinks if not _is_forward(sink, scores)]
    if min(keys, queries) < _LEAST_SIDE or len(sinks) < 2:
        return {}
    products = [product for sink in sinks if (product := scores.product(sink))]
    if len(products) < len(sinks):
        return {}
    dots = [product.dot for product in products]
    skipping, size = find_skipping(scores, dots), math.prod(scores.sizes.values()) * scores.dtype.bytes
    narrow = any(operand.dtype.bits < 32 for sink in sinks for operand in sink.operands)
    if size < (_LEAST_NARROW_BYTES if narrow else _LEAST_BYTES) / (8 if skipping else 1):
        return {}
    steps = post_order(dots, leaves := set(scores.leaves.values()))
    operands = [*(op for op in steps if op in leaves), *([skipping.reach] if skipping else [])]
    parameters = tuple(ops.parameter(number, operand.shape) for number, operand in enumerate(operands))
    body = Computation("attention_gradient", parameters, copied(dots, dict(zip(operands, parameters, strict=True))))
    reductions = [op for op in steps if op.opcode == "reduce" and op not in leaves]
    bounds = tuple(skipping.bounds[op] for op in reductions) if skipping else ()
    attributes = {"body": body, "bounds": bounds}
    op = Instruction("attention_gradient", [dot.shape for dot in dots], operands, attributes, source=sinks[0].source)
    return dict(zip(sinks, map(_as_sink, ops.results(op), products, sinks), strict=True))


def _is_forward(sink: Instruction, scores: Scores) -> bool:
    """Whether a dot sums quotients of exponentials along the keys."""
    side = scores.sinks[sink]
    value = sink.operands[side]
    along = [scores.axes[value][d] for d in sink[("lhs_contracting", "rhs_contracting")[side]]]
    for opcode in ("divide", "exp"):
        while value.opcode in ("reshape", "transpose", "convert"):
            value = value.operands[0]
        if value.opcode != opcode:
            return False
        value = value.operands[0]
    return scores.key in along


def _as_sink(result: Instruction, product: ScoreProduct, sink: Instruction) -> Instruction:
    if product.summed:
        zero, add = ops.constant(0, result.dtype), ops.reducer("add", result.dtype)
        (result,) = ops.reduce([result], [zero], product.summed, add)
    labels = [label for label in product.labels if label not in product.summed]
    result = ops.transpose(result, (labels.index(label) for label in product.axes if label is not None))
    return ops.convert(ops.reshape(result, sink.dims), sink.dtype)


def _is_circular(found: Mapping[Instruction, Instruction], earlier: Mapping[Instruction, Instruction]) -> bool:
    """Whether the op needs one of the dots that it replaces."""
    seen, stack = set(found.values()), list(found.values())
    while stack:
        op = stack.pop()
        if op in found:
            return True
        fresh = [operand for operand in ([earlier[op]] if op in earlier else op.operands) if operand not in seen]
        seen.update(fresh)
        stack += fresh
    return False
