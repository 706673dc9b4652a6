from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from emitters.gpu.target import GpuTarget
from emitters.ir.schedule import forks, group_count
from fusion.gpu.exits import generate
from tools.gpu_emulator.running import emulated, plan_for

BF16 = jnp.bfloat16


def emitters(plans):
    return {plan.emitter for plan in plans}


def text_of(plans):
    return "\n".join(line for plan in plans for line in plan.schedule_lines())


def test_neighbouring_threads_take_neighbouring_vectors(draw):
    (kernel,) = plan_for(jax.jit(jnp.tanh).lower(draw(50, 100)), "cuda").kernels
    threads = [(0, 0), (0, 1), (3, 77), (4, 225), (4, 226)]
    last_lanes = [[found.map.evaluate(thread, (3,)) for thread in threads] for found in kernel.plan.work_maps()]
    assert last_lanes == [[(0, 3), (0, 7), (33, 83), (49, 99), None]] * 2


def test_loops(on_gpu, draw):
    table = np.arange(5, dtype=np.float32) ** 2

    def function(x, narrow, i):
        padded = lax.pad(x[::-1, ::-1], 7.0, ((-3, 2, 0), (4, 4, 0)))
        looked_up = x[i % 64] + jnp.asarray(table)[i % 5][:, None]
        window = lax.reduce_window(x, -np.inf, lax.max, (4, 4), (9, 1), "SAME")
        return jax.nn.gelu(x), padded, looked_up, x.reshape(-1)[1:4097] > 0, narrow * 3, window

    plans = on_gpu(function, draw(64, 68), draw(1366, 3, dtype=np.int8), draw(70, dtype=np.int32))
    assert emitters(plans) == {"loop"} and max(plan.work.tile for plan in plans) >= (4,)


def test_groups_may_fill_several_rows_of_the_grid(on_gpu, draw, monkeypatch):
    monkeypatch.setattr(GpuTarget, "grid", lambda _, groups: (-(-groups // 3), 3))
    on_gpu(jnp.transpose, draw(33, 33))


def test_concatenates_and_updates(on_gpu, draw):
    def function(x, y, i):
        joined = jnp.concatenate([y, x * 2, y[:, :1]], 1) + 1
        return joined, lax.dynamic_update_slice(x, y[:60] * 2, (i, i)), lax.dynamic_update_slice(x, x[1:], (i * 0, i))

    plans = on_gpu(function, draw(70, 64), draw(70, 5), np.int32(99))
    assert {"concatenate", "dynamic_update_slice"} <= emitters(plans)


def test_row_reductions(on_gpu, draw):
    def function(short, ragged, long, wide, small):
        ties = jnp.round(ragged).at[1, 5:9].set(np.nan)
        return short.sum(1), jnp.argmax(ties, 1), long.sum(), wide.min(1), small.max(1), (small > 48).any(1)

    arguments = draw(37, 16), draw(5, 333), draw(33_000), draw(3, 70, dtype=np.int64), draw(9, 48, dtype=np.int8)
    assert "threads member" in text_of(on_gpu(function, *arguments))


def test_softmax_and_layer_norm_are_one_kernel_each(on_gpu, draw):
    def function(x, y, scale):
        mean = y.mean(-1, keepdims=True)
        return jax.nn.softmax(x), (y - mean) * lax.rsqrt(((y - mean) ** 2).mean(-1, keepdims=True)) * scale

    plans = on_gpu(function, draw(3, 1100), draw(2, 5, 50), draw(50))
    assert [plan.emitter for plan in plans] == ["tiled"] * 2


def test_a_row_that_is_read_out_of_step_takes_another_kernel(on_gpu, draw):
    def function(x):
        e = jnp.exp(jnp.sin(x))
        return e[:, ::-1] / e.sum(1, keepdims=True) + e

    on_gpu(function, draw(6, 200))


def test_column_reductions(on_gpu, draw):
    plans = on_gpu(lambda x, y: (x.sum(0), jnp.argmin(y, 1)), draw(45, 132), draw(2, 33, 35, dtype=np.float64))
    assert "threads member in 0..8, 32 threads apart" in text_of(plans)


def test_a_reducer_that_is_not_commutative_keeps_its_order(on_gpu, draw):
    plans = on_gpu(lambda x: lax.reduce(x, np.int32(1), lambda a, b: a * 3 - b, (1,)), draw(5, 30, dtype=np.int32))
    assert emitters(plans) == {"loop"}


def test_transposes(on_gpu, draw):
    arguments = draw(33, 33), draw(40, 2, 9, dtype=np.int8)
    plans = on_gpu(lambda x, y: (x + x.T, y.transpose(2, 1, 0) > 0), *arguments)
    assert all("in workgroup memory" in text_of([plan]) for plan in plans)


def test_scatters_with_atomics(on_gpu, draw):
    def function(x, updates, i):
        narrow, wide = (x * 9).astype(np.int8), (x * 9).astype(np.int64)
        return (
            x.at[i].add(updates), x.at[i].min(updates), narrow.at[i].add(3), wide.at[i].max(i[:, None]),
            wide.astype(np.uint32).at[i].min(5), x.astype(BF16).at[i].max(updates.astype(BF16)),
            (x > 0).at[i].max(True),
        )  # fmt: skip

    plans = on_gpu(function, draw(9, 7), draw(60, 7), draw(60, dtype=np.int64) // 4)
    assert all("atomically" in text_of([plan]) for plan in plans if plan.emitter == "scatter")


def test_a_scatter_whose_combiner_reads_an_array_that_is_no_result(run_on_gpu):
    source = """
    combine {
      value = s32[] parameter(0)
      count = s32[] parameter(1)
      update = s32[] parameter(2)
      step = s32[] parameter(3)
      ROOT new = (s32[], s32[]) tuple(s32[] add(value, s32[] multiply(update, count)), s32[] add(count, step))
    }
    ENTRY main {
      x = s32[3] parameter(0)
      i = s32[4,1] parameter(1)
      u = s32[4] parameter(2)
      both = (s32[3], s32[3]) scatter(x, x, i, u, u), update_window_dims={}, inserted_window_dims={0},
        scatter_dims_to_operand_dims={0}, index_vector_dim=1, to_apply=combine
      ROOT first = s32[3] get-tuple-element(both), index=0
    }"""
    (got,), _ = run_on_gpu(source, np.int32([1, 2, 3]), np.int32([[2], [0], [2], [7]]), np.int32([10, 20, 30, 40]))
    assert got.tolist() == [1 + 20 * 1, 2, 3 + 10 * 3 + 30 * 13]


def test_the_last_of_several_overwrites_wins(on_gpu, draw):
    def function(x, i, many):
        unique = many.at[order].set(many * 2, unique_indices=True)
        return x.at[i[:20]].set(many[:140].reshape(20, 7)), x[:, 0].at[i].set(many), x.at[i[:9]].set(x), unique

    order = np.arange(300, dtype=np.int32) * 7 % 300
    plans = on_gpu(function, draw(9, 7), draw(300, dtype=np.int32) // 4, draw(300))
    scatters = [text_of([plan]) for plan in plans if plan.emitter == "scatter"]
    assert all("is in 0..300" in text or "for step" in text for text in scatters)


def test_scans(on_gpu, draw):
    plans = on_gpu(lambda x: (jnp.cumsum(x, 1), lax.cummax(x, 0, reverse=True)), draw(40, 70))
    assert emitters(plans) == {"tiled"}


def test_products(on_gpu, draw):
    def function(a, b, bias, c, small):
        integers = jnp.dot(small, small.T, preferred_element_type=np.int32)
        return jnp.maximum(a @ b + bias, 0), jnp.einsum("bki,bjk->bij", c, c[:, :30, :37] + 1), integers

    plans = on_gpu(function, draw(70, 36), draw(36, 40), draw(40), draw(2, 37, 38), draw(33, 35, dtype=np.int8))
    assert [plan.emitter for plan in plans].count("matmul") == 3


def test_a_convolution_is_a_product(on_gpu, draw):
    def function(x, w):
        return lax.conv_general_dilated(x, w, (1, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))

    assert emitters(on_gpu(function, draw(2, 7, 9, 4), draw(3, 3, 4, 20))) == {"matmul"}


@pytest.mark.parametrize("dtype, spec", [(BF16, "mk,kn->mn"), (np.float16, "km,nk->mn")])
def test_narrow_products_use_tensor_cores_on_cuda(on_gpu, draw, target, dtype, spec):
    sizes = {"m": 40, "k": 72, "n": 66}
    arguments = [draw(*map(sizes.get, letters), dtype=dtype) for letters in spec[:5].split(",")]
    (plan,) = on_gpu(lambda a, b: jnp.einsum(spec, a, b, preferred_element_type=np.float32), *arguments)
    assert ("tensor cores, with asynchronous copies" in text_of([plan])) == (target == "cuda")


@pytest.mark.parametrize("target", ["cuda"])
@pytest.mark.parametrize(
    "left, right, spec",
    [(np.int8, np.int8, "mk,kn->mn"), (np.uint8, np.int8, "km,nk->mn"), (np.float32, np.float32, "km,kn->mn")],
)
def test_bytes_and_tf32_use_tensor_cores_in_deep_pipelines(on_gpu, draw, left, right, spec):
    def product(a, b):
        if left is np.float32:
            a, b = (lax.reduce_precision(x, 8, 10) for x in (a, b))
        numbers = (((spec.index("k"),), (spec[3:].index("k"),)), ((), ()))
        return lax.dot_general(a, b, numbers, preferred_element_type=np.float32 if left is np.float32 else np.int32)

    sizes = {"m": 24, "k": 20 if left is np.float32 else 272, "n": 44}
    arguments = [
        draw(*map(sizes.get, side), dtype=t) for side, t in zip((spec[:2], spec[3:5]), (left, right), strict=True)
    ]
    (plan,) = on_gpu(product, *arguments)
    assert "by tensor cores" in (text := str(plan.schedule_lines())) and (left is np.float32 or "4 stages" in text)


def test_a_product_is_tf32_only_if_its_algorithm_says_so(draw):
    def schedule(precision):
        traced = jax.jit(lambda x: (y := jnp.dot(x, x, precision=precision), y + x)).trace(draw(256, 256))
        lowered = traced.lower(lowering_platforms=("cuda",))
        return str([kernel.plan.schedule_lines() for kernel in plan_for(lowered, "cuda").kernels])

    assert "tensor cores" in schedule(lax.DotAlgorithmPreset.TF32_TF32_F32) and "tensor cores" not in schedule(None)


@pytest.mark.parametrize("target, dtype", [("cuda", BF16), ("rocm", np.float32), ("vulkan", np.float32)])
def test_attention_is_one_kernel(on_gpu, draw, dtype):
    def attention(q, k, v, bias):
        scores = jnp.einsum("qd,kd->qk", q, k, preferred_element_type=np.float32) * 0.3 + bias
        weights = jax.nn.softmax(jnp.where(jnp.arange(75) >= jnp.arange(20)[:, None] * 3.5, scores, -np.inf))
        return jnp.dot(weights.astype(dtype), v, preferred_element_type=np.float32) * 1e-37

    arguments = draw(20, 12, dtype=dtype), draw(75, 12, dtype=dtype), (abs(draw(75, 10)) * 5e37).astype(dtype)
    (plan,) = on_gpu(attention, *arguments, draw(20, 75), rtol=1e-2 if dtype is BF16 else 1e-5)
    assert ("tensor cores" in str(plan.schedule_lines())) == (dtype is BF16)


def test_an_ordered_scatter_has_a_thread_for_each_element(on_gpu, draw):
    def function(x, i, updates):
        numbers = lax.ScatterDimensionNumbers((1, 2), (), (0,))
        return lax.scatter_sub(x, i, updates, numbers, mode="drop"), x[:, 0].at[i[:, 0].repeat(2)].apply(
            lambda v: v * 3 + 1
        )

    arguments = draw(9, 2, dtype=np.int32), draw(140, 1, dtype=np.int32) // 5, draw(140, 2, 2, dtype=np.int32)
    assert [len(forks(plan.schedule)) for plan in on_gpu(function, *arguments) if plan.emitter == "scatter"] == [2, 2]


@pytest.mark.parametrize(
    "function, shapes",
    [
        (jnp.cumsum, [(1 << 22,)]),
        (jax.nn.softmax, [(4, 1 << 20)]),
        (jnp.dot, [(64, 1 << 18), (1 << 18, 64)]),
        (jnp.dot, [(8192,), (8192, 8192)]),
        (jnp.sort, [(1 << 20,)]),
    ],
)
def test_few_long_lines_still_fill_the_device(function, shapes):
    lowered = jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes))
    main = plan_for(lowered, "cuda", arch="sm_90").kernels[0]
    assert min(map(group_count, forks(main.plan.schedule))) >= 132


def test_a_long_product_with_few_results_is_split(on_gpu, draw):
    assert len(on_gpu(jnp.dot, draw(4, 1030), draw(1030, 8), rtol=1e-4)) > 1


def test_control_flow_is_sequenced_by_the_host(on_gpu, draw):
    def function(x, y, n):
        def step(i, state):
            a, b = state
            return b[::-1] + 1, lax.switch(i - 1, [jnp.sin, lambda v: v * 2, lambda v: v], a)

        return *lax.fori_loop(0, n, step, (x, y)), x, jnp.zeros((0, 3)), jnp.arange(3)

    on_gpu(function, draw(300), draw(300), np.int32(5))


@pytest.mark.parametrize("target", ["cuda", "rocm"])
@pytest.mark.parametrize(
    "function, shape",
    [(jnp.transpose, (32, 32)), (jnp.sum, (4096,)), (lambda x: x.sum(0), (32, 32)), (lambda x: x @ x, (48, 48))],
    ids=["transpose", "row", "column", "matmul"],
)
def test_removing_a_barrier_is_caught(draw, target, function, shape):
    x = draw(*shape)
    planned = plan_for(jax.jit(function).lower(x), target)
    code = generate(planned, keep_llvm=True)

    def is_right_without(words):
        kept = [line for line in code.llvm.splitlines() if not ("call " in line and words in line)]
        broken = replace(code, llvm="\n".join(kept))
        return np.allclose(emulated(planned, broken)(x)[0], function(x), atol=1e-3)

    assert is_right_without("nothing at all")
    assert not is_right_without("barrier")
    assert "cp.async" not in code.llvm or not is_right_without("cp.async.wait")
