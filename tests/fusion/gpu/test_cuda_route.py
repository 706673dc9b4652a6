import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jaxlib.mlir import ir

import fusion
from fusion.jax_backend import compiling, private, stablehlo
from fusion.jax_backend.cuda.client import make_client
from fusion.jax_backend.cuda.placement import CudaPlacement
from hlo.passes.pipeline import optimize
from hlo.read import read_module


def test_the_route_in_a_process_of_its_own():
    command = [
        sys.executable,
        "-m",
        "pytest",
        "-q",
        "-p",
        "no:cacheprovider",
        Path(__file__).with_name("cuda_route.py"),
    ]
    environment = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout[-6000:] + done.stderr[-2000:]


@pytest.mark.parametrize(
    "settings, attributes, message",
    [
        ({"devices": 0}, {}, "no CUDA device"),
        ({}, {75: 7}, "needs sm_80 or later"),
        ({}, {}, r"hlo-fusion\[jax-cuda\]"),
    ],
)
def test_the_backend_says_what_it_lacks(driver, monkeypatch, settings, attributes, message):
    monkeypatch.setattr(private, "has_cuda_plugin", lambda: False)
    driver(**settings).attributes |= attributes
    with pytest.raises(fusion.FusionError, match=message):
        make_client()


def placed(function, *shapes):
    """With JAX's lowering for CUDA: the ops that XLA keeps, the opcodes that we take, and the reasons."""
    arguments = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    module = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).compiler_ir()
    with module.context, ir.Location.unknown():
        placement = CudaPlacement(module, has_peers=False)
        while not (rewritten := compiling._rewrite(module, placement, shared=False)):
            pass
        kept = {op.name.removeprefix("stablehlo.") for op in stablehlo.nested_ops(rewritten[0].operation)}
        assert "fusion.stays" not in str(rewritten[0])
    ours = {op.opcode for part in rewritten[1] for op in part.module.entry.instructions}
    return kept, ours, {leftover.reason for leftover in placement.leftovers.values()}


@pytest.mark.parametrize(
    "function, shape",
    [
        (lambda x: (jnp.cumsum(x, 1), lax.cumsum(x, 0, reverse=True)), (5, 300)),
        (lambda x: jnp.linalg.cholesky(x @ x.mT + jnp.eye(4)), (3, 4, 4)),
        (lax.linalg.lu, (3, 6, 5)),
    ],
)
def test_jaxs_lowerings_for_cuda_are_read_as_ops_of_ours(function, shape, draw):
    x = draw(*shape)
    lowered = jax.jit(function).trace(x).lower(lowering_platforms=("cuda",))
    assert not {"while", "custom_call"} & {op.opcode for op in optimize(read_module(lowered)).entry.instructions}
    for got, wanted in zip(fusion.compile(lowered)(x), jax.tree.leaves(function(x)), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)


def test_small_and_thin_products_are_ours():
    kept, ours, reasons = placed(lambda a, w, v: (jnp.tanh(a @ a), w @ v), (64, 64), (4096, 4096), (4096,))
    assert "dot" in ours and "dot_general" not in kept and not reasons


@pytest.mark.parametrize("width, stays", [(16, False), (256, True)])
def test_a_thin_product_does_not_take_an_ensemble_from_us(width, stays):
    def function(x, w):
        return lax.fori_loop(0, 99, lambda _, x: jax.jit(jnp.matmul)(jnp.tanh(x), w), x)

    assert ("while" in placed(function, (1 << 16, width), (width, width))[0]) == stays
    assert "dot_general" in placed(jnp.matmul, (1 << 16, width), (width, width))[0]


def test_what_xla_may_fuse_with_a_product_stays_with_it():
    def function(x, w, other):
        return jax.nn.softmax(jax.nn.relu(jnp.sin(x) @ w + 1)), jnp.cos(other) + 1

    kept, ours, reasons = placed(function, (512, 512), (512, 512), (9,))
    assert {"sine", "dot_general", "maximum", "reduce", "exponential"} <= kept
    assert ours - {"parameter", "constant", "broadcast"} == {"cos", "add"}
    assert reasons == {"it is a large product", "XLA may fuse them with those"}


def test_a_product_with_several_readers_is_stored_so_they_are_ours():
    def function(x, m):
        gradient = (x.T @ x).T
        return m + gradient, jnp.sqrt(gradient * gradient)

    kept, ours, _ = placed(function, (512, 512), (512, 512))
    assert "transpose" in kept and {"add", "sqrt"} <= ours and "transpose" not in ours


@pytest.mark.parametrize(
    "function, small, large, reason",
    [
        (jnp.sort, (4, 100), (4, 5000), "it is a long sort"),
        (lambda x: lax.top_k(x, 3), (4, 100), (4, 5000), "it is a long sort"),
        (jnp.fft.rfft, (4, 64), (4, 4096), "it is a large FFT"),
        (jnp.linalg.cholesky, (100, 4, 4), (100, 100), "its matrices are large"),
        (jnp.linalg.inv, (100, 4, 4), (100, 100), "its matrices are large"),
        (lambda x: lax.conv(x, x[:, :, :3, :3], (1, 1), "SAME"), (2, 2, 8, 8), (32, 32, 32, 32), "large convolution"),
    ],
)
def test_only_large_cases_go_to_a_library(function, small, large, reason):
    assert not placed(function, small)[2]
    assert any(reason in each for each in placed(function, large)[2])
