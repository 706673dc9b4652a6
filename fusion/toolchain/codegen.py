"""LLVM: optimising a module and generating its machine code."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from functools import cache

from mlir import ir

from emitters.ir.target import Target
from fusion.targets import is_x86
from fusion.toolchain.llvm_api import api, handle, run_mlir
from fusion.toolchain.repairs import prepare_for_codegen, restore_dominance, tunings_to_drop
from hlo.errors import FusionError

# An alloca escapes into a memref descriptor until instsimplify has folded that away.
_FIRST_PIPELINE = "always-inline,globaldce,function(instsimplify,sroa<modify-cfg>)"
# Kernels arrive vectorised and unrolled, so this only tidies up. Nothing here vectorises or reassociates.
_TIDYING = ("early-cse<memssa>", "instcombine<no-verify-fixpoint>", "simplifycfg")


def _loop_passes(most_trips: int, level: int) -> tuple[str, ...]:
    """Loops are unrolled in full or not at all, to 150 instructions at `level` 2 and to 300 at 3.

    GVN, indvars and partial unrolling gained little or nothing.
    """
    return (
        "early-cse",  # instcombine splits each address into a base and a constant, and so repeats the bases
        "loop-mssa(loop-rotate,licm)",
        f"loop-unroll<O{level};no-partial;no-peeling;no-runtime;full-unroll-max={most_trips}>",
        "simplifycfg",
        "sroa<modify-cfg>",  # a kernel's scratch only now has a type and offsets that it accepts
        "dse",
    )


class Effort(Enum):
    """How hard LLVM works on a module: its passes, and the level of its code generator."""

    # Code whose time does not count. It compiles in under half the time, and runs several times slower.
    COLD = _TIDYING, 0
    # On Zen 3, unrolling gains up to 25% on small matrix products. Longer loops would only cost time to compile.
    NORMAL = (*_TIDYING, *_loop_passes(8, 2)), 2
    # A buffer of an inlined kernel stays in registers only if every loop over it is unrolled.
    INLINING = (*_TIDYING, *_loop_passes(32, 3)), 2

    def __init__(self, passes: tuple[str, ...], level: int) -> None:
        self.pipeline, self.level = f"function({','.join(passes)})", level


_POSITION_INDEPENDENT, _SMALL_CODE_MODEL = 2, 3
_ASSEMBLY, _OBJECT = 0, 1


class LlvmModule:
    """The translation of a module in the LLVM dialect. It has its own context, so any one thread may work on it."""

    def __init__(self, module: ir.Module, target: Target, effort: Effort = Effort.NORMAL) -> None:
        llvm, self._target, self._effort = api(), target, effort
        context = llvm.LLVMContextCreate()
        self.close = weakref.finalize(self, llvm.LLVMContextDispose, context)  # and with it the module
        self.close.atexit = False
        llvm.LLVMContextSetDiscardValueNames(context, True)
        arguments = handle(module.operation), context
        self._module = run_mlir("mlirTranslateModuleToLLVMIR", module.context, arguments, "MLIR does not translate")
        llvm.LLVMSetTarget(self._module, target.triple.encode())
        llvm.LLVMSetModuleDataLayout(self._module, _data_layout(target))

    def optimize(self) -> None:
        for pipeline in (_FIRST_PIPELINE, self._effort.pipeline):
            self._run(pipeline)
            restore_dominance(self._module)
        prepare_for_codegen(self._module, self._target, self._effort.level)

    def _run(self, pipeline: str) -> None:
        llvm = api()
        with _machine(self._target, self._effort.level) as machine:
            options = llvm.LLVMCreatePassBuilderOptions()
            error = llvm.LLVMRunPasses(self._module, pipeline.encode(), machine, options)
            llvm.LLVMDisposePassBuilderOptions(options)
        if error:
            raise FusionError(f"LLVM's passes failed: {llvm.LLVMGetErrorMessage(error).decode()}")

    def text(self) -> str:
        return _take_message(api().LLVMPrintModuleToString(self._module))

    def assembly(self) -> str:
        llvm = api()
        copy = llvm.LLVMCloneModule(self._module)
        try:
            return self._emit(copy, _ASSEMBLY).decode(errors="replace")
        finally:
            llvm.LLVMDisposeModule(copy)

    def object_file(self) -> bytes:
        """Generate the object file. Call this last, since code generation rewrites the IR."""
        return self._emit(self._module, _OBJECT)

    def _emit(self, module: int, kind: int) -> bytes:
        llvm, message, buffer = api(), ctypes.c_void_p(), ctypes.c_void_p()
        with _machine(self._target, self._effort.level) as machine:
            failed = llvm.LLVMTargetMachineEmitToMemoryBuffer(
                machine, module, kind, ctypes.byref(message), ctypes.byref(buffer)
            )
        if failed:
            raise FusionError(f"LLVM cannot generate code: {_take_message(message)}")
        contents = ctypes.string_at(llvm.LLVMGetBufferStart(buffer), llvm.LLVMGetBufferSize(buffer))
        llvm.LLVMDisposeMemoryBuffer(buffer)
        return contents


@cache
def _idle_machines(target: Target, level: int) -> list[int]:
    return []


@contextmanager
def _machine(target: Target, level: int) -> Iterator[int]:
    """A target machine for one thread. They are kept, since each takes milliseconds to fill its tables."""
    idle = _idle_machines(target, level)
    try:
        machine = idle.pop()
    except IndexError:
        machine = _new_machine(target, level)
    try:
        yield machine
    finally:
        idle.append(machine)


@cache
def _data_layout(target: Target) -> int:
    with _machine(target, Effort.NORMAL.level) as machine:
        return api().LLVMCreateTargetDataLayout(machine)


def _new_machine(target: Target, level: int) -> int:
    """The chip's name only tunes, as a function attribute: it implies features that a hypervisor may have hidden."""
    llvm, triple = api(), target.triple.encode()
    backend, message = ctypes.c_void_p(), ctypes.c_void_p()
    if llvm.LLVMGetTargetFromTriple(triple, ctypes.byref(backend), ctypes.byref(message)):
        raise FusionError(f"LLVM cannot compile for {target.triple}: {_take_message(message)}")
    baseline = b"x86-64" if is_x86(target) else b"generic"
    features = ["+" + feature for feature in sorted(target.features)]
    features += ["-" + tuning for tuning in tunings_to_drop(target)]
    return llvm.LLVMCreateTargetMachine(
        backend, triple, baseline, ",".join(features).encode(), level, _POSITION_INDEPENDENT, _SMALL_CODE_MODEL
    )


def _take_message(message: int | ctypes.c_void_p) -> str:
    text = ctypes.string_at(message).decode(errors="replace")
    api().LLVMDisposeMessage(message)
    return text
