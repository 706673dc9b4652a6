"""A scheduled loop nest, as data."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise

from emitters.ir.windows import Transfers
from hlo.ir import Instruction
from indexing.expr import Expr, Index, RuntimeValue, Variable, substitute
from indexing.work import WorkDimensions


@dataclass(frozen=True)
class Write:
    """Each point of the nest computes `value` at `index`, and stores it in each of `targets` at `at`.

    If `ranges` is not None, `value` is a reduction that the nest's reduced axes step through. A reduction with
    several results has its live `get_tuple_element`s as targets.
    """

    value: Instruction
    index: Index
    targets: tuple[Instruction, ...]
    at: Index
    ranges: Index | None = None

    @property
    def evaluations(self) -> list[tuple[Instruction, Index, Index | None]]:
        """What a point evaluates, as `trace` takes it: the value, and the dynamic starts that say where it goes."""
        starts = (atom for expr in self.at for atom in expr.atoms() if isinstance(atom, RuntimeValue))
        return [(self.value, self.index, self.ranges), *((start.source, start.index, None) for start in starts)]

    def substitute(self, values: Mapping[Variable, Expr]) -> Write:
        index = substitute(self.index, values)
        at = index if self.at == self.index else substitute(self.at, values)
        return Write(self.value, index, self.targets, at, self.ranges and substitute(self.ranges, values))


@dataclass(frozen=True)
class Axis:
    """One loop, which advances by steps of `tile` lanes.

    An `unrolled` axis has no loop: its steps share one body. The loop is split at each of `cuts`, where a pad or a
    concatenate changes branch. A work group takes `block` steps, or all of them if that is 0. LLVM unrolls
    the loop by `llvm_unroll`.
    """

    variable: Variable
    reduced: bool = False
    tile: int = 1
    unrolled: bool = False
    cuts: tuple[int, ...] = ()
    block: int = 0
    llvm_unroll: int = 1

    @property
    def size(self) -> int:
        return self.variable.high + 1

    @property
    def steps(self) -> int:
        return -(-self.size // self.tile)

    @property
    def blocks(self) -> int:
        return -(-self.steps // self.block) if self.block else 1

    def pieces(self, cut: bool = True) -> list[tuple[range, int]]:
        """Runs of steps that share a loop body, with their lanes. A step that straddles a cut stands alone."""
        bounds = {0, self.size // self.tile, self.steps}
        for position in self.cuts if cut else ():
            bounds |= {position // self.tile, -(-position // self.tile)}
        return [(range(a, b), min(self.tile, self.size - a * self.tile)) for a, b in pairwise(sorted(bounds))]


@dataclass(frozen=True)
class Nest:
    """Loops from the outermost in, with the reduced axes last. A vector's lanes enumerate a tile in row-major order."""

    axes: tuple[Axis, ...]
    writes: tuple[Write, ...]
    cycles: float  # an estimate for the whole nest on one thread
    overwritable: tuple[tuple[Instruction, Instruction], ...] = ()  # (target, input) pairs that may share a buffer
    compute_cycles: float = 0  # the same estimate, with every array in the L1 cache
    transfers: Transfers | None = None  # of each work group

    @property
    def groups(self) -> int:
        return math.prod(axis.blocks for axis in self.axes)

    @property
    def work(self) -> WorkDimensions:
        items = math.prod(axis.block or axis.steps for axis in self.axes if not axis.unrolled and not axis.reduced)
        return WorkDimensions(self.groups, items, tuple(a.size if a.unrolled else a.tile for a in self.axes))
