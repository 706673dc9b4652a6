"""The CPU backend: its loop nests and tiles, how it lowers each role, and its MLIR passes."""
