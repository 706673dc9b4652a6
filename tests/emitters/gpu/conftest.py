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
def on_gpu(target):
    """Run a JAX function on Vulkan, a card or the emulator, compare it with XLA, and check the write counts.

    The result is the kernels' plans.
    """

    def run(function, *arguments, rtol=1e-5, **options):
        with jax.enable_x64(any(np.asarray(a).dtype.itemsize == 8 for a in arguments)):
            jitted = jax.jit(function, keep_unused=True)
            lowered, expected = jitted.lower(*arguments), jax.tree.leaves(jitted(*arguments))
        planned = plan_for(lowered, target, **options)
        if target == "vulkan" or (target == "cuda" and has_card()):
            results = load(planned, fusion.Options(target=target))(*arguments)
        else:  # the two emulated targets run their threads in opposite orders
            results = emulated(planned, generate(planned, keep_llvm=True), backwards=target == "rocm")(*arguments)
        for got, want in zip(results, map(np.asarray, expected), strict=True):
            assert (got.shape, got.dtype) == (want.shape, want.dtype)
            if want.dtype.kind in "biu":
                np.testing.assert_array_equal(got, want)
            else:
                got, want = got.astype(float), want.astype(float)
                scale = np.abs(want[np.isfinite(want)]).max(initial=0)
                np.testing.assert_allclose(got, want, rtol=rtol, atol=rtol * scale)
        plans = [kernel.plan for kernel in planned.kernels]
        assert [plan.unproved_write() for plan in plans] == [None] * len(plans)
        return plans

    return run
