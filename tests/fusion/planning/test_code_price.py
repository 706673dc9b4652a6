import jax
import numpy as np

from fusion.options import Options
from fusion.planning.code_price import CodePrices
from hlo.passes.pipeline import optimize
from hlo.read import read_module


def price(function, size):
    lowered = jax.jit(function).lower(jax.ShapeDtypeStruct((size, size), np.float32))
    entry = optimize(read_module(lowered)).entry
    prices = CodePrices(entry, Options.resolve().config().target)
    loop = next((op for op in entry.instructions if op.opcode == "while"), None)
    return prices.inside(loop, loop["body"], prices.of(entry)) if loop else prices.of(entry)


def test_code_is_dearer_in_a_program_that_runs_longer():
    assert price(lambda x: x @ x, 1024) > 100 * price(lambda x: x @ x, 128) > 0


def test_the_work_before_a_loop_counts_in_its_body_only_if_the_trips_are_known():
    def before_unknown(start):
        return price(lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x + 1, start(x)), 1024)

    assert before_unknown(lambda x: x @ x) <= before_unknown(lambda x: x)
    assert price(lambda x: jax.lax.fori_loop(0, 4, lambda _, x: x + 1, x @ x), 1024) > 50 * before_unknown(lambda x: x)


def test_code_is_dear_in_a_loop_whose_trips_are_long():
    def looped(body):
        return price(lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, body, x), 1024)

    assert looped(lambda x: x @ x) > 100 * looped(lambda x: x + 1)
