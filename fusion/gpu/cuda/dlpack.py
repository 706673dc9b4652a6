"""Arrays on a card, taken from other libraries and handed to them through DLPack."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64
from dataclasses import dataclass
from typing import Any

import numpy as np

from fusion.devices.launcher import LaunchError
from fusion.gpu.cuda.cards import Allocation, Card, open_card
from fusion.runtime import arrays
from hlo import dtypes
from hlo.dtypes import DType
from hlo.errors import DeviceError, FusionError
from hlo.shape import Shape

CUDA, _CUDA_MANAGED = 2, 13  # DLDeviceType
_KIND_CODES = {"signed": 0, "unsigned": 1, "float": 2, "complex": 5, "pred": 6}  # DLDataTypeCode
_NAME_CODES = {
    "bf16": 4, "f8e3m4": 7, "f8e4m3": 8, "f8e4m3b11fnuz": 9, "f8e4m3fn": 10, "f8e4m3fnuz": 11, "f8e5m2": 12,
    "f8e5m2fnuz": 13, "f8e8m0fnu": 14,
}  # fmt: skip
# DLPack packs types of under 8 bits, and we do not.
_CODES = {
    dtype: (_NAME_CODES.get(dtype.name, _KIND_CODES[dtype.kind]), 8 * dtype.bytes)
    for dtype in dtypes.BY_NAME.values()
    if dtype.bits >= 8 or dtype is dtypes.PRED
}
_TYPES: dict[tuple[int, int], DType] = {code: dtype for dtype, code in _CODES.items()}
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class Tensor(ctypes.Structure):
    """`DLTensor`, with which a `DLManagedTensor` starts."""

    _fields_ = (
        *(("data", c_uint64), ("device_type", c_int32), ("device_id", c_int32), ("rank", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("dims", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )

    @staticmethod
    def of(capsule: Any) -> Tensor:
        return Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))


def card_of(argument: Any) -> int | None:
    """The ordinal of the card that an argument is on, or None if it is in the host's memory."""
    if isinstance(argument, np.ndarray) or not hasattr(argument, "__dlpack_device__"):
        return None
    try:
        kind, ordinal = argument.__dlpack_device__()
    except BufferError:  # it is sharded, and only its own library can gather it
        return None
    return ordinal if kind in (CUDA, _CUDA_MANAGED) else None


@dataclass(frozen=True)
class Borrowed:
    """Another library's array. The capsule is never consumed, so collecting it gives the array back."""

    shape: Shape
    address: int
    capsule: Any


def borrow(number: int, argument: Any, card: Card) -> Borrowed:
    """The producer orders the card's stream after its own work on the array."""
    try:
        capsule = argument.__dlpack__(stream=card.stream)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise FusionError(f"argument {number} cannot be shared through DLPack: {error}") from None
    tensor = Tensor.of(capsule)
    if tensor.lanes != 1 or (tensor.code, tensor.bits) not in _TYPES:
        raise FusionError(
            f"argument {number} has DLPack's type {tensor.code} of {tensor.bits} bits, which we do not take"
        )
    shape = Shape(_TYPES[tensor.code, tensor.bits], tuple(tensor.dims[: tensor.rank]))
    strides = tensor.strides[: tensor.rank] if tensor.strides and shape.size else shape.strides
    if any(size > 1 and got != wanted for size, got, wanted in zip(shape.dims, strides, shape.strides, strict=True)):
        raise FusionError(f"argument {number} is on the device and not row-major: make it contiguous first")
    return Borrowed(shape, tensor.data + tensor.byte_offset, capsule)


def argument_shape(number: int, argument: Any) -> Shape:
    """The shape and type of an argument, on the host or on a card."""
    if (ordinal := card_of(argument)) is None:
        return arrays.argument_shape(number, argument)
    try:
        return borrow(number, argument, open_card(ordinal)).shape
    except LaunchError as error:
        raise DeviceError(f"argument {number} is on a card that cannot be used: {error}") from None


class DeviceArray:
    """A result on a card. `from_dlpack` of JAX, PyTorch or CuPy shares its memory, and `numpy.asarray` downloads it."""

    def __init__(self, memory: Allocation, shape: Shape) -> None:
        self._memory, self._shape = memory, shape
        self.shape, self.dtype = shape.dims, shape.dtype.numpy

    def __dlpack_device__(self) -> tuple[int, int]:
        return CUDA, self._memory.card.ordinal

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: Any = None
    ) -> Any:
        """The call that made the array has ended, so no stream has to wait for it."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a DeviceArray is shared as it is: copy or move it afterwards, or use numpy.asarray")
        if self._shape.dtype not in _CODES:
            raise BufferError(f"DLPack packs {self.dtype}, and a DeviceArray does not")
        self._memory.share()
        # NumPy makes the capsule, from an array that is never read, so that the deleter is native code.
        capsule = np.asarray(_Bits(self._memory, self._shape)).__dlpack__()
        tensor = Tensor.of(capsule)
        (tensor.device_type, tensor.device_id), tensor.code = self.__dlpack_device__(), _CODES[self._shape.dtype][0]
        return capsule

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("a DeviceArray cannot be a NumPy array without a copy")
        array, card = arrays.allocate(self._shape), self._memory.card
        try:
            card.download(array, self._memory.address)
            card.wait()
        except LaunchError as error:
            raise DeviceError(f"an array cannot be downloaded: {error}") from None
        return np.asarray(array, dtype)

    def __repr__(self) -> str:
        return f"<DeviceArray {self._shape} on cuda:{self._memory.card.ordinal}>"


class _Bits:
    def __init__(self, memory: Allocation, shape: Shape) -> None:
        self.memory, kind = memory, f"<{'c' if shape.dtype.is_complex else 'u'}{shape.dtype.bytes}"
        self.__array_interface__ = {"version": 3, "shape": shape.dims, "typestr": kind, "data": (memory.address, False)}
