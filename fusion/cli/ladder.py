"""`fusion bench --ladder`: the time of each variant, beside what the overlap model predicts."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict

from fusion.backends import backend_for
from fusion.cli.inputs import given_arrays, specialized_module
from fusion.cli.limits import try_once
from fusion.cli.output import write_output
from fusion.cli.source import find_kernel
from fusion.compiler import plan
from fusion.measuring import plots
from fusion.measuring.ladder import Rung, climb, draw_ladder
from fusion.options import Options
from fusion.wording import counted, printable
from hlo.errors import FusionError
from hlo.ir import Module


def run_ladder(arguments: argparse.Namespace, options: Options) -> int:
    target = options.config().target
    if arguments.trace or not backend_for(options.config()).runs_on_host:
        raise FusionError("--ladder is for CPU targets, and writes no --trace")
    figure = plots.new_figure(arguments.plot, 7, 4.5) if arguments.plot else None
    given = given_arrays(arguments)
    module = specialized_module(arguments, given)
    if arguments.kernel:
        kernel = find_kernel(plan(module, options), arguments.kernel)
        module = Module(kernel.name, kernel.plan.fusion.as_computation())
    rungs = climb(module, options, lambda executable: try_once(executable, given, arguments), arguments.seconds)
    heading = f"{module.name} on {target.cpu} with {counted(options.threads, 'thread')}"
    if arguments.json:
        about = {"module": module.name, "cpu": target.cpu, "threads": options.threads}
        print(json.dumps({**about, "rungs": [asdict(rung) for rung in rungs]}, indent=2))
    else:
        print(printable("\n".join([heading, "", *ladder_table(rungs)])))
    if figure:
        figure.suptitle(f"{target.cpu}, threads: {options.threads}")
        draw_ladder(figure.subplots(), module.name, rungs)
        write_output(arguments.plot, plots.figure_bytes(figure, arguments.plot))
    return 0


def ladder_table(rungs: Sequence[Rung]) -> Iterator[str]:
    yield f"{'variant':14} {'us':>12} {'predicted us':>13} {'over scalar':>12} {'over the last':>14}"
    for before, rung in zip([rungs[0], *rungs], rungs, strict=False):
        times = f"{rung.seconds * 1e6:12.1f} {rung.predicted_seconds * 1e6:13.1f}"
        step = f"{before.seconds / rung.seconds:13.2f}x" if rung.variant not in ("scalar", "auto") else ""
        yield f"{rung.variant:14} {times} {rungs[0].seconds / rung.seconds:11.2f}x {step}".rstrip()
