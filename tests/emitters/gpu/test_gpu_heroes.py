"""Sorts, Fourier transforms and the solvers."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from emitters.gpu.sort.bitonic import Sorter
from emitters.ir.schedule import forks
from fusion.backends import gpu


def launches(plans, emitter):
    return [len(forks(plan.schedule)) for plan in plans if plan.emitter == emitter]


def with_ties(x):
    x = np.round(x * 3)
    x.flat[::17], x.flat[5::29] = np.nan, -0.0
    return x


def test_sorts_in_a_thread_and_in_a_group(on_gpu, draw):
    def function(short, x, wide):
        return jnp.sort(short), jnp.argsort(x, descending=True), lax.sort((wide, x.T), 0, num_keys=2), lax.top_k(x, 5)

    plans = on_gpu(function, with_ties(draw(40, 7)), with_ties(draw(3, 70)), draw(70, 3, dtype=np.int64) // 20)
    assert launches(plans, "sort") == [1] * 4


def sort_by(comparator, x):
    """A stable sort of the rows of `x`, with any comparator."""
    kind, shape = "tensor<i32>", "x".join(map(str, x.shape))
    return f"""func.func @main(%x: tensor<{shape}xi32>) -> tensor<{shape}xi32> {{
      %r = "stablehlo.sort"(%x) <{{dimension = 1 : i64, is_stable = true}}> ({{
      ^bb0(%a: {kind}, %b: {kind}):
        %c = stablehlo.constant dense<4> : {kind}
        %d = stablehlo.constant dense<0> : {kind}
        %x1 = stablehlo.divide %a, %c : {kind}
        %y1 = stablehlo.divide %b, %c : {kind}
        %e = stablehlo.{comparator} %x1, %y1 : {kind}
        %p = stablehlo.compare LT, %e, %d : ({kind}, {kind}) -> tensor<i1>
        stablehlo.return %p : tensor<i1>
      }}) : (tensor<{shape}xi32>) -> tensor<{shape}xi32>
      return %r : tensor<{shape}xi32>
    }}"""


@pytest.mark.parametrize("length", [9, 150])
def test_a_comparator_that_is_no_order_on_keys(run_on_gpu, draw, monkeypatch, length):
    monkeypatch.setattr(Sorter, "capacity", 64)
    x = draw(2, length, dtype=np.int32)
    np.testing.assert_array_equal(run_on_gpu(sort_by("subtract", x), x)[0], fusion.compile(sort_by("subtract", x))(x))
    np.testing.assert_array_equal(np.sort(run_on_gpu(sort_by("xor", x), x)[0][0]), np.sort(x))  # no order at all


def test_long_rows_are_sorted_in_several_launches(on_gpu, draw, monkeypatch):
    monkeypatch.setattr(Sorter, "capacity", 16)
    plans = on_gpu(lambda x: (jnp.argsort(x), lax.top_k(x, 3), lax.top_k(x[:, :40], 20)), with_ties(draw(2, 141)))
    assert sorted(launches(plans, "sort")) == [3, 5, 10]


@pytest.mark.parametrize("shape", [(3, 6), (5, 120), (2, 256)])
def test_fourier_transforms(on_gpu, draw, shape):
    def function(x, y):
        spectra = jnp.fft.ifft(x + 1j * y), jnp.fft.rfft(x), jnp.fft.fft((x + 1j * y).T, axis=0)
        return [(z.real, z.imag) for z in spectra], jnp.fft.irfft((x + 1j * y)[:, : shape[1] // 2 + 1])

    assert launches(on_gpu(function, draw(*shape), draw(*shape)), "fft")


def solvers(a, b):
    positive = a @ a.mT.conj() + a.shape[-1] * jnp.eye(a.shape[-1], dtype=a.dtype)
    factor, (lu, pivots, _) = jnp.linalg.cholesky(positive), lax.linalg.lu(jnp.concatenate([a, b], -1))
    left = lax.linalg.triangular_solve(factor, b, left_side=True, lower=True, transpose_a=True, conjugate_a=True)
    right = lax.linalg.triangular_solve(factor.mT, b.mT, lower=False)
    return [(x.real, x.imag) if jnp.iscomplexobj(x) else x for x in (factor, lu, left, right)], pivots


@pytest.mark.parametrize("batch, order, sides, imaginary", [(35, 3, 2, 0), (2, 17, 18, 0), (3, 11, 1, 1j)])
def test_solvers_in_a_thread_and_in_a_group(on_gpu, draw, batch, order, sides, imaginary):
    def function(a, b):
        return solvers(a + imaginary * a[::-1], b + imaginary * b[::-1])

    plans = on_gpu(function, draw(batch, order, order), draw(batch, order, sides), rtol=1e-4)
    assert launches(plans, "linalg") == [1] * 4


@pytest.mark.parametrize("imaginary", [0, 1j])
@pytest.mark.parametrize("target", ["cuda"])
def test_large_matrices_are_solved_in_blocks(on_gpu, draw, monkeypatch, imaginary):
    def function(a, b):
        return solvers(a + imaginary * a[::-1], b + imaginary * b[::-1])

    monkeypatch.setattr(gpu, "_LARGEST_BLOCK", 2)
    plans = on_gpu(function, draw(2, 5, 5), draw(2, 5, 2), rtol=1e-4)
    assert max(plan.hero.operands[0].dims[-1] for plan in plans if plan.emitter == "linalg") <= 3


@pytest.mark.parametrize("largest", [8, 64])
def test_a_matrix_that_is_not_positive_definite_gives_nan_and_a_singular_one_zeros(on_gpu, monkeypatch, largest):
    monkeypatch.setattr(gpu, "_LARGEST_BLOCK", largest)
    diagonals = np.ones((3, 12), np.float32)
    diagonals[1, 10], diagonals[2, 2] = -1, 0
    on_gpu(lambda a: (jnp.linalg.cholesky(a), lax.linalg.lu(a)[:2]), np.asarray(jax.vmap(jnp.diag)(diagonals)))
