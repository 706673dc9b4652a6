"""Repairs the order of instructions after LLVM's SROA.

Where vector stores fill a buffer and one load reads it, LLVM 22 joins the stored values with shuffles, and puts those
at the store with the highest offset. If another store comes later, they use its value before it is defined.
"""

from __future__ import annotations

from contextlib import closing

from fusion.toolchain.llvm_api import Ref, api, chain, functions_of
from fusion.toolchain.repairs.vector_editor import VectorEditor
from hlo.errors import FusionError

_RETURN_STATUS = 2  # of the verifier, which would otherwise abort


def restore_dominance(module: Ref) -> None:
    llvm = api()
    if not llvm.LLVMVerifyModule(module, _RETURN_STATUS, None):
        return
    with closing(VectorEditor(module)) as editor:
        for function in functions_of(module):
            for block in chain(llvm.LLVMGetFirstBasicBlock(function), llvm.LLVMGetNextBasicBlock):
                _sink_early_uses(editor.builder, block)
    if llvm.LLVMVerifyModule(module, _RETURN_STATUS, None):
        raise FusionError("LLVM's passes left a module that is not valid")


def _sink_early_uses(builder: Ref, block: Ref) -> None:
    llvm = api()
    ops = list(chain(llvm.LLVMGetFirstInstruction(block), llvm.LLVMGetNextInstruction))
    undefined, waiting = set(ops), list[Ref]()

    def is_ready(op: Ref) -> bool:
        operands = (llvm.LLVMGetOperand(op, number) for number in range(llvm.LLVMGetNumOperands(op)))
        return bool(llvm.LLVMIsAPHINode(op)) or undefined.isdisjoint(operands)

    for op in ops:
        while early := next(filter(is_ready, waiting), None):
            llvm.LLVMInstructionRemoveFromParent(early)
            llvm.LLVMPositionBuilderBefore(builder, op)
            llvm.LLVMInsertIntoBuilder(builder, early)
            waiting.remove(early)
            undefined.remove(early)
        if is_ready(op):
            undefined.remove(op)
        else:
            waiting.append(op)
