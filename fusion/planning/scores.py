"""The values that follow from one array of attention scores, restated with their axes in one order.

Each axis of the scores has a label, which is its place in that order: batches first, then the keys, then the queries.
A restated value has just the axes that it varies along, and no reshape or transpose.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from emitters.heroes.nanokernel.attention import MOST_FEATURES
from emitters.heroes.solo import is_cheap
from hlo import ops
from hlo.dtypes import F32, F64, DType
from hlo.ir import Computation, Instruction
from hlo.passes.simplify.bodies import commutative_opcode
from hlo.passes.simplify.movement import is_unit_reshape, long_axes
from hlo.shape import Shape

Axes = tuple[int | None, ...]  # the label of each dimension, or None for one of size 1
FEATURES = -1  # the label of an axis that the scores lack
_MOST_OPS = 150  # between the products, which also bounds the recursion


class Labelled(NamedTuple):
    value: Instruction
    labels: tuple[int, ...]


class ScoreProduct(NamedTuple):
    """A dot that consumes values along the keys or the queries, restated. `summed` are batches that it adds up too."""

    dot: Instruction
    labels: tuple[int, ...]
    summed: tuple[int, ...]
    axes: Axes  # of the original


@dataclass
class Scores:
    """`axes` has the values that follow from the scores, and `sinks` the operand by which each dot consumes one."""

    sizes: dict[int, int]
    dtype: DType
    axes: dict[Instruction, Axes]
    sinks: dict[Instruction, int] = field(default_factory=dict)
    leaves: dict[tuple[Instruction, Axes, tuple[int, ...]], Instruction] = field(default_factory=dict)
    _restated: dict[tuple[Instruction, Axes], Labelled | None] = field(default_factory=dict)

    @property
    def key(self) -> int:
        return len(self.sizes) - 2

    @property
    def query(self) -> int:
        return len(self.sizes) - 1

    @staticmethod
    def of(dot: Instruction, key: int, computation: Computation) -> Scores | None:
        """`key` is a dimension of `dot`. None if anything but dots needs the scores, or what follows from them."""
        (_, lhs), (_, rhs) = _places(dot)
        others = [d for d in (rhs if key in lhs else lhs) if dot.dims[d] > 1]
        if key not in (*lhs, *rhs) or not others:
            return None
        query = max(others, key=dot.dims.__getitem__)
        order = [*(d for d in long_axes(dot.dims) if d not in (key, query)), key, query]
        axes = tuple(order.index(d) if d in order else None for d in range(dot.shape.rank))
        found = Scores({n: dot.dims[d] for n, d in enumerate(order)}, F64 if dot.dtype is F64 else F32, {dot: axes})
        pending = [dot]
        while pending:
            value = pending.pop()
            if value in computation.roots or len(found.axes) > _MOST_OPS:
                return None
            for user in computation.users[value]:
                if user.opcode == "dot" and user.operands[0] is not user.operands[1]:
                    found.sinks[user] = user.operands.index(value)
                elif user not in found.axes:
                    if (own := found._carried(user, found.axes[value])) is None:
                        return None
                    found.axes[user] = own
                    pending.append(user)
        return found

    def product(self, sink: Instruction) -> ScoreProduct | None:
        """[batches, features, queries] if it sums over the keys, and [batches, keys, features] if over the queries."""
        side, key, query = self.sinks[sink], self.key, self.query
        value, other, names = sink.operands[side], sink.operands[1 - side], ("lhs", "rhs")[:: 1 - 2 * side]
        axes, (own, theirs) = self.axes[value], ([*sink[f"{n}_batch"], *sink[f"{n}_contracting"]] for n in names)
        paired = {d: axes[source] for d, source in zip(theirs, own, strict=True)}
        other_axes = tuple(paired.get(d, FEATURES if size > 1 else None) for d, size in enumerate(other.dims))
        summed = {axes[d] for d in sink[f"{names[0]}_contracting"]} - {None}
        along = key if key in summed else query
        fits = other_axes.count(FEATURES) == 1 and other.dims[other_axes.index(FEATURES)] <= MOST_FEATURES
        fits &= along in summed and key + query - along not in other_axes and set(axes) >= set(self.sizes)
        if not fits or other in self.axes or not sink.dtype.is_float or not (found := self.restated(value, axes)):
            return None
        weights, factor = (
            ops.convert(self._spread(found, range(query + 1)), self.dtype),
            self._factor(other, other_axes, along),
        )
        batch = tuple(range(key))
        if along == key:
            dot, labels = self._dot(factor, weights, key, key), (*batch, FEATURES, query)
        else:
            dot, labels = self._dot(weights, factor, query, key), (*batch, key, FEATURES)
        result: dict[int, int | None] = {}
        for (shared, free), each in zip(_places(sink), (axes, other_axes)[:: 1 - 2 * side], strict=True):
            result |= {place: each[d] for place, d in (shared | free).items()}
        return ScoreProduct(
            dot, labels, tuple(d for d in batch if d in summed), tuple(result[d] for d in sorted(result))
        )

    def restated(self, value: Instruction, axes: Axes) -> Labelled | None:
        if (value, axes) not in self._restated:
            self._restated[value, axes] = None
            if len(self._restated) < 4 * _MOST_OPS:
                self._restated[value, axes] = self._restate(value, axes)
        return self._restated[value, axes]

    def labels_of(self, restated: Instruction) -> tuple[int, ...]:
        return next((found.labels for found in self._restated.values() if found and found.value is restated), ())

    def _carried(self, user: Instruction, axes: Axes) -> Axes | None:
        """The axes of `user`, given those of an operand."""
        if user.kind == "elementwise":
            return axes
        if is_unit_reshape(user):
            return _refitted(axes, user.dims)
        if user.opcode == "transpose":
            return tuple(axes[d] for d in user["permutation"])
        if user.opcode == "reduce" and len(user.shapes) == 1 and commutative_opcode(user["body"]) in ("add", "maximum"):
            plain = [axes[d] for d in user["dimensions"] if axes[d] is not None] == [self.key]
            kept = tuple(label for d, label in enumerate(axes) if d not in user["dimensions"])
            return kept if plain and ops.splat_value(user.operands[1]) is not None else None
        if user.opcode == "broadcast" and self.key not in axes:
            known = {d: label for d, label in zip(user["dimensions"], axes, strict=True) if label is not None}
            if [user.dims[d] for d in long_axes(user.dims) if d not in known] == [self.sizes[self.key]]:
                return tuple(known.get(d, self.key if size > 1 else None) for d, size in enumerate(user.dims))
        return None

    def _restate(self, value: Instruction, axes: Axes) -> Labelled | None:
        opcode, labels = value.opcode, tuple(sorted(label for label in axes if label is not None))
        if self.axes.get(value, axes) != axes:
            return None
        if opcode == "constant" and not value.dims:
            return Labelled(value.replace(), ())
        if opcode == "iota" and (label := axes[value["dimension"]]) is not None:
            return Labelled(ops.iota(Shape(value.dtype, (self.sizes[label],)), 0), (label,))
        if opcode == "broadcast" or is_unit_reshape(value):
            source = value.operands[0]
            if opcode == "broadcast":
                axes = tuple(axes[d] for d, size in zip(value["dimensions"], source.dims, strict=True) if size > 1)
            return self.restated(source, _refitted(axes, source.dims))
        if opcode == "transpose":
            return self.restated(
                value.operands[0], tuple(axes[value["permutation"].index(d)] for d in range(len(axes)))
            )
        if opcode == "reduce" and value in self.axes:
            source, init = value.operands
            if not (found := self.restated(source, self.axes[source])):
                return None
            whole, start = self._spread(found, self.sizes), ops.constant(ops.splat_value(init), init.dtype)
            return Labelled(ops.reduce([whole], [start], [self.key], value["body"])[0], labels)
        if len(labels) == len(self.sizes) and opcode == "dot" and (scores := self._scoring(value, axes)):
            return Labelled(ops.convert(scores, value.dtype), labels)
        is_wide = self.key in labels and self.query in labels
        if value.kind == "elementwise" and (
            value in self.axes or (is_wide and (is_cheap(value) or dots_behind(value)))
        ):
            operands = [found for operand in value.operands if (found := self.restated(operand, axes))]
            if len(operands) < len(value.operands):
                return None
            labels = tuple(sorted({label for operand in operands for label in operand.labels}))
            shape = Shape(value.dtype, tuple(self.sizes[label] for label in labels))
            return Labelled(value.replace([self._spread(operand, labels) for operand in operands], shape), labels)
        return None if value in self.axes else Labelled(self._leaf(value, axes, labels), labels)

    def _scoring(self, dot: Instruction, axes: Axes) -> Instruction | None:
        """A dot of something for each key with something for each query."""
        factors = {}
        for operand, (shared, free) in zip(dot.operands, _places(dot), strict=True):
            known = {d: axes[place] for place, d in (shared | free).items()}
            own = tuple(known.get(d, FEATURES if size > 1 else None) for d, size in enumerate(operand.dims))
            if own.count(FEATURES) != 1 or operand.dims[own.index(FEATURES)] > MOST_FEATURES:
                return None
            factors[self.key in own, self.query in own] = operand, own
        if set(factors) != {(True, False), (False, True)} or not dot.dtype.is_float or dot.dtype.bits > self.dtype.bits:
            return None
        keys, queries = self._factor(*factors[True, False], self.key), self._factor(*factors[False, True], self.query)
        return self._dot(keys, queries, self.key + 1, self.key + 1)

    def _factor(self, value: Instruction, axes: Axes, along: int) -> Instruction:
        return self._leaf(value, axes, (*range(self.key), along, FEATURES))

    def _leaf(self, value: Instruction, axes: Axes, labels: tuple[int, ...]) -> Instruction:
        """A value from outside, with the axes `labels`."""
        while is_unit_reshape(value):
            value, axes = value.operands[0], _refitted(axes, value.operands[0].dims)
        if (value, axes, labels) not in self.leaves:
            own = [label for label in axes if label is not None]
            sizes = self.sizes | {
                label: size for label, size in zip(axes, value.dims, strict=True) if label == FEATURES
            }
            present = [label for label in labels if label in own]
            view = ops.transpose(ops.reshape(value, [sizes[label] for label in own]), map(own.index, present))
            view = ops.convert(view, self.dtype) if FEATURES in labels else view
            self.leaves[value, axes, labels] = ops.broadcast(
                view, map(sizes.__getitem__, labels), map(labels.index, present)
            )
        return self.leaves[value, axes, labels]

    def _spread(self, found: Labelled, labels: Sequence[int] | dict[int, int]) -> Instruction:
        return ops.broadcast(
            found.value, (self.sizes[label] for label in labels), map(list(labels).index, found.labels)
        )

    def _dot(self, lhs: Instruction, rhs: Instruction, *contracted: int) -> Instruction:
        batch = tuple(range(self.key))
        free = [x.dims[2 * self.key + 1 - d] for x, d in zip((lhs, rhs), contracted, strict=True)]
        numbers = {
            "lhs_batch": batch,
            "rhs_batch": batch,
            "lhs_contracting": contracted[:1],
            "rhs_contracting": contracted[1:],
        }
        return Instruction("dot", Shape(self.dtype, (*lhs.dims[: self.key], *free)), [lhs, rhs], numbers)


def dots_behind(value: Instruction) -> list[Instruction]:
    """The dots of floats that reach `value` element for element."""
    seen, stack = {value: None}, [value]
    while stack:
        op = stack.pop()
        if op.kind == "elementwise" or op.opcode in ("reshape", "transpose"):
            stack += [operand for operand in op.operands if operand not in seen]
            seen.update(dict.fromkeys(op.operands))
    return [
        op for op in seen if op.opcode == "dot" and op.dtype.is_float and op.dtype.bits >= 16 and op["lhs_contracting"]
    ]


def softmax_scores(maximum: Instruction, computation: Computation) -> Scores | None:
    """The scores behind a reduction that may be a softmax's maximum."""
    logits = maximum.operands[0]
    for dot in dots_behind(logits):
        for key in long_axes(dot.dims):
            if dot.dims[key] * maximum.shape.size == logits.shape.size:
                found = Scores.of(dot, key, computation)
                if found and maximum in found.axes:
                    return found
    return None


def _refitted(axes: Axes, dims: Sequence[int]) -> Axes:
    """The same labels, with other dimensions of size 1 among them."""
    labels = (label for label in axes if label is not None)
    return tuple(next(labels) if size > 1 else None for size in dims)


def _places(dot: Instruction) -> list[tuple[dict[int, int], dict[int, int]]]:
    """For each operand, its batch dimensions and its free ones, by their places in the result."""
    found, start = [], len(dot["lhs_batch"])
    for operand, side in zip(dot.operands, ("lhs", "rhs"), strict=True):
        free = [d for d in range(operand.shape.rank) if d not in (*dot[f"{side}_batch"], *dot[f"{side}_contracting"])]
        found.append((dict(enumerate(dot[f"{side}_batch"])), dict(enumerate(free, start))))
        start += len(free)
    return found
