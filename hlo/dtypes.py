"""Element types."""

from __future__ import annotations

from functools import cached_property
from typing import Any, Literal

import ml_dtypes
import numpy as np

from hlo.errors import UnsupportedError
from hlo.frozen import frozen

Kind = Literal["pred", "signed", "unsigned", "float", "complex"]


@frozen(eq=False)
class DType:
    """An element type. There is one object for each, so compare with `is`.

    Types narrower than a byte take a whole byte in memory, as they do in NumPy.
    """

    name: str
    kind: Kind
    bits: int
    numpy: np.dtype[Any]

    @cached_property
    def bytes(self) -> int:
        return self.numpy.itemsize

    @cached_property
    def is_float(self) -> bool:
        return self.kind == "float"

    @cached_property
    def is_narrow_float(self) -> bool:
        return self.kind == "float" and self.bits < 32

    @cached_property
    def is_integer(self) -> bool:
        return self.kind in ("signed", "unsigned")

    @cached_property
    def is_signed(self) -> bool:
        return self.kind == "signed"

    @cached_property
    def is_complex(self) -> bool:
        return self.kind == "complex"

    @property
    def part(self) -> DType:
        """The type of a complex number's parts. A real type is its own."""
        return BY_NAME[f"f{self.bits // 2}"] if self.is_complex else self

    @cached_property
    def integer_range(self) -> tuple[int, int]:
        """The least and the greatest value of an integer or predicate type."""
        return (-(1 << self.bits - 1), (1 << self.bits - 1) - 1) if self.is_signed else (0, (1 << self.bits) - 1)

    def __repr__(self) -> str:
        return self.name

    def __reduce__(self) -> tuple[Any, ...]:
        return from_name, (self.name,)


BY_NAME: dict[str, DType] = {}
_BY_NUMPY: dict[np.dtype[Any], DType] = {}


def _define(name: str, kind: Kind, bits: int, numpy: Any) -> DType:
    dtype = BY_NAME[name] = _BY_NUMPY[np.dtype(numpy)] = DType(name, kind, bits, np.dtype(numpy))
    return dtype


PRED = _define("pred", "pred", 1, np.bool_)
S2, S4 = (_define(f"s{bits}", "signed", bits, getattr(ml_dtypes, f"int{bits}")) for bits in (2, 4))
U2, U4 = (_define(f"u{bits}", "unsigned", bits, getattr(ml_dtypes, f"uint{bits}")) for bits in (2, 4))
S8, S16, S32, S64 = (_define(f"s{bits}", "signed", bits, f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (_define(f"u{bits}", "unsigned", bits, f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (_define(f"f{bits}", "float", bits, f"float{bits}") for bits in (16, 32, 64))
BF16 = _define("bf16", "float", 16, ml_dtypes.bfloat16)
C64, C128 = (_define(f"c{bits}", "complex", bits, f"complex{bits}") for bits in (64, 128))
F4E2M1FN = _define("f4e2m1fn", "float", 4, ml_dtypes.float4_e2m1fn)
F8_TYPES = tuple(
    _define(f"f8{suffix}", "float", 8, getattr(ml_dtypes, f"float8_{suffix}"))
    for suffix in ("e3m4", "e4m3", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
)


def from_name(name: str) -> DType:
    """The type that HLO text calls `name`."""
    if name not in BY_NAME:
        raise UnsupportedError(f"the element type {name} is not supported")
    return BY_NAME[name]


def from_numpy(dtype: Any) -> DType:
    if np.dtype(dtype) not in _BY_NUMPY:
        raise UnsupportedError(f"the element type {np.dtype(dtype)} is not supported")
    return _BY_NUMPY[np.dtype(dtype)]


def complex_of(part: DType) -> DType:
    return from_name(f"c{2 * part.bits}")


def signed(bits: int) -> DType:
    return BY_NAME[f"s{bits}"]


def unsigned(bits: int) -> DType:
    return BY_NAME[f"u{bits}"]
