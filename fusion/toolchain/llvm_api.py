"""The C API of the MLIR and LLVM libraries that the MLIR bindings load.

llvmlite offers neither LICM nor CSE outside its whole O1 pipeline, which takes five times as long as ours, and it
serialises every call. These calls take any pipeline, release the GIL, and are safe side by side in separate contexts.
"""

from __future__ import annotations

import ctypes
import platform
import threading
from collections.abc import Callable, Iterator, Sequence
from ctypes import c_bool, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from functools import cache
from typing import Any

from mlir import ir

from fusion.host import mlir_library
from hlo.errors import FusionError

MESSAGE_LIMIT = 2000  # a diagnostic may quote a whole function

Ref = int  # anything that the C API points to

_REF = c_void_p
_OnDiagnostic = ctypes.CFUNCTYPE(c_bool, _REF, _REF)
_OnText = ctypes.CFUNCTYPE(None, _REF, c_size_t, _REF)

# These take one reference and give another.
_LINKS = """
    CreateBuilderInContext GetBasicBlockTerminator GetElementType GetFirstBasicBlock GetFirstFunction
    GetFirstInstruction GetFirstUse GetInstructionParent GetModuleContext GetNextBasicBlock GetNextFunction
    GetNextInstruction GetNextUse GetPoison GetUser GlobalGetValueType Int32TypeInContext Int64TypeInContext
    Int8TypeInContext Int16TypeInContext IsAConstant IsAPHINode IsASelectInst IsAShuffleVectorInst IsAStoreInst
    TypeOf
"""

# The result, then the arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "mlirContextAttachDiagnosticHandler": (c_uint64, _REF, _OnDiagnostic, _REF, _REF),
    "mlirContextDetachDiagnosticHandler": (None, _REF, c_uint64),
    "mlirDiagnosticPrint": (None, _REF, _OnText, _REF),
    "mlirModuleCreateParse": (_REF, _REF, c_char_p, c_size_t),
    "mlirOperationVerify": (c_bool, _REF),
    "mlirPassManagerRunOnOp": (c_bool, _REF, _REF),
    "mlirTranslateModuleToLLVMIR": (_REF, _REF, _REF),
    "LLVMContextCreate": (_REF,),
    "LLVMContextDispose": (None, _REF),
    "LLVMContextSetDiscardValueNames": (None, _REF, c_int),
    "LLVMCreatePassBuilderOptions": (_REF,),
    "LLVMCreateTargetDataLayout": (_REF, _REF),
    "LLVMCreateTargetMachine": (_REF, _REF, c_char_p, c_char_p, c_char_p, c_int, c_int, c_int),
    "LLVMDisposeMemoryBuffer": (None, _REF),
    "LLVMDisposeMessage": (None, _REF),
    "LLVMDisposeModule": (None, _REF),
    "LLVMDisposePassBuilderOptions": (None, _REF),
    "LLVMCloneModule": (_REF, _REF),
    "LLVMGetBufferSize": (c_size_t, _REF),
    "LLVMGetBufferStart": (_REF, _REF),
    "LLVMGetErrorMessage": (c_char_p, _REF),
    "LLVMGetTargetFromTriple": (c_int, c_char_p, _REF, _REF),
    "LLVMParseCommandLineOptions": (None, c_int, _REF, c_char_p),
    "LLVMPrintModuleToString": (_REF, _REF),
    "LLVMRunPasses": (_REF, _REF, c_char_p, _REF, _REF),
    "LLVMSetModuleDataLayout": (None, _REF, _REF),
    "LLVMSetTarget": (None, _REF, c_char_p),
    "LLVMTargetMachineEmitToMemoryBuffer": (c_int, _REF, _REF, c_int, _REF, _REF),
    "LLVMVerifyModule": (c_int, _REF, c_int, _REF),
    # For reading and editing instructions.
    **{f"LLVM{name}": (_REF, _REF) for name in _LINKS.split()},
    **{f"LLVM{name}": (c_uint, _REF) for name in ("CountIncoming", "GetNumOperands", "GetTypeKind", "GetVectorSize")},
    "LLVMAddIncoming": (None, _REF, _REF, _REF, c_uint),
    "LLVMBuildCall2": (_REF, _REF, _REF, _REF, _REF, c_uint, c_char_p),
    "LLVMBuildGEP2": (_REF, _REF, _REF, _REF, _REF, c_uint, c_char_p),
    "LLVMBuildLoad2": (_REF, _REF, _REF, _REF, c_char_p),
    **{f"LLVMBuild{name}": (_REF, _REF, _REF, _REF, c_char_p) for name in ("BitCast", "SExt", "Trunc")},
    "LLVMFunctionType": (_REF, _REF, _REF, c_uint, c_int),
    "LLVMGetInlineAsm": (_REF, _REF, c_char_p, c_size_t, c_char_p, c_size_t, c_int, c_int, c_int, c_int),
    "LLVMGetModuleDataLayout": (_REF, _REF),
    "LLVMSizeOfTypeInBits": (c_uint64, _REF, _REF),
    "LLVMIsALoadInst": (_REF, _REF),
    "LLVMSetAlignment": (None, _REF, c_uint),
    "LLVMBuildPhi": (_REF, _REF, _REF, c_char_p),
    "LLVMBuildShuffleVector": (_REF, _REF, _REF, _REF, _REF, c_char_p),
    "LLVMConstInt": (_REF, _REF, c_uint64, c_int),
    "LLVMConstVector": (_REF, _REF, c_uint),
    "LLVMDisposeBuilder": (None, _REF),
    "LLVMGetIncomingBlock": (_REF, _REF, c_uint),
    "LLVMGetIntrinsicDeclaration": (_REF, _REF, c_uint, _REF, c_size_t),
    "LLVMGetMaskValue": (c_int, _REF, c_uint),
    "LLVMGetOperand": (_REF, _REF, c_uint),
    "LLVMInstructionEraseFromParent": (None, _REF),
    "LLVMInstructionRemoveFromParent": (None, _REF),
    "LLVMInsertIntoBuilder": (None, _REF, _REF),
    "LLVMLookupIntrinsicID": (c_uint, c_char_p, c_size_t),
    "LLVMPositionBuilderBefore": (None, _REF, _REF),
    "LLVMReplaceAllUsesWith": (None, _REF, _REF),
    "LLVMSetOperand": (None, _REF, c_uint, _REF),
    "LLVMSetVolatile": (None, _REF, c_int),
    "LLVMVectorType": (_REF, _REF, c_uint),
}

# These take long, and release the GIL. The rest keep it: while Python emits, getting it back takes 5 ms each time.
_LONG = (
    "mlirModuleCreateParse",
    "mlirPassManagerRunOnOp",
    "mlirTranslateModuleToLLVMIR",
    "LLVMRunPasses",
    "LLVMTargetMachineEmitToMemoryBuffer",
)

_SETTINGS = (
    # A select in a kernel depends on data, so as a branch it would be mispredicted.
    b"-x86-cmov-converter=false",
    # It takes a twentieth of the time on AMD's chips, which reorder instructions for themselves as Intel's do.
    b"-disable-post-ra",
    # Instructions keep the emitters' order. Short of registers, the scheduler puts interleaved chains one after the
    # other, which made long transcendentals a quarter slower on Zen 3.
    b"-enable-misched=false",
    # Cold code takes the usual instruction selector too. The fast one reads 16 bytes for a select of one float.
    b"-fast-isel=false",
    b"-global-isel=false",
    # Simulating a loop's iterations took a third of the passes' time, and let LLVM unroll four times its limit.
    b"-unroll-max-iteration-count-to-analyze=0",
)


_X86_SETTINGS = (
    # Strength reduction takes an eighth of a compile. With x86's scaled addresses it gained 1% on Zen 3. Arm has none.
    b"-disable-lsr",
    # In LLVM 22 it stores the wrong bytes of a shuffle that has poison lanes, and it made no kernel faster.
    b"-lower-interleaved-accesses=false",
)

_LOADING = threading.Lock()


def api() -> Any:
    """The library, with its x86 and Arm back ends ready. It is not the LLVM inside llvmlite or jaxlib."""
    if _load.cache_info().currsize:
        return _load()
    with _LOADING:
        return _load()


@cache
def _load() -> Any:
    try:
        library, releasing = ctypes.PyDLL(str(mlir_library())), ctypes.CDLL(str(mlir_library()))
        for name in _LONG:
            setattr(library, name, getattr(releasing, name))
        for name, (result, *arguments) in _SIGNATURES.items():
            function = getattr(library, name)
            function.restype, function.argtypes = result, arguments
        for backend in ("X86", "AArch64"):
            for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter"):
                getattr(library, f"LLVMInitialize{backend}{part}")()
    except (OSError, AttributeError) as error:
        raise FusionError(f"this build of the MLIR bindings does not expose LLVM's C API: {error}") from None
    settings = (b"fusion", *_SETTINGS, *(_X86_SETTINGS if platform.machine() == "x86_64" else ()))
    library.LLVMParseCommandLineOptions(len(settings), (c_char_p * len(settings))(*settings), None)
    return library


_capsule_name = ctypes.PYFUNCTYPE(c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, c_char_p)(("PyCapsule_GetPointer", ctypes.pythonapi))
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))


def handle(wrapper: Any) -> int:
    """What the C API knows an object of the MLIR bindings by."""
    capsule = wrapper._CAPIPtr
    return _capsule_pointer(capsule, _capsule_name(capsule))


def chain(first: Ref | None, following: Callable[[Ref], Ref | None]) -> Iterator[Ref]:
    """The items of one of LLVM's linked lists."""
    while first:
        yield first
        first = following(first)


def instructions_of(function: Ref) -> Iterator[Ref]:
    llvm = api()
    for block in chain(llvm.LLVMGetFirstBasicBlock(function), llvm.LLVMGetNextBasicBlock):
        yield from chain(llvm.LLVMGetFirstInstruction(block), llvm.LLVMGetNextInstruction)


def users_of(value: Ref) -> Iterator[Ref]:
    llvm = api()
    return map(llvm.LLVMGetUser, chain(llvm.LLVMGetFirstUse(value), llvm.LLVMGetNextUse))


def functions_of(module: Ref) -> Iterator[Ref]:
    return chain(api().LLVMGetFirstFunction(module), api().LLVMGetNextFunction)


def array(items: Sequence[Ref]) -> object:
    return _array_type(len(items))(*items)


@cache
def _array_type(length: int) -> Any:
    """ctypes keeps these only until the next collection, and each takes long to make."""
    return c_void_p * length


def run_mlir(name: str, context: ir.Context, arguments: tuple[object, ...], failure: str) -> Any:
    """Call a function that gives zero when it fails, and then raise `failure` with MLIR's diagnostics."""
    library, pieces = api(), []
    collect = _OnText(lambda start, length, _: pieces.append(ctypes.string_at(start, length)))

    @_OnDiagnostic  # the bindings' own handlers crash when they are reached without the GIL
    def note(diagnostic: int, _: int) -> bool:
        pieces.append(b": ")
        library.mlirDiagnosticPrint(diagnostic, collect, None)
        return True

    handler = library.mlirContextAttachDiagnosticHandler(handle(context), note, None, None)
    try:
        result = getattr(library, name)(*arguments)
    finally:
        library.mlirContextDetachDiagnosticHandler(handle(context), handler)
    if not result:
        raise FusionError(failure + b"".join(pieces)[:MESSAGE_LIMIT].decode(errors="replace"))
    return result


def parse_module(bytecode: bytes) -> ir.Module:
    """In the current context. `Module.parse` would keep the GIL."""
    context = ir.Context.current
    module = run_mlir("mlirModuleCreateParse", context, (handle(context), bytecode, len(bytecode)), "invalid MLIR")
    return ir.Module._CAPICreate(_new_capsule(module, b"mlir.ir.Module._CAPIPtr", None))
