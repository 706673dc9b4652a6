"""A benchmark in Chrome's trace format, which ui.perfetto.dev opens."""

from __future__ import annotations

import json
from typing import Any

from fusion.measuring.benchmark import Benchmark


def trace_json(benchmark: Benchmark) -> str:
    """The driver keeps totals and no time stamps, so each kernel is one slice as long as all its calls in a run."""
    tracks = {1: "fusion: call", 2: "fusion: kernels"} | ({3: "XLA: call"} if benchmark.xla else {})
    events = [_name("process_name", 1, f"{benchmark.name} on {benchmark.cpu}")]
    events += [_name("thread_name", track, name) for track, name in tracks.items()]
    events.append(_slice(1, benchmark.name, "module", 0, benchmark.seconds))
    if benchmark.xla:
        events.append(_slice(3, benchmark.name, "module", 0, benchmark.xla))
    start = 0.0
    for kernel in (kernel for kernel in benchmark.kernels if kernel.calls):
        figures = {
            "layer": kernel.origin.short_layer,
            "line": kernel.origin.short_lines,
            "calls": kernel.calls,
            "us a call": kernel.seconds * 1e6,
            "GB/s": kernel.rate(kernel.cost.bytes) / 1e9,
            "GFLOP/s": kernel.rate(kernel.cost.flops) / 1e9,
            "share of the roofline": kernel.rate(kernel.least_seconds),
        }
        events.append(_slice(2, kernel.name, kernel.emitter, start, kernel.total_seconds) | {"args": figures})
        start += kernel.total_seconds
    return json.dumps({"traceEvents": events, "displayTimeUnit": "ns"}, indent=1) + "\n"


def _name(kind: str, track: int, name: str) -> dict[str, Any]:
    return {"ph": "M", "pid": 1, "tid": track, "name": kind, "args": {"name": name}}


def _slice(track: int, name: str, category: str, start: float, seconds: float) -> dict[str, Any]:
    # Whole nanoseconds, or Perfetto's own rounding makes neighbours overlap.
    first, last = round(start * 1e9), round((start + seconds) * 1e9)
    times = {"ts": first / 1e3, "dur": (last - first) / 1e3}
    return {"ph": "X", "pid": 1, "tid": track, "name": name, "cat": category, **times}
