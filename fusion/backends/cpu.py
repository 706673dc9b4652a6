"""The CPU backend: its rewrites, and how a planned module becomes code in this process."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from mlir import ir

from emitters.cpu.backend import CpuBackend
from emitters.model.overlap import predicted_cycles
from emitters.values.builder.core import borrowed_context, new_context
from fusion import toolchain
from fusion.backends.base import CompilingBackend, Stage
from fusion.native.driver import timed_launches
from fusion.native.loading import load_runtime
from fusion.native.modules import emit_program
from fusion.options import Options
from fusion.planning.claims import isolate_claimed
from fusion.planning.kernels import SharedKernel
from fusion.planning.layouts import transpose_narrow_carries
from fusion.planning.origins import origins
from fusion.planning.planned import Planned
from fusion.planning.prepare import own_fills, split_long_reductions
from fusion.planning.products import prepare_products
from fusion.planning.program import Call
from fusion.planning.scans import split_long_scans
from fusion.planning.selections import form_ranks, split_long_selections
from fusion.planning.steps import Block
from fusion.planning.teams import with_team_or_alone
from fusion.planning.transforms import interleave_transforms
from fusion.planning.wide_updates import select_wide_updates
from fusion.runtime.artifact import Artifact, KernelSummary, LaunchSummary
from fusion.runtime.executable import Executable
from fusion.stopwatch import Stopwatch
from fusion.toolchain import compile_objects, lowering, verified_text
from fusion.toolchain.pieces import Pieces, anonymous
from fusion.toolchain.pipeline import LLVM_STAGES
from hlo.ir import Computation, Instruction

_HERTZ = 3e9  # a round figure for a server's core


class Cpu(CpuBackend, CompilingBackend):
    relays_records = True

    def form_loops(self, entry: Computation) -> Computation:
        from fusion.planning.iterate import form_loops

        return form_loops(entry, self.config)

    def prepare(self, computation: Computation) -> Computation:
        computation = interleave_transforms(form_ranks(isolate_claimed(computation, self.config)))
        computation = select_wide_updates(prepare_products(split_long_selections(computation, self.config), self))
        computation = split_long_scans(transpose_narrow_carries(computation))
        return own_fills(split_long_reductions(computation, self.in_team and self.repeats == 1))

    def finish_loop(self, blocks: Sequence[Block]) -> tuple[Block, ...]:
        return with_team_or_alone(blocks, self.config)

    def text_of(self, kernels: Sequence[ir.Module]) -> str:
        """Once scheduled, while threads and DMA are still ops."""
        return verified_text(kernels, partial(lowering.schedule, config=self.config))

    def generate(self, planned: Planned, options: Options, stopwatch: Stopwatch) -> Artifact:
        program, entry = planned.program, planned.module.entry
        kernels = tuple(replace(kernel, symbol=anonymous(number)) for number, kernel in enumerate(planned.kernels))
        pieces = Pieces(options.cache_dir, self.config, memory=True)
        renamed = replace(planned, kernels=kernels, backend=replace(self, linked=pieces))
        with borrowed_context(), stopwatch.phase("lower"):
            modules = stopwatch.each("emit", emit_program(renamed, options.profile))
            code = compile_objects(modules, planned.config, pieces=pieces, expected=len(kernels) + 1)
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
            timed=tuple(_launch_summaries(planned)) if options.profile else (),
        )

    def load(self, artifact: Artifact, options: Options, kernel_text: Callable[[int], str]) -> Executable:
        return Executable(artifact, options, kernel_text, partial(load_runtime, options))

    def stages(self, planned: Planned, kernel: SharedKernel | None, wanted: str, profile: bool) -> Iterator[Stage]:
        with new_context(), ir.Location.unknown():
            modules = [planned.emit_kernel(kernel)] if kernel else list(emit_program(planned, profile))
        return toolchain.stages(modules, self.config, with_mlir=wanted not in LLVM_STAGES)

    def kernel_stages(self, planned: Planned, kernel: SharedKernel) -> Iterator[Stage]:
        return self.stages(planned, kernel, "emitted", profile=False)

    def predicted_seconds(self, kernel: SharedKernel) -> float:
        return predicted_cycles(kernel.plan, self.config, kernel.inline) / _HERTZ

    @property
    def threads(self) -> int:
        return self.config.threads


BACKEND = Cpu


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
