"""Array shapes with layouts."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache

from hlo.dtypes import DType


@dataclass(frozen=True, slots=True, repr=False)
class Shape:
    """An element type, static dimensions and a layout.

    `layout` lists the dimensions from minor to major, as XLA does. Row-major is always spelled None.
    """

    dtype: DType
    dims: tuple[int, ...] = ()
    layout: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.layout is not None and self.layout == tuple(reversed(range(len(self.dims)))):
            object.__setattr__(self, "layout", None)

    @property
    def rank(self) -> int:
        return len(self.dims)

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def bytes(self) -> int:
        return self.size * self.dtype.bytes

    @property
    def minor_to_major(self) -> tuple[int, ...]:
        return self.layout or tuple(reversed(range(self.rank)))

    @property
    def strides(self) -> tuple[int, ...]:
        """How many elements apart the neighbours along each dimension lie."""
        return _strides(self.dims, self.layout)

    def with_dtype(self, dtype: DType) -> Shape:
        return Shape(dtype, self.dims, self.layout)

    def with_dims(self, dims: Iterable[int]) -> Shape:
        """A row-major shape of the same element type."""
        return Shape(self.dtype, tuple(dims))

    def __repr__(self) -> str:
        layout = "{" + ",".join(map(str, self.layout)) + "}" if self.layout else ""
        return f"{self.dtype}[{','.join(map(str, self.dims))}]{layout}"


@lru_cache(maxsize=1024)
def _strides(dims: tuple[int, ...], layout: tuple[int, ...] | None) -> tuple[int, ...]:
    strides, step = [0] * len(dims), 1
    for dimension in layout or reversed(range(len(dims))):
        strides[dimension] = step
        step *= dims[dimension]
    return tuple(strides)


def reshape_groups(dims: Sequence[int], new_dims: Sequence[int]) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new dimensions that hold the same elements. Unit dimensions are in none."""
    old = [d for d, size in enumerate(dims) if size > 1]
    new = [d for d, size in enumerate(new_dims) if size > 1]
    while old:
        sources, targets = [old.pop(0)], [new.pop(0)]
        have, want = dims[sources[0]], new_dims[targets[0]]
        while have != want:
            if have < want:
                sources.append(old.pop(0))
                have *= dims[sources[-1]]
            else:
                targets.append(new.pop(0))
                want *= new_dims[targets[-1]]
        yield sources, targets
