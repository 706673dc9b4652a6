"""Where an instruction came from: a line of the user's program, and the layer that it belongs to."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import NamedTuple

# Dumps come from other machines, so a path is judged by its spelling alone.
_INSTALLED = re.compile(r"[/\\](?:site-packages|dist-packages|lib[/\\]python3\.\d+)[/\\]|^<frozen |third_party/py/")
_JITTED = re.compile(r"\b(?:jit|pjit|pmap|xla_pmap)\([^()]*\)")
_TRANSFORMATION = re.compile(r"\w+\(|\)")
_NOT_A_LAYER = re.compile(
    r"while|body|cond|body_pred|branch_\d+_fun|scan|checkpoint|remat2?|rematted_computation|closed_call|core_call|"
    r"shard_map|shmap_body|custom_[jv][vj]p_call\w*|jit|pjit|.*->.*|"
)
_MOST_LINES = 3


class Rank(IntEnum):
    """How much a line means to the user."""

    NONE = 0
    TEXT = 1  # a line of the HLO or StableHLO text
    INSTALLED = 2  # a frame in an installed package
    USER = 3  # a frame outside them


class Source(NamedTuple):
    """`scope` is JAX's name stack, which is `op_name` without the op. It prints as file:line."""

    file: str = ""
    line: int = 0
    rank: Rank = Rank.NONE
    scope: str = ""

    @staticmethod
    def frame(file: str, line: int) -> Source:
        return Source(file, line, Rank.INSTALLED if _INSTALLED.search(file) else Rank.USER)

    @property
    def layer(self) -> str:
        """The scope without JAX's own transformations and control flow, such as `Model/Block_0/Dense_1`."""
        return _layer(self.scope)

    @property
    def backward(self) -> bool:
        return "transpose(" in self.scope

    def called_from(self, call: Source | None) -> Source:
        """The source of this op in one call of its function. JAX's frames and scopes end at a function's edge."""
        if call is None:
            return self
        line = self if self.rank >= call.rank else call
        nested = call.scope and not self.scope.startswith(call.scope)
        return Source(*line[:3], f"{call.scope}/{self.scope}".rstrip("/") if nested else self.scope)

    def described(self) -> str:
        """For a message: ` in LAYER at FILE:LINE`, less what is unknown."""
        return (f" in {self.layer}" if self.layer else "") + (f" at {self}" if self.file else "")

    def __str__(self) -> str:
        return f"{self.file}:{self.line}" if self.file else ""


class Attribution(NamedTuple):
    """What the sources of a kernel's launches have in common. `lines` are file:line, the most frequent first."""

    layer: str = ""
    backward: bool = False
    lines: tuple[str, ...] = ()

    @staticmethod
    def of(sources: Sequence[Source]) -> Attribution:
        """In the layer, `*` stands for a part that differs, and `**` for any number of them."""
        paths = [source.layer.split("/") for source in sources if source.layer] or [[""]]
        depth = min(map(len, paths))
        parts = [_common_part([path[level] for path in paths]) for level in (*range(depth - 1), -1)]
        if depth < max(map(len, paths)):
            parts.insert(-1, "**")
        best = max(source.rank for source in sources)
        lines = Counter(str(source) for source in sources if source.file and source.rank == best).most_common()
        return Attribution("/".join(parts), all(each.backward for each in sources), tuple(line for line, _ in lines))

    @property
    def short_layer(self) -> str:
        return f"{self.layer} (backward)".lstrip() if self.backward else self.layer

    @property
    def short_lines(self) -> str:
        """Without folders, such as `model.py:9,21`."""
        places = [re.split(r"[/\\]", line)[-1].rpartition(":") for line in self.lines]
        numbers = sorted((number for file, _, number in places if file == places[0][0]), key=int)[:_MOST_LINES]
        return f"{places[0][0]}:{','.join(numbers)}{',...' * (len(numbers) < len(places))}" if places else ""


def _common_part(names: Sequence[str]) -> str:
    stems = {name.rstrip("0123456789") for name in names}
    return names[0] if len(set(names)) == 1 else f"{stems.pop()}*" if len(stems) == 1 else "*"


@lru_cache(maxsize=4096)
def _layer(scope: str) -> str:
    parts = _TRANSFORMATION.sub("", _JITTED.sub("", scope)).split("/")
    parts = [part for part in parts if not _NOT_A_LAYER.fullmatch(part)]
    # The gradient of a custom rule or of a checkpoint states the whole path a second time, from its root.
    parts = parts[len(parts) - 1 - parts[::-1].index(parts[0]) :] if parts else []
    return "/".join(part for number, part in enumerate(parts) if not number or part != parts[number - 1])
