"""FMA and rounding on an x86 without those instructions, where LLVM would call libm for each lane.

The FMA follows Boldo and Melquiond's emulation: a sum that is rounded to odd can be rounded again without harm.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Builder, Value
from emitters.values.builder.editing import Cursor, find_ops
from emitters.values.elemental.bits import format_of, with_sign
from emitters.values.elemental.polynomial import two_sum
from hlo.dtypes import F32, F64, S64

_BEYOND = 2.0**300  # a factor outside [1 / _BEYOND, _BEYOND] is scaled, so that no partial product leaves the range
_SCALE = 2.0**600
_LEAST_ADDEND, _GREATEST_ADDEND = 2.0**-1010, 2.0**1000  # beyond these, a scaled addend is far from any scaled product
_SPLITTER = 2.0**27 + 1


def emulate_missing_instructions(module: ir.Module, config: Config) -> None:
    if not config.target.has_fma:
        _emulate(module, config, "fma", lambda a, b, c: (_single if a.dtype is F32 else _double)(a, b, c))
    if config.target.features.isdisjoint(("sse4.1", "neon")):
        _emulate(module, config, "roundeven", _nearest)
        _emulate(module, config, "floor", _floor)
        _emulate(module, config, "ceil", lambda x: -_floor(-x))
        _emulate(module, config, "trunc", lambda x: with_sign(_floor(abs(x)), x))


def _emulate(module: ir.Module, config: Config, opcode: str, compute: Callable[..., Value]) -> None:
    """Each such op becomes a call of one function for its type, which works on all lanes at once."""
    for op in find_ops(module, f"math.{opcode}"):
        kind = op.result.type
        lanes, element = (kind.shape[0], kind.element_type) if isinstance(kind, ir.VectorType) else (1, kind)
        name = f"emulated_{opcode}.{lanes}x{element}"
        if name not in ir.SymbolTable(module.operation):
            builder = Builder(module, name, [kind] * len(op.operands), config, [kind])
            builder.function.attributes["sym_visibility"] = ir.StringAttr.get("private")
            dtype = F32 if element.width == 32 else F64
            builder.finish(compute(*(Value(builder, raw, dtype, lanes) for raw in builder.arguments)).raw)
        callee = {"callee": ir.FlatSymbolRefAttr.get(name)}
        call = Cursor(ir.InsertionPoint(op)).op("func.call", list(op.operands), [kind], callee)
        op.result.replace_all_uses_with(call.result)
        op.erase()


def _nearest(x: Value) -> Value:
    whole = 2.0 ** format_of(x.dtype).mantissa_bits  # from here on, every number is an integer
    return (abs(x) < whole).select(with_sign(abs(x) + whole - whole, x), x)


def _floor(x: Value) -> Value:
    nearest = _nearest(x)
    return (nearest > x).select(nearest - 1, nearest)


def _sum_to_odd(a: Value, b: Value) -> Value:
    """An inexact sum goes to whichever neighbour has an odd significand."""
    total, error = two_sum(a, b)
    bits = total.bitcast(S64)
    truncated = bits + ((bits ^ error.bitcast(S64)) >> 63)
    return (abs(error) > 0).select((truncated | 1).bitcast(F64), total)  # the error of an infinite sum is NaN


def _single(a: Value, b: Value, c: Value) -> Value:
    return _sum_to_odd(a.to(F64) * b.to(F64), c.to(F64)).to(F32)


def _double(a: Value, b: Value, c: Value) -> Value:
    first, second = (
        (abs(x) > _BEYOND).select(1 / _SCALE, (abs(x) < 1 / _BEYOND).select(_SCALE, x.like(1))) for x in (a, b)
    )
    product, error = _exact_product(a * first, b * second)
    cancel = (first * second).eq(1)
    first, second = cancel.select(1, first), cancel.select(1, second)
    addend = c * first * second
    sticky = (c < 0).select(-_LEAST_ADDEND, c.like(_LEAST_ADDEND))
    high, low = two_sum(product, (c.ne(0) & (abs(addend) < _LEAST_ADDEND)).select(sticky, addend))
    result = (high + _sum_to_odd(low, error)) / first / second
    ordinary = (abs(product) > 0) & (abs(product) < float("inf"))
    return ordinary.select((abs(addend) < _GREATEST_ADDEND).select(result, c), a * b + c)


def _exact_product(a: Value, b: Value) -> tuple[Value, Value]:
    """Dekker's product, of halves from Veltkamp's split."""
    (a_high, a_low), (b_high, b_low), product = _halves(a), _halves(b), a * b
    return product, a_high * b_high - product + a_high * b_low + a_low * b_high + a_low * b_low


def _halves(x: Value) -> tuple[Value, Value]:
    spread = x * _SPLITTER
    high = spread - (spread - x)
    return high, x - high
