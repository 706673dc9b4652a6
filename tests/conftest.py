import os

import jax
import numpy as np
import pytest

import fusion
from fusion.compiler import plan
from hlo.read import read_module

# Tests compile everything afresh and leave the user's cache alone. Those of the cache name their own folder.
os.environ["FUSION_CACHE_DIR"] = "off"


@pytest.fixture
def check():
    """Compile a JAX function, compare its results with XLA's, and show from the plans that each is written once."""

    def run(function, *arguments, rtol=1e-5, **options):
        with jax.enable_x64(any(np.asarray(a).dtype.itemsize == 8 for a in arguments)):
            jitted = jax.jit(function, keep_unused=True)
            lowered, expected = jitted.lower(*arguments), jax.tree.leaves(jitted(*arguments))
        executable = fusion.compile(lowered, **options)
        for got, want in zip(executable(*arguments), map(np.asarray, expected), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want)
            else:
                got, want = got.astype(float), want.astype(float)
                scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * scale)
        for kernel in plan(read_module(lowered), fusion.Options.resolve(**options)).kernels:
            assert kernel.plan.unproved_write() is None
        return executable

    return run


@pytest.fixture
def draw():
    rng = np.random.default_rng(0)

    def array(*shape, dtype=np.float32):
        values = rng.integers(-50, 50, shape) if np.dtype(dtype).kind in "iu" else rng.standard_normal(shape)
        return np.asarray(values).astype(dtype)

    return array
