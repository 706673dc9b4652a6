"""Making MLIR: the builder, values at symbolic indices, buffers and elemental code."""
