"""Rewrites that prepare a computation for XLA."""

from __future__ import annotations

from hlo import ops
from hlo.dtypes import BF16, C64, C128, F16, F32, F64, S32
from hlo.fourier import sides_of
from hlo.ir import Computation, Instruction
from hlo.passes.expand.array import Array, stack
from hlo.passes.lapack import as_lapack_call
from hlo.passes.rewrite import everywhere, rewrite_opcodes
from hlo.shape import Shape

_DOUBLED = {F16: F64, BF16: F64, F32: F64, C64: C128}
_KEEPS_ITS_TYPE = ("constant", "bitcast_convert", "reduce_precision", "next_after", "custom_call")


def in_double_precision(computation: Computation) -> Computation:
    """The same arguments and results, with f64 between them. Rounding to 8 bits or fewer is part of the program."""
    inner = everywhere(computation, _doubled)
    parameters = tuple(parameter.replace() for parameter in computation.parameters)
    call = Instruction("call", [root.shape for root in inner.roots], map(_wide, parameters), {"body": inner})
    roots = (ops.convert(new, old.dtype) for new, old in zip(ops.results(call), computation.roots, strict=True))
    return Computation(computation.name, parameters, tuple(roots))


def _wide_shape(shape: Shape) -> Shape:
    return shape.with_dtype(_DOUBLED.get(shape.dtype, shape.dtype))


def _wide(value: Instruction) -> Instruction:
    return ops.convert(value, _wide_shape(value.shape).dtype)


def _doubled(computation: Computation) -> Computation:
    new: dict[Instruction, Instruction] = {}
    for op in computation.instructions:
        if op.opcode in _KEEPS_ITS_TYPE and len(op.shapes) == 1:
            new[op] = _wide(op.replace([ops.convert(new[operand], operand.dtype) for operand in op.operands]))
        else:
            new[op] = op.replace([new[operand] for operand in op.operands], [_wide_shape(s) for s in op.shapes])
    return Computation(
        computation.name, *(tuple(new[op] for op in each) for each in (computation.parameters, computation.roots))
    )


def in_opcodes_of_xla(computation: Computation) -> Computation:
    """Transforms and solvers as XLA has them: on complex arrays, not on their parts."""
    return rewrite_opcodes(computation, ("dft", "cholesky", "triangular_solve", "potrf", "getrf"), _restated)


def with_signature(optimized: Computation, original: Computation) -> Computation:
    """The passes leave a complex argument or result as a real array with a last dimension of 2. This undoes that."""
    parameters = tuple(old.replace((), Shape(old.dtype, old.dims)) for old in original.parameters)
    if not any(value.dtype.is_complex for value in (*parameters, *original.roots)):
        return optimized

    def interleaved(value: Instruction) -> Instruction:
        return ops.concatenate([ops.reshape(part, (*value.dims, 1)) for part in _parts(value)], value.shape.rank)

    def complex_(value: Instruction) -> Instruction:
        halves = (ops.slice_along(value, value.shape.rank - 1, n, n + 1) for n in range(2))
        return _joined(*(ops.reshape(half, value.dims[:-1]) for half in halves))

    operands = [interleaved(value) if value.dtype.is_complex else value for value in parameters]
    call = Instruction("call", [root.shape for root in optimized.roots], operands, {"body": optimized})
    pairs = zip(ops.results(call), original.roots, strict=True)
    roots = tuple(complex_(new) if old.dtype.is_complex else new for new, old in pairs)
    return Computation(optimized.name, parameters, roots, (call,) if optimized.effects else ())


def _joined(real: Instruction, imaginary: Instruction) -> Instruction:
    return ops.elementwise("complex", real, imaginary, dtype=C128 if real.dtype is F64 else C64)


def _parts(value: Instruction) -> list[Instruction]:
    parts = ("real", "imag") if value.dtype.is_complex else ()
    return [ops.elementwise(part, value, dtype=value.dtype.part) for part in parts] or [value]


def _restated(op: Instruction) -> list[Instruction] | None:
    if op.opcode == "dft":
        return _dft(op)
    whole, operands = op, op.operands
    if len(operands) == (4 if op.opcode == "triangular_solve" else 2):
        joined = list(map(_joined, operands[::2], operands[1::2]))
        shapes = [op.shape.with_dtype(joined[0].dtype), *(shape for shape in op.shapes if shape.dtype is S32)]
        whole = op.replace(joined, shapes)
    if op.opcode in ("potrf", "getrf"):
        whole = as_lapack_call(whole)
    if whole is op:
        return None
    first, *rest = ops.results(whole)
    return [*(_parts(first) if len(whole.shapes) < len(op.shapes) else [first]), *rest]


def _dft(op: Instruction) -> list[Instruction]:
    (given, made), operands = sides_of(op), op.operands
    if given.interleaved:
        pairs = Array(ops.reshape(operands[0], (*given.dims, 2)))
        operands = pairs.take(0).instruction, pairs.take(1).instruction
    signal = operands[0] if given.parts == 1 else _joined(*operands)
    others = [d for d in range(op.shape.rank) if d != given.axis]
    signal, length = ops.transpose(signal, [*others, given.axis]), max(given.length, made.length)
    kind = "I" * op["inverse"] + "R" * (given.parts != made.parts) + "FFT"
    dtype = op.dtype if kind == "IRFFT" else C128 if op.dtype is F64 else C64
    shape, attributes = Shape(dtype, (*signal.dims[:-1], made.length)), {"fft_type": kind, "fft_length": (length,)}
    spectrum = Instruction("fft", shape, [signal], attributes, op.name, op.source)
    parts = _parts(ops.transpose(spectrum, [*range(made.axis), len(others), *range(made.axis, len(others))]))
    if made.interleaved:
        parts = [stack(list(map(Array, parts))).reshape(*op.dims).instruction]
    scale = (length if op["inverse"] else 1) / op["divisor"]  # an inverse `fft` has divided by its length
    return [part if scale == 1 else ops.elementwise("multiply", part, ops.full(part.shape, scale)) for part in parts]
