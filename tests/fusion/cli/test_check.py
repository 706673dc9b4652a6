"""`run --check`: rounding is excused, and a wrong kernel is not."""

import jax
import jax.numpy as jnp
import numpy as np

from fusion.checking.domains import positive_parameters
from fusion.checking.referee import Referee
from fusion.checking.reference import Xla
from hlo.read import read_module

RANDOM = np.random.default_rng(0)
X, W = RANDOM.normal(size=(2, 64, 64)).astype(np.float32)


def referee(function, *arguments):
    return Referee(Xla(), read_module(jax.jit(function).lower(*arguments)).entry)


def adam_on_a_zero_gradient(x, w):
    """A softmax ignores a shift, so the gradient is rounding noise, which the division blows up."""
    gradient = jax.grad(lambda b: (jax.nn.softmax(x @ w * 0.1 + b[:, None]) * x).sum())(jnp.zeros(64))
    return gradient / (jnp.abs(gradient) + 1e-8), jnp.tanh(x)


def test_results_that_rounding_decides_pass(command):
    status, out = command("run", jax.jit(adam_on_a_zero_gradient).lower(X, W).as_text(), "--check")
    assert status == 0 and "that rounding decides" in out


def test_one_wrong_element_beside_them_fails():
    noise, stable = map(np.array, jax.jit(adam_on_a_zero_gradient)(X, W))
    stable[3, 5] *= 1.01
    fault = referee(adam_on_a_zero_gradient, X, W).judge([X, W], [-noise, stable]).fault
    assert "result 1 differs in 1 of 4,096 elements, first at [3, 5]" in fault and "a run in f64 has" in fault


def test_the_run_in_f64_upholds_the_side_that_is_right():
    big = np.full_like(X, 1e6)
    verdict = referee(lambda x, big: (x + big) - big, X, big).judge([X, big], [X])
    assert verdict.fault is None and verdict.upheld > 4000 and not verdict.unstable


def test_exact_arguments_are_not_nudged_across_a_step():
    whole = np.arange(1, 65, dtype=np.float32)
    assert referee(jnp.floor, whole).judge([whole], [whole - 1]).fault


def test_results_that_are_mostly_nan_do_not_pass(command):
    status, out = command("run", jax.jit(lambda x: jnp.sqrt(-abs(x))).lower(X).as_text(), "--check")
    assert status == 1 and "inconclusive: 4,096 of the 4,096 elements are NaN" in out
    status, out = command("run", jax.jit(lambda x: (-x, jnp.sqrt(-abs(x[0])))).lower(X).as_text(), "--check")
    assert status == 0 and "mostly NaN, as for XLA, and so hardly checked: result 1" in out


def test_second_moments_are_drawn_positive_and_gradients_are_not():
    def update(gradient, moment, decay):
        return gradient / jnp.sqrt(decay * moment + 0.1 * gradient * gradient)

    assert positive_parameters(read_module(jax.jit(update).lower(X, X, 0.9)).entry) == {1, 2}
