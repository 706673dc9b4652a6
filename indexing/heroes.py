"""Output-to-input maps of the ops that are not computed element by element.

Each map covers every element that a result element may depend on. Which of them it does depend on is up to the data.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from hlo.ir import Instruction
from indexing.expr import Constraint, Expr, variable
from indexing.map import IndexingMap
from indexing.reads import identity_index


class _Ranges:
    """Hands out range variables."""

    def __init__(self) -> None:
        self.sizes: list[int] = []

    def over(self, size: int) -> Expr:
        self.sizes.append(size)
        return variable(f"s{len(self.sizes) - 1}", 0, size - 1)


def _whole_axes(op: Instruction, operand: Instruction, axes: Iterable[int]) -> IndexingMap:
    """All of `axes`, and the result's own position along the others."""
    index, ranges, whole = identity_index(op.dims), _Ranges(), {d % operand.shape.rank for d in axes}
    results = tuple(ranges.over(size) if d in whole else index[d] for d, size in enumerate(operand.dims))
    return IndexingMap.of(op.dims, results, ranges.sizes)


def _along(axes: Callable[[Instruction], Iterable[int]]) -> Callable[[Instruction], list[IndexingMap]]:
    return lambda op: [_whole_axes(op, operand, axes(op)) for operand in op.operands]


def _cumulative(op: Instruction) -> list[IndexingMap]:
    axis, index, ranges = op["dimension"], identity_index(op.dims), _Ranges()
    other = ranges.over(op.dims[axis])
    behind = Constraint(other - index[axis] if op["reverse"] else index[axis] - other, 0, op.dims[axis] - 1)
    results = (*index[:axis], other, *index[axis + 1 :])
    return [IndexingMap.of(op.dims, results, ranges.sizes, [behind]), IndexingMap.of(op.dims, ())]


def _triangular_solve(op: Instruction) -> list[IndexingMap]:
    parts, solved = len(op.operands) // 2, -2 if op["left_side"] else -1
    return [_whole_axes(op, operand, (-2, -1) if n < parts else (solved,)) for n, operand in enumerate(op.operands)]


def _scatter(op: Instruction) -> list[IndexingMap]:
    count, index, vector_dim = len(op.shapes), identity_index(op.dims), op["index_vector_dim"]
    indices, update = op.operands[count], op.operands[-1]
    batching = dict(zip(op["scatter_indices_batching_dims"], op["input_batching_dims"], strict=True))
    ranges = _Ranges()
    vectors = tuple(index[batching[d]] if d in batching else ranges.over(size) for d, size in enumerate(indices.dims))
    batch = iter(expr for d, expr in enumerate(vectors) if d != vector_dim)
    dropped = (*op["inserted_window_dims"], *op["input_batching_dims"])
    window_axes = iter(d for d in range(op.shape.rank) if d not in dropped)
    position, constraints = [], []
    for d, size in enumerate(update.dims):
        if d not in op["update_window_dims"]:
            position.append(next(batch))
        elif (axis := next(window_axes)) in op["scatter_dims_to_operand_dims"]:
            position.append(ranges.over(size))
            constraints.append(Constraint(index[axis] - position[-1], 0, op.dims[axis] - size))
        else:
            position.append(index[axis])
            constraints.append(Constraint(index[axis], 0, size - 1))
    # Updates are read even when the index vectors are empty, which an unused empty range would deny.
    sizes = [max(size, 1) for size in ranges.sizes] if update.shape.size else ranges.sizes
    updates = IndexingMap.of(op.dims, tuple(position), sizes, constraints)
    return (
        [IndexingMap.identity(op.dims)] * count + [IndexingMap.of(op.dims, vectors, ranges.sizes)] + [updates] * count
    )


def _select_and_scatter(op: Instruction) -> list[IndexingMap]:
    """An element depends on the windows that hold it, and on everything that it competes with in them."""
    ranges, index = _Ranges(), identity_index(op.dims)
    windows = tuple(ranges.over(size) for size in op.operands[1].dims)
    holds, rivals = [], []
    for d, size in enumerate(op["window_dimensions"]):
        start = windows[d] * op["window_strides"][d] - op["padding"][d][0]
        holds.append(Constraint(index[d] - start, 0, size - 1))
        rivals.append(start + ranges.over(size))
    inside = [Constraint(rival, 0, size - 1) for rival, size in zip(rivals, op.dims, strict=True)]
    return [
        IndexingMap.of(op.dims, tuple(rivals), ranges.sizes, holds + inside),
        IndexingMap.of(op.dims, windows, ranges.sizes, holds),
        IndexingMap.of(op.dims, ()),
    ]


HERO_MAPS: dict[str, Callable[[Instruction], list[IndexingMap]]] = {
    **dict.fromkeys(
        ("attention", "attention_gradient"),
        lambda op: [_whole_axes(op, operand, range(operand.shape.rank)) for operand in op.operands],
    ),
    "cumulative": _cumulative,
    "select_and_scatter": _select_and_scatter,
    "scatter": _scatter,
    **dict.fromkeys(("sort", "ranks"), _along(lambda op: [op["dimension"]])),
    "top_k": _along(lambda op: [-1]),
    "fft": _along(lambda op: range(-len(op["fft_length"]), 0)),
    "cholesky": _along(lambda op: (-2, -1)),
    "triangular_solve": _triangular_solve,
}
