"""Compiling graphs under a `Setup`, and running them between guard pages."""

from __future__ import annotations

import ctypes
import mmap
import random
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from typing import Any
from unittest import mock

import numpy as np

from emitters.ir.target import Config, Target
from fusion import compiler
from fusion.backends import backend_for
from fusion.checking.export import to_stablehlo
from fusion.gpu.loops import rates
from fusion.options import Options
from fusion.planning.planned import Planned
from fusion.planning.planner import plan_module
from fusion.runtime import native
from fusion.runtime.executable import Executable
from fusion.targets import GPU_TARGET_NAMES
from hlo import ops
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, Module, copied, post_order
from hlo.passes.pipeline import optimize
from hlo.verify import verify
from indexing.interning import keeping_expressions
from tools.differential.expanded import imported, with_expansions
from tools.differential.model import Model, Value, difference

_LIBC = ctypes.CDLL(None)
OTHER_TARGETS = ("avx512", "neon", "amx")  # compiled, and not run
_UNWRITTEN = 0xA5
_THREADED_ELEMENTS = 2000  # an estimate of the smallest array whose kernel may have several work groups


class MismatchError(Exception):
    """The compiled code did not do what the model says."""


class GpuRefusalError(Exception):
    """A GPU target declined a graph by naming an op."""


class _MaskingTarget(Target):
    @property
    def has_mask_registers(self) -> bool:
        return True


@dataclass(frozen=True)
class Setup:
    """The options, and what else a run may vary.

    `vector_bytes`, `masks` and `small_caches` give the schedules of other chips in the instructions of this one.
    `other_threads` is a second thread count, which must give the same bits. `also_for` is a target to compile for
    without running. With `donate`, results take the buffers of inputs. With `as_text`, the graph goes through StableHLO
    and the importer, which costs it its fusions and layouts. With `cooperative`, a coupled loop on CUDA takes the
    whole grid however small it is.
    """

    target: str = "host"
    variant: str = "auto"
    threads: int = 1
    strict_ieee: bool = False
    disable: str = ""
    poison_dma: bool = False
    vector_bytes: int = 0
    masks: bool = False
    small_caches: bool = False
    donate: bool = False
    as_text: bool = False
    other_threads: int = 0
    also_for: str = ""
    cooperative: bool = False

    @staticmethod
    def draw(rng: random.Random) -> Setup:
        host = Options().config().target
        vector_bytes = rng.choice((0, 0, 0, 0, 64, 64, 64, 16))
        return Setup(
            target="avx2" if "avx2" in host.features and rng.random() < 0.2 else "host",
            variant=rng.choice(("auto",) * 8 + ("scalar", "vector", "threads", "double_buffer", "double_buffer")),
            threads=rng.choice((1, 2, 2, 3, 7)),
            strict_ieee=rng.random() < 0.3,
            disable=rng.choice(("",) * 12 + ("tiled", "nanokernel", "concatenate", "dynamic_update_slice", "iterate")),
            poison_dma=rng.random() < 0.5,
            vector_bytes=vector_bytes,
            masks=vector_bytes == 64 and rng.random() < 0.7,
            small_caches=rng.random() < 0.3,
            donate=rng.random() < 0.2,
            as_text=rng.random() < 0.15,
            other_threads=rng.choice((0, 0, 0, 0, 1, 5)),
            also_for=rng.choice(("",) * 33 + OTHER_TARGETS),
        )

    def options(self) -> Options:
        names = "target", "variant", "threads", "strict_ieee", "disable", "poison_dma"
        return Options(cache_dir=None, **{name: getattr(self, name) for name in names})

    def config(self) -> Config:
        config = self.options().config()
        if not backend_for(config).runs_on_host:
            return config
        fields: dict[str, Any] = dict(vars(config.target))
        if self.vector_bytes:
            fields |= {"vector_bytes": self.vector_bytes, "vector_registers": 32}
        if self.small_caches:
            fields |= {"l1_bytes": 4 << 10, "l2_bytes": 64 << 10, "l3_bytes": 256 << 10}
        return replace(config, target=(_MaskingTarget if self.masks else Target)(**fields))


def computation_of(results: Sequence[Instruction]) -> tuple[Computation, list[Instruction]]:
    """The computation of these results, and the input that each of its parameters stands for."""
    inputs = [op for op in post_order(results) if op.opcode == "parameter"]
    new = {op: ops.parameter(number, op.shape) for number, op in enumerate(inputs)}
    return Computation("main", tuple(new.values()), copied(results, new)), inputs


@keeping_expressions()
def check(results: Sequence[Instruction], setup: Setup, model: Model | None = None) -> list[str]:
    """Raise unless the compiled graph gives what the model allows. Returns each kernel's emitter and loop's form."""
    model = model or Model(setup.strict_ieee)
    expected = [model(result) for result in results]
    computation, inputs = computation_of(results)
    computation = with_expansions(computation)
    verify(computation)
    arrays = [model(op).array for op in inputs]
    donated = _donations(computation) if setup.donate else {}
    module = _through_text(computation) if setup.as_text else Module("main", computation)
    optimized = optimize(module, setup.strict_ieee)

    def compiled(setup: Setup) -> Executable:
        config = setup.config()
        planned = Planned.of(module, plan_module(optimized, backend := backend_for(config)), backend, donated)
        return compiler.load(planned, setup.options())

    if setup.target in GPU_TARGET_NAMES:
        with mock.patch.multiple(rates, GROUP_STEP=1, GRID_STEP=0) if setup.cooperative else nullcontext():
            return _check_on_gpu(lambda: compiled(setup), arrays, expected)
    executable = compiled(setup)
    first = _run(executable, arrays, expected, donated, at_end=True)
    for number, (got, value) in enumerate(zip(first, expected, strict=True)):
        if wrong := difference(got, value):
            raise MismatchError(f"result {number}: {wrong}")
    # The second call finds the arena as the first one left it.
    again = [executable]
    may_vary = any(value.error is not None for value in expected)  # otherwise the model has fixed every bit
    large = any(op.shape.size >= _THREADED_ELEMENTS for op in post_order(results))
    if setup.other_threads not in (0, setup.threads) and may_vary and large:
        again.append(compiled(replace(setup, threads=setup.other_threads)))
    for other in again:
        for number, got in enumerate(_run(other, arrays, expected, donated, at_end=False)):
            if wrong := difference(got, Value(first[number])):
                raise MismatchError(f"result {number} changes in a call on {other.options.threads} threads: {wrong}")
    if setup.also_for:
        compiled(replace(setup, target=setup.also_for, vector_bytes=0, masks=False))
    return [*(kernel.emitter for kernel in executable.kernels), *_loop_forms(executable)]


def _loop_forms(executable: Executable) -> list[str]:
    kinds = {
        "tiled in time": "time tiles",
        "one sweep": "sweeps",
        "until their own": "tiles that stop",
        "all trips": "tiles",
        "in parallel": "parallel trips",
        "first": "peeled",
    }
    found = (
        next((kind for text, kind in kinds.items() if text in loop.form), "in turn")
        for loop in executable.artifact.loops
    )
    return [f"loops ({kind})" for kind in found]


def _check_on_gpu(compiled: Callable[[], Executable], arrays: list[np.ndarray], expected: list[Value]) -> list[str]:
    """Three calls, so that runs of launches are made one by one, recorded and replayed."""
    try:
        executable = compiled()
    except UnsupportedError as error:
        if error.instruction is None:
            raise
        raise GpuRefusalError(error.instruction.opcode) from None
    for _ in range(3 if getattr(executable.artifact, "replay_keys", ()) else 1):
        for number, (got, value) in enumerate(zip(executable(*arrays), expected, strict=True)):
            if wrong := difference(got, value):
                raise MismatchError(f"result {number}: {wrong}")
    places = (loop.form.rpartition("; ")[2] for loop in executable.artifact.loops)
    return [*(kernel.emitter for kernel in executable.kernels), *(f"loops ({place})" for place in places)]


def _through_text(computation: Computation) -> Module:
    try:
        text = to_stablehlo(computation)
    except UnsupportedError:  # StableHLO has no top-k of the smallest
        return Module("main", computation)
    return imported(text)


def _donations(computation: Computation) -> dict[int, int]:
    free, donated = list(computation.parameters), {}
    for number, root in enumerate(computation.roots):
        if given := next((p for p in free if (p.dtype, p.dims) == (root.dtype, root.dims)), None):
            donated[number] = given["number"]
            free.remove(given)
    return donated


def _run(
    executable: Executable, arrays: list[np.ndarray], like: list[Value], donated: dict[int, int], at_end: bool
) -> list[np.ndarray]:
    arguments = [_guarded(array, at_end) for array in arrays]
    for argument, array in zip(arguments, arrays, strict=True):
        argument[...] = array
    results = [arguments[donated[n]] if n in donated else _guarded(v.array, at_end) for n, v in enumerate(like)]
    table = (ctypes.c_void_p * (len(arguments) + len(results)))(*(array.ctypes.data for array in arguments + results))
    handle = executable.handle  # this loads the runtime
    call = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_void_p] * 3)(native.address("fusion_call"))
    if status := call(handle, table, None):
        raise MismatchError(f"the call ended with status {status}")
    for number, (argument, array) in enumerate(zip(arguments, arrays, strict=True)):
        if number not in donated.values() and argument.tobytes() != array.tobytes():
            raise MismatchError(f"input {number} was changed")
    return results


def _guarded(like: np.ndarray, at_end: bool) -> np.ndarray:
    """An array whose first or last byte lies next to a page that faults."""
    size = -(-like.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE), np.uint8)
    memory[mmap.PAGESIZE : mmap.PAGESIZE + size] = _UNWRITTEN
    guard = memory.ctypes.data + (mmap.PAGESIZE + size) * at_end
    if _LIBC.mprotect(ctypes.c_void_p(guard), ctypes.c_size_t(mmap.PAGESIZE), 0):
        raise OSError("mprotect failed")
    return np.ndarray(like.shape, like.dtype, memory, mmap.PAGESIZE + (size - like.nbytes) * at_end)
