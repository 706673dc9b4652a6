import itertools

import jax
import numpy as np
import pytest
from jax._src.lax import linalg

import fusion
from hlo import dtypes, ops
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.passes.lapack import LARGEST_ORDER
from hlo.shape import Shape
from tests.emitters.built import run


def normal(dims, dtype, seed=0):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(dims)
    return (x + 1j * rng.standard_normal(dims) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def adjoint(x):
    return np.conj(np.swapaxes(x, -1, -2))


def positive_definite(dims, dtype):
    x = normal(dims, dtype)
    return (x @ adjoint(x) / dims[-1] + np.eye(dims[-1])).astype(dtype)


def triangle(x, lower, other=0):
    return np.where(np.tri(x.shape[-1], dtype=bool) if lower else np.tri(x.shape[-1], dtype=bool).T, x, other)


def assert_close(got, expected):
    tolerance = 200 * np.finfo(got.dtype).eps
    np.testing.assert_allclose(got, expected, tolerance, tolerance * np.nanmax(abs(expected)))


def check_against_lapack(function, *arrays, **options):
    """`fusion.compile` makes no foreign calls, so this also shows that every call was generated."""
    with jax.enable_x64():
        lowered = jax.jit(function).lower(*arrays)
        expected = jax.tree.leaves(lowered.compile()(*arrays))
    for got, wanted in zip(fusion.compile(lowered, **options)(*arrays), expected, strict=True):
        (np.testing.assert_array_equal if got.dtype.kind == "i" else assert_close)(got, np.asarray(wanted))


CASES = [
    ((1, 1), np.float32),
    ((11, 3, 3), np.float32),
    ((2, 3, 2, 2), np.complex128),
    ((2, 7, 7), np.float64),
    ((19, 10, 10), np.float32),
    ((2, 13, 13), np.complex64),
    ((2, 41, 41), np.float32),
]


@pytest.mark.parametrize(("dims", "dtype"), CASES)
def test_potrf_matches_lapack(dims, dtype):
    a = positive_definite(dims, dtype)
    if a.ndim > 2:
        a[0, ..., -1, -1] = -1
    check_against_lapack(lambda a: linalg.cholesky(a, symmetrize_input=False), triangle(a, True, np.nan).astype(dtype))


@pytest.mark.parametrize("size", [3, 10])
@pytest.mark.parametrize("lower", [True, False])
def test_potrf_keeps_the_other_triangle_and_names_the_first_bad_minor(size, lower):
    a = positive_definite((2, size, size), np.float32)
    a[1, 1, 1] = a[1, 2, 2] = -1

    def build(a):
        return ops.results(Instruction("potrf", [a.shape, Shape(dtypes.S32, (2,))], [a], {"lower": lower}))

    factor, info = run(build, triangle(a, lower, 7).astype(np.float32))
    expected = np.linalg.cholesky(a[0])
    assert_close(factor[0], triangle(expected if lower else expected.T, lower, 7))
    assert info.tolist() == [0, 2]


@pytest.mark.parametrize(
    ("dims", "dtype"), [*CASES, ((4, 2), np.float32), ((5, 19), np.float64), ((19, 5), np.float32)]
)
def test_getrf_matches_lapack(dims, dtype):
    a = normal(dims, dtype)
    if a.ndim > 2:
        a[0, ..., :, 1] = 0
    check_against_lapack(linalg.lu, a)


@pytest.mark.parametrize(
    ("batch", "size", "sides", "dtype", "options"),
    [
        ((9,), 3, 2, np.float32, {}),
        ((), 3, 11, np.complex64, {}),
        ((2,), 11, 1, np.complex128, {}),
        ((), 19, 2, np.float32, {}),
        ((3, 6), 6, 2, np.float32, {}),
        ((), 12, 21, np.float64, {}),
        ((), 9, 3, np.float32, {"variant": "scalar"}),
    ],
)
def test_trsm_matches_lapack_on_every_side_and_triangle(batch, size, sides, dtype, options):
    a = (normal((*batch, size, size), dtype) / size + 2 * np.eye(size)).astype(dtype)

    def solve_all(lower_a, upper_a, b):
        return [
            linalg.triangular_solve(
                lower_a if lower else upper_a,
                b if left else b.mT,
                left_side=left,
                lower=lower,
                transpose_a=transposed,
                conjugate_a=transposed and left,
                unit_diagonal=left == lower,
            )
            for left, lower, transposed in itertools.product([False, True], repeat=3)
        ]

    halves = [triangle(a, lower, np.nan).astype(dtype) for lower in (True, False)]
    check_against_lapack(solve_all, *halves, normal((*batch, size, sides), dtype, 1), **options)


@pytest.mark.parametrize(("size", "lower"), [(2, True), (20, False), (200, True)])
def test_cholesky_clears_the_other_triangle_and_fails_with_nan(size, lower):
    a = positive_definite((3, size, size), np.float64)
    a[2, -1, -1] = 0
    (factor,) = run(lambda a: Instruction("cholesky", a.shape, [a], {"lower": lower}), a, threads=2)
    assert_close(factor[:2] if lower else adjoint(factor[:2]), np.linalg.cholesky(a[:2]))
    assert np.isnan(factor[2]).all()


def test_a_nan_on_the_diagonal_fails_the_factorisation():
    a = np.diag(np.array([4, np.nan, 1], np.float32))
    (factor,) = fusion.compile(jax.jit(linalg.cholesky).lower(a))(a)
    np.testing.assert_array_equal(factor, np.where(np.tri(3), np.nan, 0))


def test_a_large_matrix_stays_with_lapack():
    a = positive_definite((LARGEST_ORDER + 1,) * 2, np.float32)
    with pytest.raises(UnsupportedError, match="lapack_spotrf_ffi"):
        fusion.compile(jax.jit(linalg.cholesky).lower(a))
