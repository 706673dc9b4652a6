"""The proof that an output may be written into an input's buffer."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from emitters.ir.fusion import Fusion
from emitters.ir.schedule import Access, Compute, Opaque, Primitive, Schedule, forks, grid_of, nodes
from emitters.ir.statement import SINGLE_VECTOR, Statement
from emitters.ir.work import threads_in_group
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Index, Variable, of_atom, substitute
from indexing.reads import offset_in


def first_conflict(
    statements: Sequence[Statement], output: Instruction, source: Instruction, shape_of: Callable[[Instruction], Shape]
) -> Statement | None:
    """The first statement that reads `source` anywhere but at the one element of `output` that the same point writes.

    A point loads before it stores, and runs once. So with no such statement, no order of the points can matter.
    """
    for statement in statements:
        loaded = {offset_in(shape_of(source), index) for array, index in statement.accesses.loads if array is source}
        stored = (offset_in(shape_of(output), write.at) for write in statement.writes if output in write.targets)
        if loaded and (len(loaded) > 1 or loaded != set(stored)):
            return statement
    return None


def safe_aliases(schedule: Schedule, fusion: Fusion) -> tuple[tuple[int, int], ...]:
    """The (output, input) numbers that may share a buffer.

    The statement that writes all of the output must have no conflict, and no later one may read the input. Earlier
    ones may, within the tile of it that their own work group then overwrites.
    """
    found = [leaf for leaf, _ in nodes(schedule) if isinstance(leaf, Compute | Primitive | Opaque)]
    if len(found) == 1 and isinstance(core := found[0], Primitive) and core.reads_first:
        return tuple(
            (fusion.outputs.index(write.array), fusion.inputs.index(read.array))
            for write in core.writes
            for read in core.reads
            if read.array in fusion.inputs and _same_elements(read, write, fusion)
        )
    leaves: dict[Statement, Compute] = {}
    for leaf in found:
        if not isinstance(leaf, Compute):
            return ()
        leaves.setdefault(leaf.statement, leaf)
    statements, groups = list(leaves), forks(schedule)
    if len(groups) != 1 or (len(leaves) > 1 and threads_in_group(schedule)):  # a thread may be a statement ahead
        return ()
    tiles = [loop.variable for loop in grid_of(groups[0]) if loop.count > 1]

    def is_safe(output: Instruction, source: Instruction) -> bool:
        last = next((n for n, each in enumerate(statements) if output in each.targets), 0)
        writer = statements[last]
        if writer.size != output.shape.size or first_conflict(statements[last:], output, source, fusion.stored_shape):
            return False
        earlier = [
            (leaves[each], i) for each in statements[:last] for array, i in each.accesses.loads if array is source
        ]
        if not earlier:
            return True
        at = next(_placed(leaves[writer], write.at) for write in writer.writes if output in write.targets)
        alike = fusion.stored_shape(output) == fusion.stored_shape(source)
        return alike and all(_same_tile(at, _placed(*load), tile) for load in earlier for tile in tiles)

    return tuple(
        (number, place)
        for number, output in enumerate(fusion.outputs)
        for place, source in enumerate(fusion.inputs)
        if (source.dtype, source.shape.size) == (output.dtype, output.shape.size)
        and output.shape.size > SINGLE_VECTOR  # less would save a register at most
        and is_safe(output, source)
    )


def _same_elements(read: Access, write: Access, fusion: Fusion) -> bool:
    alike = fusion.stored_shape(read.array) == fusion.stored_shape(write.array)
    return alike and (read.index, read.where) == (write.index, write.where)


def _placed(leaf: Compute, index: Index) -> Index:
    return substitute(index, leaf.statement.variables_at(leaf.point, leaf.ranges))


def _same_tile(first: Index, second: Index, tile: Variable) -> bool:
    """Whether along some dimension both stay within the run of positions that belongs to this value of `tile`."""
    return any(
        (size := a.coefficient(tile)) > 0 and all((e - of_atom(tile) * size) // size is ZERO for e in (a, b))
        for a, b in zip(first, second, strict=True)
    )
