"""The explanation as one self-contained page. Names reach it only as JSON, and its script shows them only as text."""

from __future__ import annotations

import base64
import hashlib
import json
from collections.abc import Iterator, Sequence
from importlib import resources
from typing import Any

from fusion.backends import backend_for
from fusion.explaining.graphs import fusion_graph, module_graph
from fusion.explaining.report import Report, array_names, reads
from fusion.explaining.text import opaque_rows, sections
from fusion.planning.kernels import SharedKernel
from fusion.planning.planned import Planned
from hlo.errors import FusionError
from hlo.ir import Instruction
from hlo.printer import print_computation
from indexing import IndexingMap
from indexing.expr import Atom, Division, Expr, Mod

# A kernel's stages are a few hundred kilobytes of text, so only the costliest kernels of a large module get them all.
KERNELS_WITH_STAGES = 16

_IN_OVERVIEW = (
    "name", "emitter", "layer", "backward", "source", "line", "calls", "launches", "predicted_seconds",
    "measured_seconds",
)  # fmt: skip

_PAGE = """<!DOCTYPE html>
<html lang="en">
<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src {style_hash}; script-src {code_hash}">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>fusion explain</title>
<style>{style}</style>
<body>
<noscript>This page needs JavaScript. fusion explain prints the same as text.</noscript>
<script type="application/json" id="data">{data}</script>
<script>{code}</script>
</body>
</html>
"""


def report_page(report: Report, planned: Planned, kernels: Sequence[SharedKernel]) -> str:
    """A kernel's report may also have `measured_seconds`, of all its calls in one run of the module."""
    weights = [
        facts.get("measured_seconds", facts["calls"] * facts["predicted_seconds"]) for facts in report["kernels"]
    ]
    staged = sorted(range(len(kernels)), key=lambda number: -weights[number])[:KERNELS_WITH_STAGES]
    numbers = {call.plan.fusion: number for number, kernel in enumerate(kernels) for call in kernel.calls}
    data = report | {
        "graph": module_graph(planned.block, numbers),
        "opaque": list(opaque_rows(report)),
        "kernels": [
            {
                **{key: facts[key] for key in _IN_OVERVIEW if key in facts},
                "sections": [section for section in sections(facts) if section[1]],
                "graph": fusion_graph(kernel.plan),
                "touches": _touches(kernel),
                "stages": list(_stages(planned, kernel, number in staged)),
            }
            for number, (kernel, facts) in enumerate(zip(kernels, report["kernels"], strict=True))
        ],
    }
    style, code = _resource("page.css"), _resource("overview.js") + _resource("page.js")
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return _PAGE.format(style=style, code=code, style_hash=_hash(style), code_hash=_hash(code), data=text)


def _resource(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def _stages(planned: Planned, kernel: SharedKernel, lowered: bool) -> Iterator[tuple[str, str | None]]:
    """A pass that changed nothing has no text."""
    yield "hlo", print_computation(kernel.plan.fusion.as_computation())
    if not lowered:
        yield "more", f"Only the {KERNELS_WITH_STAGES} costliest kernels are lowered here. Pick this one with --kernel."
        return
    previous = None
    try:
        for name, text in backend_for(planned.config).kernel_stages(planned, kernel):
            if isinstance(text, str):
                yield name, None if text == previous else text
                previous = text
    except FusionError as error:
        yield "error", str(error)


def _touches(kernel: SharedKernel) -> dict[str, Any]:
    """What a work item touches, or where the emitter states no work maps, what an element of the first output reads."""
    plan, fusion = kernel.plan, kernel.plan.fusion
    accesses: list[tuple[Instruction, bool, IndexingMap]] = list(plan.work_maps())
    by_work = bool(accesses)
    if not by_work:
        output = fusion.outputs[0]
        accesses = [(read.input, False, read.map) for read in reads(fusion, []) if read.output is output]
        accesses.append((output, True, IndexingMap.identity(output.dims)))
    arrays: dict[Instruction, dict[str, Any]] = {}
    names = array_names(fusion)
    for array, written, found in sorted(accesses, key=lambda access: access[1]):
        if not found.is_known_empty and array.shape.size:
            entry = {"name": names[array], "dims": array.dims, "written": written, "maps": []}
            arrays.setdefault(array, entry)["maps"].append(_map(found))
    return {"by_work": by_work, "arrays": list(arrays.values())}


def _map(found: IndexingMap) -> dict[str, Any]:
    return {
        "dimensions": found.dimensions,
        "ranges": found.ranges,
        "runtime": found.runtime,
        "results": list(map(_expr, found.results)),
        "constraints": [(_expr(expr), low, high) for expr, low, high in found.constraints],
    }


def _expr(expr: Expr) -> list[Any]:
    return [expr.offset, *((scale, _atom(atom)) for atom, scale in expr.terms)]


def _atom(atom: Atom) -> Any:
    if isinstance(atom, Division):
        return "mod" if isinstance(atom, Mod) else "floordiv", _expr(atom.dividend), atom.divisor
    return repr(atom)
