import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from hlo import ops
from hlo.dtypes import S32
from hlo.ir import Instruction
from hlo.shape import Shape
from tests.emitters.built import run

SCALAR = Shape(S32)
CUDA = {"target": "cuda", "arch": "sm_80"}


def in_order(old, new):
    """3 * old + new: a result that shows the order of its updates."""
    return ops.elementwise("add", ops.elementwise("multiply", old, ops.constant(3, S32)), new)


def in_order_by_a_loop(old, new):
    """The same, in a form that cannot run in lanes."""

    def step(count, total, old):
        return ops.elementwise("add", count, ops.constant(1, S32)), ops.elementwise("add", total, old), old

    condition = ops.computation("c", [SCALAR] * 3, lambda count, *_: ops.compare("LT", count, ops.constant(3, S32)))
    attributes = {"condition": condition, "body": ops.computation("b", [SCALAR] * 3, step)}
    return ops.results(Instruction("while", [SCALAR] * 3, [ops.constant(0, S32), new, old], attributes))[1]


def random_case(rng):
    """Dimension numbers, the three arrays, and the result under `in_order`."""
    dims = rng.choice([1, 2, 3, 4, 9, 21], rng.integers(1, 4)).tolist()
    batching = [int(rng.integers(len(dims)))] if len(dims) > 1 and rng.random() < 0.4 else []
    others = [d for d in range(len(dims)) if d not in batching]
    indexed = rng.permutation(others)[: rng.integers(1, len(others) + 1)].tolist()
    inserted = [d for d in others if rng.random() < 0.4]
    kept = [d for d in others if d not in inserted]
    window = {d: int(rng.choice([dims[d], rng.integers(1, dims[d] + 1)])) for d in kept}
    batch = rng.integers(1, 6, rng.integers(1, 3)).tolist()
    paired = [int(rng.integers(len(batch) + 1)) for _ in batching]
    for d, place in zip(batching, paired, strict=True):
        batch.insert(place, dims[d])
    window_dims = sorted(rng.permutation(len(batch) + len(kept))[: len(kept)].tolist())
    vector_dim = int(rng.integers(len(batch) + 1))

    limits = np.iinfo(rng.choice(["int8", "uint8", "int32", "uint32", "int64", "uint64"]))
    starts = np.stack([rng.integers(0, dims[d] - window.get(d, 1) + 2, batch) for d in indexed], -1)
    wild = rng.choice(np.array([limits.min, limits.max, limits.max // 2 + 1], limits.dtype), starts.shape)
    starts = np.where(rng.random(starts.shape) < 0.1, wild, starts.astype(limits.dtype))
    operand = rng.integers(-9, 9, dims, np.int32)
    updates = rng.integers(-9, 9, (*batch, *window.values()), np.int32)

    expected = operand.copy()
    for at in np.ndindex(*batch):
        origin = dict(zip(indexed, starts[at].tolist(), strict=True))
        origin |= {d: at[place] for d, place in zip(batching, paired, strict=True)}
        spans = [slice(origin.get(d, 0), origin.get(d, 0) + window.get(d, 1)) for d in range(len(dims))]
        if all(span.start >= 0 and span.stop <= size for span, size in zip(spans, dims, strict=True)):
            view = expected[tuple(spans)]
            view[...] = 3 * view + updates[at].reshape(view.shape)
    numbers = {
        "update_window_dims": tuple(window_dims),
        "inserted_window_dims": tuple(inserted),
        "input_batching_dims": tuple(batching),
        "scatter_indices_batching_dims": tuple(place + (place >= vector_dim) for place in paired),
        "scatter_dims_to_operand_dims": tuple(indexed),
        "index_vector_dim": vector_dim,
        "unique_indices": False,
    }
    updates = np.moveaxis(updates, range(len(batch), updates.ndim), window_dims)
    return numbers, [operand, np.moveaxis(starts, -1, vector_dim).copy(), updates.copy()], expected


@pytest.mark.parametrize(
    ("seed", "count", "combine", "options"),
    [
        (0, 40, in_order, {}),
        (1, 10, in_order, {"variant": "scalar"}),
        (2, 8, in_order_by_a_loop, {}),
        (3, 10, in_order, CUDA),
    ],
)
def test_random_dimension_numbers_with_collisions_and_wild_indices(seed, count, combine, options):
    rng = np.random.default_rng(seed)
    cases = [random_case(rng) for _ in range(count)]
    body = ops.computation("combine", [SCALAR] * 2, combine)

    def build(*arrays):
        return [
            Instruction("scatter", arrays[3 * n].shape, arrays[3 * n : 3 * n + 3], {**numbers, "body": body})
            for n, (numbers, _, _) in enumerate(cases)
        ]

    results = run(build, *(x for _, arrays, _ in cases for x in arrays), **options)
    for got, (numbers, _, expected) in zip(results, cases, strict=True):
        np.testing.assert_array_equal(got, expected, str(numbers))


ELEMENTS = {
    "update_window_dims": (),
    "inserted_window_dims": (0,),
    "input_batching_dims": (),
    "scatter_indices_batching_dims": (),
    "scatter_dims_to_operand_dims": (0,),
    "index_vector_dim": 1,
    "unique_indices": False,
}


@pytest.mark.parametrize(("live", "options"), [([0, 1], {}), ([1], {}), ([0, 1], CUDA)])
def test_two_accumulators_that_start_as_the_same_array(live, options):
    body = ops.computation("c", [SCALAR] * 4, lambda a, b, x, y: (ops.elementwise("add", a, x), in_order(a, b)))

    def build(x, indices):
        scatter = Instruction("scatter", [x.shape] * 2, [x, x, indices, x, x], {**ELEMENTS, "body": body})
        return [ops.results(scatter)[number] for number in live]

    results = run(build, np.array([1, 2, 3], np.int32), np.array([2, 0, 2], np.int32), **options)
    assert [x.tolist() for x in results] == [[[3, 2, 7], [4, 2, 24]][number] for number in live]


@pytest.mark.parametrize(("segments", "width"), [(5000, 20), (7, 20), (300, 1)])
def test_a_segment_sum_has_the_same_bits_on_any_threads(segments, width):
    rng = np.random.default_rng(0)
    count = 200_000 // width
    rows, ids = rng.standard_normal((count, width), np.float32), rng.integers(0, segments + 2, count, np.int32)
    lowered = jax.jit(lambda rows, ids: jax.ops.segment_sum(rows * 2, ids, segments)).lower(rows, ids)
    one, three = (fusion.compile(lowered, threads=threads) for threads in (1, 3))
    assert [kernel.work_dimensions.groups > 1 for kernel in three.kernels if kernel.emitter == "scatter"] == [True]
    expected = np.zeros((segments + 2, width))
    np.add.at(expected, ids, rows * 2)
    np.testing.assert_allclose(one(rows, ids)[0], expected[:segments], atol=1e-3)
    assert one(rows, ids)[0].tobytes() == three(rows, ids)[0].tobytes()


def test_private_copies_leave_untouched_elements_alone():
    x, ids = np.array([-0.0, 1, np.nan, -np.inf], np.float32), np.ones(1 << 16, np.int32)
    lowered = jax.jit(lambda x, ids: (x.at[ids].add(1), x.at[ids].max(5), x.at[ids].min(0))).lower(x, ids)
    for got, second in zip(fusion.compile(lowered)(x, ids), (1 + len(ids), 5, 0), strict=True):
        np.testing.assert_array_equal(got, [0, second, np.nan, -np.inf])
        assert np.signbit(got[0])


def test_a_narrow_index_reaches_all_of_its_range():
    ids = np.array([[255], [0], [128]], np.uint8)
    numbers = jax.lax.ScatterDimensionNumbers((), (0,), (0,))
    lowered = jax.jit(lambda ids: jax.lax.scatter(jnp.zeros(300), ids, jnp.ones(3), numbers)).lower(ids)
    assert np.flatnonzero(fusion.compile(lowered)(ids)[0]).tolist() == [0, 128, 255]


def test_indices_just_past_a_small_histogram_are_dropped():
    bins = np.arange(1 << 16, dtype=np.int32) % 64
    counting = jax.jit(lambda bins: jnp.zeros(3, jnp.int32).at[bins].add(1))
    assert fusion.compile(counting.lower(bins))(bins)[0].tolist() == [1024] * 3
