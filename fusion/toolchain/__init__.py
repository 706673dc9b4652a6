"""From MLIR to machine code: the pass pipelines and LLVM."""

from fusion.toolchain.pipeline import compile_objects, scheduled_text, stages

__all__ = ["compile_objects", "scheduled_text", "stages"]
