import jax
import jax.numpy as jnp
import numpy as np
import pytest
from mlir import ir

import fusion
from emitters.cpu.nest.unroll import FACTORS, Body
from emitters.ir.target import Tuning
from emitters.model.machines import Machine
from emitters.values.builder import new_context
from fusion.backends import backend_for
from fusion.compiler import load, plan
from fusion.planning.planned import Planned
from fusion.planning.planner import plan_module
from fusion.toolchain.pipeline import stages
from hlo.passes.pipeline import optimize
from hlo.read import read_module

OPTIONS = fusion.Options.resolve(threads=1)


def best(body, registers=16):
    return min(FACTORS, key=lambda factor: body.cycles(factor, registers, Machine()))


def planned(function, x, unroll=None):
    module, backend = (
        read_module(jax.jit(function).lower(x)),
        backend_for(OPTIONS.config()).tuned(Tuning(unroll=unroll)),
    )
    return Planned.of(module, plan_module(optimize(module), backend), backend)


def test_long_chains_want_more_and_registers_and_code_allow_fewer():
    assert best(Body(instructions=60, latency=150, live=2)) == 8
    assert best(Body(instructions=60, latency=150, live=10)) < best(Body(60, 150, 10), registers=64)
    assert best(Body(instructions=1000, latency=150, live=2)) == 1


def test_a_short_loop_gets_less_code_than_a_long_one():
    short, long = (planned(jnp.exp, np.zeros(size, np.float32)).kernels[0].plan.work.tile for size in (64, 1 << 16))
    assert short < long


@pytest.mark.parametrize("function", [lambda x: x * 3, lambda x: x[::3] * 3], ids=["interleaved", "by LLVM"])
@pytest.mark.parametrize("unroll", [1, 4, 8])
def test_every_factor_handles_its_remainder(function, unroll):
    x = np.arange(3 * 1237, dtype=np.float32)
    np.testing.assert_array_equal(load(planned(function, x, unroll), OPTIONS)(x)[0], function(x))


def test_the_factor_of_a_loop_that_cannot_be_widened_reaches_llvm():
    strided = planned(lambda x: x[::3] * 3, np.zeros(3 << 14, np.float32), unroll=4)
    with new_context(), ir.Location.unknown():
        texts = dict(stages([strided.emit_kernel(strided.kernels[0])], strided.config))
    assert '"llvm.loop.unroll.count", i32 4' in texts["llvm-unoptimized"]
    assert texts["llvm"].count("fmul") == 4 * texts["llvm-unoptimized"].count("fmul")


def test_a_long_chain_leaves_each_vector_four_registers():
    def chain(x):
        for step in range(8):
            x = jnp.tanh(x) + step
        return x

    module = read_module(jax.jit(chain).lower(jax.ShapeDtypeStruct((1 << 22,), np.float32)))
    assert plan(module, fusion.Options(target="avx2")).kernels[0].plan.work.tile[-1] == 4 * 8
