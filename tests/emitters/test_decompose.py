import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion


def run(function, *arguments):
    """`fusion.compile` refuses a foreign call, so nothing here is LAPACK's."""
    with jax.enable_x64():
        return fusion.compile(jax.jit(function).lower(*arguments))(*arguments)


def awkward(count, rows, columns, dtype):
    """Random matrices, and first some that are zero, of rank one, diagonal, huge, tiny and graded."""
    a = np.random.default_rng(rows).standard_normal((count, rows, columns))
    huge = np.finfo(dtype).max ** 0.9
    special = [0, 1, np.eye(rows, columns), a[0] * huge, a[0] / huge, a[0] * 100.0 ** -np.arange(columns)]
    for number, matrix in enumerate(special[: count - 1]):
        a[number] = matrix
    return a.astype(dtype)


def assert_near(got, expected, like):
    """Within some epsilons of the largest element of each matrix."""
    scale = np.abs(like).max((-2, -1)).reshape(-1, *[1] * (got.ndim - 1))
    assert (np.abs(got - expected) <= 8 * max(like.shape[-2:]) * np.finfo(got.dtype).eps * scale).all()


def assert_orthonormal(q):
    identity = np.broadcast_to(np.eye(q.shape[-1]), (len(q), q.shape[-1], q.shape[-1]))
    assert_near(q.swapaxes(1, 2) @ q, identity, identity)


@pytest.mark.parametrize(
    ("count", "size", "dtype", "side"), [(1, 1, "f", "L"), (7, 2, "d", "U"), (37, 3, "f", "U"), (9, 14, "f", "L")]
)
def test_eigh(count, size, dtype, side):
    a = awkward(count, size, size, dtype)
    half = np.tril(a) if side == "L" else np.triu(a)
    full = (half + half.swapaxes(1, 2) * (1 - np.eye(size))).astype("d")
    values, vectors = run(lambda a: jnp.linalg.eigh(a, UPLO=side, symmetrize_input=False), a)
    assert_near(values, np.linalg.eigvalsh(full), full)
    assert_near((vectors * values[:, None]) @ vectors.swapaxes(1, 2), full, full)
    assert_orthonormal(vectors)


def test_a_matrix_of_one_element_is_its_eigenvalue_even_if_infinite():
    values, vectors = run(jnp.linalg.eigh, np.float32([[[np.inf]], [[2]]]))
    assert values.ravel().tolist() == [np.inf, 2] and (vectors == 1).all()


@pytest.mark.parametrize(
    ("count", "rows", "columns", "dtype", "full"),
    [(19, 4, 4, "f", True), (8, 7, 3, "d", True), (7, 2, 9, "f", False), (1, 3, 1, "f", True), (9, 3, 5, "f", True)],
)
def test_svd(count, rows, columns, dtype, full):
    a, least = awkward(count, rows, columns, dtype), min(rows, columns)
    u, values, vt, alone = run(lambda a: (*jnp.linalg.svd(a, full), jnp.linalg.svdvals(a)), a)
    assert_near(values, np.linalg.svd(a.astype("d"))[1], a)
    np.testing.assert_array_equal(alone, values)
    assert_near((u[..., :least] * values[:, None]) @ vt[:, :least], a, a)
    assert_orthonormal(u)
    assert_orthonormal(vt.swapaxes(1, 2))


@pytest.mark.parametrize(
    ("count", "rows", "columns", "mode"), [(21, 5, 5, "reduced"), (7, 9, 4, "complete"), (7, 3, 6, "reduced")]
)
def test_qr_has_the_signs_of_lapack(count, rows, columns, mode):
    a = awkward(count, rows, columns, "f")
    q, r = run(lambda a: jnp.linalg.qr(a, mode), a)
    assert_near(q @ r, a, a)
    assert_orthonormal(q)
    assert_near(r[2:], np.linalg.qr(a[2:].astype("d"), mode)[1], a[2:] * 10)


@pytest.mark.parametrize("function", [jnp.linalg.eigvalsh, jnp.linalg.svdvals])
def test_a_matrix_does_not_depend_on_its_neighbours(function):
    a = np.random.default_rng(0).standard_normal((2, 10, 5, 5), "f")
    b = a.copy()
    b[0, 1, 2, 2], b[0, 2, 0, 0], b[0, 3:] = np.nan, np.inf, np.eye(5)
    (before,), (after,) = run(function, a), run(function, b)
    assert np.isnan(after[0, 1:3]).all()
    np.testing.assert_array_equal(after[0, 0], before[0, 0])
    np.testing.assert_array_equal(after[1], before[1])
