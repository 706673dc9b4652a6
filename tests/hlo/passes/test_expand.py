"""Each expansion is compiled and compared with XLA:CPU, NumPy or StableHLO's own interpreter."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax
from jax._src.lax.windowed_reductions import _select_and_scatter

import fusion
from hlo.passes.expand import expand
from hlo.passes.inline import inline
from hlo.printer import print_module
from hlo.read import read_module
from hlo.verify import verify


@pytest.fixture(autouse=True)
def x64():
    with jax.enable_x64(True):
        yield


def normal(*shape, dtype=np.float32):
    rng = np.random.default_rng(shape)
    values = rng.standard_normal(shape)
    return (values + 1j * rng.standard_normal(shape) if np.dtype(dtype).kind == "c" else values).astype(dtype)


def agrees_with_xla(function, *arguments, tolerance=0.0):
    lowered = jax.jit(function).lower(*arguments)
    verify(read_module(lowered).map(inline).map(expand))
    expected = jax.tree.leaves(lowered.compile()(*arguments))
    for number, (got, wanted) in enumerate(zip(fusion.compile(lowered)(*arguments), expected, strict=True)):
        assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
        if tolerance:
            np.testing.assert_allclose(got, wanted, tolerance, tolerance, err_msg=f"result {number}")
        else:
            assert got.tobytes() == np.asarray(wanted).tobytes(), f"result {number}"


COMPLEX_FUNCTIONS = {
    lax.abs: np.abs, lax.sqrt: np.sqrt, lax.exp: np.exp, lax.log: np.log, lax.sin: np.sin, lax.cos: np.cos,
    lax.tan: np.tan, lax.tanh: np.tanh, lax.sinh: np.sinh, lax.cosh: np.cosh, lax.asin: np.arcsin,
    lax.acos: np.arccos, lax.atan: np.arctan, lax.asinh: np.arcsinh, lax.acosh: np.arccosh, lax.atanh: np.arctanh,
}  # fmt: skip


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_functions_hold_on_branch_cuts_and_at_the_ends_of_the_range(dtype):
    info = np.finfo(dtype)
    sizes = [0, float(info.tiny) * 1e6, 1e-9, 0.3, 0.9999, 1, 1.7, 25, 80, 1e12, float(info.max) / 2]
    parts = np.array([sign * size for size in sizes for sign in (1.0, -1.0)])
    z = np.zeros((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts[None, :]
    z = np.concatenate([z.ravel(), normal(200, dtype=dtype)])
    results = fusion.compile(jax.jit(lambda z: [function(z) for function in COMPLEX_FUNCTIONS]).lower(z))(z)
    for got, reference in zip(results, COMPLEX_FUNCTIONS.values(), strict=True):
        with np.errstate(all="ignore"):
            wanted = reference(z.astype(np.clongdouble))
            rounded = wanted.astype(got.dtype)
            good = (got == rounded) | (abs(got - wanted) <= 6 * info.eps * abs(wanted) + 4 * info.tiny)
        assert good[np.isfinite(rounded)].all(), (reference.__name__, z[~good & np.isfinite(rounded)][:5])
        assert not np.isfinite(got[~np.isfinite(rounded)]).any(), reference.__name__


def test_complex_division_neither_overflows_nor_loses_its_limits():
    inf = np.inf
    z = np.array([1e30 + 1e30j, 1e-30 + 2e-30j, 1 + 1j, complex(inf, inf), 1 + 2j, 3 - 4j], np.complex64)
    w = np.array([2e30 + 2e30j, 1e-30j, 0, 2, complex(inf, inf), 1 + 2j], np.complex64)
    (got,) = fusion.compile(jax.jit(lax.div).lower(z, w))(z, w)
    np.testing.assert_allclose(got, [0.5, 2 - 1j, complex(inf, inf), complex(inf, inf), 0, -1 - 2j], 1e-6)


def test_a_complex_exponential_of_an_infinite_angle_is_nan_as_on_xla():
    z = np.array([complex(-np.inf, np.inf), complex(-np.inf, np.nan)], np.complex64)
    for got in fusion.compile(jax.jit(lambda z: (lax.exp(z), lax.expm1(z))).lower(z))(z):
        assert np.isnan(got.real).all() and np.isnan(got.imag).all()


def test_complex_values_pass_through_every_kind_of_op():
    def function(z, w, index):
        looped = lax.fori_loop(0, 3, lambda i, carry: lax.cond(i == 1, lambda: carry * w, lambda: carry + 1j), z)
        return (
            looped, z @ w.T, z.sum(0), z.prod(1), z.max(), jnp.cumsum(z, 1), z[index], z.at[index].add(w[:2]),
            z.at[index].multiply(w[:2]), z.at[index].set(w[:2]), jnp.sort(z), jnp.pad(z, 1, constant_values=2j),
            lax.conv(z[None], w[None, :, :2], (1,), "SAME"), jnp.where(z == w, z.conj(), z**w), lax.log1p(z * 1e-3),
            lax.expm1(z), lax.rsqrt(z), lax.sign(z), lax.square(z), z.astype(np.complex128), z.real.imag,
        )  # fmt: skip

    z, w = normal(3, 4, dtype=np.complex64), normal(4, 3, dtype=np.complex64).T.copy()
    agrees_with_xla(function, z, w, np.array([2, 0]), tolerance=2e-5)


def test_a_custom_call_keeps_complex_bytes_interleaved():
    module = read_module("""func.func @main(%z: tensor<3xcomplex<f32>>) -> tensor<3xcomplex<f32>> {
      %0 = stablehlo.custom_call @mine(%z) {has_side_effect = true} : (tensor<3xcomplex<f32>>) -> tensor<3xcomplex<f32>>
      return %0 : tensor<3xcomplex<f32>> }""").map(expand)
    verify(module)
    (call,) = module.entry.effects
    assert str(call.shape) == str(call.operands[0].shape) == str(module.entry.roots[0].shape) == "f32[3,2]"


@pytest.mark.parametrize(
    ("dims", "window", "strides", "padding"),
    [
        ((2, 8, 8, 3), (1, 2, 2, 1), (1, 2, 2, 1), ((0, 0),) * 4),
        ((9, 10), (3, 3), (2, 2), ((1, 1), (0, 1))),
        ((11, 7), (2, 3), (3, 1), ((3, 2), (2, 2))),  # gaps between windows, and one wholly in the padding
        ((20, 18), (8, 9), (5, 9), ((1, 2), (0, 0))),  # too many taps to unroll
        ((70,), (60,), (1,), ((4, 4),)),  # too many windows over each element
    ],
)
def test_select_and_scatter_gives_ties_to_the_first_element(dims, window, strides, padding):
    x = np.round(normal(*dims))
    counts = lax.reduce_window_shape_tuple(dims, window, strides, padding)
    source = np.round(8 * normal(*counts)) + 0.5

    def function(x, source):
        return [
            _select_and_scatter(x, select, window, strides, padding, source, np.float32(0), lax.add)
            for select in (lax.ge, lax.le)
        ]

    results = fusion.compile(jax.jit(function).lower(x, source))(x, source)
    for got, pick in zip(results, (np.argmax, np.argmin), strict=True):
        wanted = np.zeros_like(x)
        for index in np.ndindex(*counts):
            starts = np.multiply(index, strides) - [low for low, _ in padding]
            box = tuple(slice(max(a, 0), max(a + size, 0)) for a, size in zip(starts, window, strict=True))
            if x[box].size:
                wanted[box][np.unravel_index(pick(x[box]), x[box].shape)] += source[index]
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("algorithm", [lax.RandomAlgorithm.RNG_DEFAULT, lax.RandomAlgorithm.RNG_THREE_FRY])
def test_random_bits_and_states_are_those_of_xla(algorithm):
    requests = [((), np.uint32), ((3, 5), np.uint32), ((3, 4, 2), np.uint16), ((7,), np.uint64), ((5,), np.uint8)]

    def function(key):
        return [lax.rng_bit_generator(key, dims, dtype, algorithm) for dims, dtype in requests]

    agrees_with_xla(function, np.array([0x123456789ABCDEF, 2**64 - 2], np.uint64))


def test_rng_fills_its_interval():
    def function(low, high):
        return lax.rng_uniform(low, high, (4096,)), lax.rng_uniform(low, high, (4096,)), lax.rng_uniform(-2, 3, (99,))

    bounds = np.float32(2), np.float32(4)
    first, second, integers = fusion.compile(jax.jit(function).lower(*bounds))(*bounds)
    assert 2 <= first.min() < 2.01 and 3.99 < first.max() < 4 and abs(first.mean() - 3) < 0.05
    assert abs(np.corrcoef(first, second)[0, 1]) < 0.06
    assert set(integers) == {-2, -1, 0, 1, 2}


def test_bitcasts_between_widths_are_little_endian():
    def function(x, pieces):
        narrow = [lax.bitcast_convert_type(x, dtype) for dtype in (np.uint8, np.int16, ml_dtypes.uint4)]
        return *narrow, lax.bitcast_convert_type(pieces, np.float32), lax.bitcast_convert_type(x[:, :2], np.int64)

    agrees_with_xla(function, normal(3, 5), np.arange(-12, 12, dtype=np.int8).reshape(6, 4))


def test_special_functions_and_approximate_top_k():
    def function(x):
        return lax.bessel_i1e(x), lax.zeta(x + 1, x), lax.polygamma(np.float32(1), x), lax.approx_max_k(x, 3)

    agrees_with_xla(function, abs(normal(9)) + 0.5, tolerance=1e-5)


def test_batch_norm():
    t, v = "tensor<4x3x2xf32>", "tensor<3xf32>"
    attributes = "{epsilon = 0.01 : f32, feature_index = 1 : i64}"
    text = f"""func.func @main(%x: {t}, %s: {v}, %g: {t}) -> ({t}, {t}, {t}, {v}, {v}) {{
      %t:3 = "stablehlo.batch_norm_training"(%x, %s, %s) {attributes} : ({t}, {v}, {v}) -> ({t}, {v}, {v})
      %i = "stablehlo.batch_norm_inference"(%x, %s, %s, %t#1, %t#2) {attributes} : ({t}, {v}, {v}, {v}, {v}) -> {t}
      %d:3 = "stablehlo.batch_norm_grad"(%x, %s, %t#1, %t#2, %g) {attributes}
        : ({t}, {v}, {v}, {v}, {t}) -> ({t}, {v}, {v})
      return %t#0, %i, %d#0, %d#1, %d#2 : {t}, {t}, {t}, {v}, {v} }}"""

    def reference(x, scale, offset):
        mean, variance = x.mean((0, 2), keepdims=True), x.var((0, 2), keepdims=True)
        return (x - mean) / jnp.sqrt(variance + 0.01) * scale[:, None] + offset[:, None]

    x, scale, gradient = normal(4, 3, 2), normal(3), normal(24).reshape(4, 3, 2)
    y, pullback = jax.vjp(jax.jit(reference), x, scale, scale)
    for got, wanted in zip(fusion.compile(text)(x, scale, gradient), [y, y, *pullback(gradient)], strict=True):
        np.testing.assert_allclose(got, wanted, 1e-5, 1e-5)


def test_map_with_a_capture_and_map_with_a_loop():
    t, s = "tensor<5xi32>", "tensor<i32>"
    text = f"""func.func @main(%x: {t}, %c: {s}) -> ({t}, {t}) {{
      %0 = "stablehlo.map"(%x) ({{ ^bb0(%a: {s}):
        %r = stablehlo.multiply %a, %c : {s}
        stablehlo.return %r : {s} }}) {{dimensions = array<i64: 0>}} : ({t}) -> {t}
      %1 = "stablehlo.map"(%x) ({{ ^bb0(%a: {s}):
        %r = stablehlo.while(%i = %a) : {s} cond {{
          %p = stablehlo.compare LT, %i, %c : ({s}, {s}) -> tensor<i1>
          stablehlo.return %p : tensor<i1>
        }} do {{
          %n = stablehlo.add %i, %i : {s}
          stablehlo.return %n : {s} }}
        stablehlo.return %r : {s} }}) {{dimensions = array<i64: 0>}} : ({t}) -> {t}
      return %0, %1 : {t}, {t} }}"""
    scaled, doubled = fusion.compile(text)(np.arange(1, 6, dtype=np.int32), np.int32(10))
    assert (scaled.tolist(), doubled.tolist()) == ([10, 20, 30, 40, 50], [16, 16, 12, 16, 10])


def test_binary_powers_are_exact_at_powers_of_two():
    from jaxlib.mlir.dialects import stablehlo

    if not hasattr(stablehlo, "Exp2Op"):
        pytest.skip("this jaxlib has no exp2 and log2")
    t = "tensor<260xf32>"
    text = f"""func.func @main(%x: {t}) -> ({t}, {t}) {{
      %0 = stablehlo.exp2 %x : {t}
      %1 = stablehlo.log2 %0 : {t}
      return %0, %1 : {t}, {t} }}"""
    x = np.array([*range(-126, 128), 0.3, -7.7, 200, -200, np.inf, np.nan], np.float32)
    powers, logarithms = fusion.compile(text)(x)
    np.testing.assert_array_equal(powers[:254], np.ldexp(1.0, np.arange(-126, 128)))
    np.testing.assert_array_equal(logarithms[:254], x[:254])
    np.testing.assert_allclose(logarithms[254:], [0.3, -7.7, np.inf, -np.inf, np.inf, np.nan], 1e-6)


def test_quantised_arithmetic():
    t, q = "tensor<4xf32>", "tensor<4x!quant.uniform<i8:f32, 0.5:3>>"
    text = f"""func.func @main(%x: {t}) -> ({t}, {t}) {{
      %q = stablehlo.uniform_quantize %x : ({t}) -> {q}
      %s = stablehlo.add %q, %q : {q}
      %a = stablehlo.abs %q : {q}
      %0 = stablehlo.uniform_dequantize %s : ({q}) -> {t}
      %1 = stablehlo.uniform_dequantize %a : ({q}) -> {t}
      return %0, %1 : {t}, {t} }}"""
    doubled, magnitude = fusion.compile(text)(np.array([0.2, 1.3, -4, 50], np.float32))
    assert (doubled.tolist(), magnitude.tolist()) == ([0, 3, -8, 62], [0, 1.5, 4, 50])


def test_unsigned_and_per_axis_quantised_types():
    t, q = "tensor<2x2xf32>", "tensor<2x2x!quant.uniform<u8<0:254>:f32:0, {0.5:3,2.0}>>"
    text = f"""func.func @main(%x: {t}) -> ({q}, {t}) {{
      %q = stablehlo.uniform_quantize %x : ({t}) -> {q}
      %0 = stablehlo.uniform_dequantize %q : ({q}) -> {t}
      return %q, %0 : {q}, {t} }}"""
    stored, values = fusion.compile(text)(np.array([[-9, 100], [5, 600]], np.float32))
    assert (stored.tolist(), values.tolist()) == ([[0, 203], [2, 254]], [[-1.5, 100], [4, 508]])


def test_a_quantised_convolution_multiplies_integers():
    x, w = "tensor<1x1x3x!quant.uniform<i8:f32, 0.5:1>>", "tensor<2x1x2x!quant.uniform<i8:f32:0, {1.0,0.25}>>"
    y, pooled = "tensor<1x2x2x!quant.uniform<i32:f32:1, {0.5,0.125}>>", "tensor<1x1x!quant.uniform<i8:f32, 0.5:1>>"
    scalar = "tensor<!quant.uniform<i8:f32, 0.5:1>>"
    text = f"""func.func @main(%x: {x}) -> ({y}, {pooled}) {{
      %w = stablehlo.constant() {{value = dense<[[[1, 2]], [[-3, 4]]]> : tensor<2x1x2xi8>}} : () -> {w}
      %y = stablehlo.convolution(%x, %w) dim_numbers = [b, f, 0]x[o, i, 0]->[b, f, 0], window = {{pad = [[0, 0]]}}
        {{batch_group_count = 1 : i64, feature_group_count = 1 : i64}} : ({x}, {w}) -> {y}
      %zero = stablehlo.constant() {{value = dense<1> : tensor<i8>}} : () -> {scalar}
      %sum = stablehlo.reduce(%x init: %zero) applies stablehlo.add across dimensions = [2]
        : ({x}, {scalar}) -> {pooled}
      return %y, %sum : {y}, {pooled} }}"""
    assert "s32[1,2,2] convolution" in print_module(read_module(text))
    product, total = fusion.compile(text)(np.array([[[2, 3, 11]]], np.int8))
    assert (product.tolist(), total.tolist()) == ([[[5, 22], [5, 34]]], [[14]])
