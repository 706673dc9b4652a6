"""NumPy arrays at the boundary of a call: checking the arguments and allocating the results."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from hlo import dtypes
from hlo.errors import FusionError
from hlo.shape import Shape

_CACHE_LINE = 64
_PAGE = 4096

# malloc puts a large array 16 bytes into a page. A result on the next cache line would run just ahead of such an
# input, and every load would stall behind the last store to the same low address bits. So it starts on a page.
_PAGE_ALIGNED_BYTES = 64 << 10


class OutOfMemoryError(FusionError, MemoryError):
    """A result, the constants or an arena could not be allocated."""


def allocate(shape: Shape) -> np.ndarray:
    """An aligned array that holds nothing yet. NumPy asks for huge pages for a large one."""
    size = shape.bytes
    alignment = _PAGE if size >= _PAGE_ALIGNED_BYTES else _CACHE_LINE
    try:
        if size <= _CACHE_LINE:
            return np.empty(shape.dims, shape.dtype.numpy)
        memory = np.empty(size + alignment, np.uint8)
    except (MemoryError, ValueError, OverflowError):
        raise OutOfMemoryError(f"out of memory for {shape} ({size:,} bytes)") from None
    address = memory.ctypes.data
    return np.ndarray(shape.dims, shape.dtype.numpy, memory, -address % alignment)


def logical_view(memory: np.ndarray, shape: Shape) -> np.ndarray:
    """The array that the bytes of a contiguous one are, under a shape and its layout."""
    strides = [stride * shape.dtype.bytes for stride in shape.strides]
    return np.ndarray(shape.dims, shape.dtype.numpy, memory.reshape(-1).view(np.uint8), 0, strides)


def as_array(number: int, argument: Any) -> np.ndarray:
    try:
        array = np.asarray(argument)
    except (TypeError, ValueError, RuntimeError) as error:
        raise FusionError(f"argument {number} is not an array: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def shape_of(number: int, array: np.ndarray) -> Shape:
    try:
        return Shape(dtypes.from_numpy(array.dtype), array.shape)
    except FusionError:
        raise FusionError(f"argument {number} is not an array of numbers: its type is {array.dtype}") from None


def argument_shape(number: int, argument: Any) -> Shape:
    return shape_of(number, as_array(number, argument))


def check_count(name: str, parameters: Sequence[Shape], arguments: Sequence[Any]) -> None:
    if len(arguments) != len(parameters):
        expected = ", ".join(map(str, parameters[:8])) + (", ..." if len(parameters) > 8 else "")
        raise FusionError(f"{name} takes {len(parameters)} arguments ({expected}), but got {len(arguments)}")


def check_shape(name: str, number: int, wanted: Shape, given: Shape) -> None:
    if (given.dtype, given.dims) != (wanted.dtype, wanted.dims):
        raise FusionError(f"argument {number} of {name} must be {wanted}, but is {given}")


def checked_argument(name: str, number: int, shape: Shape, array: Any) -> np.ndarray:
    """The argument as a row-major, element-aligned array. It is copied only if it is not so already."""
    if type(array) is not np.ndarray or array.dtype is not shape.dtype.numpy:
        array = as_array(number, array)
    if array.dtype != shape.dtype.numpy or array.shape != shape.dims:
        check_shape(name, number, shape, shape_of(number, array))
    if not (array.flags.c_contiguous and array.flags.aligned):
        array, original = allocate(shape), array
        array[...] = original
    return array


def checked_arguments(name: str, parameters: Sequence[Shape], arguments: Sequence[Any]) -> list[np.ndarray]:
    check_count(name, parameters, arguments)
    return [checked_argument(name, number, parameters[number], array) for number, array in enumerate(arguments)]
