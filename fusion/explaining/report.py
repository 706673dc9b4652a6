"""The explanation as plain data. It is what `--json` prints, and what the text and the page are made from."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from emitters.ir.fusion import Fusion
from emitters.work_maps import work_maps
from fusion.compiler import Planned
from fusion.explaining.schedules import describe_schedule
from fusion.measuring.costs import kernel_cost
from fusion.planning.kernels import SharedKernel
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from indexing import IndexingMap, fusion_maps

Report = dict[str, Any]


class Read(NamedTuple):
    output: Instruction
    input: Instruction
    map: IndexingMap


def module_report(planned: Planned, kernels: Sequence[SharedKernel]) -> Report:
    config, reports = planned.config, [_kernel_report(kernel) for kernel in kernels]
    if config.target.is_gpu:
        from fusion.gpu.resources import kernel_resources

        resources = kernel_resources(planned)
        for report, kernel in zip(reports, kernels, strict=True):
            report["gpu"] = resources[kernel.symbol]._asdict()
    return {
        "module": planned.module.name,
        "target": config.target.name,
        "cpu": config.target.cpu,
        "threads": config.threads,
        "arena_bytes": planned.program.arena_bytes,
        "foreign_calls": sorted({site["target"] for site in planned.program.foreign_sites}),
        "kernels": reports,
    }


def array_names(fusion: Fusion) -> dict[Instruction, str]:
    """A name of its own for each input and result, since instructions may share one."""
    names: dict[Instruction, str] = {}
    taken: set[str] = set()
    for number, value in enumerate((*fusion.inputs, *fusion.results)):
        names[value] = f"{value.name}#{number}" if value.name in taken else value.name
        taken.add(value.name)
    return names


def reads(fusion: Fusion, notes: list[str]) -> Iterator[Read]:
    """The maps from each output's index to each input's. Why any are missing goes to `notes`."""
    computation = fusion.as_computation()
    for number, output in enumerate(fusion.outputs):
        try:
            maps = fusion_maps(computation, number)
        except UnsupportedError as error:
            notes.append(f"no indexing maps for {output.name}: {error}")
            continue
        for value, parameter in zip(fusion.inputs, computation.parameters, strict=True):
            yield from (Read(output, value, found) for found in maps.get(parameter, ()))


def _kernel_report(kernel: SharedKernel) -> Report:
    plan, notes = kernel.plan, list[str]()
    fusion, hero, work, cost = plan.fusion, plan.hero, plan.work, kernel_cost(plan)
    names = array_names(fusion)

    def array(value: Instruction) -> Report:
        return {"name": names[value], "shape": str(fusion.stored_shape(value))}

    sources = (op.source for call in kernel.calls for op in call.plan.fusion.instructions)
    overwritten = {number: names[fusion.inputs[source]] for number, source in plan.aliases.items()}
    return {
        "name": kernel.name,
        "fusions": [call.plan.fusion.name for call in kernel.calls],
        "emitter": plan.emitter,
        "hero": {"name": hero.name, "opcode": hero.opcode, "shape": ", ".join(map(str, hero.shapes))},
        "refusals": [{"emitter": emitter, "reason": reason} for emitter, reason in plan.refusals],
        "inputs": [array(value) for value in fusion.inputs],
        "outputs": [array(value) | {"overwrites": overwritten.get(n)} for n, value in enumerate(fusion.outputs)],
        "indexing_maps": [
            {"output": names[read.output], "input": names[read.input], "map": str(read.map)}
            for read in reads(fusion, notes)
        ],
        "work_dimensions": {"groups": work.groups, "items": work.items, "tile": list(work.tile)},
        "work_maps": [
            {"array": names[each.array], "written": each.written, "map": str(each.map)} for each in work_maps(plan)
        ],
        "schedule": describe_schedule(plan.schedule),
        "bytes": {"read": cost.read_bytes, "written": cost.written_bytes, "scratch": plan.scratch_bytes},
        "flops": cost.flops,
        "sources": list(dict.fromkeys(filter(None, (hero.source, *sources)))),
        "notes": notes,
    }
