"""Classifying a fusion: the emitters are asked in order, and the first that has a plan takes it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from emitters.cpu.overlap.schedule import schedule_overlap, with_tile_size
from emitters.heroes import concatenate, draw, dynamic_update_slice, fft, linalg, loop, nanokernel, scatter, sort, tiled
from emitters.ir.fusion import Fusion
from emitters.ir.hero import find_hero
from emitters.ir.plan import Emitter, KernelDefinition, KernelPlan, Refusal
from emitters.ir.target import Config
from emitters.values.kernel import KernelBuilder
from hlo.errors import FusionError, UnsupportedError

EMITTERS: list[Emitter] = [
    nanokernel.EMITTER,
    tiled.EMITTER,
    concatenate.EMITTER,
    dynamic_update_slice.EMITTER,
    loop.EMITTER,
    scatter.EMITTER,
    sort.EMITTER,
    linalg.EMITTER,
    fft.EMITTER,
    draw.EMITTER,
]


def check_names(config: Config) -> None:
    names = [emitter.name for emitter in (*config.emitters, *EMITTERS)]
    if config.target.is_gpu:
        from emitters.gpu import dispatch as gpu

        if config.emitters:
            raise FusionError(f"the emitter {config.emitters[0].name} writes CPU code, not {config.target.name}")
        names = [each.name for each in gpu.EMITTERS]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise FusionError(f"two emitters are named {repeated}")
    if unknown := sorted(config.disable - {*names}):
        raise FusionError(f"cannot disable {', '.join(unknown)}: the emitters are {', '.join(names)}")


def classify(fusion: Fusion, config: Config) -> KernelPlan:
    """The plan of the first emitter that takes `fusion`, with the reasons of those that did not."""
    if config.target.is_gpu:
        from emitters.gpu import dispatch as gpu

        return gpu.classify(fusion, config)
    refusals: list[tuple[str, str]] = []
    if config.records and (tuning := dict(config.records).get(fusion.key)):
        config = replace(config.tuned(tuning), code_price=0)  # as it was when it was tuned
    config = with_tile_size(fusion, config)
    for emitter in (*config.emitters, *EMITTERS):
        disabled = emitter.name in config.disable
        plan = Refusal("it is disabled") if disabled else emitter.plan(fusion, config)
        if isinstance(plan, KernelPlan):
            plan = schedule_overlap(plan, config)
            return replace(plan, emitter=emitter.name, refusals=tuple(refusals), tuning=config.tuning)
        refusals.append((emitter.name, plan.reason))
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals)
    raise UnsupportedError(f"no emitter takes it ({reasons})", find_hero(fusion))


def emit_kernel(
    plan: KernelPlan, name: str, config: Config, alignments: Sequence[int] | None = None
) -> KernelDefinition:
    """Emit `plan` in the current MLIR context. `alignments` has the bytes that each argument is aligned to."""
    if config.target.is_gpu:
        from emitters.gpu import dispatch as gpu

        return gpu.emit_kernel(plan, name, config)
    kernel = KernelBuilder(plan, name, config.tuned(plan.tuning), alignments)
    emit_into(plan, kernel)
    return kernel.finish()


def emit_into(plan: KernelPlan, kernel: KernelBuilder) -> None:
    next(emitter for emitter in (*kernel.config.emitters, *EMITTERS) if emitter.name == plan.emitter).emit(plan, kernel)
