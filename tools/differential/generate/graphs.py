"""Whole graphs: a size, a theme, and a few steps."""

from __future__ import annotations

import random
from dataclasses import dataclass

from hlo import dtypes
from hlo.ir import Instruction, post_order
from tools.differential.generate import algebra, arithmetic, control, coupled, expanded, folds, loops, movement
from tools.differential.generate.draw import Draw, Step
from tools.differential.model import Model

_ARITHMETIC: list[Step] = [
    *[arithmetic.any_op] * 7, arithmetic.binary, arithmetic.binary, arithmetic.convert, arithmetic.convert,
    arithmetic.select,
]  # fmt: skip
_MOVEMENT: list[Step] = [
    *[movement.reshape, movement.transpose, movement.slice_, movement.pad, movement.concatenate] * 2,
    movement.broadcast, movement.reverse, movement.bitcast, arithmetic.stencil, arithmetic.with_itself,
    arithmetic.fields,
]  # fmt: skip
_INDEXED: list[Step] = [movement.dynamic_slice, *[movement.dynamic_update_slice, movement.gather, folds.scatter] * 2]
_FOLDS: list[Step] = [
    *[folds.reduce] * 6, folds.argmax, folds.reduce_window, folds.reduce_window, folds.cumulative,
    folds.select_and_scatter, folds.long_sum, arithmetic.normalise,
]  # fmt: skip
_HEROES: list[Step] = [
    *[algebra.dot, algebra.matmul, algebra.convolution] * 4, *[folds.sort] * 3, algebra.attention, algebra.fft,
    algebra.triangular,
]  # fmt: skip
_CONTROL: list[Step] = [
    *[control.loop, control.fusion, loops.ensemble] * 3, *[control.case, control.particles] * 2, control.barrier,
    loops.mapped, coupled.grid, coupled.table, coupled.recurrence, coupled.accumulated,
]  # fmt: skip
_EXPANDED: list[Step] = [expanded.map_, expanded.batch_norm, expanded.random_bits, expanded.quantised]
_FAMILIES = [_ARITHMETIC, _ARITHMETIC, _MOVEMENT, _MOVEMENT, _INDEXED, _FOLDS, _FOLDS, _HEROES, _CONTROL, _EXPANDED]

_SCALES = {8: 10, 40: 22, 300: 30, 3000: 24, 30_000: 10, 300_000: 4}  # elements, and the percentage of graphs


STEPS = {step.__name__.rstrip("_"): step for family in _FAMILIES for step in family}


@dataclass(frozen=True)
class Focus:
    """Steps and types to draw from, about how many elements, the variant, a second target and a GPU target.

    What is not given is drawn, but for a GPU.
    """

    steps: tuple[str, ...] = ()
    types: tuple[str, ...] = ()
    elements: int = 0
    variant: str = ""
    also_for: str = ""
    gpu: str = ""


def draw_graph(seed: str, model: Model, focus: Focus) -> tuple[Instruction, ...]:
    """The results of a graph. Each graph favours two families of steps, so that their ops often meet."""
    rng = random.Random(seed)
    scale = focus.elements or rng.choices(list(_SCALES), list(_SCALES.values()))[0]
    favoured = rng.sample(_FAMILIES + [_HEROES] * (1000 < scale < 100_000), 2)
    steps = [step for family in _FAMILIES for step in rng.choices(family, k=20 if family in favoured else 3)]
    draw = Draw(seed + " steps", scale, model, [STEPS[name] for name in focus.steps] or steps)
    draw.types = list(map(dtypes.from_name, focus.types))
    draw.pool.append(draw.input(draw.shape()))
    draw.grow(draw.randint(2, 7 if scale < 100_000 else 4))
    used = {operand for op in post_order(draw.pool) for operand in op.operands}
    results = [value for value in draw.pool if value not in used][-4:]
    return (*results, *draw.choices(draw.pool, k=draw.choice((0, 0, 0, 1, 2))))
