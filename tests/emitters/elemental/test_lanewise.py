import numpy as np
import pytest

from benchmarks.lanewise_kernels import Kernels, Loop, host_config
from emitters.values.elemental import apply, call, is_lanewise
from hlo import ops
from hlo.dtypes import F32, S32
from hlo.errors import UnsupportedError
from hlo.ir import Computation
from hlo.shape import Shape


def scalars(*dtypes):
    return tuple(ops.parameter(number, Shape(dtype, ())) for number, dtype in enumerate(dtypes))


def test_a_computation_runs_in_every_lane():
    x, n = scalars(F32, S32)
    positive = ops.compare("GT", ops.reshape(x, (1,)), ops.full(Shape(F32, (1,)), 0))
    chosen = ops.elementwise("select", ops.reshape(positive, ()), n, ops.constant(-1, S32))
    computation = Computation("choose", (x, n), (chosen, ops.constant(7, F32)))
    assert is_lanewise(computation)

    kernels = Kernels({0: Loop(lambda *values: call(computation, values), [F32, S32], [S32, F32], 3)}, host_config())
    results = kernels(0, np.float32([1, -1, 2]), np.int32([4, 5, 6]))
    assert [result.tolist() for result in results] == [[4, -1, 6], [7, 7, 7]]


def test_a_computation_that_holds_an_array_is_refused():
    (x,) = scalars(F32)
    computation = Computation("spread", (x,), (ops.broadcast(x, (2,), ()),))
    assert not is_lanewise(computation)
    with pytest.raises(UnsupportedError, match="spread must hold only elementwise ops"):
        Kernels({0: Loop(lambda value: call(computation, [value]), [F32], [F32], 2)}, host_config())


def test_an_op_on_the_wrong_kind_of_type_is_refused():
    with pytest.raises(UnsupportedError, match="no elementwise exp on s32"):
        Kernels({0: Loop(lambda value: apply("exp", [value]), [S32], [S32], 2)}, host_config())
