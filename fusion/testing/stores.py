"""Counting the stores of a running kernel.

Each store is made to report itself once the kernel is in the LLVM dialect. There every emitter's writes, whatever ops
and views they began as, are a handful of ops on plain addresses.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from mlir import ir

from emitters.ir.plan import KernelPlan
from emitters.values.builder import new_context
from emitters.values.builder.editing import constant_value, find_ops
from emitters.values.builder.marks import WORK_GROUPS
from fusion.backends import backend_for
from fusion.cli.arrays import random_arrays
from fusion.native.loading import load_runtime
from fusion.native.pointers import call_attributes
from fusion.options import Options
from fusion.runtime import native
from fusion.runtime.arrays import allocate
from fusion.runtime.library import Library
from fusion.targets import check_runnable
from fusion.toolchain import compile_objects
from hlo.dtypes import U8
from hlo.shape import Shape

_GUARD_BYTES = 4096  # a guard is as long as its buffer, in whole units of this
_MOST_GUARD_BYTES = 1 << 20
_POISONS = (0xFF, 0x00)

_Hook = ctypes.CFUNCTYPE(None, ctypes.c_uint64, ctypes.c_uint64)  # (address, bytes)


@dataclass(frozen=True)
class OutputRecord:
    """For each element: the `fewest` and the `most` stores to any of its bytes, and whether the poison changed it."""

    name: str
    in_place: bool
    fewest: np.ndarray
    most: np.ndarray
    poisoned: np.ndarray

    def describe(self, elements: np.ndarray) -> str:
        first = [int(position) for position in np.unravel_index(elements.argmax(), elements.shape)]
        return f"{elements.sum():,} of the {elements.size:,} elements of {self.name}, first {first}"


@dataclass(frozen=True)
class StoreRecord:
    outputs: Sequence[OutputRecord]
    stray: str | None  # a store to an input, or beside a buffer
    groups: Sequence[int]  # how many each loop over several work groups runs


class _Guarded:
    """A kernel's argument, with room on both sides for stores that miss it."""

    def __init__(self, name: str, shape: Shape) -> None:
        self.name, self.shape = name, shape
        self.guard = min(-(-(shape.bytes + 1) // _GUARD_BYTES) * _GUARD_BYTES, _MOST_GUARD_BYTES)
        self.memory = allocate(Shape(U8, (shape.bytes + 2 * self.guard,)))
        self.inside = slice(self.guard, self.guard + shape.bytes)

    def counts(self, stores: np.ndarray) -> np.ndarray:
        """How many of the (start, end) `stores` cover each byte, with the guards'."""
        size = self.memory.size
        starts, ends = (stores - self.memory.ctypes.data).clip(0, size).T
        return np.cumsum(np.bincount(starts, minlength=size + 1) - np.bincount(ends, minlength=size + 1))[:size]

    def elements(self, per_byte: np.ndarray) -> np.ndarray:
        """As [*dims, bytes of an element], whatever the layout."""
        order = self.shape.minor_to_major[::-1]
        stored = per_byte[self.inside].reshape(*(self.shape.dims[d] for d in order), self.shape.dtype.bytes)
        return stored.transpose(*np.argsort(order), len(order))


def record_stores(plan: KernelPlan, options: Options) -> StoreRecord:
    """Run a kernel twice on the same random inputs, with its other buffers poisoned in two ways."""
    fusion = plan.fusion
    plan = replace(plan, aliases=dict(pair for pair in plan.aliases.items() if pair not in plan.may_alias))
    inputs = [_Guarded(value.name, fusion.stored_shape(value)) for value in fusion.inputs]
    outputs = [
        inputs[plan.aliases[number]] if number in plan.aliases else _Guarded(value.name, fusion.stored_shape(value))
        for number, value in enumerate(fusion.outputs)
    ]
    buffers = [*dict.fromkeys(inputs + outputs), *(_Guarded("a temporary", shape) for shape in plan.temporaries)]
    drawn = random_arrays([buffer.shape for buffer in inputs], 0)

    reports: list[tuple[int, int]] = []
    hook = _Hook(lambda *report: reports.append(report))
    library, groups = _compile(plan, options, ctypes.cast(hook, ctypes.c_void_p).value or 0)
    run = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(buffers))(library.address("kernel"))
    results = []
    for poison in _POISONS:
        reports.clear()
        for buffer in buffers:
            buffer.memory.fill(poison)
        for buffer, array in zip(inputs, drawn, strict=True):
            buffer.memory[buffer.inside] = np.frombuffer(array.tobytes(), np.uint8)
        run(*(buffer.memory.ctypes.data + buffer.guard for buffer in buffers))
        results.append([buffer.elements(buffer.memory).copy() for buffer in outputs])

    stores = np.array(reports, np.int64).reshape(-1, 2).cumsum(1)
    counts = {buffer: buffer.counts(stores) for buffer in buffers}
    records = []
    for value, buffer, first, second in zip(fusion.outputs, outputs, *results, strict=True):
        each, differs = buffer.elements(counts[buffer]), (first != second).any(-1)
        records.append(OutputRecord(value.name, buffer in inputs, each.min(-1), each.max(-1), differs))
    strays = (_stray(buffer, counts[buffer], buffer in outputs or buffer not in inputs) for buffer in buffers)
    return StoreRecord(records, next(filter(None, strays), None), groups)


def _stray(buffer: _Guarded, counts: np.ndarray, writable: bool) -> str | None:
    if counts[: buffer.guard].any() or counts[buffer.inside.stop :].any():
        return f"writes {'before the start' if counts[: buffer.guard].any() else 'past the end'} of {buffer.name}"
    return f"writes to its input {buffer.name}" if not writable and counts.any() else None


def _compile(plan: KernelPlan, options: Options, hook: int) -> tuple[Library, list[int]]:
    config = options.config()
    check_runnable(config.target)
    load_runtime(options)
    with new_context(), ir.Location.unknown():
        module = backend_for(config).lower(plan, "kernel").module
        groups = [constant_value(op.operands[1]) for op in find_ops(module, "scf.for") if WORK_GROUPS in op.attributes]
        return Library(compile_objects([module], config, partial(_instrument, hook)), native.address), groups


def _instrument(hook: int, module: ir.Module) -> None:
    functions = [op for op in module.body.operations if op.operation.name == "llvm.func"]
    for op in [op.operation for function in functions for block in function.regions[0] for op in block]:
        with ir.InsertionPoint(op):
            for pointer, size in _writes(op):
                callee = _op("llvm.inttoptr", pointer.type, _integer(hook))
                ir.Operation.create("llvm.call", [], [callee, pointer, size], call_attributes(3))


def _writes(op: ir.Operation) -> Iterator[tuple[ir.Value, ir.Value]]:
    """The hook's arguments for what `op` writes."""
    operands = list(op.operands)
    if op.name == "llvm.store" and (size := _bytes(operands[0].type)):
        yield operands[1], _integer(size)
    elif op.name == "llvm.atomicrmw":
        yield operands[0], _integer(_bytes(operands[1].type))
    elif op.name in ("llvm.intr.memcpy", "llvm.intr.memmove", "llvm.intr.memset"):
        yield operands[0], _widened(operands[2])
    elif op.name in ("llvm.intr.masked.store", "llvm.intr.masked.scatter"):
        value, where, mask = operands
        size = _bytes(value.type.element_type)
        for lane in range(value.type.shape[0]):
            if op.name.endswith("scatter"):
                pointer = _op("llvm.extractelement", where.type.element_type, where, _integer(lane))
            else:
                address = _op("llvm.ptrtoint", _integer(0).type, where)
                pointer = _op(
                    "llvm.inttoptr", where.type, _op("llvm.add", address.type, address, _integer(lane * size))
                )
            written = _op("llvm.extractelement", mask.type.element_type, mask, _integer(lane))
            yield pointer, _op("llvm.mul", _integer(0).type, _integer(size), _widened(written))


def _bytes(kind: ir.Type) -> int:
    """0 for a pointer or a struct, which no array holds."""
    if isinstance(kind, ir.VectorType):
        return kind.shape[0] * _bytes(kind.element_type)
    return -(-kind.width // 8) if isinstance(kind, ir.IntegerType | ir.FloatType) else 0


def _op(name: str, result: ir.Type, *operands: ir.Value) -> ir.Value:
    return ir.Operation.create(name, [result], operands).result


def _integer(value: int) -> ir.Value:
    kind = ir.IntegerType.get_signless(64)
    return ir.Operation.create("llvm.mlir.constant", [kind], [], {"value": ir.IntegerAttr.get(kind, value)}).result


def _widened(value: ir.Value) -> ir.Value:
    return value if value.type.width == 64 else _op("llvm.zext", ir.IntegerType.get_signless(64), value)
