"""Reading the custom calls that the driver can make itself."""

from __future__ import annotations

from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from fusion.jax_backend import abi, private
from fusion.jax_backend.sites import PYTHON_CALLBACKS, Attributes, ForeignCall, Numbers
from fusion.jax_backend.stablehlo import TYPED_FFI, is_token, shape_of
from hlo import dtypes
from hlo.shape import Shape


class _NotCallable(Exception):
    pass


def describe_call(op: Any) -> ForeignCall | None:
    """A `stablehlo.custom_call` as the driver can make it, or None if only XLA can."""
    attributes = op.attributes
    target = attributes["call_target_name"].value
    typed = "api_version" in attributes and attributes["api_version"].value == TYPED_FFI
    if not typed and "mhlo.backend_config" not in attributes:
        return None
    if "called_computations" in attributes and len(attributes["called_computations"]):
        return None
    if target not in PYTHON_CALLBACKS and private.stateless_handler(target) is None:
        return None
    config = next((attributes[name] for name in ("mhlo.backend_config", "backend_config") if name in attributes), None)
    try:
        call = ForeignCall(
            target,
            _shapes(op.operands, attributes, "operand_layouts"),
            _shapes(op.results, attributes, "result_layouts"),
            _dictionary(config) if isinstance(config, ir.DictAttr) else (),
            tuple(map(_alias, attributes["output_operand_aliases"])) if "output_operand_aliases" in attributes else (),
        )
    except _NotCallable:
        return None
    packed = any(shape and shape.dtype.name not in abi.DATA_TYPES for shape in (*call.operands, *call.results))
    return None if packed and not call.is_python_callback else call


def _shapes(values: Any, attributes: Any, name: str) -> tuple[Shape | None, ...]:
    layouts = [tuple(layout) for layout in attributes[name]] if name in attributes else [None] * len(values)
    shapes: list[Shape | None] = []
    for value, layout in zip(values, layouts, strict=False):
        if is_token(value.type):
            shapes.append(None)
        elif shape := shape_of(value.type):
            shapes.append(Shape(shape.dtype, shape.dims, layout))
        else:
            raise _NotCallable
    return tuple(shapes)


def _alias(attribute: Any) -> tuple[int, int]:
    alias = stablehlo.OutputOperandAlias(attribute)
    return (alias.output_tuple_indices or [0])[0], alias.operand_index


def _dictionary(attribute: Any) -> Attributes:
    """Sorted by name, as handlers expect."""
    return tuple(sorted(((named.name, _attribute(named.attr)) for named in attribute), key=lambda pair: pair[0]))


_DENSE_ARRAYS = {
    ir.DenseI8ArrayAttr: np.int8,
    ir.DenseI16ArrayAttr: np.int16,
    ir.DenseI32ArrayAttr: np.int32,
    ir.DenseI64ArrayAttr: np.int64,
    ir.DenseF32ArrayAttr: np.float32,
    ir.DenseF64ArrayAttr: np.float64,
}
_NUMBER_TYPES = ("pred", "s8", "s16", "s32", "s64", "u8", "u16", "u32", "u64", "f32", "f64")


def _attribute(attribute: Any) -> Numbers | bytes | Attributes:
    if isinstance(attribute, ir.StringAttr):
        return attribute.value_bytes
    if isinstance(attribute, ir.DictAttr):
        return _dictionary(attribute)
    if type(attribute) in _DENSE_ARRAYS:
        array = np.array(list(attribute), _DENSE_ARRAYS[type(attribute)])
        return Numbers(dtypes.from_numpy(array.dtype).name, array.tobytes(), array.size)
    scalar = isinstance(attribute, ir.BoolAttr | ir.IntegerAttr | ir.FloatAttr)
    if not scalar and not isinstance(attribute, ir.DenseElementsAttr):
        raise _NotCallable
    shape = shape_of(ir.RankedTensorType.get([], attribute.type, loc=_nowhere(attribute)) if scalar else attribute.type)
    if shape is None or shape.dtype.name not in _NUMBER_TYPES or (not scalar and shape.dtype.name == "pred"):
        raise _NotCallable
    values = np.asarray(attribute.value if scalar else attribute)
    array = np.broadcast_to(values, shape.dims).astype(shape.dtype.numpy)
    return Numbers(shape.dtype.name, array.tobytes(), None if scalar else array.size)


def _nowhere(attribute: Any) -> Any:
    return ir.Location.unknown(attribute.context)
