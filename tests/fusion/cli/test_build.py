import ctypes
import os
import platform
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import fusion
from fusion.cli import main
from fusion.compiler import plan
from fusion.runtime.library import Library, ObjectCode
from fusion.standalone import build_standalone
from hlo.read import read_module

X = np.random.default_rng(0).standard_normal((512, 512), np.float32)
PROGRAM = """
#include <stdio.h>
#include "first.h"
#include "second.h"
static float x[FIRST_ARGUMENT0_BYTES / 4], y[FIRST_RESULT0_BYTES / 4], z[SECOND_RESULT0_BYTES / 4];
int main(void) {
  if (fread(x, sizeof x, 1, stdin) != 1 || first_run(x, y) || second_run(y, z)) return 1;
  return fwrite(z, sizeof z, 1, stdout) != 1;
}
"""
COUNTING = """
#include <dirent.h>
#include <stdio.h>
#include <string.h>
#include "first.h"
#include "second.h"
static float x[FIRST_ARGUMENT0_BYTES / 4], y[FIRST_RESULT0_BYTES / 4], z[2][SECOND_RESULT0_BYTES / 4];
int main(void) {
  for (int n = 0; n < FIRST_ARGUMENT0_BYTES / 4; n++) x[n] = n % 11 * 0.1f;
  for (int turn = 0; turn < 2; turn++, fusion_threads = 7) {
    if (first_run(x, y) || second_run(y, z[turn])) return 1;
    int threads = -2;
    for (DIR *tasks = opendir("/proc/self/task"); readdir(tasks);) threads++;
    printf("%d ", threads);
  }
  return memcmp(z[0], z[1], sizeof z[0]) != 0;
}
"""


@pytest.fixture
def source(tmp_path, monkeypatch):
    def function(x):
        return jax.lax.fori_loop(0, 3, lambda _, v: jnp.tanh(v[::-1] + np.arange(512, dtype=np.float32) / 512), x)

    monkeypatch.chdir(tmp_path)
    Path("f.mlir").write_text(jax.export.export(jax.jit(function))(X).mlir_module())
    return Path("f.mlir")


def call(image, header, *arrays):
    symbol = re.search(r"int (f_v1_\w+)\(", header)[1]
    # glibc has pthread_atfork only in its static part, and nothing here forks.
    library = Library(ObjectCode((image.replace(b"pthread_atfork", b"getpid".ljust(14, b"\0")),), (symbol,)))
    run = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p)(library.address(symbol))
    return run((ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays)))


def test_an_object_file_needs_only_the_c_library(source):
    assert main(["build", str(source), "-o", "f.o", "--threads=1", "--name=f"]) == 0
    result = np.empty_like(X)
    assert call(Path("f.o").read_bytes(), Path("f.h").read_text(), X, result) == 0
    assert result.tobytes() == fusion.compile(source)(X)[0].tobytes()


@pytest.mark.skipif(not shutil.which("cc"), reason="there is no C compiler")
def test_two_built_modules_in_one_c_program_give_the_same_bits(source):
    for name in ("first", "second"):
        assert main(["build", str(source), "-o", f"{name}.o", "--threads=2", "--name", name]) == 0
    Path("main.c").write_text(PROGRAM)
    subprocess.run(
        ["cc", "-std=c99", "-Wall", "-Wextra", "-Werror", "main.c", "first.o", "second.o", "-pthread", "-lm"],
        check=True,
    )
    executable = fusion.compile(source)
    assert subprocess.check_output("./a.out", input=X.tobytes()) == executable(*executable(X))[0].tobytes()


@pytest.mark.skipif(not shutil.which("cc") or sys.platform != "linux", reason="it needs a C compiler and /proc")
def test_built_modules_share_one_pool_whose_size_is_set_at_run_time(source):
    for name in ("first", "second"):
        assert main(["build", str(source), "-o", f"{name}.o", "--name", name]) == 0
    Path("main.c").write_text(COUNTING)
    subprocess.run(["cc", "main.c", "first.o", "second.o", "-pthread", "-lm"], check=True)
    assert subprocess.check_output("./a.out", env={"FUSION_THREADS": "3"}).split() == [b"3", b"7"]
    assert int(subprocess.check_output("./a.out", env={}).split()[0]) <= len(os.sched_getaffinity(0))


def test_a_name_never_becomes_code(tmp_path, capsys):
    source = tmp_path / "odd.mlir"
    function = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"
    source.write_text(f'module @"1 */ x" {{ {function} }}')
    assert main(["build", str(source), "-o", str(tmp_path / "odd.o")]) == 0
    assert re.search(r"int [a-z]\w*_run\(const float \*argument0, float \*result0\)", (tmp_path / "odd.h").read_text())
    assert main(["build", str(source), "-o", str(tmp_path / "odd.o"), "--name", "a b"]) == 2
    assert "C identifier" in capsys.readouterr().err


@pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="the request is Linux's")
def test_a_module_for_amx_asks_for_the_tile_registers():
    planned = plan(read_module("ROOT x = s32[] parameter(0)"), fusion.Options())
    # The host's instructions under that name, so that the call runs on any CPU.
    config = replace(planned.config, target=replace(planned.config.target, name="amx"))
    built = build_standalone(replace(planned, backend=replace(planned.backend, config=config)), "f")
    granted = ctypes.CDLL(None).syscall(158, 0x1023, 18) == 0
    result = np.zeros((), np.int32)
    status = call(built.object_file, built.header, np.array(7, np.int32), result)
    assert (status, result) == ((0, 7) if granted else (-1, 0))
    assert b"syscall" in built.object_file and "#define F_NO_AMX (-1)" in built.header
