"""Rules for elementwise ops. Each keeps every bit of a result that is not NaN."""

from __future__ import annotations

import math

from hlo import ops
from hlo.dtypes import BF16, F16, F32, F64, PRED
from hlo.ir import Instruction
from hlo.opcodes import OPCODES
from hlo.passes.simplify.graph import COMMUTATIVE, Outcome, RuleTable, ValueGraph

MIRRORED = {"EQ": "EQ", "NE": "NE", "LT": "GT", "GT": "LT", "LE": "GE", "GE": "LE"}
_NEGATED = {"EQ": "NE", "NE": "EQ", "LT": "GE", "GE": "LT", "LE": "GT", "GT": "LE"}
_MAX_EXPONENT = {F16: 14, BF16: 126, F32: 126, F64: 1022}  # of a power of two whose reciprocal is normal too


def _constant_to_the_right(op: Instruction, _: ValueGraph) -> Outcome:
    x, y = op.operands
    if ops.splat_value(x) is None or ops.splat_value(y) is not None:
        return None
    return op.replace([y, x], direction=MIRRORED[op["direction"]]) if op.opcode == "compare" else op.replace([y, x])


def _float_identity(op: Instruction, _: ValueGraph) -> Outcome:
    x, y = op.operands
    if op.dtype not in _MAX_EXPONENT:
        return None
    if y.opcode == "negate" and op.opcode in ("add", "subtract"):
        return ops.elementwise("subtract" if op.opcode == "add" else "add", x, y.operands[0])
    if x.opcode == "negate" and op.opcode == "add":
        return ops.elementwise("subtract", y, x.operands[0])
    if (splat := ops.splat_value(y)) is None:
        return None
    value = float(splat)
    match op.opcode:
        case "add" | "subtract" if value == 0 and (math.copysign(1, value) < 0) == (op.opcode == "add"):
            return x
        case "multiply" | "divide" | "power" if value == 1:
            return x
        case "maximum" | "minimum" if value == (-math.inf if op.opcode == "maximum" else math.inf):
            return x
        case "power" if value == 2:
            return ops.elementwise("multiply", x, x)
        case "divide":
            fraction, exponent = math.frexp(value)
            if abs(fraction) == 0.5 and abs(exponent - 1) <= _MAX_EXPONENT[op.dtype]:
                return ops.elementwise("multiply", x, ops.full(op.shape, 1 / value))
    return None


def _integer_identity(op: Instruction, graph: ValueGraph) -> Outcome:
    x, y = op.operands
    if op.dtype.is_float:
        return None
    (a, b), (c, d) = graph.range(x), graph.range(y)
    ones = -1 if op.dtype.is_signed else op.dtype.integer_range[1]
    match op.opcode:
        case "add" | "subtract" | "or" | "xor" if c == d == 0:
            return x
        case "shift_left" | "shift_right_logical" | "shift_right_arithmetic" if c == d == 0:
            return x
        case "multiply" | "divide" if c == d == 1:
            return x
        case "and" if c == d and (c == ones or (a >= 0 and c >= b and c & (c + 1) == 0)):
            return x
        case "or" if c == d == ones:
            return y
        case "remainder" if a >= 0 and b < c:
            return x
        case "maximum" if a >= d or c >= b:
            return x if a >= d else y
        case "minimum" if b <= c or d <= a:
            return x if b <= c else y
        case "subtract" | "xor" if x is y:
            return ops.full(op.shape, 0)
        case "add" if c == d and x.opcode == "add" and ops.splat_value(x.operands[1]) is not None:
            if op.dtype.bits >= 8:
                return ops.elementwise("add", x.operands[0], ops.elementwise("add", x.operands[1], y))
    return None


def _idempotent(op: Instruction, _: ValueGraph) -> Outcome:
    return op.operands[0] if op.operands[0] is op.operands[1] else None


def _involution(op: Instruction, _: ValueGraph) -> Outcome:
    x = op.operands[0]
    if x.opcode == op.opcode:
        return x.operands[0]
    if x.opcode == "compare" and (x["direction"] in ("EQ", "NE") or not x.operands[0].dtype.is_float):
        return x.replace(direction=_NEGATED[x["direction"]])
    return None


def _abs(op: Instruction, graph: ValueGraph) -> Outcome:
    x = op.operands[0]
    if x.opcode == "abs" or (x.dtype.is_integer and graph.range(x)[0] >= 0):
        return x
    return op.replace(x.operands) if x.opcode == "negate" and x.dtype.kind != "unsigned" else None


def _clamp(op: Instruction, graph: ValueGraph) -> Outcome:
    if op.dtype.is_float:
        return None
    low, x, high = map(graph.range, op.operands)
    return op.operands[1] if low[1] <= x[0] and x[1] <= high[0] else None


def _compare(op: Instruction, graph: ValueGraph) -> Outcome:
    x, y = op.operands
    if x.dtype.is_float:
        return None
    if x is y:
        return ops.full(op.shape, op["direction"] in ("EQ", "LE", "GE"))
    flag = x.operands[0] if x.opcode == "convert" else x
    if flag.dtype is PRED and op["direction"] in ("EQ", "NE") and (value := graph.range(y)) in ((0, 0), (1, 1)):
        return flag if (op["direction"] == "EQ") == value[0] else ops.elementwise("not", flag)
    return None


def _nan_last(op: Instruction, _: ValueGraph) -> Outcome:
    """JAX searches in the total order of floats that have one zero and one NaN, which two plain compares give.

    Scalars stay as they are, since the sort emitter looks for this form in a comparator.
    """
    if not op["total_order"] or not op.dims or op["direction"] in ("EQ", "NE"):
        return None
    x, y = map(_before_canonical, op.operands)
    if x is None or y is None:
        return None
    x, y = (x, y) if op["direction"] in ("LT", "GE") else (y, x)
    at_least = ops.elementwise("or", ops.compare("GE", x, y), ops.compare("NE", x, x))
    return at_least if op["direction"] in ("GE", "LE") else ops.elementwise("not", at_least)


def _before_canonical(value: Instruction) -> Instruction | None:
    """The x of `select(x != x, NaN, select(x == 0, 0, x))`, with both constants positive."""

    def is_test(op: Instruction, direction: str) -> bool:
        return op.opcode == "compare" and op["direction"] == direction and not op["total_order"]

    if value.opcode != "select" or (inner := value.operands[2]).opcode != "select":
        return None
    (is_nan, nan, _), (is_zero, zero, x) = value.operands, inner.operands
    constants = [float(c) for each in (nan, zero) if (c := ops.splat_value(each)) is not None]
    if [(math.isnan(c), c == 0, math.copysign(1, c)) for c in constants] != [(True, False, 1), (False, True, 1)]:
        return None
    tests = is_test(is_nan, "NE") and is_test(is_zero, "EQ") and is_nan.operands == (x, x)
    return x if tests and is_zero.operands[0] is x and ops.splat_value(is_zero.operands[1]) == 0 else None


def _select(op: Instruction, graph: ValueGraph) -> Outcome:
    predicate, x, y = op.operands
    if (known := ops.splat_value(predicate)) is not None:
        return x if known else y
    if x is y:
        return x
    if predicate.opcode == "not":
        return op.replace([predicate.operands[0], y, x])
    if x.opcode == "select" and x.operands[0] is predicate:
        return op.replace([predicate, x.operands[1], y])
    if y.opcode == "select" and y.operands[0] is predicate:
        return op.replace([predicate, x, y.operands[2]])
    if op.dtype is PRED and graph.range(y) == (0, 0):
        return ops.elementwise("and", predicate, x)
    if op.dtype is PRED and graph.range(x) == (1, 1):
        return ops.elementwise("or", predicate, y)
    return None


def _select_last(op: Instruction, _: ValueGraph) -> Outcome:
    """An op on a choice between scalars is done on both scalars, if that saves work for each element."""
    choices = {x for x in op.operands if not _is_splat(x)}
    if op.opcode == "select" or not choices or (len(choices) == 1 and OPCODES[op.opcode].cost < OPCODES["divide"].cost):
        return None
    if not all(x.opcode == "select" and all(map(_is_splat, x.operands[1:])) for x in choices):
        return None
    predicate, *others = {x.operands[0] for x in choices}
    if others:
        return None
    sides = (op.replace(x.operands[side] if x in choices else x for x in op.operands) for side in (1, 2))
    return ops.elementwise("select", predicate, *sides)


def _is_splat(value: Instruction) -> bool:
    return value.opcode == "broadcast" and not value["dimensions"]


def _is_exact(convert: Instruction, graph: ValueGraph) -> bool:
    source, target = convert.operands[0].dtype, convert.dtype
    if source.is_float:
        return target in (F32, F64) and target.bits > source.bits
    if target.is_float:
        return source is PRED and target in _MAX_EXPONENT
    (low, high), (least, greatest) = graph.range(convert.operands[0]), target.integer_range
    return least <= low and high <= greatest


def _convert(op: Instruction, graph: ValueGraph) -> Outcome:
    x = op.operands[0]
    if x.dtype is op.dtype:
        return x
    if x.opcode == "convert" and _is_exact(x, graph) and min(op.dtype.bits, x.dtype.bits) >= 8:
        return ops.convert(x.operands[0], op.dtype)
    if not (op.dtype.is_integer and x.dtype.is_integer and op.dtype.bits >= 8):
        return None
    if x.opcode == "iota" and x.dims[0] - 1 <= min(op.dtype.integer_range[1], x.dtype.integer_range[1]):
        return ops.iota(op.shape, 0)
    # The low half of 64-bit index arithmetic needs only low halves, which fill twice the lanes.
    if x.opcode in ("add", "multiply") and op.dtype.bits == 32 < x.dtype.bits:
        if any(operand.opcode == "broadcast" for operand in x.operands) and graph.has_one_use(x):
            return ops.elementwise(x.opcode, *(ops.convert(operand, op.dtype) for operand in x.operands))
        if all(operand.opcode in ("broadcast", "iota") for operand in x.operands):
            return ops.elementwise(x.opcode, *(ops.convert(operand, op.dtype) for operand in x.operands))
    return None


def _bitcast_convert(op: Instruction, _: ValueGraph) -> Outcome:
    x = op.operands[0]
    if x.dtype is op.dtype:
        return x
    return op.replace(x.operands) if x.opcode == "bitcast_convert" else None


_BINARY = " ".join(COMMUTATIVE) + " subtract divide"
RULES: RuleTable = [
    (" ".join(COMMUTATIVE) + " compare", _constant_to_the_right),
    (_BINARY + " power", _float_identity),
    (_BINARY + " remainder shift_left shift_right_logical shift_right_arithmetic", _integer_identity),
    ("and or maximum minimum", _idempotent),
    ("negate not", _involution),
    ("abs", _abs),
    ("clamp", _clamp),
    ("compare", _compare),
    ("compare", _nan_last),
    ("select", _select),
    ("elementwise", _select_last),
    ("convert", _convert),
    ("bitcast_convert", _bitcast_convert),
]
