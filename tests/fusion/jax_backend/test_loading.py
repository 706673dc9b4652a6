import ast

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable

from fusion import cache
from fusion.jax_backend import compiling

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


@pytest.fixture
def misses(monkeypatch, tmp_path):
    """Turn the cache on, and list the requests that reach the compiler."""
    seen, compile_request = [], compiling.compile_request
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cache, "compiler_fingerprint", lambda: b"one")
    monkeypatch.setattr(
        compiling, "compile_request", lambda *a, **k: seen.append(a[0].name) or compile_request(*a, **k)
    )
    return seen


def test_a_second_process_imports_no_compiler(python, tmp_path):
    script = """
        import sys, jax, jax.numpy as jnp, numpy as np
        import fusion.cache

        fusion.cache.compiler_fingerprint = lambda: b"one"
        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "d"), jax.P("d"))
        x = jax.device_put(np.arange(8, dtype="f"), rows)
        rolled = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: jnp.roll(x, 1) + x.mean(), x))(x)
        called = jax.jit(lambda x: jax.pure_callback(np.negative, x, x) + 1)(np.ones(2, "f"))
        values = [np.asarray(each).tolist() for each in (rolled, called, jnp.linalg.eigvalsh(jnp.eye(2) * 3))]
        heavy = {"mlir", "llvmlite", "indexing", "hlo.ir", "fusion.planning", "fusion.toolchain", "emitters.heroes"}
        print((values, bool(heavy & sys.modules.keys()), "libLLVM" in open("/proc/self/maps").read()))
    """
    variables = {"FUSION_CACHE_DIR": str(tmp_path), "JAX_NUM_CPU_DEVICES": "2"}
    first, second = (ast.literal_eval(python(script, **variables).stdout) for _ in range(2))
    expected = [(np.roll(np.arange(8), 3) + 24.5).tolist(), [0, 0], [3, 3]]
    assert (first, second) == ((expected, True, True), (expected, False, False))


def test_functions_with_one_module_keep_their_own_callbacks(compiled, misses):
    runs = [compiled(lambda x, f=f: jax.pure_callback(f, x, x) * 2, X) for f in (np.sin, np.cos)]
    np.testing.assert_allclose([run(*args) for run, args in runs], [2 * np.sin(X), 2 * np.cos(X)], 1e-6)
    assert len(misses) == 1


def test_other_options_miss_and_a_damaged_entry_is_compiled_again(compiled, misses, monkeypatch, tmp_path):
    def check(**jit_options):
        run, args = compiled(lambda x: x * 11, X, **jit_options)
        np.testing.assert_array_equal(run(*args), X * 11)
        return len(misses)

    assert (check(), check(), check(donate_argnums=0)) == (1, 1, 2)
    monkeypatch.setenv("FUSION_STRICT_IEEE", "1")
    assert check() == 3
    for path in tmp_path.glob("code-*/*"):
        path.write_bytes(path.read_bytes().replace(b"ELF", b"ORC"))
    assert (check(), check()) == (4, 4)


@pytest.mark.parametrize(
    "size, dtype, compiles",
    [(300, "f4", 2), (3000, "f4", 2), (3000, jnp.bfloat16, 2), (3000, "c8", 2), (2**18, "f4", 1)],
)
def test_constants_count_unless_they_become_parameters(compiled, device, misses, size, dtype, compiles):
    for last in (5, 7):
        table = (np.arange(size) % 3).astype(dtype)
        table[-1] = last
        inner = jax.jit(
            lambda i, table=table: jax.lax.fori_loop(0, 2, lambda k, y: jnp.asarray(table)[i - k] + y, table[0])
        )
        exported = jax.export.export(inner)(np.int32(0))  # whose module holds the table under every jax
        run, args = compiled(exported.call, np.int32(size - 1))
        assert np.asarray(run(*args)) == last + table[-2]
    assert len(misses) == compiles
    saved = serialize_executable.serialize(run)
    loaded = serialize_executable.deserialize_and_load(*saved, backend=device.client)
    assert np.asarray(loaded(*args)) == 7 + table[-2]
