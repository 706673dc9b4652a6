import jax
import jax.numpy as jnp
import numpy as np

from fusion.compiler import plan
from fusion.options import Options
from fusion.planning.cold import cold_kernels, is_cold_driver
from hlo.read import read_module


def cold(function, *shapes):
    """The sizes of the cold kernels' first outputs, and whether the driver is cold."""
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    planned = plan(read_module(lowered), Options.resolve())
    found = cold_kernels(planned.program, planned.kernels, planned.config.target)
    sizes = [kernel.plan.fusion.outputs[0].shape.size for kernel in found]
    return sizes, is_cold_driver(planned.program)


def test_a_kernel_is_cold_if_it_is_tiny_or_a_tiny_share():
    assert cold(jnp.negative, (10,)) == ([10], True)
    assert cold(jnp.exp, (300,)) == ([], True)
    assert cold(lambda a, b: (jnp.exp(a), jnp.exp(b)), (300,), (4000, 4000)) == ([300], True)


def test_a_reduction_counts_what_it_reads():
    assert cold(jnp.sum, (100_000,)) == ([], True)


def test_nothing_in_a_loop_is_cold():
    sizes, driver = cold(lambda x: jax.lax.while_loop(lambda x: x[0] < 9, lambda x: x + 1, x), (4,))
    assert 4 not in sizes and not driver
