"""The pipeline, from a source to an `Executable`."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder.core import borrowed_context, new_context
from fusion.backends import backend_for
from fusion.cache import cached
from fusion.measuring.costs import program_work
from fusion.native.driver import emit_driver, timed_launches
from fusion.native.loading import load_runtime
from fusion.options import Options
from fusion.planning.buffers import assign_buffers
from fusion.planning.cold import cold_kernels, is_cold_driver
from fusion.planning.kernels import SharedKernel, share_kernels
from fusion.planning.origins import origins
from fusion.planning.planner import plan_module
from fusion.planning.program import Call, Program
from fusion.planning.steps import Block, Launch
from fusion.runtime.abi import MAIN
from fusion.runtime.arrays import argument_shape
from fusion.runtime.artifact import Artifact, KernelSummary, LaunchSummary
from fusion.runtime.background import collector_paused
from fusion.runtime.executable import Executable
from fusion.runtime.polymorphic import PolymorphicExecutable
from fusion.targets import GPU_TARGET_NAMES
from fusion.toolchain import compile_objects, scheduled_text
from fusion.toolchain.lowering import COLD, INLINE
from fusion.toolchain.pieces import anonymous
from fusion.wording import counted
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, Module
from hlo.passes.pipeline import optimize
from hlo.read import DynamicShapeError, read_module
from hlo.read.opaque import site_refusal
from hlo.shape import Shape
from indexing.expr import keeping_expressions


class Stopwatch:
    """The seconds that each phase of one compile took."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time spent in a phase inside this one counts only for that one."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        inner = sum(self.seconds.values()) - counted
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start - inner

    def each(self, name: str, modules: Iterator[ir.Module]) -> Iterator[ir.Module]:
        """`modules`, with the time that it takes to make them counted as a phase."""
        while True:
            with self.phase(name):
                module = next(modules, None)
            if module is None:
                return
            yield module

    def __str__(self) -> str:
        phases = ", ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in self.seconds.items())
        return f"{sum(self.seconds.values()) * 1e3:.0f} ms ({phases})"


@dataclass(frozen=True, eq=False)
class Planned:
    """Everything that is decided about a module before any MLIR exists. `module` has the signature that callers see."""

    module: Module
    block: Block
    program: Program
    kernels: tuple[SharedKernel, ...]
    config: Config

    @staticmethod
    def of(module: Module, block: Block, config: Config, donated: Mapping[int, int] | None = None) -> Planned:
        program = assign_buffers(block, donated)
        return Planned(module, block, program, share_kernels(program), config)

    def alone(self, kernel: SharedKernel) -> Planned:
        """A program of one kernel, whose parameters are the kernel's inputs."""
        fusion = kernel.plan.fusion
        computation = Computation(kernel.name, fusion.inputs, fusion.outputs)
        return Planned.of(Module(kernel.name, computation), Block(computation, (Launch(kernel.plan),)), self.config)

    def emit_kernel(self, kernel: SharedKernel) -> ir.Module:
        """In the current context."""
        return backend_for(self.config).lower(kernel.plan, kernel.symbol, kernel.alignments).module

    def emit(self, profile: bool = False) -> Iterator[ir.Module]:
        """In the current context: the kernels to inline, the driver, and then the kernels that it calls."""
        yield from (_marked(self.emit_kernel(k), k.symbol, INLINE) for k in self.kernels if k.inline)
        driver, *copies = emit_driver(self.program, self.kernels, self.config, profile)
        yield _marked(driver, MAIN, COLD) if is_cold_driver(self.program) else driver
        yield from copies
        cold = cold_kernels(self.program, self.kernels, self.config.target)
        # Cold kernels come last, since threads wait for the last batch.
        yield from (self.emit_kernel(k) for k in self.kernels if not k.inline and k not in cold)
        yield from (_marked(self.emit_kernel(k), k.symbol, COLD) for k in self.kernels if not k.inline and k in cold)

    def kernel_text(self, *numbers: int) -> str:
        with new_context(), ir.Location.unknown():
            return scheduled_text([self.emit_kernel(self.kernels[number]) for number in numbers], self.config)


def _marked(module: ir.Module, function: str, mark: str) -> ir.Module:
    ir.SymbolTable(module.operation)[function].attributes[mark] = ir.UnitAttr.get()
    return module


@contextmanager
def _compiling() -> Iterator[None]:
    with collector_paused(), keeping_expressions():
        yield


def compile(source: Any, **options: Any) -> Executable | PolymorphicExecutable:
    """Compile StableHLO or HLO: text, bytes, a `pathlib.Path`, a `jax.stages.Lowered` or a `jax.export.Exported`.

    The options are the fields of `Options`. A source with dynamic shapes is compiled when it is called.
    """
    resolved = Options.resolve(**options)
    try:
        return _compile_source(source, resolved)
    except DynamicShapeError:
        shape_of = argument_shape
        if resolved.target == "cuda":
            from fusion.gpu.cuda.dlpack import argument_shape as shape_of
        return PolymorphicExecutable(partial(_compile_source, source, resolved), shape_of)


@_compiling()
def _compile_source(source: Any, options: Options, argument_shapes: Sequence[Shape] | None = None) -> Executable:
    stopwatch = Stopwatch()
    with stopwatch.phase("read"):
        module = read_module(source, argument_shapes)
    return compile_module(module, options, stopwatch=stopwatch)


@_compiling()
def compile_module(
    module: Module,
    options: Options,
    *,
    foreign: bool = False,
    donated: Mapping[int, int] | None = None,
    stopwatch: Stopwatch | None = None,
    cache: bool = True,
) -> Executable:
    """Compile an imported module.

    With `foreign`, each custom call is a site at which the driver calls its host. `donated` maps the number of a result
    to that of the parameter whose buffer it will be. Without `cache`, only its pieces go through the disk cache.
    """
    stopwatch, donated = stopwatch or Stopwatch(), dict(donated or {})

    def inputs() -> tuple[Any, ...]:
        names = " ".join(instruction.name for instruction in module.entry.instructions)  # kernels are named after them
        return module.name, module.entry.key, names, options.config(), foreign, donated

    def make() -> Artifact:
        planned = plan(module, options, donated, stopwatch)
        if not foreign:
            refuse_foreign(planned)
        return build(planned, options, stopwatch)

    with stopwatch.phase("cache"):
        # No key can cover the code that an outside emitter runs, and none has the lines that a profile shows.
        artifact = cached(None if not cache or options.emitters or options.profile else options.cache_dir, inputs, make)
    if options.log:
        _log(artifact, stopwatch)
    # Plans are large and seldom asked for again, so they are made anew instead of kept.
    replanned = lru_cache(lambda: plan(module, options, donated))
    return _executable(artifact, options, lambda number: replanned().kernel_text(number))


def plan(
    module: Module, options: Options, donated: Mapping[int, int] | None = None, stopwatch: Stopwatch | None = None
) -> Planned:
    stopwatch, config = stopwatch or Stopwatch(), options.config()
    with stopwatch.phase("optimize"):
        optimized = optimize(module, strict_ieee=options.strict_ieee)
    with stopwatch.phase("fuse"):
        block = plan_module(optimized, backend_for(config))
    with stopwatch.phase("buffers"):
        return Planned.of(module, block, config, donated)


def refuse_foreign(planned: Planned) -> None:
    if sites := planned.program.foreign_sites:
        others = ", ".join(sorted({site["target"] for site in sites} - {sites[0]["target"]}))
        rest = f". Nor can {others}" if others else ""
        raise UnsupportedError(f"{sites[0]['target']} cannot run here: {site_refusal(sites[0])}{rest}", sites[0])


def load(planned: Planned, options: Options) -> Executable:
    """Compile what is already planned, with only its pieces from the disk cache."""
    return _executable(build(planned, options), options, planned.kernel_text)


def _executable(artifact: Artifact, options: Options, kernel_text: Callable[[int], str]) -> Executable:
    if options.target == "cuda":
        from fusion.gpu.cuda.executable import CudaExecutable

        return CudaExecutable(artifact, options, kernel_text)
    if options.target in GPU_TARGET_NAMES:
        from fusion.gpu.executable import DescribedExecutable

        return DescribedExecutable(artifact, options, kernel_text)
    return Executable(artifact, options, kernel_text, partial(load_runtime, options))


def build(planned: Planned, options: Options, stopwatch: Stopwatch | None = None) -> Artifact:
    stopwatch, program, entry = stopwatch or Stopwatch(), planned.program, planned.module.entry
    if planned.config.target.backend == "gpu":
        from fusion.gpu.executable import build_for_gpu

        with stopwatch.phase("lower"):
            return replace(build_for_gpu(planned), work=program_work(program, planned.kernels))
    kernels = tuple(replace(kernel, symbol=anonymous(number)) for number, kernel in enumerate(planned.kernels))
    with borrowed_context(), stopwatch.phase("lower"):
        modules = stopwatch.each("emit", replace(planned, kernels=kernels).emit(options.profile))
        code = compile_objects(modules, planned.config, cache_dir=options.cache_dir)
    plans = [kernel.plan for kernel in planned.kernels]
    threads = options.threads if planned.config.threaded else 1
    return Artifact(
        name=planned.module.name,
        parameters=tuple(value.shape.with_dims(value.dims) for value in entry.parameters),
        results=tuple(value.shape.with_dims(value.dims) for value in entry.roots),
        code=code,
        constants=program.pool_bytes(),
        arena_bytes=program.arena_bytes,
        scratch_bytes=max((plan.scratch_bytes * min(threads, plan.work.groups) for plan in plans), default=0),
        kernels=tuple(KernelSummary(k.name, k.plan.emitter, k.plan.work) for k in planned.kernels),
        foreign_sites=tuple(map(_detached, program.foreign_sites)),
        work=program_work(program, planned.kernels),
        timed=tuple(_launch_summaries(planned)) if options.profile else (),
    )


def _launch_summaries(planned: Planned) -> Iterator[LaunchSummary]:
    found = origins(planned.block)
    kernels = {call: (number, kernel) for number, kernel in enumerate(planned.kernels) for call in kernel.calls}
    for launch in timed_launches(planned.program):
        if isinstance(launch, Call):
            number, kernel = kernels[launch]
            yield LaunchSummary(number, kernel.name, kernel.plan.emitter, found[launch.plan.fusion].source)
        else:
            site = planned.program.foreign_sites[launch.site]
            yield LaunchSummary(None, site["target"], "foreign", found[site].source)


def _detached(site: Instruction) -> Instruction:
    """A foreign site without the graph behind it, which the disk cache should not hold."""
    return site.replace([Instruction("parameter", operand.shapes) for operand in site.operands])


def _log(artifact: Artifact, stopwatch: Stopwatch) -> None:
    sizes = f"{counted(len(artifact.kernels), 'kernel')}, an arena of {artifact.arena_bytes:,} bytes"
    lines = [f"fusion: compiled {artifact.name} in {stopwatch}: {sizes}"]
    lines += [f"  {kernel.name}: {kernel.emitter}, {kernel.work_dimensions}" for kernel in artifact.kernels]
    print("\n".join(lines), file=sys.stderr)
