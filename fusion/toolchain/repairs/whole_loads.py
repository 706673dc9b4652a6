"""LLVM 22 can abort when it narrows one load twice, and it never narrows a volatile one.

That happens at level 0, and to a load of several registers that the permutes of bytes take apart.
"""

from __future__ import annotations

from fusion.toolchain.llvm_api import api, functions_of, instructions_of
from fusion.toolchain.repairs.vector_editor import VectorEditor


def keep_loads_whole(editor: VectorEditor, least_lanes: int) -> None:
    llvm = api()
    for function in functions_of(editor.module):
        for load in filter(llvm.LLVMIsALoadInst, instructions_of(function)):
            if not least_lanes or editor.lanes(load) >= least_lanes:
                llvm.LLVMSetVolatile(load, True)
