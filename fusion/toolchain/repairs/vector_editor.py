"""Building vector instructions inside an optimised LLVM module."""

from __future__ import annotations

from collections.abc import Sequence

from fusion.toolchain.llvm_api import Ref, api, array

_VECTOR_TYPE_KIND = 13
_MASK_BITS = 64  # in the widest mask register


def is_odd(lanes: int) -> bool:
    """Whether a length is not a power of two."""
    return bool(lanes & (lanes - 1))


class VectorEditor:
    """`shuffles` and `selects` list those that were built or seen, so that no later rewrite walks the module again."""

    def __init__(self, module: Ref) -> None:
        self.llvm, self.module = api(), module
        self.context = self.llvm.LLVMGetModuleContext(module)
        self.builder = self.llvm.LLVMCreateBuilderInContext(self.context)
        self.word = self.llvm.LLVMInt32TypeInContext(self.context)
        self.byte = self.llvm.LLVMInt8TypeInContext(self.context)
        self.shuffles: list[Ref] = []
        self.selects: list[Ref] = []
        self._lengths: dict[Ref, int] = {}
        self._constants: dict[tuple[int, ...], Ref] = {}
        self._intrinsics: dict[tuple[object, ...], tuple[Ref, Ref]] = {}

    def close(self) -> None:
        self.llvm.LLVMDisposeBuilder(self.builder)

    def lanes(self, value: Ref) -> int:
        """Of a vector, or 0."""
        llvm = self.llvm
        kind = llvm.LLVMTypeOf(value)
        if kind not in self._lengths:
            self._lengths[kind] = llvm.LLVMGetVectorSize(kind) if llvm.LLVMGetTypeKind(kind) == _VECTOR_TYPE_KIND else 0
        return self._lengths[kind]

    def bits(self, value: Ref) -> int:
        llvm = self.llvm
        return llvm.LLVMSizeOfTypeInBits(llvm.LLVMGetModuleDataLayout(self.module), llvm.LLVMTypeOf(value))

    def picks(self, shuffle: Ref) -> list[int]:
        """A poison lane is -1."""
        return [self.llvm.LLVMGetMaskValue(shuffle, lane) for lane in range(self.lanes(shuffle))]

    def integers(self, kind: Ref, values: Sequence[int]) -> Ref:
        """A constant vector, with poison for each -1."""
        llvm, key = self.llvm, (kind, *values)
        if key not in self._constants:
            numbers = [llvm.LLVMGetPoison(kind) if n < 0 else llvm.LLVMConstInt(kind, n, False) for n in values]
            self._constants[key] = llvm.LLVMConstVector(array(numbers), len(numbers))
        return self._constants[key]

    def shuffle(self, first: Ref, second: Ref, picks: Sequence[int]) -> Ref:
        result = self.llvm.LLVMBuildShuffleVector(self.builder, first, second, self.integers(self.word, picks), b"")
        if self.llvm.LLVMIsAShuffleVectorInst(result):
            self.shuffles.append(result)
        return result

    def call(self, name: bytes, types: Sequence[Ref], operands: Sequence[Ref]) -> Ref:
        """`types` choose among the intrinsic's overloads."""
        llvm, key = self.llvm, (name, *types)
        if key not in self._intrinsics:
            number = llvm.LLVMLookupIntrinsicID(name, len(name))
            callee = llvm.LLVMGetIntrinsicDeclaration(self.module, number, array(types), len(types))
            self._intrinsics[key] = llvm.LLVMGlobalGetValueType(callee), callee
        return llvm.LLVMBuildCall2(self.builder, *self._intrinsics[key], array(operands), len(operands), b"")

    def resized_type(self, value: Ref, lanes: int) -> Ref:
        return self.llvm.LLVMVectorType(self.llvm.LLVMGetElementType(self.llvm.LLVMTypeOf(value)), lanes)

    def resized(self, value: Ref, lanes: int) -> Ref:
        """The first `lanes` of a vector, or the vector followed by poison."""
        own = self.lanes(value)
        if own == lanes:
            return value
        if self.llvm.LLVMIsAConstant(value):
            return self.shuffle(value, value, [*range(min(own, lanes)), *[-1] * (lanes - own)])
        if lanes < own:
            return self.part(value, 0, lanes)
        if lanes > _MASK_BITS and is_odd(own) and self.bits(value) == own:  # LLVM 22 aborts on splitting this
            return self.cast_like(self.resized(self.as_bytes(value), lanes), value)
        return self.with_part(self.llvm.LLVMGetPoison(self.resized_type(value, lanes)), 0, value)

    def as_bytes(self, value: Ref) -> Ref:
        """A mask with a byte to each lane. Bytes stay as they are."""
        return self.llvm.LLVMBuildSExt(self.builder, value, self.llvm.LLVMVectorType(self.byte, self.lanes(value)), b"")

    def cast_like(self, value: Ref, like: Ref) -> Ref:
        """The inverse of `as_bytes(like)`, at any length."""
        return self.llvm.LLVMBuildTrunc(self.builder, value, self.resized_type(like, self.lanes(value)), b"")

    def part(self, whole: Ref, start: int, lanes: int) -> Ref:
        """`start` is a multiple of `lanes`."""
        types = [self.resized_type(whole, lanes), self.llvm.LLVMTypeOf(whole)]
        return self.call(b"llvm.vector.extract", types, [whole, self._index(start)])

    def with_part(self, whole: Ref, start: int, part: Ref) -> Ref:
        types, operands = [self.llvm.LLVMTypeOf(whole), self.llvm.LLVMTypeOf(part)], [whole, part, self._index(start)]
        return self.call(b"llvm.vector.insert", types, operands)

    def _index(self, value: int) -> Ref:
        return self.llvm.LLVMConstInt(self.llvm.LLVMInt64TypeInContext(self.context), value, False)
