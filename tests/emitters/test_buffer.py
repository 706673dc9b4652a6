import numpy as np
import pytest

import fusion
from fusion.extend import Emitter, KernelPlan, WorkDimensions, lane
from hlo.errors import FusionError

X = np.arange(4, dtype=np.int32)
ALL = (lane(4),)


def run(body):
    """`body` gets the kernel, an array that starts as X, and returns what to store."""

    def emit(plan, outside):
        kernel = outside._kernel  # scratch is not among the members that outside emitters get
        array = kernel.scratch(plan.hero.shape)
        array.store(ALL, kernel.value(plan.hero.operands[0], ALL))
        body(kernel, array)
        kernel.outputs[plan.hero].store(ALL, array.load(ALL))

    emitter = Emitter("mine", lambda f, _: KernelPlan(f, f.outputs[0], WorkDimensions(1, 1, (4,))), emit)
    return fusion.compile("x = s32[4] parameter(0)\nROOT y = s32[4] negate(x)", emitters=[emitter])(X)[0]


def double(array):
    array.store(ALL, array.load(ALL) * 2)


def test_a_load_sees_the_stores_before_it():
    assert (run(lambda _, array: (double(array), double(array))) == 4 * X).all()


def test_a_load_in_a_loop_sees_the_stores_of_earlier_trips():
    def body(kernel, array):
        array.load(ALL)
        with kernel.loop(0, 3):
            double(array)

    assert (run(body) == 8 * X).all()


def test_a_load_sees_a_store_to_its_memory_in_a_branch():
    def body(kernel, array):
        old = array.load(ALL)
        with kernel.builder.when(old.lane(1) > 0):
            array.memory.store(0, old + 1)

    assert (run(body) == X + 1).all()


def test_scratch_that_would_overflow_the_stack_is_refused():
    with pytest.raises(FusionError, match="bytes of scratch, and the limit is"):
        run(lambda kernel, array: kernel.scratch(array.shape.with_dims((1 << 23,))))
