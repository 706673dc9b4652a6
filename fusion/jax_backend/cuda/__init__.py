"""The JAX route on NVIDIA GPUs: JAX's own CUDA client, whose modules are rewritten as the CPU client's are."""
