"""Square matrix products against XLA:CPU, NumPy's OpenBLAS, libxsmm and the measured FMA peak, in GFLOP/s.

    python benchmarks/gemm.py --sizes 1024 2048 4096 --types f32 bf16 --threads 1 2 --libxsmm PREFIX

PREFIX holds libxsmm 2 (`micromamba create -p PREFIX -c conda-forge libxsmm`, a build for glibc 2.38), and using it
needs a C compiler. libxsmm gets its operands already in blocks, as in the article. The others start from row-major
arrays, and pack inside the timed call. The peers take turns, each figure is a peer's best turn, and every result is
checked.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import jax
import ml_dtypes
import numpy as np

import fusion
from fusion.measuring.roofline import Roofline
from fusion.options import Options, available_cpus
from hlo import dtypes

TYPES = {
    "f32": (np.float32, np.float32),
    "f64": (np.float64, np.float64),
    "bf16": (ml_dtypes.bfloat16, np.float32),
    "f16": (np.float16, np.float32),
    "int8": (np.int8, np.int32),
}
PEERS = "fusion", "XLA:CPU", "OpenBLAS", "libxsmm"
_SETTLE = {"OpenBLAS": 0.12}  # seconds that a peer's threads go on spinning
_XSMM_BLOCKS = 32, 64

# Its name, a call, and that call's result as a matrix.
Peer = tuple[str, Callable[[], Any], Callable[[Any], np.ndarray]]


def fma_peak(dtype: dtypes.DType, threads: int) -> float:
    """In GFLOP/s."""
    return Roofline(Options.resolve(threads=threads)).peak(dtype) / 1e9


def _seconds(call: Callable[[], Any]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start


def _aligned(array: np.ndarray) -> np.ndarray:
    room = np.empty(array.nbytes + 64, np.uint8)
    result = room[-room.ctypes.data % 64 :][: array.nbytes].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def _libxsmm(library: ctypes.CDLL, a: np.ndarray, b: np.ndarray, result: Any, block: int, threads: int) -> Peer | None:
    size, count, group = len(a), len(a) // block, 2 if a.itemsize == 2 else 1
    blocked_a = _aligned(a.reshape(count, block, count, block).swapaxes(1, 2))
    blocked_b = _aligned(b.reshape(count, block // group, group, count, block).transpose(3, 0, 1, 4, 2))
    c = _aligned(np.zeros((count, count, block, block), result))

    def call() -> int:
        pointers = (ctypes.c_void_p(array.ctypes.data) for array in (blocked_a, blocked_b, c))
        return library.blocked_gemm(*pointers, size, block, 8 * a.itemsize, threads)

    return ("libxsmm", call, lambda _: c.swapaxes(1, 2).reshape(size, size)) if call() else None


def measure(name: str, size: int, threads: int, turns: int, xsmm: ctypes.CDLL | None) -> dict[str, float]:
    dtype, result = TYPES[name]
    random = np.random.default_rng(0)
    a, b = (_aligned(random.integers(-8, 9, (size, size)).astype(dtype)) for _ in range(2))
    lowered = jax.jit(partial(jax.numpy.matmul, preferred_element_type=result)).lower(a, b)
    xla, on_device = lowered.compile(), jax.device_put((a, b))
    peers: list[Peer] = [
        ("fusion", partial(fusion.compile(lowered, threads=threads), a, b), lambda results: results[0]),
        ("XLA:CPU", lambda: xla(*on_device).block_until_ready(), np.asarray),
    ]
    if dtype is result:
        peers.append(("OpenBLAS", partial(np.matmul, a, b), np.asarray))
    if xsmm and name in ("f32", "f64", "bf16"):
        peers += filter(None, (_libxsmm(xsmm, a, b, result, n, threads) for n in _XSMM_BLOCKS if size % n == 0))
    probe = random.integers(-8, 9, size).astype(np.float64)
    expected = np.einsum("ij,j", a.astype(np.float64), np.einsum("ij,j", b.astype(np.float64), probe))
    speeds: dict[str, float] = {}
    for turn in range(turns):
        for peer, call, matrix in peers:
            if not turn and not np.array_equal(np.einsum("ij,j", matrix(call()).astype(np.float64), probe), expected):
                raise SystemExit(f"{peer} is wrong for {name} at {size}")
            seconds = min(_seconds(call) for _ in range(max(1, 3 * 1024**3 // size**3)))
            speeds[peer] = max(speeds.get(peer, 0), 2e-9 * size**3 / seconds)
            time.sleep(_SETTLE.get(peer, 0.01) * (threads > 1))
    return speeds


def _build_libxsmm(prefix: Path) -> ctypes.CDLL:
    source, libraries = Path(__file__).with_name("libxsmm_peer.c"), prefix / "lib"
    with tempfile.TemporaryDirectory() as folder:
        includes = [f"-I{prefix}/include", f"-I{prefix}/include/libxsmm"]
        linking = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lxsmm", "-o", f"{folder}/peer.so"]
        subprocess.run(["cc", "-O2", "-shared", "-fPIC", "-fopenmp", *includes, source, *linking], check=True)
        return ctypes.CDLL(f"{folder}/peer.so")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--sizes", type=int, nargs="+", default=[1024, 2048, 4096])
    parser.add_argument("--types", choices=TYPES, nargs="+", default=["f32", "bf16"])
    parser.add_argument("--threads", type=int, nargs="+", default=sorted({1, available_cpus()}))
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--libxsmm", type=Path, metavar="PREFIX")
    parser.add_argument("--pinned", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.pinned:  # each library sizes its pool at start, from the CPUs that the process may use
        print(f"CPU: {Options.resolve().config().target.cpu}\n")
        print(
            f"| Type | Size | Threads | {' | '.join(PEERS)} | FMA peak |\n|---|{'--:|' * (len(PEERS) + 3)}", flush=True
        )
        cpus = sorted(os.sched_getaffinity(0))
        for threads in options.threads:
            os.sched_setaffinity(0, cpus[:threads])
            environment = {name: value for name, value in os.environ.items() if name != "OPENBLAS_CORETYPE"}
            environment |= {"OPENBLAS_NUM_THREADS": str(threads), "JAX_ENABLE_X64": "1", "JAX_PLATFORMS": "cpu"}
            subprocess.run([sys.executable, *sys.argv, "--pinned", str(threads)], env=environment, check=True)
        return
    xsmm = _build_libxsmm(options.libxsmm) if options.libxsmm else None
    for name in options.types:
        peak = fma_peak(dtypes.F64 if name == "f64" else dtypes.F32, options.pinned)
        for size in options.sizes:
            speeds = measure(name, size, options.pinned, options.turns, xsmm)
            cells = [f"{speeds[peer]:.0f}" if peer in speeds else "" for peer in PEERS]
            print(f"| {name} | {size} | {options.pinned} | {' | '.join(cells)} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
