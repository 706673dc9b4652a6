"""From functions with `gpu.launch`es to the kernels of a `gpu.module`, each with its prototype and its launch."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from mlir import ir

from emitters.gpu.target import ALIGNMENT, STATIC_BYTES, GpuTarget
from fusion.toolchain.lowering import run_passes, verify
from indexing.rounding import round_up
from indexing.work import WorkDimensions


@dataclass(frozen=True)
class Prototype:
    """One launch of the plan `kernel`. `arguments` has the number of each of the plan's buffers that it uses.

    `dynamic_bytes` is all of `workgroup_bytes` if the launch has to ask for them, and else zero. The threads of a
    group work jointly if they have workgroup memory or a barrier. The groups of a `cooperative` launch are all
    resident at once, and it may have fewer than `grid` says.
    """

    symbol: str
    kernel: int
    arguments: tuple[int, ...]
    grid: tuple[int, int]
    threads: int
    workgroup_bytes: int
    dynamic_bytes: int
    is_joint: bool = False
    copies_async: bool = False
    size: int = 0  # its ops
    cooperative: bool = False


def outline(kernels: Iterable[ir.Module], gpu: GpuTarget) -> tuple[ir.Module, list[Prototype]]:
    """One module with all the launches, each checked against the device's limits. The given modules are used up."""
    whole, prototypes = ir.Module.create(), []
    whole.operation.attributes["gpu.container_module"] = ir.UnitAttr.get()
    name = {"sym_name": ir.StringAttr.get("kernels")}
    container = ir.Operation.create("gpu.module", attributes=name, regions=1, ip=ir.InsertionPoint(whole.body))
    body, symbols = container.regions[0].blocks.append(), set()
    for number, module in enumerate(kernels):
        verify(module, "from a GPU emitter")
        run_passes(module, ["gpu-kernel-outlining"])
        host, devices = next(children(module.body, "func.func")), ir.SymbolTable(module.operation)
        for step, launch in enumerate(children(host.regions[0].blocks[0], "gpu.launch_func")):
            device = devices[launch.attributes["kernel"].value[0]].regions[0].blocks[0]
            symbol = host.attributes["sym_name"].value + f"_{step}" * (step > 0)
            prototypes.append(_named(next(children(device, "gpu.func")), symbol, number, host, launch, gpu))
            for op in list(device.operations):
                if op.attributes["sym_name"].value not in symbols:  # a table is named after its content
                    symbols.add(op.attributes["sym_name"].value)
                    body.append(op)
    return whole, prototypes


def _named(
    function: ir.Operation, symbol: str, kernel: int, host: ir.Operation, launch: ir.Operation, gpu: GpuTarget
) -> Prototype:
    """Give an outlined function its name and the promises about its arguments."""
    arguments = [ir.BlockArgument(x).arg_number for x in launch.operands if isinstance(x.type, ir.MemRefType)]
    function.attributes["sym_name"] = ir.StringAttr.get(symbol)
    function.attributes["arg_attrs"] = ir.ArrayAttr.get([host.attributes["arg_attrs"][n] for n in arguments])
    shared = [x.type for x in list(function.regions[0].blocks[0].arguments)[len(arguments) :]]
    size = sum(round_up(kind.shape[0] * kind.element_type.width // 8, ALIGNMENT) for kind in shared)
    columns, rows, _, threads = (x.owner.attributes["value"].value for x in list(launch.operands)[:4])
    gpu.check(symbol, WorkDimensions(columns * rows, threads), size, len(arguments))
    dynamic = size if gpu.name == "cuda" and size > STATIC_BYTES else 0
    names = [op.name for op in descendants(function)]
    traits = bool(size) or "gpu.barrier" in names, "nvgpu.device_async_copy" in names, len(names)
    return Prototype(symbol, kernel, tuple(arguments), (columns, rows), threads, size, dynamic, *traits)


def children(block: ir.Block, name: str) -> Iterator[ir.Operation]:
    return (op.operation for op in block.operations if op.operation.name == name)


def descendants(module: ir.Module | ir.Operation) -> list[ir.Operation]:
    found: list[ir.Operation] = []

    def visit(op: ir.Operation) -> ir.WalkResult:
        found.append(op)
        return ir.WalkResult.ADVANCE

    module.operation.walk(visit)
    return found
