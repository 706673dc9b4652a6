"""What is derived from a schedule, against what its kernel does."""

import math
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from emitters.ir.schedule import Role, grid_of
from fusion.compiler import plan
from fusion.testing.promises import broken_promise
from fusion.testing.stores import record_stores
from hlo.read import read_module

OPTIONS = fusion.Options.resolve(threads=2)


def plans(function, *shapes, options=OPTIONS):
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    return [kernel.plan for kernel in plan(read_module(lowered), options).kernels]


@pytest.mark.parametrize("target", ["avx512", "avx2", "cuda"])
def test_the_work_dimensions_of_a_softmax_cover_its_elements(target):
    (found,) = plans(jax.nn.softmax, (512, 256), options=fusion.Options.resolve(target=target, threads=2))
    assert found.work.groups * found.work.items * math.prod(found.work.tile) == 512 * 256


def test_a_schedule_prints_its_loops():
    (found,) = plans(lambda x: x.sum(1), (3, 20), options=fusion.Options.resolve(target="cuda"))
    assert found.schedule_lines() == [
        "one group:",
        "  threads slot in 0..4, 8 threads apart:",
        "    where row = slot is in 0..3:",
        "      carry reduce_sum:",
        "        threads member in 0..8:",
        "          where vector = member is in 0..5:",
        "            lanes element in 0..4:",
        "              fold in [row] at [element + vector * 4]",
        "      write reduce_sum[row]",
    ]


def attention(q, k, v):
    return jax.nn.softmax(q @ k.T) @ v


@pytest.mark.parametrize(
    ("emitter", "function", "shapes"),
    [
        ("nanokernel", lambda a, b: jnp.tanh(a @ b), [(70, 300), (300, 128)]),
        ("nanokernel", jnp.dot, [(9, 3000), (3000, 33)]),
        ("nanokernel", jnp.dot, [(2, 515), (515, 256)]),
        ("nanokernel", attention, [(70, 16), (200, 16), (200, 12)]),
        ("decompose", jnp.linalg.eigh, [(21, 3, 3)]),
        ("tiled", lambda x: jnp.cumsum(x, 0), [(9, 700)]),
        ("tiled", jax.nn.softmax, [(37, 300)]),
        ("concatenate", lambda x: jnp.concatenate([x[:, : k + 1] + k for k in range(18)], 1), [(5, 20)]),
        ("dynamic_update_slice", lambda x, y: lax.dynamic_update_slice(x, y * 2, (3, 1)), [(9, 50), (2, 7)]),
        ("scatter", lambda x, u: x.at[u[:, 0].astype(np.int32)].add(u), [(9, 20), (30, 20)]),
        ("sort", jnp.sort, [(3, 100)]),
        ("sort", lambda x: lax.top_k(x, 5), [(2, 3000)]),
        ("fft", lambda x: jnp.fft.rfft(x).real, [(32, 64)]),
        ("linalg", jnp.linalg.cholesky, [(3, 20, 20)]),
        ("linalg", lambda a: lax.linalg.lu(a)[:2], [(33, 3, 3)]),
        ("linalg", lambda a, b: lax.linalg.triangular_solve(a, b, left_side=True), [(12, 12), (12, 70)]),
    ],
)  # fmt: skip
def test_each_emitter_does_what_its_schedule_says(emitter, function, shapes):
    found = next(each for each in plans(function, *shapes) if each.emitter == emitter)
    assert broken_promise(found, record_stores(found, OPTIONS)) is None
    touched = {(each.array, each.written) for each in found.work_maps()}
    assert {(output, True) for output in found.fusion.outputs} <= touched
    assert {value for n, value in enumerate(found.fusion.inputs) if n not in found.aliases.values()} <= {
        array for array, written in touched if not written
    }


def test_a_schedule_that_misses_or_repeats_elements_is_not_proved():
    (found,) = plans(jnp.exp, (1 << 16,))
    (groups,) = found.schedule
    assert grid_of(groups) == [groups] and groups.role is Role.GROUP and found.unproved_write() is None
    assert replace(found, schedule=(groups, groups)).unproved_write() == "exp[0] is written 2 times"
    assert replace(found, schedule=(replace(groups, count=1),)).unproved_write().endswith("is written 0 times")


@pytest.mark.parametrize(
    ("function", "in_place"),
    [
        (jnp.exp, True),
        (jax.nn.softmax, True),
        (lambda x: x + x[::-1], False),
        (lambda x: x + x.T, False),
        (lambda x: x - jnp.exp(x[::-1]).sum(1, keepdims=True), False),
    ],
)
def test_an_output_shares_its_input_only_if_no_other_point_or_tile_reads_it(function, in_place):
    (found,) = plans(function, (256, 256))
    assert found.may_alias == ((0, 0),) * in_place
