"""Layouts for arrays of short records, such as [N,3].

Where the fields of a record are used one by one, the array is stored field by field, so that vectors run along the
long axis with no shuffles.
"""

from __future__ import annotations

from collections.abc import Container

from emitters.ir.statement import stage_loads
from fusion.planning.graph import Graph
from fusion.planning.merging import is_plain_stage
from hlo import ops
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite
from indexing.expr import RuntimeValue
from indexing.reads import identity_index

_MOST_FIELDS = 12
_LEAST_RECORDS = 256
_ROW_WISE = (
    "dynamic_slice",
    "dynamic_update_slice",
    "gather",
    "scatter",
    "convolution",
    "custom_call",
    "while",
    "case",
)


def _has_records(value: Instruction) -> bool:
    dims = value.dims
    return (
        len(dims) > 1
        and 1 < dims[-1] <= _MOST_FIELDS
        and dims[-1] != 8
        and value.shape.size >= _LEAST_RECORDS * dims[-1]
    )


def choose_layouts(graph: Graph, roots: Container[Instruction]) -> dict[Instruction, tuple[int, ...]]:
    """A layout for each stored value that is better off field by field, and that only loop nests touch."""
    stages = [stage for node in graph.nodes for stage in node.stages]
    free = {r for stage in stages if is_plain_stage(stage) for r in stage.results if _has_records(r) and r not in roots}
    for node in graph.nodes:
        if node.control is not None or not all(map(is_plain_stage, node.stages)):
            free.difference_update(node.reads, node.defines)
    wanted, ties = set(), []
    for stage in stages if free else ():
        ties += [(a, b) for a in stage.results for b in stage.results]
        field = identity_index(stage.hero.dims)[-1:]
        for array, index in stage_loads(stage) if not free.isdisjoint(stage.inputs) else ():
            if array in free and any(isinstance(atom, RuntimeValue) for expr in index[:-1] for atom in expr.atoms()):
                free.remove(array)  # whole records are looked up
            elif array in free and index[-1:] == field and array.dims[-1] == stage.hero.dims[-1]:
                ties += [pair for result in stage.results for pair in ((array, result), (result, array))]
            elif (
                array in free
                and len(index[-1].variables) <= 1
                and not any(e.variables & index[-1].variables for e in index[:-1])
            ):
                wanted.add(array)
    chosen = wanted & free
    while more := {b for a, b in ties if a in chosen and b in free} - chosen:
        chosen |= more
    return {value: (*reversed(range(value.shape.rank - 1)), value.shape.rank - 1) for value in chosen}


def transpose_narrow_carries(computation: Computation) -> Computation:
    """Let a loop carry such an array transposed. The transposes fuse into whatever is next to them."""

    def rule(loop: Instruction) -> list[Instruction] | None:
        if loop.opcode != "while":
            return None
        chosen = {n for n, parameter in enumerate(loop["body"].parameters) if _used_by_field(parameter, loop["body"])}
        if not chosen:
            return None
        operands = [_fields_first(value) if n in chosen else value for n, value in enumerate(loop.operands)]
        inner = {"condition": _carrying(loop["condition"], chosen, ()), "body": _carrying(loop["body"], chosen, chosen)}
        results = ops.results(loop.replace(operands, [operand.shape for operand in operands], **inner))
        return [_fields_last(value) if n in chosen else value for n, value in enumerate(results)]

    has_loop = any(op.opcode == "while" for op in computation.instructions)
    return rewrite(computation, rule) if has_loop else computation


def _used_by_field(carry: Instruction, body: Computation) -> bool:
    if not _has_records(carry) or body.roots[carry["number"]].opcode in _ROW_WISE:
        return False
    last, found = carry.shape.rank - 1, False
    seen, stack = {carry}, [carry]
    while stack:
        for user in body.users[stack.pop()]:
            if user.opcode == "dynamic_slice" and user.shape.size == carry.dims[last]:
                continue  # one record costs nothing in either layout
            if user.opcode in _ROW_WISE and (user.opcode != "gather" or user["start_index_map"] != (last,)):
                return False
            found |= user.opcode == "reduce" and user["dimensions"] == (last,)
            found |= user.opcode == "slice" and user.dims[last] == 1
            if user.kind == "elementwise" and user not in seen:
                seen.add(user)
                stack.append(user)
    return found


def _fields_first(value: Instruction) -> Instruction:
    return ops.transpose(value, (value.shape.rank - 1, *range(value.shape.rank - 1)))


def _fields_last(value: Instruction) -> Instruction:
    return ops.transpose(value, (*range(1, value.shape.rank), 0))


def _carrying(computation: Computation, parameters: Container[int], roots: Container[int]) -> Computation:
    """`computation` with those parameters and roots transposed."""
    new: dict[Instruction, Instruction] = {}
    fresh = []
    for number, old in enumerate(computation.parameters):
        fresh.append(old.replace(shapes=_fields_first(old).shape) if number in parameters else old)
        new[old] = _fields_last(fresh[-1]) if number in parameters else old
    for op in computation.instructions[len(fresh) :]:
        new[op] = op.replace(new[operand] for operand in op.operands)

    def root(number: int, old: Instruction) -> Instruction:
        if number not in roots:
            return new[old]
        return (
            fresh[old["number"]]
            if old.opcode == "parameter" and old["number"] in parameters
            else _fields_first(new[old])
        )

    results = tuple(root(number, old) for number, old in enumerate(computation.roots))
    return Computation(computation.name, tuple(fresh), results, tuple(new[effect] for effect in computation.effects))
