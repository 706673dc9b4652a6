"""What all commands share: the source, the options as flags, and picking a kernel."""

from __future__ import annotations

import argparse
import difflib
import re
import sys
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path

from fusion.cli.output import STANDARD_STREAM
from fusion.options import Options
from fusion.planning.kernels import SharedKernel
from fusion.planning.planned import Planned
from hlo import dtypes
from hlo.errors import FusionError
from hlo.ir import Module
from hlo.passes.dissolve import dissolve_fusions
from hlo.read import DynamicShapeError, read_module
from hlo.read.limits import MAX_FILE_BYTES
from hlo.shape import Shape

_NAMES_LISTED = 20
_SHAPE = re.compile(r"(\w+)\[((?:[0-9]{1,18}(?:, ?[0-9]{1,18})*)?)\]")


def add_source_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", help="a file of HLO or StableHLO, an XLA dump folder, or - for standard input")
    parser.add_argument(
        "--module", metavar="NAME", help="which module of a dump folder or a file, by its name or number"
    )
    parser.add_argument("--kernel", metavar="NAME", help="only this kernel")
    parser.add_argument("--reform", action="store_true", help="dissolve the source's fusions and form our own")
    parser.add_argument("--shapes", metavar="'f32[8,4] ...'", help="the arguments of a source with dynamic shapes")
    group = parser.add_argument_group("compiler options", "Each is also a variable, FUSION_<NAME>.")
    for option in fields(Options):
        flag, description = "--" + option.name.replace("_", "-"), option.metadata["help"]
        if isinstance(option.default, bool):
            group.add_argument(flag, action=argparse.BooleanOptionalAction, help=description)
        else:
            group.add_argument(flag, help=description)


def options_from(arguments: argparse.Namespace) -> Options:
    return Options.resolve(**{option.name: getattr(arguments, option.name) for option in fields(Options)})


def source_from(arguments: argparse.Namespace) -> Path | bytes:
    """The source that the arguments name. Call it once, since standard input cannot be read again."""
    if arguments.source != STANDARD_STREAM:
        return Path(arguments.source)
    return sys.stdin.buffer.read(MAX_FILE_BYTES + 1) if sys.stdin else b""


def module_from(
    source: Path | bytes,
    arguments: argparse.Namespace,
    argument_shapes: Sequence[Shape] | None = None,
    allow_elided: bool = False,
) -> Module:
    shapes = argument_shapes if arguments.shapes is None else _parse_shapes(arguments.shapes)
    try:
        module = read_module(source, shapes, allow_elided=allow_elided, filename="<stdin>", module=arguments.module)
    except DynamicShapeError as error:
        raise DynamicShapeError(f"{arguments.source}: {error}: give them with --shapes") from None
    return module.map(dissolve_fusions) if arguments.reform else module


def _parse_shapes(text: str) -> list[Shape]:
    if _SHAPE.sub("", text).strip(" ,"):
        raise FusionError(f"--shapes is {text!r}, but must be like 'f32[8,4] s32[]'")
    found = _SHAPE.findall(text)
    return [Shape(dtypes.from_name(name), tuple(map(int, re.findall("[0-9]+", dims)))) for name, dims in found]


def find_kernel(planned: Planned, name: str) -> SharedKernel:
    """By its own name, or by that of any fusion that shares its code."""
    named = {call.plan.fusion.name: kernel for kernel in reversed(planned.kernels) for call in kernel.calls}
    named |= {kernel.name: kernel for kernel in planned.kernels}
    name = name.removeprefix("%")
    if name in named:
        return named[name]
    names = [kernel.name for kernel in planned.kernels]
    if len(names) > _NAMES_LISTED:
        nearest = ", ".join(difflib.get_close_matches(name, names, _NAMES_LISTED, 0))
        raise FusionError(f"there is no kernel {name}: of the {len(names)}, the nearest are {nearest}")
    raise FusionError(f"there is no kernel {name}: the kernels are {', '.join(names) or 'none'}")
