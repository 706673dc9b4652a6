"""The generators of native code other than kernels: a module's driver, and the runtime library that it runs on."""
