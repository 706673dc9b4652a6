"""The modules in a folder that `--xla_dump_to` wrote, and picking one of several."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from hlo.errors import FusionError
from hlo.frozen import frozen
from hlo.read.errors import SeveralModulesError

_DUMP_FILE = re.compile(
    r"(?:\d+\.)?module_(\d+)\.(?:(.+?)\.)??(?:(?:sm_[\d.]+\w?|gfx\w+)_)?(?:[a-z]+_)?(before|after)_optimizations"
    r"\.(txt|hlo\.pb)"
)
_MAX_LISTED = 50


@frozen
class DumpedModule:
    """One module of a dump. A proto is preferred to text, because it never leaves out a constant."""

    number: int
    name: str
    before: Path | None  # its file before optimisation
    after: Path | None

    @property
    def path(self) -> Path:
        """The optimised module, with XLA's fusions, if the dump has it."""
        path = self.after or self.before
        assert path is not None
        return path


def list_modules(folder: Path) -> list[DumpedModule]:
    try:
        names = sorted(os.listdir(folder), key=lambda name: (name.endswith(".pb"), name))
    except OSError as error:
        raise FusionError(f"{folder}: {error.strerror}") from None
    stages: dict[tuple[int, str], dict[str, Path]] = {}
    for name in names:
        if match := _DUMP_FILE.fullmatch(name):
            stages.setdefault((int(match[1]), match[2] or ""), {})[match[3]] = Path(folder, name)
    return [DumpedModule(*key, files.get("before"), files.get("after")) for key, files in sorted(stages.items())]


def choose(folder: Path, wanted: str | int | None) -> DumpedModule:
    """The module with that name or number, or the folder's only one."""
    modules = list_modules(folder)
    if not modules:
        raise FusionError(f"{folder}: it holds no module_*_optimizations.txt or .hlo.pb, as --xla_dump_to writes")
    listed = [Listed(each.number, each.name, "" if each.after else " (not optimised)") for each in modules]
    return modules[pick(listed, wanted, str(folder))]


class Listed(NamedTuple):
    """One of several modules in a folder or a file."""

    number: int
    name: str
    remark: str

    def __str__(self) -> str:
        return f"{self.number:4} {self.name}{self.remark}"


def pick(modules: Sequence[Listed], wanted: str | int | None, holder: str) -> int:
    """The position of the module with that name or number, or of the only one."""
    chosen = modules
    if wanted is not None:
        key = re.sub(r"^(?:module_)?0*(?=\d)", "", str(wanted))
        chosen = [each for each in modules if key in (str(each.number), each.name, f"{each.number}.{each.name}")]
    if len(chosen) == 1:
        return modules.index(chosen[0])
    problem = f"holds {len(chosen)} modules; pick one by name or number" if chosen else f"has no module {wanted}, but"
    listed = chosen or modules
    rest = [f"     and {len(listed) - _MAX_LISTED} more"] if len(listed) > _MAX_LISTED else []
    error = SeveralModulesError if wanted is None else FusionError
    raise error("\n".join([f"{holder} {problem}:", *map(str, listed[:_MAX_LISTED]), *rest]))
