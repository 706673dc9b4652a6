"""What this machine's CPU is, and where the library that holds MLIR and LLVM lies. Neither imports the bindings."""

from __future__ import annotations

import ctypes
import os
import sys
from functools import cache
from importlib.util import find_spec
from itertools import takewhile
from pathlib import Path
from typing import NamedTuple

from numpy._core import _multiarray_umath  # type: ignore[attr-defined]

from hlo.errors import FusionError

_SUFFIX = "dylib" if sys.platform == "darwin" else "so"
_VARYING = ("cpu MHz", "bogomips", "BogoMIPS")  # lines of /proc/cpuinfo


class HostCpu(NamedTuple):
    """In LLVM's names. `caches` has the bytes of data cache at each level that the system reports."""

    triple: str
    name: str
    features: frozenset[str]
    caches: dict[int, int]


@cache
def mlir_library() -> Path:
    spec, name = find_spec("mlir"), f"libMLIRPythonCAPI.{_SUFFIX}"
    for folder in (spec and spec.submodule_search_locations) or ():
        if (path := Path(folder, "_mlir_libs", name)).exists():
            return path
    raise FusionError("the MLIR bindings are missing: install xtc-mlir-python-bindings")


def compiler_libraries() -> list[Path]:
    """That of MLIR, and that of LLVM, which comes from another package."""
    spec = find_spec("llvm")
    folders = (spec and spec.submodule_search_locations) or ()
    return [mlir_library(), *(path for each in folders if (path := Path(each, "lib", f"libLLVM.{_SUFFIX}")).exists())]


def open_libraries() -> None:
    """Load MLIR and LLVM, which takes 25 ms and 70 MB. `ctypes.CDLL` would keep the GIL, and bind every symbol."""
    if dlopen := getattr(ctypes.CDLL(None), "dlopen", None):  # an old glibc has it in a library of its own
        dlopen(os.fsencode(mlir_library()), os.RTLD_LAZY)


def probe_cpu() -> HostCpu:
    open_libraries()
    library = ctypes.CDLL(str(mlir_library()))

    def ask(question: str) -> str:
        return ctypes.CFUNCTYPE(ctypes.c_char_p)((f"LLVMGet{question}", library))().decode()

    features = frozenset(word[1:] for word in ask("HostCPUFeatures").split(",") if word.startswith("+"))
    return HostCpu(ask("DefaultTargetTriple"), ask("HostCPUName"), features, _cache_sizes())


def cpu_identity() -> tuple[object, ...] | None:
    """What differs between two machines on which `probe_cpu` differs, or None where the system does not say.

    An emulator may show the real CPU's /proc, so the features that NumPy read from the CPU itself are part of it.
    """
    try:
        with open("/proc/cpuinfo") as file:
            first = [line for line in takewhile(str.strip, file) if not line.startswith(_VARYING)]
    except OSError:
        return None
    return os.uname().machine, first, _multiarray_umath.__cpu_features__, _cache_sizes()


@cache
def _cache_sizes() -> dict[int, int]:
    """The bytes of data cache at each level that the system reports."""
    sizes = {}
    if sys.platform == "darwin":
        for level, key in ((1, b"hw.l1dcachesize"), (2, b"hw.l2cachesize"), (3, b"hw.l3cachesize")):
            size, length = ctypes.c_uint64(), ctypes.c_size_t(8)
            ctypes.CDLL(None).sysctlbyname(key, ctypes.byref(size), ctypes.byref(length), None, ctypes.c_size_t(0))
            sizes[level] = size.value
    for folder in Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"):
        try:
            kind, number, text = ((folder / name).read_text().strip() for name in ("type", "level", "size"))
            if kind != "Instruction":
                sizes[int(number)] = int(text[:-1]) << {"K": 10, "M": 20}[text[-1:]]
        except (OSError, ValueError, KeyError):
            continue
    return {level: size for level, size in sizes.items() if size}
