"""Rules for while, case and fusion. Carries and arguments that they leave unused are dead code for a later pass."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from hlo import ops
from hlo.ir import Computation, Instruction
from hlo.passes.simplify.fold import MAX_FOLDED_ELEMENTS
from hlo.passes.simplify.graph import Outcome, RuleTable, ValueGraph
from hlo.passes.simplify.induction import Induction, analyze_induction
from hlo.passes.simplify.movement import same_splat

# Estimates, with room for the five trips of about 40 ops in JAX's threefry.
_MAX_UNROLLED_TRIPS = 16
_MAX_UNROLLED_OPS = 400
_MAX_ROUNDS = 3  # of simplifying a body and finding more invariants in it


def _while(op: Instruction, graph: ValueGraph) -> Outcome:
    count = len(op.shapes)
    forwarded: dict[int, Instruction | int] = {}  # results that are an operand, or the same as another result
    for attempt in range(_MAX_ROUNDS):
        induction = analyze_induction(op, graph.range)
        if _worth_unrolling(op["body"], induction.trips):
            results = list(op.operands)
            for _ in range(induction.trips or 0):
                results = graph.inline(op["body"], results)
            break
        invariant, duplicates = _classify_carries(op, induction, forwarded)
        if attempt and not invariant and not duplicates:
            results = ops.results(graph.keep(op))
            break
        forwarded |= {carry: op.operands[carry] for carry in invariant} | duplicates
        op = _simplify_loop(op, graph, induction, invariant, duplicates)
        if ops.splat_value(op["condition"].roots[0]) == 0:
            results = list(op.operands)
            break
    else:
        results = ops.results(graph.keep(op))
    for carry, source in sorted(forwarded.items()):
        results[carry] = results[source] if isinstance(source, int) else source
    return results[:count]


def _worth_unrolling(body: Computation, trips: int | None) -> bool:
    """Unrolling pays when the trips fuse into one kernel. It would only repeat the kernels of heavier ops."""
    if trips is None or trips > _MAX_UNROLLED_TRIPS:
        return False
    if trips <= 1:
        return True
    size = 0
    for op in body.instructions:
        if op.kind == "source" or op.opcode in ("broadcast", "reshape"):
            continue
        if op.kind != "elementwise":
            small = all(value.shape.size <= MAX_FOLDED_ELEMENTS for value in (op, *op.operands) if value.shapes)
            if op.kind != "movement" or not small:
                return False
        size += 1
    return size * trips <= _MAX_UNROLLED_OPS


def _classify_carries(
    loop: Instruction, induction: Induction, settled: dict[int, Instruction | int]
) -> tuple[list[int], dict[int, int]]:
    """The carries that never change, and for each that always equals an earlier one, that one."""
    body, invariant, duplicates = loop["body"], [], {}
    first: dict[tuple[Instruction, Instruction | int], int] = {}
    for carry, (init, parameter, root) in enumerate(zip(loop.operands, body.parameters, body.roots, strict=True)):
        if carry in settled:
            continue
        unchanged = root is parameter or same_splat(root, init)
        twin = first.setdefault((init, 0 if unchanged else induction.steps.get(carry, root)), carry)
        if twin != carry:
            duplicates[carry] = twin
        elif unchanged:
            invariant.append(carry)
    return invariant, duplicates


def _simplify_loop(
    loop: Instruction, graph: ValueGraph, induction: Induction, invariant: list[int], duplicates: dict[int, int]
) -> Instruction:
    body = loop["body"]
    sunk = {carry: loop.operands[carry] for carry in invariant if _is_rebuilt_inside(loop.operands[carry])}
    extra = _sources(list(sunk.values()))
    operands = [*loop.operands, *extra]
    fixed = {n for n, (p, root) in enumerate(zip(body.parameters, body.roots, strict=True)) if p is root}
    fixed.update(invariant, range(len(loop.operands), len(operands)))
    ranges = {n: graph.ranges[operands[n]] for n in fixed if operands[n] in graph.ranges}

    condition = _specialize(loop["condition"], graph, sunk, extra, duplicates, ranges)
    body = _specialize(body, graph, sunk, extra, duplicates, ranges | induction.ranges)
    roots = [p if n in fixed or n in duplicates else body.roots[n] for n, p in enumerate(body.parameters)]
    if tuple(roots) != body.roots:
        body = replace(body, roots=tuple(roots))
    return loop.replace(operands, [operand.shape for operand in operands], condition=condition, body=body)


def _is_rebuilt_inside(value: Instruction) -> bool:
    """Whether a callee does better to make `value` itself than to read it from memory."""
    source = value.operands[0] if value.opcode == "reshape" else value
    return source.opcode in ("constant", "iota") or value.opcode == "broadcast"


def _sources(values: Sequence[Instruction]) -> list[Instruction]:
    """The values that a called computation must be passed in order to recompute `values`."""
    sources = (operand for value in values for operand in value.operands)
    return list(dict.fromkeys(source for source in sources if source.opcode not in ("constant", "iota")))


def _specialize(
    callee: Computation,
    graph: ValueGraph,
    sunk: dict[int, Instruction],
    extra: Sequence[Instruction],
    duplicates: dict[int, int],
    ranges: dict[int, tuple[int, int]],
) -> Computation:
    """`callee` simplified with what its caller knows about each argument, and with `extra` as further parameters."""
    added = {value: ops.parameter(len(callee.parameters) + n, value.shape) for n, value in enumerate(extra)}
    parameters = (*callee.parameters, *added.values())
    bound = {
        parameters[n]: value.replace([added.get(operand) or operand.replace() for operand in value.operands])
        for n, value in sunk.items()
    }
    bound |= {parameters[n]: bound.get(parameters[twin], parameters[twin]) for n, twin in duplicates.items()}
    inner = graph.nested()
    inner.ranges.update({parameters[n]: bounds for n, bounds in ranges.items()})
    return inner.simplify(replace(callee, parameters=parameters) if added else callee, bound)


def _case(op: Instruction, graph: ValueGraph) -> Outcome:
    index, *arguments = op.operands
    branches = op["branches"]
    known = ops.splat_value(index)
    if known is not None or len(branches) == 1:
        return graph.inline(branches[int(known) if known is not None and 0 <= known < len(branches) else -1], arguments)
    first: dict[Instruction, int] = {}
    duplicates = {n: first[value] for n, value in enumerate(arguments) if first.setdefault(value, n) != n}
    sunk = {n: value for value, n in first.items() if _is_rebuilt_inside(value)}
    extra = _sources(list(sunk.values()))
    arguments += extra
    ranges = {n: graph.ranges[value] for n, value in enumerate(arguments) if value in graph.ranges}
    branches = tuple(_specialize(branch, graph, sunk, extra, duplicates, ranges) for branch in branches)
    results = ops.results(graph.keep(op.replace([index, *arguments], branches=branches)))
    for n, roots in enumerate(zip(*(branch.roots for branch in branches), strict=True)):
        if all(root.opcode == "parameter" and root["number"] == roots[0]["number"] for root in roots):
            results[n] = arguments[roots[0]["number"]]
        elif all(same_splat(root, roots[0]) for root in roots):
            results[n] = ops.full(roots[0].shape, ops.splat_value(roots[0]))
    return results


def _fusion(op: Instruction, graph: ValueGraph) -> Outcome:
    return ops.results(graph.keep(op.replace(body=graph.nested().simplify(op["body"]))))


RULES: RuleTable = [("while", _while), ("case", _case), ("fusion", _fusion)]
