"""One block while its values get buffers: what it may overwrite, and how its roots get to where they are due."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from fusion.planning.liveness import Liveness, set_bits
from fusion.planning.program import Copy, Operation, ProgramBuffer
from fusion.planning.storage import Ledger, is_small
from hlo.ir import Instruction
from hlo.shape import Shape


class Scope:
    """`owned` are the outer buffers that the block may overwrite, and `targets` has the buffer that a root is due in.

    With `registers`, small values go on the stack. With `rotates`, the block is a loop's body, where a large root that
    misses its target costs no copy.
    """

    def __init__(
        self,
        storage: Ledger,
        liveness: Liveness,
        parameters: Sequence[ProgramBuffer],
        owned: Iterable[ProgramBuffer] = (),
        targets: Mapping[int, ProgramBuffer] | None = None,
        registers: bool = False,
        rotates: bool = False,
    ) -> None:
        self.storage, self.liveness, self.targets = storage, liveness, targets or {}
        self.registers, self.rotates = registers, rotates
        self.start = storage.now + 1
        self.step = 0
        self.operations: list[Operation] = []
        self.local: set[ProgramBuffer] = set()
        self._owned = set(owned)
        self._root_numbers = {buffer: number for number, buffer in self.targets.items()}
        self._buffers: dict[Instruction, ProgramBuffer] = {}
        self._needed_until: dict[ProgramBuffer, int] = {}
        for parameter, buffer in zip(liveness.block.computation.parameters, parameters, strict=True):
            self.define(parameter, buffer)

    def buffer(self, value: Instruction) -> ProgramBuffer:
        value = self.liveness.source(value)
        return self._buffers.get(value) or self.storage.constant(value)

    def define(self, value: Instruction | None, buffer: ProgramBuffer) -> None:
        if value is not None:
            self._buffers[value] = buffer
            last_use = self.liveness.last_use.get(value, -1)
            self._needed_until[buffer] = max(last_use, self._needed_until.get(buffer, -1))

    def new(self, like: Shape | ProgramBuffer, registers: bool = False) -> ProgramBuffer:
        buffer = self.storage.new(like, registers or self.registers)
        self.local.add(buffer)
        return buffer

    def copy(self, target: ProgramBuffer, source: ProgramBuffer) -> ProgramBuffer:
        self.storage.use((target, source))
        if target.bytes:
            self.operations.append(Copy(target, source))
        return target

    def duplicate(self, source: ProgramBuffer, registers: bool = False) -> ProgramBuffer:
        return self.copy(self.new(source, registers), source)

    def may_overwrite(self, buffer: ProgramBuffer) -> bool:
        """Whether the buffer is writable, and no step after this one needs what it holds."""
        return (buffer in self.local or buffer in self._owned) and self._needed_until[buffer] <= self.step

    def drawback(self, buffer: ProgramBuffer, value: Instruction | None) -> int | None:
        """How bad a home `buffer` is for `value`, from 0, or None if a new buffer is the better one."""
        destinations = 0 if value is None else self.liveness.destinations.get(value, 0)
        root = self._root_numbers.get(buffer)
        if root is not None and destinations >> root & 1:
            return 0
        if not destinations:
            return 1 if root is None else None
        targets = [self.targets[number] for number in set_bits(destinations) if number in self.targets]
        vacant = [target for target in targets if self._needed_until.get(target, -1) < self.step]
        if buffer in self.local:
            return 1 if not vacant or any(self.storage.can_merge(buffer, target) for target in vacant) else None
        return 2 if self.rotates and not vacant and not is_small(buffer) else None

    def roots(self, numbers: Iterable[int]) -> dict[int, ProgramBuffer]:
        """The buffers of these roots, which stay in use up to now."""
        roots = {number: self.buffer(self.liveness.roots[number]) for number in numbers}
        self.storage.use(roots.values())
        return roots

    def merge(self, buffer: ProgramBuffer, target: ProgramBuffer) -> bool:
        """Coalesce `buffer` into `target`, if their live ranges allow it, so that no copy is needed."""
        possible = buffer in self.local and self.storage.can_merge(buffer, target)
        if possible:
            self.storage.merge(buffer, target, self.start)
        return possible

    def deliver(self, roots: Mapping[int, ProgramBuffer]) -> None:
        """Get these roots into their targets, by copying only those that cannot be computed there."""
        merged: dict[ProgramBuffer, ProgramBuffer] = {}
        for number, buffer in roots.items():
            if self.merge(buffer, self.targets[number]):
                merged[buffer] = self.targets[number]
        moves = {self.targets[number]: merged.get(buffer, buffer) for number, buffer in roots.items()}
        self._move({target: source for target, source in moves.items() if target is not source})

    def _move(self, moves: dict[ProgramBuffer, ProgramBuffer]) -> None:
        """Copy into each key from its value, as if all at once."""
        storage, readers = self.storage, Counter(moves.values())
        ready = [target for target in reversed(moves) if not readers[target]]
        while moves:
            if not ready:  # only cycles are left
                target = next(iter(moves))
                ready.append(moves[target])
                moves[target] = self.duplicate(moves[target])
            target = ready.pop()
            source = moves.pop(target)
            storage.lend(target, max(storage.last_use[target] + 1, self.start), storage.now)
            self.copy(target, source)
            readers[source] -= 1
            if source in moves and not readers[source]:
                ready.append(source)
