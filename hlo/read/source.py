"""`read_module`: any source that we take. Its format is told from its content, never from its name."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from hlo.errors import FusionError
from hlo.ir import Module
from hlo.read import dumps, exports, hlo_formats, parsing, text
from hlo.read.importer import import_stablehlo
from hlo.read.isolation import isolated
from hlo.read.limits import MAX_FILE_BYTES
from hlo.shape import Shape
from hlo.verify import verify

_Source = str | bytes | Callable[[], bytes]  # StableHLO, or a conversion that gives it


def read_module(
    source: Any,
    argument_shapes: Sequence[Shape] | None = None,
    *,
    allow_elided: bool = False,
    filename: str = "<input>",
    module: str | int | None = None,
) -> Module:
    """Read text, bytes, a path, a `jax.stages.Lowered` or a `jax.export.Exported`.

    Text is StableHLO, an HLO module, or pasted HLO computations or instructions. Bytes may also be MLIR bytecode, an
    HLO proto or a serialised export. A path may be a dump folder. Where that or a text holds several modules, `module`
    picks one by name or number. Ops that cannot be run, such as collectives, become custom calls.

    `argument_shapes` specialises dynamic shapes, which without it are a `DynamicShapeError`. `allow_elided` makes up
    the values of constants that the text leaves out, so the result must not be run. `filename` is for messages.
    """
    if isinstance(source, os.PathLike):
        path = Path(source)
        if path.is_dir():
            path, module = dumps.choose(path, module).path, None
        source, filename = _contents(path), str(path)
    try:
        if isinstance(source, str | bytes | bytearray | memoryview):
            data = source if isinstance(source, str) else bytes(source)
            return _read_data(data, argument_shapes, allow_elided, filename, module)
        if hasattr(source, "mlir_module_serialized"):
            return exports.read_exported(source, argument_shapes, filename)
        if hasattr(source, "compiler_ir"):
            return exports.read_lowered(source, argument_shapes)
    except RecursionError:
        raise FusionError(f"{filename}: its types or attributes are nested too deeply") from None
    raise FusionError(
        f"cannot read a {type(source).__name__}: give StableHLO or HLO as text or bytes, a pathlib.Path, "
        "a jax.stages.Lowered or a jax.export.Exported"
    )


def _contents(path: Path) -> bytes:
    try:
        _check_size(path.stat().st_size, str(path))
        chunks, size = [], 0
        with path.open("rb") as stream:  # a pipe or a device states no size
            while chunk := stream.read(1 << 24):
                chunks.append(chunk)
                size += len(chunk)
                _check_size(size, str(path))
        return b"".join(chunks)
    except OSError as error:
        raise FusionError(f"{path}: {error.strerror}") from None


def _check_size(size: int, filename: str) -> None:
    if size > MAX_FILE_BYTES:
        raise FusionError(f"{filename}: it is larger than the limit of {MAX_FILE_BYTES} bytes")


def _read_data(
    data: str | bytes, shapes: Sequence[Shape] | None, allow_elided: bool, filename: str, wanted: str | int | None
) -> Module:
    _check_size(len(data), filename)
    if isinstance(data, str):
        return _read_text(data, shapes, allow_elided, filename, wanted)
    if data.startswith(parsing.BYTECODE_MAGIC):
        return _import(data, len(data), filename, argument_shapes=shapes)
    if (decoded := text.decode(data)) is not None:
        return _read_text(decoded, shapes, allow_elided, filename, wanted)
    if exports.looks_serialised(data):
        return exports.read_serialised(data, shapes, filename)
    if (proto := hlo_formats.module_proto(data)) is not None:
        return _import(partial(hlo_formats.convert_proto, proto, filename), len(data), filename, argument_shapes=shapes)
    raise FusionError(f"{filename}: {text.why_not_text(data)}")


def _read_text(
    raw: str, shapes: Sequence[Shape] | None, allow_elided: bool, filename: str, wanted: str | int | None
) -> Module:
    code = text.program(raw, filename, wanted)
    options: dict[str, Any] = {"argument_shapes": shapes, "allow_elided": allow_elided, "any_bytes": "\\" in code}
    if text.is_mlir(code):
        return _import(code, len(code), filename, **options)
    if not allow_elided:
        hlo_formats.refuse_elided_constants(code, filename)
    lines = hlo_formats.instruction_lines(code)
    try:
        convert = partial(hlo_formats.convert_text, code, filename, lines)
        return _import(convert, len(code), filename, lines=lines, **options)
    except FusionError as error:
        raise hlo_formats.locate(error, code, filename) from None


def _import(source: _Source, size: int, filename: str, any_bytes: bool = True, **options: Any) -> Module:
    bytecode = isolated(partial(_verified_bytecode, source, filename, any_bytes, options), filename, size)
    module = _load(bytecode, filename, options)
    verify(module)  # MLIR does not check everything, least of all in bitcasts and custom calls
    return module


def _verified_bytecode(source: _Source, filename: str, any_bytes: bool, options: dict[str, Any]) -> bytes:
    """With `any_bytes` a name may not be UTF-8, on which the bindings abort. So the child tries the import first."""
    code = source() if callable(source) else source
    bytecode = parsing.verified_bytecode(code, parsing.new_context(), filename, options.get("lines"))
    if any_bytes:
        with suppress(FusionError):  # the caller raises it again, with its own type
            _load(bytecode, filename, options)
    return bytecode


def _load(bytecode: bytes, filename: str, options: dict[str, Any]) -> Module:
    parsed = parsing.parse(bytecode, parsing.new_context(), filename)
    return import_stablehlo(parsed, filename=filename, opaque=True, from_jax=False, **options)
