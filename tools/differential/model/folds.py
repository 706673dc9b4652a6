"""The ops that apply a body to many elements. The generator's bodies are associative, so any grouping will do."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlo.ir import Computation, Instruction
from tools.differential.model.elementwise import refuse_subnormals, total_order
from tools.differential.model.movement import pad, positions, window_positions
from tools.differential.model.values import OpenResultError, Value, cast, format_of, rounded, wide

Arrays = list[np.ndarray]
Combine = Callable[[Arrays, Arrays], Arrays]
Call = Callable[[Computation, Sequence[Value]], list[Value]]

_MOST_COLLISIONS = 600  # the model takes one step for each
CHAIN = 100  # roundings that a pairwise sum with blocks of some tens of elements may pile up


def fold(op: Instruction, operands: Sequence[Value], call: Call, strict: bool) -> list[Value]:
    body = op["scatter" if op.opcode == "select_and_scatter" else "body"]
    fixed = {"scatter": len(op.shapes), "select_and_scatter": 0}.get(op.opcode)
    data = [value for number, value in enumerate(operands) if number != fixed]

    def run(combine: Combine, arrays: Sequence[np.ndarray]) -> Arrays:
        if op.opcode == "scatter":
            return _scatter(op, combine, list(arrays), operands[len(op.shapes)].exact)
        if op.opcode == "select_and_scatter":
            return _select_and_scatter(op, combine, list(arrays), operands[0].exact, call)
        return _FOLDS[op.opcode](op, combine, list(arrays[: len(op.shapes)]), list(arrays[len(op.shapes) :]))

    def run_with(function: np.ufunc, arrays: Sequence[np.ndarray]) -> np.ndarray:
        return run(lambda a, b: [function(a[0], b[0])], arrays)[0]

    def by_body(a: Arrays, b: Arrays) -> Arrays:
        return [result.exact for result in call(body, [Value(np.asarray(each)) for each in (*a, *b)])]

    opcode, dtype = body.roots[0].opcode, op.dtype
    rounds = (dtype.is_float or dtype.is_complex) and opcode in ("add", "multiply") and len(op.shapes) == 1
    if not rounds:
        if opcode in ("maximum", "minimum") and len(op.shapes) == 1 and any(v.error is not None for v in data):
            error = run_with(np.maximum, [value.bounds for value in data])
            return [rounded(wide(run(by_body, [value.array for value in data])[0]), dtype, error)]
        return [Value(np.asarray(result)) for result in run(by_body, [value.exact for value in data])]

    for value in () if strict else data:
        refuse_subnormals(value.array)
    x, form = [wide(value.array) for value in data], format_of(dtype)
    sizes = [np.where(np.isfinite(a), np.abs(a), 0) for a in x]
    whole = all(value.error is None for value in data) and all(map(is_whole, x))
    if opcode == "multiply":
        if (
            not whole
            or dtype.is_complex
            or (run_with(np.multiply, [np.maximum(a, 1) for a in sizes]) > form.whole).any()
        ):
            raise OpenResultError("the product depends on its order")
        return [Value(cast(run_with(np.multiply, x), dtype))]
    result, size = run_with(np.add, x), run_with(np.add, sizes)
    if dtype.bits <= 8 and not (whole and (size <= form.whole).all() and np.isfinite(result).all()):
        raise OpenResultError("the sum may leave the range")
    steps = run_with(np.add, [np.ones(a.shape) for a in x])
    if op.opcode in _FOLDS and not dtype.is_narrow_float:
        steps = np.minimum(steps, CHAIN)
    carried = run_with(np.add, [value.bounds for value in data])
    error = np.where(whole & (size <= form.whole), 0, steps * form.eps * (size + carried) + carried + 1e-300)
    for part in (np.real, np.imag):  # a lone -0 need not be added to the initial 0
        if op.opcode != "scatter" and (np.signbit(part(x[0])) & (part(x[0]) == 0)).any():
            error = error + 1e-300 * ((steps <= 2) & (part(result) == 0))
    return [rounded(result, dtype, np.where(size + error < form.largest, error, np.inf))]


def is_whole(x: np.ndarray) -> bool:
    return bool(((x == np.round(x)) | (x != x)).all())


def _tree(combine: Combine, rows: Arrays) -> Arrays:
    """Fold the first axis, which is not empty."""
    while (n := len(rows[0])) > 1:
        paired = combine([row[: n - 1 : 2] for row in rows], [row[1::2] for row in rows])
        rows = [np.concatenate([new, row[n - n % 2 :]]) for new, row in zip(paired, rows, strict=True)]
    return [row[0, ...] for row in rows]


def _reduce(op: Instruction, combine: Combine, inputs: Arrays, inits: Arrays) -> Arrays:
    axes = op["dimensions"]
    length = math.prod(inputs[0].shape[d] for d in axes)
    rows = [np.moveaxis(x, axes, range(len(axes))).reshape(length, *op.dims) for x in inputs]
    starts = [np.broadcast_to(init, op.dims) for init in inits]
    return combine(starts, _tree(combine, rows)) if length else starts


def taps(
    x: np.ndarray, window: Sequence[int], strides: Sequence[int], dilations: Sequence[int], counts: Sequence[int]
) -> Arrays:
    """For each place in a window, that element of every window."""
    axes = list(zip(strides, dilations, counts, strict=True))
    return [
        x[tuple(slice(k * gap, k * gap + n * step, step) for k, (step, gap, n) in zip(tap, axes, strict=True))]
        for tap in np.ndindex(*window)
    ]


def padded(x: np.ndarray, fill: np.ndarray, padding: Sequence[tuple[int, int]], dilations: Sequence[int]) -> np.ndarray:
    return pad(x, fill, [low for low, _ in padding], [high for _, high in padding], [d - 1 for d in dilations])


def _reduce_window(op: Instruction, combine: Combine, inputs: Arrays, inits: Arrays) -> Arrays:
    starts = [np.broadcast_to(init, op.dims) for init in inits]
    if not op.shape.size:
        return starts
    numbers = op["window_dimensions"], op["window_strides"], op["window_dilations"], op.dims
    full = [padded(x, init, op["padding"], op["base_dilations"]) for x, init in zip(inputs, inits, strict=True)]
    return combine(starts, _tree(combine, [np.stack(taps(x, *numbers)) for x in full]))


def _cumulative(op: Instruction, combine: Combine, inputs: Arrays, inits: Arrays) -> Arrays:
    order = slice(None, None, -1 if op["reverse"] else 1)
    x, shift = np.moveaxis(inputs[0], op["dimension"], 0)[order], 1
    while shift < len(x):
        x, shift = np.concatenate([x[:shift], *combine([x[:-shift]], [x[shift:]])]), 2 * shift
    return combine([np.broadcast_to(inits[0], op.dims)], [np.moveaxis(x[order], 0, op["dimension"])])


_FOLDS = {"reduce": _reduce, "reduce_window": _reduce_window, "cumulative": _cumulative}


def _in_order(combine: Combine, arrays: Arrays, places: np.ndarray, updates: Arrays) -> Arrays:
    """Fold each update into its place. Those that collide take turns, the first one first."""
    results, order = [x.flatten() for x in arrays], np.argsort(places, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(places[order], places[order])
    if turns.max(initial=0) > _MOST_COLLISIONS:
        raise OpenResultError("too many updates collide")
    for turn in range(turns.max(initial=-1) + 1):
        now = order[turns == turn]
        for x, new in zip(results, combine([x[places[now]] for x in results], [u[now] for u in updates]), strict=True):
            x[places[now]] = new
    return [x.reshape(arrays[0].shape) for x in results]


def _scatter(op: Instruction, combine: Combine, arrays: Arrays, indices: np.ndarray) -> Arrays:
    inputs, updates = arrays[: len(op.shapes)], arrays[len(op.shapes) :]
    dims, window = updates[0].shape, op["update_window_dims"]
    starts, offsets = window_positions(op, indices, len(op.dims), dims)
    inside, place = np.ones(dims, bool), np.zeros(dims, np.int64)
    for start, offset, n in zip(starts, offsets, op.dims, strict=True):
        inside &= (start >= 0) & (start + offset.max(initial=0) < n)
        place = place * n + start + offset
    order = [*(d for d in range(len(dims)) if d not in window), *window]
    kept = inside.transpose(order)
    return _in_order(combine, inputs, place.transpose(order)[kept], [u.transpose(order)[kept] for u in updates])


def _select_and_scatter(op: Instruction, combine: Combine, arrays: Arrays, x: np.ndarray, call: Call) -> Arrays:
    source, init = arrays
    ones, chosen = [1] * x.ndim, np.full(source.shape, -1)
    places = padded(positions(x.shape), np.array(-1), op["padding"], ones)
    for tap in taps(places, op["window_dimensions"], op["window_strides"], ones, source.shape) if source.size else ():
        stays = call(op["select"], [Value(np.asarray(x.ravel()[at])) for at in (chosen, tap)])[0].exact
        chosen = np.where((tap < 0) | (chosen >= 0) & stays, chosen, tap)
    return _in_order(combine, [np.broadcast_to(init, x.shape)], chosen[chosen >= 0], [source[chosen >= 0]])


def sort(op: Instruction, operands: Sequence[Value], call: Call) -> list[Value]:
    """A merge sort, in which every element finds its rank in the other run by bisection."""
    axis, comparator = op["dimension"], op["comparator"]
    rows = [np.moveaxis(value.exact, axis, -1) for value in operands]
    if any(c.opcode == "compare" and not c["total_order"] for c in comparator.instructions):
        keys = [row for row, key in zip(rows, comparator.parameters[::2], strict=True) if comparator.users[key]]
        if not any(c.opcode == "select" for c in comparator.instructions) and any((key != key).any() for key in keys):
            raise OpenResultError("NaNs have no order")
    n, width = op.dims[axis], 1
    while width < n and op.shape.size:
        here = np.arange(n)
        second, other = here // width % 2 == 1, (here // width ^ 1) * width
        start = np.minimum(other, n)
        low, high = (np.broadcast_to(bound, rows[0].shape) for bound in (start, np.minimum(other + width, n)))
        for _ in range(width.bit_length()):
            middle = (low + high) // 2
            probes = [np.take_along_axis(row, np.minimum(middle, n - 1), -1) for row in rows]
            pairs = [
                Value(np.where(second, a, b), given=value.given)
                for row, probe, value in zip(rows, probes, operands, strict=True)
                for a, b in ((row, probe), (probe, row))
            ]
            after = (call(comparator, pairs)[0].exact != second) & (low < high)
            low, high = np.where(after, middle + 1, low), np.where(after, high, np.minimum(middle, high))
        order = np.argsort(here // (2 * width) * 2 * width + here % width + low - start, -1)
        rows, width = [np.take_along_axis(row, order, -1) for row in rows], 2 * width
    return [Value(np.moveaxis(row, -1, axis), given=value.given) for row, value in zip(rows, operands, strict=True)]


def top_k(op: Instruction, operand: Value) -> list[Value]:
    ranks = np.unique(total_order(operand), return_inverse=True)[1].reshape(operand.array.shape)
    order = np.argsort(-ranks if op["largest"] else ranks, -1, kind="stable")[..., : op["k"]]
    return [Value(np.take_along_axis(operand.array, order, -1), given=operand.given), Value(order.astype(np.int32))]
