"""Reading programs. There is one importer, from StableHLO; every other format reaches it through jaxlib."""

from hlo.read.dumps import DumpedModule, list_modules
from hlo.read.errors import DynamicShapeError, ElidedConstantError, SeveralModulesError
from hlo.read.importer import import_stablehlo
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
