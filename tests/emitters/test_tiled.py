import itertools

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import fusion


def emitters(executable):
    return [kernel.emitter for kernel in executable.kernels]


@pytest.mark.parametrize("shape", [(19, 1, 45), (300, 21, 3), (2, 70, 1100)])
def test_reductions_over_every_set_of_axes(check, draw, shape):
    subsets = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
    check(lambda x, n: [r for a in subsets for r in (x.sum(a), n.min(a))], draw(*shape), draw(*shape, dtype=np.int8))


@pytest.mark.parametrize("length", [5, 67, 4099, 140_001])
def test_argmax_takes_the_first_tie_and_the_first_nan(check, draw, length):
    x = np.abs(draw(6, length, dtype=np.int32) % 4).astype(np.float32)
    x[0, [3, length // 2, -1]], x[1], x[2, -1], x[3, -1] = np.nan, -np.inf, np.nan, 9
    check(lambda x: (x.argmax(1), x.argmin(1), x.argmax(0), x[3:].argmax(), x.max(1)), x)


def test_a_reducer_that_does_not_commute_keeps_its_order(check, draw):
    def last_nonzero(x):
        return lax.reduce(x, np.int32(0), lambda a, b: lax.select(b != 0, b, a), (1,))

    x = draw(9, 30, dtype=np.int32)
    executable = check(last_nonzero, x)
    np.testing.assert_array_equal(executable(x)[0], [row[row != 0][-1] for row in x])


def test_the_initial_value_counts_once(draw):
    x = draw(3, 200_000, dtype=np.int32)
    total = jax.jit(lambda x, start: lax.reduce(x, start, lax.add, (1,))).lower(x, np.int32(7))
    np.testing.assert_array_equal(fusion.compile(total)(x, np.int32(7))[0], x.sum(1) + 7)


@pytest.mark.parametrize(("shape", "axis"), [((1_000_003,), 0), ((100_003, 5), 0), ((9, 100_003), 1), ((2100, 130), 0)])
def test_long_sums_are_accurate_and_ignore_the_thread_count(shape, axis):
    x = np.full(shape, 0.3, np.float32)
    lowered = jax.jit(lambda x: x.sum(axis)).lower(x)
    one, three = (fusion.compile(lowered, threads=threads)(x)[0] for threads in (1, 3))
    assert one.tobytes() == three.tobytes()
    np.testing.assert_allclose(one, x.astype(float).sum(axis), rtol=2e-6)


def test_sibling_reductions_are_one_kernel(check, draw):
    assert emitters(check(lambda x: (x.sum(1), (x * x).sum(1), x.max(1)), draw(64, 256))) == ["tiled"]


def rms_norm(x, axis):
    return x * lax.rsqrt(jnp.mean(x * x, axis, keepdims=True) + 1e-6)


NORMS = [jax.nn.softmax, jax.nn.log_softmax, rms_norm, jax.nn.standardize]


@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(("shape", "axis"), [((131, 777), 1), ((600, 300), 0), ((6, 50, 70), 1)])
def test_a_normalisation_is_one_kernel(check, draw, norm, shape, axis):
    assert emitters(check(lambda x: norm(x, axis), draw(*shape))) == ["tiled"]


@pytest.mark.parametrize("norm", NORMS)
def test_so_is_its_gradient(check, draw, norm):
    gradient = lambda x, g: jax.vjp(lambda x: norm(x, 1), x)[1](g)  # noqa: E731
    assert emitters(check(gradient, draw(67, 300), draw(67, 300))) == ["tiled"]


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
@pytest.mark.parametrize("length", [1, 37, 300_000])
def test_softmax_of_rows_that_are_masked_or_hold_nan(check, draw, dtype, length):
    x = draw(4, length, dtype=dtype)
    x[0], x[1, -1], x[2, 1:] = -np.inf, np.nan, -np.inf
    check(jax.nn.softmax, x, rtol=1e-5 if dtype is np.float32 else 2e-2)


def test_empty_axes(check, draw):
    check(lambda x: (x.sum(1), x.prod(1), x.sum(0), jnp.cumsum(x, 0), x.T), draw(5, 0))


@pytest.mark.parametrize("dtype", [np.int8, np.int16, np.float32, np.float64])
def test_transposes(check, draw, dtype):
    executable = check(lambda x, y: (x + 1).T - y, draw(131, 70, dtype=dtype), draw(70, 131, dtype=dtype))
    assert emitters(executable) == ["tiled"] and "vector.shuffle" in executable.kernels[0].mlir
    orders = list(itertools.permutations(range(3)))[1:]
    check(lambda x: [x.transpose(order) for order in orders], draw(3, 41, 18, dtype=dtype))


def test_rank_twelve(check, draw):
    order = (3, 7, 1, 11, 0, 5, 9, 2, 10, 4, 8, 6)
    check(lambda x: (x.transpose(order) * x).sum((1, 4, 11)), draw(*[2] * 12))


@pytest.mark.parametrize("shape", [(1003,), (5, 67, 3), (40, 2, 700)])
def test_scans_along_each_axis(check, draw, shape):
    def scans(x, n):
        each = [(lax.cumsum(n, a), lax.cummax(x, a, reverse=True), lax.cumprod(1 + x / 99, a)) for a in range(x.ndim)]
        return [*each, lax.cummin(n, 0)]

    check(scans, draw(*shape), draw(*shape, dtype=np.int32), rtol=1e-4)


@pytest.mark.parametrize(("window", "strides"), [((3, 3, 1), (2, 2, 1)), ((1, 7, 5), (1, 3, 1))])
def test_pooling_and_its_gradient(check, draw, window, strides):
    def pool(x):
        mean = lax.reduce_window(x, 0.0, lax.add, window, strides, "SAME")
        return (lax.reduce_window(x, -np.inf, lax.max, window, strides, "SAME") * mean).sum()

    check(jax.value_and_grad(pool), draw(23, 30, 19), rtol=1e-4)


def test_a_stencil_tests_nothing_in_its_interior(check, draw):
    def smooth(x):
        return sum(jnp.roll(x, shift, axis) for shift in (1, -1) for axis in (0, 1)) - 4 * x

    (kernel,) = check(smooth, draw(200, 400)).kernels
    innermost = [loop.split("}")[0] for loop in kernel.mlir.split("scf.for")[1:]]
    assert kernel.emitter == "tiled"
    assert any("vector.store" in body and "select" not in body and "mask" not in body for body in innermost)


def test_narrow_records_run_along_the_long_axis(check, draw):
    def unit(x):
        return x / jnp.linalg.norm(x, axis=-1, keepdims=True)

    roots = [line for line in check(unit, draw(1024, 3)).kernels[0].mlir.splitlines() if "math.sqrt" in line]
    assert roots and all("vector<" in line for line in roots)


@pytest.mark.parametrize("depth, columns", [(24, 3), (70, 2), (300, 3), (200, 4)])
def test_many_rows_times_a_few_columns(check, draw, depth, columns):
    check(lambda a, b: a @ b, draw(5, 77, depth, dtype=np.int32), draw(depth, columns, dtype=np.int32))
