"""Ops that can be looked at and not run. Each becomes a custom call, so the kernels around it are planned as usual."""

from __future__ import annotations

import re
from typing import NamedTuple

from hlo.ir import Instruction

_COLLECTIVES = frozenset((
    "all-gather", "all-reduce", "all-to-all", "collective-broadcast", "collective-permute", "collective-reduce",
    "ragged-all-to-all", "reduce-scatter",
))  # fmt: skip
_TRANSFERS = frozenset(("send", "send-done", "recv", "recv-done", "infeed", "outfeed"))
_BOUNDED = frozenset(("set-dimension-size", "get-dimension-size", "dynamic-reshape", "PadToStatic", "SliceToDynamic"))
_WITHOUT_STABLEHLO = frozenset(("rng-get-and-update-state", "scaled-dot", "ragged-dot", "scan", "shuffle"))
_IDENTITIES = frozenset(("partition-id", "replica-id"))
_SEVERAL_DEVICES = re.compile(r"\b(?:num_partitions|replica_count)=(?!1\b)")
_RESTATED = _COLLECTIVES | _IDENTITIES | _TRANSFERS | _WITHOUT_STABLEHLO
_ASYNC = re.compile(r"(.+)-(start|update|done)")
_MENTIONED = re.compile(rf"(?:{'|'.join(sorted(_RESTATED))}|-start|-done)\(")
_INSTRUCTION = re.compile(r"(\s*(?:ROOT )?)%(\S+) = (.+?) ([a-z][a-z0-9-]*)\(([^()]*)\)(.*)")
_METADATA = re.compile(r', metadata=\{(?:"(?:[^"\\]|\\.)*+"|[^"}])*+\}')
_OF_THE_PAIR = re.compile(r', (?:async_execution_thread="[^"]*"|cross_program_prefetch_index=\d+)')
_ACCELERATOR_LIBRARY = re.compile(r"__(?:cu|gpu\$|triton|op\$)|cu[a-z]*_|hip[a-z]*_|te_|mosaic|triton|tpu_|cutlass")


def why_it_cannot_run(target: str) -> str | None:
    """The reason for a custom call's target, or for an op by its name in HLO or StableHLO, if its kind is known."""
    opcode = re.sub(r"^(?:stable|m)hlo\.", "", target).replace("_", "-")
    if (half := _ASYNC.fullmatch(opcode)) and opcode not in _TRANSFERS:
        opcode = half[1]
    if opcode in _COLLECTIVES or opcode in _IDENTITIES:
        return "it needs the program's other devices, which only JAX provides"
    if opcode in _TRANSFERS:
        return "it exchanges data with another device or with the host"
    if opcode in _BOUNDED:
        return "it uses a dimension whose size is only known at run time"
    if opcode in _WITHOUT_STABLEHLO or opcode in ("async", "copy", "fusion", "call"):
        return "this op is not supported"
    if _ACCELERATOR_LIBRARY.match(target):
        return "it calls a library for a GPU or a TPU"
    return None


def site_refusal(site: Instruction) -> str:
    """Why a custom call cannot run outside JAX."""
    reason = dict(site["config"]).get("refusal") or why_it_cannot_run(site["target"])
    return reason or "it calls code outside the module, and can only run under JAX with a CPU handler of that name"


class _Line(NamedTuple):
    """One instruction, as XLA prints it."""

    indent: str
    name: str
    shape: str
    opcode: str
    operands: str
    attributes: str

    def __str__(self) -> str:
        return f"{self.indent}%{self.name} = {self.shape} {self.opcode}({self.operands}){self.attributes}"


def needs_restating(text: str) -> bool:
    return _MENTIONED.search(text) is not None


def restated(printed: str) -> str:
    """HLO text as XLA prints it, without the ops that its conversion to StableHLO refuses or cannot verify.

    An asynchronous pair becomes the op that it wraps, in the place of its `done`. The rest become custom calls.
    """
    lines: list[str | _Line] = []
    starts: dict[str, list[int]] = {}  # for a start or an update: its line, and those of the ones before it
    for text in printed.split("\n"):
        found = _INSTRUCTION.fullmatch(text) if needs_restating(text) or "-update(" in text else None
        lines.append(line := _Line(*found.groups()) if found else text)
        if isinstance(line, str) or line.opcode in _TRANSFERS or not (half := _ASYNC.fullmatch(line.opcode)):
            continue
        chain = [] if half[2] == "start" else starts.pop(line.operands.removeprefix("%"), None)
        if chain is not None and half[2] != "done":
            starts[line.name] = [*chain, len(lines) - 1]
        elif chain and isinstance(start := lines[chain[0]], _Line):
            lines[-1] = _synchronous(start, line)
            for number in chain:
                lines[number] = ""
    alone = not _SEVERAL_DEVICES.search(printed.partition("\n")[0])
    return "\n".join(line if isinstance(line, str) else str(_as_custom_call(line, alone)) for line in lines)


def _synchronous(start: _Line, done: _Line) -> _Line:
    opcode, attributes = start.opcode.removesuffix("-start"), _OF_THE_PAIR.sub("", start.attributes)
    if opcode == "async":
        opcode, attributes = "call", attributes.replace(", calls=", ", to_apply=")
    if not _METADATA.search(attributes):  # the op keeps the name of the start
        attributes += f', metadata={{op_name="{start.name}"}}'
    return done._replace(opcode=opcode, operands=start.operands, attributes=attributes)


def _as_custom_call(line: _Line, alone: bool) -> _Line:
    """A device that is `alone` is number 0, and its collectives return their operands. The importer sees to those."""
    known = line.opcode in _RESTATED or _ASYNC.fullmatch(line.opcode)
    if not known or (alone and (line.opcode in _IDENTITIES or ", replica_groups={{0}}" in line.attributes)):
        return line
    metadata = "".join(_METADATA.findall(line.attributes)[:1])
    effect = "" if line.opcode in _WITHOUT_STABLEHLO | _IDENTITIES else ", custom_call_has_side_effect=true"
    return line._replace(opcode="custom-call", attributes=f', custom_call_target="{line.opcode}"{effect}{metadata}')
