"""The IR of each step of a nanokernel means what it says, and the passes follow the IR that they are given."""

import ctypes
from unittest import mock

import numpy as np
import pytest
from mlir import ir

from emitters.values.builder import new_context
from fusion.native.loading import compile_modules
from fusion.toolchain import lowering
from hlo.errors import UnsupportedError
from tests.emitters.nanokernel.cases import BF16, F32, check, config_for, convolution, draw, einsum, matmul

UPSTREAM = ["convert-linalg-to-loops", "convert-vector-to-scf{full-unroll=1}", "lower-affine"]


@pytest.mark.parametrize("skipped", [["vectorize_brgemms", "lower_nanokernels"], ["lower_nanokernels"], []])
def test_upstream_lowerings_run_each_step(skipped):
    cases = [
        einsum("km,kn->mn", (2700, 5), (2700, 16)),
        matmul(5, 256, 16, BF16, F32),
        matmul(5, 256, 16, np.int8, np.int32),
        convolution((1, 5, 5, 3), (3, 3, 3, 32)),
    ]
    upstream = {name: lambda *_: None for name in skipped}
    passes = (*UPSTREAM, lowering.WHOLE_VECTOR_PASS, *lowering.UPSTREAM_PASSES)
    with mock.patch.multiple(lowering, UPSTREAM_PASSES=passes, **upstream):
        assert len(check(cases, config_for(wide=False))) == len(cases)


# C += A^T B over a batch, with B named first, and with no fill, views or argument that the emitter would give it.
BY_HAND = """
func.func @product(%a: memref<2x9x3xf32>, %b: memref<2x9x32xf32>, %c: memref<3x32xf32>)
    attributes {fusion.nanokernel = array<i64: 1, 1>} {
  linalg.generic {
      indexing_maps = [affine_map<(g, m, n, k) -> (g, k, n)>, affine_map<(g, m, n, k) -> (g, k, m)>,
                       affine_map<(g, m, n, k) -> (m, n)>],
      iterator_types = ["reduction", "parallel", "parallel", "reduction"]}
      ins(%b, %a : memref<2x9x32xf32>, memref<2x9x3xf32>) outs(%c : memref<3x32xf32>) {
  ^bb0(%y: f32, %x: f32, %sum: f32):
    %product = arith.mulf %y, %x : f32
    %total = arith.addf %product, %sum : f32
    linalg.yield %total : f32
  }
  return
}
"""


def compiled(text):
    with new_context(), ir.Location.unknown():
        return compile_modules([ir.Module.parse(text)], config_for())


def run(text, *arrays):
    library = compiled(text)
    ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.address("product"))(*(x.ctypes.data for x in arrays))


def test_a_function_written_by_hand_goes_through_both_passes():
    a, b, c = draw((2, 9, 3)), draw((2, 9, 32)), draw((3, 32))
    expected = c + np.einsum("gkm,gkn->mn", a, b)
    run(BY_HAND, a, b, c)
    np.testing.assert_array_equal(c, expected)


def test_the_last_pass_follows_the_loops_that_it_is_given():
    with new_context(), ir.Location.unknown():
        module = ir.Module.parse(BY_HAND)
        lowering.vectorize_brgemms(module)
        shorter = str(module).replace("arith.constant 9 : index", "arith.constant 4 : index")
    a, b, c = draw((2, 9, 3)), draw((2, 9, 32)), np.zeros((3, 32), F32)
    run(shorter, a, b, c)
    np.testing.assert_array_equal(c, np.einsum("gkm,gkn->mn", a[:, :4], b[:, :4]))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("arith.addf", "arith.subf", "does not add a product"),
        ("%y, %x :", "%y, %sum :", "is not an input"),
        ("%y, %x :", "%y, %y :", "not a matrix product"),
        ("1, 1>", "1, 2>", "does not divide"),
        ("1, 1>", "1, 9>", "not neighbours"),
        ("1, 1>", "1>", "2 reductions and 1 tile size"),
        ("x32x", "x33x", "do not fill registers"),
        ("f32", "f16", "no product of f16 and f16"),
    ],
)
def test_a_function_that_cannot_be_lowered_is_refused(old, new, reason):
    with pytest.raises(UnsupportedError, match=reason):
        compiled(BY_HAND.replace(old, new))
