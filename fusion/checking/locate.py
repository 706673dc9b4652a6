"""Stepping through a module in Python, to compare each kernel with XLA on the values that really reach it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from emitters.ir.fusion import Fusion
from fusion.checking.referee import Referee
from fusion.checking.reference import Xla
from fusion.compiler import load
from fusion.options import Options
from fusion.planning.kernels import SharedKernel
from fusion.planning.origins import origins
from fusion.planning.planned import Planned
from fusion.planning.steps import Block, Launch, View
from fusion.runtime.arrays import logical_view
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from hlo.provenance import Source
from hlo.shape import Shape

# Python takes about a tenth of a millisecond for each, and a loop may run millions.
MAX_LAUNCHES = 100_000

_NONE_DIFFERS = (
    "no kernel differs from XLA on the same inputs, so the fault lies in a rewrite of the HLO or in the buffers"
)

_Function = Callable[..., list[np.ndarray]]


@dataclass(frozen=True)
class Finding:
    """`kernel` is the first that differs, if one does. `unchecked` are those that XLA cannot run alone."""

    kernel: SharedKernel | None
    detail: str
    unchecked: tuple[str, ...]
    source: Source

    def __str__(self) -> str:
        text = self.detail
        if self.kernel:
            plan, where = self.kernel.plan, self.source.described()
            text = f"the first kernel that differs is {self.kernel.name} ({plan.emitter}){where}: {text}"
        return text + (f"\nXLA cannot run these alone: {', '.join(self.unchecked)}" if self.unchecked else "")


class _Stop(Exception):
    def __init__(self, kernel: SharedKernel | None, detail: str, fusion: Fusion | None = None) -> None:
        self.kernel, self.detail, self.fusion = kernel, detail, fusion


def first_difference(
    planned: Planned, options: Options, arguments: Sequence[np.ndarray], xla: Xla, tolerance: float | None = None
) -> Finding:
    stepper = _Stepper(planned, options, xla, tolerance)
    try:
        stepper.run(planned.block, arguments)
    except _Stop as stop:
        source = origins(planned.block)[stop.fusion].source if stop.fusion else Source()
        return Finding(stop.kernel, stop.detail, tuple(stepper.unchecked), source)
    return Finding(None, _NONE_DIFFERS, tuple(stepper.unchecked), Source())


def _as(array: np.ndarray, shape: Shape) -> np.ndarray:
    return logical_view(np.ascontiguousarray(array), shape)


def _logical(fusion: Fusion, values: Sequence[Instruction], arrays: Sequence[np.ndarray]) -> list[np.ndarray]:
    return [_as(array, fusion.stored_shape(value)) for value, array in zip(values, arrays, strict=True)]


class _Stepper:
    def __init__(self, planned: Planned, options: Options, xla: Xla, tolerance: float | None) -> None:
        self._planned, self._options, self._xla, self._tolerance = planned, options, xla, tolerance
        self._kernels = {call.plan.fusion: kernel for kernel in planned.kernels for call in kernel.calls}
        self._functions: dict[SharedKernel, tuple[_Function, Referee | None]] = {}
        self._launches: Counter[SharedKernel] = Counter()
        self._budget = MAX_LAUNCHES
        self.unchecked: list[str] = []

    def run(self, block: Block, arguments: Sequence[np.ndarray]) -> list[np.ndarray]:
        values = dict(zip(block.computation.parameters, arguments, strict=True))

        def read(operands: Sequence[Instruction]) -> list[np.ndarray]:
            return [_as(values[v] if v in values else v["value"].array, Shape(v.dtype, v.dims)) for v in operands]

        for step in block.steps:
            if isinstance(step, View):
                (values[step.result],) = read([step.source])
            elif isinstance(step, Launch):
                fusion = step.plan.fusion
                values.update(zip(fusion.outputs, self._launch(fusion, read(fusion.inputs)), strict=True))
            else:
                results = read(step.instruction.operands)
                if step.instruction.opcode == "while":
                    while self.run(step.blocks[0], results)[0]:
                        results = self.run(step.blocks[1], results)
                elif step.instruction.opcode == "allocate":
                    results = [np.zeros(step.instruction.dims, step.instruction.dtype.numpy)]
                else:
                    index = int(results[0])
                    results = self.run(step.blocks[index if 0 <= index < len(step.blocks) else -1], results[1:])
                values.update((v, array) for v, array in zip(step.results, results, strict=True) if v is not None)
        return read(block.computation.roots)

    def _launch(self, fusion: Fusion, inputs: list[np.ndarray]) -> list[np.ndarray]:
        kernel = self._kernels.get(fusion)
        if kernel is None:  # it writes nothing
            return [np.empty(output.dims, output.dtype.numpy) for output in fusion.outputs]
        if not self._budget:
            raise _Stop(None, f"no kernel differs from XLA in the first {MAX_LAUNCHES:,} launches")
        self._budget -= 1
        self._launches[kernel] += 1
        if kernel not in self._functions:
            self._functions[kernel] = load(self._planned.alone(kernel), self._options), self._referee(kernel)
        ours, referee = self._functions[kernel]
        outputs = ours(*inputs)
        if referee is not None:
            arguments, results = _logical(fusion, fusion.inputs, inputs), _logical(fusion, fusion.outputs, outputs)
            if found := referee.judge(arguments, results).fault:
                raise _Stop(kernel, f"in its launch number {self._launches[kernel]}, {found}", fusion)
        return outputs

    def _referee(self, kernel: SharedKernel) -> Referee | None:
        try:
            return Referee(self._xla, kernel.plan.fusion.as_computation(), self._tolerance)
        except UnsupportedError:
            self.unchecked.append(kernel.name)
            return None
