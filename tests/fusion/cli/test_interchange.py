"""What `emit` prints, other tools read."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import _hlo
from mlir import ir

import fusion
from fusion import toolchain
from fusion.cli.arrays import random_arrays
from fusion.compiler import plan
from fusion.native.modules import emit_program
from hlo.read import read_module

CASES = Path(__file__).parents[2] / "emitters" / "hlo"
X = np.random.default_rng(0).normal(size=(8, 8)).astype(np.float32)
TWO_DOTS = """a = f32[128,256] parameter(0)
b = f32[256,64] parameter(1)
c = f32[64,96] parameter(2)
d = f32[128,64] dot(a, b), lhs_contracting_dims={1}, rhs_contracting_dims={0}
ROOT e = f32[128,96] dot(d, c), lhs_contracting_dims={1}, rhs_contracting_dims={0}"""


def mixture(x):
    positive = x @ x.T + jnp.eye(8)
    z = jax.lax.complex(positive, x - x.T) + 20 * jnp.eye(8)
    looped = jax.lax.fori_loop(0, 3, lambda i, v: jnp.cumsum(v, 1) * 0.5 + i, x)
    spectra = jnp.fft.irfft(jnp.fft.rfft(x)), jnp.fft.ifft2(z)
    solved = jnp.linalg.solve(positive, x), jnp.linalg.cholesky(z), jax.scipy.linalg.solve_triangular(z, z)
    return *solved, *spectra, looped, jax.scipy.special.gammaln(positive * positive), *jax.lax.top_k(x, 2)


def same_results(source, printed):
    _hlo.hlo_module_from_text(printed)
    original, again = fusion.compile(source), fusion.compile(printed)
    inputs = random_arrays(original.artifact.parameters, 0)
    for expected, got in zip(original(*inputs), again(*inputs), strict=True):
        np.testing.assert_allclose(got, expected, 1e-3, 1e-4)


@pytest.mark.parametrize("name", ["nanokernel_convolution", "scatter", "sort", "tiled_normalize"])
def test_the_stage_hlo_reads_back(command, name):
    source = (CASES / f"{name}.hlo").read_text()
    same_results(source, command("emit", source, "--stage", "hlo")[1])


def test_the_stage_hlo_restates_the_ops_that_xla_lacks(command):
    source = jax.jit(mixture).lower(X).as_text(debug_info=True)
    printed = command("emit", source, "--stage", "hlo")[1]
    same_results(source, printed)
    assert __file__ in {op.source.file for op in read_module(printed).entry.instructions if op.source}


def test_the_stage_hlo_does_not_make_up_an_elided_constant(command):
    source = "x = f32[500] parameter(0)\nc = f32[500] constant({...})\nROOT y = f32[500] add(x, c)"
    assert "constant({...})" in command("emit", source, "--stage", "hlo")[1]


def test_upstream_mlir_parses_every_stage_of_several_kernels():
    planned = plan(read_module(TWO_DOTS), fusion.Options(threads=2))
    with ir.Context(), ir.Location.unknown():
        texts = dict(toolchain.stages(emit_program(planned), planned.config)) | {"mlir": planned.kernel_text(0, 1)}
    for name in texts.keys() - {"llvm-unoptimized", "llvm", "asm", "object"}:
        with ir.Context():
            assert ir.Module.parse(texts[name]).operation.verify(), name
        assert "kernel0_d" in texts[name] and "kernel1_e" in texts[name]
