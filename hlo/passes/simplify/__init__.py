"""Simplification, constant folding and common subexpression elimination, in one walk.

A rule looks at one instruction whose operands are already simplified, and returns a replacement or None. What it
builds is simplified in turn. NaN, infinity and the sign of zero hold, and floats are never reassociated.
"""

from __future__ import annotations

from hlo.ir import Computation
from hlo.opcodes import OPCODES
from hlo.passes.simplify import arithmetic, control, empty, fold, indexed, movement, reductions
from hlo.passes.simplify.graph import Rule, ValueGraph

_TABLES = (empty.RULES, movement.BEFORE_FOLDING, fold.RULES, movement.RULES, arithmetic.RULES, indexed.RULES,
           reductions.RULES, control.RULES)  # fmt: skip


def _rules_for(opcode: str) -> tuple[Rule, ...]:
    keys = {opcode, OPCODES[opcode].kind}
    return tuple(rule for table in _TABLES for names, rule in table if keys.intersection(names.split()))


_RULES = {opcode: _rules_for(opcode) for opcode in OPCODES}


def simplify(computation: Computation) -> Computation:
    """Simplify `computation` and everything that it calls. Its signature stays as it is."""
    return ValueGraph(_RULES).simplify(computation)
