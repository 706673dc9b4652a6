"""Time each kernel against this machine's measured roofline, and beside XLA."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np

from fusion.backends import backend_for
from fusion.cli.arrays import random_arrays
from fusion.cli.inputs import add_input_arguments, given_arrays, specialized_module
from fusion.cli.ladder import run_ladder
from fusion.cli.limits import try_once
from fusion.cli.output import write_output
from fusion.cli.source import add_source_arguments, find_kernel, options_from
from fusion.compiler import load, plan, refuse_foreign
from fusion.explaining.page import report_page
from fusion.explaining.report import module_report
from fusion.measuring import plots
from fusion.measuring.benchmark import Benchmark, KernelResult, size_text
from fusion.measuring.roofline import Roofline
from fusion.measuring.timing import best_seconds, kernel_timings
from fusion.measuring.trace import trace_json
from fusion.options import Options
from fusion.planning.counts import kernel_cost
from fusion.planning.origins import origins
from fusion.planning.planned import Planned
from fusion.wording import counted, microseconds, printable, table
from hlo.errors import FusionError, UnsupportedError
from hlo.ir import Computation
from hlo.provenance import Attribution

_ALONE_SHARE = 0.2  # of --seconds, for each side of each kernel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument("--seconds", type=float, default=0.5, help="how long to time the module for (default: 0.5)")
    parser.add_argument("--top", type=int, default=20, metavar="N", help="list the N slowest kernels (default: 20)")
    parser.add_argument("--ladder", action="store_true", help="time each variant instead: scalar to double_buffer")
    parser.add_argument("--no-xla", action="store_true", help="leave out the comparison with XLA")
    parser.add_argument("--json", action="store_true", help="print every kernel's figures as JSON")
    parser.add_argument("--plot", metavar="FILE", help="draw the roofline and the times as .png, .svg or .pdf")
    parser.add_argument("--html", metavar="FILE", help="write the page of `explain`, with the measured times")
    parser.add_argument("--trace", metavar="FILE", help="write a trace for ui.perfetto.dev")


def main(arguments: argparse.Namespace) -> int:
    options = replace(options_from(arguments), profile=False)
    if not 0 < arguments.seconds < math.inf or arguments.top < 1:
        raise FusionError("--seconds and --top must be finite and above 0")
    if arguments.ladder:
        return run_ladder(arguments, options)
    if not backend_for(options.config()).runs_on_host:
        raise FusionError(f"bench measures a CPU's roofline, and {options.target} is a GPU")
    figure = plots.new_figure(arguments.plot, 12, 5) if arguments.plot else None
    given = given_arrays(arguments)
    planned = plan(specialized_module(arguments, given), options)
    if arguments.kernel:
        planned = planned.alone(find_kernel(planned, arguments.kernel))
    refuse_foreign(planned)

    benchmark = _measure(planned, options, given, arguments)
    print(_as_json(benchmark) if arguments.json else printable("\n".join(_table(benchmark, arguments.top))))
    if arguments.trace:
        write_output(arguments.trace, trace_json(benchmark))
    if arguments.html:
        write_output(arguments.html, _page(planned, benchmark))
    if figure:
        plots.draw_benchmark(figure, benchmark)
        write_output(arguments.plot, plots.figure_bytes(figure, arguments.plot))
    return 0


def _measure(
    planned: Planned, options: Options, given: Sequence[np.ndarray], arguments: argparse.Namespace
) -> Benchmark:
    executable, roofline, budget = load(planned, options), Roofline(options), arguments.seconds
    inputs = try_once(executable, given, arguments)
    timings = kernel_timings(load(planned, replace(options, profile=True)), inputs, budget)
    results, launched = {}, origins(planned.block)
    for kernel, (calls, seconds) in zip(planned.kernels, timings, strict=True):
        cost = kernel_cost(kernel.plan)
        origin = Attribution.of([launched[call.plan.fusion].source for call in kernel.calls])
        results[kernel] = KernelResult(
            kernel.name, kernel.plan.emitter, origin, cost, calls, seconds, *roofline.bound(cost)
        )
    peak = roofline.peak()
    if not roofline.bandwidths:
        roofline.bandwidth(0)

    race = _Race(with_xla=not arguments.no_xla)
    entry = planned.kernels[0].plan.fusion.as_computation() if arguments.kernel else planned.module.entry
    whole = race(partial(executable, *inputs), entry, inputs, budget)
    slowest = sorted(results, key=lambda kernel: -results[kernel].total_seconds)[: arguments.top]
    for kernel in () if arguments.no_xla else slowest:
        alone = load(planned.alone(kernel), options)
        drawn = random_arrays(alone.artifact.parameters, arguments.seed)
        ours, xla = race(partial(alone, *drawn), kernel.plan.fusion.as_computation(), drawn, budget * _ALONE_SHARE)
        results[kernel] = replace(results[kernel], alone=ours, xla=xla)
    cpu, bandwidths = planned.config.target.cpu, dict(sorted(roofline.bandwidths.items()))
    return Benchmark(planned.module.name, cpu, options.threads, peak, bandwidths, *whole, list(results.values()))


def _page(planned: Planned, benchmark: Benchmark) -> str:
    report = module_report(planned, planned.kernels)
    for facts, result in zip(report["kernels"], benchmark.kernels, strict=True):
        facts["measured_seconds"] = result.total_seconds
    return report_page(report, planned, planned.kernels)


class _Race:
    """Times our call and XLA's of the same computation in turns. XLA's time is None where it cannot run it."""

    def __init__(self, with_xla: bool) -> None:
        self._xla = None
        if with_xla:
            from fusion.checking.reference import Xla  # it imports JAX

            self._xla = Xla()

    def __call__(
        self, ours: Callable[[], object], computation: Computation, inputs: Sequence[np.ndarray], budget: float
    ) -> tuple[float, float | None]:
        calls = [ours]
        if self._xla:
            from fusion.checking.export import to_stablehlo

            with suppress(UnsupportedError):
                calls.append(self._xla.bind(to_stablehlo(computation), inputs))
        seconds = best_seconds(calls, budget)
        return seconds[0], seconds[1] if len(seconds) > 1 else None


def _table(benchmark: Benchmark, top: int) -> Iterator[str]:
    rates = ", ".join(f"{rate / 1e9:.0f} over {size_text(size)}" for size, rate in benchmark.bandwidths.items())
    yield f"{benchmark.name} on {benchmark.cpu} with {counted(benchmark.threads, 'thread')}"
    yield f"roofline: {benchmark.peak_flops / 1e9:.0f} GFLOP/s in f32; GB/s: {rates}"
    kernels, compared = benchmark.slowest, any(kernel.alone for kernel in benchmark.kernels)
    total = sum(kernel.total_seconds for kernel in kernels) or 1
    heads = ("share", "calls", "us", "GB/s", "GFLOP/s", "of roofline", "alone us", "XLA us", "kernel", "line", "layer")
    rows = [
        (
            *(f"{kernel.total_seconds / total:.1%}", str(kernel.calls), microseconds(kernel.seconds)),
            *(f"{kernel.rate(amount) / 1e9:.1f}" for amount in (kernel.cost.bytes, kernel.cost.flops)),
            f"{kernel.rate(kernel.least_seconds):.0%} {kernel.bound:7}",
            *(microseconds(seconds) * compared for seconds in (kernel.alone, kernel.xla)),
            f"{kernel.name} ({kernel.emitter})",
            *(kernel.origin.short_lines, kernel.origin.short_layer),
        )
        for kernel in kernels[:top]
    ]
    yield from ("", *table(heads, rows, figures=8))
    if rest := kernels[top:]:
        yield f"{sum(kernel.total_seconds for kernel in rest) / total:5.1%} in {len(rest)} more"
    line = f"\na call from Python: {microseconds(benchmark.seconds)} us"
    if benchmark.xla:
        line += f", XLA {microseconds(benchmark.xla)} us, speedup {benchmark.xla / benchmark.seconds:.2f}x"
    yield line + (", and XLA cannot run the module" if compared and not benchmark.xla else "")


def _as_json(benchmark: Benchmark) -> str:
    kernels = [
        {
            "name": kernel.name,
            "emitter": kernel.emitter,
            "layer": kernel.origin.layer,
            "backward": kernel.origin.backward,
            "sources": kernel.origin.lines,
            "calls": kernel.calls,
            "seconds": kernel.seconds,
            "bytes": kernel.cost.bytes,
            "flops": kernel.cost.flops,
            "roofline_seconds": kernel.least_seconds,
            "bound": kernel.bound,
            "alone_seconds": kernel.alone,
            "xla_seconds": kernel.xla,
        }
        for kernel in benchmark.kernels
    ]
    machine = {"cpu": benchmark.cpu, "threads": benchmark.threads, "peak_flops": benchmark.peak_flops}
    whole = {"bandwidths": benchmark.bandwidths, "seconds": benchmark.seconds, "xla_seconds": benchmark.xla}
    return json.dumps({"module": benchmark.name, **machine, **whole, "kernels": kernels}, indent=2)
