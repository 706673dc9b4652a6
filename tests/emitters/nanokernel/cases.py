"""Products on small integers, whose sums are exact in any order, and ways to compile them for any target."""

from dataclasses import dataclass, replace
from functools import partial

import jax
import numpy as np
from jax import lax

from fusion.backends import backend_for
from fusion.compiler import load
from fusion.options import Options
from fusion.planning.planned import Planned
from fusion.planning.planner import plan_module
from hlo.passes.pipeline import optimize
from hlo.read import read_module

F32, F64, F16, BF16 = np.float32, np.float64, np.float16, jax.numpy.bfloat16


@dataclass
class Case:
    function: object
    arguments: tuple
    reference: object = None  # the same function under XLA, by default

    def expected(self):
        if self.reference:
            return self.reference(*self.arguments)
        with jax.enable_x64():
            return np.asarray(jax.jit(self.function)(*self.arguments))


def draw(shape, dtype=F32, seed=0):
    """Integers take their whole range, so that saturation would show."""
    random = np.random.default_rng([seed, *shape])
    if np.issubdtype(dtype, np.integer):
        limits = np.iinfo(dtype)
        return random.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return random.integers(-4, 5, shape).astype(dtype)


def einsum(spec, a_shape, b_shape, dtype=F32, result=None, b_dtype=None):
    result = result or dtype
    (left, right), out = spec.split("->")[0].split(","), spec.split("->")[1]
    shared = [letter for letter in left if letter in right]
    contracted, batch = ([c for c in shared if (c in out) == kept] for kept in (False, True))
    numbers = [tuple([side.index(c) for c in letters] for side in (left, right)) for letters in (contracted, batch)]
    assert list(out) == batch + [c for c in left + right if c not in shared]
    wide = np.int64 if np.issubdtype(dtype, np.integer) and np.dtype(dtype).itemsize > 1 else F64
    return Case(
        partial(lax.dot_general, dimension_numbers=numbers, preferred_element_type=result),
        (draw(a_shape, dtype), draw(b_shape, b_dtype or dtype, 1)),
        lambda a, b: np.einsum(spec, a.astype(wide), b.astype(wide), optimize=True).astype(result),
    )


def matmul(m, k, n, dtype=F32, result=None, b_dtype=None):
    return einsum("mk,kn->mn", (m, k), (k, n), dtype, result, b_dtype)


def convolution(image, weights, numbers="NHWC HWIO NHWC", strides=None, padding="SAME", dtype=F32, result=None, **more):
    function = partial(
        lax.conv_general_dilated,
        window_strides=strides or (1,) * (len(image) - 2),
        padding=padding,
        dimension_numbers=tuple(numbers.split()),
        **more,
    )

    def reference(x, w):
        with jax.enable_x64():
            return np.asarray(function(x.astype(F64), w.astype(F64))).astype(result or dtype)

    arguments = draw(image, dtype), draw(weights, dtype, 1)
    return Case(partial(function, preferred_element_type=result), arguments, reference)


def lowered(cases):
    with jax.enable_x64():
        together = jax.jit(lambda each: [case.function(*own) for case, own in zip(cases, each, strict=True)])
        return together.lower([case.arguments for case in cases])


def planned(cases, config):
    module = read_module(lowered(cases))
    found = Planned.of(
        module, plan_module(optimize(module, config.strict_ieee), backend := backend_for(config)), backend
    )
    assert not any(kernel.plan.unproved_write() for kernel in found.kernels)
    return found


def config_for(wide=None, **options):
    """In this machine's instructions: the schedules for AVX-512 if `wide`, narrower ones if not, its own if None."""
    config = Options.resolve(**{"threads": 2, **options}).config()
    if wide is False and config.target.vector_bytes == 64:
        return config_for(**options, target="avx2")
    return replace(config, target=replace(config.target, vector_bytes=64, vector_registers=32)) if wide else config


def run(plan, cases):
    executable = load(plan, Options.resolve(threads=plan.config.threads))
    return executable(*(argument for case in cases for argument in case.arguments))


def compare(results, cases, tolerance=0):
    for number, (result, case) in enumerate(zip(results, cases, strict=True)):
        expected = case.expected()
        assert result.dtype == expected.dtype
        if np.issubdtype(result.dtype, np.integer):
            np.testing.assert_array_equal(result, expected, err_msg=f"case {number}")
        else:
            pair = result.astype(F64), expected.astype(F64)
            np.testing.assert_allclose(*pair, rtol=tolerance, atol=tolerance, err_msg=f"case {number}")


def check(cases, config=None, tolerance=0):
    """The plans of the nanokernel emitter, once the results are found right."""
    plan = planned(cases, config or config_for())
    compare(run(plan, cases), cases, tolerance)
    return nanokernel_plans(plan)


def nanokernel_plans(plan):
    return [kernel.plan for kernel in plan.kernels if kernel.plan.emitter == "nanokernel"]
