"""The arrays that a function closes over, where JAX puts them in its module as constants.

The largest become further parameters of our program, which point at the module's own memory. So they are not hashed,
the compiler never sees their values, and its code serves any others of the same shapes.
"""

from __future__ import annotations

import hashlib
from types import SimpleNamespace
from typing import Any

import numpy as np
from jaxlib.mlir import ir, passmanager

from hlo.frozen import frozen

_LIFTED_BYTES = 1 << 20  # the passes look into no constant of this size, and it takes 0.5 ms to hash


@frozen
class Captured:
    """`digest` covers all of a module but its locations and the values of `lifted`."""

    digest: bytes = b""
    lifted: tuple[Any, ...] = ()  # attributes

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(memoryview(attribute)) for attribute in self.lifted)


UNKNOWN = Captured()


def find_captured(module: Any, may_lift: bool) -> Captured:
    copy, digest, lifted = module.operation.clone(ip=False), hashlib.sha256(), dict[Any, int]()
    with module.context:
        manager = passmanager.PassManager.parse("builtin.module(strip-debuginfo)")
        manager.enable_verifier(False)
        manager.run(copy)
        for op in _liftable(copy) if may_lift else ():
            number = lifted.setdefault(op.attributes["value"], len(lifted))
            op.attributes["value"] = ir.DenseElementsAttr.get(np.array(number))
    copy.write_bytecode(SimpleNamespace(write=digest.update))
    copy.erase()
    return Captured(digest.digest(), tuple(lifted))


def _liftable(module: Any) -> list[Any]:
    """The large constants, unless a function is referred to by something that cannot pass it further arguments."""
    found: dict[str, list[Any]] = {"stablehlo.constant": [], "stablehlo.composite": [], "stablehlo.custom_call": []}
    advance = ir.WalkResult.ADVANCE

    def visit(op: Any) -> Any:
        if op.name in found:
            found[op.name].append(op)
        return advance

    module.walk(visit)
    constants, composites, calls = found.values()
    if composites or any(
        "called_computations" in op.attributes and len(op.attributes["called_computations"]) for op in calls
    ):
        return []
    return [op for op in constants if _buffer_bytes(value_of(op)) >= _LIFTED_BYTES]


def value_of(op: Any) -> Any:
    """The attribute of a dense constant, or None. The bindings refuse to hand over a complex one."""
    if op.name != "stablehlo.constant" or isinstance(op.result.type.element_type, ir.ComplexType):
        return None
    value = op.attributes["value"]
    return value if isinstance(value, ir.DenseElementsAttr) else None


def _buffer_bytes(attribute: Any) -> int:
    """0 for a splat, and for a type that the bindings give no buffer of."""
    try:
        return 0 if attribute is None or attribute.is_splat else memoryview(attribute).nbytes
    except (BufferError, TypeError, ValueError):
        return 0
