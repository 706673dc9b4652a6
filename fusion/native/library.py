"""The runtime library as a whole."""

from __future__ import annotations

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder.core import borrowed_context
from fusion.native.arena import emit_arenas
from fusion.native.pool import POOL_BYTES, emit_pool
from fusion.runtime.native import RuntimeCode
from fusion.toolchain import compile_objects


def runtime_code(config: Config) -> RuntimeCode:
    with borrowed_context():
        module = ir.Module.create()
        emit_arenas(module, config)
        emit_pool(module, config)
        return RuntimeCode(compile_objects([module], config), POOL_BYTES)
