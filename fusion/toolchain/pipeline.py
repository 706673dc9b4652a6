"""The whole way from kernels and their driver in MLIR to a loaded library."""

from __future__ import annotations

import io
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import chain

from mlir import ir

from emitters.cpu.passes.pool_calls import FORK_JOIN
from emitters.ir.target import Config
from emitters.values.builder.core import borrowed_context
from fusion.runtime.background import quick_switches
from fusion.runtime.library import ObjectCode
from fusion.toolchain import lowering
from fusion.toolchain.batching import Batch, Symbols, make_batches
from fusion.toolchain.codegen import Effort, LlvmModule
from fusion.toolchain.llvm_api import handle, parse_module, run_mlir
from fusion.toolchain.pieces import Piece, Pieces

_MAX_COMPILE_THREADS = 8  # an estimate: Python, on one thread, cannot feed more

Instrument = Callable[[ir.Module], None]


def compile_objects(
    modules: Iterable[ir.Module],
    config: Config,
    instrument: Instrument | None = None,
    pieces: Pieces | None = None,
    expected: int = 0,
) -> ObjectCode:
    """Compile modules that share one context, for any CPU target. They are consumed.

    Given an iterator, LLVM works on the first modules while the rest are still being emitted. It must then yield the
    kernels to inline and their callers next to each other. A sequence may be in any order. `instrument` may edit each
    batch once it is in the LLVM dialect. What `pieces` finds of the modules is not compiled again. `expected` is
    about how many modules there are.
    """
    if isinstance(modules, Sequence):
        modules = _callers_last(modules)
    modules = iter(modules)
    first = next(modules, None)
    if first is None:
        return ObjectCode((), ())
    pieces, exports = pieces or Pieces(None, config), list[str]()
    jobs: list[tuple[Sequence[str], set[str], bool, Future[bytes]]] = []
    # Between its steps a worker waits for the GIL, so there is one to spare.
    workers = ThreadPoolExecutor(min(config.threads + 1, _MAX_COMPILE_THREADS), "fusion-compile")
    try:
        with first.context, ir.Location.unknown(), quick_switches():
            for batch in make_batches(chain([first], modules), pieces, exports, expected):
                _prepare(batch, config)
                calls_pool = FORK_JOIN in ir.SymbolTable(batch.module.operation)
                job = _start(workers, batch, config, instrument)
                jobs.append((batch.pieces, batch.declared, calls_pool, job))
            for names, declared, calls_pool, job in jobs:
                called = (pieces.found[name] for name in sorted(declared & pieces.found.keys()))
                shared = (image for piece in called for image in piece.objects)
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
        _prepare(batch, config)
        translated = _translate(batch.module, batch, config, "external")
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


def _prepare(batch: Batch, config: Config) -> None:
    if batch.effort is Effort.NORMAL:
        lowering.keep_outer_loops_rolled(batch.module)
    lowering.run_own_passes(batch.module, config)


def _translate(
    module: ir.Module, batch: Batch, config: Config, linkage: str = "weak_odr", instrument: Instrument | None = None
) -> LlvmModule:
    lowering.run_passes(module, lowering.upstream_passes(module, config))
    lowering.set_function_attributes(module, config.target, set(batch.exports), batch.inlined, linkage)
    if instrument:
        instrument(module)
    run_mlir("mlirOperationVerify", module.context, (handle(module.operation),), "invalid MLIR after lowering")
    return LlvmModule(module, config.target, batch.effort)


def _object_file(module: LlvmModule) -> bytes:
    try:
        module.optimize()
        return module.object_file()
    finally:
        module.close()


def _from_bytecode(bytecode: bytes, batch: Batch, config: Config) -> bytes:
    with borrowed_context():
        translated = _translate(parse_module(bytecode), batch, config)
    return _object_file(translated)


def _start(workers: ThreadPoolExecutor, batch: Batch, config: Config, instrument: Instrument | None) -> Future[bytes]:
    # After the last batch this thread would only wait, and executors refuse work once Python has begun to exit.
    if batch.is_last or not threading.main_thread().is_alive():
        job: Future[bytes] = Future()
        job.set_result(_object_file(_translate(batch.module, batch, config, instrument=instrument)))
        return job
    # A driver cannot be read back until it is lowered, since it calls with pointers what is defined on memrefs.
    if instrument or batch.joins_callers:
        return workers.submit(_object_file, _translate(batch.module, batch, config, instrument=instrument))
    bytecode = io.BytesIO()
    batch.module.operation.write_bytecode(bytecode)
    batch.module = None  # only this thread may free it
    return workers.submit(_from_bytecode, bytecode.getvalue(), batch, config)
