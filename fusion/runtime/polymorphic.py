"""A program with dynamic shapes, which is compiled for the shapes that it is called with."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any, NoReturn

import numpy as np

from fusion.runtime.executable import Executable
from hlo.errors import FusionError
from hlo.shape import Shape

_SPECIALIZATIONS_KEPT = 64

ShapeOf = Callable[[int, Any], Shape]  # of an argument, given its number


class PolymorphicExecutable:
    def __init__(self, compile_for: Callable[[tuple[Shape, ...]], Executable], shape_of: ShapeOf) -> None:
        self._shape_of = shape_of
        self._compile_for = lru_cache(_SPECIALIZATIONS_KEPT)(compile_for)

    def specialize(self, *arguments: Any) -> Executable:
        """The executable for arguments of these shapes and types."""
        return self._compile_for(tuple(self._shape_of(n, argument) for n, argument in enumerate(arguments)))

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        return self.specialize(*arguments)(*arguments)

    def _unknown(self) -> NoReturn:
        raise FusionError("the program has dynamic shapes: its kernels and memory are those of specialize(*arguments)")

    kernels = temp_bytes = property(_unknown)
