"""The whole way from kernels and their driver in MLIR to a loaded library."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from mlir import ir

from emitters.cpu.passes.pool_calls import FORK_JOIN
from emitters.ir.target import Config
from fusion.runtime.library import ObjectCode
from fusion.toolchain import lowering
from fusion.toolchain.batching import Batch, Symbols, make_batches
from fusion.toolchain.codegen import Effort, LlvmModule
from fusion.toolchain.pieces import Piece, Pieces

_MAX_COMPILE_THREADS = 8  # an estimate: Python and MLIR, on one thread, cannot feed more


def compile_objects(
    modules: Iterable[ir.Module],
    config: Config,
    instrument: Callable[[ir.Module], None] | None = None,
    cache_dir: Path | None = None,
) -> ObjectCode:
    """Compile modules that share one context, for any CPU target. They are consumed.

    Given an iterator, LLVM works on the first modules while the rest are still being emitted. It must then yield the
    kernels to inline and their callers next to each other. A sequence may be in any order. `instrument` may edit each
    batch once it is in the LLVM dialect. What `cache_dir` holds of the modules is not compiled again.
    """
    if isinstance(modules, Sequence):
        modules = _callers_last(modules)
    modules = iter(modules)
    first = next(modules, None)
    if first is None:
        return ObjectCode((), ())
    pieces, exports = Pieces(cache_dir, config), list[str]()
    jobs: list[tuple[Sequence[str], set[str], bool, Future[bytes]]] = []
    workers = ThreadPoolExecutor(min(config.threads, _MAX_COMPILE_THREADS), "fusion-compile")
    try:
        with first.context, ir.Location.unknown():
            for batch in make_batches(chain([first], modules), pieces, exports):
                calls_pool = _lower(batch, config, "weak_odr")
                if instrument:
                    instrument(batch.module)
                    lowering.verify(batch.module, "after instrumenting")
                job = _start(workers, LlvmModule(batch.module, config.target, batch.effort), batch.is_last)
                jobs.append((batch.pieces, batch.declared, calls_pool, job))
        for names, declared, calls_pool, job in jobs:
            shared = (image for name in sorted(declared & pieces.found.keys()) for image in pieces.found[name].objects)
            pieces.keep(names, Piece(tuple(dict.fromkeys((job.result(), *shared))), calls_pool))
    finally:
        workers.shutdown(cancel_futures=True)
    imports = (FORK_JOIN,) if any(piece.calls_pool for piece in pieces.found.values()) else ()
    return ObjectCode(pieces.objects(), tuple(exports), imports)


LLVM_STAGES = ("llvm-unoptimized", "llvm", "asm", "object")


def stages(modules: Iterable[ir.Module], config: Config, with_mlir: bool = True) -> Iterator[tuple[str, str | bytes]]:
    """Compile modules as one, and give the name and the text of each stage as it is reached. They are consumed.

    The stages are `emitted`, the name of each MLIR pass, `llvm-unoptimized`, `llvm`, `asm`, and `object` as bytes.
    Until it is lowered, a driver calls with pointers what is defined on memrefs. So several modules stay apart in the
    MLIR stages, nested in one.
    """
    modules = list(modules)
    copies: dict[str, list[ir.Operation]] = {}

    def keep(name: str, module: ir.Module) -> None:
        copies.setdefault(name, []).append(module.operation.clone(ip=False))

    with modules[0].context, ir.Location.unknown():
        for module in modules:
            lowering.verify(module, "as emitted")
            if with_mlir:
                keep("emitted", copy := ir.Module.parse(_text(module.operation)))
                lowering.lower(copy, config, keep)
        texts = [(name, _nested_text(parts)) for name, parts in copies.items()]
        batch = Batch([Symbols.of(module) for module in modules])
        _lower(batch, config)
        translated = LlvmModule(batch.module, config.target, batch.effort)
    yield from texts
    yield "llvm-unoptimized", translated.text()
    translated.optimize()
    yield "llvm", translated.text()
    yield "asm", translated.assembly()
    yield "object", translated.object_file()


def verified_text(modules: Sequence[ir.Module], then: Callable[[ir.Module], object] | None = None) -> str:
    """Kernels of the current context as one text, after `then` has changed each. They are consumed."""
    for module in modules:
        lowering.verify(module, "as emitted")
        if then:
            then(module)
    return _nested_text([module.operation.clone(ip=False) for module in modules])


def _nested_text(modules: Sequence[ir.Operation]) -> str:
    if len(modules) == 1:
        return _text(modules[0])
    outer = ir.Module.create()
    for module in modules:
        outer.body.append(module)
    return _text(outer.operation)


def _text(module: ir.Operation) -> str:
    """With locations, if a kernel was emitted with any."""
    parts = [view.operation for view in module.regions[0].blocks[0].operations]
    parts += [view.operation for part in parts if part.name == "builtin.module" for view in part.regions[0].blocks[0]]
    return module.get_asm(enable_debug_info=any(part.location.is_a_name() for part in parts))


def _callers_last(modules: Sequence[ir.Module]) -> list[ir.Module]:
    return sorted(modules, key=lambda module: Symbols.of(module).joins_callers)


def _lower(batch: Batch, config: Config, linkage: str = "external") -> bool:
    if batch.effort is Effort.NORMAL:
        lowering.keep_outer_loops_rolled(batch.module)
    lowering.lower(batch.module, config)
    lowering.set_function_attributes(batch.module, config.target, set(batch.exports), batch.inlined, linkage)
    lowering.verify(batch.module, "after lowering")
    return FORK_JOIN in ir.SymbolTable(batch.module.operation)


def _start(workers: ThreadPoolExecutor, module: LlvmModule, is_last: bool) -> Future[bytes]:
    def generate() -> bytes:
        try:
            module.optimize()
            return module.object_file()
        finally:
            module.close()

    # After the last batch this thread would only wait, and executors refuse work once Python has begun to exit.
    if not is_last and threading.main_thread().is_alive():
        return workers.submit(generate)
    job: Future[bytes] = Future()
    job.set_result(generate())
    return job
