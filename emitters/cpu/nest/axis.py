"""One axis of a loop nest, with what is chosen for it."""

from __future__ import annotations

from itertools import pairwise

from hlo.frozen import frozen
from indexing.expr import Variable


@frozen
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
