"""Adding the kernels of loops to a module in the LLVM dialect, whose own kernels become their steps."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache

from mlir import ir

from emitters.gpu.target import ALIGNMENT, GpuTarget, gpu_of
from emitters.ir.target import Config
from fusion.gpu.llvm_exits import convert
from fusion.gpu.loops.code import GROUP, THREAD, write_loop
from fusion.gpu.loops.layout import LoopLaunch, Steps
from fusion.gpu.outlining import Prototype, descendants
from fusion.native.pointers import PointerBuilder, call_attributes, define_global, pointer_type
from fusion.planning.program import Program
from indexing.rounding import round_up

_STEP_BARRIER = 1  # the group's own is number 0
_LEAST_REGISTERS = 128  # that a thread may always have. An estimate of what the steps of a loop need


def write_loops(
    module: ir.Module, loops: Mapping[LoopLaunch, Prototype], program: Program, steps: Steps, config: Config
) -> None:
    device = module.body.operations[0].operation
    body, symbols = device.regions[0].blocks[0], ir.SymbolTable(device)

    @cache
    def step_function(step: Prototype) -> str:
        function = symbols[step.symbol].operation.clone(ir.InsertionPoint(body)).operation
        _as_step(function, name := f"{step.symbol}_step", step.threads)
        return name

    @cache
    def constant(number: int) -> str:
        """In the code, so that LLVM folds it."""
        data = program.globals[number].array.tobytes()
        define_global(module, name := f"constant_{number}", data or bytes(1), ALIGNMENT, constant=True)
        body.append(ir.SymbolTable(module.operation)[name])
        return name

    for launch, prototype in loops.items():
        builder = PointerBuilder(module, prototype.symbol, [pointer_type()] * len(prototype.arguments), config)
        body.append(builder.function)
        write_loop(builder, launch, program, steps, step_function, constant)
    convert(module, config.target)
    symbols = ir.SymbolTable(device)
    for launch, prototype in loops.items():
        attributes = symbols[prototype.symbol].attributes
        attributes["nvvm.kernel"] = ir.UnitAttr.get()
        attributes["nvvm.maxntid"] = ir.DenseI32ArrayAttr.get([prototype.threads, 1, 1])
        attributes["nvvm.minctasm"] = ir.Attribute.parse(f"{_resident_groups(launch, gpu_of(config))} : i32")
        promises = [f"llvm.align = {ALIGNMENT} : i64"] * len(prototype.arguments)
        for number, unit in enumerate(launch.arguments):
            if unit not in launch.written and unit.bytes:  # its loads may then cross barriers, and leave loops
                promises[number] += f", llvm.noalias, llvm.readonly, llvm.dereferenceable = {unit.bytes} : i64"
        attributes["arg_attrs"] = ir.ArrayAttr.get([ir.Attribute.parse(f"{{{each}}}") for each in promises])


def _resident_groups(launch: LoopLaunch, gpu: GpuTarget) -> int:
    """On one multiprocessor. Unless told, ptxas gives up registers for an occupancy that a small grid never reaches."""
    roomy = gpu.unit_registers // _LEAST_REGISTERS // round_up(launch.threads, gpu.subgroup)
    return max(1, min(-(-launch.groups // gpu.units), roomy, gpu.unit_groups))


def _as_step(function: ir.Operation, name: str, threads: int) -> None:
    """A kernel becomes a function that is told its group and its thread, and whose barriers count only its threads."""
    attributes, entry, word = function.attributes, function.regions[0].blocks[0], ir.IntegerType.get_signless(32)
    promises = [*(attributes["arg_attrs"] if len(entry.arguments) else ()), *[ir.DictAttr.get()] * 2]
    given = {register: entry.add_argument(word, function.location) for register in (GROUP, THREAD)}
    for key in ("gpu.kernel", "gpu.known_block_size", "gpu.known_grid_size", "nvvm.kernel", "nvvm.maxntid"):
        del attributes[key]
    types = ", ".join(str(argument.type) for argument in entry.arguments)
    attributes["sym_name"] = ir.StringAttr.get(name)
    attributes["function_type"] = ir.Attribute.parse(f"!llvm.func<void ({types})>")
    attributes["arg_attrs"] = ir.ArrayAttr.get(promises)
    attributes["linkage"] = ir.Attribute.parse("#llvm.linkage<internal>")
    attributes["always_inline"] = attributes["convergent"] = ir.UnitAttr.get()
    for op in descendants(function):
        if op.name in given:
            op.result.replace_all_uses_with(given[op.name])
            op.erase()
        elif op.name == "nvvm.barrier0":
            with ir.InsertionPoint(op):
                operands = [
                    ir.Operation.create("llvm.mlir.constant", [word], [], {"value": ir.IntegerAttr.get(word, n)}).result
                    for n in (_STEP_BARRIER, threads)
                ]
                # PTX allows the `aligned` form only where the whole group takes the same path.
                intrinsic = {"intrin": ir.StringAttr.get("llvm.nvvm.barrier.cta.sync.count")}
                ir.Operation.create("llvm.call_intrinsic", [], operands, call_attributes(2) | intrinsic)
            op.erase()
