"""The proof that a loop keeps the elements of an axis apart.

The dimensions of the values that change from trip to trip fall into classes, joined wherever an op maps one onto
another index for index. A class is an independent axis unless some op treats one of its dimensions in any other way.
Values that never change need no class: a tile can take whichever part of them it wants.
"""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping

from hlo.frozen import frozen
from hlo.ir import Computation, Instruction
from hlo.passes.settle import folds_predicate
from hlo.passes.simplify.induction import conjuncts
from indexing.separable import separable_axes

_Dimension = tuple[Instruction, int]
_OPAQUE = ("custom_call", "fusion", "optimization_barrier")


@frozen
class Split:
    """An independent axis. `axes` has a loop's varying values, at any depth, each with its dimension or None."""

    extent: int
    axes: Mapping[Instruction, int | None]


def callees(op: Instruction) -> tuple[Computation, ...]:
    """Those of a `while` or a `case`."""
    return (op["condition"], op["body"]) if op.opcode == "while" else op["branches"] if op.opcode == "case" else ()


def arguments(op: Instruction) -> tuple[Instruction, ...]:
    """The operands of a `while` or a `case` that its callees take."""
    return op.operands[op.opcode == "case" :]


def result_of(value: Instruction) -> tuple[Instruction, int] | None:
    """The `while` or `case` that gives `value`, and which of its results that is."""
    op, number = (value.operands[0], value["index"]) if value.opcode == "get_tuple_element" else (value, 0)
    return (op, number) if callees(op) and (op is not value or len(op.shapes) == 1) else None


def changing_carries(loop: Instruction) -> list[int]:
    return [n for n, root in enumerate(loop["body"].roots) if root is not loop["body"].parameters[n]]


def nested_instructions(op: Instruction) -> Iterator[Instruction]:
    pending = list(callees(op))
    while pending:
        for inner in pending.pop().instructions:
            yield inner
            pending += callees(inner)


def opaque_op(loop: Instruction) -> Instruction | None:
    """An op in the loop that has an effect, or that a tile cannot run for itself."""
    effects = (effect for computation in callees(loop) for effect in computation.effects)
    return next(effects, None) or next((op for op in nested_instructions(loop) if op.opcode in _OPAQUE), None)


class Independence:
    """`given` has the numbers of operands that exist only in tiles, so that they need a class even if invariant."""

    def __init__(self, loop: Instruction, given: Container[int] = ()) -> None:
        self.loop = loop
        self._varying: dict[Instruction, None] = {}
        self._parents: dict[_Dimension, _Dimension] = {}
        self._spoilt: list[tuple[_Dimension, Instruction]] = []
        self._enter(loop, [n for n in range(len(loop.operands)) if n in given])
        self._classes: dict[_Dimension, dict[Instruction, int]] = {}
        for value in self._varying:
            for d, size in enumerate(value.dims if value.shapes and not _has_results(value) else ()):
                if size > 1 and self._classes.setdefault(self._find((value, d)), {}).setdefault(value, d) != d:
                    self._spoilt.append(((value, d), value))
        self._culprits = {self._find(dimension): op for dimension, op in reversed(self._spoilt)}

    def splits(self, required: Mapping[int, int] | None = None) -> list[Split]:
        """The independent axes, or the one on which each carry in `required` has the dimension given there.

        Classes of one extent that share no value are taken together.
        """
        carries = self.loop["body"].parameters
        seeds = [self._find((carries[n], d)) for n, d in (required or {}).items()]
        if any(seed in self._culprits for seed in seeds):
            return []
        groups: list[tuple[int, dict[Instruction, int]]] = []
        for root in dict.fromkeys([*seeds, *self._classes]):
            if root not in self._culprits:
                members, extent = self._classes[root], root[0].dims[root[1]]
                group = next((g for size, g in groups if size == extent and g.keys().isdisjoint(members)), None)
                if group is None:
                    groups.append((extent, dict(members)))
                else:
                    group.update(members)
        return [
            Split(extent, {value: group.get(value) for value in self._varying})
            for extent, group in groups
            if any(carry in group for carry in carries)
            and all(group.get(carries[n]) == d for n, d in (required or {}).items())
        ]

    def culprit(self) -> Instruction | None:
        """The op that couples the axis with the most data in the loop, if that axis is coupled.

        The rows of a stack are trips and not elements, so an update counts for nothing.
        """
        sizes = {
            root: sum(v.shape.size for v in values if v.kind != "source" and v.opcode != "dynamic_update_slice")
            for root, values in self._classes.items()
        }
        largest = max(sizes, key=lambda root: (sizes[root], root in self._culprits), default=None)
        return self._culprits.get(largest) if largest and sizes[largest] else None

    def _find(self, dimension: _Dimension) -> _Dimension:
        parents = self._parents
        while (parent := parents.get(dimension, dimension)) != dimension:
            parents[dimension] = dimension = parents.get(parent, parent)
        return dimension

    def _join(self, first: _Dimension, second: _Dimension) -> None:
        self._parents[self._find(first)] = self._find(second)

    def _tie(self, first: Instruction, second: Instruction) -> None:
        if first in self._varying and second in self._varying:
            for d in range(first.shape.rank):
                self._join((first, d), (second, d))

    def _enter(self, op: Instruction, varying: list[int]) -> None:
        """Look into a `while` or a `case`, of whose arguments those numbers vary."""
        is_loop, inner = op.opcode == "while", callees(op)
        for number in [*varying, *(changing_carries(op) if is_loop else ())]:
            for computation in inner:
                self._varying[computation.parameters[number]] = None
                self._tie(computation.parameters[number], inner[0].parameters[number])
        for computation in inner:
            stops = is_loop and computation is op["condition"] and op.attributes.get("settles")
            tests = [test for test in conjuncts(computation.roots[0]) if folds_predicate(test, "or")] if stops else []
            for each in computation.instructions:
                if each in tests and len(tests) == 1:  # a tile may ask this of its own elements
                    self._varying[each] = None
                else:
                    self._visit(each)
        if is_loop:
            for parameter, root in zip(op["body"].parameters, op["body"].roots, strict=True):
                self._tie(parameter, root)

    def _visit(self, op: Instruction) -> None:
        varying = self._varying
        if callees(op):
            varying[op] = None
            self._enter(op, [n for n, value in enumerate(arguments(op)) if value in varying])
            for value, parameter in zip(arguments(op), callees(op)[0].parameters, strict=True):
                self._tie(value, parameter)
        if found := result_of(op):
            caller, number = found
            varying[op] = None
            for inner in callees(caller)[caller.opcode == "while" :]:
                self._tie(op, inner.roots[number])
                if caller.opcode == "while":
                    self._tie(op, inner.parameters[number])
            return
        splat = op.opcode == "broadcast" and not op["dimensions"]
        if (
            callees(op)
            or splat
            or not any(operand in varying or _is_splat(operand, varying) for operand in op.operands)
        ):
            return
        varying[op] = None
        axes = separable_axes(op)
        self._spoilt += [((op, d), op) for d in range(op.shape.rank) if d not in axes]
        for number, operand in enumerate(op.operands):
            if operand in varying:
                kept = {found[number]: d for d, found in axes.items()}
                for k in range(operand.shape.rank):
                    if k in kept:
                        self._join((operand, k), (op, kept[k]))
                    elif op.opcode != "get_tuple_element":
                        self._spoilt.append(((operand, k), op))


def _is_splat(value: Instruction, varying: Container[Instruction]) -> bool:
    """A broadcast of a varying scalar has no class, since each of its users can have one of its own."""
    return value.opcode == "broadcast" and value.operands[0] in varying


def _has_results(op: Instruction) -> bool:
    return bool(callees(op)) and len(op.shapes) > 1
