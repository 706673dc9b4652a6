"""Rewrites that uncover an independent loop, or the fields in one."""

from __future__ import annotations

from dataclasses import replace

from fusion.planning.iterate.independence import Split
from fusion.planning.iterate.stacks import counters
from hlo import ops
from hlo.dtypes import PRED
from hlo.ir import Computation, Instruction, copied
from hlo.passes.rewrite import rewrite
from hlo.passes.settle import any_of, folds_predicate
from hlo.passes.simplify import simplify
from hlo.passes.terms import FALSE, Term, Terms

_MOST_UNROLLED_OPS = 500
_MOST_INDEXED_FIELDS = 64


def peel_first_trips(loop: Instruction) -> tuple[Instruction, Instruction] | None:
    """Two loops for one whose body asks whether any element has a flag that, once clear everywhere, stays so.

    The first runs while the flag is set anywhere, and the second knows the answer. An ODE solver has such a flag for
    its first step.
    """
    body, condition = loop["body"], loop["condition"]
    for test in body.instructions:
        if folds_predicate(test, "or") and (flag := test.operands[0]).opcode == "parameter":
            terms, known = Terms(), dict[Instruction, Term]()
            facts = dict.fromkeys(terms.evaluate([flag], known), FALSE)
            if terms.evaluate([body.roots[flag["number"]]], known, facts) == [FALSE]:
                going = ops.elementwise("and", condition.roots[0], any_of(condition.parameters[flag["number"]]))
                first = loop.replace(condition=replace(condition, roots=(going,)), settles=False)
                clear = {test: ops.constant(False, PRED), flag: ops.full(flag.shape, False)}
                rest = replace(body, roots=copied(body.roots, {**{p: p for p in body.parameters}, **clear}))
                return first, loop.replace(ops.results(first), body=simplify(rest))
    return None


def unroll_inner_loops(loop: Instruction, split: Split) -> Instruction | None:
    """Unroll the short loops in the body that index a small array of each element, which can then be fields."""

    def rule(inner: Instruction) -> list[Instruction] | None:
        if inner.opcode != "while" or inner["body"] not in short or not (trips := counters(inner)[0]):
            return None
        body, values = inner["body"], inner.operands
        for _ in range(trips):
            values = copied(body.roots, dict(zip(body.parameters, values, strict=True)))
        return list(values)

    def indexes(op: Instruction) -> bool:
        dynamic = op.opcode in ("dynamic_slice", "dynamic_update_slice") and split.axes.get(op) is not None
        return dynamic and op.operands[0].shape.size <= _MOST_INDEXED_FIELDS * split.extent

    short: set[Computation] = set()
    for op in loop["body"].instructions:
        if op.opcode == "while" and (trips := counters(op)[0]) and any(map(indexes, op["body"].instructions)):
            size = sum(inner.kind != "source" for inner in op["body"].instructions)
            short |= {op["body"]} if trips * size <= _MOST_UNROLLED_OPS else set()
    return loop.replace(body=simplify(rewrite(loop["body"], rule))) if short else None
