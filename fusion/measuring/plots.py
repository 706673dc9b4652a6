"""Plots, drawn with matplotlib, which is the optional extra `plot`."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fusion.measuring.benchmark import Benchmark, KernelResult, size_text
from hlo.errors import FusionError

_FORMATS = ("png", "svg", "pdf")
_OURS, _XLA = "#2563eb", "#9ca3af"
_BARS = 12
_LABEL_PITCH = 0.045  # of the plot's height


def new_figure(destination: str, width: float, height: float) -> Any:
    """Ask before measuring, so that a missing matplotlib or a bad file name costs no time."""
    if _format(destination) not in _FORMATS:
        raise FusionError(f"cannot plot to {destination}: the name must end in .{', .'.join(_FORMATS)}")
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise FusionError("plots need matplotlib: pip install 'hlo-fusion[plot]'") from None
    return Figure(figsize=(width, height), layout="constrained")


def figure_bytes(figure: Any, destination: str) -> bytes:
    file = io.BytesIO()
    figure.savefig(file, format=_format(destination), dpi=120)
    return file.getvalue()


def _format(destination: str) -> str:
    return Path(destination).suffix[1:].lower()


def label(name: str) -> str:
    """A name from a dump, which matplotlib must not take for a formula."""
    return (name if len(name) <= 32 else f"{name[:15]}..{name[-15:]}").replace("$", r"\$")


def draw_benchmark(figure: Any, benchmark: Benchmark) -> None:
    roof, bars = figure.subplots(1, 2)
    figure.suptitle(f"{label(benchmark.name)} on {benchmark.cpu}, threads: {benchmark.threads}")
    _draw_roofline(roof, benchmark)
    _draw_bars(bars, benchmark)


def _draw_roofline(axes: Any, benchmark: Benchmark) -> None:
    kernels = [kernel for kernel in benchmark.slowest if kernel.cost.flops and kernel.cost.bytes and kernel.seconds]
    intensities = [kernel.cost.flops / kernel.cost.bytes for kernel in kernels]
    span = np.geomspace(min([0.1, *intensities]) / 2, max([50, *intensities]) * 2, 200)
    ends = {pick(benchmark.bandwidths, key=benchmark.bandwidths.__getitem__) for pick in (min, max)}
    for size, style in zip(sorted(ends, reverse=True), ("-", "--"), strict=False):
        rate = benchmark.bandwidths[size]
        roof = np.minimum(span * rate, benchmark.peak_flops) / 1e9
        axes.loglog(span, roof, style, color="#374151", label=f"{rate / 1e9:.0f} GB/s over {size_text(size)}")
    total = sum(kernel.total_seconds for kernel in kernels)
    for emitter in dict.fromkeys(kernel.emitter for kernel in kernels):
        own = [(x, kernel) for x, kernel in zip(intensities, kernels, strict=True) if kernel.emitter == emitter]
        heights = [kernel.rate(kernel.cost.flops) / 1e9 for _, kernel in own]
        areas = [16 + 200 * kernel.total_seconds / total for _, kernel in own]
        axes.scatter([x for x, _ in own], heights, areas, alpha=0.7, label=emitter)
    ranks = {kernel: rank for rank, kernel in enumerate(_in_bars(benchmark), 1)}
    points = [(x, kernel.rate(kernel.cost.flops) / 1e9, kernel) for x, kernel in zip(intensities, kernels, strict=True)]
    _label_points(axes, [(x, y, ranks[kernel]) for x, y, kernel in points if kernel in ranks])
    axes.set(xlabel="flops a byte", ylabel="GFLOP/s", title=f"Roofline: f32 peak {benchmark.peak_flops / 1e9:.0f}")
    axes.legend(fontsize=8, loc="lower right")


def _label_points(axes: Any, points: Sequence[tuple[float, float, int]]) -> None:
    """Kernels crowd together, so each gets its number in the bar chart: in a column beside the plot, with a leader."""
    axes.autoscale_view()
    to_axes = axes.transData + axes.transAxes.inverted()
    ceiling = 1.0
    for number, (x, y, rank) in enumerate(sorted(points, key=lambda point: -point[1])):
        floor = (len(points) - number) * _LABEL_PITCH
        ceiling = max(min(to_axes.transform((x, y))[1], ceiling - _LABEL_PITCH), floor)
        leader = {"arrowstyle": "-", "color": _XLA, "linewidth": 0.5, "relpos": (0, 0.5)}
        axes.annotate(
            str(rank), (x, y), (1.02, ceiling), textcoords=axes.transAxes, va="center", fontsize=8, arrowprops=leader
        )


def _in_bars(benchmark: Benchmark) -> list[KernelResult]:
    return ([kernel for kernel in benchmark.slowest if kernel.xla] or benchmark.slowest)[:_BARS]


def _bar_label(rank: int, kernel: KernelResult) -> str:
    where = kernel.origin.layer or kernel.origin.short_lines
    return f"{rank}. {label(kernel.name)}\n{label(where)}".rstrip()


def _draw_bars(axes: Any, benchmark: Benchmark) -> None:
    kernels = _in_bars(benchmark)
    rows = np.arange(len(kernels))
    if any(kernel.xla for kernel in kernels):
        axes.barh(rows - 0.2, [(kernel.alone or 0) * 1e6 for kernel in kernels], 0.4, color=_OURS, label="fusion")
        axes.barh(rows + 0.2, [(kernel.xla or 0) * 1e6 for kernel in kernels], 0.4, color=_XLA, label="XLA:CPU")
        axes.set(title="The slowest kernels, each called alone")
        axes.legend(fontsize=8)
    else:
        axes.barh(rows, [kernel.seconds * 1e6 for kernel in kernels], color=_OURS)
        axes.set(title="The slowest kernels")
    axes.set_yticks(rows, [_bar_label(rank, kernel) for rank, kernel in enumerate(kernels, 1)], fontsize=7)
    axes.set(xlabel="microseconds a call")
    axes.invert_yaxis()
