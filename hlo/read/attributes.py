"""Decoding MLIR types, attributes and locations. Each is uniqued by its context, so the results are cached."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from jaxlib.mlir import ir

from hlo import dtypes
from hlo.dtypes import DType
from hlo.errors import FusionError, UnsupportedError
from hlo.read.errors import NeedsLoweringError
from hlo.read.limits import MAX_ARRAY_BYTES
from hlo.read.locations import Locations
from hlo.read.quantisation import Quantisation
from hlo.shape import Shape

# A Shape, or a tuple of types. A token is the empty tuple, so flattening drops it.
Type = Any

_SPECIAL_NAMES = {"i1": "pred", "index": "s64", "complex<f32>": "c64", "complex<f64>": "c128"}
_BOUNDS = re.compile(r"#(?:stablehlo\.bounds<|mhlo\.type_extensions<bounds = \[)([\d?, ]+)")


def element_type(mlir_type: ir.Type) -> DType:
    """A quantised type is not one: the decoder reads those."""
    name = str(mlir_type)
    name = _SPECIAL_NAMES.get(name) or re.sub(r"^s?i(?=\d)", "s", re.sub(r"^ui(?=\d)", "u", name)).lower()
    return dtypes.from_name(name)


def mlir_type_text(shape: Shape) -> str:
    name = {ours: theirs for theirs, ours in _SPECIAL_NAMES.items() if ours != "s64"}.get(shape.dtype.name)
    if name is None:
        name = re.sub(r"^s", "i", re.sub(r"^u", "ui", shape.dtype.name))
        name = name[:2] + name[2:].upper() if shape.dtype.is_float and shape.dtype.bits <= 8 else name
    return f"tensor<{''.join(f'{size}x' for size in shape.dims)}{name}>"


def flatten(tree: Any) -> list[Any]:
    """The leaves of nested tuples and lists."""
    if not isinstance(tree, tuple | list):
        return [tree]
    leaves = []
    for item in tree:
        if isinstance(item, tuple | list):
            leaves += flatten(item)
        else:
            leaves.append(item)
    return leaves


def unflatten(types: Type, leaves: Any) -> Any:
    """Arrange the values of the iterator `leaves` like `types`."""
    return next(leaves) if isinstance(types, Shape) else tuple([unflatten(item, leaves) for item in types])


def plain(attribute: ir.Attribute) -> Any:
    """Any attribute as hashable Python data. One with no natural counterpart becomes its text."""
    if isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr | ir.FlatSymbolRefAttr):
        return attribute.value
    if isinstance(attribute, ir.StringAttr):
        try:
            return attribute.value_bytes.decode()
        except UnicodeDecodeError:
            return attribute.value_bytes
    if isinstance(attribute, ir.DenseI64ArrayAttr | ir.DenseI32ArrayAttr | ir.DenseBoolArrayAttr):
        return tuple([attribute[i] for i in range(len(attribute))])
    if isinstance(attribute, ir.ArrayAttr):
        return tuple([plain(item) for item in attribute])
    if isinstance(attribute, ir.DictAttr):
        return tuple(sorted((attribute[i].name, plain(attribute[i].attr)) for i in range(len(attribute))))
    if isinstance(attribute, ir.DenseIntElementsAttr):
        return _nested_tuples(np.asarray(memoryview(attribute)).tolist()) if len(attribute) else ()
    return str(attribute)


def _nested_tuples(value: Any) -> Any:
    return tuple(map(_nested_tuples, value)) if isinstance(value, list) else value


class Decoder:
    """The caches of one import. `at_bounds` reads a dynamic size that has a bound as that bound."""

    def __init__(self, filename: str, lines: Mapping[str, int] | None = None, at_bounds: bool = False) -> None:
        self.filename = filename
        self.at_bounds = at_bounds
        self.location = Locations(filename, lines).decode
        self.quantisations: dict[ir.Type, Quantisation] = {}  # of the array types that have been decoded
        self._types: dict[ir.Type, Type] = {}
        self._attributes: dict[ir.Attribute, Any] = {}

    def type(self, mlir_type: ir.Type) -> Type:
        found = self._types.get(mlir_type)
        if found is None:
            found = self._types[mlir_type] = self._decode_type(mlir_type)
        return found

    def _decode_type(self, mlir_type: ir.Type) -> Type:
        if isinstance(mlir_type, ir.TupleType):
            return tuple(self.type(mlir_type.get_type(i)) for i in range(mlir_type.num_types))
        is_array = isinstance(mlir_type, ir.RankedTensorType | ir.MemRefType)  # custom calls may pass pinned buffers
        if is_array and (dims := self._dims(mlir_type)) is not None:
            if (name := str(mlir_type.element_type)).startswith("!quant."):
                self.quantisations[mlir_type] = Quantisation.parse(name)
                dtype = self.quantisations[mlir_type].storage
            else:
                dtype = element_type(mlir_type.element_type)
            shape = Shape(dtype, dims)
            if shape.bytes > MAX_ARRAY_BYTES:
                raise FusionError(f"{shape} is larger than the limit of {MAX_ARRAY_BYTES} bytes for one array")
            return shape
        if isinstance(mlir_type, ir.RankedTensorType | ir.UnrankedTensorType):
            raise NeedsLoweringError
        if str(mlir_type) in ("!stablehlo.token", "!mhlo.token"):
            return ()
        raise UnsupportedError(f"the type {mlir_type} is not supported")

    def _dims(self, array: ir.ShapedType) -> tuple[int, ...] | None:
        dims = tuple(array.shape)
        if self.at_bounds and (bounds := _BOUNDS.search(str(array))):
            dims = tuple(
                size if "?" in bound else int(bound) for size, bound in zip(dims, bounds[1].split(","), strict=True)
            )
        return dims if min(dims, default=0) >= 0 else None

    def attribute(self, attribute: ir.Attribute, decode: Any = plain) -> Any:
        found = self._attributes.get(attribute)
        if found is None:
            found = self._attributes[attribute] = decode(attribute)
        return found
