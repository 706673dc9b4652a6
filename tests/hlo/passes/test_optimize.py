"""What the passes leave of small JAX programs."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from hlo import ops
from hlo.dtypes import BF16, F32, S32
from hlo.ir import Computation, Instruction, Module
from hlo.passes.pipeline import optimize, stages
from hlo.read import read_module
from hlo.shape import Shape
from tests.hlo.passes.reference import evaluate

X, N = np.arange(24, dtype=np.float32).reshape(4, 6), np.int32(3)


def optimized(function, *arguments, strict_ieee=False):
    return optimize(read_module(jax.jit(function, keep_unused=True).lower(*arguments)), strict_ieee).entry


def work(computation):
    """The opcodes that cost something."""
    free = ("parameter", "constant", "broadcast", "reshape", "get_tuple_element")
    return " ".join(op.opcode for op in computation.instructions if op.opcode not in free)


def the(opcode, computation):
    (op,) = (op for op in computation.instructions if op.opcode == opcode)
    return op


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: jnp.maximum(x * 1, -jnp.inf) - 0.0, ""),
        (lambda x: x + 0.0, "add"),
        (lambda x: x * 0.0, "multiply"),
        (lambda x: x - x, "subtract"),
        (lambda x: x / 8, "multiply"),
        (lambda x: x / 3, "divide"),
        (lambda x: jnp.abs(x) + jnp.abs(x), "abs add"),
        (lambda x: jnp.abs(x) + jnp.abs(lax.optimization_barrier(x)), "abs optimization_barrier abs add"),
        (lambda x: x.T.T[1:][:, 2:][1:], "slice"),
        (lambda x: jnp.concatenate([x, -x])[:4], ""),
        (lambda x: jnp.pad(x, 2)[2:6, 2:8], ""),
        (lambda x: x.T @ x, "dot"),
        (lambda x: (x @ x.T).T, "dot"),
        (lambda x: x[:, :1] @ x[:1], "slice slice multiply"),
        (lambda x: x[jnp.array([1, 3])], "slice"),
        (lambda x: x[jnp.cumsum(jnp.ones(3, int))], "slice"),
        (lambda x: x[jnp.array([2, 0, 1])][1], "slice"),
        (lambda x: jnp.zeros((9, 6)).at[jnp.arange(2, 6)].set(x), "pad"),
        (lambda x: x[:0].sum(0) + x[:, :0] @ x[:0], ""),
        (lambda x: jnp.cumsum(x, 0), "cumulative"),
        (lambda x: lax.cummax(x, 1, reverse=True), "cumulative"),
        (lambda x: lax.switch(1, [jnp.negative, jnp.abs], x), "abs"),
        (lambda x: lax.fori_loop(0, 3, lambda _, y: y * y, x), "multiply multiply multiply"),
        (lambda x: lax.while_loop(lambda c: c[0] < 0, lambda c: (c[0] + 1, -c[1]), (0, x))[1], ""),
    ],
)
def test_what_is_left(function, left):
    entry = optimized(function, X)
    assert work(entry) == left
    np.testing.assert_allclose(evaluate(entry, X)[0], jax.jit(function)(X), rtol=1e-6)


def test_work_is_done_before_the_broadcast():
    entry = optimized(lambda v: jnp.exp(jnp.broadcast_to(v[:, None], (6, 100)) * 2), X[0])
    assert the("exp", entry).dims == (6,)
    assert entry.roots[0].opcode == "broadcast"


def test_reshapes_around_elementwise_ops_cancel():
    entry = optimized(lambda x: (jnp.abs(x.reshape(3, 8)) * 2).reshape(4, 6), X)
    assert "reshape" not in {op.opcode for op in entry.instructions}


def test_large_tables_and_transcendentals_are_not_folded():
    assert work(optimized(lambda: jnp.arange(5000) * 3)) == "iota multiply"
    assert work(optimized(lambda: jnp.exp(jnp.arange(5.0) * 3))) == "exp"


def test_one_window_needs_no_gather_or_scatter():
    entry = optimized(lambda x, i: x.at[i].add(x[i + 1]), X, N)
    assert not {"gather", "scatter"} & set(work(entry).split())
    for row in (-9, -2, 0, 2, 4):
        np.testing.assert_array_equal(evaluate(entry, X, row)[0], jnp.asarray(X).at[row].add(jnp.asarray(X)[row + 1]))


def test_a_counter_needs_no_negative_index_wrap():
    entry = optimized(lambda v, n: lax.fori_loop(0, n, lambda i, total: total + v[i], 0.0), X[0], N)
    assert Counter(work(the("while", entry)["body"]).split()) == {"add": 2, "dynamic_slice": 1}


def test_threefry_becomes_one_chain_with_constant_shifts():
    entry = optimized(lambda key: jax.random.bits(key, (1100,)), key := jax.random.PRNGKey(7))
    shifts = [op for op in entry.instructions if op.opcode == "shift_left"]
    assert len(shifts) == 20 and all(ops.splat_value(op.operands[1]) is not None for op in shifts)
    np.testing.assert_array_equal(evaluate(entry, key)[0], jax.random.bits(key, (1100,)))


def test_dead_duplicate_and_constant_carries_go():
    def run(x, n):
        def step(_, carries):
            a, twin, dead, ones = carries
            return (a + twin * ones, a + twin * ones, jnp.exp(dead), ones)

        return lax.fori_loop(0, n, step, (x, x, x, jnp.ones_like(x)))[1]

    loop = the("while", optimized(run, X, N))
    assert sorted(shape.dims for shape in loop.shapes) == [(), (), (4, 6)]
    assert work(loop["body"]) == "add add"


def test_dead_case_results_go():
    entry = optimized(lambda x, n: lax.cond(n > 0, lambda: (-x, jnp.exp(x)), lambda: (x * x, x))[0], X, N)
    assert [work(branch) for branch in the("case", entry)["branches"]] == ["multiply", "negate"]


def test_invariant_work_leaves_a_loop_unless_it_inflates():
    def run(x, weights, n):
        return lax.fori_loop(0, n, lambda _, y: y * jnp.exp(x) * weights.astype(np.float32).reshape(-1)[0], x)

    entry = optimized(run, X, np.zeros((64, 64), np.int8), N)
    assert "exp" in work(entry) and "exp" not in work(the("while", entry)["body"])
    entry = optimized(
        lambda v, weights, n: lax.fori_loop(0, n, lambda _, y: weights.astype(np.float32) @ y, v),
        *(np.zeros(64, np.float32), np.zeros((64, 64), np.int8), N),
    )
    assert "convert" in work(the("while", entry)["body"])


def test_effects_are_neither_merged_nor_dropped():
    def run(x, n):
        def step(i, carry):
            jax.debug.callback(print, carry[1])
            jax.debug.callback(print, carry[1])
            return carry[0], carry[1] + i

        return lax.fori_loop(0, n, step, (x, n))[0]

    (loop,) = optimized(run, X, N).effects
    assert [op.opcode for op in loop["body"].effects] == ["custom_call"] * 2
    assert len(set(loop["body"].effects)) == 2


def test_only_a_multiply_with_one_user_contracts():
    assert work(optimized(lambda x: x * x + x, X)) == "fma"
    assert work(optimized(lambda x: x - x * 3, X)) == "fma"
    assert work(optimized(lambda x: x * x + x, X, strict_ieee=True)) == "multiply add"
    assert "fma" not in work(optimized(lambda x: x * 3 - (x * 3).max(), X))
    for function in (lambda x: x * x - x, lambda x: x - x * x, lambda x: x - x * X[0]):
        np.testing.assert_array_equal(evaluate(optimized(function, X), X)[0], function(X))


def test_narrow_floats_round_only_where_they_must():
    half = X.astype(BF16.numpy)

    def roundings(function, **options):
        return sum(
            op.opcode == "convert" and op.dtype is BF16 for op in optimized(function, half, **options).instructions
        )

    assert roundings(lambda x: jnp.exp(x * 3 + x) / x) == 1
    assert roundings(lambda x: jnp.where(x > 1, x, -x)) == 0
    assert roundings(lambda x: jnp.exp(y := x * 3) / y) == 1
    assert roundings(lambda x: jnp.exp(y := x * 3) / y[::-1]) == 2  # both users of y see it rounded
    assert roundings(lambda x: jnp.exp(x * 3 + x), strict_ieee=True) == 0
    assert work(optimized(lambda x: x.astype(BF16.numpy).astype(np.float32), X)) == "convert convert"
    assert the("cumulative", optimized(lambda x: lax.cumsum(x, 1), half)).dtype is F32
    total = optimized(lambda x: lax.reduce(x, half[0, 0], lax.add, (0,)), np.ones(1000, BF16.numpy))
    assert evaluate(total, np.ones(1000))[0] == 1000


def test_a_deep_chain_needs_no_recursion():
    x = value = ops.parameter(0, Shape(S32, (4,)))
    for n in range(3000):
        value = ops.elementwise("xor", ops.elementwise("multiply", value, value), ops.full(x.shape, n % 2))
    assert len(optimize(Module("chain", Computation("chain", (x,), (value,)))).entry.instructions) == 4503


def test_a_fusion_keeps_only_its_used_results():
    body = ops.computation("pair", [Shape(F32, (4,))] * 2, lambda a, b: [ops.elementwise("exp", v) for v in (a, b)])
    entry = ops.computation(
        "main", [Shape(F32, (4,))] * 2,
        lambda a, b: ops.results(Instruction("fusion", [a.shape] * 2, [a, b], {"body": body}))[1],
    )  # fmt: skip
    fusion = optimize(Module("main", entry)).entry.roots[0]
    assert fusion.opcode == "fusion" and [operand["number"] for operand in fusion.operands] == [1]


def test_each_stage_can_be_seen():
    names = [name for name, _ in stages(read_module(jax.jit(jnp.exp).lower(X)))]
    assert names.index("inline") < names.index("simplify") and names[-1] == "form_fmas"


@pytest.mark.parametrize("start", [np.int32(-5), np.int32(3), np.int32(7), np.int8(100), np.uint32(2**31 + 1)])
def test_one_element_of_a_short_vector_is_set_by_a_select(start):
    def function(x, start):
        return lax.dynamic_update_slice(x, jnp.float32([-1]), (start,), allow_negative_indices=False)

    short, long = np.arange(7, dtype=np.float32), np.arange(70, dtype=np.float32)
    computation = optimized(function, short, start)
    assert work(computation).split()[-1] == "select"
    assert work(optimized(function, long, start)) == "dynamic_update_slice"
    (result,) = evaluate(computation, short, start)
    np.testing.assert_array_equal(result, np.where(short == np.clip(int(start), 0, 6), -1, short))
