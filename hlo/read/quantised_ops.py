"""Importing an op that takes or gives quantised arrays, through the handler for its plain form."""

from __future__ import annotations

from collections.abc import Sequence

from hlo import ops
from hlo.dtypes import S32
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.read.quantisation import Quantisation, scaled_product
from hlo.read.scope import Handler, Op, Value

# The stored integers pass through these as they are, and through every op with a region.
_ON_STORAGE = (
    "constant", "call", "composite", "custom_call", "tuple", "get_tuple_element", "optimization_barrier",
    "bitcast_convert", "get_dimension_size", "sharding_constraint", "reshape", "dynamic_reshape", "transpose",
    "broadcast", "broadcast_in_dim", "dynamic_broadcast_in_dim",
)  # fmt: skip
# Through these too, if all the quantised arrays of the op have one type.
_MOVING = ("select", "slice", "dynamic_slice", "dynamic_update_slice", "reverse", "pad", "concatenate", "gather")
_FOLDS = ("reduce", "reduce_window", "scatter", "select_and_scatter")
_PRODUCTS = ("dot", "dot_general", "convolution")


def import_op(op: Op, handler: Handler) -> Instruction | Sequence[Value]:
    known, name = op.importer.decoder.quantisations, op.kind.partition(".")[2]
    inputs, outputs = ([known.get(v.type) for v in values] for values in (op.operation.operands, op.operation.results))
    types = {each for each in inputs + outputs if each}
    if types and name in _FOLDS:
        _check_promotion(op, inputs)
    if not types or len(op.operation.regions) or name in _ON_STORAGE or (name in _MOVING and len(types) == 1):
        return handler(op)
    if name in _PRODUCTS and inputs[0] and inputs[1] and (product := _in_integers(op, handler, inputs[0], inputs[1])):
        results: Instruction | Sequence[Value] = product
    else:
        operands = [q.dequantise(x) if q else x for q, x in zip(inputs, op.operands, strict=True)]
        shapes = [shape.with_dtype(q.expressed) if q else shape for q, shape in zip(outputs, op.types, strict=True)]
        results = handler(op.retyped(operands, shapes))
    values = [results] if isinstance(results, Instruction) else results
    return [
        q.quantise(x) if q else ops.convert(x, shape.dtype)
        for q, x, shape in zip(outputs, values, op.types, strict=True)
    ]


def _in_integers(op: Op, handler: Handler, lhs: Quantisation, rhs: Quantisation) -> Instruction | None:
    operands = [lhs.centred(op.operands[0]), rhs.centred(op.operands[1])]
    product = handler(op.retyped(operands, [op.shape.with_dtype(S32)]))
    assert isinstance(product, Instruction)
    return None if product.opcode == "convert" else scaled_product(product, lhs, rhs)


def _check_promotion(op: Op, inputs: Sequence[Quantisation | None]) -> None:
    """The body of a fold may work in wider types than its inputs, but the integers must keep their meaning."""
    decoder, block = op.importer.decoder, op.operation.regions[len(op.operation.regions) - 1].blocks[0]
    first = int(op.kind == "stablehlo.select_and_scatter")  # which folds its second operand
    for outer, argument in zip(inputs[first : first + len(op.types)], block.arguments, strict=False):
        decoder.type(argument.type)
        inner = decoder.quantisations.get(argument.type)
        if outer and not (inner and (inner.scales, inner.zeros) == (outer.scales, outer.zeros)):
            raise UnsupportedError("its region has another scale or zero point than its operands")
