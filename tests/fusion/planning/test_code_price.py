import jax
import numpy as np

from fusion.options import Options
from fusion.planning.code_price import code_price
from hlo.passes.pipeline import optimize
from hlo.read import read_module


def price(function, size):
    lowered = jax.jit(function).lower(jax.ShapeDtypeStruct((size, size), np.float32))
    return code_price(optimize(read_module(lowered)).entry, Options.resolve().config().target)


def test_code_is_dearer_in_a_program_that_runs_longer():
    assert price(lambda x: x @ x, 1024) > 100 * price(lambda x: x @ x, 128) > 0


def test_code_is_free_beside_a_loop():
    assert price(lambda x: jax.lax.while_loop(lambda x: x[0, 0] < 9, lambda x: x + 1, x @ x), 1024) == 0
