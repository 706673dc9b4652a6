"""The compilers that are timed. Each runs in a process of its own, since XLA reads its flags only once."""

from __future__ import annotations

import importlib.util
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import jax
import numpy as np

from suite.case import Case
from suite.kernels import KERNELS
from suite.loops import LOOPS
from suite.programs import PROGRAMS

CASES = {case.name: case for case in (*KERNELS, *PROGRAMS, *LOOPS)}
OURS, BASELINE = "fusion", "xla"
_ANSWER_SECONDS, _EXIT_SECONDS = 300, 5

# A call that waits for its results, how one of them becomes an array, and the seconds that compiling took.
Compiled = tuple[Callable[[], Any], Callable[[Any], np.ndarray], float]


class PeerError(Exception):
    """A peer cannot compile or run a case."""


def _on_jax(backend: str, case: Case) -> Compiled:
    jax.config.update("jax_enable_x64", case.is_double)
    device = jax.devices(backend)[0]
    jax.jit(jax.lax.exp)(jax.device_put(np.ones(3, np.float32), device))  # start-up is not compile time
    lowered, arguments = case.lower(device), jax.device_put(case.arguments(), device)
    start = time.perf_counter()
    compiled = lowered.compile()
    return lambda: jax.block_until_ready(compiled(*arguments)), np.asarray, time.perf_counter() - start


def _on_iree(case: Case) -> Compiled:
    from iree import compiler, runtime

    flags = ["--iree-llvmcpu-target-cpu=host", "--iree-opt-level=O3", "--iree-input-demote-f64-to-f32=false"]
    text, start = case.lower().as_text(), time.perf_counter()
    code = compiler.compile_str(text, target_backends=["llvm-cpu"], input_type="stablehlo", extra_args=flags)
    seconds = time.perf_counter() - start
    config = runtime.Config("local-task")
    main = runtime.load_vm_module(runtime.VmModule.copy_buffer(config.vm_instance, code), config)["main"]
    arguments = [runtime.asdevicearray(config.device, array) for array in case.arguments()]
    return lambda: main(*arguments), lambda result: np.array(result.to_host()), seconds


def _on_inductor(case: Case) -> Compiled:
    import torch

    def tensor(array: np.ndarray) -> Any:
        is_bf16 = array.dtype.name == "bfloat16"
        return torch.from_numpy(array.astype(np.float32)).bfloat16() if is_bf16 else torch.from_numpy(array)

    assert case.in_torch
    torch.set_grad_enabled(False)
    torch.compiler.reset()
    arguments, start = [tensor(array) for array in case.arguments()], time.perf_counter()
    compiled = torch.compile(partial(case.in_torch, torch), dynamic=False)
    compiled(*arguments)
    return lambda: compiled(*arguments), lambda result: result.double().numpy(), time.perf_counter() - start


@dataclass(frozen=True)
class Peer:
    """`needs` are the modules that must be installed. The environment turns off any disk cache of compiled code."""

    title: str
    compile: Callable[[Case], Compiled]
    environment: dict[str, str] = field(default_factory=dict)
    needs: tuple[str, ...] = ()

    def is_installed(self) -> bool:
        try:
            return all(importlib.util.find_spec(module) for module in self.needs)
        except ModuleNotFoundError:
            return False

    def takes(self, case: Case) -> bool:
        return "torch" not in self.needs or case.in_torch is not None


_TUNED = "--xla_cpu_prefer_vector_width=512 --xla_cpu_experimental_ynn_fusion_type="
PEERS = {
    OURS: Peer("hlo-fusion", partial(_on_jax, "fusion"), {"FUSION_CACHE_DIR": "off", "FUSION_FALLBACK": "error"}),
    BASELINE: Peer("XLA", partial(_on_jax, "cpu")),
    "xla-tuned": Peer("XLA tuned", partial(_on_jax, "cpu"), {"XLA_FLAGS": _TUNED}),
    "iree": Peer("IREE", _on_iree, needs=("iree.compiler", "iree.runtime")),
    "inductor": Peer("Inductor", _on_inductor, {"TORCHINDUCTOR_FORCE_DISABLE_CACHES": "1"}, ("torch",)),
}


class Worker:
    """A peer's process. One that crashes or hangs fails its case, and starts again for the next."""

    def __init__(self, name: str) -> None:
        self.name = name
        self._process: Any = None

    def prepare(self, case: Case) -> tuple[list[np.ndarray], float]:
        """Compile a case and run it once. This gives its results and the seconds that compiling took."""
        if self._process is None:
            context = multiprocessing.get_context("spawn")
            self._pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(self.name, theirs), daemon=True)
            self._process.start()
            theirs.close()
        return self._ask(case.name)

    def turn(self, seconds: float) -> float:
        """The median seconds of the prepared case's calls, over at least `seconds` and three calls."""
        return self._ask(seconds)

    def close(self) -> None:
        if self._process is not None:
            self._pipe.close()
            self._process.join(_EXIT_SECONDS)
            self._process.kill()
            self._process.join()
            self._process = None

    def _ask(self, request: str | float) -> Any:
        try:
            self._pipe.send(request)
            if not self._pipe.poll(_ANSWER_SECONDS):
                raise TimeoutError
            answer = self._pipe.recv()
        except (EOFError, OSError) as error:
            self.close()
            hung = isinstance(error, TimeoutError)
            raise PeerError(f"no answer in {_ANSWER_SECONDS} s" if hung else "its process crashed") from None
        if isinstance(answer, PeerError):
            raise answer
        return answer


def _serve(name: str, pipe: Connection) -> None:
    os.environ.update(PEERS[name].environment)
    jax.config.update("jax_enable_compilation_cache", False)
    while True:
        try:
            request = pipe.recv()
        except EOFError:
            return
        try:
            if isinstance(request, str):
                call, to_array, seconds = PEERS[name].compile(CASES[request])
                results = call()
                pipe.send(([*map(to_array, results if isinstance(results, list | tuple) else [results])], seconds))
            else:
                pipe.send(_median_seconds(call, request))
        except Exception as error:
            pipe.send(PeerError(f"{type(error).__name__}: {' '.join(str(error).split())[:160]}"))


def _median_seconds(call: Callable[[], Any], budget: float) -> float:
    times, end = list[float](), time.perf_counter() + budget
    while len(times) < 3 or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)
