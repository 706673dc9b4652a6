"""XLA:CPU cannot run these dots, so the expected operands are worked out element by element."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from hlo.errors import UnsupportedError

pytestmark = pytest.mark.skipif(not hasattr(lax, "dot_general_ext"), reason="these dots are new in jax 0.12.2")
MATMUL = (((1,), (0,)), ((), ()))


def whole(shape, dtype, low=-3, high=4):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def run(function, *args):
    (result,) = fusion.compile(jax.jit(function).lower(*args))(*args)
    return result


def block_of(k, size, stride, step):
    group, within = divmod(k, size // step * stride)
    return group * (stride // step) + within % stride // step


@pytest.mark.parametrize(
    "length, blocks, size, stride, step",
    [(64, 2, 32, None, None), (16, 4, 4, 4, 2), (48, 6, 8, 6, 2), (10, 5, 4, None, None), (7, 1, 7, None, None)],
)
@pytest.mark.parametrize("dtype, scale_type", [(jnp.float8_e4m3fn, jnp.float8_e8m0fnu), (jnp.int8, jnp.bfloat16)])
def test_block_scales_and_zero_points(length, blocks, size, stride, step, dtype, scale_type):
    a, b, zeros = whole((5, length), dtype), whole((length, 19), dtype), whole((5, blocks), dtype)
    a_scales, b_scales = ((2.0 ** whole(shape, int)).astype(scale_type) for shape in ((5, blocks), (blocks, 19)))
    layout = {"block_sizes": (size,)} if size * blocks != length else {}
    if step:
        layout |= {"block_stride": (stride,), "block_steps": (step,)}

    def function(a, b, a_scales, zeros, b_scales):
        sides = lax.BlockScaling(a_scales, zeros, **layout), lax.BlockScaling(b_scales, **layout)
        return lax.dot_general_ext(
            a, b, MATMUL, None, jnp.float32, lhs_block_scaling=sides[0], rhs_block_scaling=sides[1]
        )

    result = run(function, a, b, a_scales, zeros, b_scales)
    a, b, a_scales, zeros, b_scales = (each.astype(float) for each in (a, b, a_scales, zeros, b_scales))
    at = [block_of(k, size, stride or size, step or size) for k in range(length)]
    np.testing.assert_array_equal(result, ((a - zeros[:, at]) * a_scales[:, at]) @ (b * b_scales[at]))


@pytest.mark.parametrize("size, stride", [(4, 1), (4, 2), (3, 6)])
def test_sparsity_is_undone_after_scaling(size, stride):
    a, stored = whole((5, 6 * size), np.float32), whole((6, 9), np.float32)
    slots, scales, zeros = whole((6, 9), np.int8, 0, size), whole((2, 9), np.float32), whole((2, 9), np.float32, 1)

    def function(a, stored, slots, scales, zeros):
        sparsity, scaling = lax.StructuredSparsity(slots, 1, size, stride), lax.BlockScaling(scales, zeros)
        return lax.dot_general_ext(a, stored, MATMUL, rhs_sparsity=sparsity, rhs_block_scaling=scaling)

    b = np.zeros((6 * size, 9))
    for (k, n), value in np.ndenumerate(stored):
        place = (k // stride * size + slots[k, n]) * stride + k % stride
        b[place, n] = (value - zeros[k // 3, n]) * scales[k // 3, n]
    np.testing.assert_array_equal(run(function, a, stored, slots, scales, zeros), a @ b)


def test_a_stride_of_zero_is_refused():
    def function(a, scales):
        return lax.dot_general_ext(a, a.T, MATMUL, lhs_block_scaling=lax.BlockScaling(scales, None, (4,), (2,)))

    text = jax.jit(function).lower(whole((3, 8), np.float32), whole((3, 2), np.float32)).as_text()
    with pytest.raises(UnsupportedError, match="0 elements apart"):
        fusion.compile(text.replace("strides = [0, 4]", "strides = [0, 0]"))
