import gc
import pickle
import re
import threading
import tomllib
import warnings
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import compiler
from jax.experimental import checkify, serialize_executable

import fusion.jax_backend
import fusion.options
from fusion import FusionError, targets
from fusion.jax_backend import placement, private, programs
from fusion.jax_backend.bridge import bridge
from fusion.jax_backend.report import FallbackWarning

X = np.linspace(-2, 2, 12, dtype=np.float32).reshape(3, 4)


def opcodes(hlo):
    found = re.findall(r"[\]})] ([a-z-]+)\(", hlo)
    return [name for name in found if name not in ("parameter", "tuple", "get-tuple-element")]


def test_the_whole_of_main_is_one_call_with_no_copies(same_as_stock):
    def function(x):
        y = jax.lax.fori_loop(0, 3, lambda _, x: jnp.tanh(x) + 1, x)
        return y, y, x, jax.grad(lambda x: jnp.sin(x).sum())(x), x > 0

    assert opcodes(same_as_stock(function, X)) == ["custom-call"]


def _counting(trips, first=0, step=1):
    def function(x):
        return jax.lax.while_loop(lambda c: c[0] < trips, lambda c: (c[0] + step, c[1] * 3 + 1), (first, x))[1]

    return function


@pytest.mark.parametrize(
    "function, shape, inline",
    [
        (lambda x: x * 2 + 1, (8,), True),
        (lambda x: x[5] + 1, (2048, 2048), True),
        (
            lambda x: jax.lax.fori_loop(0, 9, lambda _, x: jax.lax.scan(lambda c, y: (c + y, c), 0.0, x)[1], x),
            (8,),
            True,
        ),
        (_counting(10), (1024,), True),
        (_counting(200_000), (1024,), False),
        (_counting(10, first=-(10**9)), (8,), False),
        (_counting(10, step=0), (8,), False),
        (lambda x: jax.lax.while_loop(lambda x: x > 0, jnp.cos, x), (), False),
        (lambda x: jax.lax.cond(x > 0, lambda: x, lambda: jax.lax.while_loop(jnp.isfinite, jnp.cos, x)), (), False),
        (lambda x: x @ x, (512, 512), False),
        (jnp.sort, (200_000,), False),
        (jnp.linalg.eigvalsh, (300, 300), False),
        (lambda x: jnp.broadcast_to(x, (4096, 4096)), (), False),
    ],
)
def test_only_a_provably_short_call_runs_on_the_calling_thread(compiled, function, shape, inline):
    run, _ = compiled(function, np.zeros(shape, np.float32))
    assert "fusion" not in opcodes(run.as_text())
    assert (run.runtime_executable().cost_analysis().get("flops", 0) < 1000) == inline  # XLA's own rule


@pytest.mark.parametrize("error", [FusionError("too deep"), RecursionError("too deep")])
def test_a_function_past_our_limits_runs_on_xla(compiled, monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(placement, "import_stablehlo", fail)
    with pytest.raises(FusionError, match=r"fallback=error forbids.*too deep"):
        compiled(lambda x: x * 7, X)
    monkeypatch.setenv("FUSION_FALLBACK", "warn")
    with pytest.warns(FallbackWarning, match="too deep"):
        run, args = compiled(lambda x: x * 7, X)
    np.testing.assert_array_equal(run(*args), X * 7)


def test_a_bad_option_is_no_reason_to_fall_back(compiled, monkeypatch):
    monkeypatch.setenv("FUSION_FALLBACK", "warn")
    monkeypatch.setenv("FUSION_DISABLE", "nothing")
    with pytest.raises(FusionError, match="cannot disable nothing"):
        compiled(lambda x: x * 9, X)


def test_the_default_backend_is_left_alone(device):
    assert jax.devices()[0].client is jax.devices("cpu")[0].client is not device.client
    assert "hlo_fusion" not in jax.jit(jnp.exp).lower(X).compile().as_text()


def test_jit_takes_the_backend_by_name(device):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        function = jax.jit(lambda x: x * 2, backend="fusion")
    assert "hlo_fusion" in function.lower(X).compile().as_text()
    assert function(X).devices() == {device}
    np.testing.assert_array_equal(function(X), X * 2)


def test_starting_jax_starts_no_client_and_compiling_traces_once(python):
    script = """
        import sys, jax
        from jax._src.xla_bridge import backends

        jax.numpy.exp(1.0)
        assert list(backends()) == ["cpu"]
        x = jax.device_put(1.0, jax.devices("fusion")[0])
        assert not {"mlir", "llvmlite", "emitters", "hlo.ir"} & sys.modules.keys()
        traces = []
        double = jax.jit(lambda x: traces.append(x) or 2 * x)
        assert (double(x), double(x), len(traces)) == (2, 2, 1)
        assert "jax.extend" not in sys.modules
    """
    python(script, JAX_PLATFORMS="")


def test_pip_installs_no_jax_that_the_backend_refuses():
    project = tomllib.loads((Path(__file__).parents[3] / "pyproject.toml").read_text())["project"]
    (major, minor, _), oldest = private.NEWEST_TESTED, ".".join(map(str, private.OLDEST_TESTED))
    assert f"jax>={oldest},<{major}.{minor + 1}" in project["dependencies"]


@pytest.mark.parametrize(
    "version, tested", [("0.10.1", False), ("0.10.2", True), ("0.12.3.dev1", True), ("1.0", False)]
)
def test_versions_of_jax(version, tested):
    assert (private.version_complaint(version) is None) == tested


def test_an_untested_jax_gets_a_message(monkeypatch):
    monkeypatch.setattr(jax, "__version__", "0.99.0")
    with pytest.raises(FusionError, match=r"this is jax 0\.99\.0"):
        fusion.jax_backend._make_client()


def test_the_arguments_of_jaxs_compiler_are_found_by_name(monkeypatch):
    def reordered(backend, added, executable_devices, computation, host_callbacks, compile_options): ...

    def renamed(backend, module, compile_options, host_callbacks, executable_devices): ...

    client = object()
    monkeypatch.setattr(compiler, "compile_or_get_cached", reordered)
    private.intercept_compiles(client, lambda request: request)
    request = compiler.compile_or_get_cached(client, 0, "devices", "module", "callbacks", compile_options="options")
    assert (request.devices, request.module, request.options) == ("devices", "module", "options")

    monkeypatch.setattr(compiler, "compile_or_get_cached", renamed)
    private.intercept_compiles(client, lambda request: request)
    with pytest.raises(FusionError, match=r"no longer passes computation.*Install jax=="):
        compiler.compile_or_get_cached(client, "module", "options", "callbacks", "devices")


@pytest.mark.skipif(not hasattr(jax.config, "jax_cpu_flush_subnormals"), reason="the option is new in jax 0.12.2")
def test_jaxs_option_to_keep_subnormals_is_honoured(compiled):
    tiny = np.full(40, 1e-40, np.float32)
    jax.config.update("jax_cpu_flush_subnormals", False)
    try:
        run, args = compiled(lambda x: x * 3, tiny)
        np.testing.assert_array_equal(np.asarray(run(*args)).view(np.int32), 3 * tiny.view(np.int32))
    finally:
        jax.config.update("jax_cpu_flush_subnormals", True)


def test_a_gpu_target_is_refused(compiled, monkeypatch):
    monkeypatch.setenv("FUSION_TARGET", "cuda")
    with pytest.raises(FusionError, match="cuda"):
        compiled(lambda x: x + 3, X)


def test_a_donated_buffer_is_updated_in_place(compiled):
    def function(row, cache, at):
        return row.sum(), jax.lax.dynamic_update_slice(cache, row, (at, 0))

    update, (row, cache, at) = compiled(function, X[:1], np.zeros((64, 4), np.float32), 5, donate_argnums=1)
    cache = cache + 0  # one that JAX owns
    address = cache.unsafe_buffer_pointer()
    _, updated = update(row, cache, at)
    assert updated.unsafe_buffer_pointer() == address
    assert opcodes(update.as_text()) == ["custom-call"]
    np.testing.assert_array_equal(updated, np.eye(64)[:, 5:6] * X[:1])


def test_donated_buffers_may_trade_places(compiled):
    swap, args = compiled(lambda a, b: (b.T + 1, a.T), X[:, :3].copy(), -X[:, :3], donate_argnums=(0, 1))
    np.testing.assert_array_equal(swap(*args), [1 - X[:, :3].T, X[:, :3].T])


def test_narrow_and_complex_types_cross_the_boundary(same_as_stock):
    def function(nibbles, pairs, floats, z):
        return nibbles + nibbles, nibbles[1, 1], pairs.T, floats.astype(jnp.float32), floats[::-1], z * z

    numbers = np.arange(-7, 8).reshape(3, 5)
    narrow = numbers.astype(jnp.int4), (numbers % 4).astype(jnp.uint2), numbers.astype(jnp.float4_e2m1fn)
    assert opcodes(same_as_stock(function, *narrow, X + 1j)) == ["custom-call"]


def test_checkify_and_export(device):
    x = jax.device_put(X, device)
    error, _ = jax.jit(checkify.checkify(jnp.log, checkify.float_checks))(x)
    assert "nan" in error.get()
    exported = jax.export.export(jax.jit(lambda x: x.sum(0) * x.shape[0]))(
        jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 4"), X.dtype)
    )
    assert "hlo_fusion" not in exported.mlir_module()
    np.testing.assert_allclose(exported.call(x), X.sum(0) * 3, atol=1e-5)


def test_programs_are_freed_with_their_executables(compiled):
    def alive():
        jax.clear_caches()
        gc.collect()
        return len(bridge().owners())

    before = alive()
    function, args = compiled(lambda x: x - 7, X)
    assert alive() == before + 1
    np.testing.assert_array_equal(function(*args), X - 7)
    del function
    assert alive() == before


def test_calls_from_many_threads_overlap(compiled, device):
    function, _ = compiled(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: x[::-1] + 1, x), np.zeros(300, np.int32))
    wrong = []

    def work(number):
        x = jax.device_put(np.full(300, number, np.int32), device)
        wrong.extend(number for _ in range(200) if (np.asarray(function(x)) != number + 3).any())

    threads = [threading.Thread(target=work, args=(number,)) for number in range(8)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not wrong


def test_the_log_says_what_ran_where(compiled, monkeypatch, capsys):
    def logged(x):
        return jax.pure_callback(np.sin, x, x * 2)

    monkeypatch.setenv("FUSION_LOG", "1")
    compiled(logged, X)
    log = capsys.readouterr().err
    assert re.search(r"jit_logged: \d kernels? in 1 native call, compiled in [\d.]+ ms", log)
    assert "loop" in log and "calls xla_ffi_python_cpu_callback at 1 site" in log


def test_a_saved_executable_is_refused_on_a_cpu_that_lacks_its_instructions(compiled, device, monkeypatch):
    saved = serialize_executable.serialize(compiled(lambda x: x * 5, X)[0])
    older = replace(targets.resolve_target("host"), features=frozenset())
    monkeypatch.setattr(targets, "_host", lambda: older)
    monkeypatch.setattr(fusion.options, "resolve_target", lambda *_: older)
    with pytest.raises(FusionError, match="cannot run on this machine"):
        serialize_executable.deserialize_and_load(*saved, backend=device.client)


def test_a_saved_executable_of_another_format_is_refused(compiled, device, monkeypatch):
    function = compiled(lambda x: x * 5, X)[0]
    with monkeypatch.context() as later:
        later.setattr(programs, "SAVED_FORMAT", 3)
        _, *trees = saved = serialize_executable.serialize(function)
    with pytest.raises(FusionError, match=r"saved in format 3.*Compile the function again"):
        serialize_executable.deserialize_and_load(*saved, backend=device.client)
    first = b"cfusion.jax_backend.programs\n_restore\ncfusion.toolchain.library\nObjectCode\n."
    with pytest.raises(FusionError, match="saved in format 1"):
        serialize_executable.deserialize_and_load(first, *trees, backend=device.client)


def test_a_process_that_asks_for_fusion_alone(python, compiled, tmp_path):
    """One process for all that needs its own: the variable, DLPack, JAX's cache, a saved executable and a fork."""
    function, _ = compiled(lambda x: x * 3, X)
    (tmp_path / "saved").write_bytes(pickle.dumps(serialize_executable.serialize(function)))
    raw = function.runtime_executable()
    (tmp_path / "raw").write_bytes(raw.client.serialize_executable(raw))
    script = """
        import os, pathlib, pickle, sys, jax, numpy as np
        from jax.experimental.serialize_executable import deserialize_and_load

        folder, x = pathlib.Path(sys.argv[1]), np.ones((3, 4), np.float32)
        jax.config.update("jax_compilation_cache_dir", str(folder / "cache"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        double = jax.jit(lambda x: x * 2)
        assert "hlo_fusion" in double.lower(x).compile().as_text()
        assert not list(folder.glob("cache/jit__lambda*"))
        assert np.from_dlpack(double(jax.numpy.from_dlpack(x))).sum() == 24
        assert jax.devices("cpu") == jax.devices("fusion") == jax.devices()

        try:
            jax.devices()[0].client.deserialize_executable((folder / "raw").read_bytes(), jax.devices(), None)
            sys.exit("XLA's bytes alone were loaded")
        except jax.errors.JaxRuntimeError as error:
            assert "not loaded in this process" in str(error)
        assert np.sum(np.asarray(deserialize_and_load(*pickle.loads((folder / "saved").read_bytes()))(x))) == 36

        placed = jax.device_put(x)
        np.asarray(double(placed))
        if not (child := os.fork()):
            os._exit(int(np.asarray(double(placed)).sum()))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 24
    """
    python(script, tmp_path)
