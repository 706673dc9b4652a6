"""From a function with a `gpu.launch` to a kernel in a `gpu.module`, with its prototype and its launch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mlir import ir

from emitters.gpu.target import ALIGNMENT, GpuTarget
from fusion.toolchain.lowering import run_passes, verify
from indexing.rounding import round_up
from indexing.work import WorkDimensions


@dataclass(frozen=True)
class Prototype:
    """`arguments` has the number of each buffer of the plan that the kernel takes. Unused ones are gone."""

    symbol: str
    arguments: tuple[int, ...]
    grid: tuple[int, int]
    threads: int
    workgroup_bytes: int


def outline(kernels: Iterable[tuple[ir.Module, WorkDimensions]], gpu: GpuTarget) -> tuple[ir.Module, list[Prototype]]:
    """One module with all the kernels, each checked against the device's limits. The given modules are used up."""
    whole, prototypes = ir.Module.create(), []
    whole.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
    name = {"sym_name": ir.StringAttr.get("kernels")}
    container = ir.Operation.create("gpu.module", attributes=name, regions=1, ip=ir.InsertionPoint(whole.body))
    body, symbols = container.regions[0].blocks.append(), set()
    for module, work in kernels:
        verify(module, "from a GPU emitter")
        run_passes(module, ["gpu-kernel-outlining"])
        host, device = (next(children(module.body, name)) for name in ("func.func", "gpu.module"))
        launch = next(children(host.regions[0].blocks[0], "gpu.launch_func"))
        arguments = [ir.BlockArgument(x).arg_number for x in launch.operands if isinstance(x.type, ir.MemRefType)]
        kernel, symbol = next(children(device.regions[0].blocks[0], "gpu.func")), host.attributes["sym_name"].value
        kernel.attributes["sym_name"] = ir.StringAttr.get(symbol)
        kernel.attributes["arg_attrs"] = ir.ArrayAttr.get([host.attributes["arg_attrs"][n] for n in arguments])
        shared = [x.type for x in list(kernel.regions[0].blocks[0].arguments)[len(arguments) :]]
        size = sum(round_up(kind.shape[0] * kind.element_type.width // 8, ALIGNMENT) for kind in shared)
        gpu.check(symbol, work, size, len(arguments))
        prototypes.append(Prototype(symbol, tuple(arguments), gpu.grid(work.groups), work.items, size))
        for op in list(device.regions[0].blocks[0].operations):
            if op.attributes["sym_name"].value not in symbols:  # a table is named after its content
                symbols.add(op.attributes["sym_name"].value)
                body.append(op)
    return whole, prototypes


def children(block: ir.Block, name: str) -> Iterator[ir.Operation]:
    return (op.operation for op in block.operations if op.operation.name == name)


def descendants(module: ir.Module | ir.Operation) -> list[ir.Operation]:
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found
