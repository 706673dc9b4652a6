"""Arrays with error bounds, and what counts as a match."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import ml_dtypes
import numpy as np

from hlo import dtypes
from hlo.dtypes import DType


class OpenResultError(Exception):
    """Correct compilers may disagree on this result, or the model cannot tell that they may not."""


class Value(NamedTuple):
    """`error` bounds each element's absolute error: infinity allows anything, and None or 0 wants these very bits.

    Any NaN stands for any other, unless the value is `given`: only moved since it was an input or a constant.
    """

    array: np.ndarray
    error: np.ndarray | None = None
    given: bool = False

    @property
    def exact(self) -> np.ndarray:
        if self.error is not None:
            raise OpenResultError("an operand is inexact")
        return self.array

    @property
    def bounds(self) -> np.ndarray:
        return np.zeros(self.array.shape) if self.error is None else np.asarray(self.error)

    @property
    def bits(self) -> np.ndarray:
        array = self.exact
        if not self.given and (array != array).any():
            raise OpenResultError("the bits of a computed NaN are open")
        return array.view(f"u{array.itemsize}")


class Format(NamedTuple):
    eps: float
    tiny: float
    largest: float

    @property
    def whole(self) -> float:
        """Every whole number up to this is exact."""
        return min(2 / self.eps, self.largest) if self.eps < 1 else 0


@cache
def format_of(dtype: DType) -> Format:
    info = ml_dtypes.finfo(dtype.numpy)
    return Format(float(info.eps), float(info.tiny), float(info.max))


def wide(array: np.ndarray) -> np.ndarray:
    """The same numbers in the widest type of their kind."""
    kind = dtypes.from_numpy(array.dtype).kind
    return array.astype({"float": "f8", "complex": "c16", "signed": "i8"}.get(kind, "u8"))


def cast(array: np.ndarray, dtype: DType) -> np.ndarray:
    """Floats round once, and integers wrap."""
    array = np.asarray(array)
    if dtype.is_narrow_float and array.dtype == np.float64:  # ml_dtypes would round to f32 first
        single = array.astype(np.float32)
        lost = (single != array) & np.isfinite(single) & (single.view(np.uint32) & 1 == 0)
        array = np.where(lost, np.nextafter(single, np.where(array > single, np.inf, -np.inf).astype("f4")), single)
    return array.astype(dtype.numpy)


def rounded(result: np.ndarray, dtype: DType, error: np.ndarray) -> Value:
    """A wide result as `dtype`. Where it is inexact and near the end of the range, nothing is known."""
    array, form = cast(result, dtype), format_of(dtype)
    if not np.any(error):
        return Value(array)
    error = np.where(error != 0, error + np.abs(result) * form.eps + _underflow(dtype), 0)
    known = (error == 0) | ((np.abs(result) + error < form.largest) & np.isfinite(wide(array)))
    if dtype.name == "f8e8m0fnu":
        known &= (error == 0) | (result > error)
    return Value(array, np.where(known, error, np.inf))


def _underflow(dtype: DType) -> float:
    form = format_of(dtype)
    return form.tiny * (form.eps if form.tiny > 1e-30 else 2)  # only f32's and f64's subnormals are ever flushed


def difference(got: np.ndarray, expected: Value) -> str | None:
    """Describe where `got` is not what the model allows, or return None."""
    want = expected.array
    if (got.shape, got.dtype) != (want.shape, want.dtype):
        return f"it is {got.dtype}{list(got.shape)}, not {want.dtype}{list(want.shape)}"
    if got.tobytes() == want.tobytes():
        return None
    with np.errstate(all="ignore"):
        a, b = wide(got), wide(want)
        right = _same(a.real, b.real) & _same(a.imag, b.imag)
        if got.dtype == bool:
            right &= got.view(np.uint8) < 2
        if expected.error is not None:
            right |= (expected.error == np.inf) | ((expected.error > 0) & (np.abs(a - b) <= expected.error))
    if right.all():
        return None
    at = tuple(map(int, np.unravel_index(right.argmin(), got.shape)))
    within = f" within {expected.error[at]:.3g}" if expected.error is not None else ""
    return f"{(~right).sum()} of {got.size} elements differ, first at {list(at)}: {a[at]}, not {b[at]}{within}"


def _same(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return ((a == b) & (np.signbit(a) == np.signbit(b))) | ((a != a) & (b != b))
