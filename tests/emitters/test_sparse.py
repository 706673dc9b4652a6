import jax
import numpy as np
import pytest
from jax.experimental import sparse

import fusion


def compiled(shape, *arguments):
    function = jax.jit(lambda values, columns, offsets, x: sparse.BCSR((values, columns, offsets), shape=shape) @ x)
    with jax.enable_x64():
        return fusion.compile(function.lower(*arguments))


@pytest.mark.parametrize(
    ("width", "dtype", "index"), [((), "f", "i4"), ((3,), "d", "i8"), ((83,), "f", "i4"), ((), "i4", "i4")]
)
def test_rows_of_any_length(width, dtype, index):
    random = np.random.default_rng(0)
    matrix = random.integers(-4, 5, (700, 90)) * (random.random((700, 90)) < random.random((700, 1)) ** 3)
    (rows, columns), x = matrix.nonzero(), random.integers(-4, 5, (90, *width)).astype(dtype)
    offsets = np.searchsorted(rows, np.arange(701)).astype(index)
    # JAX pads with entries that no row holds.
    arguments = np.r_[matrix[rows, columns], 9].astype(dtype), np.r_[columns, 90].astype(index), offsets, x
    executable = compiled(matrix.shape, *arguments)
    assert [kernel.emitter for kernel in executable.kernels] == ["sparse"]
    np.testing.assert_array_equal(executable(*arguments)[0], matrix @ x)


def test_wild_indices_are_clamped():
    arguments = (
        np.ones(3, "f"),
        np.array([0, -5, 1 << 30], "i4"),
        np.array([0, 1 << 30, 1], "i4"),
        np.array([1, 10], "f"),
    )
    np.testing.assert_array_equal(compiled((2, 2), *arguments)(*arguments)[0], [21, 0])
