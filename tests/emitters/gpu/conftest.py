import jax
import numpy as np
import pytest

import fusion
from fusion.compiler import load
from fusion.gpu.exits import generate
from tools.gpu_emulator.running import ARCHES, emulated, has_card, plan_for, why_no_vulkan


@pytest.fixture(params=ARCHES)
def target(request):
    if request.param == "vulkan" and (reason := why_no_vulkan()):
        pytest.skip(reason)
    return request.param


@pytest.fixture
def run_on_gpu(target):
    """Run a source on Vulkan, a card or the emulator, and check the write counts. This gives results and plans."""

    def run(source, *arguments, **options):
        planned = plan_for(source, target, **options)
        if target == "vulkan" or (target == "cuda" and has_card()):
            results = load(planned, fusion.Options(target=target))(*arguments)
        else:  # the two emulated targets run their threads in opposite orders
            results = emulated(planned, generate(planned, keep_llvm=True), backwards=target == "rocm")(*arguments)
        plans = [kernel.plan for kernel in planned.kernels]
        assert [plan.unproved_write() for plan in plans] == [None] * len(plans)
        return results, plans

    return run


@pytest.fixture
def on_gpu(run_on_gpu):
    """Compare a JAX function with XLA's. The result is the kernels' plans."""

    def run(function, *arguments, rtol=1e-5, **options):
        with jax.enable_x64(any(np.asarray(a).dtype.itemsize == 8 for a in arguments)):
            jitted = jax.jit(function, keep_unused=True)
            lowered, expected = jitted.lower(*arguments), jax.tree.leaves(jitted(*arguments))
        results, plans = run_on_gpu(lowered, *arguments, **options)
        for got, want in zip(results, map(np.asarray, expected), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want)
            else:
                got, want = got.astype(float), want.astype(float)
                scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * scale)
        return plans

    return run
