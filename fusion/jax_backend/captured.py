"""The arrays that a function closes over, where JAX puts them in its module as constants.

The largest become further parameters of our program, which point at the module's own memory. So they are not hashed,
the compiler never sees their values, and its code serves any others of the same shapes.
"""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
from jaxlib.mlir import ir

_PRINTED_ELEMENTS = 1024  # a larger constant is left out of a module's text, since its bytes are faster to hash
_LIFTED_BYTES = 1 << 20  # the passes look into no constant of this size, and it takes 0.5 ms to hash

_RESOURCE = "dense_resource<"  # what stands for a constant that is left out, or whose data lies outside the module
_UNCHANGEABLE_CALLEE = re.compile(r"decomposition = @|called_computations = \[@")


@dataclass(frozen=True)
class Captured:
    """`digest` covers all of a module but its locations and the values of `lifted`. It is None if nothing can."""

    digest: bytes | None
    lifted: tuple[Any, ...] = ()  # attributes

    @property
    def arrays(self) -> tuple[np.ndarray, ...]:
        return tuple(np.asarray(memoryview(attribute)) for attribute in self.lifted)


UNKNOWN = Captured(None)


def find_captured(module: Any, may_lift: bool) -> Captured:
    text = _text(module, _PRINTED_ELEMENTS)
    constants = _large_constants(module) if _RESOURCE in text else []
    if len(constants) != text.count(_RESOURCE):
        text, constants = _text(module, None), []
        if _RESOURCE in text:
            return UNKNOWN
    digest, lifted = hashlib.sha256(text.encode()), dict[Any, int]()
    may_lift = may_lift and bool(constants) and not _UNCHANGEABLE_CALLEE.search(text)
    for attribute in constants:
        if may_lift and memoryview(attribute).nbytes >= _LIFTED_BYTES:
            digest.update(lifted.setdefault(attribute, len(lifted)).to_bytes(8))
        else:
            digest.update(np.asarray(memoryview(attribute)).data)
    return Captured(digest.digest(), tuple(lifted))


def _text(module: Any, most_elements: int | None) -> str:
    return module.operation.get_asm(
        large_elements_limit=most_elements, print_generic_op_form=True, use_local_scope=True, assume_verified=True
    )


def _large_constants(module: Any) -> list[Any]:
    """The values of those that are left out of the text, if their types have the buffer protocol."""
    found = []

    def visit(op: Any) -> Any:
        value = value_of(op)
        if value is not None and len(value) > _PRINTED_ELEMENTS and not value.is_splat and _has_buffer(value):
            found.append(value)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found


def value_of(op: Any) -> Any:
    """The attribute of a dense constant, or None. The bindings refuse to hand over a complex one."""
    if op.name != "stablehlo.constant" or isinstance(op.result.type.element_type, ir.ComplexType):
        return None
    value = op.attributes["value"]
    return value if isinstance(value, ir.DenseElementsAttr) else None


def _has_buffer(attribute: Any) -> bool:
    try:
        return bool(memoryview(attribute).nbytes)
    except (BufferError, TypeError, ValueError):
        return False
