import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion

CASES = {
    "ragged loop": ("loop", lambda x, y: x * y + 1, (1001,), (1001,)),
    "reversed and broadcast": ("loop", lambda x, y: x[::-1] + y, (37, 50), (50,)),
    "strided": ("loop", lambda x: x[1::3, 5:70] + x[1::3, 6:71], (40, 200)),
    "every other element": ("loop", lambda x: x[::2] - x[1::2], (1002,)),
    "concatenate": ("concatenate", lambda x, y: jnp.concatenate([x, -y], 1), (11, 40), (11, 40)),
    "stacked": ("concatenate", lambda x, y: jnp.concatenate([x, -y], 0), (11, 40), (11, 40)),
    "ragged transpose": ("tiled", lambda x: x.T + 1, (150, 139)),
    "row sum": ("tiled", lambda x: x.sum(1), (45, 100)),
    "ragged chain": ("tiled", jax.nn.softmax, (53, 500)),
    "chain down columns": ("tiled", lambda x: jax.nn.softmax(x, 0), (70, 301)),
    "packing": ("nanokernel", jnp.dot, (600, 200), (200, 517)),
}


@pytest.mark.parametrize("name", CASES)
def test_each_kind_of_kernel_is_staged(check, draw, name):
    emitter, function, *shapes = CASES[name]
    options = {"variant": "double_buffer", "threads": 2, "poison_dma": len(name) % 2 == 0}
    (kernel,) = check(function, *(draw(*shape) for shape in shapes), **options).kernels
    assert kernel.emitter == emitter
    assert "memref.dma_start" in kernel.mlir and "memref.dma_wait" in kernel.mlir


def test_an_update_writes_back_only_its_window(check, draw):
    def update(x, y, i, j):
        return lax.dynamic_update_slice(x, 2 * y, (i, j))

    starts = np.int32(3), np.int32(1000)
    executable = check(update, draw(40, 90), draw(23, 50), *starts, variant="double_buffer", poison_dma=True)
    assert "memref.dma_start" in next(k for k in executable.kernels if k.emitter == "dynamic_update_slice").mlir


def test_threads_each_run_a_pipeline_of_their_own(check, draw):
    options = {"variant": "double_buffer", "threads": 3, "poison_dma": True}
    (kernel,) = check(jnp.tanh, draw(100_003), **options).kernels
    assert kernel.mlir.index("async.execute") < kernel.mlir.index("memref.alloc(") < kernel.mlir.index("dma_start")


def test_reads_that_may_leave_their_array_and_empty_arrays_are_not_staged(check, draw):
    def function(x, at, empty):
        return jnp.pad(x, 1)[2:, 2:] + x, x[at] * 2, empty.sum(0) + x[0, :5]

    at = np.arange(30, dtype=np.int32)[::-1].copy()
    check(function, draw(30, 70), at, draw(0, 5), variant="double_buffer", poison_dma=True)


def test_scratch_stays_within_the_stack():
    rows = jax.ShapeDtypeStruct((64, 50_000), jnp.float32)
    executable = fusion.compile(jax.jit(jax.nn.softmax).lower(rows), variant="double_buffer", threads=1)
    assert executable.artifact.scratch_bytes <= 512 << 10
