"""Handlers for the StableHLO ops that have no regions."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from hlo import dtypes, ops
from hlo.dtypes import DType
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.passes.expand import batch_norm, binary_powers, bits, compressed, random
from hlo.read.attributes import flatten
from hlo.read.errors import NeedsLoweringError
from hlo.read.scope import Handler, Op, Value
from hlo.shape import Shape

HANDLERS: dict[str, Handler] = {}
# Ops that only change their name: the opcode, and StableHLO's name for each of its attributes.
DIRECT: dict[str, tuple[str, dict[str, str]]] = {}

_ULP_BOUND = 3  # of every transcendental that the emitters provide
_WITHIN_ONE = ("sin", "cos", "tanh", "logistic")  # so a bound in ULP is an absolute one too


def _handles(names: str) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        HANDLERS.update({name if "." in name else f"stablehlo.{name}": handler for name in names.split()})
        return handler

    return register


def approximate(opcode: str, expansion: Callable[[Instruction], Instruction] | None = None) -> Handler:
    """A function that may carry a `result_accuracy`."""

    def handler(op: Op) -> Instruction:
        (operand,) = op.operands
        if _needs_wider_type(op, opcode):
            operand = ops.convert(operand, dtypes.C128 if operand.dtype.is_complex else dtypes.F64)
        if expansion is not None:
            return ops.convert(expansion(operand), op.shape.dtype)
        shape = op.shape.with_dtype(operand.dtype)
        return ops.convert(Instruction(opcode, shape, [operand], None, op.name, op.source), op.shape.dtype)

    return handler


def _needs_wider_type(op: Op, opcode: str) -> bool:
    """Whether the op asks for an accuracy that only a rounded f64 result is sure to have.

    In f64 there is nothing wider, so one of the stated bounds must be within reach, which is all that the spec asks.
    """
    text, dtype = op.get("result_accuracy", ""), op.shape.dtype
    widest = dtype in (dtypes.F64, dtypes.C128)
    if "TOLERANCE" not in text:
        return "HIGHEST" in text and not widest
    stated = {name: float(value) for name, value in re.findall(r"(atol|rtol|ulps) = ([-+.\de]+)", text)}
    epsilon = float(ml_dtypes.finfo(dtype.numpy).eps)
    ulps = [value if name == "ulps" else value / epsilon for name, value in stated.items() if value] or [0]
    if not widest:
        return min(ulps) < _ULP_BOUND or (bool(stated.get("atol")) and (dtype.is_complex or opcode not in _WITHIN_ONE))
    if max(ulps) < _ULP_BOUND and (opcode, dtype) != ("sqrt", dtypes.F64):
        raise UnsupportedError(f"result_accuracy asks for less than the {_ULP_BOUND} ULP that {dtype} guarantees")
    return False


_RENAMED = {
    "count_leading_zeros": "clz", "exponential": "exp", "exponential_minus_one": "expm1", "log_plus_one": "log1p",
    "sine": "sin", "cosine": "cos",
}  # fmt: skip
_PLAIN = (
    "abs", "add", "and", "atan2", "ceil", "complex", "count_leading_zeros", "divide", "floor", "fma", "imag",
    "is_finite", "maximum", "minimum", "multiply", "negate", "not", "or", "popcnt", "power", "real", "remainder",
    "reshape", "round_nearest_afz", "round_nearest_even", "shift_left", "shift_right_arithmetic", "shift_right_logical",
    "sign", "subtract", "xor", "convert", "dynamic_slice", "dynamic_update_slice",
)  # fmt: skip
_APPROXIMATE = (
    "cbrt", "cosine", "exponential", "exponential_minus_one", "log", "log_plus_one", "logistic", "rsqrt", "sine",
    "sqrt", "tan", "tanh",
)  # fmt: skip
DIRECT |= {f"stablehlo.{name}": (_RENAMED.get(name, name), {}) for name in _PLAIN}
HANDLERS |= {f"stablehlo.{name}": approximate(_RENAMED.get(name, name)) for name in _APPROXIMATE}
HANDLERS["stablehlo.exp2"] = approximate("exp", binary_powers.exp2)
HANDLERS["stablehlo.log2"] = approximate("log", binary_powers.log2)
DIRECT |= {
    "stablehlo.broadcast_in_dim": ("broadcast", {"dimensions": "broadcast_dimensions"}),
    "stablehlo.concatenate": ("concatenate", {"dimension": "dimension"}),
    "stablehlo.iota": ("iota", {"dimension": "iota_dimension"}),
    "stablehlo.pad": ("pad", {"low": "edge_padding_low", "high": "edge_padding_high", "interior": "interior_padding"}),
    "stablehlo.reduce_precision": ("reduce_precision", {name: name for name in ("exponent_bits", "mantissa_bits")}),
    "stablehlo.reverse": ("reverse", {"dimensions": "dimensions"}),
    "stablehlo.slice": ("slice", {"starts": "start_indices", "limits": "limit_indices", "strides": "strides"}),
    "stablehlo.transpose": ("transpose", {"permutation": "permutation"}),
}


def _direct(op: Op) -> Instruction:
    opcode, names = DIRECT[op.kind]
    return op.make(opcode, **{ours: op[theirs] for ours, theirs in names.items()})


HANDLERS |= dict.fromkeys(DIRECT, _direct)


@_handles("constant chlo.constant arith.constant sdy.constant")
def _constant(op: Op) -> Instruction:
    shape = op.shape
    value = op.importer.constants.value(op.operation, shape)
    if value.array.shape == shape.dims:
        return Instruction("constant", shape, (), {"value": value}, op.name, op.source)
    scalar = Instruction("constant", Shape(shape.dtype), (), {"value": value}, op.name, op.source)
    return Instruction("broadcast", shape, [scalar], {"dimensions": ()}, op.name, op.source)


@_handles("compare")
def _compare(op: Op) -> Instruction:
    total_order = op.operands[0].dtype.is_float and op.enum("compare_type") == "TOTALORDER"
    attributes = {"direction": op.enum("comparison_direction"), "total_order": total_order}
    return Instruction("compare", op.shape, op.operands, attributes, op.name, op.source)


@_handles("select clamp")
def _with_scalar_operands(op: Op) -> Instruction:
    dims = op.shape.dims
    operands = [operand if operand.dims == dims else ops.broadcast(operand, dims, ()) for operand in op.operands]
    return Instruction(op.kind.partition(".")[2], op.shape, operands, None, op.name, op.source)


@_handles("bitcast_convert")
def _bitcast_convert(op: Op) -> Instruction:
    (operand,) = op.operands
    if operand.dtype.bits == op.shape.dtype.bits and operand.dtype.is_complex == op.shape.dtype.is_complex:
        return op.make("bitcast_convert")
    return bits.reinterpret(operand, op.shape)


@_handles("mhlo.bitcast")
def _bitcast(op: Op) -> Instruction:
    (operand,) = op.operands
    source = Shape(operand.dtype, operand.dims, op.get("source_layout") or None)
    result = Shape(op.shape.dtype, op.shape.dims, op.get("result_layout") or None)
    if source != operand.shape:  # the operand is a parameter or a tuple's element, whose layout did not survive
        operand = Instruction("copy", source, [operand])
    return Instruction("bitcast", result, [operand], None, op.name, op.source)


@_handles("broadcast")
def _broadcast(op: Op) -> Instruction:
    return op.make("broadcast", dimensions=tuple(range(len(op["broadcast_sizes"]), op.shape.rank)))


def dimension_numbers(kind: Any, names: str) -> Callable[[ir.Attribute], dict[str, Any]]:
    """A decoder for a struct attribute, which reads the fields `names`."""

    def decode(attribute: ir.Attribute) -> dict[str, Any]:
        numbers = kind(attribute)
        values = {name: getattr(numbers, name) for name in names.split()}
        return {name: tuple(value) if isinstance(value, list) else value for name, value in values.items()}

    return decode


_GATHER = dimension_numbers(
    stablehlo.GatherDimensionNumbers,
    "offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims start_index_map "
    "index_vector_dim",
)
_DOT = dimension_numbers(
    stablehlo.DotDimensionNumbers,
    "lhs_batching_dimensions rhs_batching_dimensions lhs_contracting_dimensions rhs_contracting_dimensions",
)
_CONVOLUTION = dimension_numbers(
    stablehlo.ConvDimensionNumbers,
    "input_batch_dimension input_feature_dimension input_spatial_dimensions "
    "kernel_output_feature_dimension kernel_input_feature_dimension kernel_spatial_dimensions "
    "output_batch_dimension output_feature_dimension output_spatial_dimensions",
)


@_handles("gather")
def _gather(op: Op) -> Instruction:
    return op.make("gather", **op.get("dimension_numbers", decode=_GATHER), slice_sizes=op["slice_sizes"])


def _product(op: Op, opcode: str, operands: Sequence[Instruction], dtype: DType, **attributes: Any) -> Instruction:
    """A dot or convolution whose operands have one type, and whose result is of that kind and no narrower."""
    lhs, rhs = (operand.dtype for operand in operands)
    if lhs is rhs and lhs.kind == dtype.kind:
        common = lhs
    elif lhs.kind == rhs.kind == dtype.kind and lhs.bits != rhs.bits and (lhs.is_integer or lhs.bits + rhs.bits > 32):
        common = max(lhs, rhs, key=lambda each: each.bits)
    else:
        common = _holding(lhs, rhs, dtype)
    if common.kind != dtype.kind or common.bits > dtype.bits:
        dtype = common
    elif common.bits == dtype.bits and common is not dtype:
        dtype = dtypes.F32
    operands = [ops.convert(operand, common) for operand in operands]
    instruction = Instruction(opcode, op.shape.with_dtype(dtype), operands, attributes, op.name, op.source)
    return ops.convert(instruction, op.shape.dtype)


def _holding(lhs: DType, rhs: DType, result: DType) -> DType:
    """A type in which to multiply operands of mixed types without dropping bits."""
    inexact = [each for each in (lhs, rhs, result) if each.is_float or each.is_complex]
    if not inexact:
        return result
    double = any(each in (dtypes.F64, dtypes.C128) for each in inexact)
    if any(each.is_complex for each in inexact):
        return dtypes.C128 if double else dtypes.C64
    return inexact[0] if len(set(inexact)) == 1 else dtypes.F64 if double else dtypes.F32


@_handles("dot_general")
def _dot_general(op: Op) -> Instruction:
    numbers = op.get("dot_dimension_numbers", decode=_DOT).values()
    attributes = dict(zip(("lhs_batch", "rhs_batch", "lhs_contracting", "rhs_contracting"), numbers, strict=True))
    operands, dtype = [_uncompressed(op, side) for side in range(2)], op.shape.dtype
    if algorithm := dict(re.findall(r"(\w+) = (\w+)", op.get("algorithm", ""))):
        # An algorithm of several products approximates the full-precision product, so that one serves.
        if algorithm["num_primitive_operations"] == "1":
            sides = zip(operands, ("lhs", "rhs"), strict=True)
            operands = [_rounded(operand, algorithm[f"{side}_precision_type"]) for operand, side in sides]
        if algorithm["accumulation_type"] == "f64" and dtype.is_float:
            dtype = dtypes.F64
    return _product(op, "dot", operands, dtype, **attributes)


def _uncompressed(op: Op, side: int) -> Instruction:
    """An operand of a dot, with its block scales applied and then its sparsity undone."""
    operand = op.operands[side]
    if scaling := _side_config(op, "block_scaling_config", side):
        layout = [scaling.get(name) for name in ("block_sizes", "strides", "steps")]
        spread = {
            name: compressed.per_element(op.operands[scaling[name]], operand.dims, *layout)
            for name in ("scale_idx", "zero_idx")
            if name in scaling
        }
        operand = compressed.scaled(operand, spread["scale_idx"], spread.get("zero_idx"), op.shape.dtype)
    if sparsity := _side_config(op, "sparsity_config", side):
        if sparsity["num_non_zero"] != 1:
            raise UnsupportedError("its sparsity keeps more than one element of a group")
        slots = op.operands[sparsity["idx"]]
        operand = compressed.dense(operand, slots, sparsity["dimension"], sparsity["block_size"], sparsity["stride"])
    return operand


def _side_config(op: Op, name: str, side: int) -> dict[str, Any]:
    """The fields for one operand in an attribute such as `<lhs = <scale_idx = 2, steps = [0, 2]>>`."""
    found = re.search(rf"{('lhs', 'rhs')[side]} = <([^>]*)>", op.get(name, ""))
    fields = re.findall(r"(\w+) = (\[.*?\]|-?\d+)", found[1]) if found else ()
    return {field: json.loads(value) for field, value in fields}


def _rounded(operand: Instruction, precision: str) -> Instruction:
    if not operand.dtype.is_float:
        return operand
    if precision == "tf32":
        return ops.elementwise("reduce_precision", operand, exponent_bits=8, mantissa_bits=10)
    return ops.convert(operand, dtypes.from_name(precision.lower()))


@_handles("dot")
def _dot(op: Op) -> Instruction:
    contracting = {"lhs_contracting": (op.operands[0].shape.rank - 1,), "rhs_contracting": (0,)}
    return _product(op, "dot", op.operands, op.shape.dtype, lhs_batch=(), rhs_batch=(), **contracting)


@_handles("convolution")
def _convolution(op: Op) -> Instruction:
    numbers = list(op.get("dimension_numbers", decode=_CONVOLUTION).values())
    lhs_dims, rhs_dims, out_dims = ((numbers[i], numbers[i + 1], *numbers[i + 2]) for i in (0, 3, 6))
    rank = len(lhs_dims) - 2
    return _product(
        op, "convolution", op.operands, op.shape.dtype,
        lhs_dims=lhs_dims, rhs_dims=rhs_dims, out_dims=out_dims,
        window_strides=op.get("window_strides") or (1,) * rank,
        padding=op.get("padding") or ((0, 0),) * rank,
        lhs_dilation=op.get("lhs_dilation") or (1,) * rank,
        rhs_dilation=op.get("rhs_dilation") or (1,) * rank,
        window_reversal=op.get("window_reversal") or (False,) * rank,
        feature_group_count=op["feature_group_count"],
        batch_group_count=op["batch_group_count"],
    )  # fmt: skip


@_handles("fft")
def _fft(op: Op) -> Instruction:
    return op.make("fft", fft_type=op.enum("fft_type"), fft_length=op["fft_length"])


@_handles("cholesky")
def _cholesky(op: Op) -> Instruction:
    return op.make("cholesky", lower=op.get("lower", False))


@_handles("triangular_solve")
def _triangular_solve(op: Op) -> Instruction:
    flags = {name: op[name] for name in ("left_side", "lower", "unit_diagonal")}
    return op.make("triangular_solve", **flags, transpose_a=op.enum("transpose_a"))


@_handles("mhlo.copy")
def _copy(op: Op) -> Instruction | Sequence[Value]:
    return op.make("copy") if isinstance(op.shape, Shape) else op.operands


@_handles("tuple")
def _tuple(op: Op) -> Sequence[Value]:
    return [tuple(op.operands)]


@_handles("get_tuple_element")
def _get_tuple_element(op: Op) -> Sequence[Value]:
    return [op.operands[0][op["index"]]]


@_handles("create_token after_all")
def _token(op: Op) -> Sequence[Value]:
    return [()]


@_handles("mhlo.add_dependency mhlo.domain sdy.sharding_constraint sdy.reshard sdy.propagation_barrier")
def _first_operand(op: Op) -> Sequence[Value]:
    return op.operands[:1]


@_handles("uniform_quantize uniform_dequantize")
def _same_numbers(op: Op) -> Sequence[Value]:
    """Like any other arithmetic, it gets its operand dequantised and has its result quantised."""
    return op.operands


@_handles("sdy.sharding_group")
def _nothing(op: Op) -> Sequence[Value]:
    return ()


@_handles("optimization_barrier")
def _optimization_barrier(op: Op) -> Sequence[Value]:
    operands = flatten(op.operands)
    barrier = Instruction("optimization_barrier", [x.shape for x in operands], operands, None, op.name, op.source)
    return op.results(barrier)


@_handles("get_dimension_size")
def _get_dimension_size(op: Op) -> Instruction:
    return ops.constant(op.operands[0].dims[op["dimension"]], op.shape.dtype)


@_handles("dynamic_reshape")
def _dynamic_reshape(op: Op) -> Instruction:
    return op.make("reshape", op.operands[:1])


@_handles("dynamic_broadcast_in_dim")
def _dynamic_broadcast(op: Op) -> Instruction:
    return op.make("broadcast", op.operands[:1], dimensions=op["broadcast_dimensions"])


@_handles("dynamic_iota")
def _dynamic_iota(op: Op) -> Instruction:
    return op.make("iota", (), dimension=op["iota_dimension"])


@_handles("dynamic_pad dynamic_gather dynamic_conv real_dynamic_slice set_dimension_size")
def _needs_constant_operands(op: Op) -> Instruction:
    raise NeedsLoweringError


@_handles("batch_norm_inference batch_norm_training batch_norm_grad")
def _batch_norm(op: Op) -> Sequence[Value]:
    expansion = getattr(batch_norm, op.kind.rpartition("_")[2])
    return expansion(*op.operands, epsilon=op["epsilon"], feature=op["feature_index"])


@_handles("rng_bit_generator")
def _rng_bit_generator(op: Op) -> Sequence[Value]:
    return random.bit_generator(op.enum("rng_algorithm"), op.operands[0], op.types[1])


@_handles("rng")
def _rng(op: Op) -> Instruction:
    a, b, _ = op.operands
    op.scope.effects.append(key := Instruction("draw", Shape(dtypes.U64), (), None, op.name, op.source))
    return random.sample(op.enum("rng_distribution"), a, b, op.shape, key)


_IDENTITY_WHEN_ALONE = frozenset(
    ("all_reduce", "all_gather", "all_to_all", "reduce_scatter", "collective_broadcast", "cross-replica-sum")
)


def without_peers(op: Op) -> Sequence[Value] | None:
    """What a collective means in a module that declares one replica and one partition."""
    module = op.importer.operation.attributes
    if any(name in module and module[name].value != 1 for name in ("mhlo.num_replicas", "mhlo.num_partitions")):
        return None
    name = op.kind.partition(".")[2]
    if name in ("partition_id", "replica_id"):
        return [ops.constant(0, op.shape.dtype)]
    alone = name in _IDENTITY_WHEN_ALONE and op.get("replica_groups") == ((0,),)
    return op.operands if alone and [value.shape for value in flatten(op.operands)] == op.types else None
