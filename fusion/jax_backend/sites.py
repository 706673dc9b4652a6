"""A program's foreign calls, as plain data, and the records through which the glue makes them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from fusion.jax_backend import abi, private
from fusion.runtime.arrays import logical_view
from hlo.dtypes import S64
from hlo.errors import FusionError
from hlo.frozen import frozen
from hlo.shape import Shape

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_int64, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


PYTHON_CALLBACKS = ("xla_ffi_python_cpu_callback", "xla_ffi_partitioned_python_cpu_callback")


@frozen
class Numbers:
    """A scalar or array attribute."""

    dtype: str
    data: bytes
    count: int | None  # None for a scalar


Attributes = tuple[tuple[str, "Numbers | bytes | Attributes"], ...]


@frozen
class ForeignCall:
    """An FFI call. A shape of None is a token. `aliases` holds (result, operand) pairs that share one buffer."""

    target: str
    operands: tuple[Shape | None, ...]
    results: tuple[Shape | None, ...]
    attributes: Attributes
    aliases: tuple[tuple[int, int], ...]

    @property
    def is_python_callback(self) -> bool:
        return self.target in PYTHON_CALLBACKS

    @property
    def may_await_threads(self) -> bool:
        """Whether the handler may hand its work to XLA's thread pool, and return a future for it."""
        return not self.is_python_callback and not self.target.startswith("lapack_")


class SiteTable:
    """An array of `abi.Site` at `address`, and everything that it points to."""

    def __init__(self, calls: Sequence[ForeignCall], host_callbacks: Sequence[Callable[..., Any]]) -> None:
        self._kept: list[Any] = []
        sites = [self._python(call, host_callbacks) if call.is_python_callback else self._ffi(call) for call in calls]
        self.address = self._array(abi.Site, sites)

    def _keep(self, value: Any) -> int:
        self._kept.append(value)
        return ctypes.addressof(value)

    def _array(self, kind: Any, items: Sequence[Any]) -> int:
        return self._keep((kind * len(items))(*items))

    def _bytes(self, data: bytes) -> int:
        return self._keep((ctypes.c_int64 * (len(data) // 8 + 1)).from_buffer_copy(data + bytes(8)))

    def _python(self, call: ForeignCall, host_callbacks: Sequence[Callable[..., Any]]) -> Any:
        """jaxlib's handler marks the thread as being in a callback, and nothing else can. XLA then runs what the
        callback dispatches on that same thread, instead of queueing it for threads that may all be waiting for it.
        """
        index = dict(call.attributes)["index"]
        assert isinstance(index, Numbers)
        number = int(np.frombuffer(index.data, np.uint64)[0])
        if number >= len(host_callbacks):
            raise FusionError("the program calls a Python callback that does not exist in this process")
        table = Shape(S64, (sum(shape is not None for shape in (*call.operands, *call.results)),))
        only = (("index", Numbers("u64", bytes(8), None)),)
        site = self._site(ForeignCall(call.target, (table,), (), only, ()), private.python_callback_handler())
        callbacks = self._array(ctypes.py_object, [partial(_run_callback, call, host_callbacks[number])])
        site.callbacks = self._keep(abi.Callbacks(callbacks, 1))
        return site

    def _ffi(self, call: ForeignCall) -> Any:
        handler = private.stateless_handler(call.target)
        if handler is None:
            raise FusionError(f"the program calls {call.target}, which is not registered in this process")
        return self._site(call, handler)

    def _site(self, call: ForeignCall, handler: Any) -> Any:
        shapes = (*call.operands, *call.results)
        slots = iter(range(len(shapes)))
        operands = [abi.Operand(self._buffer(shape), next(slots) if shape else -1) for shape in shapes]
        for result, number in call.aliases:
            if shape := shapes[number]:
                operand = operands[number]
                operand.copy_from, operand.copy_bytes = operand.slot, shape.bytes
                operand.slot = operands[len(call.operands) + result].slot
        kinds = self._array(ctypes.c_int32, [abi.BUFFER] * len(shapes))
        frame = abi.Frame(
            struct_size=abi.Frame.future.offset,  # as XLA counts it, and handlers check
            stage=abi.EXECUTE,
            arguments=abi.sized(abi.Buffers, size=len(call.operands), types=kinds),
            results=abi.sized(abi.Buffers, size=len(call.results), types=kinds),
            attributes=self._attributes(call.attributes),
        )
        return abi.Site(
            handler=_capsule_pointer(handler, None),
            frame=self._keep(frame),
            count=len(operands),
            operands=self._array(abi.Operand, operands),
        )

    def _buffer(self, shape: Shape | None) -> Any:
        dtype, dims = (abi.DATA_TYPES[shape.dtype.name], shape.dims) if shape else (abi.TOKEN, ())
        return abi.sized(abi.Buffer, dtype=dtype, rank=len(dims), dims=self._array(ctypes.c_int64, dims))

    def _attributes(self, attributes: Attributes) -> Any:
        encoded = [self._attribute(value) for _, value in attributes]
        return abi.sized(
            abi.Attributes,
            size=len(attributes),
            types=self._array(ctypes.c_int32, [kind for kind, _ in encoded]),
            names=self._array(ctypes.c_int64, [self._keep(self._span(name.encode())) for name, _ in attributes]),
            items=self._array(ctypes.c_int64, [self._keep(record) for _, record in encoded]),
        )

    def _span(self, data: bytes) -> Any:
        return abi.Span(self._bytes(data), len(data))

    def _attribute(self, value: Numbers | bytes | Attributes) -> tuple[int, Any]:
        if isinstance(value, bytes):
            return abi.STRING, self._span(value)
        if not isinstance(value, Numbers):
            return abi.DICTIONARY, self._attributes(value)
        dtype, data = abi.DATA_TYPES[value.dtype], self._bytes(value.data)
        if value.count is None:
            return abi.SCALAR, abi.Scalar(dtype, data)
        return abi.ARRAY, abi.Array(dtype, value.count, data)


def _run_callback(call: ForeignCall, callback: Callable[..., Any], table: np.ndarray) -> tuple[()]:
    addresses = iter(table.tolist())
    # The callback may keep its arguments, and the arena will be reused.
    arguments = [shape and _view(next(addresses), shape).copy() for shape in call.operands]
    for value, shape in zip(callback(*arguments), call.results, strict=True):
        if shape:
            _view(next(addresses), shape)[...] = value
    return ()


def _view(address: int, shape: Shape) -> np.ndarray:
    if not shape.size:
        return np.empty(shape.dims, shape.dtype.numpy)
    return logical_view(np.ctypeslib.as_array((ctypes.c_uint8 * shape.bytes).from_address(address)), shape)
