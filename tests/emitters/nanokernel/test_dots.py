import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.emitters.nanokernel.cases import (
    BF16,
    F16,
    F32,
    F64,
    Case,
    check,
    config_for,
    convolution,
    draw,
    einsum,
    matmul,
    planned,
    run,
)

widths = pytest.mark.parametrize("wide", [False, True])


@widths
def test_primes_and_sizes_just_past_a_block(wide):
    sizes = [(7, 149, 17), (97, 13, 65), (5, 701, 9), (263, 1297, 269), (13, 2053, 257), (27, 4001, 31)]
    plans = check([matmul(*size) for size in sizes], config_for(wide))
    texts = ["\n".join(plan.schedule_lines()) for plan in plans]
    assert len(plans) == len(sizes)
    assert any("pack a piece" in t and "for depth_block" in t for t in texts) and any("groups part" in t for t in texts)


def test_sizes_of_zero_and_one():
    check([matmul(*size) for size in [(0, 200, 200), (200, 0, 200), (200, 1, 200), (200, 200, 1), (1, 1, 1)]])


@widths
def test_every_arrangement_of_dimensions(wide):
    cases = [
        einsum("mk,nk->mn", (270, 75), (43, 75)),
        einsum("km,kn->mn", (300, 256), (300, 70)),
        einsum("km,nk->mn", (64, 33), (5, 64), F64),
        einsum("km,nk->mn", (67, 45), (39, 67), F64),
        einsum("bqhd,bkhd->bhqk", (2, 20, 3, 16), (2, 24, 3, 16)),
        einsum("aibj,jcid->abcd", (5, 6, 7, 8), (8, 3, 6, 11)),
        einsum("bmk,bkn->bmn", (100, 12, 12), (100, 12, 12)),
    ]
    assert len(check(cases, config_for(wide))) >= len(cases) - 1


@widths
def test_types(wide):
    cases = [
        matmul(37, 53, 41, BF16, F32),
        matmul(6, 64, 96, BF16, F32),
        matmul(37, 53, 41, F16),
        matmul(6, 64, 96, F16, F32),
        matmul(37, 53, 41, np.int8, np.int32),
        einsum("mk,nk->mn", (37, 53), (41, 53), np.uint8, np.int32),
        matmul(37, 53, 41, np.int16),
        matmul(37, 53, 41, np.uint32),
        matmul(37, 53, 41, np.int64),
    ]
    assert len(check(cases, config_for(wide))) == len(cases)


def test_producers_and_epilogues_join_the_product():
    def layer(x, w, scale, bias, residual):
        return jnp.maximum(x.T @ (w.astype(F32) * scale) + bias, 0).reshape(5, 9, 50) + residual

    arguments = draw((70, 45)), draw((70, 50), np.int8), draw((50,)), draw((50,), seed=1), draw((5, 9, 50))
    cases = [Case(layer, arguments)]
    assert [kernel.plan.emitter for kernel in planned(cases, config_for()).kernels] == ["nanokernel"]
    check(cases)


def test_operands_are_read_through_slices_and_gathers():
    def looked_up(table, rows, stack, layer):
        return table.at[rows].get(mode="clip") @ lax.dynamic_index_in_dim(stack, layer, keepdims=False)

    rows = np.array([3, 99, 0, 7, 7, 1000, 41, 2, 9, 11, 5], np.int32)
    cases = [
        Case(looked_up, (draw((100, 64)), rows, draw((3, 64, 48)), np.int32(2))),
        Case(lambda a, b: jnp.concatenate([a, a[::-1]], 1) @ b[::2, 3:], (draw((20, 21)), draw((84, 50)))),
    ]
    assert len(check(cases)) == 2


@widths
def test_constant_weights_are_packed_while_compiling(wide):
    sources = [
        einsum("mk,nk->mn", (50, 96), (192, 96)),
        einsum("mk,kab->mab", (50, 96), (96, 6, 32), np.int8, np.int32),
        convolution((1, 12, 12, 8), (3, 3, 8, 192)),
    ]
    cases = [Case(lambda a, c=c: c.function(a, c.arguments[1]), c.arguments[:1]) for c in sources]
    assert ["where it lies" in str(plan.schedule_lines()) for plan in check(cases, config_for(wide))] == [True] * 3


@widths
def test_skinny_products_stream(wide):
    cases = [
        matmul(1, 515, 131),
        matmul(4, 64, 2100, BF16, F32),
        einsum("km,kn->mn", (300, 200), (300, 2)),
        Case(lambda x, w, s: x @ (w.astype(F32) * s) + 1, (draw((1, 256)), draw((256, 160), np.int8), draw((160,)))),
    ]
    assert ["stream" in plan.reason for plan in check(cases, config_for(wide))] == [True] * len(cases)


def test_long_dots_with_few_results_are_shared_among_threads():
    cases = [einsum("k,k->", (300_007,), (300_007,)), einsum("mkb,bkn->bmn", (2, 40_000, 2), (2, 40_000, 3), BF16, F32)]
    check(cases)
    assert sum(kernel.plan.work.groups > 1 for kernel in planned(cases, config_for()).kernels) >= 2


def test_an_infinity_stays_in_its_row_and_column():
    cases = [matmul(13, 75, 19), matmul(13, 75, 19, BF16, F32), einsum("mk,nk->mn", (13, 75), (19, 75))]
    for case in cases:
        a, b = case.arguments
        a[11, 0], b[-1, -1] = np.inf, np.inf
    for result in run(planned(cases, config_for()), cases):
        assert np.array_equal(~np.isfinite(result), (np.arange(13) == 11)[:, None] | (np.arange(19) == 18))


def test_bits_do_not_depend_on_the_thread_count():
    random = np.random.default_rng(0)
    sizes = [(300, 1400, 140), (20, 3000, 20), (1, 1024, 256)]
    cases = [
        Case(jnp.matmul, (random.standard_normal((m, k), F32), random.standard_normal((k, n), F32)))
        for m, k, n in sizes
    ]
    one, many = (run(planned(cases, config_for(threads=threads)), cases) for threads in (1, 7))
    assert [result.tobytes() for result in one] == [result.tobytes() for result in many]


@pytest.mark.parametrize("options", [{"disable": "nanokernel"}, {"variant": "scalar"}, {"strict_ieee": True}])
def test_options(options):
    case = Case(lambda a, b, c: jax.nn.relu(a @ b + c), (draw((31, 40)), draw((40, 33)), draw((33,))))
    assert bool(check([case], config_for(**options))) == ("strict_ieee" in options)


@pytest.mark.parametrize("formula", ["mk,kn->mn", "mk,nk->mn"])
def test_plain_matrices_of_any_size_are_packed_alike(formula):
    sizes = [dict(zip("mkn", dims, strict=True)) for dims in ((301, 1027, 1024), (260, 517, 2048))]
    check([einsum(formula, *(tuple(own[c] for c in side) for side in formula[:5].split(","))) for own in sizes])
