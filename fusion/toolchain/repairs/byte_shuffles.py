"""Spells out AVX-512's shuffles of bytes and of masks in the chip's own permutes.

LLVM 22 never finishes with many of those that cross the 16-byte lanes of a register: it decomposes one, and lowering
the pieces gives the same shuffle again. It takes an intrinsic as it is, and may still find a cheaper instruction.
This comes after LLVM's passes, which would turn the intrinsics back into shuffles.
"""

from __future__ import annotations

from collections.abc import Sequence

from emitters.ir.target import Target
from fusion.toolchain.llvm_api import Ref, api
from fusion.toolchain.repairs.vector_editor import VectorEditor

_REGISTER, _LANE = 64, 16  # bytes


def lower_byte_shuffles(editor: VectorEditor, target: Target) -> bool:
    """Whether there were any. Every shuffle's lengths are powers of two by now."""
    if "avx512bw" not in target.features or target.vector_bytes != _REGISTER:
        return False
    llvm, permuter, found = api(), _Permuter(editor, "avx512vbmi" in target.features), False
    for op in list(editor.shuffles):
        lanes, length = editor.lanes(op), editor.lanes(llvm.LLVMGetOperand(op, 0))
        if max(lanes, length) >= _REGISTER and editor.bits(op) <= 8 * lanes and _crosses(editor.picks(op), length):
            llvm.LLVMPositionBuilderBefore(editor.builder, op)
            llvm.LLVMReplaceAllUsesWith(op, permuter.shuffle(op))
            llvm.LLVMInstructionEraseFromParent(op)
            found = True
    return found


def _crosses(picks: Sequence[int], length: int) -> bool:
    """Whether these are more than a broadcast of the first element, a join, an aligned part, or moves within lanes."""
    taken = [(lane, pick) for lane, pick in enumerate(picks) if pick >= 0]
    shifts = {pick - lane for lane, pick in taken}
    if all(pick == 0 for _, pick in taken) or (len(shifts) == 1 and shifts.pop() % len(picks) == 0):
        return False
    return len(picks) != length or any((pick ^ lane) % _REGISTER >= _LANE for lane, pick in taken)


class _Permuter:
    def __init__(self, editor: VectorEditor, permutes_bytes: bool) -> None:
        self.editor, self.llvm, self._permutes_bytes = editor, api(), permutes_bytes
        self._short = self.llvm.LLVMInt16TypeInContext(editor.context)

    def shuffle(self, op: Ref) -> Ref:
        """What replaces `op`. A mask is shuffled as bytes."""
        editor, llvm = self.editor, self.llvm
        picks, length = editor.picks(op), editor.lanes(llvm.LLVMGetOperand(op, 0))
        registers, held = [], min(length, _REGISTER)
        for number in range(2):
            source = editor.as_bytes(llvm.LLVMGetOperand(op, number))
            parts = [editor.part(source, start, held) for start in range(0, length, held)]
            registers += [editor.resized(part, _REGISTER) for part in parts]
        places = [divmod(pick, held) if pick >= 0 else None for pick in picks]
        whole = llvm.LLVMGetPoison(llvm.LLVMVectorType(editor.byte, max(len(picks), _REGISTER)))
        for start in range(0, len(picks), _REGISTER):
            whole = editor.with_part(whole, start, self._gather(registers, places[start : start + _REGISTER]))
        return editor.cast_like(editor.resized(whole, len(picks)), op)

    def _gather(self, registers: Sequence[Ref], places: Sequence[tuple[int, int] | None]) -> Ref:
        """A register of the bytes at `places`, each a register's number and a position in it."""
        taken = {lane: place for lane, place in enumerate(places) if place}
        first, *others = sorted({number for number, _ in taken.values()}) or [0]
        result, picks = registers[first], {lane: at for lane, (number, at) in taken.items() if number == first}
        for other in others or [first]:
            if other != first:
                picks |= {lane: _REGISTER + at for lane, (number, at) in taken.items() if number == other}
            result = self._permute(result, registers[other], [picks.get(lane, -1) for lane in range(_REGISTER)])
            picks = {lane: lane for lane in picks}
        return result

    def _permute(self, first: Ref, second: Ref, picks: Sequence[int]) -> Ref:
        if self._permutes_bytes:
            return self._call(b"qi", self.editor.byte, first, second, picks)
        # Each byte's pair comes into place, for the even bytes and for the odd ones. The rest stays within lanes.
        even, odd = (self._call(b"hi", self._short, first, second, [p // 2 for p in picks[k::2]]) for k in range(2))
        rest = [lane % 2 * _REGISTER + (lane & ~1) + pick % 2 if pick >= 0 else -1 for lane, pick in enumerate(picks)]
        return self.editor.shuffle(even, odd, rest)

    def _call(self, name: bytes, element: Ref, first: Ref, second: Ref, picks: Sequence[int]) -> Ref:
        editor, llvm = self.editor, self.llvm
        kind = llvm.LLVMVectorType(element, len(picks))
        a, b = (llvm.LLVMBuildBitCast(editor.builder, each, kind, b"") for each in (first, second))
        indices = editor.integers(element, [pick if pick >= 0 else lane for lane, pick in enumerate(picks)])
        result = editor.call(b"llvm.x86.avx512.vpermi2var." + name + b".512", [], [a, indices, b])
        return llvm.LLVMBuildBitCast(editor.builder, result, llvm.LLVMTypeOf(first), b"")
