"""The tester's mode for whole JAX programs, which it runs on the fusion backend and on the stock one."""
