"""Hoists scratch to the entry of its function."""

from __future__ import annotations

import math
from collections import Counter

from mlir import ir

from emitters.values.builder.editing import body_of, enclosing_function, find_ops
from hlo.errors import FusionError

# Every kernel runs on a stack of the runtime's, which is this long. It is address space only: the scratch of a built-in
# emitter is at most about the L2 cache.
STACK_BYTES = 16 << 20
MAX_SCRATCH_BYTES = STACK_BYTES // 2


def hoist_scratch(module: ir.Module) -> None:
    """LLVM grows the stack each time that it passes an alloca anywhere else, and never keeps that one in registers."""
    totals: Counter[str] = Counter()
    for alloca in find_ops(module, "memref.alloca"):
        if not len(alloca.operands):
            function, kind = enclosing_function(alloca), alloca.result.type
            totals[function.attributes["sym_name"].value] += math.prod(kind.shape) * _element_bytes(kind.element_type)
            if (first := body_of(function).operations[0].operation) != alloca:
                alloca.move_before(first)
    for name, total in totals.items():
        if total > MAX_SCRATCH_BYTES:
            raise FusionError(f"{name} takes {total:,} bytes of scratch, and the limit is {MAX_SCRATCH_BYTES:,}")


def _element_bytes(element: ir.Type) -> int:
    return -(-getattr(element, "width", 64) // 8)
