"""The MLIR modules of a planned program, in the order in which they are best compiled."""

from __future__ import annotations

from collections.abc import Iterator

from mlir import ir

from fusion.native.driver import emit_driver
from fusion.planning.cold import cold_kernels, is_cold_driver
from fusion.planning.planned import Planned
from fusion.runtime.abi import MAIN
from fusion.toolchain.lowering import COLD, INLINE


def emit_program(planned: Planned, profile: bool = False) -> Iterator[ir.Module]:
    """In the current context: the kernels to inline, the driver, and then the kernels that it calls."""
    yield from (_marked(planned.emit_kernel(k), k.symbol, INLINE) for k in planned.kernels if k.inline)
    driver, *copies = emit_driver(planned.program, planned.kernels, planned.config, profile)
    yield _marked(driver, MAIN, COLD) if is_cold_driver(planned.program) else driver
    yield from copies
    cold = cold_kernels(planned.program, planned.kernels, planned.config.target)
    # Cold kernels come last, since threads wait for the last batch.
    yield from (planned.emit_kernel(k) for k in planned.kernels if not k.inline and k not in cold)
    yield from (_marked(planned.emit_kernel(k), k.symbol, COLD) for k in planned.kernels if not k.inline and k in cold)


def _marked(module: ir.Module, function: str, mark: str) -> ir.Module:
    ir.SymbolTable(module.operation)[function].attributes[mark] = ir.UnitAttr.get()
    return module
