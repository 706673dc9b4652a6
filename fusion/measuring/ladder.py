"""One module under each variant, measured and predicted."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from emitters.model.overlap import predicted_cycles
from fusion.compiler import load, plan, refuse_foreign
from fusion.measuring.plots import label
from fusion.measuring.roofline import Roofline, clock
from fusion.measuring.timing import BoundCall, best_seconds
from fusion.options import Options
from fusion.planning.planned import Planned
from fusion.planning.program import Call
from fusion.runtime.executable import Executable
from hlo.ir import Module

RUNGS = ("scalar", "vector", "threads", "double_buffer", "auto")

_COLOURS = ("#9ca3af", "#93c5fd", "#60a5fa", "#2563eb", "#16a34a")


@dataclass(frozen=True)
class Rung:
    variant: str
    seconds: float
    predicted_seconds: float


def climb(
    module: Module,
    options: Options,
    arguments: Callable[[Executable], Sequence[np.ndarray]],
    budget: float,
    variants: Sequence[str] = RUNGS,
) -> list[Rung]:
    """Each variant gets `budget` seconds. All write the same results, which are already mapped.

    `arguments` is asked once, with the last variant, which should be the fastest.
    """
    calls: list[BoundCall] = []
    predictions, first = [], []
    hertz, one_core = clock(options), Roofline(replace(options, threads=1))

    def bandwidth(working_set: int) -> float:
        return one_core.bandwidth(working_set) / hertz

    for variant in reversed(variants):
        own = replace(options, variant=variant, profile=False)
        planned = plan(module, own)
        refuse_foreign(planned)
        executable = load(planned, own)
        calls.append(calls[0].with_executable(executable) if calls else BoundCall(executable, arguments(executable)))
        counts = zip(planned.kernels, _call_counts(planned, own, calls[0]), strict=True)
        predictions.append(sum(n * predicted_cycles(k.plan, planned.config, k.inline, bandwidth) for k, n in counts))
        start = time.perf_counter()
        calls[-1]()
        first.append(time.perf_counter() - start)
    # A call that outlasts the budget, as a large scalar product does, is not repeated.
    brief = [call for call, seconds in zip(calls, first, strict=True) if seconds < max(budget, 1)]
    best = dict(zip(brief, best_seconds(brief, budget), strict=True))
    rows = zip(reversed(variants), calls, first, predictions, strict=True)
    return [Rung(variant, best.get(call, once), cycles / hertz) for variant, call, once, cycles in rows][::-1]


def _call_counts(planned: Planned, options: Options, model: BoundCall) -> list[int]:
    """How often a kernel in a loop or a branch runs is only known from a run."""
    outermost = sum(isinstance(operation, Call) for operation in planned.program.operations)
    if outermost == sum(len(kernel.calls) for kernel in planned.kernels):
        return [len(kernel.calls) for kernel in planned.kernels]
    counted = model.with_executable(load(planned, replace(options, profile=True)))
    counted()
    return [row.calls for row in counted.executable.profile(reset=True)]


def draw_ladder(axes: Any, title: str, rungs: Sequence[Rung]) -> None:
    names, times = [rung.variant.replace("_", " ") for rung in rungs], [rung.seconds * 1e6 for rung in rungs]
    bars = axes.bar(names, times, color=[_COLOURS[RUNGS.index(rung.variant)] for rung in rungs])
    axes.bar_label(bars, [f"{t:,.0f}" if t >= 100 else f"{t:.3g}" for t in times], label_type="edge", padding=2)
    axes.plot(names, [rung.predicted_seconds * 1e6 for rung in rungs], "k_", markersize=18, label="predicted")
    axes.set(yscale="log", ylabel="microseconds a call", title=label(title))
    axes.set_ylim(bottom=min(times) / 3, top=max(times) * 2.5)
    axes.legend(fontsize=8)
