"""Our layouts of XLA's FFI, against the header that jaxlib ships. Some are used on a GPU alone, where no test runs."""

import ctypes
import re
from pathlib import Path

import jax.ffi
import pytest

from fusion.jax_backend import abi

HEADER = re.sub(r"//.*", "", (Path(jax.ffi.include_dir()) / "xla/ffi/api/c_api.h").read_text())
STRUCTS = dict(re.findall(r"struct XLA_FFI_(\w+) \{(.*?)\}", HEADER, re.DOTALL))


def layout(name, start=0):
    """The offset and the size of each scalar in one of the header's structs."""
    found = []
    for member in STRUCTS[name].split(";")[:-1]:
        kind = "*" if "(" in member or "*" in member else member.split()[-2].removeprefix("XLA_FFI_")
        size = 8 if kind in ("*", "size_t", "int64_t") or kind in STRUCTS else 4
        end = sum(found[-1]) if found else start
        offset = -(-end // size) * size
        found += layout(kind, offset) if kind in STRUCTS else [(offset, size)]
    return found


def own_layout(record, start=0):
    found = []
    for name, kind in record._fields_:
        offset = start + getattr(record, name).offset
        if issubclass(kind, ctypes.Structure):
            found += own_layout(kind, offset)
        else:
            found += [(offset, 4), (offset + 4, 4)] if name == "numbers" else [(offset, ctypes.sizeof(kind))]
    return found


@pytest.mark.parametrize(
    "record, name",
    [
        (abi.Extension, "Metadata_Extension"),
        (abi.Metadata, "Metadata"),
        (abi.Scalar, "Scalar"),
        (abi.Array, "Array"),
        (abi.Buffer, "Buffer"),
        (abi.Frame, "CallFrame"),
        (abi.ErrorArguments, "Error_Create_Args"),
        (abi.StateArguments, "State_Get_Args"),
        (abi.StateArguments, "State_Set_Args"),
        (abi.StreamArguments, "Stream_Get_Args"),
        (abi.OrdinalArguments, "DeviceOrdinal_Get_Args"),
        (abi.FutureArguments, "Future_SetError_Args"),
        (abi.TypeInfo, "TypeInfo"),
        (abi.TypeArguments, "Type_Register_Args"),
    ],
)
def test_a_record_is_laid_out_as_xlas_struct(record, name):
    assert own_layout(record) == layout(name)


def test_the_functions_that_a_gpu_needs_are_where_xla_has_them():
    functions = re.findall(r"FIELD\(XLA_FFI_(\w+)\)", STRUCTS["Api"])
    offsets = dict(zip(functions, (offset for offset, _ in layout("Api")[-len(functions) :]), strict=True))
    assert (abi.Api.stream_get.offset, abi.Api.ordinal_get.offset) == (
        offsets["Stream_Get"],
        offsets["DeviceOrdinal_Get"],
    )
    assert re.search(r"COMMAND_BUFFER_COMPATIBLE = 1u << 0\b", HEADER) and abi.COMMAND_BUFFER_COMPATIBLE == 1
