"""Merging many small MLIR modules into a few, since each module has a fixed cost in MLIR and in LLVM."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from mlir import ir

from emitters.cpu.passes.editing import find_ops
from emitters.values.builder.marks import NANOKERNEL
from fusion.toolchain.codegen import Effort
from fusion.toolchain.lowering import COLD, INLINE, verify
from hlo.errors import FusionError

# On Zen 3 a batch has a fixed cost of 2 ms, and this many ops take about 25. Threads wait for the last batch.
BATCH_OPS = 200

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
        return bool(self.declared) or not self.inlined.isdisjoint(self.public)


def _is_private(attributes: ir.OpAttributeMap) -> bool:
    if "sym_visibility" in attributes and attributes["sym_visibility"].value == "private":
        return True
    return "linkage" in attributes and "external" not in str(attributes["linkage"])


class Batch:
    """One module, which takes over the contents of others.

    A nanokernel's name says all about it. So with `nanokernels`, the names of those that other batches define, this one
    only declares those, and defines the rest for later batches too.
    """

    def __init__(self, members: Sequence[Symbols], nanokernels: set[str] | None = None, cold: bool = False) -> None:
        self.module = ir.Module.create()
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
        self.exports = sorted(public - (called & self.inlined))
        self.shared = set() if nanokernels is None else self._share(nanokernels)
        self.effort = Effort.COLD if cold else Effort.INLINING if self.inlined else Effort.NORMAL

    def _share(self, defined: set[str]) -> set[str]:
        own = {name for name, op in self._private.items() if NANOKERNEL in op.attributes}
        for name in sorted(own & defined):
            op = self._private.pop(name)
            attributes = {key: op.attributes[key] for key in ("sym_name", "function_type", "sym_visibility")}
            ir.Operation.create("func.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(op))
            op.erase()
        own -= defined
        defined |= own
        return own

    def _new_private_ops(self, member: Symbols, number: int) -> list[ir.Operation]:
        """A member's helpers, renamed where a name is taken, and less those that the batch already has."""
        repeated = {name for name, op in member.private.items() if name in self._taken and NANOKERNEL in op.attributes}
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


def make_batches(modules: Iterable[ir.Module]) -> Iterator[Batch]:
    """Verify and merge modules, and hand on each batch as soon as it is full.

    Kernels to inline and the modules that call them go together, if they come next to each other. Cold modules go in
    batches of their own.
    """
    defined: set[str] = set()
    nanokernels: set[str] = set()
    waiting: dict[str, list[Symbols]] = {}
    ops: Counter[str] = Counter()

    def take(kind: str) -> Batch:
        members, ops[kind] = waiting.pop(kind), 0
        return Batch(members, nanokernels, cold=all(member.cold for member in members))

    for module in modules:
        verify(module, "as emitted")
        symbols = Symbols.of(module)
        if twice := defined & symbols.public.keys():
            raise FusionError(f"two modules define {min(twice)}")
        defined |= symbols.public.keys()
        kind = "cold" if symbols.cold else "joined" if symbols.joins_callers else "other"
        if kind != "joined" and "joined" in waiting:
            yield take("joined")
        waiting.setdefault(kind, []).append(symbols)
        if kind != "joined":
            ops[kind] += _count_ops(symbols)
            if ops[kind] >= BATCH_OPS:
                yield take(kind)
    yield from map(take, list(waiting))
