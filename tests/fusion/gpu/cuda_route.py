"""The JAX route on CUDA. It needs a process of its own, which test_cuda_route.py gives it.

With a card it runs there, and otherwise on the emulated driver and plugin, which also show what was launched.
"""

import contextlib
import gc
import os
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import serialize_executable
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import fusion
from tools.gpu_emulator.fake_plugin import plug_in
from tools.gpu_emulator.running import has_card

os.environ |= {"FUSION_TARGET": "cuda", "FUSION_FALLBACK": "error"}
jax.config.update("jax_platforms", "fusion")
jax.config.update("jax_default_matmul_precision", "highest")
PLUGIN = None if has_card() else plug_in(devices=2)
X = np.linspace(-1, 1, 96, dtype=np.float32)
emulated = pytest.mark.skipif(not PLUGIN, reason="only the emulator shows the driver's calls")


@contextlib.contextmanager
def launching(reads=None, cards=(0,)):
    """Something is launched, all of it on XLA's streams, and nothing is allocated."""
    if PLUGIN:
        gc.collect()
        PLUGIN.driver.calls.clear()
        PLUGIN.driver.launches.clear()
    yield
    if PLUGIN:
        calls, captured = PLUGIN.driver.calls, {card.record.capture_stream for card in open_cards()}
        assert set(PLUGIN.driver.launches) - captured == {PLUGIN.streams[card] for card in cards}
        assert not [name for name in calls if "Alloc" in name or "HtoD" in name or name == "cuCtxSynchronize"]
        if reads is not None:
            assert calls.count("cuMemcpyDtoHAsync_v2") == calls.count("cuStreamSynchronize") == reads


def open_cards():
    from fusion.gpu.cuda import cards

    return list(cards._cards.values())


def check(function, *arguments, reads=0, **options):
    """Compare with XLA:CPU, and give the final HLO."""
    expected = jax.jit(function)(*jax.device_put(arguments, jax.devices("cpu")[0]))
    placed = jax.device_put(arguments, jax.devices()[0])
    compiled = jax.jit(function, **options).lower(*placed).compile()
    with launching(reads):
        results = jax.block_until_ready(compiled(*placed))
    for got, wanted in zip(jax.tree.leaves(results), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-5)
    assert "hlo_fusion_cuda" in compiled.as_text()
    return compiled.as_text()


def test_a_function_is_one_call_with_its_arena_as_a_result():
    text = check(lambda x: jnp.cumsum(jax.nn.softmax(x + np.cos(np.arange(96, dtype=np.float32))))[::-1] * 2, X)
    assert text.count("custom_call_target") == 1 and "hlo_fusion_cuda_captured" in text and "u8[" in text


def test_eager_ops_and_empty_arrays():
    assert (jnp.arange(5) * 2 + 1).tolist() == [1, 3, 5, 7, 9]
    check(lambda x, empty: (x + 1, empty * 2), X, np.zeros((0, 3), np.float32))


def test_a_scan_of_a_thousand_trips_reads_nothing():
    check(lambda xs: lax.scan(lambda c, x: (c * 0.9 + x, c), 0.0, xs), np.sin(np.arange(1000, dtype=np.float32)))
    assert not PLUGIN or PLUGIN.driver.calls.count("cuLaunchKernel") <= 2


@pytest.mark.parametrize(("disable", "reads"), [("", 0), ("iterate", 5)])
def test_a_while_loop_reads_its_condition_only_if_the_host_launches_its_trips(monkeypatch, disable, reads):
    monkeypatch.setenv("FUSION_DISABLE", disable)
    text = check(lambda x: lax.while_loop(lambda x: x.max() < 9, lambda x: x[::-1] * 2, x), X, reads=reads)
    assert ("captured" in text) == (not reads)


def test_an_ensemble_is_one_launch_and_the_log_says_so(capfd, monkeypatch):
    def halve(x):
        return lax.while_loop(lambda x: x > 0.1, lambda x: x / 2, x)

    monkeypatch.setenv("FUSION_LOG", "1")
    check(jax.vmap(halve), X * 50)
    assert "one launch, with a thread for each" in capfd.readouterr().err


@pytest.mark.parametrize("index", [-1, 0, 1, 7])
def test_a_branch_reads_its_index(index):
    check(lambda i, x: lax.switch(i, [jnp.sin, jnp.cumsum, lambda x: x], x), np.int32(index), X, reads=1)


def test_a_donated_array_is_updated_in_place():
    def step(x, i):
        return x.at[i].set(jnp.cumsum(x[0])[::-1] + 1)

    x, compiled = (
        jnp.asarray(X.reshape(8, 12)) + 0,
        jax.jit(step, donate_argnums=0).lower(X.reshape(8, 12), 3).compile(),
    )
    address = x.unsafe_buffer_pointer()
    with launching(reads=0):
        result = compiled(x, 3).block_until_ready()
    assert x.is_deleted() and result.unsafe_buffer_pointer() == address
    np.testing.assert_allclose(
        result, np.where(np.arange(8)[:, None] == 3, X[:12].cumsum()[::-1] + 1, X.reshape(8, 12)), rtol=1e-5
    )


def test_callbacks_run_between_our_calls_and_inside_loops():
    seen = []

    def body(i, x):
        jax.debug.callback(lambda i: seen.append(int(i)), i, ordered=True)
        return jax.pure_callback(np.cos, x, x * 2) + 1

    check(lambda x: lax.fori_loop(0, 3, body, x + 1) * 2, X, reads=0)
    jax.effects_barrier()
    assert seen == [0, 1, 2] * 2


def test_a_large_product_stays_with_xla_and_the_rest_is_ours(capfd, monkeypatch):
    def function(x, w, moment):
        gradient = jnp.tanh(x).T @ x
        return w - gradient * lax.rsqrt(moment + gradient**2), jax.nn.relu(x @ w + 1)

    monkeypatch.setenv("FUSION_LOG", "1")
    x = np.cos(np.arange(1100 * 8, dtype=np.float32)).reshape(1100, 8)
    check(function, x, x[:8], x[:8] ** 2)
    assert "left to XLA: stablehlo.dot_general: it is a large product" in capfd.readouterr().err


def test_several_cards():
    if len(devices := jax.devices()[:2]) < 2:
        pytest.skip("there is one card")
    mesh = Mesh(devices, ("x",))
    x = jax.device_put(X, NamedSharding(mesh, P("x")))
    manual = jax.shard_map(lambda x: x / lax.psum(jnp.exp(x).sum(), "x"), mesh=mesh, in_specs=P("x"), out_specs=P("x"))
    for function in (manual, lambda x: x / jnp.exp(x).sum()):
        compiled = jax.jit(function).lower(x).compile()
        with launching(reads=0, cards=(0, 1)):
            np.testing.assert_allclose(compiled(x), X / np.exp(X).sum(), rtol=1e-5)
    second = jax.device_put(X, devices[1])
    compiled = jax.jit(jnp.negative).lower(second).compile()
    with launching(cards=(1,)):
        np.testing.assert_array_equal(compiled(second), -X)


def test_the_disk_cache_and_a_serialised_executable(tmp_path, monkeypatch):
    monkeypatch.setenv("FUSION_CACHE_DIR", str(tmp_path))
    jax.jit(lambda x: jnp.cumsum(x) * 3).lower(X).compile()
    monkeypatch.setattr("fusion.gpu.executable.generate", None)
    jax.clear_caches()
    saved = pickle.dumps(serialize_executable.serialize(jax.jit(lambda x: jnp.cumsum(x) * 3).lower(X).compile()))
    jax.clear_caches()
    gc.collect()
    loaded = serialize_executable.deserialize_and_load(*pickle.loads(saved), execution_devices=jax.devices()[:1])
    np.testing.assert_allclose(loaded(X), X.cumsum() * 3, atol=1e-4)


def test_a_changed_target_is_an_error(monkeypatch):
    monkeypatch.setenv("FUSION_TARGET", "host")
    with pytest.raises(fusion.FusionError, match="started for cuda"):
        jax.jit(lambda x: x - 17)(X)


@pytest.mark.skipif(PLUGIN, reason="the emulator's arrays are the host's to DLPack")
def test_an_executable_takes_and_gives_jaxs_arrays():
    (result,) = fusion.compile(jax.jit(jnp.negative).lower(X), target="cuda")(jnp.asarray(X))
    np.testing.assert_array_equal(jnp.from_dlpack(result) + 1, 1 - X)


@emulated
def test_under_xlas_capture_the_launches_are_plain(monkeypatch):
    monkeypatch.setattr(PLUGIN, "captures", True)
    monkeypatch.setenv("FUSION_DISABLE", "iterate")
    function = jax.jit(lambda x: lax.fori_loop(0, 40, lambda i, x: x[::-1] + i, x))
    for scale in range(4):
        np.testing.assert_allclose(function(X * scale), X * scale + 780, rtol=1e-6)
    PLUGIN.driver.calls.clear()
    function(X).block_until_ready()
    assert "cuGraphLaunch" not in PLUGIN.driver.calls


@emulated
def test_failures_of_the_device_are_errors(monkeypatch):
    function = jax.jit(lambda x: lax.while_loop(lambda x: x[0] < 9, lambda x: x + 1, x))
    function(X).block_until_ready()
    with monkeypatch.context() as patch, pytest.raises(Exception, match="CUDA failed with CUDA_ERROR_LAUNCH_FAILED"):
        patch.setattr(PLUGIN.driver, "faulted", True)
        function(X).block_until_ready()
    monkeypatch.setattr(PLUGIN.driver, "memory_bytes", 0)
    with pytest.raises(fusion.FusionError, match="out of device memory"):
        jax.jit(lambda x: lax.fori_loop(0, 99, lambda i, x: x[::-1] + i, x))(X)  # its counter starts as a constant


@emulated
def test_modules_are_unloaded_with_their_executables():
    def modules():
        jax.clear_caches()
        gc.collect()
        jax.jit(lambda x: x * 5).lower(X).compile()  # a compile sweeps
        return len(PLUGIN.driver.objects)

    before = modules()
    for n in range(3):
        jax.jit(lambda x, n=n: x + n)(X).block_until_ready()
    assert modules() <= before
