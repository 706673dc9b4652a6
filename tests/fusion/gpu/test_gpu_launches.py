import ast
import ctypes
import gc
import runpy
import sys
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import fusion
from fusion.cli import main
from fusion.devices import launcher
from fusion.devices.vulkan_adapter import Adapter, find_adapter
from tools.gpu_emulator.running import why_no_vulkan

X = np.linspace(-2, 2, 600, dtype=np.float32).reshape(3, 200)


def model(x):
    return jnp.cumsum(jax.nn.softmax(x + np.cos(np.arange(200, dtype=np.float32))), 1)


@pytest.fixture(scope="module")
def program():
    return jax.jit(model).lower(X)


@pytest.fixture
def vulkan():
    if reason := why_no_vulkan():
        pytest.skip(reason)


def test_cuda_keeps_intermediates_on_the_device_and_frees_everything(driver, program):
    fake, executable = driver(), fusion.compile(program, target="cuda", arch="sm_80")
    np.testing.assert_allclose(executable(X)[0], model(X), rtol=1e-5)
    fake.calls.clear()
    np.testing.assert_allclose(executable(-X)[0], model(-X), rtol=1e-5)
    work = [name for name in fake.calls if name.startswith(("cuMemcpy", "cuLaunch"))]
    assert work == ["cuMemcpyHtoDAsync_v2", *["cuLaunchKernel"] * len(executable.kernels), "cuMemcpyDtoHAsync_v2"]
    assert len(executable.kernels) > 1 and "gpu.launch" in executable.kernels[0].mlir
    del executable
    gc.collect()
    assert fake.is_clean


@pytest.mark.parametrize(
    "settings, attributes, message",
    [
        ({"devices": 0}, {}, "no CUDA device"),
        ({"memory_bytes": 4000}, {}, "out of device memory for"),
        ({}, {75: 7, 76: 5}, "sm_80 cannot run on this device, an sm_75"),
        ({}, {1: 16}, "threads in a group, and the device allows 16"),
    ],
)
def test_cuda_says_why_it_cannot_run(driver, program, settings, attributes, message):
    fake = driver(**settings)
    fake.attributes |= attributes
    with pytest.raises(fusion.FusionError, match=message):
        fusion.compile(program, target="cuda", arch="sm_80")(X)
    gc.collect()
    assert fake.is_clean


def test_a_fault_is_reported_and_the_context_is_still_released(driver, program):
    fake, executable = driver(), fusion.compile(program, target="cuda", arch="sm_80")
    executable(X)
    fake.faulted = True
    with pytest.raises(fusion.FusionError, match="failed with CUDA_ERROR_LAUNCH_FAILED"):
        executable(X)
    del executable
    gc.collect()
    assert not fake.retained[0]


def test_a_missing_cuda_driver_is_an_error(monkeypatch, program):
    executable = fusion.compile(program, target="cuda", arch="sm_80")

    def missing(name):
        raise OSError(f"{name}: cannot open shared object file")

    monkeypatch.setattr(ctypes, "CDLL", missing)
    with pytest.raises(fusion.FusionError, match="there is no CUDA driver"):
        executable(X)


def test_ptx_travels_with_a_launcher_that_needs_only_numpy(driver, program, tmp_path):
    source, ptx, script = tmp_path / "model.mlir", tmp_path / "model.ptx", tmp_path / "launcher.py"
    fake = driver()
    source.write_text(program.as_text(debug_info=True))
    for stage, path in (("ptx", ptx), ("launcher", script)):
        assert (
            main(["emit", str(source), "--target", "cuda", "--arch", "sm_80", "--stage", stage, "-o", str(path)]) == 0
        )
    nodes = list(ast.walk(ast.parse(script.read_text())))
    imported = {node.module for node in nodes if isinstance(node, ast.ImportFrom)}
    imported |= {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    assert {name.split(".")[0] for name in imported} - sys.stdlib_module_names == {"numpy"}

    run, given, results = runpy.run_path(str(script))["main"], tmp_path / "in.npz", tmp_path / "out.npz"
    np.savez(given, X)
    assert run([str(ptx), str(given), str(results)]) == 0
    np.testing.assert_allclose(np.load(results)["arr_0"], model(X), rtol=1e-5)
    ptx.write_text(ptx.read_text().replace('{"format": 2,', '{"format": 1,').replace(', "dynamic_bytes": 0', ""))
    assert run([str(ptx), str(given), str(results)]) == 0
    np.savez(given, X.astype(np.float64))
    assert run([str(ptx), str(given), str(results)]) == 2
    for broken in (given.read_bytes()[:-30], b""):
        given.write_bytes(broken)
        assert run([str(ptx), str(given), str(results)]) == 2
    assert fake.is_clean
    ptx.write_text(ptx.read_text()[:-41])
    with pytest.raises(launcher.LaunchError, match="launch description"):
        launcher.load(ptx)


def test_vulkan_calls_from_several_threads_take_turns(vulkan, program, tmp_path):
    fusion.compile(program, target="vulkan", cache_dir=tmp_path)
    executable = fusion.compile(program, target="vulkan", cache_dir=tmp_path)
    with ThreadPoolExecutor(3) as pool:
        for scale, (result,) in enumerate(pool.map(lambda n: executable(X * n), range(6))):
            np.testing.assert_allclose(result, model(X * scale), rtol=1e-5)


def test_vulkan_refuses_what_the_device_cannot_hold(vulkan):
    with pytest.raises(fusion.FusionError, match="out of device memory"):
        fusion.compile(
            jax.jit(jnp.negative).lower(jax.ShapeDtypeStruct((1 << 39,), np.float32)), target="vulkan"
        ).runner()


def test_vulkan_names_a_type_that_the_device_lacks(vulkan, monkeypatch):
    monkeypatch.setattr(Adapter, "has", lambda _, feature: feature != "shaderInt8")
    x = np.ones(4, np.int8)
    with pytest.raises(fusion.FusionError, match="lacks shaderInt8"):
        fusion.compile(jax.jit(jnp.negative).lower(x), target="vulkan")(x)


def test_vulkan_refuses_to_shuffle_in_a_subgroup_that_is_not_full(vulkan, monkeypatch):
    monkeypatch.setattr(Adapter, "subgroup_for", lambda *_: 64)
    x = np.ones(24, np.float32)
    with pytest.raises(fusion.FusionError, match=r"do not fill the subgroups.*arch=subgroup64"):
        fusion.compile(jax.jit(jnp.sum).lower(x), target="vulkan", arch="subgroup8")(x)


def test_a_loop_that_lavapipe_would_cut_short_is_refused(vulkan):
    if "llvmpipe" not in find_adapter().name:
        pytest.skip("the device is not lavapipe")
    x = np.ones(70_000, np.int32)
    lowered = jax.jit(lambda x: lax.reduce(x, np.int32(0), lambda a, b: a * 3 - b, (0,))).lower(x)
    with pytest.raises(fusion.FusionError, match="loop iterations"):
        fusion.compile(lowered, target="vulkan")(x)
