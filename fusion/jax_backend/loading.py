"""What JAX's compiler is replaced by. It finds a module in the cache as it arrives, and imports ours only on a miss."""

from __future__ import annotations

import sys
import time
from dataclasses import replace
from typing import Any

import jax

from fusion.cache import Slot
from fusion.fingerprint import digest_of
from fusion.jax_backend.bridge import bridge
from fusion.jax_backend.captured import UNKNOWN, Captured, find_captured
from fusion.jax_backend.private import Request
from fusion.jax_backend.programs import CompiledSegment, key_in_config, random_key
from fusion.jax_backend.starting import probe_and_import, start_compiler
from fusion.options import Options
from fusion.runtime.background import collector_paused, quick_switches
from fusion.targets import GPU_TARGET_NAMES, check_runnable, remember_host, resolve_target
from hlo.errors import FusionError
from hlo.frozen import frozen


@frozen
class Entry:
    """XLA's serialised executable for the rewritten module, the programs that it calls, and what the log says."""

    executable: bytes
    programs: tuple[CompiledSegment, ...]
    log: str


def load_or_compile(request: Request, on_cuda: bool) -> Any:
    start, options = time.perf_counter(), Options.resolve(strict_ieee=request.keeps_subnormals or None)
    remember_host(options.cache_dir, probe_and_import)
    _check_target(options, on_cuda)
    captured = UNKNOWN if on_cuda else find_captured(request.module, may_lift=len(request.devices) == 1)
    # No key covers an outside emitter, a profile names the user's lines, and processes must agree on their keys.
    reusable = not (on_cuda or options.emitters or options.profile or request.spans_processes)
    slot: Slot[Entry] = Slot(
        options.cache_dir if reusable else None,
        lambda: ("jax", captured.digest, request.options_digest, digest_of(options), digest_of(options.config())),
    )
    if (entry := slot.load()) and (executable := _load(entry, request, captured)):
        _log(options, request, entry.log, "loaded from the cache", start)
        return executable

    with collector_paused(), quick_switches():
        if not on_cuda:
            start_compiler()
        from fusion.jax_backend.compiling import compile_request

        outcome = compile_request(request, options, captured, is_cached=bool(slot))
    _log(options, request, outcome.log, "compiled", start)
    if slot and outcome.reusable and (entry := _entry(request, outcome.executable, outcome.programs, outcome.log)):
        slot.store(entry)
    return outcome.executable


def _check_target(options: Options, on_cuda: bool) -> None:
    if options.target in GPU_TARGET_NAMES and options.target != "cuda":
        raise FusionError(f"under JAX the target must be a CPU or cuda, but FUSION_TARGET is {options.target}")
    if (options.target == "cuda") != on_cuda:
        raise FusionError(
            f"the backend was started for {'cuda' if on_cuda else 'a CPU'}, but FUSION_TARGET is now {options.target}: "
            "set it before the backend is first used"
        )
    target = resolve_target(options.target, options.arch)
    if not on_cuda:
        check_runnable(target)


def _entry(request: Request, executable: Any, programs: list[CompiledSegment], log: str) -> Entry | None:
    try:
        data = request.client.serialize_executable(executable)
    except jax.errors.JaxRuntimeError:
        return None
    if not all(key_in_config(program.key) in data for program in programs):
        return None
    bare = (replace(each, artifact=replace(each.artifact, kernels=()), captured=()) for each in programs)
    return Entry(data, tuple(bare), log)


def _load(entry: Entry, request: Request, captured: Captured) -> Any:
    """Each load has keys of its own, since two functions with one module may differ in their callbacks and arrays."""
    data, leases = entry.executable, []
    try:
        for program in entry.programs:
            key = random_key()
            data = data.replace(key_in_config(program.key), key_in_config(key))
            leases.append(bridge().reserve(key))
            replace(program, key=key, captured=captured.arrays).load(request.host_callbacks)
        return request.client.deserialize_executable(data, request.devices, request.options)
    except (FusionError, jax.errors.JaxRuntimeError):  # such as for a handler that this process has not registered
        return None


def _log(options: Options, request: Request, text: str, verb: str, start: float) -> None:
    if options.log:
        first, *rest = text.splitlines()
        took = f"{verb} in {1e3 * (time.perf_counter() - start):.1f} ms"
        print(f"fusion: {request.name}: {first}, {took}", *rest, sep="\n", file=sys.stderr, flush=True)
