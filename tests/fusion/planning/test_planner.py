import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from fusion import Options
from fusion.compiler import plan
from hlo.read import read_module


def plans(function, *arguments, **options):
    planned = plan(read_module(jax.jit(function).lower(*arguments)), Options.resolve(**options))
    return [kernel.plan for kernel in planned.kernels]


def count(opcode, found):
    return sum(op.opcode == opcode for each in found for stage in each.fusion.stages for op in stage.instructions)


def test_siblings_and_their_producer_become_one_loop(check, draw):
    def step(p, m, g):
        m = 0.9 * m + g
        return p - m, m, g * g

    (only,) = plans(step, *[draw(64, 64)] * 3)
    assert len(only.fusion.stages) == 1 and len(only.fusion.outputs) == 3
    check(step, draw(64, 64), draw(64, 64), draw(64, 64))


def test_sibling_reductions_share_a_stage(draw):
    (only,) = plans(lambda x: (x.sum(1), (x * x).sum(1), x.max(1)), draw(64, 256))
    assert len(only.fusion.stages) == 1


def test_costly_values_are_computed_once_and_cheap_ones_again(draw):
    def both(producer):
        return plans(lambda x: (producer(x).sum(0), producer(x).sum(1)), draw(300, 300))

    assert count("tanh", both(jnp.tanh)) == 1
    assert count("negate", both(jnp.negative)) == 2


def test_stacked_diamonds_are_bounded(check, draw):
    def diamonds(x):
        for _ in range(20):
            x = (x[1:] ^ x[:-1]) + 1
        return x

    assert count("xor", plans(diamonds, draw(500, dtype=np.int32))) < 60
    check(diamonds, draw(500, dtype=np.int32))


def test_a_formed_fusion_is_partitioned_but_stays_one_kernel(draw):
    lines = ["x0 = f32[99] parameter(0)"]
    for k in range(30):
        n = 98 - k
        lines += [
            f"a{k} = f32[{n}] slice(x{k}), slice={{[0:{n}]}}",
            f"b{k} = f32[{n}] slice(x{k}), slice={{[1:{n + 1}]}}",
            f"sum{k} = f32[{n}] add(a{k}, b{k})",
            f"x{k + 1} = f32[{n}] sine(sum{k})",
        ]
    entry = "ENTRY e {\nx = f32[99] parameter(0)\nROOT f = f32[69] fusion(x), kind=kLoop, calls=body\n}"
    text = "HloModule m\nbody {\n" + "\n".join(lines) + "\n}\n" + entry
    (kernel,) = plan(read_module(text), Options.resolve()).kernels
    assert len(kernel.plan.fusion.stages) > 5


def test_each_refusal_keeps_its_reason(draw):
    (only,) = plans(lambda x: x + 1, draw(100))
    reasons = dict(only.refusals)
    assert only.emitter == "loop"
    assert "no reduction" in reasons["tiled"] and "not a concatenate" in reasons["concatenate"]


def test_distances_are_reduced_without_storing_the_differences(check, draw):
    def nearest(points, centres):
        return ((points[:, None] - centres[None]) ** 2).sum(-1).argmin(1)

    assert check(nearest, draw(2000, 16), draw(32, 16)).temp_bytes < 2000 * 32 * 4


def test_a_loop_carries_short_records_field_by_field(check, draw):
    def run(f):
        def step(_, f):
            mean = f.sum(-1, keepdims=True) / 3
            return jnp.stack([jnp.roll((f - mean)[..., k], k - 1, (0, 1)) for k in range(3)], -1) + 0.5 * mean

        return lax.fori_loop(0, 50, step, f)

    assert any(output.dims == (3, 20, 30) for each in plans(run, draw(20, 30, 3)) for output in each.fusion.outputs)
    check(run, draw(20, 30, 3), rtol=1e-4)


def test_a_merged_producer_is_not_merged_again_after_its_consumer(check, draw):
    def tangle(x, y):
        a = jnp.exp(x)
        b = a.sum(1)
        c = jnp.exp(x + y)
        return b, c.sum(1) * b, a * c

    check(tangle, draw(40, 50), draw(40, 50))


def test_a_long_chain_is_cut_into_blocks_that_llvm_compiles_in_linear_time(draw):
    def chain(x):
        for step in range(1000):
            x = jnp.tanh(x) + step
        return x

    stages = [stage for each in plans(chain, draw(64, 64)) for stage in each.fusion.stages]
    assert max(sum(op.opcode == "tanh" for op in stage.instructions) for stage in stages) < 300
