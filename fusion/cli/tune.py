"""Search for each kernel's fastest schedule, and keep it in the cache for later compiles."""

from __future__ import annotations

import argparse
import math
import sys
import time
from dataclasses import replace
from functools import partial

from fusion.backends import backend_for
from fusion.cli.arrays import random_arrays
from fusion.cli.inputs import add_input_arguments, given_arrays, specialized_module
from fusion.cli.limits import check_memory, try_once
from fusion.cli.output import FAILED_CHECK
from fusion.cli.source import add_source_arguments, find_kernel, options_from
from fusion.compiler import load, plan, refuse_foreign
from fusion.measuring.timing import kernel_timings
from fusion.options import Options
from fusion.planning.kernels import SharedKernel
from fusion.planning.planned import Planned
from fusion.tuning.search import KernelSearch, TuningOutcome
from fusion.tuning_records import records_folder, tuning_fields
from fusion.wording import printable
from hlo.errors import FusionError

_LEAST_SHARE = 0.005  # of the module's time; a kernel with less is not worth tuning
_PROFILE_SHARE = 0.02  # of the budget
_BAR_WIDTH = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument("--budget", type=float, default=30, metavar="SECONDS", help="for the search (default: 30)")


def main(arguments: argparse.Namespace) -> int:
    options, start = options_from(arguments), time.monotonic()
    if not 0 < arguments.budget < math.inf:
        raise FusionError("--budget must be finite and above 0")
    if options.cache_dir is None:
        raise FusionError("tuning records are kept in the cache, which is off: give --cache-dir")
    if options.variant != "auto":
        raise FusionError(f"tuning records apply to the variant auto, not {options.variant}")
    if not backend_for(options.config()).runs_on_host:
        raise FusionError(f"only CPU targets can be tuned, not {options.target}")
    given = given_arrays(arguments)
    planned = plan(specialized_module(arguments, given), options)
    if arguments.kernel:
        kernel = find_kernel(planned, arguments.kernel)
        check_memory(load(planned.alone(kernel), options).artifact)
        shares = {kernel: 1.0}
    else:
        refuse_foreign(planned)
        shares = _time_shares(planned, options, given, arguments)

    bar, draw = _Bar(start, arguments.budget), partial(random_arrays, seed=arguments.seed)
    outcomes: list[TuningOutcome] = []
    try:
        for kernel, share in shares.items():
            left, later = start + arguments.budget - time.monotonic(), sum(list(shares.values())[len(outcomes) :])
            if left <= 0 and outcomes:
                break
            show = partial(bar.show, kernel.name, len(outcomes), len(shares))
            show(0)
            search = KernelSearch(planned, kernel, options, options.cache_dir, draw)
            outcomes.append(search.run(time.monotonic() + left * share / later, show))
            bar.clear()
            print(printable(_describe(outcomes[-1])), flush=True)
    finally:
        bar.clear()
    print(f"{len(outcomes)} of {len(shares)} kernels tuned; the records are in {records_folder(options.cache_dir)}")
    return FAILED_CHECK if any(outcome.wrong for outcome in outcomes) else 0


def _time_shares(
    planned: Planned, options: Options, given: list, arguments: argparse.Namespace
) -> dict[SharedKernel, float]:
    """The slowest first. An inlined kernel has no time of its own to tune."""
    executable = load(planned, replace(options, profile=True))
    inputs = try_once(executable, given, arguments)
    totals = [calls * each for calls, each in kernel_timings(executable, inputs, arguments.budget * _PROFILE_SHARE)]
    ranked = sorted(zip(planned.kernels, totals, strict=True), key=lambda pair: -pair[1])
    return {kernel: total for kernel, total in ranked if not kernel.inline and total > _LEAST_SHARE * sum(totals)}


def _describe(outcome: TuningOutcome) -> str:
    choices = ", ".join(f"{name}={value}" for name, value in tuning_fields(outcome.tuning).items())
    line = f"{outcome.kernel}: {outcome.tried} candidates, {outcome.untuned_seconds * 1e6:.1f} us"
    line += f" -> {outcome.seconds * 1e6:.1f} us with {choices}" if choices else ", and none is faster"
    return line + "".join(f"\n  rejected for different results: {tuning_fields(wrong)}" for wrong in outcome.wrong)


class _Bar:
    """On standard error: redrawn in place on a terminal, and otherwise one line for each kernel."""

    def __init__(self, start: float, budget: float) -> None:
        self._start, self._budget, self._terminal = start, budget, sys.stderr.isatty()

    def show(self, name: str, number: int, count: int, share: float) -> None:
        spent = time.monotonic() - self._start
        done = min(1, max(spent / self._budget, (number + share) / count))
        text = f"[{'#' * round(done * _BAR_WIDTH):.<{_BAR_WIDTH}}] {done:4.0%} {spent:4.0f} s  {printable(name[:30])}"
        if self._terminal:
            print(f"\r{text}\x1b[K", end="", file=sys.stderr, flush=True)
        elif not share:
            print(text, file=sys.stderr, flush=True)

    def clear(self) -> None:
        if self._terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
