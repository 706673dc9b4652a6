"""The exits through LLVM: NVVM to PTX, and ROCDL to AMDGPU assembly. Neither needs a vendor's maths library."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Collection
from functools import cache

from llvmlite import binding as llvm
from mlir import ir

from emitters.gpu.target import ALIGNMENT, GpuTarget
from emitters.ir.target import Target
from fusion.gpu.outlining import descendants
from fusion.toolchain.llvm_api import api, handle, run_mlir
from fusion.toolchain.lowering import run_passes, verify
from indexing.rounding import round_up

# The conversions to NVVM and ROCDL would make these calls to libdevice and OCML. Each is an instruction.
_INTRINSICS = {
    **{f"math.{name}": f"llvm.{name}" for name in ("floor", "ceil", "trunc", "roundeven", "sqrt", "fma")},
    **{f"math.{name}": f"llvm.{name}" for name in ("ctlz", "ctpop")},
    "math.absf": "llvm.fabs",
    "math.absi": "llvm.abs",
}
_WORKGROUP_SPACE, _MONOTONIC = 3, 2
DYNAMIC_MEMORY = "dynamic_workgroup_memory"


def lower(module: ir.Module, gpu: GpuTarget) -> None:
    """To the LLVM dialect, with NVVM's or ROCDL's ops and launch bounds."""
    module.context.get_dialect_descriptor("nvvm" if gpu.name == "cuda" else "rocdl")
    for op in descendants(module):
        if op.name in _INTRINSICS:
            _call_intrinsic(op)
        elif op.name == "memref.atomic_yield":  # it does not lower if its value has folded to a constant
            value = op.operands[0]
            op.operands[0] = ir.Operation.create("llvm.freeze", [value.type], [value], ip=ir.InsertionPoint(op)).result
    convert(module, gpu)
    word = ir.IntegerType.get_signless(64)
    relaxed, scope = ir.IntegerAttr.get(word, _MONOTONIC), "device" if gpu.name == "cuda" else "agent"
    for op in descendants(module):
        if op.name == "llvm.mlir.global" and op.attributes["addr_space"].value == _WORKGROUP_SPACE:
            op.attributes["alignment"] = ir.IntegerAttr.get(word, ALIGNMENT)
        elif op.name in ("llvm.atomicrmw", "llvm.cmpxchg"):  # they order nothing else, so they need no fence
            op.attributes["ordering" if op.name == "llvm.atomicrmw" else "success_ordering"] = relaxed
            op.attributes["syncscope"] = ir.StringAttr.get(scope)


def convert(module: ir.Module, gpu: Target) -> None:
    bare = "use-bare-ptr-memref-call-conv=1"
    if gpu.name == "cuda":
        passes = f"convert-nvgpu-to-nvvm,convert-scf-to-cf,convert-gpu-to-nvvm{{{bare}}}"
    else:
        passes = f"convert-scf-to-cf,convert-gpu-to-rocdl{{{bare} chipset={gpu.cpu}}}"
    verify(module, "after outlining")
    run_passes(module, [f"gpu.module({passes},reconcile-unrealized-casts)"])


def use_dynamic_memory(module: ir.Module, kernels: Collection[str]) -> None:
    """The workgroup arrays of these kernels become parts of one external array, whose size a launch gives."""
    device, parse = module.body.operations[0].operation, ir.Attribute.parse
    symbols, name = ir.SymbolTable(device), {"global_name": ir.FlatSymbolRefAttr.get(DYNAMIC_MEMORY)}
    attributes = {
        "sym_name": ir.StringAttr.get(DYNAMIC_MEMORY),
        "global_type": parse("!llvm.array<0 x i8>"),
        "linkage": parse("#llvm.linkage<external>"),
        "addr_space": parse(f"{_WORKGROUP_SPACE} : i32"),
        "alignment": parse(f"{ALIGNMENT} : i64"),
    }
    at = ir.InsertionPoint.at_block_begin(device.regions[0].blocks[0])
    ir.Operation.create("llvm.mlir.global", attributes=attributes, regions=1, ip=at)
    for kernel in sorted(kernels):
        offset = 0
        for op in descendants(symbols[kernel].operation):
            array = symbols[op.attributes["global_name"].value].operation if op.name == "llvm.mlir.addressof" else None
            if array is not None and array.attributes["addr_space"].value == _WORKGROUP_SPACE:
                with ir.InsertionPoint(op):
                    start = ir.Operation.create(op.name, [op.result.type], [], name).result
                    step = {"elem_type": parse("i8"), "rawConstantIndices": parse(f"array<i32: {offset}>")}
                    part = ir.Operation.create("llvm.getelementptr", [start.type], [start], step).result
                count, bits = map(int, re.findall(r"\d+", str(array.attributes["global_type"])))
                offset += round_up(count * bits // 8, ALIGNMENT)
                op.result.replace_all_uses_with(part)
                op.erase()
                symbols.erase(array)


def erase(module: ir.Module, kernels: Collection[str]) -> None:
    symbols = ir.SymbolTable(module.body.operations[0].operation)
    for kernel in kernels:
        symbols.erase(symbols[kernel])


def _call_intrinsic(op: ir.Operation) -> None:
    with ir.InsertionPoint(op):
        operands = list(op.operands)
        if op.name in ("math.absi", "math.ctlz"):  # no operand is poison
            false = ir.BoolAttr.get(False)
            operands.append(ir.Operation.create("arith.constant", [false.type], [], {"value": false}).result)
        attributes = {
            "intrin": ir.StringAttr.get(_INTRINSICS[op.name]),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
        }
        call = ir.Operation.create("llvm.call_intrinsic", [op.result.type], operands, attributes)
    op.result.replace_all_uses_with(call.result)
    op.erase()


def optimized(module: ir.Module, gpu: GpuTarget) -> llvm.ModuleRef:
    """A lowered module in llvmlite, which has the AMDGPU back end that the LLVM of the MLIR bindings lacks."""
    machine = _machine(gpu)
    parsed = llvm.parse_assembly(_translate(module))
    parsed.triple, parsed.data_layout = gpu.triple, str(machine.target_data)
    parsed.verify()
    tuning = llvm.create_pipeline_tuning_options(speed_level=2)
    tuning.loop_vectorization = tuning.slp_vectorization = False
    passes = llvm.create_pass_builder(machine, tuning)
    passes.getModulePassManager().run(parsed, passes)
    return parsed


def assembly(module: llvm.ModuleRef, gpu: GpuTarget) -> str:
    return _machine(gpu).emit_assembly(module)


def _translate(module: ir.Module) -> str:
    library, device = api(), module.body.operations[0].operation
    context = library.LLVMContextCreate()
    try:
        arguments = handle(device), context
        translated = run_mlir("mlirTranslateModuleToLLVMIR", module.context, arguments, "MLIR does not translate")
        message = library.LLVMPrintModuleToString(translated)
        text = ctypes.string_at(message).decode()
        library.LLVMDisposeMessage(message)
        return text
    finally:
        library.LLVMContextDispose(context)


def _machine(gpu: GpuTarget) -> llvm.TargetMachine:
    _load_back_ends()
    features = ",".join("+" + feature for feature in sorted(gpu.features))
    return llvm.Target.from_triple(gpu.triple).create_target_machine(gpu.cpu, features, opt=2, codemodel="default")


@cache
def _load_back_ends() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
