"""The explanation for a terminal."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby

from fusion.explaining.report import Report
from fusion.wording import counted
from indexing import WorkDimensions

_MOST_ROWS = 12


def report_text(report: Report) -> str:
    kernels = report["kernels"]
    counts = ", ".join(f"{count} {name}" for name, count in Counter(k["emitter"] for k in kernels).most_common())
    threads = "" if any("gpu" in kernel for kernel in kernels) else f" with {counted(report['threads'], 'thread')}"
    lines = [
        f"{report['module']} for {report['cpu']}{threads}: "
        f"{counted(len(kernels), 'kernel')}{f' ({counts})' if counts else ''}, "
        f"an arena of {report['arena_bytes']:,} bytes"
    ]
    if report["foreign_calls"]:
        lines.append(f"foreign calls, which run only under JAX: {', '.join(report['foreign_calls'])}")
    for kernel in kernels:
        lines += ["", f"kernel {kernel['name']}"]
        for heading, rows in sections(kernel):
            shown = list(rows[:_MOST_ROWS])
            if len(rows) > _MOST_ROWS:
                shown.append(f"and {len(rows) - _MOST_ROWS} more, which --json lists")
            lines += [f"  {'' if number else heading:10}{row}" for number, row in enumerate(shown)]
    return "\n".join(lines) + "\n"


def sections(kernel: Report) -> Iterator[tuple[str, Sequence[str]]]:
    """Headings, each with its rows, of which there may be none."""
    hero, moved, served = kernel["hero"], kernel["bytes"], kernel["fusions"]
    yield "emitter", [kernel["emitter"]]
    yield "hero", [f"{hero['name']} = {hero['shape']} {hero['opcode']}"]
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
