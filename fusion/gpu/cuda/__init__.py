"""Running modules through the CUDA driver with no Python between launches, for `fusion.compile` and for JAX."""
