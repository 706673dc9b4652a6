import re

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import fusion
from fusion.cli import main


def emitters(executable):
    return [kernel.emitter for kernel in executable.kernels]


@pytest.mark.parametrize("variant", ["scalar", "vector", "threads"])
def test_each_variant_adds_to_the_one_before(check, draw, variant):
    (kernel,) = check(jax.nn.gelu, draw(100_003), variant=variant, threads=2).kernels
    assert kernel.emitter == "loop"
    assert ("vector<" in kernel.mlir) == (variant != "scalar")
    assert ("async.execute" in kernel.mlir or "scf.forall" in kernel.mlir) == (variant == "threads")


@pytest.mark.parametrize("dtype", [np.int8, np.int32, np.float64, ml_dtypes.bfloat16])
def test_lengths_around_each_vector_width(check, draw, dtype):
    arrays = [draw(n, dtype=dtype) for n in (1, 3, 7, 9, 15, 17, 33, 63, 65, 257)]
    check(lambda *xs: [x[::-1] + x for x in xs], *arrays)


def test_data_movement_fuses_into_one_kernel(check, draw):
    def moved(x, i):
        y = lax.dynamic_slice(x[::-1, 1::2], (i, i), (12, 20)).reshape(6, 40)
        return y * lax.broadcasted_iota(np.float32, (6, 40), 1)

    assert emitters(check(moved, draw(30, 50), np.int32(99))) == ["loop"]


@pytest.mark.parametrize(
    "padding", [((2, 3, 0), (1, 1, 0)), ((-4, 3, 2), (5, -9, 1)), ((0, 0, 0), (0, 1, 1)), ((40, -45, 0), (0, 0, 3))]
)
def test_the_fill_of_a_pad_bypasses_its_producer(check, draw, padding):
    check(lambda x, fill: lax.pad(jnp.sin(x * 1e6), fill, padding) + 1, draw(11, 37), np.float32(-7))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8, np.int32, np.uint32])
def test_gather_clamps_wild_indices(check, draw, dtype):
    limits = np.iinfo(dtype)
    indices = np.array([limits.min, limits.max, 0, 1, 100, 127] * 7, dtype)[:, None]
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    element = lax.GatherDimensionNumbers((), (0,), (0,))
    check(
        lambda x, i: (lax.gather(x, i, numbers, (1, 19)), lax.gather(x[:, 0], i, element, (1,))), draw(203, 19), indices
    )


def test_a_constant_table_is_read_at_known_and_unknown_indices(check, draw):
    table = np.arange(5, dtype=np.float32) ** 2
    check(
        lambda x, i: (x[:, np.array([4, 0, 0, 2, 1])] * table, jnp.asarray(table)[i]),
        draw(50, 5),
        draw(77, dtype=np.int32),
    )


def test_plain_reductions_are_right_without_the_tiled_emitter(check, draw):
    def reductions(x, w):
        pooled = lax.reduce_window(x, -np.inf, lax.max, (5, 4), (2, 1), "SAME")
        return x.sum(0), x.max(1), x.argmin(1), pooled, x @ w, jnp.cumsum(x, 1)

    executable = check(reductions, draw(37, 45), draw(45, 19), disable="tiled,nanokernel")
    assert set(emitters(executable)) == {"loop"}


@pytest.mark.parametrize(("target", "register"), [("avx2", "ymm"), ("avx512", "zmm")])
def test_gelu_has_full_vectors_and_neither_calls_nor_divides_integers(tmp_path, target, register):
    source, assembly = tmp_path / "gelu.mlir", tmp_path / "gelu.s"
    source.write_text(jax.jit(jax.nn.gelu).lower(jnp.zeros((512, 2048))).as_text())
    assert main(["emit", str(source), "--stage", "asm", "--target", target, "-o", str(assembly)]) == 0
    loops = re.findall(r"^(\.LBB\d+_\d+):\n((?:\t.*\n)*?)\tj\w+\t\1\n", assembly.read_text(), re.MULTILINE)
    (body,) = [body for _, body in loops if "vfmadd" in body]
    assert all(register in line for line in body.splitlines() if "vfmadd" in line)
    assert not re.search(r"\t(call|i?div)[lq]?\t", body)


def test_arguments_carry_their_promises(check, draw):
    (kernel,) = check(lambda x: x + 1, draw(100)).kernels
    assert kernel.mlir.count("llvm.noalias") == kernel.mlir.count("llvm.dereferenceable = 400") == 2


def test_overlapping_loads_of_odd_length_compile(check, draw):
    check(lambda a, b: a.astype(np.float32) @ b, draw(4, 3, dtype=np.int64), draw(3, 6))


@pytest.mark.parametrize("count", [7, 8, 20])
def test_threads_reach_any_number_of_buffers(check, draw, count):
    check(lambda *arrays: sum(arrays), *(draw(50_000) for _ in range(count)), threads=2)


@pytest.mark.parametrize("dims", [(30, 128, 1022), (6, 12, 30, 1010)])
def test_merged_axes_stay_contiguous_across_two_group_loops(check, draw, dims):
    (kernel,) = check(lambda x: x[::2], draw(*dims, dtype=ml_dtypes.bfloat16), threads=2).kernels
    assert "vector.gather" not in kernel.mlir


@pytest.mark.parametrize("dtype", [np.int64, np.uint64])
@pytest.mark.parametrize("bits", [29, 30, 31, 51, 52, 53, 62])
def test_wide_quotients_are_exact_on_both_sides_of_the_limit_for_floats(dtype, bits):
    divisors = np.resize([1, 3, 7, (1 << bits // 2) + 1, (1 << bits) - 1], 80)
    dividends = ((1 << bits) + np.arange(80) // 40 * 64 - 1) // divisors * divisors - np.arange(80) % 2
    with jax.enable_x64():
        x, y = dividends.astype(dtype), divisors.astype(dtype)
        quotients, remainders = fusion.compile(jax.jit(lambda x, y: (lax.div(x, y), lax.rem(x, y))).lower(x, y))(x, y)
    np.testing.assert_array_equal([quotients, remainders], np.divmod(x, y))
