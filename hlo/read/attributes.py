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
from hlo.read.quantisation import Quantisation
from hlo.shape import Shape

# A Shape, or a tuple of types. A token is the empty tuple, so flattening drops it.
Type = Any

_SPECIAL_NAMES = {"i1": "pred", "index": "s64", "complex<f32>": "c64", "complex<f64>": "c128"}
_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_.-]+")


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
    """The caches of one import."""

    def __init__(self, filename: str, lines: Mapping[str, int] | None = None) -> None:
        self.filename = filename  # stands in for "-", which MLIR calls text parsed from memory
        self.quantisations: dict[ir.Type, Quantisation] = {}  # of the array types that have been decoded
        self._lines = lines or {}
        self._types: dict[ir.Type, Type] = {}
        self._attributes: dict[ir.Attribute, Any] = {}
        self._names: dict[str, str] = {}

    def type(self, mlir_type: ir.Type) -> Type:
        found = self._types.get(mlir_type)
        if found is None:
            found = self._types[mlir_type] = self._decode_type(mlir_type)
        return found

    def _decode_type(self, mlir_type: ir.Type) -> Type:
        if isinstance(mlir_type, ir.TupleType):
            return tuple(self.type(mlir_type.get_type(i)) for i in range(mlir_type.num_types))
        if isinstance(mlir_type, ir.RankedTensorType) and mlir_type.has_static_shape:
            if (name := str(mlir_type.element_type)).startswith("!quant."):
                self.quantisations[mlir_type] = Quantisation.parse(name)
                dtype = self.quantisations[mlir_type].storage
            else:
                dtype = element_type(mlir_type.element_type)
            shape = Shape(dtype, tuple(mlir_type.shape))
            if shape.bytes > MAX_ARRAY_BYTES:
                raise FusionError(f"{shape} is larger than the limit of {MAX_ARRAY_BYTES} bytes for one array")
            return shape
        if isinstance(mlir_type, ir.RankedTensorType | ir.UnrankedTensorType):
            raise NeedsLoweringError
        if str(mlir_type) in ("!stablehlo.token", "!mhlo.token"):
            return ()
        raise UnsupportedError(f"the type {mlir_type} is not supported")

    def attribute(self, attribute: ir.Attribute, decode: Any = plain) -> Any:
        found = self._attributes.get(attribute)
        if found is None:
            found = self._attributes[attribute] = decode(attribute)
        return found

    def location(self, location: ir.Location) -> tuple[str, str]:
        """The op's own name and the innermost file:line. Either may be empty."""
        name, source, depth = "", "", 0
        pending = [location]
        while pending and not source:
            location = pending.pop()
            kind = type(location)
            if kind is ir.FileLineColLoc:
                if location.filename != "-":
                    source = f"{location.filename}:{location.start_line}"
                elif not self._lines:  # in HLO's metadata it is some other text that MLIR once parsed
                    source = f"{self.filename}:{location.start_line}"
            elif kind is ir.NameLoc:
                if not depth and (not name or name.endswith(":")):  # JAX puts "primitive:" around the real name
                    name = location.name_str
                pending.append(location.child_loc)
            elif kind is ir.CallSiteLoc:
                depth += 1
                pending += (location.caller, location.callee)
            elif kind is ir.FusedLoc:
                pending += reversed(location.locations)
        if not source and name in self._lines:
            source = f"{self.filename}:{self._lines[name]}"
        return self.name(name), source

    def name(self, text: str) -> str:
        """The last part of a scoped name, with only such characters as HLO allows."""
        name = self._names.get(text)
        if name is None:
            name = self._names[text] = _NOT_IN_NAMES.sub("_", text.rpartition("/")[2]).strip("_")[:100]
        return name
