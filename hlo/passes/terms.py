"""Value numbering under assumptions, which proves what a loop's body does once a predicate has settled."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

from hlo import ops
from hlo.dtypes import PRED
from hlo.ir import Instruction, attribute_key, post_order
from hlo.passes.simplify.graph import COMMUTATIVE

Term = int
Facts = Mapping[Term, Term]  # predicates that are `FALSE` or `TRUE` in every element

FALSE, TRUE = 0, 1
_POINTWISE_DEPTH = 8


class _Node(NamedTuple):
    opcode: str
    details: Hashable
    arguments: tuple[Term, ...] = ()
    elementwise: bool = False


class Terms:
    """Two values with the same term are equal."""

    def __init__(self) -> None:
        self._nodes = [_Node("false", None), _Node("true", None)]
        self._numbers: dict[_Node, Term] = {}

    def evaluate(
        self, roots: Sequence[Instruction], known: dict[Instruction, Term], facts: Facts | None = None
    ) -> list[Term]:
        """The terms of `roots`. `known` has those of some values, and gains all the others."""
        facts = facts or {}
        for op in post_order(roots, known):
            term = known[op] if op in known else self._of(op, tuple(known[operand] for operand in op.operands))
            known[op] = facts.get(term, term)
        return [known[root] for root in roots]

    def assuming(self, term: Term, truth: Term) -> dict[Term, Term]:
        """The facts that follow if `term` is `truth` in every element."""
        facts, pending = {}, [(term, truth)]
        while pending:
            term, truth = pending.pop()
            if term not in facts and term > TRUE:
                facts[term], node = truth, self._nodes[term]
                if node.opcode == "not":
                    pending.append((node.arguments[0], 1 - truth))
                elif node.opcode == ("and" if truth else "or"):
                    pending += [(argument, truth) for argument in node.arguments]
        return facts

    def implies(self, premise: Term, conclusion: Term) -> bool:
        """Whether each element of `premise` implies that of `conclusion`, by the elementwise ops that lead to both."""
        facts = self.assuming(premise, TRUE)

        def at_the_point(term: Term, depth: int) -> Term:
            node = self._nodes[term]
            if term not in facts and node.elementwise and depth:
                term = self._number(node._replace(arguments=tuple(at_the_point(a, depth - 1) for a in node.arguments)))
            return facts.get(term, term)

        return premise == FALSE or at_the_point(conclusion, _POINTWISE_DEPTH) == TRUE

    def _of(self, op: Instruction, arguments: tuple[Term, ...]) -> Term:
        if op.opcode in ("parameter", "custom_call", "optimization_barrier"):
            return self._number(_Node(op.opcode, op))
        if op.opcode == "constant" and op.dtype is PRED and op.shape.size == 1:
            return int(ops.splat_value(op))
        details = op.shapes, tuple((name, attribute_key(value)) for name, value in sorted(op.attributes.items()))
        return self._number(_Node(op.opcode, details, arguments, op.kind == "elementwise"))

    def _number(self, node: _Node) -> Term:
        opcode, arguments = node.opcode, node.arguments
        if opcode == "select" and (arguments[0] <= TRUE or arguments[1] == arguments[2]):
            return arguments[2 if arguments[0] == FALSE else 1]
        if opcode in ("broadcast", "reshape", "transpose", "slice", "not") and arguments[0] <= TRUE:
            return arguments[0] ^ (opcode == "not")
        if opcode in ("and", "or") and min(arguments) <= TRUE:
            return max(arguments) if min(arguments) == (opcode == "and") else min(arguments)
        if opcode in COMMUTATIVE:
            node = node._replace(arguments=tuple(sorted(arguments)))
        if node not in self._numbers:
            self._numbers[node] = len(self._nodes)
            self._nodes.append(node)
        return self._numbers[node]
