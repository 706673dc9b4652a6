"""The pipeline, from a source to an `Executable`."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from fusion.backends import backend_for
from fusion.cache import cached
from fusion.options import Options
from fusion.planning.counts import program_work
from fusion.planning.planned import Planned
from fusion.planning.planner import plan_module
from fusion.runtime.artifact import Artifact
from fusion.runtime.background import collector_paused
from fusion.runtime.executable import Executable
from fusion.runtime.polymorphic import PolymorphicExecutable
from fusion.stopwatch import Stopwatch
from fusion.wording import counted
from hlo.errors import UnsupportedError
from hlo.ir import Module
from hlo.passes.pipeline import optimize
from hlo.read import DynamicShapeError
from hlo.read.opaque import site_refusal
from hlo.shape import Shape
from indexing.interning import keeping_expressions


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
        shape_of = backend_for(resolved.config()).argument_shape
        return PolymorphicExecutable(partial(_compile_source, source, resolved), shape_of)


@_compiling()
def _compile_source(source: Any, options: Options, argument_shapes: Sequence[Shape] | None = None) -> Executable:
    from hlo.read import read_module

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
    return backend_for(options.config()).load(artifact, options, lambda number: replanned().kernel_text(number))


def plan(
    module: Module, options: Options, donated: Mapping[int, int] | None = None, stopwatch: Stopwatch | None = None
) -> Planned:
    stopwatch, backend = stopwatch or Stopwatch(), backend_for(options.config())
    with stopwatch.phase("optimize"):
        optimized = optimize(module, strict_ieee=options.strict_ieee)
    with stopwatch.phase("fuse"):
        block = plan_module(optimized, backend)
    with stopwatch.phase("buffers"):
        return Planned.of(module, block, backend, donated)


def refuse_foreign(planned: Planned) -> None:
    if sites := planned.program.foreign_sites:
        others = ", ".join(sorted({site["target"] for site in sites} - {sites[0]["target"]}))
        rest = f". Nor can {others}" if others else ""
        raise UnsupportedError(f"{sites[0]['target']} cannot run here: {site_refusal(sites[0])}{rest}", sites[0])


def load(planned: Planned, options: Options) -> Executable:
    """Compile what is already planned, with only its pieces from the disk cache."""
    return backend_for(planned.config).load(build(planned, options), options, planned.kernel_text)


def build(planned: Planned, options: Options, stopwatch: Stopwatch | None = None) -> Artifact:
    backend = backend_for(planned.config)
    artifact = backend.generate(planned, options, stopwatch or Stopwatch())
    return replace(artifact, loops=backend.loops(planned), work=program_work(planned.program, planned.kernels))


def _log(artifact: Artifact, stopwatch: Stopwatch) -> None:
    sizes = f"{counted(len(artifact.kernels), 'kernel')}, an arena of {artifact.arena_bytes:,} bytes"
    lines = [f"fusion: compiled {artifact.name} in {stopwatch}: {sizes}"]
    lines += [f"  {kernel.name}: {kernel.emitter}, {kernel.work_dimensions}" for kernel in artifact.kernels]
    lines += [f"  {loop}" for loop in artifact.loops]
    print("\n".join(lines), file=sys.stderr)
