"""Sums that a loop only accumulates, as the gradient of a scan does for its weights, are finished after the loop.

They are all that couples the elements of such a loop. A reduction's operand is accumulated as it is. The operands of a
product are stacked, and then make one large product in place of a thin one on each trip.
"""

from __future__ import annotations

from dataclasses import replace

from emitters.ir.reductions import fold_length
from fusion.planning.iterate.forms import as_sum
from fusion.planning.iterate.independence import changing_carries
from fusion.planning.iterate.stacks import counters
from hlo import ops
from hlo.dtypes import F32, F64, S32
from hlo.ir import Instruction, copied, post_order
from hlo.passes.rewrite import substituted, with_carries
from hlo.passes.simplify.bodies import commutative_opcode
from hlo.shape import Shape

# A difference is left as it is: summed apart, its terms could cancel all their digits.
_LINEAR = ("add", "negate", "reshape", "transpose", "slice", "concatenate", "reverse", "pad")
_THIN = 8  # a product with up to so many terms for each element of its factors is accumulated as a reduction is
_SMALL_STACKS = 4 << 20  # bytes that new stacks may always take; otherwise no more than the loop's carries do


def defer_sums(loop: Instruction, reductions: bool) -> tuple[Instruction, list[Instruction]] | None:
    """A new loop, and the values of the old one's results. Without `reductions`, only products are deferred."""
    body, trips = loop["body"], counters(loop)[0]
    if not trips:
        return None
    accumulators = {n: terms for n in changing_carries(loop) if (terms := _terms(loop, n))}
    thin = {
        t: new for terms in accumulators.values() for t in terms if reductions and _is_thin(t) and (new := as_sum(t))
    }
    if thin:
        return defer_sums(loop.replace(body=substituted(body, thin)), reductions)
    leaves = list(dict.fromkeys(term for terms in accumulators.values() for term in terms))
    products = [leaf for leaf in leaves if leaf.opcode == "dot"]
    factors = list(dict.fromkeys(factor for product in products for factor in product.operands))
    room = max(_SMALL_STACKS, sum(shape.bytes for shape in loop.shapes))
    if trips * sum(factor.shape.bytes for factor in factors) > room:
        products, factors = [], []
    widened = [leaf for leaf in leaves if reductions and _is_sum(leaf)]
    deferred = {*products, *widened}
    accumulators = {n: terms for n, terms in accumulators.items() if not deferred.isdisjoint(terms)}
    if not accumulators:
        return None
    summed = {
        t: t.operands[0] if t in widened else t for terms in accumulators.values() for t in terms if t not in products
    }

    zero, trip = ops.constant(0, S32), ops.parameter(len(loop.shapes), Shape(S32), "trip")
    added, roots, inits = [trip], [ops.elementwise("add", trip, ops.constant(1, S32))], [zero]
    for value in [*factors, *summed.values()]:
        stacked = len(added) <= len(factors)
        shape = value.shape.with_dims((trips, *value.dims)) if stacked else value.shape
        added.append(carry := ops.parameter(len(loop.shapes) + len(added), shape, value.name))
        inits.append(ops.full(shape, 0 if stacked else -0.0 if shape.dtype.is_float else 0))
        if stacked:
            operands = [carry, ops.reshape(value, (1, *value.dims)), trip, *[ops.constant(0, S32)] * value.shape.rank]
            roots.append(Instruction("dynamic_update_slice", shape, operands, name=value.name, source=value.source))
        else:
            roots.append(ops.elementwise("add", carry, value))
    kept = [body.parameters[n] if n in accumulators else root for n, root in enumerate(body.roots)]
    new = with_carries(loop, replace(body, roots=tuple(kept)), added, inits, roots)

    results = ops.results(new)
    extra = iter(results[len(loop.shapes) + 1 :])
    stacks = {factor: next(extra) for factor in factors}
    totals = {product: _over_trips(product, *(stacks[x] for x in product.operands)) for product in products}
    for leaf, total in zip(summed, extra, strict=True):
        totals[leaf] = leaf.replace([total, leaf.operands[1].replace()]) if leaf in widened else total
    for n in accumulators:
        (results[n],) = copied([body.roots[n]], {**totals, body.parameters[n]: loop.operands[n]})
    return new, results[: len(loop.shapes)]


def _is_thin(op: Instruction) -> bool:
    return op.opcode == "dot" and op.shape.size * fold_length(op) <= _THIN * sum(x.shape.size for x in op.operands)


def _is_zero(value: Instruction) -> bool:
    return bool(ops.splat_value(value) == 0) and value.opcode == "constant"


def _is_sum(op: Instruction) -> bool:
    return (
        op.opcode == "reduce"
        and len(op.shapes) == 1
        and commutative_opcode(op["body"]) == "add"
        and _is_zero(op.operands[1])
    )


def _terms(loop: Instruction, number: int) -> list[Instruction]:
    """If a carry only ever has a linear function of some values added to it, those values."""
    body, condition = loop["body"], loop["condition"]
    carry, root = body.parameters[number], body.roots[number]
    if not (root.dtype in (F32, F64) or root.dtype.is_integer) or condition.users[condition.parameters[number]]:
        return []
    value = carry
    while value is not root:
        users = body.users[value]
        if len(users) != 1 or value in body.roots or users[0].opcode != "add" or users[0].operands.count(value) > 1:
            return []
        value = users[0]
    if body.users[root] or body.roots.count(root) > 1:
        return []

    def is_linear(op: Instruction) -> bool:
        return op.opcode in _LINEAR and (op.opcode != "pad" or _is_zero(op.operands[1]))

    summed = {carry}  # the sums, and what is a linear function of one
    for op in body.instructions:
        if _is_sum(op) or op.opcode == "dot" or (is_linear(op) and not summed.isdisjoint(op.operands)):
            summed.add(op)
    leaves = {op for op in body.instructions if op not in summed or not is_linear(op)}
    return [op for op in post_order([root], leaves) if op in leaves and op is not carry and not _is_zero(op)]


def _over_trips(product: Instruction, lhs: Instruction, rhs: Instruction) -> Instruction:
    """The product of stacked operands, summed over the trips as well."""
    numbers = {}
    for side in ("lhs", "rhs"):
        numbers[f"{side}_batch"] = tuple(d + 1 for d in product[f"{side}_batch"])
        numbers[f"{side}_contracting"] = (0, *(d + 1 for d in product[f"{side}_contracting"]))
    return product.replace([lhs, rhs], **numbers)
