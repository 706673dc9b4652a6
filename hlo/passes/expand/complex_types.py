"""Split every complex array into two real ones.

Inside the module the parts are separate values, which lie side by side in lists of parameters, operands and results.
Where the bytes are shared with others, at the entry and at custom calls, they are interleaved in a last dimension of 2.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from hlo import dtypes, ops
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, copied, map_computations
from hlo.passes.expand import complex_math
from hlo.passes.expand.array import Array, stack
from hlo.passes.expand.complex_math import Complex
from hlo.passes.rewrite import inherit_source
from hlo.shape import Shape

Value = Array | Complex

_FOLDS = ("reduce", "reduce_window", "scatter", "cumulative")


def split_complex(entry: Computation) -> Computation:
    return _Splitter().computation(entry, interleaved=True)


def _parts(values: Iterable[Value]) -> list[Instruction]:
    return [part.instruction for value in values for part in (value if isinstance(value, Complex) else [value])]


def _shapes(shapes: Iterable[Shape], interleaved: bool = False) -> list[Shape]:
    real = []
    for shape in shapes:
        part = shape.dtype.part
        if part is shape.dtype:
            real.append(shape)
        else:
            real += [Shape(part, (*shape.dims, 2))] if interleaved else [Shape(part, shape.dims)] * 2
    return real


def _interleave(values: Iterable[Value]) -> list[Instruction]:
    return [(stack(value) if isinstance(value, Complex) else value).instruction for value in values]


def _group(parts: Iterable[Instruction], shapes: Iterable[Shape], interleaved: bool = False) -> list[Value]:
    """The values of `shapes` that the real arrays `parts` hold."""
    arrays = map(Array, parts)
    values: list[Value] = []
    for shape in shapes:
        first = next(arrays)
        if not shape.dtype.is_complex:
            values.append(first)
        else:
            values.append(Complex(first.take(0), first.take(1)) if interleaved else Complex(first, next(arrays)))
    return values


class _Splitter:
    def __init__(self) -> None:
        self._done: dict[Computation, Computation] = {}

    def computation(self, old: Computation, interleaved: bool = False) -> Computation:
        shapes = [parameter.shape for parameter in old.parameters]
        names = [each.name for each in old.parameters for _ in _shapes([each.shape], interleaved)]
        parameters = [ops.parameter(i, shape, names[i]) for i, shape in enumerate(_shapes(shapes, interleaved))]
        new: dict[Instruction, list[Value]] = {
            parameter: [value]
            for parameter, value in zip(old.parameters, _group(parameters, shapes, interleaved), strict=True)
        }
        made: dict[Instruction, Instruction] = {}
        for instruction in old.instructions[len(old.parameters) :]:
            if instruction.opcode == "get_tuple_element":
                new[instruction] = [new[instruction.operands[0]][instruction["index"]]]
                continue
            operands = [new[operand][0] for operand in instruction.operands]
            mark = Instruction("constant", ()).serial
            values = _expanded(instruction, operands)
            if values is None:
                made[instruction], values = self._whole(instruction, operands)
            if instruction.source:
                inherit_source(_parts(values), instruction.source, mark)
            new[instruction] = values
        roots = [new[root][0] for root in old.roots]
        flat_roots = _interleave(roots) if interleaved else _parts(roots)
        return Computation(old.name, tuple(parameters), tuple(flat_roots), tuple(made[each] for each in old.effects))

    def _nested(self, inner: Computation) -> Computation:
        if inner not in self._done:
            self._done[inner] = self.computation(inner)
        return self._done[inner]

    def _whole(self, old: Instruction, operands: list[Value]) -> tuple[Instruction, list[Value]]:
        """The same op, taking and giving parts."""
        interleaved = old.opcode == "custom_call"
        opcode, attributes = old.opcode, map_computations(old.attributes, self._nested)
        if opcode == "sort":
            attributes["comparator"] = _paired(attributes["comparator"], operands)
        elif opcode == "cumulative" and old.dtype.is_complex:
            opcode, attributes = "reduce_window", _as_window(old) | {"body": attributes["body"]}
        parts = _interleave(operands) if interleaved else _parts(operands)
        new = Instruction(opcode, _shapes(old.shapes, interleaved), parts, attributes, old.name, old.source)
        return new, _group(ops.results(new), old.shapes, interleaved)


def _paired(comparator: Computation, operands: Sequence[Value]) -> Computation:
    """A comparator takes the two sides of each operand in turn: (a.re, a.im, b.re, b.im) must be regrouped."""
    remaining = iter(comparator.parameters)
    order = []
    for operand in operands:
        group = [next(remaining) for _ in range(4 if isinstance(operand, Complex) else 2)]
        order += group[::2] + group[1::2] if isinstance(operand, Complex) else group
    new = {old: ops.parameter(number, old.shape, old.name) for number, old in enumerate(order)}
    return Computation(comparator.name, tuple(new.values()), copied(comparator.roots, new))


def _as_window(scan: Instruction) -> dict[str, Any]:
    """The `reduce_window` that a `cumulative` stands for, which unlike it can fold two arrays."""
    rank, along = scan.shape.rank, scan["dimension"]
    length, ones = max(scan.dims[along], 1), (1,) * rank
    edge = (0, length - 1) if scan["reverse"] else (length - 1, 0)
    return {
        "window_dimensions": tuple(length if d == along else 1 for d in range(rank)),
        "padding": tuple(edge if d == along else (0, 0) for d in range(rank)),
        **dict.fromkeys(("window_strides", "base_dilations", "window_dilations"), ones),
    }


def _expanded(old: Instruction, operands: list[Value]) -> list[Value] | None:
    """The result in terms of real ops, or None if the op stays one instruction."""
    opcode = old.opcode
    if opcode in ("real", "imag"):
        (z,) = operands
        z = z if isinstance(z, Complex) else Complex(z, z.like(0))
        return [z.re if opcode == "real" else z.im]
    if not any(isinstance(each, Complex) for each in operands) and not any(s.dtype.is_complex for s in old.shapes):
        return None
    if opcode == "constant":
        array = old["value"].array
        return [Complex(*(Array(_constant(part)) for part in (array.real, array.imag)))]
    if opcode == "iota":
        ramp = Array(old.replace(shapes=_shapes(old.shapes)[0]))
        return [Complex(ramp, ramp.like(0))]
    if old.kind == "movement" or opcode in ("copy", "select", "bitcast_convert"):
        return [_partwise(old, operands)]
    if old.kind == "elementwise":
        return [_elementwise(old, operands)]
    if opcode in ("dot", "convolution"):
        return [_bilinear(old, operands)]
    if opcode in _FOLDS and len(old.shapes) == 1 and (body := _partwise_body(old["body"])):
        return [_partwise(old, operands, body=body)]
    return None


def _constant(array: np.ndarray) -> Instruction:
    bits = np.ascontiguousarray(array).view(f"u{array.itemsize}")
    if array.ndim and array.size and (bits == bits.flat[0]).all():
        return ops.broadcast(ops.constant(array.flat[0]), array.shape, ())
    return ops.constant(array)


def _partwise(old: Instruction, operands: Sequence[Value], **attributes: Any) -> Complex:
    shape = _shapes(old.shapes)[0]
    sides = ([(each[side] if isinstance(each, Complex) else each).instruction for each in operands] for side in (0, 1))
    return Complex(*(Array(old.replace(side, shape, **attributes)) for side in sides))


def _partwise_body(body: Computation) -> Computation | None:
    """The real combiner of a fold that never mixes the parts: a sum, or an overwrite."""
    root, part = body.roots[0], body.roots[0].dtype.part
    if root.opcode == "add" and set(root.operands) == set(body.parameters):
        return ops.reducer("add", part)
    if root.opcode == "parameter":
        return ops.computation(body.name, [Shape(part)] * 2, lambda *parameters: parameters[root["number"]])
    return None


def _as_complex(value: Value, part: dtypes.DType) -> Complex:
    if isinstance(value, Complex):
        return value.astype(part)
    return Complex(value.astype(part), value.astype(part).like(0))


def _elementwise(old: Instruction, operands: list[Any]) -> Value:
    opcode, z = old.opcode, operands[0]
    if opcode == "complex":
        return Complex(*operands)
    if opcode == "convert":
        if old.dtype.is_complex:
            return _as_complex(z, old.dtype.part)
        return z.re.ne(0) | z.im.ne(0) if old.dtype is dtypes.PRED else z.re.astype(old.dtype)
    if opcode == "abs":
        return complex_math.absolute(z)
    if opcode == "compare":
        return complex_math.compare(old["direction"], *operands)
    if opcode not in complex_math.FUNCTIONS:
        raise UnsupportedError("it is not defined for complex numbers", old)
    return complex_math.FUNCTIONS[opcode](*operands)


def _bilinear(old: Instruction, operands: Sequence[Value]) -> Complex:
    shape = _shapes(old.shapes)[0]
    (a, b), (c, d) = (_as_complex(operand, shape.dtype) for operand in operands)

    def product(x: Array, y: Array) -> Array:
        return Array(old.replace([x.instruction, y.instruction], shape))

    return Complex(product(a, c) - product(b, d), product(a, d) + product(b, c))
