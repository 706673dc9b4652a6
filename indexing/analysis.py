"""The indexing maps of single ops and of whole fusions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from hlo import ops
from hlo.dtypes import F32
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction
from hlo.shape import Shape
from indexing.expr import Division
from indexing.heroes import HERO_MAPS
from indexing.map import IndexingMap
from indexing.reads import identity_index, range_sizes, reads

OperandMaps = tuple[tuple[IndexingMap, ...], ...]

# Stacked diamonds of slices double the number of maps at each level. Past this, the analysis stops.
MAX_MAPS_PER_INSTRUCTION = 1024
_CALLS = ("fusion", "call")


def reshape_map(operand_dims: Sequence[int], result_dims: Sequence[int]) -> IndexingMap:
    """The output-to-input map of a reshape."""
    return _reshape_map(Shape(F32, tuple(operand_dims)), Shape(F32, tuple(result_dims)), "reshape")


def _reshape_map(operand: Shape, result: Shape, opcode: str) -> IndexingMap:
    op = Instruction(opcode, result, [ops.parameter(0, operand)])
    if operand.size != result.size:
        raise UnsupportedError(f"{operand} and {result} differ in their number of elements", op)
    return output_to_input(op)[0][0]


def output_to_input(op: Instruction, result: int = 0) -> OperandMaps:
    """For each operand, the maps from an index of that result to the operand's elements that it reads."""
    if op.opcode in HERO_MAPS:
        return tuple((found,) for found in HERO_MAPS[op.opcode](op))
    if op.opcode in _CALLS:
        inside = fusion_maps(op["body"], result)
        return tuple(inside.get(parameter, ()) for parameter in op["body"].parameters)
    if op.opcode == "optimization_barrier":
        identity = IndexingMap.identity(op.shapes[result].dims)
        return tuple((identity,) if number == result else () for number in range(len(op.operands)))
    sizes = range_sizes(op)
    maps: list[list[IndexingMap]] = [[] for _ in op.operands]
    for read in reads(op, identity_index(op.dims), identity_index(sizes, "s")):
        is_init = op.opcode in ("reduce", "reduce_window") and read.number >= len(op.shapes)
        maps[read.number].append(IndexingMap.of(op.dims, read.index, () if is_init else sizes, read.conditions))
    return tuple(map(tuple, maps))


def input_to_output(op: Instruction, operand: int, result: int = 0) -> tuple[IndexingMap, ...]:
    """The maps from an index of that operand to the result's elements that read it."""
    source = op.operands[operand]
    if op.opcode in ("reshape", "bitcast"):
        return (_reshape_map(op.shape, source.shape, op.opcode),)
    dims = op.dims if op.opcode == "get_tuple_element" else source.dims
    return tuple(found.inverse(dims) for found in output_to_input(op, result)[operand])


def propagate(computation: Computation, root: int = 0) -> Iterator[tuple[Instruction, Instruction, IndexingMap]]:
    """(user, operand, map from the root's index to the operand's) for each distinct map, users first."""
    start = computation.roots[root]
    # Each map is kept with the number of the result that it indexes.
    reached = {start: {(0, IndexingMap.identity(start.dims)): None}}
    for user in reversed(computation.instructions):
        own: dict[int, OperandMaps] = {}
        for result, outer in reached.pop(user, ()):
            steps: Iterable[tuple[Instruction, IndexingMap]]
            if user.kind in ("elementwise", "source") or user.opcode == "get_tuple_element":
                steps = ((operand, outer) for operand in user.operands)
            else:
                if result not in own:
                    own[result] = output_to_input(user, result)
                pairs = zip(user.operands, own[result], strict=True)
                composed = ((operand, outer.compose(inner)) for operand, maps in pairs for inner in maps)
                steps = ((operand, found) for operand, found in composed if not found.is_known_empty)
            selects = user.opcode == "get_tuple_element" and user.operands[0].opcode in _CALLS
            for operand, found in steps:
                known, key = reached.setdefault(operand, {}), (user["index"] if selects else 0, found)
                if key not in known:
                    if len(known) == MAX_MAPS_PER_INSTRUCTION:
                        raise UnsupportedError(f"it is read through more than {len(known)} indexing maps", operand)
                    known[key] = None
                    yield user, operand, found


def fusion_maps(computation: Computation, root: int = 0) -> dict[Instruction, tuple[IndexingMap, ...]]:
    """For each instruction that a root reads, the distinct maps from the root's index to its own."""
    start = computation.roots[root]
    maps = {start: [IndexingMap.identity(start.dims)]}
    for _, operand, found in propagate(computation, root):
        maps.setdefault(operand, []).append(found)
    return {instruction: tuple(found) for instruction, found in maps.items()}


def index_bits(instructions: Iterable[Instruction]) -> int:
    """32 if every offset, and every position that is computed on the way to one, fits in that many bits. Else 64."""
    for op in instructions:
        largest = max((shape.size for value in (op, *op.operands) for shape in value.shapes), default=0)
        if op.opcode in ("pad", "reduce_window", "convolution"):
            for read in reads(op, identity_index(op.dims), identity_index(range_sizes(op), "s")):
                exprs = [*read.index, *(condition.expr for condition in read.conditions)]
                exprs += [atom.dividend for expr in exprs for atom in expr.atoms() if isinstance(atom, Division)]
                largest = max([largest, *(max(expr.high, -expr.low) for expr in exprs)])
        if largest >= 1 << 31:
            return 64
    return 32
