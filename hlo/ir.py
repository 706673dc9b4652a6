"""Instructions, computations and modules. None of them changes once it is built."""

from __future__ import annotations

import hashlib
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from hlo.dtypes import DType
from hlo.frozen import frozen
from hlo.opcodes import OPCODES, Kind
from hlo.provenance import Source
from hlo.shape import Shape

_serials = itertools.count()


class Literal:
    """The value of a constant. Two are equal when their bits are."""

    def __init__(self, array: np.ndarray) -> None:
        self.array = np.asarray(array, order="C").view()
        self.array.flags.writeable = False

    @cached_property
    def key(self) -> tuple[str, tuple[int, ...], bytes]:
        array = self.array
        data = array.tobytes() if array.nbytes <= 32 else hashlib.sha256(array.reshape(-1).view(np.uint8).data).digest()
        return array.dtype.name, array.shape, data

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Literal) and self.key == other.key

    def __repr__(self) -> str:
        return str(self.array.tolist()) if self.array.size <= 16 else "{...}"


class Instruction:
    """One op. It is its own value if it has one result, and is otherwise read through `get_tuple_element`.

    `instruction["name"]` is an attribute. `serial` grows with each new instruction, so operands sort before users.
    `shape`, `dtype` and `dims` are those of the first result.
    """

    __slots__ = ("__weakref__", "attributes", "dims", "dtype", "kind", "name", "opcode", "operands",
                 "serial", "shape", "shapes", "source")  # fmt: skip

    def __init__(
        self,
        opcode: str,
        shapes: Shape | Sequence[Shape],
        operands: Iterable[Instruction] = (),
        attributes: Mapping[str, Any] | None = None,
        name: str = "",
        source: Source | None = None,
    ) -> None:
        self.opcode = opcode
        self.shapes = (shapes,) if isinstance(shapes, Shape) else tuple(shapes)
        self.operands = tuple(operands)
        self.attributes = attributes or {}
        self.name = name or opcode  # not unique: the printer numbers repeats
        self.source = source
        self.serial = next(_serials)
        self.kind: Kind = OPCODES[opcode].kind if opcode in OPCODES else "control"  # `verify` refuses that one
        if self.shapes:
            self.shape: Shape = self.shapes[0]
            self.dtype: DType = self.shape.dtype
            self.dims: tuple[int, ...] = self.shape.dims

    def __getitem__(self, attribute: str) -> Any:
        return self.attributes[attribute]

    def computations(self) -> Iterator[Computation]:
        """The computations that this instruction calls."""
        for value in self.attributes.values():
            if isinstance(value, Computation):
                yield value
            elif isinstance(value, tuple) and value and isinstance(value[0], Computation):
                yield from value

    def replace(
        self,
        operands: Iterable[Instruction] | None = None,
        shapes: Shape | Sequence[Shape] | None = None,
        **attributes: Any,
    ) -> Instruction:
        """A new instruction like this one."""
        return Instruction(
            self.opcode,
            self.shapes if shapes is None else shapes,
            self.operands if operands is None else operands,
            {**self.attributes, **attributes} if attributes else self.attributes,
            self.name,
            self.source,
        )

    def __repr__(self) -> str:
        shapes = self.shape if len(self.shapes) == 1 else self.shapes
        return f"%{self.name} = {shapes} {self.opcode}({', '.join('%' + o.name for o in self.operands)})"


def post_order(roots: Iterable[Instruction], stop: Container[Instruction] = ()) -> list[Instruction]:
    """Everything that `roots` need, operands first. Instructions in `stop` are listed but not looked through."""
    order: list[Instruction] = []
    seen: set[Instruction] = set()
    path: list[Instruction] = []
    pending = [iter(roots)]
    while True:
        for instruction in pending[-1]:
            if instruction not in seen:
                seen.add(instruction)
                if instruction.operands and instruction not in stop:
                    path.append(instruction)
                    pending.append(iter(instruction.operands))
                    break
                order.append(instruction)
        else:
            if not path:
                return order
            pending.pop()
            order.append(path.pop())


def dependents(computation: Computation, sources: Iterable[Instruction]) -> set[Instruction]:
    """`sources` and all the instructions that are computed from any of them."""
    found = set(sources)
    for instruction in computation.instructions:
        if not found.isdisjoint(instruction.operands):
            found.add(instruction)
    return found


def copied(roots: Sequence[Instruction], replacements: Mapping[Instruction, Instruction]) -> tuple[Instruction, ...]:
    """New instructions for `roots` and for all that they need, down to the keys of `replacements`."""
    new = dict(replacements)
    for instruction in post_order(roots, replacements):
        if instruction not in new:
            new[instruction] = instruction.replace([new[operand] for operand in instruction.operands])
    return tuple(new[root] for root in roots)


@frozen(eq=False)
class Computation:
    """A function from flat parameters to flat results. It captures nothing.

    `effects` lists, in order, the instructions that run for their side effects even if no root needs them.
    """

    name: str
    parameters: tuple[Instruction, ...]
    roots: tuple[Instruction, ...]
    effects: tuple[Instruction, ...] = ()

    @cached_property
    def instructions(self) -> list[Instruction]:
        """The parameters and every live instruction, operands first."""
        return post_order((*self.parameters, *self.effects, *self.roots))

    @cached_property
    def users(self) -> dict[Instruction, list[Instruction]]:
        """The distinct users of each instruction. Being a root is not a use."""
        users: dict[Instruction, list[Instruction]] = {instruction: [] for instruction in self.instructions}
        for instruction in self.instructions:
            for operand in dict.fromkeys(instruction.operands):
                users[operand].append(instruction)
        return users

    @cached_property
    def key(self) -> bytes:
        """A digest that two computations share only if they are the same but for names."""
        return structural_key((*self.effects, *self.roots), self.parameters, len(self.effects))

    def __repr__(self) -> str:
        return f"<computation {self.name}>"


def map_computations(attributes: Mapping[str, Any], convert: Callable[[Computation], Computation]) -> dict[str, Any]:
    """The attributes, with each computation among them converted."""
    new = dict(attributes)
    for name, value in attributes.items():
        if isinstance(value, Computation):
            new[name] = convert(value)
        elif isinstance(value, tuple) and value and isinstance(value[0], Computation):
            new[name] = tuple(map(convert, value))
    return new


def attribute_key(value: Any) -> Any:
    """An attribute as plain data, with computations and literals compared by content."""
    if isinstance(value, Computation | Literal):
        return value.key
    if isinstance(value, tuple) and value and isinstance(value[0], Computation):
        return tuple(computation.key for computation in value)
    return value


def structural_key(roots: Sequence[Instruction], inputs: Sequence[Instruction], salt: Any = None) -> bytes:
    """A digest of the graph between `inputs` and `roots`, and of the `repr` of `salt`."""
    numbers = {instruction: number for number, instruction in enumerate(inputs)}
    parts: list[Any] = [salt, [instruction.shapes for instruction in inputs]]
    for instruction in post_order(roots, set(inputs)):
        if instruction not in numbers:
            numbers[instruction] = len(numbers)
            attributes = [(name, attribute_key(value)) for name, value in sorted(instruction.attributes.items())]
            parts.append(
                (instruction.opcode, instruction.shapes, [numbers[o] for o in instruction.operands], attributes)
            )
    parts.append([numbers[root] for root in roots])
    return hashlib.sha256(repr(parts).encode()).digest()


@frozen
class Module:
    name: str
    entry: Computation

    def map(self, transform: Callable[[Computation], Computation]) -> Module:
        return Module(self.name, transform(self.entry))

    def __repr__(self) -> str:
        return f"<module {self.name}>"
