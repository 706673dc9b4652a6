"""Each loop takes the form that it should, and gives what XLA does."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from fusion.cli import main
from fusion.compiler import plan
from fusion.planning.program import Call, Copy, While, walk
from hlo.read import read_module

RNG = np.random.default_rng(0)
STOPS, TILES, IN_TURN = "until their own elements are done", "each run all trips", "run in turn"


def normal(*dims):
    return RNG.standard_normal(dims, np.float32)


def counts(size, most=9):
    """They grow along the axis, so that tiles differ in how long they run."""
    return (RNG.integers(0, 3, size) + np.arange(size) * most // size).astype(np.int32)


def forms(function, *arguments, **options):
    """What became of each loop, once the results are checked."""
    lowered = jax.jit(function, keep_unused=True).lower(*arguments)
    executable = fusion.compile(lowered, **{"threads": 3, **options})
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.tree.leaves(jax.jit(function)(*arguments))
    for got, wanted in zip(executable(*arguments), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=2e-4, atol=2e-4)
    return [loop.form for loop in executable.artifact.loops]


def operations(function, *arguments):
    module = read_module(jax.jit(function).lower(*arguments))
    return list(walk(plan(module, fusion.Options(threads=2)).program.operations))


def pendulum(state):
    def step(y, _):
        y = y + 0.05 * jnp.stack([y[1], -jnp.sin(y[0]), y @ y])
        return y, y[0]

    return lax.scan(step, state, length=20)


def count_down(left, x):
    return lax.while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, jnp.cos(c[1]) + c[1][::-1]), (left, x))[1]


@pytest.mark.parametrize("size", [1024, 1000, 129])
def test_an_ensemble_runs_tile_by_tile(size):
    (form,) = forms(jax.vmap(pendulum), 0.1 * normal(size, 3))
    assert TILES in form and "across the elements" in form


def test_the_tiles_are_one_fork_and_no_stack_is_copied_or_filled():
    found = operations(lambda y: jax.vmap(pendulum, out_axes=(0, 1))(y)[1], normal(4096, 3))
    assert isinstance(found[0], While) and found[0].parallel and len(list(walk([found[0]]))) == len(found)
    assert all(each.target.bytes <= 1024 for each in found if isinstance(each, Copy))
    assert all(each.plan.hero.opcode != "broadcast" for each in found if isinstance(each, Call))


def test_the_bits_do_not_depend_on_the_threads():
    x, weights = normal(203, 40), normal(40, 40) / 7
    lowered = jax.jit(
        lambda x, w: lax.fori_loop(0, 30, lambda _, h: jnp.tanh(h @ w) + h.mean(1, keepdims=True), x)
    ).lower(x, weights)
    executables = [fusion.compile(lowered, threads=threads) for threads in (1, 2, 5)]
    assert TILES in executables[0].artifact.loops[0].form
    assert len({each(x, weights)[0].tobytes() for each in executables}) == 1


def test_a_scan_and_its_gradient_share_their_tiles():
    gradient = jax.grad(lambda y: jax.vmap(pendulum)(y)[0].sum())
    assert [TILES in form for form in forms(gradient, 0.1 * normal(600, 3))] == [True, True]
    assert sum(bool(isinstance(each, While) and each.parallel) for each in operations(gradient, normal(600, 3))) == 1


def test_a_body_may_hold_lookups_solves_branches_and_random_bits():
    def chain(seed, x, table):
        def step(t, x):
            noise = jax.random.normal(jax.random.fold_in(jax.random.key(seed), t), (3,))
            x = jax.scipy.linalg.solve_triangular(jnp.eye(3) * 4 + jnp.outer(x, x) / 9, x + noise, lower=True)
            x = lax.cond(t % 2 == 0, lambda x: x * table[jnp.argmax(x)], lambda x: jnp.sort(x), x)
            return x.at[(seed + t) % 3].add(1.0)

        return lax.fori_loop(0, 18, step, x)

    found = forms(jax.vmap(chain, (0, 0, None)), np.arange(300, dtype=np.int32), normal(300, 3), normal(3))
    assert "elements are independent" in found[0] and IN_TURN not in found[0]


def test_each_tile_of_a_vmapped_while_stops_on_its_own():
    (form,) = forms(jax.vmap(count_down), counts(700), normal(700, 2))
    assert STOPS in form


def test_nested_samplers_stop_on_their_own():
    found = forms(lambda a: jax.random.gamma(jax.random.key(0), a), np.linspace(1, 4, 300, dtype=np.float32))
    assert [STOPS in form for form in found] == [True, True]


@pytest.mark.parametrize("flaw", ["keeps changing", "counts its trips", "shares a maximum"])
def test_a_loop_whose_elements_are_nearly_independent_is_not_tiled(flaw):
    def function(left, x):
        def body(carry):
            trips, left, x = carry
            new = x / 2 + (x.max() if flaw == "shares a maximum" else 1)
            return trips + 1, left - (left > 0), new if flaw == "keeps changing" else jnp.where(left > 0, new, x)

        trips, _, x = lax.while_loop(lambda carry: (carry[1] > 0).any(), body, (0, left, x))
        return (trips, x) if flaw == "counts its trips" else x

    (form,) = forms(function, counts(700), normal(700))
    assert IN_TURN in form and "the reduce" in form and "couples its elements" in form


def test_a_guard_that_is_carried_and_a_flag_for_the_first_step_are_seen_through():
    def function(rate):
        def body(carry):
            trips, going, first, t, y = carry
            new_t, new_y = t + rate, jnp.where(first.any(), 1.0, y * 0.9)
            t, y, first = jnp.where(going, new_t, t), jnp.where(going, new_y, y), first & (new_t < 0.2)
            return trips + 1, going & (new_t < 1), first, t, y

        start = 0, jnp.ones(rate.shape, bool), jnp.ones(rate.shape, bool), jnp.zeros_like(rate), rate
        return lax.while_loop(lambda c: (c[3] < 1).any() & (c[0] < 99), body, start)[4]

    first, rest = forms(function, np.linspace(0.05, 0.5, 500, dtype=np.float32))
    assert "first trips" in first and STOPS in rest


def test_a_guard_that_may_outlast_the_condition_is_not_trusted():
    def function(left, going, x):
        def body(carry):
            left, going, x = carry
            return left - 1, going & (left > 1), jnp.where(going, x + 1, x)

        return lax.while_loop(lambda carry: (carry[0] > 0).any(), body, (left, going, x))[2]

    assert IN_TURN in forms(function, counts(700) - 3, np.ones(700, bool), normal(700))[0]


def test_the_trips_of_a_map_run_in_parallel():
    def function(x):
        return lax.map(lambda row: (jnp.exp(-((row[:, None] - row) ** 2)).sum(), row[::-1]), x)

    assert "in parallel" in forms(function, normal(101, 40))[0]
    assert any(isinstance(each, While) and each.parallel for each in operations(function, normal(101, 40)))


def test_trips_that_write_the_same_row_keep_their_order():
    def function(x):
        return lax.fori_loop(0, 100, lambda i, out: out.at[i // 2].set(jnp.exp(jnp.outer(x[i], x[i])).sum()), x[:50, 0])

    assert IN_TURN in forms(function, normal(100, 40) / 3)[0]


def test_callbacks_keep_their_order_and_number():
    seen = []

    def step(x, t):
        jax.debug.callback(lambda t: seen.append(int(t)), t, ordered=True)
        return jnp.sin(x), None

    x = jax.device_put(normal(4096), jax.devices("fusion")[0])
    jax.jit(lambda x: lax.scan(step, x, jnp.arange(20))[0])(x).block_until_ready()
    jax.effects_barrier()
    assert seen == list(range(20))


@pytest.mark.parametrize("write", [lambda b, at: b.at[at].set(1.0), lambda b, _: b.at[3:5].add(1.0).at[9].set(2.0)])
def test_a_guarded_write_costs_its_element(write):
    def one(start):
        def step(_, carry):
            buffer, at = carry
            return lax.cond(at % 3 > 0, lambda b: write(b, at), lambda b: b, buffer), at + 1

        return lax.fori_loop(0, 40, step, (jnp.zeros(500), start))[0]

    starts = np.array([-510, 0, 470], np.int32)
    forms(jax.vmap(one), starts)
    body = next(each for each in operations(jax.vmap(one), starts) if isinstance(each, While)).body
    whole = [each for each in body if isinstance(each, Call) and each.plan.fusion.outputs[0].shape.size == 1500]
    assert whole and all(each.plan.emitter in ("scatter", "dynamic_update_slice") for each in whole)
    assert not any(isinstance(each, Copy) and each.target.bytes > 64 for each in body)


def test_a_window_that_a_kernel_locates_itself_is_not_fetched_early():
    def function(xs):
        def body(carry):
            row = lax.dynamic_index_in_dim(xs.transpose(0, 2, 1), carry[0] + 1, 0, False)
            return carry[0] + 1, carry[1] + (row @ row.T).sum() + jnp.sort(row, 0)

        return lax.while_loop(lambda carry: carry[0] < 3, body, (0, xs[0].T))[1]

    forms(function, normal(4, 32, 40), variant="double_buffer", disable=["iterate"])


def test_explain_and_the_log_name_each_form(tmp_path, capsys):
    def function(x):
        return lax.fori_loop(0, 20, lambda _, x: x - x.mean(), lax.fori_loop(0, 20, lambda _, x: jnp.sin(x), x))

    source = tmp_path / "loops.mlir"
    source.write_text(jax.jit(function).lower(normal(4096)).as_text())
    assert main(["explain", str(source)]) == 0
    fusion.compile(source, log=True)
    for text in capsys.readouterr():
        assert "its 4096 elements are independent" in text
        assert f"its trips run in turn: the reduce at {source}:" in text


def test_a_later_loop_takes_its_tile_of_a_result_that_has_no_axis():
    def function(x, y):
        x, y = lax.fori_loop(0, 19, lambda i, c: (jnp.sin(c[0]), c[1].at[i * 5].set(c[1][i])), (x, y))
        return lax.fori_loop(0, 17, lambda _, z: jnp.sin(z) + x, y)

    assert sum(TILES in form for form in forms(function, normal(512), normal(512))) == 2


def test_the_stack_of_a_recurrence_is_not_blamed_for_coupling_it():
    (form,) = forms(
        lambda w, xs: lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1], 0.1 * normal(8, 8), normal(90, 8)
    )
    assert "the dot" in form


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("order", [np.sort, np.asarray], ids=["sorted", "shuffled"])
def test_a_search_puts_nan_last_and_both_zeros_together(side, order):
    special = np.array([np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0], np.float32)
    table, queries = np.sort(np.r_[normal(400), special]), order(RNG.permutation(np.r_[normal(2000), special]))
    (found,) = fusion.compile(jnp.searchsorted.lower(table, queries, side=side))(table, queries)
    np.testing.assert_array_equal(found, np.searchsorted(table, queries, side))
