"""Workarounds for inputs on which LLVM 22 aborts, never ends, or gives wrong or slow code.

Each has a reproducer in `tests/fusion/toolchain/repairs`, so try a new LLVM by taking them out one at a time.
"""

from __future__ import annotations

from contextlib import closing

from emitters.ir.target import Target
from fusion.toolchain.llvm_api import Ref
from fusion.toolchain.repairs.byte_shuffles import lower_byte_shuffles
from fusion.toolchain.repairs.dominance import restore_dominance
from fusion.toolchain.repairs.odd_vectors import pad_odd_vectors
from fusion.toolchain.repairs.plain_stores import keep_stores_plain
from fusion.toolchain.repairs.vector_editor import VectorEditor
from fusion.toolchain.repairs.whole_loads import keep_loads_whole

__all__ = ["prepare_for_codegen", "restore_dominance", "tunings_to_drop"]


def prepare_for_codegen(module: Ref, target: Target, level: int) -> None:
    """After LLVM's passes, and before its code generator runs at `level`."""
    with closing(VectorEditor(module)) as editor:
        pad_odd_vectors(editor, target)
        keep_stores_plain(editor)
        permutes = lower_byte_shuffles(editor, target)
        if not level:
            keep_loads_whole(editor, 0)
        elif permutes:
            keep_loads_whole(editor, 1 + target.vector_bytes)


def tunings_to_drop(target: Target) -> list[str]:
    """The CPU tunings to turn off, because with them LLVM hangs on byte shuffles that it makes itself."""
    return ["fast-variable-crosslane-shuffle"] if "avx512bw" in target.features else []
