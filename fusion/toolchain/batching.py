"""Merging many small MLIR modules into a few, since each module has a fixed cost in MLIR and in LLVM."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mlir import ir

from emitters.values.builder.editing import find_ops
from emitters.values.builder.marks import SHARED
from fusion.toolchain.codegen import Effort
from fusion.toolchain.lowering import COLD, INLINE, verify
from fusion.toolchain.pieces import Pieces
from hlo.errors import FusionError

# On Zen 3 a batch has a fixed cost of 2 ms, and this many ops take about 25. Threads wait for the last batch.
BATCH_OPS = 200
# Batches start at this size and grow, so that the other cores have work early, and have some in a small program.
_FIRST_BATCH_OPS = 25

_FUNCTIONS = ("func.func", "llvm.func")


@dataclass
class Symbols:
    """The top-level ops of one module, by name."""

    module: ir.Module
    public: dict[str, ir.Operation] = field(default_factory=dict)
    private: dict[str, ir.Operation] = field(default_factory=dict)
    declared: dict[str, ir.Operation] = field(default_factory=dict)
    inlined: set[str] = field(default_factory=set)

    @staticmethod
    def of(module: ir.Module) -> Symbols:
        symbols = Symbols(module)
        for view in module.body.operations:
            op = view.operation
            attributes = op.attributes
            if "sym_name" not in attributes:
                raise FusionError(f"a module may hold only functions and globals, not {op.name}")
            name = attributes["sym_name"].value
            if op.name not in _FUNCTIONS:
                symbols.private[name] = op
            elif not len(op.regions[0].blocks):
                symbols.declared[name] = op
            else:
                (symbols.private if _is_private(attributes) else symbols.public)[name] = op
                if INLINE in attributes:
                    symbols.inlined.add(name)
        return symbols

    @property
    def cold(self) -> bool:
        return any(COLD in op.attributes for op in self.public.values())

    @property
    def joins_callers(self) -> bool:
        """Whether this is a kernel to inline, or a module that may call one."""
        return any(SHARED not in op.attributes for op in self.declared.values()) or not self.inlined.isdisjoint(
            self.public
        )

    def part_with_shared(self) -> dict[str, Symbols]:
        """Only declare the shared functions, and give each in a module of its own."""
        parted = {}
        for name in [name for name, op in self.private.items() if SHARED in op.attributes]:
            op, module = self.private.pop(name), ir.Module.create()
            attributes = {key: op.attributes[key] for key in ("sym_name", "function_type", "sym_visibility", SHARED)}
            at = ir.InsertionPoint(op)
            self.declared[name] = ir.Operation.create("func.func", attributes=attributes, regions=1, ip=at).operation
            del op.attributes["sym_visibility"]
            module.body.append(op)
            parted[name] = Symbols(module, {name: op})
        return parted


def _is_private(attributes: ir.OpAttributeMap) -> bool:
    if "sym_visibility" in attributes and attributes["sym_visibility"].value == "private":
        return True
    return "linkage" in attributes and "external" not in str(attributes["linkage"])


class Batch:
    """One module, which takes over the contents of others. `pieces` names what they are in the cache."""

    def __init__(self, members: Sequence[Symbols], pieces: Sequence[str] = ()) -> None:
        self.module: ir.Module = ir.Module.create()
        public = {name for member in members for name in member.public}
        self.inlined: set[str] = set()
        declared: set[str] = set()
        called = {name for member in members for name in member.declared}
        self._taken = public | called
        self._texts: dict[str, str] = {}
        self._private: dict[str, ir.Operation] = {}
        body = self.module.body
        for number, member in enumerate(members):
            self.inlined |= member.inlined
            for name, op in member.declared.items():
                if name not in public and name not in declared:
                    declared.add(name)
                    body.append(op)
            for op in (*self._new_private_ops(member, number), *member.public.values()):
                body.append(op)
        self._private.clear()
        self.exports = _exports(members)
        self.pieces, self.declared, self.is_last = pieces, declared, False
        self.joins_callers = any(member.joins_callers for member in members)
        cold = all(member.cold for member in members)
        self.effort = Effort.COLD if cold else Effort.INLINING if self.inlined else Effort.NORMAL

    def _new_private_ops(self, member: Symbols, number: int) -> list[ir.Operation]:
        """A member's helpers, renamed where a name is taken, and less those that the batch already has."""
        repeated = {name for name, op in member.private.items() if name in self._taken and SHARED in op.attributes}
        clashes = [name for name in member.private if name in self._taken and name not in repeated]
        # One that differs may be called by one whose text is the same, so they are shared all or none.
        shared = all(self._has(name, member.private[name]) for name in clashes)
        added = []
        for name, op in member.private.items():
            if name in repeated:
                continue
            if name in clashes:
                if shared:
                    continue
                old, name = name, f"{name}.{number}"
                ir.SymbolTable.replace_all_symbol_uses(old, name, member.module.operation)
                ir.SymbolTable.set_symbol_name(op, name)
                if old in member.inlined:
                    self.inlined.add(name)
            self._taken.add(name)
            self._private[name] = op
            added.append(op)
        return added

    def _has(self, name: str, op: ir.Operation) -> bool:
        if name not in self._private:
            return False
        if name not in self._texts:
            self._texts[name] = _text(self._private[name])
        return self._texts[name] == _text(op)


def _text(op: ir.Operation) -> str:
    return op.get_asm(use_local_scope=True, assume_verified=True)


def _count_ops(symbols: Symbols) -> int:
    """Roughly: those directly in a function or a counted loop."""
    holders = (*symbols.public.values(), *symbols.private.values(), *find_ops(symbols.module, "scf.for"))
    return sum(len(block.operations) for op in holders for region in op.regions for block in region.blocks)


def make_batches(
    modules: Iterable[ir.Module], pieces: Pieces, exports: list[str], expected: int = 0
) -> Iterator[Batch]:
    """Verify and merge the modules that the cache lacks, and hand on each batch as soon as it is full.

    Kernels to inline and the modules that call them go together, if they come next to each other. Cold modules go in
    batches of their own, and so do shared functions, ahead of their callers. `exports` gets the public symbols.
    Once about `expected` modules have come, a batch waits to see whether it is the last.
    """
    waiting: dict[str, dict[str, Sequence[Symbols]]] = {}
    ops: Counter[str] = Counter()
    full = min(BATCH_OPS, _FIRST_BATCH_OPS)

    def take(*kinds: str) -> Iterator[Batch]:
        for kind in filter(waiting.__contains__, kinds):
            taken, ops[kind] = waiting.pop(kind), 0
            yield Batch([member for members in taken.values() for member in members], list(taken))

    for members in _groups(modules):
        first, joined = members[0], members[0].joins_callers
        expected -= len(members)
        for member in members:
            for symbol, shared in member.part_with_shared().items():
                if pieces.claim(symbol, is_common=True):
                    waiting.setdefault("shared", {})[symbol] = [shared]
                    ops["shared"] += _count_ops(shared)
                    yield from take("shared") if ops["shared"] >= full else ()
        if joined or len(first.public) != 1:
            name = pieces.identify([member.module for member in members])
        else:
            name = pieces.identify_kernel(first.module, *first.public.values())
            first.public = {op.attributes["sym_name"].value: op for op in first.public.values()}
        exports += _exports(members)
        if not pieces.claim(name, is_common=joined and len(members) == 1):
            continue
        kind = "joined" if joined else "cold" if first.cold else "other"
        waiting.setdefault(kind, {})[name] = members
        ops[kind] += 0 if joined else _count_ops(first)
        if joined or ops[kind] >= (BATCH_OPS if first.cold or expected <= 0 else full):
            yield from take("shared", kind)
            full = min(BATCH_OPS, full if joined else full * 3 // 2)
    for batch in take("shared", "cold", "other"):
        batch.is_last = not waiting
        yield batch


def _groups(modules: Iterable[ir.Module]) -> Iterator[list[Symbols]]:
    """Each module by itself, but for a run of kernels to inline and their callers."""
    defined: set[str] = set()
    joined: list[Symbols] = []
    for module in modules:
        verify(module, "as emitted")
        symbols = Symbols.of(module)
        if twice := defined & symbols.public.keys():
            raise FusionError(f"two modules define {min(twice)}")
        defined |= symbols.public.keys()
        if symbols.joins_callers:
            joined.append(symbols)
        else:
            yield from [joined, [symbols]] if joined else [[symbols]]
            joined = []
    if joined:
        yield joined


def _exports(members: Sequence[Symbols]) -> list[str]:
    """A kernel that is inlined into a caller has no symbol."""
    called = {name for member in members for name in member.declared}
    inlined = {name for member in members for name in member.inlined}
    return sorted({name for member in members for name in member.public} - (called & inlined))
