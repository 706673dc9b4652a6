import ctypes
from itertools import permutations

import numpy as np
from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Builder, new_context
from emitters.values.builder.memory import Memory, memref_type
from fusion.native.loading import compile_modules
from fusion.targets import resolve_target
from hlo.dtypes import S32

HOST = Config(resolve_target("host"))
LANES, PARTS = 4, 4
ORDERS = list(permutations(range(PARTS)))


def kernel(number, order):
    """Fills a buffer part by part in `order`, and reads it whole."""
    module, size = ir.Module.create(), LANES * PARTS
    builder = Builder(module, f"f{number}", [memref_type(S32, size)], HOST)
    memory, scratch = Memory(builder, builder.arguments[0], S32, size), Memory.on_stack(builder, S32, size)
    for part in order:
        scratch.store(part * LANES, memory.load(part * LANES, LANES) * (part + 3))
    memory.store(0, scratch.load(0, size) + 1)
    builder.finish()
    return module


def test_a_buffer_may_be_filled_in_any_order():
    with new_context(), ir.Location.unknown():
        library = compile_modules([kernel(number, order) for number, order in enumerate(ORDERS)], HOST)
    for number, order in enumerate(ORDERS):
        data = np.arange(LANES * PARTS, dtype=np.int32)
        expected = data * (data // LANES + 3) + 1
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address(f"f{number}"))(data.ctypes.data)
        np.testing.assert_array_equal(data, expected, str(order))
