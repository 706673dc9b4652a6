"""Print any stage of a module's compilation, for any target and variant."""

from __future__ import annotations

import argparse
from collections.abc import Iterator

from fusion.backends import backend_for
from fusion.checking.export import to_hlo
from fusion.checking.rewrites import with_signature
from fusion.cli.output import STANDARD_STREAM, write_output
from fusion.cli.source import add_source_arguments, find_kernel, module_from, options_from, source_from
from fusion.compiler import plan
from fusion.options import Options
from fusion.planning.kernels import SharedKernel
from fusion.toolchain.pipeline import LLVM_STAGES
from fusion.wording import printable
from hlo.errors import FusionError
from hlo.ir import Module
from hlo.passes import pipeline
from hlo.printer import print_module
from hlo.provenance import Rank
from hlo.read import DynamicShapeError, ElidedConstantError

_STAGE_HELP = (
    "imported, hlo (optimized), fusions, program (the buffers and the steps), mlir (the scheduled kernels: the "
    "default), emitted (with the driver), llvm, asm, object, or the name of a pass. For a GPU: ptx, amdgcn or spirv, "
    "and launch (their description). `list` names them all"
)
_LOCATIONS_HELP = "print layers and lines as MLIR locations (default: if the source has the lines of a program)"
_RUNNABLE = ("object", "ptx", "spirv")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_source_arguments(parser)
    parser.add_argument("--stage", default="mlir", help=_STAGE_HELP)
    parser.add_argument("--locations", action=argparse.BooleanOptionalAction, help=_LOCATIONS_HELP)
    parser.add_argument("-o", "--output", metavar="FILE", default=STANDARD_STREAM, help="default: standard output")


def main(arguments: argparse.Namespace) -> int:
    options, wanted = options_from(arguments), arguments.stage
    # A constant that the text leaves out is as good as any for looking at, but an object file is for running.
    source, elided = source_from(arguments), False
    try:
        module = module_from(source, arguments, allow_elided=wanted not in (*_RUNNABLE, "hlo"))
    except (ElidedConstantError, DynamicShapeError):
        if wanted != "hlo":
            raise
        module, elided = module_from(source, arguments, allow_elided=True), True
    names: list[str] = []
    for name, text in _stages(module, options, arguments, elided):
        names.append(name if name not in names else f"{name}.{sum(n.split('.')[0] == name for n in names) + 1}")
        if names[-1] == wanted:
            write_output(arguments.output, printable(text) if isinstance(text, str) else text)
            return 0
    if wanted != "list":
        raise FusionError(f"there is no stage {wanted} here: the stages are {', '.join(names)}")
    write_output(arguments.output, "".join(f"{name}\n" for name in names))
    return 0


def _stages(
    module: Module, options: Options, arguments: argparse.Namespace, elided: bool
) -> Iterator[tuple[str, str | bytes]]:
    """Each stage as it is reached. Text that takes work to make is left empty unless it is the one wanted."""
    kernel_name, wanted, located = arguments.kernel, arguments.stage, arguments.locations
    if not kernel_name:
        yield "imported", print_module(module) if wanted == "imported" else ""
        optimized = module
        if wanted not in ("fusions", "program", "mlir", *LLVM_STAGES):
            for name, optimized in pipeline.stages(module, options.strict_ieee):
                yield name, print_module(optimized) if wanted.split(".")[0] == name else ""
            optimized = optimized.map(lambda entry: with_signature(entry, module.entry))
            yield "hlo", to_hlo(optimized, not elided) if wanted == "hlo" else ""
    planned = plan(module, options)
    if located is None:
        heroes = (kernel.plan.hero for kernel in planned.kernels)
        located = any(hero.source and hero.source.rank >= Rank.INSTALLED for hero in heroes)
    if located and wanted not in _RUNNABLE:
        planned = planned.configured(located=True)
    kernels = [find_kernel(planned, kernel_name)] if kernel_name else planned.kernels
    if kernel_name:
        yield "hlo", to_hlo(_alone(kernels[0]), not elided) if wanted == "hlo" else ""
        yield "fusions", _fusion_text(kernels[0])
    else:
        yield "fusions", "\n".join(map(_fusion_text, kernels)) if wanted == "fusions" else ""
        yield "program", str(planned.program)
    numbers = map(planned.kernels.index, kernels)
    yield "mlir", planned.kernel_text(*numbers) if wanted == "mlir" else ""
    yield from backend_for(planned.config).stages(planned, kernels[0] if kernel_name else None, wanted, options.profile)


def _fusion_text(kernel: SharedKernel) -> str:
    plan = kernel.plan
    return f"// {kernel.name}: {plan.emitter}, {plan.work}\n{print_module(_alone(kernel))}"


def _alone(kernel: SharedKernel) -> Module:
    return Module(kernel.name, kernel.plan.fusion.as_computation())
