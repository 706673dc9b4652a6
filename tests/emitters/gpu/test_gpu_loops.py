"""Loops that run inside one launch: each takes the form that it should, and gives what XLA does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from fusion.backends import backend_for
from fusion.compiler import load
from fusion.gpu.exits import generate
from fusion.gpu.loops import code, teams
from fusion.gpu.resources import assemble, find_ptxas
from tools.gpu_emulator.intrinsics import EmulationError
from tools.gpu_emulator.running import emulated, has_card, plan_for

RNG = np.random.default_rng(0)
THREADS, GROUPS = "one launch, with a thread for each", "one launch, with a group for each"


def normal(*dims):
    return RNG.standard_normal(dims, np.float32)


def run(function, *arguments, orders=(False, True), **options):
    """The form of each loop and the code, once the results are checked with the threads in each order."""
    planned = plan_for(jax.jit(function, keep_unused=True).lower(*arguments), "cuda", **options)
    made, expected = generate(planned, keep_llvm=True), jax.tree.leaves(jax.jit(function)(*arguments))
    runners = [load(planned, fusion.Options(target="cuda"))] if has_card() else []
    for runner in runners or [emulated(planned, made, backwards) for backwards in orders]:
        for got, wanted in zip(runner(*arguments), expected, strict=True):
            np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-4)
    return [loop.form for loop in backend_for(planned.config).loops(planned)], made


def has_host_loop(made):
    return any(step["do"] in ("loop", "switch") for step in made.description["operations"])


@pytest.fixture
def forced(monkeypatch):
    """Gives every coupled loop this team, whatever it would cost."""
    return lambda team: monkeypatch.setattr(teams, "_team", lambda *_: team)


def pendulum(state):
    def step(y, _):
        y = y + 0.05 * jnp.stack([y[1], -jnp.sin(y[0]), y @ y])
        return y, y[0]

    return lax.scan(step, state, length=90)


def test_an_ensemble_and_its_gradient_keep_their_state_in_registers():
    forms, made = run(jax.grad(lambda y: (jax.vmap(pendulum)(y)[1] ** 2).sum()), 0.01 * normal(70, 3))
    assert [THREADS in form for form in forms] == [True, True] and not has_host_loop(made)
    assert "alloca" not in made.llvm and "barrier" not in made.llvm
    if ptxas := find_ptxas():
        assert not any(spilled for _, spilled in assemble(made.code, "sm_80", ptxas).values())


def test_each_thread_stops_when_its_element_is_done():
    def count_down(left, x):
        return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, jnp.cos(c[1]) + c[1][::-1]), (left, x))[1]

    (form,), made = run(jax.vmap(count_down), RNG.integers(0, 9, 45, np.int32), normal(45, 2))
    assert "until it is done" in form and THREADS in form and not has_host_loop(made)


def test_a_thread_sorts_solves_scatters_and_branches():
    def chain(seed, x):
        def step(t, x):
            factor = jnp.linalg.cholesky(jnp.eye(3) * 4 + jnp.outer(x, x) / 9)
            x = jax.scipy.linalg.solve_triangular(factor, jnp.cumsum(x), lower=True)
            x = lax.cond(t % 2 == 0, lambda x: x * x[jnp.argmax(x)], jnp.sort, x)
            return x.at[jnp.stack([seed + t, t]) % 3].add(1.0)

        return lax.fori_loop(0, 18, step, x)

    (form,), made = run(jax.vmap(chain), np.arange(5000, dtype=np.int32), normal(5000, 3), orders=[False])
    assert THREADS in form and "atomicrmw" not in made.llvm and "addrspace(3)" not in made.llvm.partition("@loop0")[2]


def test_a_thread_keeps_a_large_array_in_the_arena():
    def histogram(seed):
        return lax.fori_loop(0, 40, lambda t, h: h.at[(seed * t + h[t]) % 400].add(t), jnp.zeros(400, np.int32))[::50]

    (form,), made = run(jax.vmap(histogram), np.arange(3000, dtype=np.int32), orders=[False])
    assert "one launch" in form and not has_host_loop(made)


def test_a_group_takes_an_element_with_wide_state():
    def cell(weights, h, xs):
        def step(h, x):
            h = jax.nn.softmax(jnp.sort(h) @ weights + x)
            return h, h.max()

        return lax.scan(step, h, xs)

    (form,), made = run(jax.vmap(cell, (None, 0, 0)), normal(40, 40), normal(3, 40), normal(3, 4, 40))
    assert GROUPS in form and not has_host_loop(made)


def test_independent_trips_are_one_launch():
    (form,), made = run(lambda x: lax.map(lambda r: jnp.exp(-abs(r[:, None] - r)).sum(1).max(), x), normal(40, 12))
    assert "trips are independent" in form and GROUPS in form and not has_host_loop(made)


def test_a_scalar_recurrence_is_one_thread():
    (form,), _ = run(lambda x: lax.scan(lambda c, v: (c / 2 + v,) * 2, 0.0, x), normal(50))
    assert "all in one thread" in form


def relax(u, v):
    """Three carries that rotate, a sum that decides, and a branch."""

    def step(carry):
        trips, u, v = carry
        new = (jnp.roll(u, 1, 0) + jnp.roll(v, -1, 1).T) / 3
        return trips + 1, lax.cond(trips % 2 == 0, lambda: new, lambda: new - new.mean()), u

    return lax.while_loop(lambda carry: (carry[1] ** 2).mean() > 0.07, step, (0, u, v))


def test_a_coupled_loop_is_one_group_if_small_and_cooperative_if_large():
    def form(side):
        planned = plan_for(jax.jit(relax).lower(*[jax.ShapeDtypeStruct((side, side), np.float32)] * 2), "cuda")
        return backend_for(planned.config).loops(planned)[0].form

    assert "couples its elements; all in one group" in form(20)
    assert "all in one cooperative launch" in form(400)
    assert "the host launches each trip, and reads its condition" in form(8000)


@pytest.mark.parametrize("team", [teams.LoopTeam.GROUP, teams.LoopTeam.GRID])
def test_a_team_meets_wherever_it_must(forced, team):
    forced(team)
    _, made = run(relax, normal(33, 33), normal(33, 33))
    assert not has_host_loop(made)
    assert not (ptxas := find_ptxas()) or assemble(made.code, "sm_80", ptxas)


@pytest.mark.skipif(has_card(), reason="it needs the emulator's order of threads")
def test_the_emulator_sees_a_grid_that_does_not_wait(forced, monkeypatch):
    forced(teams.LoopTeam.GRID)
    monkeypatch.setattr(code._Grid, "barrier", code._Group.barrier)
    with pytest.raises((AssertionError, EmulationError)):
        run(lambda u: lax.fori_loop(0, 20, lambda _, u: u[::-1] + jnp.roll(u, 1), u), normal(600))


def test_a_tiled_product_in_a_loop_copies_from_global_memory(forced):
    forced(teams.LoopTeam.GROUP)
    _, made = run(lambda a: lax.fori_loop(0, 17, lambda _, a: a @ a.T / 16, a)[0], normal(32, 32) / 9, orders=[False])
    assert "cp.async" in made.llvm and not has_host_loop(made)


def test_disabling_iterate_leaves_loops_to_the_host():
    (form,), made = run(jax.vmap(pendulum), 0.01 * normal(4, 3), orders=[False], disable=["iterate"])
    assert form == "the host launches each trip, and reads nothing back" and has_host_loop(made)
