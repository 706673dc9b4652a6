"""What real programs cost in copies and memory, and that they are still right."""

import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from mlir import ir

from emitters.values.builder.core import new_context
from fusion import toolchain
from fusion.compiler import load, plan
from fusion.native.modules import emit_program
from fusion.options import Options
from fusion.planning.arena import Lifetime, pack
from fusion.planning.program import Call, Copy, MemorySpace, Place, ProgramBuffer, While, walk
from hlo.read import read_module

X = np.arange(40_000, dtype=np.int32)
stored = lax.optimization_barrier


def checked(function, *calls, donated=None):
    """The function's program, after comparing its results with XLA's for each tuple of arguments."""
    options, jitted = (
        Options(
            disable=["iterate"],
        ),
        jax.jit(function),
    )
    planned = plan(read_module(jitted.lower(*calls[0])), options, donated)
    executable = load(planned, options)
    for arguments in calls:
        for result, expected in zip(executable(*arguments), jax.tree.leaves(jitted(*arguments)), strict=True):
            np.testing.assert_array_equal(result, expected)
    return planned.program


def large_copies(operations):
    return sum(isinstance(each, Copy) and each.target.bytes >= X.nbytes for each in walk(operations))


def loops(program):
    return [each for each in walk(program.operations) if isinstance(each, While)]


def test_a_chain_of_elementwise_kernels_runs_in_its_result():
    program = checked(lambda x: stored(stored(x + 1) * 3) - 2, (X,))
    assert (program.arena_bytes, large_copies(program.operations)) == (0, 0)


def test_a_result_holds_temporaries_until_it_is_written():
    program = checked(lambda x: stored(stored(x + 1)[::-1])[::-1], (X,))
    assert program.arena_bytes == X.nbytes


@pytest.mark.parametrize(
    ("body", "arena_arrays"),
    [
        pytest.param(lambda i, c: (c[0] + i, c[1] * 3, c[2]), 0, id="elementwise"),
        pytest.param(lambda i, c: (c[0].at[i].set(c[0][i + 1] + c[1][0]), c[1], c[2]), 0, id="reads the old value"),
        pytest.param(lambda i, c: (c[1], c[2], c[0]), 0, id="rotation"),
        pytest.param(lambda i, c: (jnp.roll(c[0], 1) - c[1], c[0], c[2]), 0, id="leapfrog"),
        pytest.param(lambda i, c: (jnp.roll(c[0], 1) + i, c[1], c[2]), 1, id="stencil"),
        pytest.param(lambda i, c: (jnp.roll(c[0], 1) + c[1][::-1] + c[2][::-1], c[0], c[1]), 1, id="history"),
        pytest.param(
            lambda i, c: (lax.cond(i % 2 == 0, lambda x: x.at[i].set(-1), lambda x: x, c[0]), c[1], c[2]), 0, id="case"
        ),
    ],
)
def test_an_iteration_copies_no_large_carry(body, arena_arrays):
    calls = [(np.int32(trips), X, X * 2, X + 5) for trips in range(5)]
    program = checked(lambda n, *carries: lax.fori_loop(0, n, body, carries), *calls)
    (loop,) = loops(program)
    assert large_copies(loop.body) == 0
    assert program.arena_bytes < (arena_arrays + 0.1) * X.nbytes


def test_a_scalar_loop_runs_in_registers():
    def collatz(n):
        step = lambda c: (jnp.where(c[0] % 2 == 0, c[0] // 2, 3 * c[0] + 1), c[1] + 1)  # noqa: E731
        return lax.while_loop(lambda c: c[0] != 1, step, (n, 0))[1]

    program = checked(collatz, (np.int32(27),), (np.int32(1),))
    (loop,) = loops(program)
    assert all(each.inline for each in loop.condition + loop.body if isinstance(each, Call))
    assert program.arena_bytes == 0
    planned = plan(read_module(jax.jit(collatz).lower(np.int32(1))), Options())
    with new_context(), ir.Location.unknown():
        optimized = dict(toolchain.stages(emit_program(planned), planned.config))["llvm"]
    assert "alloca" not in optimized


def test_a_case_index_out_of_range_takes_the_last_branch():
    branches = ", ".join(
        f"{{ %c = stablehlo.constant dense<{n}> : tensor<i32>\n stablehlo.return %c : tensor<i32> }}" for n in range(5)
    )
    text = f"""func.func @main(%i: tensor<i32>) -> tensor<i32> {{
      %r = "stablehlo.case"(%i) ({branches}) : (tensor<i32>) -> tensor<i32>
      return %r : tensor<i32> }}"""
    executable = load(plan(read_module(text), Options()), Options())
    indices = (0, 1, 2, 3, 4, 5, -1, -(2**31), 2**31 - 1)
    assert [int(executable(np.int32(index))[0]) for index in indices] == [0, 1, 2, 3, 4, 4, 4, 4, 4]


def test_donated_buffers_are_updated_in_place_or_swapped():
    program = checked(lambda p, m: (p - (m + 1), m + 1), (X, X * 2), donated={0: 0, 1: 1})
    assert (program.arena_bytes, large_copies(program.operations)) == (0, 0)
    checked(lambda p, m: (m, p), (X, X * 2), donated={0: 0, 1: 1})


def test_the_program_prints():
    program = checked(lambda n, x: lax.fori_loop(0, n, lambda _, v: v[::-1] + 1, x), (np.int32(3), X))
    words = [line.split()[0] for line in str(program).splitlines()]
    assert {"arena", "loop", "leave", "call", "rotate", "restore"} <= set(words)


def test_the_space_freed_last_is_used_again():
    cold, warm, live, new = (ProgramBuffer(number, size, 4) for number, size in enumerate((1024, 1024, 1024, 512)))
    places, size = pack([Lifetime(cold, 1, 3), Lifetime(warm, 2, 5), Lifetime(live, 3, 9), Lifetime(new, 6, 9)], [])
    assert (places[new], size) == (places[warm], 3072)


def test_buffers_that_meet_in_time_never_overlap():
    rng = random.Random(0)
    starts = [rng.randrange(1, 500) for _ in range(300)]
    spans = [
        Lifetime(ProgramBuffer(n, rng.randrange(1, 1 << 33), 1), t, t + rng.randrange(40)) for n, t in enumerate(starts)
    ]
    places, size = pack(spans, [])
    for a, b in itertools.permutations(spans, 2):
        low, high = places[a.buffer].position, places[b.buffer].position
        assert places[a.buffer] == Place(MemorySpace.ARENA, low // 64 * 64)
        assert a.end < b.start or b.end < a.start or not low <= high < low + a.buffer.bytes
        assert low + a.buffer.bytes <= size
