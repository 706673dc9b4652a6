"""What emitters are given and what they decide: fusions, plans and schedule trees. Nothing here makes MLIR."""
