"""Which ops stay with XLA, and why."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from fusion.jax_backend.foreign import describe_call
from fusion.jax_backend.stablehlo import functions, nested_ops
from hlo.errors import UnsupportedError
from hlo.frozen import frozen
from hlo.ir import Module
from hlo.read import import_stablehlo
from hlo.read.attributes import Decoder

CUSTOM_CALL = "stablehlo.custom_call"
_COLLECTIVES = frozenset(
    f"stablehlo.{name}"
    for name in (
        *("all_gather", "all_reduce", "all_to_all", "collective_broadcast", "collective_permute", "reduce_scatter"),
        *("partition_id", "replica_id", "send", "recv", "infeed", "outfeed", "async_start", "async_done"),
    )
)
_OPS_OF_OPCODES = {"dot": "dot_general", "cumulative": "reduce_window", "exp": "exponential"}


@frozen
class Leftover:
    """Something that XLA runs. It is a fallback unless it is foreign."""

    name: str
    reason: str
    foreign: bool
    cause: Exception | None = None


class Placement:
    """Starts out hopeful, and learns from each refusal. Ops of the same name and types share their fate."""

    def __init__(self, module: Any, has_peers: bool) -> None:
        self.leftovers: dict[Hashable, Leftover] = {}
        self._has_peers = has_peers
        self._names: set[str] = set()

    def stays(self, op: Any) -> bool:
        if self._has_peers and op.name in _COLLECTIVES:
            self._leave(op, "it is a collective", foreign=True)
        return op.name in self._names and _signature(op) in self.leftovers

    def _leave(self, op: Any, reason: str, foreign: bool) -> None:
        name = kind_of(op)
        self._names.add(op.name)
        self.leftovers.setdefault(_signature(op), Leftover(name, reason, foreign))

    @property
    def splits(self) -> bool:
        """Whether XLA runs ops of its own between our calls."""
        return self._has_peers or bool(self.leftovers)

    @property
    def only_collectives_stay(self) -> bool:
        return self._names <= _COLLECTIVES

    def before_splitting(self, module: Any) -> None:
        """A chance to prepare the copy that is about to be cut, and to mark its ops."""

    def after_splitting(self, module: Any) -> None:
        """Remove the marks that `before_splitting` put on the ops."""

    def _site(self, op: Any, splits: bool) -> Hashable | None:
        """What the compiled program knows a custom call by, or None if it must stay with XLA."""
        call = describe_call(op)
        # XLA may run the calls of a split module on its thread pool, where ours must not wait for that pool.
        return None if call and splits and call.may_await_threads else call

    def import_function(self, module: Any, function: str) -> Module | None:
        """The function, or None if it has ops that must stay with XLA. Those are noted."""
        splits = self.splits
        refused: list[Any] = []
        lone_collectives: list[Any] = []

        def foreign(op: Any) -> Hashable | None:
            if op.name == CUSTOM_CALL and (site := self._site(op, splits)):
                return site
            if op.name in _COLLECTIVES:  # with no peers, the importer knows what most of them come to
                lone_collectives.append(op)
                return None
            refused.append(op)
            if op.name == CUSTOM_CALL:
                self._leave(op, "it is a custom call that only XLA can make", foreign=True)
            else:
                self._leave(op, f"it has no emitter{_where(op)}", foreign=False)
            return len(refused)

        try:
            imported = import_stablehlo(module, function, foreign)
        except UnsupportedError as error:
            if not lone_collectives or lone_collectives[-1].name not in str(error):
                raise
            self._leave(lone_collectives[-1], "it is a collective", foreign=True)
            return None
        return None if refused else imported

    def blame(self, module: Any, error: UnsupportedError) -> None:
        """Note the ops that a refusal from the compiler came from: by their opcode, or failing that their line."""
        instruction = error.instruction
        if instruction is None:
            return
        name, decoder = _OPS_OF_OPCODES.get(instruction.opcode, instruction.opcode), Decoder("<input>")
        ops = [op for function in functions(module).values() for op in nested_ops(function)[1:] if len(op.results)]
        ops = [op for op in ops if not self.stays(op) and op.name not in ("func.call", "stablehlo.constant")]
        named = [op for op in ops if op.name.partition(".")[2] == name]
        line = str(instruction.source or "")
        on_line = [op for op in named or ops if line and str(decoder.location(op.location)[1]) == line]
        for op in on_line or named:
            self._leave(op, str(error), foreign=False)


def kind_of(op: Any) -> str:
    """The target of a custom call, the name of a composite, or else the op's own name."""
    attribute = {CUSTOM_CALL: "call_target_name", "stablehlo.composite": "name"}.get(op.name)
    return op.attributes[attribute].value if attribute else op.name


def _signature(op: Any) -> Hashable:
    return op.name, kind_of(op), tuple(str(value.type) for value in (*op.operands, *op.results))


def _where(op: Any) -> str:
    source = Decoder("<input>").location(op.location)[1]
    return f" (used{source.described()})" if source else ""
