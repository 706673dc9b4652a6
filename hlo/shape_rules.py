"""Each op's rule: what its operands and attributes must satisfy, and the shapes that they then give."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from hlo import dtypes
from hlo.dtypes import PRED, S32
from hlo.fourier import sides_of
from hlo.ir import Computation, Instruction
from hlo.shape import Shape

Rule = Callable[[Instruction], Shape | Sequence[Shape]]

_RULES: dict[str, Rule] = {}


class RuleError(Exception):
    """A broken rule. The verifier adds the instruction's name."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RuleError(message)


def check_shapes(instruction: Instruction) -> None:
    expected = _RULES.get(instruction.opcode, _elementwise)(instruction)
    _same("its result", instruction.shapes, [expected] if isinstance(expected, Shape) else expected)


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def _same(what: str, found: Sequence[Shape], expected: Sequence[Shape]) -> None:
    """Layouts may differ."""
    if [(each.dtype, each.dims) for each in found] != [(each.dtype, each.dims) for each in expected]:
        texts = (", ".join(map(str, shapes)) or "nothing" for shapes in (expected, found))
        raise RuleError("{} must be {}, not {}".format(what, *texts))


def _of(instructions: Iterable[Instruction]) -> list[Shape]:
    return [instruction.shape for instruction in instructions]


def _scalars(instructions: Iterable[Instruction]) -> list[Shape]:
    return [Shape(instruction.dtype) for instruction in instructions]


def _signature(what: str, computation: Computation, parameters: Sequence[Shape], roots: Sequence[Shape]) -> None:
    _same(f"the parameters of its {what}", _of(computation.parameters), parameters)
    _same(f"the results of its {what}", _of(computation.roots), roots)


def _axes(what: str, axes: Sequence[int], rank: int) -> None:
    if len(set(axes)) != len(axes) or not all(0 <= axis < rank for axis in axes):
        raise RuleError(f"its {what} {tuple(axes)} must be distinct dimensions below {rank}")


def _per_dimension(x: Instruction, names: str, rank: int) -> list[tuple[int, ...]]:
    for name in names.split():
        require(len(x[name]) == rank, f"its {name} must have {rank} entries, not {len(x[name])}")
    return [x[name] for name in names.split()]


def _without(dims: Sequence[int], axes: Iterable[int]) -> tuple[int, ...]:
    dropped = set(axes)
    return tuple(size for d, size in enumerate(dims) if d not in dropped)


def _one_size(what: str, arrays: Sequence[Instruction]) -> tuple[int, ...]:
    require(len({array.dims for array in arrays}) == 1, f"its {what} must have the same dimensions: {_of(arrays)}")
    return arrays[0].dims


def _elementwise(x: Instruction) -> Shape:
    opcode, operands = x.opcode, x.operands
    last = operands[-1].shape
    for index, operand in enumerate(operands[:-1]):
        dtype = PRED if opcode == "select" and index == 0 else last.dtype
        if operand.dtype is not dtype or operand.dims != last.dims:
            raise RuleError(f"its operands do not match: {', '.join(map(str, _of(operands)))}")
    if opcode == "compare":
        require(x["direction"] in ("EQ", "NE", "LT", "LE", "GT", "GE"), f"{x['direction']} is not a direction")
    if opcode == "reduce_precision":
        require(x["exponent_bits"] >= 1 and x["mantissa_bits"] >= 0, "its bit counts are out of range")
    if opcode == "bitcast_convert":
        require(x.dtype.bits == last.dtype.bits, f"{last.dtype} and {x.dtype} differ in width")
    if opcode == "complex":
        require(last.dtype.bits >= 32, f"there is no complex type with {last.dtype} parts")
        return last.with_dtype(dtypes.complex_of(last.dtype))
    if opcode in ("convert", "bitcast_convert"):
        return last.with_dtype(x.dtype)
    if opcode in ("compare", "is_finite"):
        return last.with_dtype(PRED)
    return last.with_dtype(last.dtype.part) if opcode in ("abs", "real", "imag") else last


@_rule("parameter allocate custom_call")
def _anything(x: Instruction) -> Sequence[Shape]:
    return x.shapes


@_rule("optimization_barrier")
def _operands(x: Instruction) -> Sequence[Shape]:
    return _of(x.operands)


@_rule("syevj gesvj geqrf orgqr")
def _decomposition(x: Instruction) -> Sequence[Shape]:
    a = x.operands[0].shape
    require(a.rank == 3, "its operand must be [rows, columns, batch]")
    rows, columns, count = a.dims
    values, vectors = a.with_dims((min(rows, columns), count)), a.with_dims((columns, columns, count))
    require(rows >= columns or x.opcode == "geqrf", "its matrices must not be wide")
    info = Shape(S32, (count,))
    results = {"syevj": [values, a, info], "gesvj": [values, vectors, a, info], "geqrf": [a, values], "orgqr": [a]}
    return results[x.opcode]


@_rule("csr_dot")
def _csr_dot(x: Instruction) -> Shape:
    values, offsets, columns, dense = x.operands
    require([each.shape.rank for each in x.operands] == [1, 1, 1, 2], "it takes three vectors and a matrix")
    _one_size("values and columns", [values, columns])
    return values.shape.with_dims((offsets.dims[0] - 1, dense.dims[1]))


@_rule("draw")
def _draw(_: Instruction) -> Shape:
    return Shape(dtypes.U64)


@_rule("constant")
def _constant(x: Instruction) -> Shape:
    return Shape(dtypes.from_numpy(x["value"].array.dtype), x["value"].array.shape)


@_rule("iota")
def _iota(x: Instruction) -> Shape:
    _axes("dimension", [x["dimension"]], x.shape.rank)
    return x.shape


@_rule("broadcast")
def _broadcast(x: Instruction) -> Shape:
    operand = x.operands[0].shape
    (dimensions,) = _per_dimension(x, "dimensions", operand.rank)
    _axes("dimensions", dimensions, x.shape.rank)
    if any(size not in (1, x.dims[d]) for size, d in zip(operand.dims, dimensions, strict=True)):
        raise RuleError(f"{operand} does not broadcast to {x.shape} along {dimensions}")
    return operand.with_dims(x.dims)


@_rule("reshape")
def _reshape(x: Instruction) -> Shape:
    operand = x.operands[0].shape
    if operand.size != x.shape.size:
        raise RuleError(f"{operand} and {x.shape} differ in size")
    return operand.with_dims(x.dims)


@_rule("bitcast")
def _bitcast(x: Instruction) -> Shape:
    operand = x.operands[0].shape
    same_bits = operand.size * operand.dtype.bits == x.shape.size * x.dtype.bits
    require(same_bits or operand.bytes == x.shape.bytes, f"{operand} and {x.shape} differ in size")
    return x.shape


@_rule("transpose")
def _transpose(x: Instruction) -> Shape:
    operand = x.operands[0].shape
    (permutation,) = _per_dimension(x, "permutation", operand.rank)
    _axes("permutation", permutation, operand.rank)
    return operand.with_dims(operand.dims[d] for d in permutation)


@_rule("reverse")
def _reverse(x: Instruction) -> Shape:
    _axes("dimensions", x["dimensions"], x.operands[0].shape.rank)
    return x.operands[0].shape


@_rule("slice")
def _slice(x: Instruction) -> Shape:
    operand = x.operands[0].shape
    bounds = list(zip(*_per_dimension(x, "starts limits strides", operand.rank), strict=True))
    for (start, limit, stride), size in zip(bounds, operand.dims, strict=True):
        if not (0 <= start <= limit <= size and stride > 0):
            raise RuleError(f"[{start}:{limit}:{stride}] is not a slice of a dimension of {size}")
    return operand.with_dims(len(range(*each)) for each in bounds)


def _window_at(operand: Shape, window: Shape, starts: Sequence[Instruction]) -> None:
    require(len(starts) == operand.rank, f"it needs {operand.rank} start indices, not {len(starts)}")
    require(all(each.dtype.is_integer and not each.dims for each in starts), "its starts must be integer scalars")
    fits = window.rank == operand.rank and all(a <= b for a, b in zip(window.dims, operand.dims, strict=True))
    require(fits and window.dtype is operand.dtype, f"{window} does not fit in {operand}")


@_rule("dynamic_slice")
def _dynamic_slice(x: Instruction) -> Shape:
    _window_at(x.operands[0].shape, x.shape, x.operands[1:])
    return x.shape


@_rule("dynamic_update_slice")
def _dynamic_update_slice(x: Instruction) -> Shape:
    _window_at(x.operands[0].shape, x.operands[1].shape, x.operands[2:])
    return x.operands[0].shape


@_rule("pad")
def _pad(x: Instruction) -> Shape:
    operand = x.operands[0].shape
    _same("its padding value", [x.operands[1].shape], [Shape(operand.dtype)])
    low, high, interior = _per_dimension(x, "low high interior", operand.rank)
    require(min(interior, default=0) >= 0, "its interior padding is negative")
    return operand.with_dims(low[d] + high[d] + n + max(n - 1, 0) * interior[d] for d, n in enumerate(operand.dims))


@_rule("concatenate")
def _concatenate(x: Instruction) -> Shape:
    require(x.operands, "it needs an operand")
    first, along = x.operands[0].shape, x["dimension"]
    _axes("dimension", [along], first.rank)
    if len({(each.dtype, each.shape.rank, _without(each.dims, [along])) for each in x.operands}) != 1:
        raise RuleError(f"its operands may differ only along dimension {along}: {_of(x.operands)}")
    total = sum(operand.dims[along] for operand in x.operands)
    return first.with_dims(total if d == along else size for d, size in enumerate(first.dims))


def _indexed(
    x: Instruction, operand: Shape, indices: Shape, names: tuple[str, str, str, str]
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """What gather and scatter share. Gives the batch sizes, and the operand dimensions that a window keeps."""
    dropped, batching, indices_batching, index_map = (x[name] for name in names)
    vector = x["index_vector_dim"]
    require(indices.dtype.is_integer, f"its indices must be integers, not {indices.dtype}")
    require(0 <= vector <= indices.rank, f"its index_vector_dim {vector} is out of range")
    length = indices.dims[vector] if vector < indices.rank else 1
    require(len(index_map) == length, f"its {names[3]} must have {length} entries")
    _axes(f"{names[0]} and {names[1]}", dropped + batching, operand.rank)
    _axes(f"{names[3]} and {names[1]}", index_map + batching, operand.rank)
    _axes(names[2], indices_batching, indices.rank)
    paired = [operand.dims[d] for d in batching] == [indices.dims[d] for d in indices_batching]
    require(paired and vector not in indices_batching, "its batching dimensions do not match")
    return _without(indices.dims, [vector]), _without(range(operand.rank), dropped + batching)


@_rule("gather")
def _gather(x: Instruction) -> Shape:
    operand, indices = _of(x.operands)
    names = "collapsed_slice_dims", "operand_batching_dims", "start_indices_batching_dims", "start_index_map"
    batch, kept = _indexed(x, operand, indices, names)
    (sizes,) = _per_dimension(x, "slice_sizes", operand.rank)
    for d, size in enumerate(sizes):
        require(0 <= size <= (operand.dims[d] if d in kept else min(1, operand.dims[d])), f"slice size {d} is {size}")
    (offsets,) = _per_dimension(x, "offset_dims", len(kept))
    rank = len(batch) + len(kept)
    _axes("offset_dims", offsets, rank)
    window, outer = (sizes[d] for d in kept), iter(batch)
    return operand.with_dims(next(window if d in offsets else outer) for d in range(rank))


@_rule("scatter")
def _scatter(x: Instruction) -> Sequence[Shape]:
    count = len(x.operands) // 2
    require(count and len(x.operands) % 2, "it takes inputs, indices and as many updates")
    inputs, indices, updates = x.operands[:count], x.operands[count], x.operands[count + 1 :]
    dims, update_dims = _one_size("inputs", inputs), _one_size("updates", updates)
    _same("the elements of its updates", _scalars(updates), _scalars(inputs))
    _signature("body", x["body"], _scalars(inputs) * 2, _scalars(inputs))
    names = (
        "inserted_window_dims",
        "input_batching_dims",
        "scatter_indices_batching_dims",
        "scatter_dims_to_operand_dims",
    )
    batch, kept = _indexed(x, inputs[0].shape, indices.shape, names)
    (window,) = _per_dimension(x, "update_window_dims", len(kept))
    _axes("update_window_dims", window, len(update_dims))
    require(_without(update_dims, window) == batch, f"its updates {updates[0].shape} do not match {indices.shape}")
    require(all(update_dims[w] <= dims[d] for w, d in zip(window, kept, strict=True)), "its windows exceed its inputs")
    return _of(inputs)


def _folded(x: Instruction) -> tuple[tuple[int, ...], list[Shape]]:
    """The dimensions of a fold's inputs, and the scalars that it folds."""
    count = len(x.operands) // 2
    require(count and len(x.operands) % 2 == 0, "it takes inputs and as many initial values")
    scalars = _scalars(x.operands[:count])
    _same("its initial values", _of(x.operands[count:]), scalars)
    _signature("body", x["body"], scalars * 2, scalars)
    return _one_size("inputs", x.operands[:count]), scalars


@_rule("reduce")
def _reduce(x: Instruction) -> Sequence[Shape]:
    dims, scalars = _folded(x)
    _axes("dimensions", x["dimensions"], len(dims))
    return [scalar.with_dims(_without(dims, x["dimensions"])) for scalar in scalars]


@_rule("cumulative")
def _cumulative(x: Instruction) -> Shape:
    _axes("dimension", [x["dimension"]], len(_folded(x)[0]))
    return x.operands[0].shape


def _window_counts(
    x: Instruction, dims: Sequence[int], window: Sequence[int], base: Sequence[int], dilations: Sequence[int]
) -> list[int]:
    strides, _ = _per_dimension(x, "window_strides padding", len(dims))
    require(min((*strides, *base, *dilations), default=1) > 0, "its strides and dilations must be positive")
    counts = []
    for d, (low, high) in enumerate(x["padding"]):
        padded = low + high + max((dims[d] - 1) * base[d] + 1, 0)
        span = max((window[d] - 1) * dilations[d] + 1, 0)
        counts.append((padded - span) // strides[d] + 1 if padded >= span and padded else 0)
    return counts


@_rule("reduce_window")
def _reduce_window(x: Instruction) -> Sequence[Shape]:
    dims, scalars = _folded(x)
    counts = _window_counts(x, dims, *_per_dimension(x, "window_dimensions base_dilations window_dilations", len(dims)))
    return [scalar.with_dims(counts) for scalar in scalars]


@_rule("select_and_scatter")
def _select_and_scatter(x: Instruction) -> Shape:
    operand, source, init = _of(x.operands)
    ones, scalar = (1,) * operand.rank, Shape(source.dtype)
    counts = _window_counts(x, operand.dims, _per_dimension(x, "window_dimensions", operand.rank)[0], ones, ones)
    _same("its source and initial value", [source, init], [source.with_dims(counts), scalar])
    _signature("select", x["select"], [Shape(operand.dtype)] * 2, [Shape(PRED)])
    _signature("scatter", x["scatter"], [scalar] * 2, [scalar])
    return scalar.with_dims(operand.dims)


@_rule("dot")
def _dot(x: Instruction) -> Shape:
    lhs, rhs = _of(x.operands)
    left, right = x["lhs_batch"] + x["lhs_contracting"], x["rhs_batch"] + x["rhs_contracting"]
    _axes("lhs_batch and lhs_contracting", left, lhs.rank)
    _axes("rhs_batch and rhs_contracting", right, rhs.rank)
    for role in ("batch", "contracting"):
        matches = [lhs.dims[d] for d in x[f"lhs_{role}"]] == [rhs.dims[d] for d in x[f"rhs_{role}"]]
        require(matches, f"the {role} dimensions of {lhs} and {rhs} differ")
    batch = [lhs.dims[d] for d in x["lhs_batch"]]
    return x.shape.with_dims((*batch, *_without(lhs.dims, left), *_without(rhs.dims, right)))


@_rule("convolution")
def _convolution(x: Instruction) -> Shape:
    lhs, rhs = _of(x.operands)
    require(lhs.rank == rhs.rank >= 2, f"{lhs} and {rhs} must have one rank of at least 2")
    for axes in _per_dimension(x, "lhs_dims rhs_dims out_dims", lhs.rank):
        _axes("dimension numbers", axes, lhs.rank)
    batch, features, *spatial = (lhs.dims[d] for d in x["lhs_dims"])
    outputs, inputs, *window = (rhs.dims[d] for d in x["rhs_dims"])
    feature_groups, batch_groups = x["feature_group_count"], x["batch_group_count"]
    require(min(feature_groups, batch_groups) == 1, "its group counts must be positive, and one of them 1")
    require(features == inputs * feature_groups, f"{features} features are not {feature_groups} groups of {inputs}")
    require(batch % batch_groups == outputs % (feature_groups * batch_groups) == 0, "its groups are uneven")
    base, dilations, _ = _per_dimension(x, "lhs_dilation rhs_dilation window_reversal", len(spatial))
    sizes = [batch // batch_groups, outputs, *_window_counts(x, spatial, window, base, dilations)]
    return x.shape.with_dims(sizes[x["out_dims"].index(d)] for d in range(lhs.rank))


@_rule("sort ranks")
def _sort(x: Instruction) -> Sequence[Shape]:
    _axes("dimension", [x["dimension"]], len(_one_size("operands", x.operands)))
    _signature("comparator", x["comparator"], [each for each in _scalars(x.operands) for _ in "ab"], [Shape(PRED)])
    return _of(x.operands) if x.opcode == "sort" else [Shape(operand.dtype, x.shapes[0].dims) for operand in x.operands]


@_rule("attention attention_gradient")
def _attention(op: Instruction) -> Sequence[Shape]:
    _same("its operands", _of(op.operands), _of(op["body"].parameters))
    return _of(op["body"].roots)


@_rule("top_k")
def _top_k(x: Instruction) -> Sequence[Shape]:
    operand = x.operands[0].shape
    require(operand.rank and 0 <= x["k"] <= operand.dims[-1], f"{operand} has no {x['k']} elements to pick")
    dims = (*operand.dims[:-1], x["k"])
    return [Shape(operand.dtype, dims), Shape(S32, dims)]


@_rule("fft")
def _fft(x: Instruction) -> Sequence[Shape]:
    kind, operand = x["fft_type"], x.operands[0].shape
    length: tuple[int, ...] = x["fft_length"]
    require(kind in ("FFT", "IFFT", "RFFT", "IRFFT"), f"{kind} is not a kind of FFT")
    require(1 <= len(length) <= operand.rank, f"its fft_length {length} does not suit {operand}")
    part = operand.dtype.part
    require(part.bits >= 32, f"it is not defined for {part}")
    is_split = not operand.dtype.is_complex and not x.dtype.is_complex
    signal = operand.dims[: -len(length)] + length
    spectrum = (*signal[:-1], signal[-1] // 2 + 1 if signal[-1] else 0) if "R" in kind else signal
    complex_types = [part, part] if is_split else [dtypes.complex_of(part)]
    time = [Shape(dtype, signal) for dtype in ([part] if "R" in kind else complex_types)]
    frequency = [Shape(dtype, spectrum) for dtype in complex_types]
    _same("its operands", _of(x.operands), frequency if kind[0] == "I" else time)
    return time if kind[0] == "I" else frequency


@_rule("dft")
def _dft(x: Instruction) -> Sequence[Shape]:
    (given, made), operand = sides_of(x), x.operands[0].shape
    parts = given.parts, made.parts
    require(parts in ((2, 2), (1, 2), (2, 1)), "it takes and gives the parts of a complex array, or one real array")
    _same("its operands", _of(x.operands), [operand.with_dims(given.array_dims)] * len(x.operands))
    for name in ("dimension", "result_dimension"):
        _axes(name, [x[name]], operand.rank)
    dims = list(given.dims)
    length = dims.pop(given.axis)
    dims.insert(made.axis, length // 2 + 1 if parts[0] == 1 else 2 * length - 2 if parts[1] == 1 else length)
    return [operand.with_dims(made._replace(dims=tuple(dims)).array_dims)] * len(x.shapes)


def _square(matrix: Shape) -> None:
    require(matrix.rank >= 2 and matrix.dims[-1] == matrix.dims[-2], f"{matrix} is not a batch of square matrices")


@_rule("cholesky")
def _cholesky(x: Instruction) -> Sequence[Shape]:
    require(len(x.operands) in (1, 2), "it takes a matrix, or its two parts")
    _square(x.operands[0].shape)
    _same("its operands", _of(x.operands), [x.operands[0].shape] * len(x.operands))
    return _of(x.operands)


@_rule("potrf")
def _potrf(x: Instruction) -> Sequence[Shape]:
    _cholesky(x)
    return [*_of(x.operands), Shape(S32, x.operands[0].dims[:-2])]


@_rule("getrf")
def _getrf(x: Instruction) -> Sequence[Shape]:
    require(len(x.operands) in (1, 2) and x.operands[0].shape.rank >= 2, "it takes a matrix, or its two parts")
    _same("its operands", _of(x.operands), [x.operands[0].shape] * len(x.operands))
    dims = x.operands[0].dims
    return [*_of(x.operands), Shape(S32, (*dims[:-2], min(dims[-2:]))), Shape(S32, dims[:-2])]


@_rule("triangular_solve")
def _triangular_solve(x: Instruction) -> Sequence[Shape]:
    require(len(x.operands) in (2, 4), "it takes two matrices, or the two parts of each")
    require(x["transpose_a"] in ("NO_TRANSPOSE", "TRANSPOSE", "ADJOINT"), f"transpose_a is {x['transpose_a']}")
    parts, a, b = len(x.operands) // 2, x.operands[0].shape, x.operands[-1].shape
    _square(a)
    _same("its operands", _of(x.operands), [a] * parts + [b.with_dtype(a.dtype)] * parts)
    fits = a.rank == b.rank and a.dims[:-2] == b.dims[:-2] and a.dims[-1] == b.dims[-2 if x["left_side"] else -1]
    require(fits, f"{a} and {b} do not make a system of equations")
    return [b] * parts


@_rule("get_tuple_element")
def _get_tuple_element(x: Instruction) -> Shape:
    shapes = x.operands[0].shapes
    require(len(shapes) > 1 and 0 <= x["index"] < len(shapes), f"its operand has no element {x['index']} to pick")
    return shapes[x["index"]]


@_rule("call fusion")
def _call(x: Instruction) -> Sequence[Shape]:
    _same("its operands", _of(x.operands), _of(x["body"].parameters))
    return _of(x["body"].roots)


@_rule("while")
def _while(x: Instruction) -> Sequence[Shape]:
    carries = _of(x.operands)
    _signature("condition", x["condition"], carries, [Shape(PRED)])
    _signature("body", x["body"], carries, carries)
    return carries


@_rule("case")
def _case(x: Instruction) -> Sequence[Shape]:
    require(x["branches"], "it needs a branch")
    _same("its index", _of(x.operands[:1]), [Shape(S32)])
    for number, branch in enumerate(x["branches"]):
        _signature(f"branch {number}", branch, _of(x.operands[1:]), x.shapes)
    return x.shapes
