"""The walk that applies rules until none matches, and gives equal values one instruction."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from itertools import accumulate
from typing import Any

from hlo import ops
from hlo.ir import Computation, Instruction, attribute_key, copied, map_computations
from hlo.passes.rewrite import rewrite
from hlo.passes.simplify.ranges import Range, infer_range

Outcome = Instruction | Sequence[Instruction] | None
Rule = Callable[[Instruction, "ValueGraph"], Outcome]
RuleTable = Sequence[tuple[str, Rule]]  # the opcodes or kinds that a rule applies to, and the rule

COMMUTATIVE = frozenset(("add", "multiply", "and", "or", "xor", "maximum", "minimum"))
_WITH_SCALAR_BODY = frozenset(("reduce", "reduce_window", "cumulative", "scatter", "sort"))
_CONTROL_FLOW = frozenset(("while", "case", "fusion", "call"))
_MAX_HASHED_BYTES = 1 << 20  # larger constants are weights, which are slow to hash and rarely repeat


class ValueGraph:
    """The simplified values of one computation, and what is known about them."""

    def __init__(self, rules: Mapping[str, Sequence[Rule]], bodies: dict[Any, Computation] | None = None) -> None:
        self._rules = rules
        self._bodies = {} if bodies is None else bodies
        self._values: dict[Instruction, Any] = {}  # a list where each result was replaced on its own
        self._known: dict[Any, Any] = {}
        self._uses: dict[Instruction, int] = {}
        self._part_starts: dict[Instruction, list[int]] = {}
        self._effects: frozenset[Instruction] = frozenset()
        self.ranges: dict[Instruction, Range] = {}

    def nested(self) -> ValueGraph:
        """A graph for a computation that this one calls."""
        return ValueGraph(self._rules, self._bodies)

    def range(self, value: Instruction) -> Range:
        """Bounds on every element of an integer or predicate value."""
        return self.ranges.get(value) or value.dtype.integer_range

    def has_one_use(self, value: Instruction) -> bool:
        """A guide to profit, never to correctness: uses that the walk has not reached may be missing."""
        return self._uses.get(value) == 1

    def part_at(self, concatenate: Instruction, position: int) -> tuple[Instruction, int]:
        """The operand of `concatenate` that holds `position`, and where it starts."""
        if concatenate not in self._part_starts:
            sizes = (part.dims[concatenate["dimension"]] for part in concatenate.operands)
            self._part_starts[concatenate] = list(accumulate(sizes, initial=0))
        starts = self._part_starts[concatenate]
        number = bisect_right(starts, position) - 1
        return concatenate.operands[number], starts[number]

    def keep(self, op: Instruction) -> Instruction:
        """Take `op`, whose operands are simplified, as it is."""
        self._values[op] = op
        return op

    def simplify(self, computation: Computation, bound: Mapping[Instruction, Instruction] | None = None) -> Computation:
        """`computation` simplified, with each parameter in `bound` read as the value given there."""
        values, uses = self._values, self._uses
        for parameter in computation.parameters:
            self.keep(parameter)
        empty = {p: ops.full(p.shape, 0) for p in computation.parameters if 0 in p.dims}
        values.update({p: self.value(value) for p, value in {**(bound or {}), **empty}.items()})
        self._effects = frozenset(computation.effects)
        counts = dict.fromkeys(computation.instructions, 0)
        for op in computation.instructions:
            for operand in op.operands:
                counts[operand] += 1
        for root in computation.roots:
            counts[root] += 1
        for op, count in counts.items():
            value = self.value(op)
            if type(value) is Instruction:
                uses[value] = uses.get(value, 0) + count
        roots = tuple(values[root] for root in computation.roots)
        effects = tuple(values[effect] for effect in computation.effects)
        if roots == computation.roots and effects == computation.effects:
            return computation
        return Computation(computation.name, computation.parameters, roots, effects)

    def inline(self, computation: Computation, arguments: Sequence[Instruction]) -> list[Instruction]:
        """The simplified results of a computation that has no effects."""
        roots = copied(computation.roots, dict(zip(computation.parameters, arguments, strict=True)))
        return [self.value(root) for root in roots]

    def value(self, root: Instruction) -> Any:
        """The simplified form of `root`."""
        values = self._values
        stack: list[tuple[Instruction, Any, Any]] = [(root, None, None)]
        while stack:
            op, key, outcome = stack[-1]
            if op in values:
                stack.pop()
                continue
            needs = op.operands if outcome is None else outcome
            try:
                ready = tuple([values[need] for need in needs])
            except KeyError:
                for need in reversed(needs):
                    if need not in values:
                        need.source = need.source or op.source
                        stack.append((need, None, None))
                continue
            stack.pop()
            if outcome is not None:
                values[op] = self._known[key] = ready[0] if len(op.shapes) == 1 else list(ready)
            elif op.opcode == "get_tuple_element" and type(ready[0]) is list:
                values[op] = ready[0][op["index"]]
            elif replaced := self._visit(op, ready):
                stack.append(replaced)
        return values[root]

    def _visit(self, op: Instruction, operands: tuple[Instruction, ...]) -> tuple[Instruction, Any, Any] | None:
        """Settle the value of `op`, or return the replacement that has to be simplified first."""
        current = op
        if op.opcode in _WITH_SCALAR_BODY:
            bodies = {name: self._body(v) for name, v in op.attributes.items() if isinstance(v, Computation)}
            current = op.replace(operands, None, **bodies)
        key = self._key(current, operands)
        if key in self._known:
            self._values[op] = self._known[key]
            return None
        if current.operands != operands:
            current = op.replace(operands)
        outcome: Outcome = None
        if op in self._effects:
            if op.opcode in _CONTROL_FLOW:
                callees = map_computations(op.attributes, lambda inner: self.nested().simplify(inner))
                current = current.replace(**callees)
        elif all(0 in shape.dims for shape in op.shapes) and not _is_empty_constant(current):
            outcome = [ops.full(shape, 0) for shape in op.shapes]
        else:
            for rule in self._rules[op.opcode]:
                if (outcome := rule(current, self)) is not None:
                    break
        if outcome is not None:
            return op, key, (outcome,) if isinstance(outcome, Instruction) else outcome
        if len(op.shapes) == 1 and (bounds := infer_range(current, self.range)):
            if bounds[0] == bounds[1] and ops.splat_value(current) is None:
                return op, key, (ops.full(op.shape, bounds[0]),)
            self.ranges[current] = bounds
        self._values[op] = self._values[current] = self._known[key] = current
        return None

    def _key(self, op: Instruction, operands: tuple[Instruction, ...]) -> Any:
        opcode = op.opcode
        if op in self._effects or opcode in ("parameter", "optimization_barrier"):
            return op
        if opcode in COMMUTATIVE:
            return opcode, frozenset(operands)
        if opcode == "constant":
            if op.shape.bytes > _MAX_HASHED_BYTES:
                return op["value"].array.ctypes.data, op.shape
            return op["value"].array.tobytes(), op.dtype, op.dims
        if opcode in _CONTROL_FLOW:
            return opcode, operands, _Callees(op)
        if len(op.shapes) != 1:
            return opcode, operands, op.shapes, frozenset(op.attributes.items())
        shape = op.shapes[0]
        return opcode, operands, shape.dtype, shape.dims, frozenset(op.attributes.items())

    def _body(self, body: Computation) -> Computation:
        """One simplified object for all equal scalar bodies, so that they compare by identity."""
        if body not in self._bodies:
            if body.key not in self._bodies:
                bare = rewrite(body, lambda op: op.operands if op.opcode == "optimization_barrier" else None)
                simplified = self.nested().simplify(bare)
                simplified = self._bodies.setdefault(simplified.key, simplified)
                self._bodies[body.key] = self._bodies[simplified] = simplified
            self._bodies[body] = self._bodies[body.key]
        return self._bodies[body]


class _Callees:
    """Compares what two instructions call. Digests are slow, so they are taken only when the operands match."""

    def __init__(self, op: Instruction) -> None:
        self.attributes = op.attributes

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: Any) -> bool:
        pairs = ((value, other.attributes.get(name)) for name, value in self.attributes.items())
        return self.attributes.keys() == other.attributes.keys() and all(
            attribute_key(ours) == attribute_key(theirs) for ours, theirs in pairs
        )


def _is_empty_constant(op: Instruction) -> bool:
    return op.opcode == "broadcast" and op.operands[0].opcode == "constant" and not op.operands[0].dims
