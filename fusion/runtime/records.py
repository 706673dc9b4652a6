"""C structs that Python and generated code share."""

from __future__ import annotations

import ctypes
from typing import Any


def record(name: str, members: str, /, **nested: Any) -> Any:
    """A C struct. A member is 64 bits wide unless it is written `name:32` or its type is in `nested`."""
    fields = []
    for member in members.split():
        member, _, bits = member.partition(":")
        fields.append((member, nested.get(member, ctypes.c_int32 if bits else ctypes.c_int64)))
    return type(name, (ctypes.Structure,), {"_fields_": fields})
