"""Rewrites that prepare dots and convolutions for the nanokernel emitter."""

from __future__ import annotations

import math

import numpy as np

from emitters.heroes import nanokernel
from emitters.heroes.nanokernel.layout import choose_layout
from emitters.heroes.nanokernel.product import accumulator_of, zero_pad
from emitters.heroes.nanokernel.streaming import choose_streaming
from emitters.ir.backend import Backend
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.target import Variant
from hlo import ops
from hlo.dtypes import S32
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction, post_order
from hlo.passes.expand.array import Array
from hlo.passes.rewrite import rewrite
from hlo.shape import Shape
from indexing.reads import range_sizes
from indexing.rounding import power_of_two_above

_LEAST_DILATED_PRODUCTS = 1 << 19  # an estimate: below this the further kernels cost more than the holes do
# The split of a sum depends on its shape alone, so its bits are the same for every thread count.
_FEW_RESULTS, _LONG_PRODUCTS, _LEAST_PART, _PARTS = 64, 1 << 18, 256, 32
_LEAST_TRANSPOSED_DEPTH = 64
_LONG_PART, _MOST_PARTS = 1 << 13, 512  # a longer dot has more parts, for many cores


def prepare_products(computation: Computation, backend: Backend) -> Computation:
    config = backend.config
    if not any(op.opcode in ("dot", "convolution") for op in computation.instructions):
        return computation
    computation = rewrite(computation, lambda op: _split_into_phases(op) or _split_long_dot(op) or _store_columns(op))
    if nanokernel.EMITTER.name in config.disable or config.variant == Variant.SCALAR:
        return computation
    if not config.strict_ieee:
        from fusion.planning.attention import form_attention
        from fusion.planning.attention_gradient import form_attention_gradients

        # The backward pass goes first, which leaves the forward one the only user of its weights.
        computation = form_attention(form_attention_gradients(computation), skips=True)
    return rewrite(computation, lambda op: _pack_constant(op, backend))


def _split_long_dot(op: Instruction) -> Instruction | None:
    """A long dot with too few results to share among threads, as a batch of short ones and their sum."""
    if op.opcode != "dot" or op.shape.size > _FEW_RESULTS or nanokernel.claims(op):
        return None
    sizes, dtype = range_sizes(op), accumulator_of(op)
    if not dtype or op.shape.size * math.prod(sizes) < _LONG_PRODUCTS or max(sizes) < _PARTS * _LEAST_PART:
        return None
    return dot_in_parts(op, min(max(_PARTS, power_of_two_above(max(sizes) // _LONG_PART)), _MOST_PARTS))


def _store_columns(op: Instruction) -> Instruction | None:
    """Many rows times a few columns, which are first transposed, so that no row has to shuffle them apart."""
    if op.opcode != "dot" or op["lhs_batch"] or op["rhs_contracting"] != (0,) or nanokernel.claims(op):
        return None
    rows, matrix = op.operands
    if op["lhs_contracting"] != (rows.shape.rank - 1,) or matrix.shape.rank != 2 or matrix.dims[1] < 2:
        return None
    if matrix.dims[0] < _LEAST_TRANSPOSED_DEPTH or math.prod(rows.dims[:-1]) < nanokernel.MANY_ROWS:
        return None
    columns = ops.transpose(matrix, (1, 0))
    return op.replace([rows, Instruction("optimization_barrier", columns.shape, [columns])], rhs_contracting=(1,))


def dot_in_parts(op: Instruction, count: int) -> Instruction:
    """A batch of `count` dots, along parts of the longest contracted dimension, and their sum."""
    sizes, dtype = range_sizes(op), accumulator_of(op) or op.dtype
    number = sizes.index(max(sizes))
    step, rest = divmod(sizes[number], count)

    def partial_sums(start: int, parts: int, size: int) -> Instruction:
        operands, numbers = [], {}
        for side, operand in zip(("lhs", "rhs"), op.operands, strict=True):
            axis = op[f"{side}_contracting"][number]
            piece = ops.slice_along(operand, axis, start, start + parts * size)
            operands.append(ops.reshape(piece, (*operand.dims[:axis], parts, size, *operand.dims[axis + 1 :])))
            numbers[f"{side}_batch"] = (axis, *(d + (d > axis) for d in op[f"{side}_batch"]))
            numbers[f"{side}_contracting"] = tuple(d + (d >= axis) for d in op[f"{side}_contracting"])
        return op.replace(operands, Shape(dtype, (parts, *op.dims)), **numbers)

    sums = [partial_sums(0, count, step), *([partial_sums(count * step, 1, rest)] if rest else [])]
    (total,) = ops.reduce([ops.concatenate(sums, 0)], [ops.constant(0, dtype)], [0], ops.reducer("add", dtype))
    return ops.convert(total, op.dtype)


def _pack_constant(op: Instruction, backend: Backend) -> Instruction | None:
    """Store constant weights as the nanokernel's panels. The product reads them through a view, and packs nothing."""
    if op.opcode not in ("dot", "convolution"):
        return None
    weights = next((operand for operand in op.operands[::-1] if operand.opcode == "constant"), None)
    if weights is None or not nanokernel.claims(op) or any(op.attributes.get("window_reversal", ())):
        return None
    fusion = Fusion(op.name, (Stage((op,), tuple(dict.fromkeys(op.operands))),), (op,))
    if choose_streaming(fusion, backend.config):
        return None
    layout = choose_layout(fusion, backend, prepacked=weights)
    product, block, group = layout.product, layout.block, layout.block.multiplier.group
    batches, _, columns, depth = product.sizes
    views = post_order([product.b.array], fusion.inputs)
    whole = batches * columns * depth == weights.shape.size and columns % block.columns == 0
    if not whole or layout.panels or weights not in views or product.b.depth_rank is None or block.multiplier.tiles:
        return None
    order = next((view["permutation"] for view in views if view.opcode == "transpose"), range(weights.shape.rank))
    matrix = weights["value"].array.transpose(order)
    if any(view.opcode == "pad" for view in views) or not np.can_cast(matrix.dtype, block.multiplier.b.numpy):
        return None
    panels = matrix.reshape(-1, block.columns, depth // group, group).swapaxes(1, 2)
    view = ops.transpose(ops.constant(panels, block.multiplier.b), (0, 2, 1, 3))
    view = ops.transpose(ops.reshape(view, matrix.shape), np.argsort(order).tolist())
    return op.replace(view if operand is weights else operand for operand in op.operands)


@frozen
class _Phases:
    """Along one dimension, each output at `first` to `stop` modulo the dilation has this many `taps`."""

    first: int
    stop: int
    taps: int


def _split_into_phases(op: Instruction) -> Instruction | None:
    """A transposed convolution as ordinary ones, which multiply none of the holes of its dilated input.

    With the window reversed and the output counted from where the window first meets the input, output `q * s + p` is
    the sum of `input[q - i] * window[p + i * s]`. Phases `p` with equally many taps become features of one convolution.
    """
    if op.opcode != "convolution" or op["feature_group_count"] * op["batch_group_count"] > 1:
        return None
    plain = zip(op["lhs_dilation"], op["window_strides"], op["rhs_dilation"], strict=True)
    factors = [factor if stride == gap == 1 else 1 for factor, stride, gap in plain]
    if math.prod(factors) == 1 or op.shape.size * math.prod(range_sizes(op)) < _LEAST_DILATED_PRODUCTS:
        return None
    rank, (image, weights) = len(factors), op.operands
    images, features, *pixels = (op.dims[d] for d in op["out_dims"])
    weights = ops.transpose(weights, (*op["rhs_dims"][2:], op["rhs_dims"][1], op["rhs_dims"][0]))
    *window, channels, _ = weights.dims
    split = [d for d in range(rank) if factors[d] > 1]
    weights = _reverse(weights, [d for d in range(rank) if op["window_reversal"][d] != (d in split)])
    zeros, extra = [0] * (rank + 2), [-size % factor for size, factor in zip(window, factors, strict=True)]
    weights = zero_pad(weights, zeros, [*extra, 0, 0], zeros)  # what is added here is sliced away again
    pairs = (n for size, factor in zip(window, factors, strict=True) for n in (-(-size // factor), factor))
    weights = ops.reshape(weights, (*pairs, channels, features))
    weights = ops.transpose(weights, (*range(0, 2 * rank, 2), 2 * rank, *range(1, 2 * rank, 2), 2 * rank + 1))
    origins = [window[d] - 1 - op["padding"][d][0] if d in split else 0 for d in range(rank)]
    counts = [(o % s + size - 1) // s + 1 for o, s, size in zip(origins, factors, pixels, strict=True)]

    def convolve(chosen: list[_Phases]) -> Instruction:
        shape = Shape(op.dtype, (images, *counts, *(phases.stop - phases.first for phases in chosen), features))
        if not all(phases.taps for phases in chosen):
            return ops.full(shape, 0)
        starts = [*zeros[1:], *(phases.first for phases in chosen), 0]
        limits = [*(phases.taps for phases in chosen), channels, *(phases.stop for phases in chosen), features]
        own, merged = _reverse(ops.slice_(weights, starts, limits), split), math.prod(shape.dims[rank + 1 :])
        padding = list(op["padding"])
        for d in split:
            first = origins[d] // factors[d]
            padding[d] = chosen[d].taps - 1 - first, first + counts[d] - image.dims[op["lhs_dims"][2 + d]]
        convolution = op.replace(
            [image, ops.reshape(own, (*own.dims[: rank + 1], merged))],
            shape.with_dims((images, *counts, merged)),
            rhs_dims=(rank + 1, rank, *range(rank)),
            out_dims=(0, rank + 1, *range(1, rank + 1)),
            padding=tuple(padding),
            lhs_dilation=tuple(
                dilation // factor for dilation, factor in zip(op["lhs_dilation"], factors, strict=True)
            ),
            window_reversal=(False,) * rank,
        )
        return ops.reshape(convolution, shape.dims)

    def joined(chosen: list[_Phases]) -> Instruction:
        d = len(chosen)
        if d == rank:
            return convolve(chosen)
        taps, longer = divmod(window[d], factors[d])
        kinds = _Phases(0, longer, taps + 1), _Phases(longer, factors[d], taps)
        return ops.concatenate([joined([*chosen, kind]) for kind in kinds if kind.stop], rank + 1 + d)

    result = _spoiled_by_holes(joined([]), weights) if op.dtype.is_float else joined([])
    result = ops.transpose(result, (0, *(n for d in range(1, rank + 1) for n in (d, rank + d)), 2 * rank + 1))
    result = ops.reshape(result, (images, *(n * s for n, s in zip(counts, factors, strict=True)), features))
    starts = [0, *(origin % factor for origin, factor in zip(origins, factors, strict=True)), 0]
    result = ops.slice_(result, starts, [a + n for a, n in zip(starts, (images, *pixels, features), strict=True)])
    places = [op["out_dims"][0], *op["out_dims"][2:], op["out_dims"][1]]
    return ops.transpose(result, np.argsort(places).tolist())


def _spoiled_by_holes(result: Instruction, weights: Instruction) -> Instruction:
    """NaN in each phase whose holes meet a weight that is not finite, which is any such weight of another phase.

    `weights` is [taps..., channel, phases..., feature], and `result` ends in the same phases and feature.
    """
    rank, add, zero = weights.shape.rank // 2 - 1, ops.reducer("add", S32), ops.constant(0, S32)
    bad = (~Array(weights).widened().apply("is_finite")).astype(S32).instruction
    (own,) = ops.reduce([bad], [zero], range(rank + 1), add)
    (every,) = ops.reduce([own], [zero], range(rank), add)
    spoiled = Array(every).broadcast(own.dims, [rank]) > Array(own)
    spoiled = spoiled.broadcast(result.dims, range(rank + 1, 2 * rank + 2))
    return spoiled.where(math.nan, Array(result)).instruction


def _reverse(array: Instruction, dimensions: list[int]) -> Instruction:
    return Instruction("reverse", array.shape, [array], {"dimensions": tuple(dimensions)}) if dimensions else array
