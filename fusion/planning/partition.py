"""Deciding which values are stored. Everything else is computed in registers by each stage that needs it.

The walk runs from the roots up, so each value knows the stages and indices that ask for it. It is stored when
computing it for all of them would cost more than one store and their loads. Costs are vector instructions for each
element, and are estimates.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterable
from dataclasses import dataclass

from emitters.heroes.dynamic_update_slice import conflicts
from emitters.ir.accesses import op_cost, read_share
from emitters.ir.fusion import Stage, producer
from emitters.ir.hero import is_wide_concatenate
from emitters.ir.reductions import folds
from emitters.ir.statement import SINGLE_VECTOR
from emitters.values.evaluator import range_points
from fusion.planning.heroes import OperandUse, has_own_emitter, operand_use, updated_operands
from hlo.ir import Computation, Instruction, post_order
from indexing.expr import Index
from indexing.reads import identity_index, live_reads, range_sizes

EMBEDDED_CONSTANT = 128  # a constant of at most this many elements is part of its kernels
_LANES = 8
_LOAD, _STORE = 4, 8
_STAGE = 12 * _LANES  # the fixed cost of one more stage, which stands for its compile time too
_MOST_INDICES = 32  # that one stage may compute a value at
_MOST_BRANCHES = 3  # pads and concatenates nested in one large stage
_LONGEST_EPILOGUE = 4
_HOISTED = 16  # work up to this is cheap enough to do with scalars in an outer loop
_LONGEST_STAGE = 500  # instructions in a chain; LLVM's time grows faster than the length of a block


@dataclass
class _Demand:
    """How one stage asks for a value at one index."""

    count: float  # elements evaluated
    branches: int = 0  # pads and concatenates on the way
    wasted: float = 0  # cost already spent on computing things twice, on the way from the stage's results
    depth: int = 0


_Demands = dict[tuple[Instruction, Index], _Demand]


def is_given(op: Instruction) -> bool:
    """Whether a value has a buffer that no stage writes."""
    source = producer(op)
    if source.opcode == "constant":
        return op.shape.size > EMBEDDED_CONSTANT
    return source.opcode == "parameter" or (source.kind == "control" and source.opcode != "get_tuple_element")


def is_in_place(op: Instruction) -> bool:
    """Whether an op is given its operand's buffer. An update of a computed value that is one vector is a select."""
    if op.opcode == "dynamic_update_slice":
        return op.shape.size > SINGLE_VECTOR or op.operands[0].opcode == "parameter"
    return bool(updated_operands(op))


def partition(computation: Computation, in_place: Container[Instruction]) -> list[Stage]:
    """One stage for each value that is stored, producers first. The ops `in_place` update their operands' buffers."""
    forced = _forced(computation, in_place)
    chain = _chain_costs(computation, forced)
    stored: set[Instruction] = set()
    demands: dict[Instruction, _Demands] = {op: {} for op in computation.instructions}
    for op in reversed(computation.instructions):
        asked = demands.pop(op)
        if is_given(op):
            stored.add(op)
        elif op.opcode == "constant":
            continue
        elif op in forced or (len(op.shapes) == 1 and _worth_storing(op, asked, chain[op])):
            stored.add(op)
            if op.opcode != "get_tuple_element":
                _seed(op, demands, op in in_place)
            else:
                stored.add(op.operands[0])
                forced.add(op.operands[0])
        else:
            _pass_on(op, asked, demands)
    _protect_updates(computation, stored, in_place)
    return make_stages(computation, stored)


def make_stages(computation: Computation, stored: set[Instruction]) -> list[Stage]:
    stages = []
    values = {op for op in stored if len(op.shapes) == 1}
    for op in computation.instructions:
        if op in stored and not is_given(op) and op.opcode != "get_tuple_element":
            results = (op,) if op in values else tuple(user for user in computation.users[op] if user in values)
            stages.append(Stage(results, _inputs(op.operands, values)))
    return stages


def _inputs(operands: Iterable[Instruction], stored: Container[Instruction]) -> tuple[Instruction, ...]:
    return tuple(op for op in post_order(operands, stored) if op in stored)


def _forced(computation: Computation, in_place: Container[Instruction]) -> set[Instruction]:
    """The values that are stored whatever that costs."""
    forced, users = set(computation.roots), computation.users
    for op in computation.instructions:
        if op.kind == "control" and op.opcode != "get_tuple_element":
            forced.update(op.operands)
        elif folds(op) or op in in_place or has_own_emitter(op):
            forced.update([op] if len(op.shapes) == 1 else [op, *users[op]])
            forced.update(o for n, o in enumerate(op.operands) if operand_use(op, n) is OperandUse.STORED)
        elif is_wide_concatenate(op):
            forced.add(_end_of_epilogue(op, computation))
        if op in in_place:
            for target in updated_operands(op):  # read the old value now, so that the buffer is free to change
                reads = (user for user in users[target] if _is_small_read(user, target))
                forced.update(read for read in reads if not _only_rewritten(read, op, computation))
    return forced


def _end_of_epilogue(op: Instruction, computation: Computation) -> Instruction:
    """The last of the cheap elementwise ops that follow a hero. Its emitter repeats them for each operand."""
    for _ in range(_LONGEST_EPILOGUE):
        if op in computation.roots or len(computation.users[op]) != 1:
            break
        (user,) = computation.users[op]
        plain = all(other is op or other.opcode in ("broadcast", "parameter") for other in user.operands)
        if user.kind != "elementwise" or op_cost(user) > _HOISTED or not plain:
            break
        op = user
    return op


def _is_small_read(user: Instruction, array: Instruction) -> bool:
    slicing = user.opcode in ("slice", "dynamic_slice", "gather") and user.operands[0] is array
    return slicing and 2 * user.shape.size <= array.shape.size


def _only_rewritten(read: Instruction, update: Instruction, computation: Computation) -> bool:
    """Whether `read` takes the very window that `update` writes, and serves nothing but that update."""
    if (read.opcode, update.opcode) != ("dynamic_slice", "dynamic_update_slice") or read.operands[
        1:
    ] != update.operands[2:]:
        return False
    seen, stack = {update}, [read]
    while stack:
        op = stack.pop()
        if op not in seen:
            if op in computation.roots or (op is not read and op.kind != "elementwise"):
                return False
            seen.add(op)
            stack.extend(computation.users[op])
    return True


def _protect_updates(computation: Computation, stored: set[Instruction], in_place: Container[Instruction]) -> None:
    """Store an update first if computing it on the fly would read what the op overwrites."""
    for op in computation.instructions:
        if op in in_place:
            targets = updated_operands(op)
            for operand in op.operands[len(targets) :]:
                reads_target = operand not in stored and not set(targets).isdisjoint(_inputs([operand], stored))
                if reads_target and (op.opcode != "dynamic_update_slice" or conflicts(op, stored)):
                    stored.update((operand, producer(operand)))


def _chain_costs(computation: Computation, forced: Container[Instruction]) -> dict[Instruction, float]:
    """The cost of one element of each value, with the loads and the producers that only it needs."""
    costs: dict[Instruction, float] = {}
    for op in computation.instructions:
        if not op.shapes:  # it runs only for its effects
            continue
        cost = float(op_cost(op))
        if op.opcode in ("pad", "concatenate"):
            cost = 0 if op.shape.size > SINGLE_VECTOR else len(op.operands)
        elif op.opcode == "transpose":
            cost = 2
        for operand in dict.fromkeys(op.operands):
            if "broadcast" in (op.opcode, operand.opcode) or operand.opcode == "constant":
                continue  # read from a smaller array, which the cache or a register holds
            own = len(computation.users[operand]) == 1 and operand not in forced and not is_given(operand)
            share = min(1.0, operand.shape.size / max(1, op.shape.size))
            cost += share * (costs[operand] if own else _LOAD if operand.shape.size > SINGLE_VECTOR else 1)
        costs[op] = cost * math.prod(range_sizes(op))
    return costs


def _worth_storing(op: Instruction, asked: _Demands, chain: float) -> bool:
    if op.opcode in ("broadcast", "iota") or not asked:
        return False
    size, demands = max(op.shape.size, _LANES), asked.values()
    if len(asked) > _MOST_INDICES * len({stage for stage, _ in asked}) * (1 if chain > _LOAD else 4):
        return True
    if max(d.depth for d in demands) > _LONGEST_STAGE:
        return True
    if (
        op.opcode in ("pad", "concatenate")
        and size > SINGLE_VECTOR
        and max(d.branches for d in demands) >= _MOST_BRANCHES
    ):
        return True
    hoisted = chain <= _HOISTED
    evaluated = sum(max(d.count, _LANES) if not hoisted else _evaluations(index, d) for (_, index), d in asked.items())
    load, store = (_LOAD, _STORE) if size > SINGLE_VECTOR else (1, 1)
    inline = evaluated * chain + (max(d.wasted for d in demands) if evaluated > size else 0)
    return inline > size * (chain + store) + evaluated * load + _STAGE


def _evaluations(index: Index, demand: _Demand) -> float:
    """Elements evaluated, given that a value which no inner loop changes is computed outside that loop."""
    return max(_LANES, demand.count if any(expr.terms for expr in index) else 0)


def _seed(op: Instruction, demands: dict[Instruction, _Demands], in_place: bool) -> None:
    """Record what the stage of `op` asks of its operands."""
    if in_place or has_own_emitter(op):
        for number, operand in enumerate(op.operands):
            reuse = 4 if operand_use(op, number) is OperandUse.CHEAP else 1
            demands[operand][op, identity_index(operand.dims, f"o{number}_")] = _Demand(reuse * operand.shape.size)
    elif folds(op):
        ranges = range_sizes(op)
        for read in live_reads(op, identity_index(op.dims), identity_index(ranges, "r")):
            demands[op.operands[read.number]][op, read.index] = _Demand(op.shape.size * math.prod(ranges))
    else:
        _pass_on(op, {(op, identity_index(op.dims)): _Demand(op.shape.size)}, demands)


def _pass_on(op: Instruction, asked: _Demands, demands: dict[Instruction, _Demands]) -> None:
    """Turn the demands on a value that is computed in registers into demands on its operands."""
    if not op.operands:
        return
    evaluated = sum(max(demand.count, _LANES) for demand in asked.values())
    waste = (
        max(0, evaluated - max(op.shape.size, _LANES)) * op_cost(op)
        if op.kind == "elementwise" and len(asked) > 1
        else 0
    )
    points = range_points(op) if op.kind == "reduction" else [()]
    for (stage, index), demand in asked.items():
        for read in (read for point in points for read in live_reads(op, index, point)):
            operand = op.operands[read.number]
            if operand.opcode in ("parameter", "constant"):
                continue
            count = demand.count * read_share(op, read)
            if op.opcode == "broadcast" and op.shape.rank and op.dims[-1] >= _LANES and index[-1] not in read.index:
                count = min(count, count * _LANES / op.dims[-1])  # hoisted out of the inner loop, as a scalar
            new = _Demand(count, demand.branches + bool(read.conditions), demand.wasted + waste, demand.depth + 1)
            old = demands[operand].setdefault((stage, read.index), new)
            if old is not new:
                old.count, old.branches = max(old.count, new.count), max(old.branches, new.branches)
                old.wasted, old.depth = max(old.wasted, new.wasted), max(old.depth, new.depth)
