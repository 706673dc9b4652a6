"""The axes along which an op can be cut into tiles that need nothing of each other."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from hlo.ir import Instruction
from indexing.expr import Expr, RuntimeValue
from indexing.reads import identity_index, range_sizes, reads

OperandAxes = tuple[int | None, ...]  # for each operand: its axis that is read index for index, or None for all of it

_BATCHED_MATRICES = ("cholesky", "potrf", "getrf", "triangular_solve")
_found: WeakKeyDictionary[Instruction, dict[int, OperandAxes]] = WeakKeyDictionary()


def separable_axes(op: Instruction) -> dict[int, OperandAxes]:
    """For each such axis of the results, what a tile of it reads. Control flow has none."""
    if op not in _found:
        axes = _by_rule(op) if op.kind in ("elementwise", "source", "hero") else _by_maps(op)
        _found[op] = {d: found for d, found in axes.items() if op.dims[d] > 1}
    return _found[op]


def _by_maps(op: Instruction) -> dict[int, OperandAxes]:
    if (op.kind == "control" and op.opcode != "get_tuple_element") or op.opcode == "bitcast" or 0 in op.dims:
        return {}
    if op.opcode == "get_tuple_element":
        return {d: (d,) for d in range(op.shape.rank)}
    point = identity_index(op.dims)
    found = reads(op, point, identity_index(range_sizes(op), "r"))
    axes = {}
    for d, position in enumerate(point):
        if position.is_constant or any(_moves_with(c.expr, position) for read in found for c in read.conditions):
            continue
        operand_axes: list[int | None] = [None] * len(op.operands)
        for read in found:
            moving = [k for k, expr in enumerate(read.index) if _moves_with(expr, position)]
            if moving:
                k = operand_axes[read.number] = moving[0]
                if len(moving) > 1 or read.index[k] is not position or op.operands[read.number].dims[k] != op.dims[d]:
                    break
        else:
            axes[d] = tuple(operand_axes)
    return axes


def _moves_with(expr: Expr, position: Expr) -> bool:
    """An index that is looked up does not count: the array that holds it has a read of its own."""
    return any(position.atom in atom.variables for atom, _ in expr.terms if not isinstance(atom, RuntimeValue))


def _by_rule(op: Instruction) -> dict[int, OperandAxes]:
    rank, count = op.shape.rank, len(op.operands)
    if op.kind != "hero":
        return {d: (d,) * count for d in range(rank)}
    if op.opcode in _BATCHED_MATRICES or op.opcode == "top_k":
        return {d: (d,) * count for d in range(rank - (1 if op.opcode == "top_k" else 2))}
    if op.opcode in ("sort", "cumulative"):
        return {d: (d,) * count if op.opcode == "sort" else (d, None) for d in range(rank) if d != op["dimension"]}
    if op.opcode == "dft":
        results = (d for d in range(rank) if d != op["result_dimension"])
        return {d: (k,) * count for d, k in zip(results, (k for k in range(rank) if k != op["dimension"]), strict=True)}
    return _scatter(op) if op.opcode == "scatter" else {}


def _scatter(op: Instruction) -> dict[int, OperandAxes]:
    """Its batching axes, and those that every window covers."""
    count, updates = len(op.shapes), op.operands[-1]
    batch = [d for d in range(updates.shape.rank) if d not in op["update_window_dims"]]
    axes: dict[int, OperandAxes] = {}
    for d, k in zip(op["input_batching_dims"], op["scatter_indices_batching_dims"], strict=True):
        axes[d] = (*[d] * count, k, *[batch[k - (k > op["index_vector_dim"])]] * count)
    kept = (d for d in range(op.shape.rank) if d not in (*op["inserted_window_dims"], *op["input_batching_dims"]))
    for d, k in zip(kept, op["update_window_dims"], strict=True):
        if updates.dims[k] == op.dims[d] and d not in op["scatter_dims_to_operand_dims"]:
            axes[d] = (*[d] * count, None, *[k] * count)
    return axes
