import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from emitters.heroes.fft.butterfly import radices
from hlo.fourier import roots_of_unity


def signal(dims, dtype):
    rng = np.random.default_rng(0)
    return (rng.standard_normal(dims) + 1j * rng.standard_normal(dims)).astype(dtype)


def run(function, *arrays, **options):
    with jax.enable_x64():
        return fusion.compile(jax.jit(function).lower(*arrays), **options)(*arrays)


def assert_accurate(got, expected):
    assert got.shape == expected.shape
    assert np.linalg.norm(got - expected) <= 6 * np.finfo(got.dtype).eps * np.linalg.norm(expected)


def test_radices_prefer_eights_and_avoid_twos():
    assert [radices(n) for n in (2, 16, 256, 512, 360)] == [[2], [4, 4], [4, 8, 8], [8, 8, 8], [3, 3, 5, 8]]


def test_quarter_turns_are_exact():
    assert roots_of_unity(np.arange(0, 15, 3), 12).tolist() == [1, -1j, -1, 1j, 1]


@pytest.mark.parametrize(
    ("dims", "rank", "dtype", "options"),
    [
        ((3, 1), 1, np.complex64, {}),
        ((9, 2), 1, np.complex64, {}),
        ((11, 64), 1, np.complex64, {}),
        ((5, 77), 1, np.complex128, {}),
        ((2, 58), 1, np.complex64, {}),  # a matrix product
        ((2, 134), 1, np.complex64, {}),  # Bluestein
        ((1024,), 1, np.complex128, {}),  # four steps
        ((20, 3), 2, np.complex64, {"variant": "scalar"}),
        ((2, 6, 5, 12), 3, np.complex64, {"strict_ieee": True}),
    ],
)
def test_all_four_kinds(dims, rank, dtype, options):
    z, axes, lengths = signal(dims, dtype), tuple(range(-rank, 0)), dims[-rank:]
    half = z[..., : dims[-1] // 2 + 1]

    def transforms(z, x, half):
        return [lax.fft(y, kind, lengths) for y, kind in ((z, "fft"), (z, "ifft"), (x, "rfft"), (half, "irfft"))]

    wide = z.astype(np.complex128)
    expected = [
        np.fft.fftn(wide, lengths, axes),
        np.fft.ifftn(wide, lengths, axes),
        np.fft.rfftn(wide.real, lengths, axes),
        np.fft.irfftn(half.astype(np.complex128), lengths, axes),
    ]
    for got, wanted in zip(run(transforms, z, z.real, half, **options), expected, strict=True):
        assert_accurate(got, wanted)


def test_a_long_transform_has_the_same_bits_on_any_threads():
    z = signal((3 << 15,), np.complex64)
    one, three = (run(jnp.fft.fft, z, threads=threads)[0] for threads in (1, 3))
    assert_accurate(one, np.fft.fft(z.astype(np.complex128)))
    assert one.tobytes() == three.tobytes()


def test_a_nan_stays_in_its_own_signal():
    x = signal((10, 16), np.complex64).real.copy()
    x[3, 5] = np.nan
    (got,) = run(lambda x: jnp.fft.rfft(jnp.tanh(x)).real, x)
    assert np.isnan(got).any(1).tolist() == [row == 3 for row in range(10)]


@pytest.mark.parametrize(
    ("dims", "axis", "dtype"),
    [
        ((12, 9), 0, np.complex64),
        ((3, 10, 2), 1, np.complex128),  # too few columns for the lanes
        ((67, 2, 5), 0, np.complex64),  # Bluestein
        ((64, 1031), 0, np.complex128),  # blocks of columns, with a ragged last one
    ],
)
def test_an_axis_is_transformed_where_it_lies(dims, axis, dtype):
    z, length = signal(dims, dtype), dims[axis]

    def transforms(m, z):
        return [m.fft(z, axis=axis), m.ifft(z, axis=axis).real, m.rfft(z.real, axis=axis), m.irfft(z, length, axis)]

    expected = transforms(np.fft, z.astype(np.complex128))
    for got, wanted in zip(run(lambda z: transforms(jnp.fft, z), z), expected, strict=True):
        assert_accurate(got, wanted)


def test_a_transform_of_several_axes_works_in_its_result():
    x = signal((32, 36, 128), np.complex128).real.copy()
    with jax.enable_x64():
        compiled = fusion.compile(jax.jit(jnp.fft.rfftn).lower(x), threads=3)
    assert [kernel.emitter for kernel in compiled.kernels] == ["fft"] * 3
    assert compiled.artifact.arena_bytes == 0
    assert_accurate(compiled(x)[0], np.fft.rfftn(x))


@pytest.mark.parametrize("dims, axis", [((29,), 0), ((3, 58), 1), ((61 * 6, 5), 0), ((4, 31 * 37, 2), 1)])
def test_a_middling_prime_factor_is_a_matrix_product(dims, axis):
    x = signal(dims, np.complex64)
    compiled = fusion.compile(jax.jit(lambda x: (jnp.fft.fft(x, axis=axis), jnp.fft.ifft(x, axis=axis))).lower(x))
    for got, transform in zip(compiled(x), (np.fft.fft, np.fft.ifft), strict=True):
        assert_accurate(got, transform(x.astype(np.complex128), axis=axis))


@pytest.mark.parametrize("dims, axis", [((7,), 0), ((50, 9), 1), ((15, 40), 0), ((3, 61, 4), 1), ((2, 63), 1)])
def test_real_signals_of_odd_length(dims, axis):
    x = signal(dims, np.complex64).real.copy()
    assert_accurate(run(lambda x: jnp.fft.rfft(x, axis=axis), x)[0], np.fft.rfft(x.astype(float), axis=axis))
