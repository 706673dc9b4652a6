"""Very many statements that fill one array, in functions of a few each."""

from __future__ import annotations

from collections.abc import Sequence

from emitters.cpu.nest.schedule import plan_nest
from emitters.ir.backend import Backend
from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Function, Loop, Role, Schedule, Where
from emitters.ir.statement import Statement
from indexing.expr import ZERO, of_atom, variable_atom

MOST_NESTS = 16  # in one function
_BAND_BYTES = 128 << 10  # of the result: it stays in the L2 cache while each statement adds its columns
_ENOUGH_PARTS = 8


def in_functions(fusion: Fusion, statements: Sequence[Statement], backend: Backend) -> Schedule:
    """A work group takes a band of rows through all the functions if it can, and otherwise one function."""
    first, result = statements[0], statements[0].targets[0]
    outer = next((d for d, size in enumerate(result.dims) if size > 1), 0)
    banded = result.shape.bytes > _BAND_BYTES and all(each.dims[outer] == result.dims[outer] for each in statements)
    wanted = _ENOUGH_PARTS if banded else max(_ENOUGH_PARTS, result.shape.bytes // _BAND_BYTES)
    step = min(MOST_NESTS, -(-len(statements) // wanted))
    parts = [statements[start : start + step] for start in range(0, len(statements), step)]
    most = max(1, first.dims[outer] * _BAND_BYTES // max(1, result.shape.bytes))
    rows = next(rows for rows in range(most, 0, -1) if first.dims[outer] % rows == 0)
    group = variable_atom("band" if banded else "part", 0, (first.dims[outer] // rows if banded else len(parts)) - 1)

    def nest(statement: Statement) -> Schedule:
        origin, dims = [ZERO] * len(statement.dims), list(statement.dims)
        if banded:
            origin[outer], dims[outer] = of_atom(group) * rows, rows
        found = plan_nest(statement, fusion.stored_shape, backend, part=(tuple(origin), tuple(dims)))
        return found.in_order() if found else ()

    body: list[Function | Where] = []
    for number, part in enumerate(parts):
        function = Function(f"part{number}", group, tuple(node for statement in part for node in nest(statement)))
        body.append(function if banded else Where(group, of_atom(group), range(number, number + 1), (function,)))
    return (Loop(group, Role.GROUP, group.high + 1, tuple(body), uneven=not banded),)
