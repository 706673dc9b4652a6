"""JAX's call for a CSR matrix times a dense one becomes an op of ours."""

from __future__ import annotations

from hlo import ops
from hlo.dtypes import F32, F64, S32, S64
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite_opcodes


def generate_sparse_products(computation: Computation) -> Computation:
    """This runs while arrays are logical. A call on complex or empty arrays, or in another form, stays foreign."""
    return rewrite_opcodes(computation, ("custom_call",), _generated)


def _generated(call: Instruction) -> Instruction | None:
    if call["target"] != "cpu_csr_sparse_dense_ffi" or call["has_side_effect"]:
        return None
    if len(call.operands) != 4 or len(call.shapes) != 1 or not all(x.shape.size for x in (call, *call.operands)):
        return None
    values, offsets, columns, dense = call.operands
    typed = values.dtype is dense.dtype is call.dtype and offsets.dtype is columns.dtype and offsets.dtype in (S32, S64)
    if not typed or call.dtype not in (F32, F64, S32, S64) or dense.shape.rank not in (1, 2):
        return None
    rows, width = offsets.shape.size - 1, dense.shape.size // dense.dims[0]
    if (
        call.dims != (rows, *dense.dims[1:])
        or values.dims != columns.dims
        or values.shape.rank * offsets.shape.rank != 1
    ):
        return None
    operands = [values, offsets, columns, ops.reshape(dense, (dense.dims[0], width))]
    product = Instruction("csr_dot", values.shape.with_dims((rows, width)), operands, None, call.name, call.source)
    return ops.reshape(product, call.dims)
