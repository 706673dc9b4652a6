"""Dots, convolutions, Fourier transforms and triangular systems."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from hlo.dtypes import F32, PRED
from hlo.ir import Instruction
from tools.differential.model.elementwise import refuse_subnormals
from tools.differential.model.folds import is_whole, padded, taps
from tools.differential.model.values import OpenResultError, Value, cast, format_of, rounded, wide

_SLACK = 8  # times the textbook bound on a transform or a solve
_BLOCK = 1300  # terms of a product that may be added in turn, before their sum joins the others


def product(op: Instruction, operands: Sequence[Value], strict: bool) -> Value:
    function: Callable[..., np.ndarray] = _dot if op.opcode == "dot" else _convolution
    x, dtype = [wide(value.array) for value in operands], op.dtype
    if dtype.is_integer or dtype is PRED:
        return Value(cast(function(op, *(a.astype(np.uint64) for a in x)), dtype))
    for value in () if strict else operands:
        refuse_subnormals(value.array)
    if dtype.is_complex and not all(np.isfinite(a).all() for a in x):
        raise OpenResultError("complex infinities are open")
    result = function(op, *x) + 0
    sizes = [np.where(np.isfinite(a), np.abs(a), 0) for a in x]
    size, form = function(op, *sizes), format_of(F32 if dtype.is_narrow_float else dtype)
    if all(value.error is None for value in operands) and all(map(is_whole, x)) and (size <= form.whole).all():
        exact = wide(cast(result, dtype)) == result
        if dtype.bits == 4 and (result != result).any():
            raise OpenResultError("the type has no NaN")
        # The sign of a zero depends on the complex formula, and on whether a lone product is added to zero.
        if op.opcode == "dot" and math.prod(x[0].shape[d] for d in op["lhs_contracting"]) == 1:
            exact &= result != 0
        if dtype.is_complex:
            exact &= (result.real != 0) & (result.imag != 0)
        return rounded(result, dtype, np.where(exact | (result != result), 0, 1e-300))
    terms = function(op, *(np.ones(a.shape) for a in x)).real + 4
    steps = np.minimum(terms, _BLOCK + terms / 100)
    carried = function(op, *(a + value.bounds for a, value in zip(sizes, operands, strict=True))) - size
    error = np.abs(carried) + steps * form.eps * (size + carried) + terms * form.tiny
    return rounded(result, dtype, np.where(size + error < form.largest, error, np.inf))


def _dot(op: Instruction, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    def matrices(x: np.ndarray, side: str) -> np.ndarray:
        batch, contracting = op[f"{side}_batch"], op[f"{side}_contracting"]
        groups = batch, [d for d in range(x.ndim) if d not in batch + contracting], contracting
        moved = x.transpose([d for group in groups for d in group])
        return moved.reshape([math.prod(x.shape[d] for d in group) for group in groups])

    return (matrices(lhs, "lhs") @ matrices(rhs, "rhs").swapaxes(1, 2)).reshape(op.dims)


def _convolution(op: Instruction, lhs: np.ndarray, rhs: np.ndarray) -> np.ndarray:
    lhs, rhs = lhs.transpose(op["lhs_dims"]), rhs.transpose(op["rhs_dims"])
    batch, features, *counts = dims = [op.dims[d] for d in op["out_dims"]]
    groups, channels = op["feature_group_count"] * op["batch_group_count"], rhs.shape[1]
    total = np.zeros((groups, batch * math.prod(counts), features // groups), lhs.dtype)
    if total.size:
        rhs = np.flip(rhs, tuple(2 + d for d, flipped in enumerate(op["window_reversal"]) if flipped))
        lhs = padded(lhs, np.zeros(()), [(0, 0), (0, 0), *op["padding"]], (1, 1, *op["lhs_dilation"]))
        numbers = (1, 1, *rhs.shape[2:]), (1, 1, *op["window_strides"]), (1, 1, *op["rhs_dilation"])
        for tap, x in zip(np.ndindex(*rhs.shape[2:]), taps(lhs, *numbers, (*lhs.shape[:2], *counts)), strict=True):
            x = np.stack(np.split(np.moveaxis(x, 1, -1), groups, -1 if op["feature_group_count"] > 1 else 0))
            weights = rhs[(..., *tap)].reshape(groups, features // groups, channels).swapaxes(1, 2)
            total += x.reshape(groups, total.shape[1], channels) @ weights
    ordered = np.moveaxis(total.swapaxes(0, 1).reshape(batch, *counts, features), -1, 1).reshape(dims)
    return ordered.transpose(np.argsort(op["out_dims"]))


def moderate(value: Value) -> np.ndarray:
    x = wide(value.exact)
    if not ((np.abs(x) < 1e10) & ((np.abs(x) > 1e-10) | (x == 0))).all():
        raise OpenResultError("the error bound needs operands far from overflow")
    return x


def fft(op: Instruction, operand: Value) -> Value:
    x, lengths = moderate(operand), op["fft_length"]
    axes = tuple(range(-len(lengths), 0))
    result = getattr(np.fft, op["fft_type"].lower() + "n")(x, lengths, axes)
    size = np.sqrt((np.abs(x) ** 2).sum(axes, keepdims=True) * 2) / (math.prod(lengths) if "I" in op["fft_type"] else 1)
    size = np.maximum(size, np.abs(result))
    return rounded(
        result, op.dtype, _SLACK * math.log2(2 * math.prod(lengths)) * format_of(op.dtype).eps * size + 1e-300
    )


def triangular(op: Instruction, operands: Sequence[Value]) -> Value:
    a = moderate(operands[0])
    n, adjoint = a.shape[-1], lambda m: m.swapaxes(-1, -2).conj()
    lower, kept = np.tril(a if op["lower"] else adjoint(a)), np.tri(n, dtype=bool)
    try:
        if op.opcode == "cholesky":
            a = lower + adjoint(np.tril(lower, -1))
            result = np.linalg.cholesky(a) if op["lower"] else adjoint(np.linalg.cholesky(a))
            kept = kept if op["lower"] else kept.T
        else:
            a = np.where(np.eye(n, dtype=bool) & op["unit_diagonal"], 1, lower if op["lower"] else adjoint(lower))
            a = {"NO_TRANSPOSE": a, "TRANSPOSE": a.swapaxes(-1, -2), "ADJOINT": adjoint(a)}[op["transpose_a"]]
            b, kept = moderate(operands[1]), np.ones((1, 1), bool)
            result = np.linalg.solve(a, b) if op["left_side"] else adjoint(np.linalg.solve(adjoint(a), adjoint(b)))
        condition = np.linalg.cond(a).max()
    except np.linalg.LinAlgError:
        raise OpenResultError("the matrix is singular") from None
    if not condition < 100:
        raise OpenResultError("the matrix is ill-conditioned")
    error = _SLACK * n * condition * format_of(op.dtype).eps * np.abs(result).max() + 1e-300
    return rounded(result, op.dtype, np.broadcast_to(np.where(kept, error, np.inf), result.shape))
