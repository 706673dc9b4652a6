"""Modules as text, close to HLO's. The same module always prints the same."""

from __future__ import annotations

from typing import Any

from hlo.ir import Computation, Instruction, Literal, Module

_MAX_PRINTED_ELEMENTS = 32


def print_module(module: Module, *, sources: bool = True) -> str:
    """The module's computations, each after those that it calls. `sources` adds the user's lines as comments."""
    return f"HloModule {module.name}\n\n{_Printer(sources).all(module.entry, 'ENTRY ')}"


def print_computation(computation: Computation, *, sources: bool = True) -> str:
    """A computation, after those that it calls."""
    return _Printer(sources).all(computation, "")


class _Names:
    """Unique names. A repeated one gets the next free number."""

    def __init__(self) -> None:
        self.of: dict[Any, str] = {}
        self._last: dict[str, int] = {}

    def add(self, item: Instruction | Computation) -> str:
        name = item.name
        while name in self._last:
            self._last[item.name] += 1
            name = f"{item.name}.{self._last[item.name]}"
        self._last[name] = 0
        self.of[item] = f"%{name}"
        return self.of[item]


class _Printer:
    def __init__(self, sources: bool) -> None:
        self._sources = sources
        self._computations = _Names()

    def all(self, entry: Computation, prefix: str) -> str:
        self._computations.add(entry)
        texts, seen = [], set()
        stack = [(entry, False)]
        while stack:
            computation, expanded = stack.pop()
            if expanded:
                if computation is not entry:
                    self._computations.add(computation)
                texts.append(self._computation(computation))
            elif computation not in seen:
                seen.add(computation)
                stack.append((computation, True))
                called = [inner for each in computation.instructions for inner in each.computations()]
                stack += [(inner, False) for inner in reversed(called)]
        texts[-1] = prefix + texts[-1]
        return "\n".join(texts)

    def _computation(self, computation: Computation) -> str:
        names = _Names()
        roots, instructions = computation.roots, computation.instructions
        ends_in_root = len(roots) == 1 and roots[0] is instructions[-1]
        lines = [f"{self._computations.of[computation]} {{"]
        for instruction in instructions:
            marker = "ROOT " if ends_in_root and instruction is roots[0] else ""
            comment = f"  //{instruction.source.described()}" if self._sources and instruction.source else ""
            lines.append(f"  {marker}{names.add(instruction)} = {self._definition(instruction, names)}{comment}")
        if computation.effects:
            lines.append(f"  EFFECTS ({', '.join(names.of[effect] for effect in computation.effects)})")
        if not ends_in_root:
            lines.append(f"  ROOT ({', '.join(names.of[root] for root in roots)})")
        return "\n".join([*lines, "}\n"])

    def _definition(self, instruction: Instruction, names: _Names) -> str:
        shapes = ", ".join(map(str, instruction.shapes))
        shapes = shapes if len(instruction.shapes) == 1 else f"({shapes})"
        attributes = {name: self._attribute(value) for name, value in sorted(instruction.attributes.items())}
        inline = {"parameter": "number", "constant": "value"}.get(instruction.opcode)
        inside = attributes.pop(inline) if inline else ", ".join(names.of[each] for each in instruction.operands)
        listed = "".join(f", {name}={text}" for name, text in attributes.items())
        return f"{shapes} {instruction.opcode}({inside}){listed}"

    def _attribute(self, value: Any) -> str:
        if isinstance(value, Computation):
            return self._computations.of[value]
        if isinstance(value, Literal):
            return _elements(value.array) if value.array.size <= _MAX_PRINTED_ELEMENTS else "{...}"
        if isinstance(value, tuple):
            return "{" + ",".join(map(self._attribute, value)) + "}"
        if isinstance(value, bool):
            return str(value).lower()
        return value if isinstance(value, str) and value.isidentifier() else repr(value)


def _elements(array: Any) -> str:
    if array.ndim:
        return "{" + ", ".join(map(_elements, array)) + "}" if array.size else "{}"
    return str(array[()]).lower()
