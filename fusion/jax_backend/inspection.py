"""What JAX's own tools say of the backend: `cost_analysis`, `memory_analysis` and traces."""

from __future__ import annotations

import functools
from typing import Any

from fusion.jax_backend import private
from fusion.jax_backend.timeline import add_kernels_to_traces


@functools.cache
def show_in_tools() -> None:
    """Not before the backend is chosen or used: a process that only has it installed stays as it is."""
    private.intercept_analyses(_with_our_costs, _with_our_memory)
    add_kernels_to_traces()


def _artifacts(executable: Any) -> list[Any]:
    from fusion.jax_backend.programs import programs_of

    return [program.artifact for program in programs_of(executable)]


def _with_our_costs(executable: Any, stock: Any) -> Any:
    """XLA counts each of our calls as -1, and counts the flops that `long_calls` adds for it to see."""
    if not (artifacts := _artifacts(executable)):
        return stock
    from fusion.jax_backend.long_calls import COUNTED_FLOPS

    text = "".join(module.to_string() for module in executable.hlo_modules())
    is_all_ours = stock.get("flops", 0) <= COUNTED_FLOPS and len(artifacts) == 1 and " fusion(" not in text
    ours = {
        "flops": sum(artifact.work.flops - artifact.work.transcendentals for artifact in artifacts),
        "transcendentals": sum(artifact.work.transcendentals for artifact in artifacts),
        "bytes accessed": sum(artifact.work.bytes for artifact in artifacts),
    }
    return {key: float(value + (0 if is_all_ours else max(stock.get(key, 0), 0))) for key, value in ours.items()}


def _with_our_memory(executable: Any, stats: Any) -> Any:
    """XLA's memory statistics plus our largest arena, since one executable's calls run one after another."""
    if stats is not None and (artifacts := _artifacts(executable)):
        temporary = max(artifact.arena_bytes + artifact.scratch_bytes for artifact in artifacts)
        stats.temp_size_in_bytes += temporary
        stats.peak_memory_in_bytes += temporary
        stats.generated_code_size_in_bytes += sum(len(image) for each in artifacts for image in each.code.objects)
    return stats
