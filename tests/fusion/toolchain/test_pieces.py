import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from fusion import cache
from fusion.toolchain import batching, pieces


@pytest.fixture
def compile_(tmp_path, monkeypatch):
    """Compile through one cache, check the bits against a compile with none, and give the pieces that LLVM saw."""
    monkeypatch.setattr(cache, "compiler_fingerprint", lambda: b"one")
    seen, init = [], batching.Batch.__init__

    def note(batch, members, names=()):
        init(batch, members, names)
        seen.extend(names)

    def run(function, *arguments):
        lowered = jax.jit(function).lower(*arguments)
        expected = fusion.compile(lowered, cache_dir="off")(*arguments)
        seen.clear()
        pieces._common.clear()
        results = fusion.compile(lowered, cache_dir=tmp_path)(*arguments)
        assert [each.tobytes() for each in results] == [each.tobytes() for each in expected]
        np.testing.assert_allclose(results[0], function(*arguments), 1e-4, 1e-4)
        return list(seen)

    monkeypatch.setattr(batching.Batch, "__init__", note)
    return run


def test_editing_one_layer_compiles_that_layer(compile_, draw):
    def model(*activations):
        def function(x, *weights):
            for activation, w in zip(activations, weights, strict=True):
                x = activation(x @ w)
            return x

        return function

    arguments = draw(48, 64), draw(64, 96), draw(96, 128) / 8, draw(128, 64) / 8
    assert len(compile_(model(jnp.tanh, jnp.abs, jnp.negative), *arguments)) >= 5
    assert len(compile_(model(jnp.tanh, jnp.square, jnp.negative), *arguments)) == 1


def test_a_new_shape_shares_the_driver_and_the_nanokernel(compile_, draw):
    first = compile_(jnp.matmul, draw(96, 128), draw(128, 128))
    assert len([name for name in first if not name.startswith("pack_")]) == 3  # not every CPU packs this B
    assert len(compile_(jnp.matmul, draw(192, 128), draw(128, 128))) == 1


def test_a_driver_from_the_cache_calls_the_kernels_of_its_own_program(compile_, draw):
    x = draw(4000)
    assert [len(compile_(function, x)) for function in (jnp.negative, jnp.abs, lambda x: -x)] == [2, 1, 0]
