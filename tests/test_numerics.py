"""Long sums, values that are not finite, state, and the attributes of ops. See docs/numerics.md."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from hlo.errors import UnsupportedError

TENTH = float(np.float32(0.1))


def compiled(function, *arguments, **options):
    return fusion.compile(jax.jit(function).lower(*arguments), **options)


def run(function, *arguments, **options):
    first, *others = compiled(function, *arguments, **options)(*arguments)
    return (first, *others) if others else first


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("dims", "axis"), [((300_007,), 0), ((9, 20_011), 1), ((150_001, 2), 0), ((2, 9001, 19), 1), ((700, 2100), 0)]
)
def test_long_cumulative_sum_does_not_drift(dims, axis, reverse):
    x = np.full(dims, 0.1, "f") * (1 + np.arange(np.prod(dims)).reshape(dims) % 3).astype("f")
    flip = (lambda a: np.flip(a, axis)) if reverse else (lambda a: a)
    got = run(lambda x: lax.cumsum(x, axis, reverse), x)
    np.testing.assert_allclose(got, flip(np.cumsum(flip(x), axis, "d")), rtol=4e-7)


def test_one_long_scan_has_many_work_groups_and_the_same_bits_on_any_threads():
    x = np.random.default_rng(0).standard_normal(1 << 20, "f")
    one, five = (compiled(jnp.cumsum, x, threads=threads) for threads in (1, 5))
    assert one.kernels[0].work_dimensions.groups == 64
    np.testing.assert_array_equal(one(x), five(x))


@pytest.mark.parametrize("dims", [(500,), (500, 20)])
def test_infinity_passes_through_a_compensated_scan(dims):
    x = np.ones(dims, "f")
    x[100], x[400] = np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run(lambda x: jnp.cumsum(x, 0), x), np.cumsum(x, 0))


def test_long_folds_of_another_body_do_not_drift():
    x = np.full((50_003, 2), 0.1, "f")
    scanned, reduced = run(
        lambda x: (lax.cumlogsumexp(x), lax.reduce(x, np.float32(-np.inf), jnp.logaddexp, (0, 1))), x
    )
    np.testing.assert_allclose(scanned[:, 1], TENTH + np.log(np.arange(1, 50_004)), rtol=1e-6)
    np.testing.assert_allclose(reduced, TENTH + np.log(x.size), rtol=1e-6)


def test_long_streamed_product_does_not_drift():
    got = run(jnp.dot, np.full(40_000, 0.1, "f"), np.ones((40_000, 128), "f"))
    np.testing.assert_allclose(got, 40_000 * TENTH, rtol=3e-6)


@pytest.mark.parametrize(
    ("channels", "width", "dilation"), [(1, 17, 1), (33, 17, 1), (32, 17, 2), (1, 17, 2), (2, 0, 1)]
)
def test_padding_and_holes_multiply_their_weights(channels, width, dilation):
    x, w = np.ones((8, channels, width), "f"), np.ones((channels, channels, 5), "f")
    w[0, 0, 0], w[-1, 0, 1] = np.nan, np.inf
    got = run(lambda x, w: lax.conv_general_dilated(x, w, (1,), [(3, 3)], (dilation,)), x, w)
    assert np.isnan(got[:, 0]).all() and np.isfinite(got[:, 1:-1]).all()
    if channels > 1:
        position = np.arange(got.shape[2]) + 1 - 3
        real = (position >= 0) & (position < width * dilation) & (position % dilation == 0)
        np.testing.assert_array_equal(got[0, -1], np.where(real, np.inf, np.nan))


@pytest.mark.parametrize("size", [3e38, 1e-33])
def test_attention_is_a_mean_of_values_of_any_size(size):
    arguments = np.zeros((32, 8), "f"), np.zeros((1000, 8), "f"), np.full((1000, 16), size, "f")
    executable = compiled(lambda q, k, v: jax.nn.softmax(q @ k.T) @ v, *arguments)
    assert len(executable.kernels) == 1
    np.testing.assert_allclose(executable(*arguments)[0], size, rtol=1e-5)


@pytest.mark.parametrize("strict", [False, True])
def test_sign_of_a_subnormal_is_zero_or_one(strict):
    got = run(lax.sign, np.array([1e-40, -1e-40, -0.0, np.nan], "f"), strict_ieee=strict)
    assert got[:3].tobytes() == np.array([float(strict), -float(strict), -0.0], "f").tobytes() and np.isnan(got[3])


def test_rng_draws_afresh_at_every_call_trip_and_compile():
    draw = jax.jit(lambda: lax.rng_uniform(0.0, 1.0, (4,)))

    def draws(flag):
        draw()
        trips = lax.scan(lambda c, _: (c, draw()), 0, length=3)[1]
        return jnp.vstack([draw(), draw(), trips, lax.cond(flag, draw, lambda: draw() / 2)])

    first, second = compiled(draws, True), compiled(draws, True)
    rows = np.concatenate([each(np.array(True))[0] for each in (first, first, second)])
    assert len(np.unique(rows, axis=0)) == 18 and ((rows >= 0) & (rows < 1)).all()


def test_checkpointed_layers_share_their_temporaries():
    def loss(weights, x):
        for w in weights:
            x = jax.checkpoint(lambda x, w: x + jnp.tanh(x @ w) @ w.T)(x, w)
        return (x * x).sum()

    weights, x = [np.ones((8, 512), "f")] * 8, np.ones((512, 8), "f")
    assert compiled(jax.grad(loss), weights, x).temp_bytes < 4 * 512 * 512 * 4


def test_barrier_passes_complex_values_and_drops_unused_ones():
    def function(z, x):
        z, x, _ = lax.optimization_barrier((z * 2, x + 1, jnp.sort(x)))
        return z + x

    arguments = np.array([1j, 2], "c8"), np.array([4, 3], "f")
    executable = compiled(function, *arguments)
    assert "sort" not in [kernel.emitter for kernel in executable.kernels]
    np.testing.assert_array_equal(executable(*arguments)[0], [5 + 2j, 8])


@pytest.mark.parametrize("accuracy", [lax.AccuracyMode.HIGHEST, lax.Tolerance(atol=1e-9, ulps=8)])
def test_result_accuracy_is_met(accuracy):
    x = np.linspace(-3, 3, 1000, dtype="f")
    np.testing.assert_array_equal(run(lambda x: lax.exp(x, accuracy=accuracy), x), np.exp(x.astype("d")).astype("f"))


def test_tolerance_in_f64_is_refused_only_if_it_is_out_of_reach():
    x = np.linspace(-3, 3, 100)
    with jax.enable_x64():
        np.testing.assert_allclose(
            run(lambda x: lax.sin(x, accuracy=lax.Tolerance(atol=1e-12)), x), np.sin(x), 0, 1e-12
        )
        with pytest.raises(UnsupportedError, match="3 ULP"):
            compiled(lambda x: lax.sin(x, accuracy=lax.Tolerance(atol=1e-18)), x)
