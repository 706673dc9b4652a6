"""Recognising attention: a dot, any elementwise scale, mask or bias, a softmax, and a dot along the same keys.

Reshapes and transposes may lie between the steps, so the pattern is matched on indices.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from emitters.heroes.nanokernel.attention import MOST_FEATURES, products_of
from emitters.values.monoid import commutative_opcodes
from fusion.planning.masks import find_skipping
from fusion.planning.scores import Scores, dots_behind, softmax_scores
from hlo import ops
from hlo.dtypes import BF16, F16, F32
from hlo.ir import Computation, Instruction, copied, post_order
from hlo.passes.rewrite import substituted
from indexing.expr import Expr, Index
from indexing.reads import identity_index, range_sizes, reads

_VIEWS = ("reshape", "transpose")
_SINGLE = (F32, BF16, F16)
# Lanes run along the queries. With fewer of these, or of the keys, the scores are small and separate kernels do well.
_LEAST_QUERIES, _LEAST_KEYS = 16, 32

_Element = tuple[Instruction, Index]


def form_attention(
    computation: Computation, takes: Callable[[Instruction, Instruction], bool] | None = None, skips: bool = False
) -> Computation:
    """An `attention` is its body's last dot, with a softmax along the contracted dimension of operand `logits`.

    `takes(dot, attention)` may turn one down. With `skips`, the emitter has a use for the reach of a mask.
    """
    has_exp = any(op.opcode == "exp" for op in computation.instructions)
    dots = [op for op in computation.instructions if op.opcode == "dot"] if has_exp else []
    found = {dot: match for dot in dots for side in (0, 1) if (match := _match(dot, side, computation, skips))}
    found = {dot: match for dot, match in found.items() if not takes or takes(dot, match)}
    return substituted(computation, found) if found else computation


def _match(dot: Instruction, side: int, computation: Computation, skips: bool) -> Instruction | None:
    if len(range_sizes(dot)) != 1 or range_sizes(dot)[0] < _LEAST_KEYS or not dot.shape.size:
        return None
    (key,) = ranges = identity_index(range_sizes(dot), "r")
    views: list[Instruction] = []
    divide, at = _source((dot.operands[side], reads(dot, identity_index(dot.dims), ranges)[side].index), views)
    if divide.opcode != "divide" or not divide.dtype.is_float or not dot.dtype.is_float:
        return None
    exp, exp_at = weight = _source((divide.operands[0], at), views)
    if exp.opcode != "exp" or _folded((divide.operands[1], at), "add", 0, key) != weight:
        return None
    subtract, at = _source((exp.operands[0], exp_at), views)
    if subtract.opcode != "subtract":
        return None
    logits = subtract.operands[0]
    if _folded((subtract.operands[1], at), "maximum", -math.inf, key) != _source((logits, at), []):
        return None
    if any(view.opcode == "broadcast" for view in views):
        return None
    attentions = (_outline(dot, side, scores, logits, views, computation) for scores in dots_behind(logits))
    attention, (maximum, _) = next(filter(None, attentions), None), _source((subtract.operands[1], at), [])
    return _with_reach(attention, dot, softmax_scores(maximum, computation)) if attention and skips else attention


def _source(element: _Element, views: list[Instruction]) -> _Element:
    """The same element before any movement, which is noted in `views`, and before roundings to narrow floats."""
    op, index = element
    while True:
        if op.opcode in (*_VIEWS, "broadcast"):
            views.append(op)
        elif op.opcode != "convert" or op.dtype not in _SINGLE or op.operands[0].dtype not in _SINGLE:
            return op, index
        op, index = op.operands[0], reads(op, index)[0].index


def _folded(element: _Element, opcode: str, neutral: float, key: Expr) -> _Element | None:
    """What the element folds at `key`, if it is a reduction by `opcode` over just the keys."""
    op, index = _source(element, [])
    if op.opcode != "reduce" or commutative_opcodes(op["body"]) != (opcode,) or range_sizes(op) != (key.high + 1,):
        return None
    if ops.splat_value(op.operands[1]) != neutral or any(not key.variables.isdisjoint(e.variables) for e in index):
        return None
    return _source((op.operands[0], reads(op, index, (key,))[0].index), [])


def _with_reach(attention: Instruction, dot: Instruction, scores: Scores | None) -> Instruction:
    """If a mask hides the last keys from some queries, one more operand says how many each result needs."""
    product = scores.product(dot) if scores and dot in scores.sinks else None
    if not scores or not product or not (skipping := find_skipping(scores, [product.dot])):
        return attention
    reach, body = ops.broadcast(skipping.reach, dot.dims, [product.axes.index(scores.query)]), attention["body"]
    body = replace(body, parameters=(*body.parameters, ops.parameter(len(body.parameters), reach.shape)))
    least = next(low for op, (low, _) in skipping.bounds.items() if commutative_opcodes(op["body"]) == ("maximum",))
    return attention.replace([*attention.operands, reach], body=body, least_maximum=least)


def _outline(
    dot: Instruction,
    side: int,
    scores: Instruction,
    logits: Instruction,
    views: list[Instruction],
    computation: Computation,
) -> Instruction | None:
    between, stack = {scores, dot}, [scores]
    needed = set(post_order([dot.operands[side]], {scores}))
    while stack:
        op = stack.pop()
        if op not in needed or op in computation.roots or op is dot.operands[1 - side]:
            return None  # something else needs the scores or the weights, so they are stored anyway
        stack += [user for user in computation.users[op] if user not in between]
        between.update(computation.users[op])

    inner = [op for op in post_order([logits], needed - between) if op in between]
    if any(op is not scores and op.kind != "elementwise" and op.opcode not in _VIEWS for op in inner):
        return None
    outside = (operand for op in inner for operand in op.operands if operand not in between)
    operands = list(dict.fromkeys([*outside, dot.operands[1 - side]]))
    parameters = tuple(ops.parameter(number, operand.shape) for number, operand in enumerate(operands))
    new = dict(zip(operands, parameters, strict=True))
    (value,) = copied([logits], new)
    for view in reversed(views):
        value = view.replace([value], view.shape.with_dtype(value.dtype))
    values = new[dot.operands[1 - side]]
    body = Computation("attention", parameters, (dot.replace((values, value) if side else (value, values)),))
    attention = Instruction(
        "attention", dot.shape, operands, {"body": body, "logits": side, "least_maximum": None}, source=dot.source
    )
    if not (products := products_of(attention)):
        return None
    _, features, queries, _ = products.mixing.sizes
    fits = max(features, products.scoring.sizes[3]) <= MOST_FEATURES
    return attention if fits and queries >= _LEAST_QUERIES else None
