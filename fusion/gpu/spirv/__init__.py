"""The exit to SPIR-V for Vulkan 1.2, written straight from the outlined kernels.

MLIR's own conversion cannot say what the numerics policy needs: it marks no op as uncontractable, takes `math.fma` for
one rounding where Vulkan promises none, and has no compare and swap. It also binds each buffer by a descriptor, of
which a device may have few. Here buffers are addresses, and the one push constant points at a table of them.
"""

from __future__ import annotations

from typing import NamedTuple

from mlir import ir

from fusion.gpu.outlining import Prototype, children
from fusion.gpu.spirv.kernel import KernelWriter
from fusion.gpu.spirv.module import ModuleWriter


class Spirv(NamedTuple):
    """`kernels` has what the runtime must know of each. `capabilities` are SPIR-V's names."""

    binary: bytes
    capabilities: list[str]
    kernels: list[dict[str, int]]


def write_spirv(module: ir.Module, prototypes: list[Prototype]) -> Spirv:
    body, writer = module.body.operations[0].regions[0].blocks[0], ModuleWriter()
    tables = {op.attributes["sym_name"].value: op for op in children(body, "memref.global")}
    kernels = zip(children(body, "gpu.func"), prototypes, strict=True)
    needs = [KernelWriter(writer, tables).write(op, prototype) for op, prototype in kernels]
    if not prototypes:  # a module must have an entry point
        KernelWriter(writer, tables).finish("nothing", 1)
    return Spirv(writer.binary(), sorted(writer.capabilities), needs)
