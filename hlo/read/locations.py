"""Decoding MLIR locations: an op's name, its name stack and the innermost of the user's frames."""

from __future__ import annotations

import re
from collections.abc import Mapping

from jaxlib.mlir import ir

from hlo.provenance import Rank, Source

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_.-]+")


def hlo_name(text: str) -> str:
    """The last part of a scoped name, with only such characters as HLO allows."""
    return _NOT_IN_NAMES.sub("_", text.rpartition("/")[2]).strip("_")[:100]


class Locations:
    """Locations are uniqued, and ops share most of their frames, so each part is decoded once.

    `filename` stands in for "-", which MLIR calls text parsed from memory. `lines` says where in that file the ops of
    those names are, if the module was converted from HLO.
    """

    def __init__(self, filename: str, lines: Mapping[str, int] | None = None) -> None:
        self._filename, self._lines = filename, lines or {}
        self._decoded: dict[ir.Location, tuple[str, Source | None]] = {}
        self._frames: dict[ir.Location, Source] = {}

    def decode(self, location: ir.Location) -> tuple[str, Source | None]:
        """The op's own name, which may be empty, and its source."""
        found = self._decoded.get(location)
        if found is None:
            scoped, frames = _named(location)
            name, source = hlo_name(scoped), self._best_frame(frames)
            if not source.file and name in self._lines:
                source = Source(self._filename, self._lines[name], Rank.TEXT)
            if scope := scoped.rpartition("/")[0]:
                source = Source(source.file, source.line, source.rank, scope)
            found = self._decoded[location] = name, source if source.file or scope else None
        return found

    def _best_frame(self, location: ir.Location) -> Source:
        """The innermost frame of the highest rank."""
        best = self._frames.get(location)
        if best is not None:
            return best
        best, pending = Source(), [location]
        while pending and best.rank < Rank.USER:
            part = pending.pop()
            kind = type(part)
            if kind is ir.NameLoc:
                pending.append(part.child_loc)
            elif kind is ir.CallSiteLoc:
                pending += (part.caller, part.callee)
            elif kind is ir.FusedLoc:
                pending += reversed(part.locations)
            elif kind is ir.FileLineColLoc and (frame := self._frame(part)).rank > best.rank:
                best = frame
        self._frames[location] = best
        return best

    def _frame(self, location: ir.FileLineColLoc) -> Source:
        if location not in self._frames:
            if (file := location.filename) != "-":
                frame = Source.frame(file, location.start_line)
            else:  # in HLO's metadata it is some other text that MLIR once parsed
                frame = Source() if self._lines else Source(self._filename, location.start_line, Rank.TEXT)
            self._frames[location] = frame
        return self._frames[location]


def _named(location: ir.Location) -> tuple[str, ir.Location]:
    """The op's scoped name, and the location that holds its frames."""
    name, inner = "", location
    while not name or name.endswith(":"):  # JAX puts "primitive:" around the real name
        if type(inner) is ir.FusedLoc and inner.locations:
            return _named(inner.locations[0])[0], location
        if type(inner) is not ir.NameLoc:
            break
        name, inner = inner.name_str, inner.child_loc
    return name, inner
