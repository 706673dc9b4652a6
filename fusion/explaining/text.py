"""The explanation for a terminal."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby

from fusion.explaining.report import Report
from fusion.runtime.artifact import LoopSummary
from fusion.wording import counted, microseconds, table
from hlo.provenance import Attribution
from indexing import WorkDimensions

_MOST_ROWS = 12


def report_text(report: Report, top: int) -> str:
    """The overview of the `top` costliest kernels, and their details if there are no others."""
    kernels = sorted(report["kernels"], key=lambda kernel: -_seconds(kernel))
    counts = ", ".join(f"{count} {name}" for name, count in Counter(k["emitter"] for k in kernels).most_common())
    threads = f" with {counted(report['threads'], 'thread')}" if report["threads"] else ""
    lines = [
        f"{report['module']} for {report['cpu']}{threads}: "
        f"{counted(len(kernels), 'kernel')}{f' ({counts})' if counts else ''}, "
        f"an arena of {report['arena_bytes']:,} bytes"
    ]
    for block in (
        _kernel_table(kernels, top),
        _layer_table(kernels, top),
        _loop_rows(report, top),
        opaque_rows(report),
    ):
        lines += ["", *rows] if (rows := list(block)) else []
    for kernel in report["kernels"]:
        if len(kernels) > top:
            lines += ["", "--kernel NAME explains one kernel, and --all every one."]
            break
        lines += ["", f"kernel {kernel['name']}"]
        for heading, texts in sections(kernel):
            shown = list(texts[:_MOST_ROWS])
            if len(texts) > _MOST_ROWS:
                shown.append(f"and {len(texts) - _MOST_ROWS} more, which --json lists")
            lines += [f"  {'' if number else heading:10}{row}" for number, row in enumerate(shown)]
    return "\n".join(lines) + "\n"


def _seconds(kernel: Report) -> float:
    return kernel["calls"] * kernel["predicted_seconds"]


def _calls(launches: Sequence[Report]) -> str:
    return f"{sum(launch['calls'] for launch in launches):,}" + "?" * (not all(each["exact"] for each in launches))


def _layer(where: Report) -> str:
    return Attribution(where["layer"], where["backward"]).short_layer


def _kernel_table(kernels: Sequence[Report], top: int) -> Iterator[str]:
    total = sum(map(_seconds, kernels)) or 1
    rows = [
        (
            *(f"{_seconds(k) / total:.1%}", microseconds(_seconds(k)), _calls(k["launches"])),
            *(k["name"], k["emitter"], k["line"], _layer(k)),
        )
        for k in kernels[:top]
    ]
    if rest := sum(map(_seconds, kernels[top:])):
        rows.append((f"{rest / total:.1%}", microseconds(rest), "", f"{len(kernels) - top:,} more", "", "", ""))
    yield from table(("share", "predicted us", "calls", "kernel", "emitter", "line", "layer"), rows, figures=3)
    if not all(launch["exact"] for kernel in kernels[:top] for launch in kernel["launches"]):
        yield "?: in a branch or in a loop of unknown length, which counts once"


def _layer_table(kernels: Sequence[Report], top: int) -> Iterator[str]:
    """Work outside any layer, such as an optimiser's, goes by its line."""
    seconds: dict[str, float] = defaultdict(float)
    launches = [(launch, kernel["predicted_seconds"]) for kernel in kernels for launch in kernel["launches"]]
    for launch, each in launches:
        seconds[launch["layer"] or launch["line"] or "unknown"] += launch["calls"] * each
    if len(seconds) > 1 and any(launch["layer"] for launch, _ in launches):
        total, ranked = sum(seconds.values()) or 1, sorted(seconds.items(), key=lambda item: -item[1])
        rows = [(f"{time / total:.1%}", microseconds(time), name) for name, time in ranked[: max(top // 2, 1)]]
        yield from table(("share", "predicted us", "layer, both passes"), rows, figures=2)


def _loop_rows(report: Report, top: int) -> Iterator[str]:
    yield from (str(LoopSummary(**loop)) for loop in report["loops"][:top])
    if len(report["loops"]) > top:
        yield f"and {len(report['loops']) - top} more loops, which --json lists"


def opaque_rows(report: Report) -> Iterator[str]:
    sites = Counter((site["target"], site["reason"]) for site in report["opaque"])
    for (target, reason), count in sites.most_common():
        yield f"not compiled: {target}{f' at {count} sites' * (count > 1)}: {reason}"


def sections(kernel: Report) -> Iterator[tuple[str, Sequence[str]]]:
    """Headings, each with its rows, of which there may be none."""
    hero, moved, served = kernel["hero"], kernel["bytes"], kernel["fusions"]
    yield "emitter", [kernel["emitter"]]
    yield "hero", [f"{hero['name']} = {hero['shape']} {hero['opcode']}"]
    yield "because", [kernel["reason"]]
    yield "refused", [f"{each['emitter']}: {each['reason']}" for each in kernel["refusals"]]
    yield "serves", [f"{len(served)} fusions: {', '.join(dict.fromkeys(served))}"] if len(served) > 1 else []
    yield "inputs", list(map(_array, kernel["inputs"]))
    yield "outputs", list(map(_array, kernel["outputs"]))
    yield "indexing", [f"{each['output']} <- {each['input']}: {each['map']}" for each in kernel["indexing_maps"]]
    accesses = [f"{'writes' if m['written'] else 'reads'} {m['array']}: {m['map']}" for m in kernel["work_maps"]]
    yield "work", [str(WorkDimensions(**kernel["work_dimensions"])), *accesses]
    yield "schedule", kernel["schedule"]
    yield "device", _device(kernel["gpu"]) if "gpu" in kernel else []
    scratch = f", {moved['scratch']:,} of scratch a thread" if moved["scratch"] else ""
    yield "bytes", [f"{moved['read']:,} read, {moved['written']:,} written{scratch}"]
    yield "flops", [f"{kernel['flops']:,} ({kernel['flops'] / max(moved['read'] + moved['written'], 1):.2f} a byte)"]
    yield "source", list(_by_file(kernel["sources"]))
    launched = {launch["layer"]: _layer(launch) for launch in kernel["launches"] if launch["layer"]}
    yield "layer", [*launched.values(), *(layer for layer in kernel["layers"] if layer not in launched)]
    yield "note", kernel["notes"]


def _device(gpu: Report) -> list[str]:
    grid, shared = " x ".join(map(str, gpu["grid"])), f"{gpu['workgroup_bytes']:,} bytes of workgroup memory"
    launch = f"a grid of {grid} groups of {gpu['threads']} threads, {shared}"
    if gpu["registers"] is None:
        return [launch, "registers and occupancy are unknown: Vulkan's driver decides them, and CUDA's need ptxas"]
    used = f"{gpu['registers']} registers, {gpu['spill_bytes']} bytes spilled"
    return [launch, f"{used}, {gpu['occupancy']:.0%} occupancy"]


def _by_file(sources: Sequence[str]) -> Iterator[str]:
    files: dict[str, list[int]] = {}
    for source in sources:
        if found := re.fullmatch(r"(.*):([0-9]{1,18})", source):
            files.setdefault(found[1], []).append(int(found[2]))
        else:
            yield source
    for file, lines in files.items():
        runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(lines)), lambda pair: pair[1] - pair[0])]
        yield f"{file}:{', '.join(f'{run[0]}-{run[-1]}' if run[1:] else str(run[0]) for run in runs)}"


def _array(array: Report) -> str:
    place = f", in the buffer of {array['overwrites']}" if array.get("overwrites") else ""
    return f"{array['name']} {array['shape']}{place}"
