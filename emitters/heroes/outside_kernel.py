"""The kernel as an outside emitter sees it. It checks what it is given, and a mistake names the emitter's own line."""

from __future__ import annotations

import operator
import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any

from mlir import ir

from emitters.values import elemental
from emitters.values.buffer import Buffer
from emitters.values.builder import Builder, Value
from emitters.values.kernel import KernelBuilder
from hlo.dtypes import DType
from hlo.errors import FusionError
from hlo.ir import Computation, Instruction
from hlo.provenance import Source
from indexing.expr import Expr, Index, constant

_OURS = ("emitters", "fusion", "hlo", "indexing", "contextlib", "importlib")


def _outside_lines(frames: Iterable[tuple[FrameType, int]]) -> Iterator[Source]:
    for frame, line in frames:
        if frame.f_globals.get("__name__", "").partition(".")[0] not in _OURS:
            yield Source.frame(frame.f_code.co_filename, line)


@contextmanager
def blaming(what: str) -> Iterator[None]:
    """Around a call of the user's code."""
    try:
        yield
    except Exception as error:
        line = max(
            _outside_lines(reversed([*traceback.walk_tb(error.__traceback__)])), key=lambda s: s.rank, default=None
        )
        cause = str(error) if isinstance(error, FusionError) else f"{type(error).__name__}: {error}"
        raise FusionError(f"{what}{line.described() if line else ''}: {cause}") from error


class _LocatingBuilder(Builder):
    """Each op's location is the line of the emitter that asked for it."""

    @property
    def location(self) -> ir.Location:  # type: ignore[override]
        line = next(_outside_lines(traceback.walk_stack(sys._getframe())), None)
        return ir.Location.file(line.file, line.line, 0) if line else ir.Location.unknown()

    @location.setter
    def location(self, _: ir.Location) -> None:
        pass


def emit_checked(name: str, emit: Callable[[OutsideKernel], None], kernel: KernelBuilder) -> None:
    """MLIR's verifier finds values of the wrong type, and those that are used outside their loop."""
    builder, what = kernel.builder, f"the emitter {name} fails"
    builder.__class__ = _LocatingBuilder
    with blaming(what):
        emit(OutsideKernel(kernel))
    builder.__class__ = Builder
    end = builder.op("func.return")
    try:
        builder.module.operation.verify()
    except ir.MLIRError as error:
        first = error.error_diagnostics[0]
        line = re.search(r'"(.*)":(\d+):0', str(first.location))
        cause = "a value or an index is used outside its loop" if "dominate" in first.message else first.message
        raise FusionError(f"{what}{f' at {line[1]}:{line[2]}' if line else ''}: {cause}") from None
    end.erase()


def _index(op: Instruction, index: Any) -> Index:
    if not isinstance(index, tuple | list) or len(index) != len(op.dims):
        raise FusionError(f"{op.name} is {op.shape}, so its index is a tuple of {len(op.dims)}, not {index!r}")
    return tuple(each if isinstance(each, Expr) else constant(operator.index(each)) for each in index)


def _values(given: Any, what: str) -> list[Value]:
    if not isinstance(given, tuple | list) or not all(isinstance(each, Value) for each in given):
        raise FusionError(f"{what} must be a list of values, not {given!r}: `kernel.constant` makes one of a number")
    return list(given)


class _Output:
    def __init__(self, op: Instruction, buffer: Buffer) -> None:
        self._op, self._buffer = op, buffer

    def store(self, index: Sequence[Expr | int], value: Value) -> None:
        if not isinstance(value, Value) or value.dtype is not self._op.dtype:
            raise FusionError(f"{self._op.name} holds values of {self._op.dtype}, not {value!r}")
        self._buffer.store(_index(self._op, index), value)


class OutsideKernel:
    """`docs/writing-an-emitter.md` describes each member."""

    def __init__(self, kernel: KernelBuilder) -> None:
        self._kernel = kernel
        self.outputs = {op: _Output(op, buffer) for op, buffer in kernel.outputs.items()}

    def value(self, op: Instruction, index: Sequence[Expr | int]) -> Value:
        return self._kernel.value(op, _index(op, index))

    def constant(self, number: float, dtype: DType) -> Value:
        return self._kernel.builder.constant(number, dtype)

    def call(self, computation: Computation, *arguments: Value) -> list[Value]:
        wanted = [parameter.dtype for parameter in computation.parameters]
        if [value.dtype for value in _values(arguments, "the arguments")] != wanted:
            raise FusionError(f"{computation.name} takes {wanted}, not {list(arguments)}")
        return list(elemental.call(computation, arguments))

    def work_groups(self, count: int, cycles: float) -> AbstractContextManager[Expr]:
        return self._kernel.work_groups(operator.index(count), cycles)

    def loop(self, start: Expr | int, stop: Expr | int) -> AbstractContextManager[Expr]:
        return self._kernel.loop(start, stop)

    def fold(
        self, start: Expr | int, stop: Expr | int, initial: Sequence[Value], body: Callable[..., Sequence[Value]]
    ) -> list[Value]:
        def checked(counter: Expr, carried: list[Value]) -> list[Value]:
            results = _values(body(counter, carried), "what a fold's body returns")
            if len(results) != len(carried) or any(
                new.dtype is not old.dtype or new.lanes not in (1, old.lanes)
                for new, old in zip(results, carried, strict=True)
            ):
                raise FusionError(f"the fold starts with {carried}, but its body returns {results}: see `splat`")
            return results

        return self._kernel.fold(start, stop, _values(initial, "a fold's initial values"), checked)
