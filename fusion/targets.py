"""From the `target` and `arch` options to a `Target`, and whether this machine can run one."""

from __future__ import annotations

import ctypes
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache
from pathlib import Path

from emitters.ir.target import Target
from fusion.cache import cached
from fusion.host import HostCpu, cpu_identity, probe_cpu
from hlo.errors import FusionError

GPU_TARGET_NAMES = ("cuda", "rocm", "vulkan")
TARGET_NAMES = ("host", "avx512", "avx2", "amx", "neon", *GPU_TARGET_NAMES)

REQUEST_AMX = 158, 0x1023, 18  # the system call arch_prctl(ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA)


def _adding(features: frozenset[str], names: str) -> frozenset[str]:
    return features | frozenset(names.split())


_SSE4 = _adding(frozenset(), "64bit cmov cx8 cx16 fxsr mmx popcnt sahf sse sse2 sse3 ssse3 sse4.1 sse4.2")
_AVX2 = _adding(_SSE4, "avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave")
_AVX512 = _adding(_AVX2, "avx512f avx512bw avx512cd avx512dq avx512vl")
_ICELAKE = _adding(_AVX512, "avx512vnni avx512vbmi avx512vbmi2 avx512bitalg avx512ifma avx512vpopcntdq gfni")
_ZEN4 = _adding(_ICELAKE, "avx512bf16")
_AMX = _adding(_ZEN4, "avx512fp16 avxvnni amx-tile amx-bf16 amx-int8")
_NEON = _adding(frozenset(), "fp-armv8 neon")
_NEOVERSE = _adding(_NEON, "lse dotprod fullfp16")

# For each target, its chips with their features and L1, L2 and L3 sizes in KiB. The first is the oldest supported.
_CHIPS: dict[str, dict[str, tuple[frozenset[str], int, int, int]]] = {
    "avx2": {
        "haswell": (_AVX2, 32, 256, 8192),
        "x86-64-v3": (_AVX2, 32, 256, 8192),
        "broadwell": (_AVX2, 32, 256, 8192),
        "skylake": (_AVX2, 32, 256, 8192),
        "alderlake": (_adding(_AVX2, "avxvnni gfni"), 48, 1280, 24576),
        "arrowlake": (_adding(_AVX2, "avxvnni avxneconvert gfni"), 48, 3072, 24576),
        "sierraforest": (_adding(_AVX2, "avxvnni avxneconvert gfni"), 32, 1024, 32768),
        "znver1": (_AVX2, 32, 512, 8192),
        "znver2": (_AVX2, 32, 512, 16384),
        "znver3": (_AVX2, 32, 512, 32768),
    },
    "avx512": {
        "skylake-avx512": (_AVX512, 32, 1024, 16384),
        "x86-64-v4": (_AVX512, 32, 1024, 16384),
        "cascadelake": (_adding(_AVX512, "avx512vnni"), 32, 1024, 16384),
        "cooperlake": (_adding(_AVX512, "avx512vnni avx512bf16"), 32, 1024, 16384),
        "icelake-server": (_ICELAKE, 48, 1280, 32768),
        "sapphirerapids": (_adding(_ZEN4, "avx512fp16 avxvnni"), 48, 2048, 32768),
        "znver4": (_ZEN4, 32, 1024, 32768),
        "znver5": (_adding(_ZEN4, "avxvnni"), 48, 1024, 32768),
    },
    "amx": {
        "sapphirerapids": (_AMX, 48, 2048, 32768),
        "emeraldrapids": (_AMX, 48, 2048, 32768),
        "graniterapids": (_adding(_AMX, "amx-fp16"), 48, 2048, 32768),
    },
    "neon": {
        "generic": (_NEON, 32, 512, 8192),
        "cortex-a72": (_NEON, 32, 512, 2048),
        "neoverse-n1": (_NEOVERSE, 64, 1024, 32768),
        "neoverse-n2": (_adding(_NEOVERSE, "bf16 i8mm"), 64, 1024, 32768),
        "neoverse-v1": (_adding(_NEOVERSE, "bf16 i8mm"), 64, 1024, 32768),
        "neoverse-v2": (_adding(_NEOVERSE, "bf16 i8mm"), 64, 2048, 32768),
        "apple-m1": (_NEOVERSE, 128, 3072, 8192),
        "apple-m2": (_adding(_NEOVERSE, "bf16 i8mm"), 128, 4096, 8192),
    },
}

# A target on a newer chip leaves out the features with these prefixes.
_BEYOND = {"avx2": ("avx512", "avx10", "amx"), "avx512": ("amx",), "amx": (), "neon": ("sve", "sme")}


@cache
def resolve_target(name: str = "host", arch: str | None = None) -> Target:
    """The chip `arch` within a target. The default is the one present, or else the oldest supported."""
    if name in GPU_TARGET_NAMES:
        from fusion.devices.chips import resolve_gpu

        return resolve_gpu(name, arch)
    if name not in TARGET_NAMES:
        raise FusionError(f"unknown target {name!r}: the targets are {', '.join(TARGET_NAMES)}")
    host = _host()
    if name == "host":
        if arch in (None, host.cpu):
            return host
        chips = {chip: family for family in reversed(_CHIPS) for chip in _CHIPS[family]}
        if arch not in chips:
            raise FusionError(f"unknown arch {arch!r}: the chips are {', '.join(sorted(chips))}")
        return resolve_target(chips[arch], arch)
    oldest = next(iter(_CHIPS[name]))
    if arch in (None, host.cpu) and _CHIPS[name][oldest][0] <= host.features:
        features = frozenset(feature for feature in host.features if not feature.startswith(_BEYOND[name]))
        return _target(name, host.triple, host.cpu, features, (host.l1_bytes, host.l2_bytes, host.l3_bytes))
    if arch is not None and arch not in _CHIPS[name]:
        raise FusionError(f"unknown arch {arch!r} for target {name}: its chips are {', '.join(_CHIPS[name])}")
    features, *kibibytes = _CHIPS[name][arch or oldest]
    native = is_x86(host) != (name == "neon")
    triple = host.triple if native else f"{'aarch64' if name == 'neon' else 'x86_64'}-unknown-linux-gnu"
    return _target(name, triple, arch or oldest, features, tuple(size << 10 for size in kibibytes))


def check_runnable(target: Target) -> None:
    """Raise unless this machine has every instruction that code for `target` may use."""
    host = _host()
    problem = ""
    if target.triple != host.triple:
        problem = f"it is {host.triple}, not {target.triple}"
    elif missing := sorted(target.features - host.features):
        problem = f"it lacks {', '.join(missing)}"
    elif target.name == "amx" and not _request_amx():
        problem = "the operating system does not grant AMX's tile registers"
    if problem:
        raise FusionError(f"code for {target.name} ({target.cpu}) cannot run on this machine ({host.cpu}): {problem}")


def is_x86(target: Target) -> bool:
    return target.triple.startswith("x86_64")


def _target(name: str, triple: str, cpu: str, features: frozenset[str], caches: tuple[int, ...]) -> Target:
    if features >= _AVX512:
        vector_bytes, registers = 64, 32
    elif triple.startswith("x86_64"):
        vector_bytes, registers = 32 if "avx2" in features else 16, 16
    else:
        vector_bytes, registers = 16, 32
    return Target(name, triple, cpu, features, vector_bytes, registers, *caches)


_remembered: list[HostCpu] = []


def remember_host(cache_dir: Path | None, probe: Callable[[], HostCpu] = probe_cpu) -> None:
    """Learn what this machine is through the cache, so that resolving a target need not load LLVM."""
    if not _remembered:
        identity = cpu_identity()
        _remembered.append(cached(cache_dir if identity else None, lambda: ("host", identity), probe))


@cache
def _host() -> Target:
    triple, cpu, features, sizes = _remembered[0] if _remembered else probe_cpu()
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise FusionError(f"this machine is {triple}, and only x86-64 and 64-bit Arm are supported")
    if not triple.startswith("x86_64"):  # LLVM cannot list the features of some Arm systems
        features |= _NEOVERSE if "apple" in triple else _CHIPS["neon"].get(cpu, (_NEON,))[0]
    target = _target("host", triple, cpu, features, ())
    return replace(
        target,
        l1_bytes=sizes.get(1, target.l1_bytes),
        l2_bytes=sizes.get(2, target.l2_bytes),
        l3_bytes=sizes.get(3, max(sizes.get(2, 0), target.l3_bytes)),
    )


def _request_amx() -> bool:
    """Linux kills a process that touches a tile register without asking first."""
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*REQUEST_AMX) == 0
