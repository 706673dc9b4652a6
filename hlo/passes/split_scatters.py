"""Many updates to a small array, as in a histogram, go to private copies, so that threads can share them out.

The split depends on the shapes alone, so the bits are the same for every thread count.
"""

from __future__ import annotations

import math

from hlo import ops
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite_opcodes
from hlo.passes.simplify.bodies import commutative_opcode

# Estimates. A part must be worth a thread, and have enough updates for each element to pay for its own copy.
_MOST_PARTS = 128
_PART_UPDATES = 1 << 14
_UPDATES_PER_ELEMENT = 16
_CLOSE_BYTES, _GAP_BYTES = 1024, 128


def split_scatters(computation: Computation) -> Computation:
    return rewrite_opcodes(computation, ("scatter",), _in_parts, inside=("while", "case"))


def _in_parts(op: Instruction) -> Instruction | None:
    opcode = commutative_opcode(op["body"])
    if opcode not in ("add", "maximum", "minimum") or not (op.dtype.is_integer or op.dtype.bits >= 32):
        return None
    operand, indices, updates = op.operands
    # The first dimension of both the indices and the updates must run over index vectors.
    if op["input_batching_dims"] or op["index_vector_dim"] == 0 or 0 in op["update_window_dims"]:
        return None
    most = min(_MOST_PARTS, updates.shape.size // max(_PART_UPDATES, _UPDATES_PER_ELEMENT * op.shape.size))
    parts = next((parts for parts in range(most, 1, -1) if updates.dims[0] % parts == 0), None)
    if parts is None:
        return None
    least, greatest = (-math.inf, math.inf) if op.dtype.is_float else op.dtype.integer_range
    neutral = ops.constant({"add": -0.0, "maximum": least, "minimum": greatest}[opcode], op.dtype)
    # Small copies lie a cache line apart, which threads would otherwise share. Updates to the gap are sliced away.
    spaced = op.shape.rank == 1 and op["inserted_window_dims"] and op.shape.bytes < _CLOSE_BYTES
    dims = (op.dims[0] + _GAP_BYTES // op.dtype.bytes,) if spaced else op.dims
    copies = ops.broadcast(neutral, (parts, *dims), ())
    shifted = ("update_window_dims", "inserted_window_dims", "scatter_dims_to_operand_dims")
    partial = op.replace(
        [copies, *(ops.reshape(x, (parts, x.dims[0] // parts, *x.dims[1:])) for x in (indices, updates))],
        copies.shape,
        input_batching_dims=(0,),
        scatter_indices_batching_dims=(0,),
        index_vector_dim=op["index_vector_dim"] + 1,
        **{name: tuple(d + 1 for d in op[name]) for name in shifted},
    )
    partial = ops.slice_along(partial, 1, 0, op.dims[0]) if spaced else partial
    return ops.elementwise(opcode, operand, ops.reduce([partial], [neutral], [0], op["body"])[0])
