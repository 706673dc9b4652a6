"""The unroll model: how many steps of the innermost loop share one body.

Interleaving widens each value to several registers, so that their chains of dependent instructions overlap. It costs
registers, code, and a last step of fewer lanes. A loop that cannot be widened is unrolled by LLVM instead, which saves
only the loop's own instructions. The constants are fitted to `benchmarks/ladder.py unroll` on Zen 3.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

from emitters.cpu.nest.axis import Axis
from emitters.cpu.nest.cost import LEAST_GAIN
from emitters.cpu.nest.space import IterationSpace
from emitters.ir.accesses import op_cost
from emitters.ir.backend import Backend
from emitters.ir.reductions import fold_length
from emitters.ir.target import Tuning
from emitters.model.machines import Machine, machine_of
from hlo.frozen import frozen
from hlo.ir import Instruction, post_order

FACTORS = (1, 2, 4, 8)

_SERIAL_SHARE = 0.75  # of the instructions of a long op such as `exp`: each waits for the one before
_DIVIDER_SHARE = 0.45  # the same for a division or a root, whose cost stands for its slow issue
_LONG_OP = 16  # instructions; it takes two registers of its own, and one more for each so many
_SPILL = 1.2  # instructions that are added for each one, if no value has a register
_CHAIN_REGISTERS = 4  # that each chain takes at least, with constants: 8 chains in 16 lost 13 to 39% against 4
_DECODED_INSTRUCTIONS = 1500  # a longer loop leaves the cache of decoded instructions
_DECODING = 1.3  # and slows by this
_CODE_CYCLES = 1.5  # that each further instruction has to save, for the time that it takes to compile
_LEAST_LLVM_STEPS, _LEAST_LLVM_CYCLES = 32, 50_000


@frozen
class Body:
    """One step with one register for each value."""

    instructions: float
    latency: float  # of its longest chain, in cycles
    live: int  # registers, at the peak

    def cycles(self, factor: int, registers: int, machine: Machine) -> float:
        """For each vector, with `factor` of them interleaved."""
        spilled = max(0.0, 1 - registers / (self.live * factor))
        issue = self.instructions * (1 + _SPILL * spilled**3) / machine.issue_width
        chains = self.latency / (factor + machine.window / self.instructions)
        decoding = _DECODING if self.instructions * factor > _DECODED_INSTRUCTIONS else 1
        return (issue**3 + chains**3) ** (1 / 3) * decoding + machine.loop_cycles / factor


def body_of(space: IterationSpace, copies: int, machine: Machine) -> Body:
    """`copies` of the writes share the body, and are independent."""
    loaded = {stream.array for stream in space.streams if not stream.is_store}
    ops = list(post_order([write.value for write in space.statement.writes], loaded))
    uses = Counter(operand for op in ops if op not in loaded for operand in op.operands)
    ready: dict[Instruction, float] = {}  # only values that change from step to step: the rest are memory operands
    live = peak = 0
    for op in ops:
        operands = [] if op in loaded else [operand for operand in op.operands if operand in ready]
        if not operands and not (op.shape.size > 1 and (op in loaded or op.opcode == "iota")):
            continue
        cost = 0 if op in loaded else op_cost(op)
        own = (machine.float_latency if op.shapes[0].dtype.is_float else machine.integer_latency) * cost
        own *= _SERIAL_SHARE if cost >= _LONG_OP else _DIVIDER_SHARE if op.opcode in ("divide", "sqrt", "rsqrt") else 1
        own *= fold_length(op) if op.kind == "reduction" else 1  # it is unrolled, as one chain
        ready[op] = max((ready[operand] for operand in operands), default=machine.load_latency) + own
        uses.subtract(operands)
        live += 1 - sum(not uses[operand] for operand in set(operands))
        peak = max(peak, live + (2 + cost // _LONG_OP if cost >= _LONG_OP else 0))
    return Body(max(1, space.live) * copies, max(ready.values(), default=0), max(1, peak))


def unroll(
    space: IterationSpace, axes: tuple[Axis, ...], width: int, cycles: float, backend: Backend
) -> tuple[Axis, ...]:
    """`width` lanes fill a register, and the nest takes `cycles` in all. A reduction's accumulators are its factor."""
    loops = [number for number, axis in enumerate(axes) if not axis.unrolled and axis.steps > 1]
    if not loops or any(axis.reduced for axis in axes):
        return axes
    tiled = [number for number, axis in enumerate(axes) if axis.tile > 1]
    copies = math.prod(axis.size for axis in axes if axis.unrolled)
    if len(tiled) == 1 and _widens(space, axes[number := tiled[0]]):
        axis = axes[number]
        factor = backend.tuning.unroll or _interleave_factor(space, axis.size, copies, width, cycles, backend)
        axis = replace(axis, tile=min(axis.size, width * factor)) if factor > 1 else axis
    else:
        axis = axes[number := loops[-1]]
        size = space.live * copies * -(-math.prod(other.tile for other in axes) // width)
        axis = replace(
            axis,
            llvm_unroll=backend.tuning.unroll
            or _llvm_factor(size, axis.steps, cycles, machine_of(backend.config.target)),
        )
    return (*axes[:number], axis, *axes[number + 1 :])


def tuned_choices(choices: Iterable[tuple[Axis, ...]], width: int, tuning: Tuning) -> list[tuple[Axis, ...]]:
    """For a reduction whose factor is given, the ways to lay its lanes that have so many accumulators."""
    choices, wanted = list(choices), tuning.unroll
    if not wanted or not any(axis.reduced for axis in choices[0]):
        return choices
    return [axes for axes in choices if math.prod(axis.tile for axis in axes) == wanted * width] or choices


def _widens(space: IterationSpace, axis: Axis) -> bool:
    strided = any(abs(stream.offset.coefficient(axis.variable)) > 1 for stream in space.streams)
    return not strided and axis.variable not in space.tangled


def _interleave_factor(
    space: IterationSpace, points: int, copies: int, width: int, cycles: float, backend: Backend
) -> int:
    price = _CODE_CYCLES + backend.code_price
    if points < 2 * width or cycles < 8 * price * space.size:
        return 1
    machine, registers = machine_of(backend.config.target), backend.config.target.vector_registers
    body = body_of(space, copies, machine)
    single = body.cycles(1, registers, machine)

    def cost(factor: int) -> float:
        whole, rest = divmod(points, width * factor)
        last = -(-rest // width)
        row = whole * factor * body.cycles(factor, registers, machine) + (
            last and last * body.cycles(last, registers, machine)
        )
        return cycles * row / (single * points / width) + price * space.size * copies * (factor + last)

    factors = (factor for factor in FACTORS if width * factor <= points and factor * _CHAIN_REGISTERS <= registers)
    return min(factors, key=lambda factor: cost(factor) * LEAST_GAIN ** math.log2(factor))


def _llvm_factor(instructions: float, steps: int, cycles: float, machine: Machine) -> int:
    if steps < _LEAST_LLVM_STEPS or cycles < _LEAST_LLVM_CYCLES:
        return 1
    step = instructions / machine.issue_width
    return min(FACTORS, key=lambda factor: (step + machine.loop_cycles / factor) * LEAST_GAIN ** math.log2(factor))
