"""XLA:CPU as the reference, and what counts as the same result."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import ml_dtypes
import numpy as np
from jax.extend.backend import get_compile_options
from jaxlib import xla_client

from hlo import dtypes
from hlo.errors import UnsupportedError


class Xla:
    """A stock CPU client of its own, since the one that JAX calls `cpu` may be ours."""

    def __init__(self) -> None:
        self._client = xla_client.make_cpu_client()

    def compile(self, stablehlo: Any) -> Callable[..., list[np.ndarray]]:
        executable = self._load(stablehlo)
        return lambda *arrays: [np.asarray(result) for result in executable.execute(self._buffers(arrays))]

    def bind(self, stablehlo: Any, arrays: Sequence[np.ndarray]) -> Callable[[], object]:
        """A call to time, whose arguments are already XLA's buffers. The module must donate none of them."""
        executable, buffers = self._load(stablehlo), self._buffers(arrays)
        return lambda: [result.block_until_ready() for result in executable.execute(buffers)]

    def _load(self, stablehlo: Any) -> Any:
        try:
            return self._client.compile_and_load(stablehlo, self._client.local_devices()[:1], get_compile_options(1, 1))
        except RuntimeError as error:
            raise UnsupportedError(f"XLA does not compile it: {str(error)[:300]}") from None

    def _buffers(self, arrays: Sequence[np.ndarray]) -> list[Any]:
        """Device copies of the arguments, because a module may donate them."""
        with jax.enable_x64(True):
            return [jax.device_put(array.copy(), self._client.local_devices()[0]) for array in arrays]


def difference(got: Sequence[np.ndarray], expected: Sequence[np.ndarray], tolerance: float | None = None) -> str | None:
    """Describe the first result that differs, or return None.

    Integers must be equal, and so must infinities and NaNs. A float may be off by `tolerance` times the sum of its
    own and the array's mean magnitude, which allows for cancellation. The default keeps half of the type's digits.
    """
    if len(got) != len(expected):
        return f"there are {len(got)} results, but XLA has {len(expected)}"
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True)):
        if ours.shape != theirs.shape or ours.dtype != theirs.dtype:
            return f"result {number} is {ours.dtype}{list(ours.shape)}, but XLA's is {theirs.dtype}{list(theirs.shape)}"
        wrong = ~agree(ours, theirs, tolerance)
        if wrong.any():
            at = tuple(map(int, np.unravel_index(wrong.argmax(), ours.shape)))
            where = f"result {number} differs in {wrong.sum():,} of {wrong.size:,} elements"
            return f"{where}, first at {list(at)}: {ours[at]!s}, but XLA has {theirs[at]!s}"
    return None


def agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float | None) -> np.ndarray:
    return _agree(ours.ravel(), theirs.ravel(), tolerance).reshape(ours.shape)


def _agree(ours: np.ndarray, theirs: np.ndarray, tolerance: float | None) -> np.ndarray:
    dtype = dtypes.from_numpy(ours.dtype)
    if not (dtype.is_float or dtype.is_complex):
        return ours == theirs
    info = ml_dtypes.finfo(ours.dtype)
    if tolerance is None:
        tolerance = max(math.sqrt(info.eps) / 4, 2 * float(info.eps))
    with np.errstate(invalid="ignore", over="ignore"):
        ours, theirs = (array.astype(np.complex128 if dtype.is_complex else np.float64) for array in (ours, theirs))
        size = np.where(np.isfinite(theirs), np.abs(theirs), 0)
        allowed = tolerance * size + tolerance * (size / max(size.size, 1)).sum() + float(info.tiny)
        return (ours == theirs) | (np.isnan(ours) & np.isnan(theirs)) | (np.abs(ours - theirs) <= allowed)
