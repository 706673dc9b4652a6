"""The state of a region while it is imported, and the view of one op that its handler gets."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from jaxlib.mlir import ir

from hlo import ops
from hlo.ir import Computation, Instruction
from hlo.provenance import Source
from hlo.read.attributes import Type, flatten, plain, unflatten
from hlo.shape import Shape

if TYPE_CHECKING:
    from hlo.read.importer import Importer

Value = Any  # an Instruction, or a tuple of values; a token is the empty tuple
Handler = Callable[["Op"], Instruction | Sequence[Value]]

_REMADE = frozenset(("broadcast", "reshape", "convert"))
_MAX_REMADE = 4  # ops on top of a constant


class RegionScope:
    """One region. Values that it uses from outside join `captures`, which the regions of one op share."""

    def __init__(self, parent: RegionScope | None, captures: list[Instruction]) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent else 0
        self.captures = captures
        self.values: dict[ir.Value, Value] = {}
        self.parameters: list[Instruction] = []
        self.roots: list[Instruction] = []
        self.effects: list[Instruction] = []
        self._inner: dict[Instruction, Instruction] = {}

    def lookup(self, value: ir.Value) -> Value:
        found = self.values.get(value)
        if found is None:
            assert self.parent is not None
            found = self.values[value] = self._bring_in(self.parent.lookup(value))
        return found

    def _bring_in(self, outer: Value) -> Value:
        if isinstance(outer, tuple):
            return tuple(map(self._bring_in, outer))
        if outer not in self._inner:
            inner = _remake(outer, _MAX_REMADE)
            if inner is None:
                if outer not in self.captures:
                    self.captures.append(outer)
                inner = ops.parameter(-1, outer.shape, outer.name)  # numbered once all the captures are known
            self._inner[outer] = inner
        return self._inner[outer]

    def captured(self) -> list[Instruction]:
        """A parameter for each of `captures`, used here or not."""
        for outer in self.captures:
            if outer not in self._inner:
                self._inner[outer] = ops.parameter(-1, outer.shape, outer.name)
        return [self._inner[outer] for outer in self.captures]

    def finish(
        self, name: str, parameters: Sequence[Instruction] | None = None, extra_roots: Sequence[Instruction] = ()
    ) -> Computation:
        """The computation. By default it takes the region's arguments and then the captures."""
        parameters = [*self.parameters, *self.captured()] if parameters is None else parameters
        for number, parameter in enumerate(parameters):
            parameter.attributes = {"number": number}
        return Computation(name, tuple(parameters), (*self.roots, *extra_roots), tuple(self.effects))


def _remake(outer: Instruction, budget: int) -> Instruction | None:
    """A copy of a value that depends on no parameter and costs nothing to state again."""
    if outer.opcode in ("constant", "iota"):
        return outer.replace()
    if outer.opcode in _REMADE and budget and (operand := _remake(outer.operands[0], budget - 1)):
        return outer.replace([operand])
    return None


class Op:
    """An MLIR op with its operands imported and its result types decoded. `op["name"]` is a decoded attribute."""

    __slots__ = ("importer", "kind", "name", "operands", "operation", "scope", "source", "types")

    def __init__(
        self,
        importer: Importer,
        scope: RegionScope,
        operation: ir.Operation,
        kind: str,
        operands: list[Value],
        types: list[Type],
        name: str,
        source: Source | None,
    ) -> None:
        self.importer = importer
        self.scope = scope
        self.operation = operation
        self.kind = kind  # such as "stablehlo.add"
        self.operands = operands
        self.types = types
        self.name = name
        self.source = source

    @property
    def shape(self) -> Shape:
        return self.types[0]

    def __getitem__(self, name: str) -> Any:
        return self.importer.decoder.attribute(self.operation.attributes[name])

    def get(self, name: str, default: Any = None, decode: Callable[[ir.Attribute], Any] = plain) -> Any:
        attributes = self.operation.attributes
        return self.importer.decoder.attribute(attributes[name], decode) if name in attributes else default

    def enum(self, name: str, default: str = "") -> str:
        """The case of an attribute such as `#stablehlo<fft_type RFFT>`."""
        return self.get(name, default).rstrip(">").replace("<", " ").rpartition(" ")[2]

    def make(self, opcode: str, operands: Iterable[Instruction] | None = None, **attributes: Any) -> Instruction:
        """The instruction that stands for this op."""
        operands = flatten(self.operands) if operands is None else operands
        return Instruction(opcode, flatten(self.types), operands, attributes, self.name, self.source)

    def retyped(self, operands: list[Value], types: list[Type]) -> Op:
        """The same op on other operands, with other results."""
        return Op(self.importer, self.scope, self.operation, self.kind, operands, types, self.name, self.source)

    def results(self, values: Instruction | Sequence[Instruction]) -> tuple[Value, ...]:
        """The results of an instruction, or flat values, arranged like this op's results."""
        return unflatten(self.types, iter(ops.results(values) if isinstance(values, Instruction) else values))

    def control(self, instruction: Instruction) -> tuple[Value, ...]:
        """`results`, for an instruction that has side effects if any of its computations has."""
        if any(computation.effects for computation in instruction.computations()):
            self.scope.effects.append(instruction)
        return self.results(instruction)

    def regions(self) -> list[RegionScope]:
        captures: list[Instruction] = []
        return [self.importer.region(region, RegionScope(self.scope, captures)) for region in self.operation.regions]
