"""Our own passes from MLIR to MLIR."""
