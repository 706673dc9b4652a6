"""LLVM 22 turns a select between new and old contents into a masked store, and leaves a volatile store alone.

AVX2's masked stores are microcoded on AMD's chips, and on no chip does the next trip's load get its data from one.
"""

from __future__ import annotations

from fusion.toolchain.llvm_api import api, users_of
from fusion.toolchain.repairs.vector_editor import VectorEditor


def keep_stores_plain(editor: VectorEditor) -> None:
    llvm = api()
    for select in editor.selects:
        for store in filter(llvm.LLVMIsAStoreInst, users_of(select)):
            llvm.LLVMSetVolatile(store, True)
