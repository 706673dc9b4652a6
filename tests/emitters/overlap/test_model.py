import jax
import jax.numpy as jnp
import pytest

import fusion
from emitters.model.overlap import predicted_cycles
from fusion.compiler import plan
from hlo.read import read_module


def planned(function, *shapes, **options):
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes))
    return plan(read_module(lowered), fusion.Options.resolve(**{"arch": "znver3", "threads": 2, **options}))


@pytest.mark.parametrize(
    ("function", "shape", "prefetches"),
    [
        (jax.nn.softmax, (16384, 1024), True),
        (jnp.transpose, (4096, 4096), True),
        (lambda x: jnp.tanh(x[:, :64]), (65536, 1024), True),
        (jax.nn.softmax, (16, 1024), False),
        (jnp.tanh, (1 << 24,), False),
        (lambda x: x.sum(1), (16384, 1024), False),
    ],
)
def test_auto_prefetches_only_where_the_hardware_falls_short(function, shape, prefetches):
    text = planned(function, shape).kernel_text(0)
    assert ("memref.prefetch" in text) == prefetches and "dma_start" not in text


@pytest.mark.parametrize(("arch", "prefetches"), [("znver3", True), ("znver5", False)])
def test_each_kind_of_machine_has_its_own_rates(arch, prefetches):
    assert ("memref.prefetch" in planned(jax.nn.softmax, (2048, 1024), arch=arch).kernel_text(0)) == prefetches
    assert "memref.prefetch" in planned(jax.nn.softmax, (16384, 1024), arch=arch).kernel_text(0)


@pytest.mark.parametrize("function", [jax.nn.gelu, jax.nn.softmax, lambda x: x @ x])
def test_vectors_and_then_threads_are_predicted_to_gain(function):
    plans = [planned(function, (512, 512), variant=variant) for variant in ("scalar", "vector", "threads")]
    scalar, vector, threads = (sum(predicted_cycles(k.plan, p.config) for k in p.kernels) for p in plans)
    assert scalar > 3 * vector > 4.5 * threads > 0


def test_prefetching_changes_no_result(check, draw):
    (kernel,) = check(jax.nn.softmax, draw(1201, 1000), threads=2).kernels
    assert "dma_start" not in kernel.mlir


def test_a_measured_bandwidth_sets_the_time_of_a_stream():
    stream = planned(jnp.negative, (1 << 24,), variant="vector")
    slow, fast = (predicted_cycles(stream.kernels[0].plan, stream.config, bandwidth=lambda _, r=r: r) for r in (1, 2))
    assert slow == pytest.approx(2 * 4 << 24, rel=0.05) and fast == pytest.approx(slow / 2, rel=0.05)
