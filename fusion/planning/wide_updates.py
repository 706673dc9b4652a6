"""An update of an array's interior from its own neighbours, as `u.at[1:-1].set(stencil(u))` is, in one pass.

In place, the update would have to be stored and then copied back. A select between it and the old array is not.
"""

from __future__ import annotations

from emitters.heroes.nanokernel.product import zero_pad
from hlo import ops
from hlo.dtypes import PRED
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite
from hlo.passes.simplify.movement import constant_starts

# On a Zen 5 the heat equation on 300x300 took 0.34 ms in place of 0.75.
_LEAST_ELEMENTS = 1024
_LEAST_SHARE = 0.75  # of the array, that the update covers
_MOST_SEARCHED = 500  # instructions


def select_wide_updates(computation: Computation) -> Computation:
    if not any(op.opcode == "dynamic_update_slice" for op in computation.instructions):
        return computation
    return rewrite(computation, _as_select)


def _as_select(op: Instruction) -> Instruction | None:
    if op.opcode != "dynamic_update_slice" or op.operands[1].shape.size < max(
        _LEAST_ELEMENTS, _LEAST_SHARE * op.shape.size
    ):
        return None
    array, update, *starts = op.operands
    low = [start for start in constant_starts(starts, op.dims, update.dims) if start is not None]
    if len(low) < len(starts) or not _reads_neighbours(update, array, tuple(low)):
        return None
    high = [size - start - inner for size, start, inner in zip(op.dims, low, update.dims, strict=True)]
    inside, new = (
        zero_pad(x, low, high, [0] * len(low)) for x in (ops.full(update.shape.with_dtype(PRED), True), update)
    )
    return ops.elementwise("select", inside, new, array)


def _reads_neighbours(update: Instruction, array: Instruction, starts: tuple[int, ...]) -> bool:
    seen, pending = {array}, [update]
    while pending and len(seen) < _MOST_SEARCHED:
        if (op := pending.pop()) not in seen and op.kind in ("elementwise", "movement"):
            if op.opcode == "slice" and op.operands[0] is array and op["starts"] != starts:
                return True
            seen.add(op)
            pending += op.operands
    return False
