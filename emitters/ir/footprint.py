"""The loads and stores of one work group, with the values that each variable takes in it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Allocate, Compute, Loop, Path, Role, grid_of, group_count, loops_of, nodes
from emitters.ir.statement import Statement
from emitters.ir.windows import Span, TileAccess, tile_number
from hlo.ir import Instruction
from indexing.expr import Expr, Index, Variable, linear_sum, of_atom, variable
from indexing.reads import delinearize, offset_in

_LEAST_WEIGHT = 0.5  # an array that fewer of the points read is left out


def group_accesses(groups: Loop, fusion: Fusion) -> dict[Statement, list[TileAccess]]:
    """Of the arrays that outlive a group. An array that the group writes and then reads back counts as written.

    Where one statement's rare loads are left out, no other's access of that array is certain, so it is never staged.
    """
    grid = grid_of(groups)
    numbers = delinearize(tile_number(group_count(groups)), [each.count for each in grid])
    positions = dict(zip((each.variable for each in grid), numbers, strict=True))
    local = {node.array for node, _ in nodes(groups.body) if isinstance(node, Allocate)}
    found: dict[Statement, list[TileAccess]] = {}
    written: dict[Instruction, list[TileAccess]] = {}
    incomplete: set[Instruction] = set()
    for leaf, path in nodes(grid[-1].body):
        if not isinstance(leaf, Compute) or leaf.statement in found:  # the other pieces of a loop have the same spans
            continue
        statement, (values, spans) = leaf.statement, _spans(leaf, path, positions)
        loads, own = statement.accesses.loads, found.setdefault(leaf.statement, [])
        rare = {array for (array, _), weight in loads.items() if weight < _LEAST_WEIGHT}
        incomplete |= rare - written.keys()
        for array, index in loads:
            if array in written and not _inside(index, array.dims):
                written[array][:] = [
                    each._replace(certain=False) if each.array is array else each for each in written[array]
                ]
            elif array in statement.stored and array not in (*written, *local, *rare):
                own.append(access_of(fusion, array, index, spans, False, values))
        for write in statement.writes:
            for target in (target for target in write.targets if target not in local):
                own.append(access_of(fusion, target, write.at, spans, True, values))
                written[target] = own
    return {
        statement: [each._replace(certain=False) if each.array in incomplete else each for each in own]
        for statement, own in found.items()
    }


def _spans(
    leaf: Compute, path: Path, positions: Mapping[Variable, Expr]
) -> tuple[dict[Variable, Expr], dict[Variable, Span]]:
    """The statement's variables in terms of variables that have spans."""
    spans = {own: Span(number, 1, own.high + 1) for own, number in positions.items()}
    for loop in loops_of(path, *Role):
        start = loop.start.substitute({own: span.start for own, span in spans.items()})
        extent = loop.count + sum(loop.start.coefficient(own) * (span.extent - 1) for own, span in spans.items())
        spans[loop.variable] = Span(start, min(extent, loop.variable.high + 1), loop.variable.high + 1)
    values = leaf.statement.variables_at(leaf.point, leaf.ranges)
    for own, expr in values.items():
        origin = linear_sum((of_atom(atom), scale) for atom, scale in expr.terms if atom in positions)
        divided = not all(isinstance(atom, Variable) for atom, _ in expr.terms)
        if origin.terms or (divided and all(spans[each].start.is_constant for each in expr.variables)):
            values[own] = variable(f"all of {own}", 0, own.high)  # a tile along the statement's own axis
            span = Span(origin.substitute(positions), (expr - origin).high + 1, own.high + 1)
            spans |= dict.fromkeys(values[own].variables, span)
    return values, spans


def access_of(
    fusion: Fusion,
    array: Instruction,
    index: Index,
    spans: Mapping[Variable, Span],
    written: bool,
    values: Mapping[Variable, Expr] | None = None,
) -> TileAccess:
    shape = fusion.stored_shape(array)
    offset = offset_in(shape, index).substitute(values or {})
    return TileAccess(array, shape, offset, spans, written, _inside(index, shape.dims))


def _inside(index: Index, dims: Sequence[int]) -> bool:
    return all(expr.low >= 0 and expr.high < size for expr, size in zip(index, dims, strict=True))
