"""Pads vectors whose length is not a power of two, wherever LLVM's code generator would take them apart lane by lane.

It does so for a value that passes from one block to another, such as a loop's accumulator, and for a shuffle that
changes the length. That is slow to run and slower to compile. Arithmetic stays as it is, so padding costs no work.
Loads are split here too: LLVM 22 can abort when it splits two such loads that overlap.
This comes after LLVM's passes, which move values between blocks and would undo it.
"""

from __future__ import annotations

from collections.abc import Sequence

from emitters.target import Target
from fusion.toolchain.llvm_api import Ref, api, array, call_intrinsic, chain, functions_of, instructions_of
from fusion.toolchain.targets import is_x86
from indexing.rounding import power_of_two_above

_VECTOR_TYPE_KIND = 13


def pad_odd_vectors(module: Ref, target: Target) -> None:
    widest = "avx512f" in target.features and target.vector_bytes == 64
    x86_bits = 512 if widest else 256 if "avx" in target.features else 128
    padder = _Padder(module, api().LLVMGetModuleContext(module), x86_bits if is_x86(target) else 0)
    try:
        for function in functions_of(module):
            padder.pad(function)
    finally:
        api().LLVMDisposeBuilder(padder.builder)


def _is_odd(lanes: int) -> bool:
    return bool(lanes & (lanes - 1))


class _Padder:
    def __init__(self, module: Ref, context: Ref, x86_bits: int) -> None:
        self.llvm, self.module, self._x86_bits = api(), module, x86_bits
        self._wholes: dict[Ref, Ref] = {}  # the padded vector that each replacement is the start of
        self.builder = self.llvm.LLVMCreateBuilderInContext(context)
        self._word = self.llvm.LLVMInt32TypeInContext(context)
        self._zero = self.llvm.LLVMConstInt(self.llvm.LLVMInt64TypeInContext(context), 0, False)
        self._lengths: dict[Ref, int] = {}
        self._odd: list[Ref] = []  # the values that may still pass between blocks

    def pad(self, function: Ref) -> None:
        llvm, self._odd = self.llvm, []
        for op, lanes in [(op, lanes) for op in instructions_of(function) if (lanes := self._lanes(op))]:
            if llvm.LLVMIsAShuffleVectorInst(op):
                if _is_odd(lanes) or _is_odd(self._lanes(llvm.LLVMGetOperand(op, 0))):
                    self._replace(op, self._shuffle(op, lanes), lanes)
            elif _is_odd(lanes) and llvm.LLVMIsALoadInst(op):
                self._replace(op, self._load(op, lanes), lanes)
            elif _is_odd(lanes) and llvm.LLVMIsAPHINode(op):
                self._replace(op, self._phi(op, lanes), lanes)
            elif _is_odd(lanes):
                self._odd.append(op)
        for op in self._odd:
            self._cross_blocks(op)

    def _lanes(self, value: Ref) -> int:
        """Of a vector, or 0."""
        llvm = self.llvm
        kind = llvm.LLVMTypeOf(value)
        if kind not in self._lengths:
            self._lengths[kind] = llvm.LLVMGetVectorSize(kind) if llvm.LLVMGetTypeKind(kind) == _VECTOR_TYPE_KIND else 0
        return self._lengths[kind]

    def _resized_type(self, value: Ref, lanes: int) -> Ref:
        return self.llvm.LLVMVectorType(self.llvm.LLVMGetElementType(self.llvm.LLVMTypeOf(value)), lanes)

    def _resized(self, value: Ref, lanes: int) -> Ref:
        """The first `lanes` of a vector, or the vector followed by poison."""
        llvm, own = self.llvm, self._lanes(value)
        if own == lanes:
            return value
        kind = self._resized_type(value, lanes)
        if llvm.LLVMIsAConstant(value):
            picks = [*range(min(own, lanes)), *[-1] * (lanes - own)]
            return llvm.LLVMBuildShuffleVector(self.builder, value, value, self._mask(picks), b"")
        name = b"llvm.vector.insert" if lanes > own else b"llvm.vector.extract"
        operands = [llvm.LLVMGetPoison(kind), value, self._zero] if lanes > own else [value, self._zero]
        return call_intrinsic(self.builder, self.module, name, [kind, llvm.LLVMTypeOf(value)], operands)

    def _mask(self, picks: Sequence[int]) -> Ref:
        llvm, word = self.llvm, self._word
        numbers = [llvm.LLVMGetPoison(word) if pick < 0 else llvm.LLVMConstInt(word, pick, False) for pick in picks]
        return llvm.LLVMConstVector(array(numbers), len(numbers))

    def _replace(self, op: Ref, padded: Ref, lanes: int) -> None:
        llvm, value = self.llvm, self._resized(padded, lanes)
        self._wholes[value] = padded
        llvm.LLVMReplaceAllUsesWith(op, value)
        llvm.LLVMInstructionEraseFromParent(op)
        if _is_odd(lanes) and not llvm.LLVMIsAConstant(value):
            self._odd.append(value)

    def _shuffle(self, op: Ref, lanes: int) -> Ref:
        llvm = self.llvm
        sources = [llvm.LLVMGetOperand(op, number) for number in range(2)]
        length = self._lanes(sources[0])
        width = power_of_two_above(max(lanes, length))
        picks = [llvm.LLVMGetMaskValue(op, lane) for lane in range(lanes)]
        mask = self._mask([pick if pick < length else pick - length + width for pick in picks] + [-1] * (width - lanes))
        llvm.LLVMPositionBuilderBefore(self.builder, op)
        return llvm.LLVMBuildShuffleVector(self.builder, *(self._source(each, width) for each in sources), mask, b"")

    def _load(self, op: Ref, lanes: int) -> Ref:
        """One load for each power of two in the length."""
        llvm, width, pointer = self.llvm, power_of_two_above(lanes), self.llvm.LLVMGetOperand(op, 0)
        element = llvm.LLVMGetElementType(llvm.LLVMTypeOf(op))
        llvm.LLVMPositionBuilderBefore(self.builder, op)
        whole, done = llvm.LLVMGetPoison(self._resized_type(op, width)), 0
        while done < lanes:
            count = 1 << (lanes - done).bit_length() - 1
            offset = array([llvm.LLVMConstInt(self._word, done, False)])
            address = llvm.LLVMBuildGEP2(self.builder, element, pointer, offset, 1, b"")
            piece = llvm.LLVMBuildLoad2(self.builder, self._resized_type(op, count), address, b"")
            llvm.LLVMSetAlignment(piece, 1)
            picks = [*range(done), *range(width, width + count), *[-1] * (width - done - count)]
            whole = llvm.LLVMBuildShuffleVector(
                self.builder, whole, self._resized(piece, width), self._mask(picks), b""
            )
            done += count
        return whole

    def _source(self, value: Ref, width: int) -> Ref:
        """An operand of a shuffle of `width` lanes.

        LLVM 22's x86 shuffle combiner aborts if it looks through the padding and finds an odd vector that fits a
        register. So the padded register passes through an empty piece of assembly, which costs no instruction.
        """
        llvm, value = self.llvm, self._wholes.get(value, value)
        lanes = self._lanes(value)
        if _is_odd(lanes) and not llvm.LLVMIsAConstant(value):
            bits = llvm.LLVMSizeOfTypeInBits(llvm.LLVMGetModuleDataLayout(self.module), llvm.LLVMTypeOf(value))
            if 8 * lanes <= bits <= self._x86_bits:
                value = self._opaque(self._resized(value, max(power_of_two_above(lanes), 128 * lanes // bits)), bits)
        return self._resized(value, width)

    def _opaque(self, register: Ref, used_bits: int) -> Ref:
        llvm, builder = self.llvm, self.builder
        words = llvm.LLVMVectorType(self._word, max(128, power_of_two_above(used_bits)) // 32)
        signature = llvm.LLVMFunctionType(words, array([words]), 1, False)
        nothing = llvm.LLVMGetInlineAsm(signature, b"", 0, b"=v,0", 4, False, False, 0, False)
        operand = llvm.LLVMBuildBitCast(builder, register, words, b"")
        result = llvm.LLVMBuildCall2(builder, signature, nothing, array([operand]), 1, b"")
        return llvm.LLVMBuildBitCast(builder, result, llvm.LLVMTypeOf(register), b"")

    def _phi(self, op: Ref, lanes: int) -> Ref:
        """This leaves the builder after the block's phis."""
        llvm, incoming = self.llvm, dict[Ref, Ref]()
        blocks = [llvm.LLVMGetIncomingBlock(op, number) for number in range(llvm.LLVMCountIncoming(op))]
        for number, block in enumerate(blocks):
            if block not in incoming:  # a block that comes twice must bring the same value
                llvm.LLVMPositionBuilderBefore(self.builder, llvm.LLVMGetBasicBlockTerminator(block))
                incoming[block] = self._resized(llvm.LLVMGetOperand(op, number), power_of_two_above(lanes))
        llvm.LLVMPositionBuilderBefore(self.builder, op)
        phi = llvm.LLVMBuildPhi(self.builder, self._resized_type(op, power_of_two_above(lanes)), b"")
        llvm.LLVMAddIncoming(phi, array([incoming[block] for block in blocks]), array(blocks), len(blocks))
        after = next(each for each in chain(op, llvm.LLVMGetNextInstruction) if not llvm.LLVMIsAPHINode(each))
        llvm.LLVMPositionBuilderBefore(self.builder, after)
        return phi

    def _cross_blocks(self, op: Ref) -> None:
        llvm, lanes = self.llvm, self._lanes(op)
        home = llvm.LLVMGetInstructionParent(op)
        users = dict.fromkeys(map(llvm.LLVMGetUser, chain(llvm.LLVMGetFirstUse(op), llvm.LLVMGetNextUse)))
        if not (far := [user for user in users if llvm.LLVMGetInstructionParent(user) != home]):
            return
        llvm.LLVMPositionBuilderBefore(self.builder, llvm.LLVMGetNextInstruction(op))
        padded = self._resized(op, power_of_two_above(lanes))
        for user in far:
            llvm.LLVMPositionBuilderBefore(self.builder, user)
            value = self._resized(padded, lanes)
            for number in range(llvm.LLVMGetNumOperands(user)):
                if llvm.LLVMGetOperand(user, number) == op:
                    llvm.LLVMSetOperand(user, number, value)
