"""Pads vectors whose length is not a power of two, wherever LLVM's code generator would take them apart lane by lane.

It does so for a value that passes from one block to another, such as a loop's accumulator, and for a shuffle that
changes the length. That is slow to run and slower to compile. Arithmetic stays as it is, so padding costs no work.
Loads are split here too: LLVM 22 can abort when it splits two such loads that overlap.
This comes after LLVM's passes, which move values between blocks and would undo it.
"""

from __future__ import annotations

from emitters.ir.target import Target
from fusion.targets import is_x86
from fusion.toolchain.llvm_api import Ref, api, array, chain, functions_of, instructions_of, users_of
from fusion.toolchain.repairs.vector_editor import VectorEditor, is_odd
from indexing.rounding import power_of_two_above


def pad_odd_vectors(editor: VectorEditor, target: Target) -> None:
    """Widen vectors of odd length to powers of two. Each remaining shuffle and select is also passed to `editor`."""
    widest = "avx512f" in target.features and target.vector_bytes == 64
    x86_bits = 512 if widest else 256 if "avx" in target.features else 128
    padder = _Padder(editor, x86_bits if is_x86(target) else 0)
    for function in functions_of(editor.module):
        padder.pad(function)


class _Padder:
    def __init__(self, editor: VectorEditor, x86_bits: int) -> None:
        self.editor, self.llvm, self.builder, self._x86_bits = editor, api(), editor.builder, x86_bits
        self._wholes: dict[Ref, Ref] = {}  # the padded vector that each replacement is the start of
        self._odd: list[Ref] = []  # the values that may still pass between blocks

    def pad(self, function: Ref) -> None:
        llvm, self._odd = self.llvm, []
        for op, lanes in [(op, lanes) for op in instructions_of(function) if (lanes := self.editor.lanes(op))]:
            if llvm.LLVMIsAShuffleVectorInst(op):
                if is_odd(lanes) or is_odd(self.editor.lanes(llvm.LLVMGetOperand(op, 0))):
                    self._replace(op, self._shuffle(op, lanes), lanes)
                else:
                    self.editor.shuffles.append(op)
            elif is_odd(lanes) and llvm.LLVMIsALoadInst(op):
                self._replace(op, self._load(op, lanes), lanes)
            elif is_odd(lanes) and llvm.LLVMIsAPHINode(op):
                self._replace(op, self._phi(op, lanes), lanes)
            elif is_odd(lanes):
                self._odd.append(op)
            elif llvm.LLVMIsASelectInst(op):
                self.editor.selects.append(op)
        for op in self._odd:
            self._cross_blocks(op)

    def _replace(self, op: Ref, padded: Ref, lanes: int) -> None:
        llvm, value = self.llvm, self.editor.resized(padded, lanes)
        self._wholes[value] = padded
        llvm.LLVMReplaceAllUsesWith(op, value)
        llvm.LLVMInstructionEraseFromParent(op)
        if is_odd(lanes) and not llvm.LLVMIsAConstant(value):
            self._odd.append(value)

    def _shuffle(self, op: Ref, lanes: int) -> Ref:
        llvm = self.llvm
        sources = [llvm.LLVMGetOperand(op, number) for number in range(2)]
        length = self.editor.lanes(sources[0])
        width = power_of_two_above(max(lanes, length))
        picks = [pick if pick < length else pick - length + width for pick in self.editor.picks(op)]
        llvm.LLVMPositionBuilderBefore(self.builder, op)
        widens_one = length == 1 and -1 in picks  # for a later shuffle to join, which could lose it as in `_load`
        first, second = (self._source(each, width, widens_one) for each in sources)
        return self.editor.shuffle(first, second, picks + [-1] * (width - lanes))

    def _load(self, op: Ref, lanes: int) -> Ref:
        """One load for each power of two in the length.

        The pieces are inserted, since LLVM 22 can lose a single lane that a shuffle joins to a half-empty vector.
        """
        llvm, width, pointer = self.llvm, power_of_two_above(lanes), self.llvm.LLVMGetOperand(op, 0)
        element = llvm.LLVMGetElementType(llvm.LLVMTypeOf(op))
        llvm.LLVMPositionBuilderBefore(self.builder, op)
        whole, done = llvm.LLVMGetPoison(self.editor.resized_type(op, width)), 0
        while done < lanes:
            count = 1 << (lanes - done).bit_length() - 1
            offset = array([llvm.LLVMConstInt(self.editor.word, done, False)])
            address = llvm.LLVMBuildGEP2(self.builder, element, pointer, offset, 1, b"")
            piece = llvm.LLVMBuildLoad2(self.builder, self.editor.resized_type(op, count), address, b"")
            llvm.LLVMSetAlignment(piece, 1)
            whole = self.editor.with_part(whole, done, piece)
            done += count
        return whole

    def _source(self, value: Ref, width: int, hidden: bool) -> Ref:
        """An operand of a shuffle of `width` lanes.

        LLVM 22's x86 shuffle combiner aborts if it looks through the padding and finds an odd vector that fits a
        register. So the padded register passes through an empty piece of assembly, which costs no instruction.
        """
        llvm, value = self.llvm, self._wholes.get(value, value)
        lanes = self.editor.lanes(value)
        if (hidden or is_odd(lanes)) and not llvm.LLVMIsAConstant(value):
            bits = self.editor.bits(value)
            if 8 * lanes <= bits <= self._x86_bits:
                value = self._opaque(
                    self.editor.resized(value, max(power_of_two_above(lanes), 128 * lanes // bits)), bits
                )
        return self.editor.resized(value, width)

    def _opaque(self, register: Ref, used_bits: int) -> Ref:
        llvm, builder = self.llvm, self.builder
        words = llvm.LLVMVectorType(self.editor.word, max(128, power_of_two_above(used_bits)) // 32)
        signature = llvm.LLVMFunctionType(words, array([words]), 1, False)
        nothing = llvm.LLVMGetInlineAsm(signature, b"", 0, b"=v,0", 4, False, False, 0, False)
        operand = llvm.LLVMBuildBitCast(builder, register, words, b"")
        result = llvm.LLVMBuildCall2(builder, signature, nothing, array([operand]), 1, b"")
        return llvm.LLVMBuildBitCast(builder, result, llvm.LLVMTypeOf(register), b"")

    def _phi(self, op: Ref, lanes: int) -> Ref:
        """Make a padded phi, and leave the builder positioned after the block's phis."""
        llvm, incoming = self.llvm, dict[Ref, Ref]()
        blocks = [llvm.LLVMGetIncomingBlock(op, number) for number in range(llvm.LLVMCountIncoming(op))]
        for number, block in enumerate(blocks):
            if block not in incoming:  # a block that comes twice must bring the same value
                llvm.LLVMPositionBuilderBefore(self.builder, llvm.LLVMGetBasicBlockTerminator(block))
                incoming[block] = self.editor.resized(llvm.LLVMGetOperand(op, number), power_of_two_above(lanes))
        llvm.LLVMPositionBuilderBefore(self.builder, op)
        phi = llvm.LLVMBuildPhi(self.builder, self.editor.resized_type(op, power_of_two_above(lanes)), b"")
        llvm.LLVMAddIncoming(phi, array([incoming[block] for block in blocks]), array(blocks), len(blocks))
        after = next(each for each in chain(op, llvm.LLVMGetNextInstruction) if not llvm.LLVMIsAPHINode(each))
        llvm.LLVMPositionBuilderBefore(self.builder, after)
        return phi

    def _cross_blocks(self, op: Ref) -> None:
        llvm, lanes = self.llvm, self.editor.lanes(op)
        home = llvm.LLVMGetInstructionParent(op)
        users = dict.fromkeys(users_of(op))
        if not (far := [user for user in users if llvm.LLVMGetInstructionParent(user) != home]):
            return
        llvm.LLVMPositionBuilderBefore(self.builder, llvm.LLVMGetNextInstruction(op))
        padded = self.editor.resized(op, power_of_two_above(lanes))
        for user in far:
            llvm.LLVMPositionBuilderBefore(self.builder, user)
            value = self.editor.resized(padded, lanes)
            for number in range(llvm.LLVMGetNumOperands(user)):
                if llvm.LLVMGetOperand(user, number) == op:
                    llvm.LLVMSetOperand(user, number, value)
