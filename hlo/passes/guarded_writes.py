"""A select between an array and an update of it becomes an update with a guard, which costs only what it writes.

Under `vmap`, every `cond` and `while_loop` around an update leaves such a select.
"""

from __future__ import annotations

from hlo import ops
from hlo.dtypes import S32, S64
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import everywhere, rewrite

# Estimates. Up to this size, a select of the whole array is a few instructions.
_FEW_ELEMENTS = 64
_LEAST_SAVING = 3  # the array has this many times the elements that are written
_LONGEST_CHAIN = 16


def guard_writes(computation: Computation) -> Computation:
    return everywhere(computation, _guard_each, ("while", "case"))


def _guard_each(computation: Computation) -> Computation:
    if not any(op.opcode in ("dynamic_update_slice", "scatter") for op in computation.instructions):
        return computation
    return rewrite(computation, _guarded)


def _guarded(select: Instruction) -> Instruction | None:
    if select.opcode != "select" or select.shape.size <= _FEW_ELEMENTS:
        return None
    guard, *choices = select.operands
    chains = [_versions(choice, guard) for choice in choices]
    array = next((version for version in chains[0] if version in chains[1]), None)
    if array is None:
        return None
    first, second = (chain[: chain.index(array)][::-1] for chain in chains)
    if _LEAST_SAVING * sum(_update(write).shape.size for write in first + second) > select.shape.size:
        return None
    for writes, wanted in ((first, True), (second, False)):
        for write in writes:
            array = (_guarded_scatter if write.opcode == "scatter" else _guarded_window)(write, array, guard, wanted)
    return array


def _versions(value: Instruction, guard: Instruction) -> list[Instruction]:
    """`value`, the array that it is an update of, and so on, as far as the guard can move into those updates."""
    chain = [value]
    while len(chain) < _LONGEST_CHAIN and (value.opcode == "dynamic_update_slice" or _takes_guard(value, guard)):
        chain.append(value := value.operands[0])
    return chain


def _update(write: Instruction) -> Instruction:
    return write.operands[2 if write.opcode == "scatter" else 1]


def _takes_guard(op: Instruction, guard: Instruction) -> bool:
    """Whether `op` is a scatter for each of whose windows the guard has one value."""
    if op.opcode != "scatter" or len(op.shapes) > 1 or not op["scatter_dims_to_operand_dims"]:
        return False
    return guard.opcode == "broadcast" and set(guard["dimensions"]) <= set(op["input_batching_dims"])


def _guarded_window(write: Instruction, array: Instruction, guard: Instruction, wanted: bool) -> Instruction:
    _, update, *starts = write.operands
    chosen, old = (Instruction("dynamic_slice", x.shape.with_dims(update.dims), [x, *starts]) for x in (guard, array))
    new = ops.elementwise("select", chosen, *((update, old) if wanted else (old, update)))
    return write.replace([array, new, *starts])


def _guarded_scatter(write: Instruction, array: Instruction, guard: Instruction, wanted: bool) -> Instruction:
    """A window that is out of bounds is dropped. An unsigned index that is too large for s64 stays out of bounds."""
    _, indices, updates = write.operands
    if not indices.dtype.is_signed:
        indices = ops.convert(indices, S32 if indices.dtype.bits < 32 else S64)
    places = dict(zip(write["input_batching_dims"], write["scatter_indices_batching_dims"], strict=True))
    chosen = ops.broadcast(guard.operands[0], indices.dims, [places[d] for d in guard["dimensions"]])
    nowhere = ops.full(indices.shape, -1)
    indices = ops.elementwise("select", chosen, *((indices, nowhere) if wanted else (nowhere, indices)))
    return write.replace([array, indices, updates])
