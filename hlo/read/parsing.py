"""From StableHLO text or bytecode to a verified MLIR module."""

from __future__ import annotations

import re
from collections.abc import Mapping

from jaxlib.mlir import ir
from jaxlib.mlir._mlir_libs import _jax_mlir_ext
from jaxlib.mlir.dialects import chlo, mhlo, sdy, stablehlo

from hlo.errors import FusionError
from hlo.read import lowering

BYTECODE_MAGIC = b"ML\xefR"


def new_context() -> ir.Context:
    """A context without threads, so that it works in a forked child."""
    registry = ir.DialectRegistry()
    _jax_mlir_ext.register_dialects(registry)
    context = ir.Context()
    context.enable_multithreading(False)
    context.append_dialect_registry(registry)
    stablehlo.register_dialect(context)
    chlo.register_dialect(context)
    mhlo.register_mhlo_dialect(context)
    sdy.register_dialect(context)
    return context


def parse(code: str | bytes, context: ir.Context, filename: str, lines: Mapping[str, int] | None = None) -> ir.Module:
    """Parse text, bytecode or a portable artifact, whose producer string starts with StableHLO."""
    if "!quant." in code if isinstance(code, str) else b"quant" in code:
        lowering.load_quant_dialect(context)
    try:
        if isinstance(code, bytes) and code.startswith(BYTECODE_MAGIC) and b"StableHLO_v" in code[:32]:
            return stablehlo.deserialize_portable_artifact(context, code)
        return ir.Module.parse(code, context)
    except ir.MLIRError as error:
        if not error.error_diagnostics:
            raise FusionError(f"{filename}: {error}") from None
        first = error.error_diagnostics[0]
        where = str(first.location)
        if position := re.search(r'"-":(\d+):(\d+)', where):
            where = f"{filename}:{position[1]}:{position[2]}"
        elif name := re.search(r'"(?:[^"]*/)?([^"]*)"', where):
            where = f"{filename}{f':{lines[name[1]]}' if lines and name[1] in lines else ''}: {name[1]}"
        else:
            where = filename
        raise FusionError(f"{where}: {first.message[:1000]}") from None
    except ValueError as error:
        raise FusionError(f"{filename}: {error}") from None


def verified_bytecode(
    code: str | bytes, context: ir.Context, filename: str, lines: Mapping[str, int] | None = None
) -> bytes:
    return lowering.bytecode(parse(code, context, filename, lines).operation)
