"""JAX's calls of LAPACK and cuSOLVER on small matrices become ops of ours, so that a loop around them stays ours."""

from __future__ import annotations

import re
from typing import Any

from hlo.dtypes import C64, C128, F32, F64, S32, DType
from hlo.ir import Computation, Instruction
from hlo.passes.expand import decompositions
from hlo.passes.expand.array import Array
from hlo.passes.rewrite import rewrite_opcodes
from hlo.shape import Shape

LARGEST_ORDER = 128  # at this size our kernels are still 1.6 to 2.9 times as fast as OpenBLAS on Zen 3

CUDA_TARGETS = ("cusolver_potrf_ffi", "cusolver_getrf_ffi", "cu_lu_pivots_to_permutation")

_TARGET = re.compile(r"(?:lapack_([sdcz])|cusolver_)(potrf|getrf|trsm|syevd|gesdd|geqrf|orgqr)_ffi")
_TYPES = {"s": F32, "d": F64, "c": C64, "z": C128}
_LOWER = {ord("L"): True, ord("U"): False}
_LEFT = {ord("L"): True, ord("R"): False}
_UNIT = {ord("U"): True, ord("N"): False}
_TRANSPOSES = {ord("N"): "NO_TRANSPOSE", ord("T"): "TRANSPOSE", ord("C"): "ADJOINT"}


def generate_small_lapack(computation: Computation) -> Computation:
    """This runs while arrays are still complex and logical. A call in any form but JAX's own stays foreign."""
    return rewrite_opcodes(computation, ("custom_call",), _generated)


def _generated(call: Instruction) -> Instruction | list[Instruction] | None:
    if call["has_side_effect"] or not call.operands:
        return None
    if call["target"] == "cu_lu_pivots_to_permutation":
        return _permutation(call)
    if not (match := _TARGET.fullmatch(call["target"])):
        return None
    dtype, routine, config = _TYPES.get(match[1], call.operands[0].dtype), match[2], dict(call["config"])
    operands = [Shape(operand.dtype, operand.dims) for operand in call.operands]
    if routine in decompositions.ROUTINES:
        return decompositions.decomposed(routine, call, config) if _is_plain(call, dtype, config) else None
    if len(operands) != (2 if routine == "trsm" else 1):
        return None
    if any(shape.dtype is not dtype or shape.rank < 2 or not shape.size for shape in operands):
        return None
    *batch, height, width = operands[0].dims
    if max(height, width) > LARGEST_ORDER or (routine != "getrf" and height != width):
        return None

    results, attributes = [operands[-1]], dict[str, Any]()
    if routine == "trsm":
        attributes = {
            "left_side": _LEFT.get(config.get("side", 0)),
            "unit_diagonal": _UNIT.get(config.get("diag", 0)),
            "transpose_a": _TRANSPOSES.get(config.get("trans_x", 0)),
        }
        if list(results[0].dims[:-2]) != batch or results[0].dims[-2 if attributes["left_side"] else -1] != width:
            return None
    else:
        pivots = [Shape(S32, (*batch, min(height, width)))] if routine == "getrf" else []
        results += [*pivots, Shape(S32, tuple(batch))]
    if routine != "getrf":
        attributes["lower"] = config.get("lower", _LOWER.get(config.get("uplo", 0)))
    layouts = [_lapack_layout(shape, shape.dtype is dtype) for shape in (*operands, *results)]
    given = [tuple(layout) for key in ("operand_layouts", "result_layouts") for layout in config.get(key, ())]
    if None in attributes.values() or given != layouts or [Shape(s.dtype, s.dims) for s in call.shapes] != results:
        return None
    opcode = "triangular_solve" if routine == "trsm" else routine
    return Instruction(opcode, results, call.operands, attributes, call.name, call.source)


def _permutation(call: Instruction) -> Instruction | None:
    pivots, dims = Array(call.operands[0]), call.dims
    if not dims or dims[-1] > LARGEST_ORDER or pivots.dims[:-1] != dims[:-1] or {pivots.dtype, call.dtype} != {S32}:
        return None
    return permutation_of(pivots, dims[-1])


def permutation_of(pivots: Array, height: int) -> Instruction:
    """The row that ends up in each place, found by undoing the swaps, last first. The pivots count from zero."""
    dims = (*pivots.dims[:-1], height)
    row = Array.iota(S32, dims, len(dims) - 1)
    for step in reversed(range(min(pivots.dims[-1], height))):
        other = pivots.take(step).broadcast(dims, range(len(dims) - 1))
        other = ((other >= 0) & (other < height)).where(other, step)
        row = row.eq(step).where(other, row.eq(other).where(step, row))
    return row.instruction


def as_lapack_call(op: Instruction) -> Instruction:
    """A `potrf` or a `getrf` as the call that it came from."""
    letter = next(letter for letter, dtype in _TYPES.items() if dtype is op.dtype)
    config: dict[str, Any] = {"uplo": ord("L" if op["lower"] else "U")} if op.opcode == "potrf" else {}
    for key, shapes in (("operand_layouts", [op.operands[0].shape]), ("result_layouts", op.shapes)):
        config[key] = tuple(_lapack_layout(shape, shape.dtype is op.dtype) for shape in shapes)
    attributes = {"target": f"lapack_{letter}{op.opcode}_ffi", "config": tuple(sorted(config.items()))}
    return Instruction(
        "custom_call", op.shapes, op.operands, attributes | {"has_side_effect": False}, op.name, op.source
    )


def _is_plain(call: Instruction, dtype: DType, config: dict[str, Any]) -> bool:
    """Whether a call takes real matrices, and it and its results are laid out as for LAPACK."""
    if dtype.is_complex or not call.operands or any(x.dtype is not dtype or not x.shape.size for x in call.operands):
        return False
    rank, batch = call.operands[0].shape.rank, call.operands[0].dims[:-2]
    shapes = [*(operand.shape for operand in call.operands), *call.shapes]
    given = [tuple(layout) for key in ("operand_layouts", "result_layouts") for layout in config.get(key, ())]
    batched = rank >= 2 and all(shape.dims[: rank - 2] == batch for shape in shapes)
    return batched and given == [_lapack_layout(shape, shape.rank == rank) for shape in shapes]


def _lapack_layout(shape: Shape, is_matrix: bool) -> tuple[int, ...]:
    """From minor to major: each matrix of a batch is column-major."""
    order = tuple(reversed(range(shape.rank)))
    return (order[1], order[0], *order[2:]) if is_matrix else order
