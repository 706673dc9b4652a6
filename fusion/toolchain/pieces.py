"""The cache of machine code by piece: a kernel, a function that kernels share, or a driver with what it inlines.

A piece is known by the MLIR that was emitted for it, so what comes from the cache is what a compile would give. Pieces
are compiled in batches, and each keeps its batch's whole object. Their symbols are weak, so objects may overlap.
"""

from __future__ import annotations

import hashlib
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from mlir import ir

from emitters.ir.target import Config
from fusion.cache import Slot
from fusion.fingerprint import digest_of

_ANONYMOUS, _DIGITS = "fusion_kernel_", 40
_ANONYMOUS_NAME = re.compile(f"{_ANONYMOUS}[0-9]{{{_DIGITS}}}".encode())


# A process keeps the small pieces that many programs have in common, with or without a folder: at most 16 MiB.
_MOST_COMMON, _COMMON_BYTES = 256, 64 << 10
_common: dict[tuple[str, bytes], Piece] = {}


def anonymous(number: int) -> str:
    """A symbol that is replaced by a digest of its kernel, of the same length, in every object that refers to it.

    So a kernel's code does not depend on its place in a program, nor a driver's on which kernels it calls.
    """
    return f"{_ANONYMOUS}{number:0{_DIGITS}}"


class Piece(NamedTuple):
    """The object that holds a piece, and then those of the shared functions that this object calls."""

    objects: tuple[bytes, ...]
    calls_pool: bool


class Pieces:
    """Those of one compile. With no folder and no `memory`, nothing is found or kept."""

    def __init__(self, folder: Path | None, config: Config, memory: bool = False) -> None:
        self.found: dict[str, Piece] = {}
        self._memory = _common if memory else {}
        self._folder, self._config = folder, digest_of(config)
        self._slots: dict[str, Slot[Piece]] = {}
        self._claimed: dict[str, bool] = {}
        self._names: dict[bytes, bytes] = {}
        self._repeats: Counter[str] = Counter()

    def identify(self, modules: Sequence[ir.Module]) -> str:
        """The name of the piece that `modules` make up."""
        digest = hashlib.sha256()
        for module in modules:
            if "sym_name" in module.operation.attributes:
                del module.operation.attributes["sym_name"]
            module.operation.write_bytecode(SimpleNamespace(write=digest.update))
        content = digest.hexdigest()
        self._repeats[content] += 1  # no object may name one symbol twice
        return f"k{self._repeats[content]}_{content}"[: len(_ANONYMOUS) + _DIGITS]

    def identify_kernel(self, module: ir.Module, function: ir.Operation) -> str:
        """The same for a module with one public function. If that is anonymous, it takes the piece's name."""
        old = function.attributes["sym_name"].value
        if not old.startswith(_ANONYMOUS):
            return self.identify([module])
        function.attributes["sym_name"] = ir.StringAttr.get(_ANONYMOUS)
        name = self.identify([module])
        function.attributes["sym_name"] = ir.StringAttr.get(name)
        self._names[old.encode()] = name.encode()
        return name

    def __contains__(self, name: object) -> bool:
        """Whether a piece is in the cache, or has been claimed."""
        assert isinstance(name, str)
        if name not in self._slots:
            slot = self._slots[name] = Slot(self._folder, lambda: ("piece", name, self._config))
            if piece := self._memory.get((name, self._config)) or slot.load():
                self.found[name] = piece
        return name in self.found or name in self._claimed

    def claim(self, name: str, is_common: bool = False) -> bool:
        """Whether the caller is to compile a piece, and `keep` it. A common one is kept in memory too."""
        is_new = name not in self
        self._claimed[name] = is_common
        return is_new

    def keep(self, names: Iterable[str], piece: Piece) -> None:
        for name in names:
            self._slots[name].store(piece)
            self.found[name] = piece
            if self._claimed[name] and sum(map(len, piece.objects)) <= _COMMON_BYTES:
                if len(self._memory) >= _MOST_COMMON:
                    self._memory.clear()
                self._memory[name, self._config] = piece

    def objects(self) -> tuple[bytes, ...]:
        """All that was found or kept, ready to link."""
        distinct = dict.fromkeys(image for _, piece in sorted(self.found.items()) for image in piece.objects)
        return tuple(_ANONYMOUS_NAME.sub(lambda old: self._names.get(old[0], old[0]), image) for image in distinct)
