"""Who is right when we and XLA differ. The same computation in f64 says, and XLA's own scatter says how surely."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import ml_dtypes
import numpy as np

from fusion.checking.export import to_stablehlo
from fusion.checking.reference import Xla, agree, difference
from fusion.checking.rewrites import in_double_precision
from hlo import dtypes
from hlo.errors import UnsupportedError
from hlo.ir import Computation
from hlo.passes.inline import inline
from hlo.passes.layouts import normalize_layouts

# An element that rounding alone decides, such as a gradient that is zero in exact arithmetic, may be off by this many
# times the worst of XLA's errors in this many trials. A wrong kernel is off by thousands of times as much.
_MARGIN, _TRIALS = 8, 32
_NUDGE_ULPS = 2


class Verdict(NamedTuple):
    """Of the elements in which we differ from XLA, the f64 run `upheld` ours, or found them `unstable`."""

    fault: str | None = None
    upheld: int = 0
    unstable: int = 0


class Referee:
    """Raises an `UnsupportedError` for a computation that XLA cannot run."""

    def __init__(self, xla: Xla, computation: Computation, tolerance: float | None = None) -> None:
        self._xla, self._computation, self._tolerance = xla, computation, tolerance
        self._theirs = xla.compile(to_stablehlo(computation))

    @cached_property
    def _double(self) -> Callable[..., list[np.ndarray]] | None:
        computation = normalize_layouts(inline(self._computation))
        types = {op.dtype.part for op in computation.instructions if op.shapes}
        if types.isdisjoint((dtypes.F16, dtypes.BF16, dtypes.F32)):
            return None
        try:
            return self._xla.compile(to_stablehlo(in_double_precision(computation)))
        except UnsupportedError:
            return None

    def judge(self, inputs: Sequence[np.ndarray], ours: Sequence[np.ndarray]) -> Verdict:
        theirs = self._theirs(*inputs)
        if [(a.shape, a.dtype) for a in ours] != [(a.shape, a.dtype) for a in theirs]:
            return Verdict(difference(ours, theirs))
        disputed = [~agree(a, b, self._tolerance) for a, b in zip(ours, theirs, strict=True)]
        if not (count := _count(disputed)):
            return Verdict()
        exact = self._double(*inputs) if self._double else theirs
        disputed = [mask & ~agree(a, b, self._tolerance) for mask, a, b in zip(disputed, ours, exact, strict=True)]
        doubtful, sample = _count(disputed), theirs
        for trial in range(_TRIALS):
            disputed = [
                m & ~_excused(*arrays) if m.any() else m
                for m, *arrays in zip(disputed, ours, sample, exact, strict=True)
            ]
            if not _count(disputed):
                return Verdict(None, count - doubtful, doubtful)
            sample = self._theirs(*(_nudged(array, trial) for array in inputs))
        number, wrong = next((number, mask) for number, mask in enumerate(disputed) if mask.any())
        at = tuple(map(int, np.unravel_index(wrong.argmax(), wrong.shape)))
        text = f"result {number} differs in {wrong.sum():,} of {wrong.size:,} elements, first at {list(at)}: "
        text += f"{ours[number][at]!s}, but XLA has {theirs[number][at]!s}"
        return Verdict(text + (f" and a run in f64 has {exact[number][at]!s}" if self._double else ""))


def _count(masks: Sequence[np.ndarray]) -> int:
    return sum(int(mask.sum()) for mask in masks)


def _is_inexact(array: np.ndarray) -> bool:
    return dtypes.from_numpy(array.dtype).part.is_float


def _excused(ours: np.ndarray, sample: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """The elements where XLA gives our result, or is about as far from the referee's."""
    if not _is_inexact(ours):
        return np.asarray(ours == sample)
    with np.errstate(invalid="ignore", over="ignore"):
        ours, sample, exact = (array.astype(np.complex128) for array in (ours, sample, exact))
        strays = np.isfinite(sample - exact) & (np.abs(ours - exact) <= _MARGIN * np.abs(sample - exact))
        return np.asarray(strays | (ours == sample) | (np.isnan(ours) & np.isnan(sample)))


def _nudged(array: np.ndarray, trial: int) -> np.ndarray:
    """The array with its last bits changed, so that every rounding falls anew.

    Equal elements stay equal. Round numbers stay as they are, since they are likely to be exact.
    """
    dtype = dtypes.from_numpy(array.dtype).part
    if not dtype.is_float or dtype.bits < 16:
        return array
    parts = np.ascontiguousarray(array).reshape(-1).view(dtype.numpy)
    bits = parts.view(f"u{dtype.bytes}")
    mixed = (bits.astype(np.uint64) ^ np.uint64(trial * 0x51ED27)) * np.uint64(0x9E3779B97F4A7C15) >> np.uint64(40)
    moved = (bits + (mixed % (2 * _NUDGE_ULPS + 1)).astype(bits.dtype) - _NUDGE_ULPS).view(dtype.numpy)
    rounded = bits % (1 << (ml_dtypes.finfo(dtype.numpy).nmant + 1) // 2) != 0
    with np.errstate(invalid="ignore"):
        return (
            np.where(rounded & np.isfinite(moved) & np.isfinite(parts), moved, parts)
            .view(array.dtype)
            .reshape(array.shape)
        )
