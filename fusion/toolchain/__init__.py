"""From MLIR to machine code: the pass pipelines and LLVM."""

from fusion.toolchain.pipeline import compile_objects, stages, verified_text

__all__ = ["compile_objects", "stages", "verified_text"]
