"""The cost model, and the rates of each kind of machine."""
