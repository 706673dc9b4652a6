"""Compile a module and run it once, on arrays from files or on random ones."""

from __future__ import annotations

import argparse
import math
import sys
import time
from collections.abc import Sequence
from typing import TextIO

import numpy as np

from fusion.checking.domains import positive_parameters
from fusion.cli.arrays import as_file
from fusion.cli.inputs import add_input_arguments, arguments_for, given_arrays, specialized_module
from fusion.cli.limits import check_memory, within
from fusion.cli.output import FAILED_CHECK, STANDARD_STREAM, write_output
from fusion.cli.source import add_source_arguments, find_kernel, options_from
from fusion.compiler import compile_module, load, plan
from fusion.options import Options
from fusion.planning.planned import Planned
from fusion.runtime.arrays import as_array, shape_of
from fusion.runtime.executable import Executable
from fusion.wording import counted, printable
from hlo.errors import FusionError
from hlo.ir import Module

_ELEMENTS_SHOWN = 6


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    add_input_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE", help="save the results as .npz, or the only one as .npy")
    parser.add_argument(
        "--check", action="store_true", help="compare with XLA and a run in f64, and name a wrong kernel"
    )
    parser.add_argument("--tolerance", type=float, help="the relative error that --check allows (default: by type)")


def main(arguments: argparse.Namespace) -> int:
    options = options_from(arguments)
    if arguments.tolerance is not None and not 0 <= arguments.tolerance < math.inf:
        raise FusionError(f"--tolerance is {arguments.tolerance}, but must be a finite number from 0")
    given = given_arrays(arguments)
    module = specialized_module(arguments, given)

    start, picked = time.perf_counter(), None
    if arguments.kernel:
        whole = plan(module, options)
        picked = whole.alone(find_kernel(whole, arguments.kernel))
    executable = load(picked, options) if picked else compile_module(module, options)
    compile_seconds, parameters = time.perf_counter() - start, executable.artifact.parameters
    check_memory(executable.artifact)
    inputs = arguments_for(parameters, given, arguments)
    if arguments.check and not arguments.inputs:
        for number in positive_parameters((picked.module if picked else module).entry):
            np.abs(inputs[number], out=inputs[number])
    executable.handle  # noqa: B018 (loading the code is no part of the run's time)
    results, seconds = within(arguments.timeout, executable.artifact.name, lambda: _timed(executable, inputs))

    report = sys.stderr if arguments.output == STANDARD_STREAM else sys.stdout
    kernels = counted(len(executable.kernels), "kernel")
    times = f"compiled in {compile_seconds * 1e3:.0f} ms, first call {seconds * 1e3:.3f} ms"
    print(f"{printable(executable.artifact.name)}: {kernels}, {times}", file=report)
    for number, result in enumerate(results):
        shown = ", ".join(map(str, result.flat[:_ELEMENTS_SHOWN])) + ", ..." * (result.size > _ELEMENTS_SHOWN)
        print(f"result {number}: {shape_of(number, result)} {{{shown}}}", file=report)
    if arguments.output:
        write_output(arguments.output, as_file(arguments.output, results))
    if not arguments.check:
        return 0
    return _check(module, picked, options, inputs, results, arguments.tolerance, report)


def _timed(executable: Executable, inputs: Sequence[np.ndarray]) -> tuple[list[np.ndarray], float]:
    start = time.perf_counter()
    return executable(*inputs), time.perf_counter() - start


def _check(
    module: Module,
    picked: Planned | None,
    options: Options,
    inputs: Sequence[np.ndarray],
    results: Sequence[np.ndarray],
    tolerance: float | None,
    report: TextIO,
) -> int:
    # These import JAX, which takes longer than most runs.
    from fusion.checking.locate import first_difference
    from fusion.checking.referee import Referee, Verdict
    from fusion.checking.reference import Xla

    xla, inputs = Xla(), [as_array(number, array) for number, array in enumerate(inputs)]
    verdict = Verdict() if picked else Referee(xla, module.entry, tolerance).judge(inputs, results)
    if verdict.fault or verdict.unstable or picked:  # an unstable result could hide a wrong kernel
        finding = first_difference(picked or plan(module, options), options, inputs, xla, tolerance)
        if picked and finding.unchecked:
            raise FusionError(f"XLA cannot run {picked.module.name} alone")
        if verdict.fault or finding.kernel:
            print("check failed" + f": {verdict.fault}" * bool(verdict.fault), file=report)
            print(printable(str(finding)), file=report)
            return FAILED_CHECK
    nans = {n: int((result != result).sum()) for n, result in enumerate(results)}
    if 2 * sum(nans.values()) > (size := sum(result.size for result in results)):
        print(
            f"check inconclusive: {sum(nans.values()):,} of the {size:,} elements are NaN, as they are for XLA. "
            "Give arguments on which the results are numbers",
            file=report,
        )
        return FAILED_CHECK
    print("check passed: the results match XLA's" + ", except:" * bool(verdict.upheld or verdict.unstable), file=report)
    if verdict.upheld:
        print(
            f"  {counted(verdict.upheld, 'element')} in which a run in f64 agrees with ours, and not with XLA",
            file=report,
        )
    if verdict.unstable:
        print(
            f"  {counted(verdict.unstable, 'element')} that rounding decides, for XLA too. Each kernel alone is right",
            file=report,
        )
    if void := [str(number) for number, count in nans.items() if 2 * count > results[number].size]:
        print(f"mostly NaN, as for XLA, and so hardly checked: result {', '.join(void)}", file=report)
    return 0
