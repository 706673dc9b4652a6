"""JAX's own containers: lowered, exported and serialised functions.

JAX drops the arguments that a function does not use, and may add some of its own. The module that is read here takes
exactly the function's flat arguments.
"""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np

from hlo import dtypes, ops
from hlo.dtypes import S32
from hlo.errors import FusionError
from hlo.frozen import frozen
from hlo.ir import Computation, Instruction, Module
from hlo.read import parsing
from hlo.read.errors import DynamicShapeError
from hlo.read.importer import import_stablehlo
from hlo.read.isolation import isolated
from hlo.shape import Shape
from hlo.verify import verify


@frozen
class _Signature:
    """What an export says about its module's arguments, as plain data."""

    arguments: Sequence[tuple[str, Sequence[int | None]]]  # the type and sizes of each; None is a dynamic size
    kept: Sequence[int]
    platform: int | None  # the leading argument of a module for several platforms

    @staticmethod
    def of(exported: Any) -> _Signature:
        platforms = list(exported.platforms)
        platform = None if len(platforms) == 1 else platforms.index("cpu") if "cpu" in platforms else 0
        return _Signature([_stored(aval) for aval in exported.in_avals], list(exported.module_kept_var_idx), platform)


def _stored(aval: Any) -> tuple[str, list[int | None]]:
    import jax

    dtype, dims = aval.dtype, [size if isinstance(size, int) else None for size in aval.shape]
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        words = jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct((), dtype))
        dtype, dims = words.dtype, [*dims, *words.shape]
    return "pred" if dtype == jax.dtypes.float0 else dtypes.from_numpy(dtype).name, dims


def _static(arguments: Sequence[tuple[str, Sequence[Any]]]) -> list[Shape]:
    return [Shape(dtypes.from_name(name), tuple(dims)) for name, dims in arguments]


def _constant(value: Any) -> Instruction:
    """A large constant that JAX has turned into a leading argument."""
    import jax

    is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
    return ops.constant(np.array(jax.random.key_data(value) if is_key else value))


def read_lowered(lowered: Any, shapes: Sequence[Shape] | None) -> Module:
    import jax

    module = import_stablehlo(lowered.compiler_ir("stablehlo"), argument_shapes=shapes)
    lowering = getattr(lowered, "_lowering", None)
    kept = getattr(lowering, "compile_args", {}).get("kept_var_idx")
    if kept is None or len(kept) != len(module.entry.parameters):
        return module
    hoisted = list(getattr(lowering, "const_args", ()))
    avals = jax.tree.leaves(lowered.args_info)  # `in_avals` fails once JAX has hoisted a constant
    bound = {index: _constant(value) for index, value in enumerate(hoisted)}
    return _with_arguments(module, _static([_stored(aval) for aval in avals]), sorted(kept), bound)


def read_exported(exported: Any, shapes: Sequence[Shape] | None, filename: str) -> Module:
    return _read(exported.mlir_module_serialized, _Signature.of(exported), shapes, filename, from_jax=True)


def looks_serialised(data: bytes) -> bool:
    """Whether `data` is a flatbuffer with MLIR bytecode inside."""
    return int.from_bytes(data[:4], "little") < min(len(data), 1024) and parsing.BYTECODE_MAGIC in data


def read_serialised(data: bytes, shapes: Sequence[Shape] | None, filename: str) -> Module:
    answer = isolated(partial(_unpack, data, shapes, filename), filename, len(data), imports=("jax.export",))
    if not answer:  # it may hold pytree types that only this process has registered
        answer = isolated(partial(_checked, *_deserialise(data, filename), shapes, filename), filename, len(data))
    header, _, code = answer.partition(b"\n")
    return _read(code, _Signature(**json.loads(header)), shapes, filename, from_jax=False)


def _deserialise(data: bytes, filename: str) -> tuple[bytes, _Signature]:
    import jax.export

    try:
        exported = jax.export.deserialize(bytearray(data))
        return exported.mlir_module_serialized, _Signature.of(exported)
    except Exception as error:
        raise FusionError(f"{filename}: JAX cannot deserialise this export: {error}") from None


def _unpack(data: bytes, shapes: Sequence[Shape] | None, filename: str) -> bytes:
    """What `_checked` gives, or nothing if JAX refuses the data without crashing."""
    try:
        code, signature = _deserialise(data, filename)
    except FusionError:
        return b""
    return _checked(code, signature, shapes, filename)


def _checked(code: bytes, signature: _Signature, shapes: Sequence[Shape] | None, filename: str) -> bytes:
    """The signature on one line, and then verified bytecode."""
    code = parsing.verified_bytecode(code, parsing.new_context(), filename)
    with suppress(FusionError):  # a trial, since the bindings abort on a name that is not UTF-8
        _read(code, signature, shapes, filename, from_jax=False)
    return json.dumps(asdict(signature)).encode() + b"\n" + code


def _read(code: bytes, signature: _Signature, shapes: Sequence[Shape] | None, filename: str, from_jax: bool) -> Module:
    if shapes is None:
        if any(None in dims for _, dims in signature.arguments):
            raise DynamicShapeError("the export is shape-polymorphic: its shapes depend on the arguments")
        shapes = _static(signature.arguments)
    if len(shapes) != len(signature.arguments):
        raise FusionError(f"the export takes {len(signature.arguments)} arguments, but {len(shapes)} were given")
    bound = {} if signature.platform is None else {0: ops.constant(signature.platform, S32)}
    every = [*(constant.shape for constant in bound.values()), *shapes]
    kept = [*bound, *(index + len(bound) for index in signature.kept)]
    if not all(0 <= index < len(every) for index in kept):
        raise FusionError(f"{filename}: the export keeps arguments that it does not have")
    parsed = parsing.parse(code, parsing.new_context(), filename)
    taken = [every[index] for index in kept]
    module = import_stablehlo(parsed, argument_shapes=taken, filename=filename, from_jax=from_jax)
    if not from_jax:
        verify(module)
    return _with_arguments(module, shapes, kept, bound)


def _with_arguments(
    module: Module, shapes: Sequence[Shape], kept: Sequence[int], bound: Mapping[int, Instruction]
) -> Module:
    """The module as a function of `shapes`. Its own parameters are those `kept` of `bound` followed by them."""
    entry = module.entry
    if not bound and len(shapes) == len(kept) == len(entry.parameters):
        return module
    parameters = tuple(ops.parameter(number, shape) for number, shape in enumerate(shapes))
    every = [*bound.values(), *parameters]
    operands = [every[index] for index in kept]
    if [each.shape for each in operands] != [each.shape for each in entry.parameters]:
        found, expected = ([each.shape for each in group] for group in (operands, entry.parameters))
        raise FusionError(f"the module takes {expected}, but its arguments are {found}")
    call = Instruction("call", [root.shape for root in entry.roots], operands, {"body": entry}, entry.name)
    return Module(
        module.name, Computation(entry.name, parameters, tuple(ops.results(call)), (call,) if entry.effects else ())
    )
