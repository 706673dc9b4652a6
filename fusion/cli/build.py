"""Write an object file and a C header that run a module without Python, JAX or MLIR."""

from __future__ import annotations

import argparse
from dataclasses import replace

from fusion.backends import backend_for
from fusion.cli.output import STANDARD_STREAM, write_output
from fusion.cli.source import add_source_arguments, find_kernel, module_from, options_from, source_from
from fusion.compiler import plan
from fusion.options import MAX_THREADS
from fusion.standalone import build_standalone
from fusion.wording import printable
from hlo.errors import FusionError

# Products, sorts and scatters are cut up for a number of threads, and cuts for far more than there are cost time.
_LEAST_PLANNED_THREADS = 8


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("-o", "--output", metavar="FILE.o", required=True, help="the header goes beside it, as FILE.h")
    parser.add_argument("--name", help="the function is NAME_run (default: the module's name)")


def main(arguments: argparse.Namespace) -> int:
    options, is_open = options_from(arguments), arguments.threads is None
    if is_open:
        options = replace(options, threads=max(options.threads, _LEAST_PLANNED_THREADS))
    if arguments.output == STANDARD_STREAM:
        raise FusionError("build writes two files, so -o must name a file")
    if options.profile:
        raise FusionError("a built module cannot be profiled: use fusion run --profile")
    if not backend_for(options.config()).runs_on_host:
        raise FusionError(f"an object file holds CPU code: for target {options.target}, use fusion emit")
    planned = plan(module_from(source_from(arguments), arguments), options)
    if arguments.kernel:
        planned = planned.alone(find_kernel(planned, arguments.kernel))
    if is_open:  # a loop may then take as many threads as it has work for
        planned = planned.configured(threads=MAX_THREADS)
    built, stem = build_standalone(planned, arguments.name), arguments.output.removesuffix(".o")
    write_output(f"{stem}.o", built.object_file)
    write_output(f"{stem}.h", built.header)
    print(printable(f"wrote {stem}.o and {stem}.h"))
    return 0
