"""Large kernels have work groups for many cores, and the results are those of one thread."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from emitters.ir.schedule import forks, group_count
from emitters.ir.target import Config
from emitters.model.costs import cycles
from emitters.model.threads import distribute
from fusion.compiler import plan
from fusion.planning.waves import Wave, in_waves
from fusion.targets import resolve_target
from hlo.read import read_module


def floats(*dims):
    return jax.ShapeDtypeStruct(dims, np.float32)


def integers(*dims):
    return jax.ShapeDtypeStruct(dims, np.int32)


def convolution(x, w):
    return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))


LARGE = {
    "decoding": (jnp.matmul, floats(1, 4096), floats(4096, 4096)),
    "embedding_gradient": (lambda i, g: jnp.zeros((32000, 96)).at[i].add(g), integers(8192), floats(8192, 96)),
    "softmax": (jax.nn.softmax, floats(8, 1 << 19)),
    "cumsum": (jnp.cumsum, floats(1 << 23)),
    "top_k": (lambda x: jax.lax.top_k(x, 50), floats(1 << 23)),
    "dot": (jnp.vdot, floats(1 << 24), floats(1 << 24)),
    "histogram": (lambda i: jnp.zeros(256).at[i].add(1.0), integers(1 << 22)),
    "small_image": (convolution, floats(1, 7, 7, 1024), floats(3, 3, 1024, 1024)),
}


@pytest.mark.parametrize("name", LARGE)
def test_the_bulk_of_the_work_has_64_groups(name):
    function, *arguments = LARGE[name]
    planned = plan(read_module(jax.jit(function).lower(*arguments)), fusion.Options(threads=64, cache_dir=None))
    loops = [loop for kernel in planned.kernels for loop in forks(kernel.plan.schedule)]
    times = [(group_count(loop), cycles((loop,), planned.config.target)) for loop in loops]
    assert sum(time for groups, time in times if groups < 64) < 0.03 * sum(time for _, time in times)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (jnp.matmul, [(1, 700), (700, 2100)]),
        (convolution, [(1, 3, 3, 256), (3, 3, 256, 330)]),
        (lambda x: jnp.cumsum(x, 0), [(30, 5000)]),
        (lambda g: jnp.zeros((500, 96)).at[(g[:, 0] * 200).astype(int)].add(g), [(2000, 96)]),
    ],
    ids=["decoding", "small_image", "cumsum", "embedding_gradient"],
)
def test_cuts_for_many_threads_give_the_bits_of_one(function, shapes, draw):
    arrays = [draw(*shape) for shape in shapes]
    one, many = (fusion.compile(jax.jit(function).lower(*arrays), threads=threads) for threads in (1, 24))
    assert one(*arrays)[0].tobytes() == many(*arrays)[0].tobytes()


@pytest.mark.parametrize("shape", [(3 << 16,), (2, (3 << 16) + 2)])
def test_a_top_k_in_parts_keeps_ties_in_order(shape):
    x = np.random.default_rng(0).integers(0, 40_000, shape).astype(np.float32)
    x[..., [5, -1]] = np.nan, 39_999
    top = jax.jit(lambda x: jax.lax.top_k(x, 20))
    executable = fusion.compile(top.lower(x), threads=6)
    assert [kernel.emitter for kernel in executable.kernels].count("sort") == 2
    for ours, theirs in zip(executable(x), top(x), strict=True):
        np.testing.assert_array_equal(ours, theirs)


def test_a_thread_is_added_only_if_it_saves_more_than_it_costs():
    config = Config(resolve_target("host"), threads=128)
    threads = [distribute(1024, each, False, config).threads for each in (12, 36, 150, 100_000)]
    assert threads == [2, 5, 21, 128]


def test_independent_small_kernels_run_side_by_side(draw):
    def function(*leaves):
        first = [jax.lax.optimization_barrier(jnp.tanh(jnp.sin(leaf))) for leaf in leaves]
        return [jnp.tanh(jnp.sin(a)) + b[0] for a, b in zip(first, first[1:] + first[:1], strict=True)]

    leaves = [draw(1500 + 16 * n) for n in range(16)]
    lowered = jax.jit(function).lower(*leaves)
    planned = plan(read_module(lowered), fusion.Options(threads=4))
    waves = [step.calls for step in in_waves(planned.program, planned.kernels, planned.config) if type(step) is Wave]
    assert waves
    for calls in waves:
        made = {output for call in calls for output in call.plan.fusion.outputs}
        assert not any(made.intersection(call.plan.fusion.inputs) for call in calls)
    one, many = (fusion.compile(lowered, threads=threads) for threads in (1, 4))
    expected = [result.tobytes() for result in one(*leaves)]
    assert all([result.tobytes() for result in many(*leaves)] == expected for _ in range(50))
