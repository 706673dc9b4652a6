"""The explanation as plain data. It is what `--json` prints, and what the text and the page are made from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from emitters.ir.fusion import Fusion
from emitters.ir.target import Config
from fusion.backends import backend_for
from fusion.planning.counts import kernel_cost
from fusion.planning.kernels import SharedKernel
from fusion.planning.origins import Origin, origins, working_ops
from fusion.planning.planned import Planned
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.provenance import Attribution, Source
from hlo.read.opaque import site_refusal
from indexing import IndexingMap, fusion_maps

Report = dict[str, Any]


class ReadReport(NamedTuple):
    output: Instruction
    input: Instruction
    map: IndexingMap


def module_report(planned: Planned, kernels: Sequence[SharedKernel], detailed: bool = True) -> Report:
    """Without `detailed`, a kernel has only what the overview shows, which is much quicker to find."""
    config, found = planned.config, origins(planned.block)
    reports = [_overview(kernel, config, found) for kernel in kernels]
    if detailed:
        reports = [_detailed(report, kernel) for report, kernel in zip(reports, kernels, strict=True)]
        notes = backend_for(config).notes(planned)
        reports = [report | dict(notes.get(k.symbol, {})) for report, k in zip(reports, kernels, strict=True)]
    sites = [(site, found[site]) for site in found if isinstance(site, Instruction)]
    return {
        "module": planned.module.name,
        "target": config.target.name,
        "cpu": config.target.cpu,
        "threads": backend_for(config).threads,
        "arena_bytes": planned.program.arena_bytes,
        "foreign_calls": sorted({site["target"] for site, _ in sites}),
        "opaque": [
            {"name": site.name, "target": site["target"], "reason": site_refusal(site), **_launch(origin)}
            for site, origin in sites
        ],
        "loops": [loop._asdict() for loop in backend_for(config).loops(planned)],
        "kernels": reports,
    }


def _where(sources: Sequence[Source]) -> Report:
    common = Attribution.of(sources)
    line = {"source": "".join(common.lines[:1]), "line": common.short_lines}
    return {"layer": common.layer, "backward": common.backward, **line}


def _launch(origin: Origin) -> Report:
    return _where([origin.source]) | {"scope": origin.source.scope, "calls": origin.runs, "exact": origin.exact}


def _overview(kernel: SharedKernel, config: Config, found: Mapping[Any, Origin]) -> Report:
    launches, cost = [found[call.plan.fusion] for call in kernel.calls], kernel_cost(kernel.plan)
    return {
        "name": kernel.name,
        "emitter": kernel.plan.emitter,
        **_where([launch.source for launch in launches]),
        "calls": sum(launch.runs for launch in launches),
        "predicted_seconds": backend_for(config).predicted_seconds(kernel),
        "launches": list(map(_launch, launches)),
        "bytes": {"read": cost.read_bytes, "written": cost.written_bytes, "scratch": kernel.plan.scratch_bytes},
        "flops": cost.flops,
    }


def array_names(fusion: Fusion) -> dict[Instruction, str]:
    """A name of its own for each input and result, since instructions may share one."""
    names: dict[Instruction, str] = {}
    taken: set[str] = set()
    for number, value in enumerate((*fusion.inputs, *fusion.results)):
        names[value] = f"{value.name}#{number}" if value.name in taken else value.name
        taken.add(value.name)
    return names


def reads(fusion: Fusion, notes: list[str]) -> Iterator[ReadReport]:
    """The maps from each output's index to each input's. Why any are missing goes to `notes`."""
    computation = fusion.as_computation()
    for number, output in enumerate(fusion.outputs):
        try:
            maps = fusion_maps(computation, number)
        except UnsupportedError as error:
            notes.append(f"no indexing maps for {output.name}: {error}")
            continue
        for value, parameter in zip(fusion.inputs, computation.parameters, strict=True):
            yield from (ReadReport(output, value, found) for found in maps.get(parameter, ()))


def _detailed(overview: Report, kernel: SharedKernel) -> Report:
    plan, notes = kernel.plan, list[str]()
    fusion, hero, work = plan.fusion, plan.hero, plan.work
    names = array_names(fusion)

    def array(value: Instruction) -> Report:
        return {"name": names[value], "shape": str(fusion.stored_shape(value))}

    every = (op for call in kernel.calls for op in working_ops(call.plan.fusion))
    sources = list(dict.fromkeys(op.source for op in every if op.source))
    best = max((source.rank for source in sources), default=0)
    lines = (str(source) for source in sources if source.rank == best)
    overwritten = {number: names[fusion.inputs[source]] for number, source in plan.aliases.items()}
    return overview | {
        "fusions": [call.plan.fusion.name for call in kernel.calls],
        "hero": {"name": hero.name, "opcode": hero.opcode, "shape": ", ".join(map(str, hero.shapes))},
        "reason": plan.reason,
        "refusals": [{"emitter": emitter, "reason": reason} for emitter, reason in plan.refusals],
        "inputs": [array(value) for value in fusion.inputs],
        "outputs": [array(value) | {"overwrites": overwritten.get(n)} for n, value in enumerate(fusion.outputs)],
        "indexing_maps": [
            {"output": names[read.output], "input": names[read.input], "map": str(read.map)}
            for read in reads(fusion, notes)
        ],
        "work_dimensions": {"groups": work.groups, "items": work.items, "tile": list(work.tile)},
        "work_maps": [
            {"array": names[each.array], "written": each.written, "map": str(each.map)} for each in plan.work_maps()
        ],
        "schedule": plan.schedule_lines(),
        "sources": list(dict.fromkeys(filter(None, (overview["source"], *lines)))),
        "layers": list(dict.fromkeys(source.layer for source in sources if source.layer)),
        "notes": notes,
    }
