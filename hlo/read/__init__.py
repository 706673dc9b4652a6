"""Reading programs. There is one importer, from StableHLO; every other format reaches it through jaxlib."""

import importlib
from typing import TYPE_CHECKING, Any

from hlo.read.errors import DynamicShapeError, ElidedConstantError, SeveralModulesError
from hlo.read.importer import import_stablehlo

if TYPE_CHECKING:
    from hlo.read.dumps import DumpedModule, list_modules
    from hlo.read.source import read_module

__all__ = [
    "DumpedModule",
    "DynamicShapeError",
    "ElidedConstantError",
    "SeveralModulesError",
    "import_stablehlo",
    "list_modules",
    "read_module",
]

# A module that JAX hands over needs no reader of files, so these load on first use.
_HOMES = {"DumpedModule": "dumps", "list_modules": "dumps", "read_module": "source"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
