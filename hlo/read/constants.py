"""The values of constant ops."""

from __future__ import annotations

import re

import numpy as np
from jaxlib.mlir import ir

from hlo import dtypes
from hlo.dtypes import DType
from hlo.errors import UnsupportedError
from hlo.ir import Literal
from hlo.read.errors import ElidedConstantError
from hlo.shape import Shape

_DENSE = re.compile(r"dense<([^>]*)>")
_RESOURCE = re.compile(r'dialect_resources:.*?: "0x([0-9A-Fa-f]*)"', re.DOTALL)
_NUMBER = re.compile(r"[-+.\w]+")
_ALIGNMENT_BYTES = 4  # what a resource blob starts with


class Constants:
    """The constants of one import. Equal ones share a `Literal`."""

    def __init__(self, allow_elided: bool) -> None:
        self._allow_elided = allow_elided
        self._known: dict[ir.Attribute, Literal] = {}

    def value(self, operation: ir.Operation, shape: Shape) -> Literal:
        """The op's `value`: an array of `shape`, or a scalar if every element is the same."""
        if not shape.size:
            return Literal(np.zeros((), shape.dtype.numpy))
        # The bindings refuse even to hand over a complex attribute.
        attribute = None if shape.dtype.is_complex else operation.attributes["value"]
        if not isinstance(attribute, ir.DenseElementsAttr):
            return Literal(_from_text(_printed(operation), shape, self._allow_elided))
        literal = self._known.get(attribute)
        if literal is None:
            literal = self._known[attribute] = Literal(_dense(attribute, shape))
        return literal


def _dense(attribute: ir.DenseElementsAttr, shape: Shape) -> np.ndarray:
    dtype = shape.dtype
    if dtype.numpy.kind not in "biuf" or (dtype.is_narrow_float and dtype is not dtypes.F16):
        return _from_text(str(attribute), shape, allow_elided=False)  # these have no buffer protocol
    array = np.asarray(memoryview(attribute))
    return np.array(array[(0,) * shape.rank] if attribute.is_splat else array, dtype.numpy)


def _printed(operation: ir.Operation) -> str:
    # Printing an op in place would first number every value of its function.
    copy = operation.clone(ip=False)
    text = copy.get_asm(print_generic_op_form=True)
    copy.erase()
    return text[text.index("value = ") :]


def _from_text(text: str, shape: Shape, allow_elided: bool) -> np.ndarray:
    dtype = shape.dtype
    if "dense_resource<" in text[:30]:
        if blob := _RESOURCE.search(text):
            return _from_bytes(bytes.fromhex(blob[1])[_ALIGNMENT_BYTES:], shape)
        if allow_elided:
            return (np.arange(shape.size) % 2).astype(dtype.numpy).reshape(shape.dims)
        raise ElidedConstantError("the value of this constant was left out: print the module without eliding it")
    match = _DENSE.search(text, 0)
    if match is None or match.start() > len("value = "):
        raise UnsupportedError("only dense constants are supported")
    if match[1].startswith('"0x'):
        return _from_bytes(bytes.fromhex(match[1][3:-1]), shape)
    return _from_bytes(b"".join(_number(token, dtype.part) for token in _NUMBER.findall(match[1])), shape)


def _number(token: str, dtype: DType) -> bytes:
    if token.startswith("0x"):
        return int(token, 16).to_bytes(dtype.bytes, "little")
    return np.asarray(float(token) if dtype.is_float else int(token)).astype(dtype.numpy).tobytes()


def _from_bytes(data: bytes, shape: Shape) -> np.ndarray:
    dtype = shape.dtype
    if len(data) not in (dtype.bytes, shape.bytes):
        raise UnsupportedError(f"{len(data)} bytes of data do not make a {shape}")
    if dtype.bits < 8:
        data = (np.frombuffer(data, np.uint8) & np.uint8((1 << dtype.bits) - 1)).tobytes()
    return np.frombuffer(data, dtype.numpy).reshape(() if len(data) == dtype.bytes else shape.dims)
