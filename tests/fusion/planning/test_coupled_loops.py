"""Coupled loops as sweeps, time tiles and deferred sums give what XLA does. Small caches stand in for large arrays."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from emitters.ir.target import Variant
from emitters.model import machines
from fusion import compiler
from fusion.backends import backend_for
from fusion.planning.loop_forms import loop_forms
from fusion.planning.planned import Planned
from fusion.planning.planner import plan_module
from hlo.passes.pipeline import optimize
from hlo.read import read_module

RNG = np.random.default_rng(0)
SWEEP, IN_TIME = "one sweep", "tiled in time"


@pytest.fixture(autouse=True)
def default_rates(monkeypatch):
    """Which form pays depends on the machine's rates."""
    monkeypatch.setattr(machines, "_TABLES", {})


def whole(*dims):
    return RNG.integers(-9, 9, dims, np.int32)


def planned(function, *arguments, l2_bytes=128 << 10):
    module, config = read_module(jax.jit(function).lower(*arguments)), fusion.Options(threads=3).config()
    caches = {"l1_bytes": 16 << 10, "l2_bytes": l2_bytes, "l3_bytes": l2_bytes}
    backend = backend_for(replace(config, target=replace(config.target, **caches)))
    return Planned.of(module, plan_module(optimize(module), backend), backend, None)


def form(function, *arguments, **caches):
    """What became of the first loop, once the results are checked."""
    executable = compiler.load(planned(function, *arguments, **caches), fusion.Options(threads=3))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for got, wanted in zip(executable(*arguments), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0 if got.dtype.kind == "i" else 1e-4, atol=1e-4)
    return executable.artifact.loops[0].form


def test_a_stencil_on_a_torus_is_tiled_along_both_axes():
    def function(u, medium):
        def step(t, state):
            old, u = state
            return u, old + medium * (jnp.roll(u, 1, 0) + jnp.roll(u, -1, 1)) + jnp.roll(u, -1, 0) + t

        return lax.fori_loop(0, 19, step, (u, u))

    found = form(function, whole(400, 1500), whole(400, 1500), l2_bytes=512 << 10)
    assert IN_TIME in found and "x" in found


def test_a_staggered_stencil_with_walls_makes_a_number_of_trips_known_at_run_time():
    def function(e, h, trips):
        def step(t, state):
            h = state[1] + jnp.diff(state[0])
            return state[0].at[1:-1].add(jnp.diff(h)).at[0].set(t).at[-1].set(state[0][-2]), h

        return lax.fori_loop(0, trips, step, (e, h))

    assert IN_TIME in form(function, whole(100_003), whole(100_002), np.int32(37))


@pytest.mark.parametrize(
    "flaw",
    [lambda u: u.at[50_000].set(1), lambda u: u + u[0], lambda u: u - u.max(), lambda u: u.at[0].set(u[700])],
    ids=["a source in the middle", "an end that all read", "a maximum", "an end that reads the middle"],
)
def test_what_only_nearly_is_a_stencil_is_not_tiled(flaw):
    block = planned(lambda u: lax.fori_loop(0, 40, lambda _, u: flaw(u + jnp.roll(u, 1)), u), whole(100_000)).block
    assert [IN_TIME in loop.form for loop in loop_forms(block, {})] == [False]


def test_what_a_scan_reads_or_stacks_is_no_grid_to_tile_in_time():
    def recurrence(weights, inputs):
        return lax.scan(lambda h, x: (h @ weights + x,) * 2, inputs[0], inputs)[1]

    def forced(u, forces):
        return lax.scan(lambda u, force: (u + jnp.roll(u, 1) + force, None), u, forces)[0]

    for plan in (planned(recurrence, whole(384, 384), whole(500, 384)), planned(forced, whole(8000), whole(64, 8000))):
        assert [IN_TIME in loop.form for loop in loop_forms(plan.block, {})] == [False]


@pytest.mark.parametrize("rows, columns", [(1003, 7), (600, 100)])
def test_each_trip_of_a_descent_is_one_sweep_that_counts_each_row_once(rows, columns):
    def function(x, y):
        def step(_, state):
            errors = jnp.tanh(x @ state[0] - y)
            return state[0] - errors @ x / len(y), errors, jnp.maximum(state[2], errors.max())

        return lax.fori_loop(0, 20, step, (jnp.zeros(columns), y, -1.0))

    assert SWEEP in form(function, *(RNG.standard_normal(dims, np.float32) for dims in ((rows, columns), rows)))


@pytest.mark.parametrize("width", [2, 24], ids=["accumulated for each element", "stacked"])
def test_the_gradient_of_shared_weights_leaves_the_elements_independent(width):
    def function(x, total):
        def step(_, state):
            new = jnp.sin(state[0])
            return new, state[1] + state[0].T @ new, state[2] + new.sum(0)

        return lax.fori_loop(0, 17, step, (x, jnp.zeros((width, width)), total))

    assert "elements are independent" in form(function, RNG.random((256, width), np.float32), np.ones(width, "f"))


def test_a_difference_beside_a_deferred_sum_keeps_its_digits():
    def function(x, clock):
        def step(_, state):
            x, now, total = state
            return jnp.sin(x), now + 0.25, total + ((now + 0.25) * 2 - now * 2 + jnp.sin(x).sum() / 1)

        return lax.fori_loop(0, 200, step, (x, clock, 0.0))

    form(function, np.zeros(300, np.float32), np.float32(1e6))


def test_a_guard_that_never_changes_does_not_let_a_tile_stop():
    def function(mask, x):
        def body(state):
            return state[0] + 1, jnp.where(mask[None, :], jnp.sin(state[1]) + state[1][:, ::-1], state[1])

        return lax.while_loop(lambda state: mask.any() & (state[0] < 5), body, (0, x))[1]

    form(function, np.arange(128) < 3, RNG.random((128, 128), np.float32))


def test_an_interior_that_is_updated_from_its_neighbours_takes_one_pass():
    def function(u):
        return lax.fori_loop(0, 20, lambda _, u: u.at[1:-1, 2:].set(u[2:, 2:] + u[:-2, :-2]), u)

    form(function, u := whole(40, 50))
    assert all(kernel.plan.emitter != "dynamic_update_slice" for kernel in planned(function, u).kernels)


def test_a_small_reduction_beside_a_long_scanned_array_is_one_tile():
    def function(transitions, rows):
        return lax.scan(lambda a, row: (jax.nn.logsumexp(a[:, None] + transitions, 0) + row, None), rows[0], rows)[0]

    assert {
        kernel.plan.work.groups for kernel in planned(function, np.ones((32, 32), "f"), np.ones((900, 32), "f")).kernels
    } == {1}


@pytest.mark.parametrize("norm, alone", [(lambda u: u.sum(), True), (lambda u: u[0, 0], False)])
def test_a_loop_does_without_threads_if_one_of_them_would_fetch_all_rows_on_every_trip(norm, alone):
    def function(u):
        return lax.fori_loop(0, 20, lambda _, u: jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1) // (1 | norm(u * u)), u)

    form(function, u := whole(128, 128))
    assert any(kernel.plan.tuning.variant == Variant.VECTOR for kernel in planned(function, u).kernels) == alone


def test_tiles_do_not_cut_rows_into_short_runs():
    def columns(x, table):
        return lax.fori_loop(0, 8, lambda k, t: lax.dynamic_update_slice(t, x * (t[:512] + k), (k * 512, 0)), table)

    def records(steps):
        return lax.scan(lambda most, x: (jnp.maximum(most, x) + x,) * 2, steps[0], steps)[1]

    assert "tiles of 1 " not in form(columns, whole(512, 512), whole(4096, 512))
    assert "tiles of 1 " not in form(records, whole(2000, 11, 25))


def test_independent_trips_go_before_independent_elements():
    assert "run in parallel" in form(lambda x: lax.map(lambda m: m - m.max(1, keepdims=True), x), whole(9000, 10, 40))


@pytest.mark.parametrize("behind, reads", [(1, 0), (2, 1)])
def test_a_recurrence_through_a_table_does_not_read_back_its_last_row(behind, reads):
    def function(table):
        return lax.fori_loop(2, 50, lambda k, t: t.at[k].set(t[k - behind] * 3 + k), table)

    form(function, table := whole(50, 3))
    looped = [kernel.plan.fusion for kernel in planned(function, table).kernels if kernel.inline]
    assert sum(op.opcode == "dynamic_slice" for fusion in looped for op in fusion.instructions) == reads
