"""Loops that run while any element is unfinished, as `vmap` of a `while_loop` does.

Such a loop gets a carry for its predicate, which is then computed once a trip. It also gets the attribute `settles`,
if it is proved that further trips would change no result that is used. Any part of it may then stop on its own.
This comes before FMAs are formed, while the condition and the body still spell the predicate alike.
"""

from __future__ import annotations

from dataclasses import replace

from hlo import ops
from hlo.dtypes import PRED
from hlo.ir import Computation, Instruction, copied, dependents
from hlo.passes.rewrite import everywhere, rewrite
from hlo.passes.simplify import simplify
from hlo.passes.simplify.bodies import commutative_opcode
from hlo.passes.simplify.induction import conjuncts
from hlo.passes.terms import FALSE, Term, Terms


def settle_loops(computation: Computation) -> Computation:
    return everywhere(computation, _settle_each, ("while", "case"))


def folds_predicate(op: Instruction, opcode: str) -> bool:
    """Whether `op` is `any`, for "or", or `all`, for "and", of a whole array."""
    whole = op.opcode == "reduce" and op.dtype is PRED and not op.dims and len(op.shapes) == 1
    return whole and commutative_opcode(op["body"]) == opcode and ops.splat_value(op.operands[1]) == (opcode == "and")


def any_of(predicate: Instruction) -> Instruction:
    return ops.reduce([predicate], [ops.constant(False, PRED)], range(predicate.shape.rank), ops.reducer("or", PRED))[0]


def _settle_each(outer: Computation) -> Computation:
    loops = {(op["condition"], op["body"]): set[int]() for op in outer.instructions if op.opcode == "while"}
    if not loops:
        return outer
    for op in outer.instructions:
        if op.opcode == "while":
            used = [0] if len(op.shapes) == 1 else [user["index"] for user in outer.users[op]]
            loops[op["condition"], op["body"]].update(used)
    terms, known = Terms(), dict[Instruction, Term]()

    def rule(op: Instruction) -> list[Instruction] | None:
        if op.opcode != "while" or op["body"].effects or op["condition"].effects:
            return None
        return _settle(op, loops[op["condition"], op["body"]], terms, known)

    return rewrite(outer, rule)


def _unfinished(test: Instruction) -> Instruction | None:
    """The array `p`, if `test` is `any(p)`."""
    if folds_predicate(test, "or"):
        return test.operands[0]
    if test.opcode == "not" and folds_predicate(test.operands[0], "and"):
        return ops.elementwise("not", test.operands[0].operands[0])
    return None


def _settle(
    loop: Instruction, used: set[int], terms: Terms, outside: dict[Instruction, Term]
) -> list[Instruction] | None:
    condition, body = loop["condition"], loop["body"]
    found = [(test, array) for test in conjuncts(condition.roots[0]) if (array := _unfinished(test))]
    if len(found) != 1:
        return None
    ((test, predicate),) = found

    def on(carries: tuple[Instruction, ...]) -> Instruction:
        return copied([predicate], dict(zip(condition.parameters, carries, strict=True)))[0]

    first, before, after = on(loop.operands), on(body.parameters), on(body.roots)
    plain: dict[Instruction, Term] = {}
    going, next_going, *_ = terms.evaluate([before, after, *body.roots, *body.parameters], plain)

    facts = terms.assuming(going, FALSE)
    guards = []  # the carries that are only ever true where the predicate is
    for parameter, root, init in zip(body.parameters, body.roots, loop.operands, strict=True):
        candidate = parameter.shape == predicate.shape and terms.implies(plain[root], next_going)
        if candidate and (terms.implies(*terms.evaluate([init, first], outside)) or _starts_true(loop, predicate)):
            facts[plain[parameter]] = FALSE
            guards.append(root)
    # A tile knows only its own part of a predicate, and nothing ties the parts of an invariant to those of its users.
    changing = (p for p, root in zip(body.parameters, body.roots, strict=True) if p is not root)
    varying = dependents(replace(body, roots=(*body.roots, before, after)), changing)
    for term in (term for op, term in plain.items() if op not in varying):
        facts.pop(term, None)
    settled: dict[Instruction, Term] = {}
    stays = all(term == FALSE for term in terms.evaluate([after, *guards], settled, facts))
    if not stays or any(len({*terms.evaluate([body.roots[n], body.parameters[n]], settled, facts)}) > 1 for n in used):
        return None

    count = len(loop.shapes)
    flag, tested = (ops.parameter(count, predicate.shape, "unfinished") for _ in range(2))
    repeats = {op: flag for op in body.instructions if plain.get(op) == going and op.opcode != "parameter"}
    roots = copied([*body.roots, after], {**{p: p for p in body.parameters}, **repeats})
    root = copied(condition.roots, {**{p: p for p in condition.parameters}, test: any_of(tested)})
    inner = {
        "body": replace(body, parameters=(*body.parameters, flag), roots=roots),
        "condition": replace(condition, parameters=(*condition.parameters, tested), roots=root),
    }
    return ops.results(loop.replace([*loop.operands, first], [*loop.shapes, first.shape], **inner, settles=True))[
        :count
    ]


def _starts_true(loop: Instruction, predicate: Instruction) -> bool:
    """Whether the carries that start as constants make every element of the condition's `predicate` true."""
    condition = loop["condition"]
    values = (ops.splat_value(init) for init in loop.operands)
    bound = {p: p if v is None else ops.full(p.shape, v) for p, v in zip(condition.parameters, values, strict=True)}
    return bool(ops.splat_value(simplify(replace(condition, roots=copied([predicate], bound))).roots[0]))
