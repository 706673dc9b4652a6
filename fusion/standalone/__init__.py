"""A module as an object file and a C header, which need nothing but the C library."""

from __future__ import annotations

import hashlib
import re
from dataclasses import dataclass

from fusion.compiler import refuse_foreign
from fusion.planning.planned import Planned
from fusion.standalone.header import FORMAT_VERSION, c_header
from fusion.standalone.object_file import object_file
from hlo.errors import FusionError

_IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Standalone:
    object_file: bytes
    header: str


def build_standalone(planned: Planned, name: str | None = None) -> Standalone:
    """`name` begins every name in the header. The default is the module's, made into an identifier."""
    if name is None:
        name = re.sub(r"^(?![A-Za-z])", "module_", re.sub(r"[^A-Za-z0-9]+", "_", planned.module.name).strip("_"))
    if not _IDENTIFIER.fullmatch(name):
        raise FusionError(f"the name {name!r} must be a C identifier that starts with a letter")
    refuse_foreign(planned)
    # A header of another format or for other shapes names another symbol, and so does not link.
    entry = planned.module.entry
    signature = repr([[(value.dtype, value.dims) for value in group] for group in (entry.parameters, entry.roots)])
    symbol = f"{name}_v{FORMAT_VERSION}_{hashlib.sha256(signature.encode()).hexdigest()[:8]}"
    return Standalone(object_file(planned, symbol), c_header(planned, name, symbol))
