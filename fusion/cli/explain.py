"""Rank the kernels by predicted cost, and say of each which emitter takes it, why, and how it is scheduled."""

from __future__ import annotations

import argparse
import json

from fusion.cli.output import STANDARD_STREAM, write_output
from fusion.cli.source import add_source_arguments, find_kernel, module_from, options_from, source_from
from fusion.compiler import plan
from fusion.explaining.report import module_report
from fusion.explaining.text import report_text
from fusion.wording import printable
from hlo.errors import FusionError
from hlo.read import SeveralModulesError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--top", type=int, default=20, metavar="N", help="list the N costliest kernels (default: 20)")
    parser.add_argument("--all", action="store_true", help="list and explain every kernel, however many there are")
    parser.add_argument("--json", action="store_true", help="print JSON, for scripts")
    parser.add_argument("--html", nargs="?", const=STANDARD_STREAM, metavar="FILE", help="write a self-contained page")
    parser.add_argument("-o", "--output", metavar="FILE", default=STANDARD_STREAM, help="default: standard output")


def main(arguments: argparse.Namespace) -> int:
    options = options_from(arguments)
    if arguments.top < 1:
        raise FusionError(f"--top is {arguments.top}, but must be above 0")
    if arguments.json and arguments.html == STANDARD_STREAM:
        raise FusionError("with --json, --html needs a file of its own")
    try:
        planned = plan(module_from(source_from(arguments), arguments, allow_elided=True), options)
    except SeveralModulesError as listing:
        if arguments.json or arguments.html or arguments.kernel or arguments.output != STANDARD_STREAM:
            raise
        print(printable(str(listing).replace("pick one", "pick one with --module,")))
        return 0
    kernels = [find_kernel(planned, arguments.kernel)] if arguments.kernel else planned.kernels
    top = len(kernels) if arguments.all else arguments.top
    report = module_report(planned, kernels, detailed=bool(arguments.json or arguments.html or len(kernels) <= top))
    if arguments.html:
        from fusion.explaining.page import report_page

        page = report_page(report, planned, kernels)
        write_output(arguments.output if arguments.html == STANDARD_STREAM else arguments.html, page)
    if arguments.json:
        write_output(arguments.output, json.dumps(report, indent=2) + "\n")
    elif not arguments.html or STANDARD_STREAM not in (arguments.html, arguments.output):
        write_output(arguments.output, printable(report_text(report, top)))
    return 0
