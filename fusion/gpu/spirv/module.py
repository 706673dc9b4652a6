"""SPIR-V's binary form: its numbers, the sections of a module, and types and constants that are declared once."""

from __future__ import annotations

import itertools
from collections.abc import Hashable
from typing import NamedTuple

import numpy as np


def _numbers(text: str) -> dict[str, int]:
    """Each name has the number after its `=`, or else one more than the name before."""
    found, number = {}, 0
    for word in text.split():
        name, _, given = word.partition("=")
        found[name] = number = int(given) if given else number + 1
    return found


OPCODES = _numbers("""
    ExtInstImport=11 ExtInst MemoryModel=14 EntryPoint ExecutionMode Capability TypeVoid=19 TypeBool TypeInt TypeFloat
    TypeVector TypeArray=28 TypeStruct=30 TypePointer=32 TypeFunction ConstantTrue=41 ConstantFalse Constant
    ConstantComposite Function=54 FunctionEnd=56 Variable=59 Load=61 Store AccessChain=65 Decorate=71 MemberDecorate
    CompositeConstruct=80 CompositeExtract ConvertFToU=109 ConvertFToS ConvertSToF ConvertUToF UConvert SConvert
    FConvert ConvertUToPtr=120 Bitcast=124 FNegate=127 IAdd FAdd ISub FSub IMul FMul UDiv SDiv FDiv UMod IsNan=156 IsInf
    LogicalEqual=164 LogicalNotEqual LogicalOr LogicalAnd LogicalNot Select IEqual INotEqual UGreaterThan SGreaterThan
    UGreaterThanEqual SGreaterThanEqual ULessThan SLessThan ULessThanEqual SLessThanEqual FOrdEqual FUnordNotEqual=183
    FOrdLessThan FOrdGreaterThan=186 FOrdLessThanEqual=188 FOrdGreaterThanEqual=190 ShiftRightLogical=194
    ShiftRightArithmetic ShiftLeftLogical BitwiseOr BitwiseXor BitwiseAnd Not BitCount=205 ControlBarrier=224
    AtomicLoad=227 AtomicCompareExchange=230 AtomicIAdd=234 AtomicSMin=236 AtomicUMin AtomicSMax AtomicUMax AtomicAnd
    AtomicOr LoopMerge=246 SelectionMerge Label Branch BranchConditional Return=253 GroupNonUniformShuffleXor=346
""")
GLSL = _numbers("RoundEven=2 Trunc FAbs SAbs Floor=8 Ceil Sqrt=31 UMin=38 SMin UMax=41 SMax Fma=50 FindUMsb=75")
STORAGE = _numbers("Input=1 Workgroup=4 Private=6 Function PushConstant=9 PhysicalStorageBuffer=5349")
DECORATIONS = _numbers("Block=2 BuiltIn=11 Offset=35 NoContraction=42")
_CAPABILITIES = _numbers("""
    Shader=1 Float64=10 Int64 Int64Atomics Int16=22 Int8=39 GroupNonUniformShuffle=65 StorageBuffer16BitAccess=4433
    StorageBuffer8BitAccess=4448 SignedZeroInfNanPreserve=4466 RoundingModeRTE PhysicalStorageBufferAddresses=5347
""")
_MAGIC, _VERSION = 0x07230203, 0x00010500
_PHYSICAL_ADDRESSING, _GLSL_MEMORY_MODEL = 5348, 1


class Scalar(NamedTuple):
    """Integers have no sign, as in MLIR. One of a single bit is a boolean."""

    is_float: bool
    bits: int

    @property
    def bytes(self) -> int:
        return self.bits // 8

    @property
    def integer(self) -> Scalar:
        return Scalar(False, self.bits)


BOOL, I32, I64, F32, F64 = Scalar(False, 1), Scalar(False, 32), Scalar(False, 64), Scalar(True, 32), Scalar(True, 64)


def encode(name: str, *operands: int) -> list[int]:
    return [len(operands) + 1 << 16 | OPCODES[name], *operands]


def text_words(text: str) -> list[int]:
    data = text.encode()
    return np.frombuffer(data + bytes(4 - len(data) % 4), "<u4").tolist()


class ModuleWriter:
    def __init__(self) -> None:
        self._ids = itertools.count(1)
        self._declared: dict[Hashable, int] = {}
        self.capabilities = {"Shader", "PhysicalStorageBufferAddresses"}
        self.entry_points: list[int] = []
        self.modes: list[int] = []
        self.decorations: list[int] = []
        self.declarations: list[int] = []
        self.functions: list[int] = []
        self.glsl = self.new_id()

    def new_id(self) -> int:
        return next(self._ids)

    def declare_type(self, name: str, *operands: int) -> int:
        if (name, operands) not in self._declared:
            self._declared[name, operands] = self.new_id()
            self.declarations += encode(name, self._declared[name, operands], *operands)
        return self._declared[name, operands]

    def type(self, scalar: Scalar, lanes: int = 1) -> int:
        if lanes > 1:
            return self.declare_type("TypeVector", self.type(scalar), lanes)
        if scalar == BOOL:
            return self.declare_type("TypeBool")
        if scalar.bits != 32:
            self.capabilities.add(f"{'Float' if scalar.is_float else 'Int'}{scalar.bits}")
        if scalar.is_float:
            return self.declare_type("TypeFloat", scalar.bits)
        return self.declare_type("TypeInt", scalar.bits, 0)

    def pointer(self, storage: str, pointee: int) -> int:
        return self.declare_type("TypePointer", STORAGE[storage], pointee)

    def array(self, scalar: Scalar, size: int) -> int:
        return self.declare_type("TypeArray", self.type(scalar), self.constant(I32, size))

    def constant(self, scalar: Scalar, bits: int) -> int:
        """The id of a constant, which is given by its bit pattern even if it is a float."""
        bits &= (1 << scalar.bits) - 1
        if scalar == BOOL:
            return self.declare_constant("ConstantTrue" if bits else "ConstantFalse", self.type(BOOL))
        words = (bits & 0xFFFF_FFFF, bits >> 32) if scalar.bits == 64 else (bits,)
        return self.declare_constant("Constant", self.type(scalar), *words)

    def declare_constant(self, name: str, kind: int, *operands: int) -> int:
        if (name, kind, operands) not in self._declared:
            self._declared[name, kind, operands] = self.new_id()
            self.declarations += encode(name, kind, self._declared[name, kind, operands], *operands)
        return self._declared[name, kind, operands]

    def variable(self, storage: str, pointee: int, *initializer: int) -> int:
        kind, result = self.pointer(storage, pointee), self.new_id()
        self.declarations += encode("Variable", kind, result, STORAGE[storage], *initializer)
        return result

    def decorate(self, target: int, decoration: str, *operands: int) -> None:
        self.decorations += encode("Decorate", target, DECORATIONS[decoration], *operands)

    def address_block(self) -> int:
        """The type of the push constants: one address."""
        known = ("TypeStruct", (self.type(I64),)) in self._declared
        block = self.declare_type("TypeStruct", self.type(I64))
        if not known:
            self.decorate(block, "Block")
            self.decorations += encode("MemberDecorate", block, 0, DECORATIONS["Offset"], 0)
        return block

    def binary(self) -> bytes:
        words = [_MAGIC, _VERSION, 0, self.new_id(), 0]
        for capability in sorted(self.capabilities):
            words += encode("Capability", _CAPABILITIES[capability])
        words += encode("ExtInstImport", self.glsl, *text_words("GLSL.std.450"))
        words += encode("MemoryModel", _PHYSICAL_ADDRESSING, _GLSL_MEMORY_MODEL)
        words += [*self.entry_points, *self.modes, *self.decorations, *self.declarations, *self.functions]
        return np.array(words, "<u4").tobytes()
