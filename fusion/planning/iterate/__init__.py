"""Giving each loop its form: tiles of independent elements that run all their trips, parallel trips, or as it is.

Every step is a rewrite of the HLO into plain loops, which would be right if they ran in order. Each `while` is left
with an attribute `form`, which says in words what became of it.
"""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from emitters.ir.target import Config, Variant
from fusion.planning.iterate.forwarding import forward_slices
from fusion.planning.iterate.independence import Independence, Split, callees, opaque_op
from fusion.planning.iterate.peeling import peel_first_trips, unroll_inner_loops
from fusion.planning.iterate.regions import Region
from fusion.planning.iterate.shrink import Tiling
from fusion.planning.iterate.stacks import skip_dead_fills
from fusion.planning.iterate.sums import defer_sums
from fusion.planning.iterate.sweeps import with_sweep
from fusion.planning.iterate.tiles import choose_tiling
from fusion.planning.iterate.time_tiles import with_time_tiles
from fusion.planning.iterate.trips import threads_pay, with_parallel_trips
from hlo import ops
from hlo.ir import Computation, Instruction, map_computations
from hlo.passes.dce import eliminate_dead_code
from hlo.passes.rewrite import rewrite, substituted


class Policy:
    """Which of the forms that are proved right also pay. This is a CPU's."""

    nests = True  # whether the loops inside parallel trips get tiles of their own

    def __init__(self, config: Config) -> None:
        self.config = config

    def tiling(self, loop: Instruction, split: Split) -> Tiling | str:
        return choose_tiling(loop, split, self.config)

    def spreads(self, loop: Instruction, trips: int) -> bool:
        return threads_pay(loop, trips, self.config)

    def coupled(self, loop: Instruction, form: str, parallel: bool) -> tuple[Instruction, str]:
        """A loop that keeps its elements together and its trips in order, and the words for what became of it."""
        if parallel and (found := with_time_tiles(loop, self.config)):
            return found
        found = with_sweep(loop, self.config, parallel)
        return (found[0], f"{form}, and {found[1]}") if found else (loop, form)


def form_loops(entry: Computation, config: Config, policy: type[Policy] = Policy) -> Computation:
    if config.variant == Variant.SCALAR:
        return entry
    former = _Former(policy(config))
    entry = former.form(entry, parallel=True)
    return skip_dead_fills(eliminate_dead_code(entry) if former.has_dead_carries else entry)


class _Former:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.config = policy, policy.config
        self.has_dead_carries = False
        self._choices: dict[Hashable, tuple[Split, Tiling] | str] = {}

    def form(self, outer: Computation, parallel: bool) -> Computation:
        """Outer loops go first. Without `parallel`, the computation already runs on one of several threads."""
        if not any(map(callees, outer.instructions)):
            return outer
        outer = rewrite(outer, forward_slices)
        if (deferred := rewrite(outer, self._defer_sums)) is not outer:
            outer = eliminate_dead_code(deferred)
        outer = rewrite(outer, self._uncover)
        regions = self._regions(outer)
        replacements: dict[Instruction, Instruction] = {}
        for region in regions:
            replacements |= region.replacements(self.config, parallel)
        outer = eliminate_dead_code(substituted(outer, replacements)) if regions else outer
        return rewrite(outer, lambda op: self._descend(op, parallel))

    def _choose(self, loop: Instruction) -> tuple[Split, Tiling] | str:
        """The axis and the tiles of a loop, or why it has none."""
        key = loop["condition"], loop["body"], loop.attributes.get("settles")
        if key not in self._choices:
            self._choices[key] = self._first_choice(loop)
        return self._choices[key]

    def _first_choice(self, loop: Instruction) -> tuple[Split, Tiling] | str:
        if op := opaque_op(loop):
            return f"{_named(op)} must run once for each trip, in order"
        independence, reason = Independence(loop), ""
        for split in sorted(independence.splits(), key=_outermost_first):
            tiling = self.policy.tiling(loop, split)
            if isinstance(tiling, Tiling):
                return split, tiling
            reason = reason or f"its {split.extent} elements are independent, but {tiling}"
        culprit = independence.culprit()
        return f"{_named(culprit)} couples its elements" if culprit else reason or "it carries no array to cut"

    def _defer_sums(self, loop: Instruction) -> list[Instruction] | None:
        """Reductions are deferred only if that frees the elements. Products gain in any case."""
        if loop.opcode != "while" or "form" in loop.attributes or self.config.strict_ieee or opaque_op(loop):
            return None
        if not isinstance(self._choose(loop), str) or not (every := defer_sums(loop, reductions=True)):
            return None
        found = defer_sums(loop, reductions=False) if isinstance(self._choose(every[0]), str) else every
        return found and found[1]

    def _uncover(self, loop: Instruction) -> list[Instruction] | None:
        if loop.opcode != "while" or "form" in loop.attributes:
            return None
        original = loop
        reason = self._choose(loop)
        peeled = peel_first_trips(loop) if isinstance(reason, str) and not opaque_op(loop) else None
        if peeled and not isinstance(self._choose(peeled[1]), str):
            first = peeled[0].replace(form=f"its first trips run in turn, while {reason}")
            loop = peeled[1].replace(ops.results(first))
        choice = self._choose(loop)
        unrolled = (
            unroll_inner_loops(loop, choice[0]) if not isinstance(choice, str) and choice[1].most_fields else None
        )
        if unrolled and not isinstance(self._choose(unrolled), str):
            loop = unrolled
        return None if loop is original else ops.results(loop)

    def _regions(self, outer: Computation) -> list[Region]:
        """Only the latest region grows, so no two wait for each other."""
        regions: list[Region] = []
        for op in outer.instructions:
            if op.opcode == "while" and "form" not in op.attributes and not isinstance(choice := self._choose(op), str):
                alike = regions and regions[-1].tiling.most_fields == choice[1].most_fields
                if alike and (split := regions[-1].split_for(op)):
                    regions[-1].add_loop(op, split)
                    regions[-1].tiling = min(
                        regions[-1].tiling, replace(choice[1], extent=split.extent), key=lambda t: t.tile
                    )
                else:
                    regions.append(Region(outer, choice[1]))
                    regions[-1].add_loop(op, choice[0])
            elif regions:
                regions[-1].offer(op)
        taken = {value for region in regions for value in region.axes}
        for region in regions:
            region.take_producers(taken)
            taken.update(region.axes)
        return regions

    def _descend(self, op: Instruction, parallel: bool) -> Instruction | list[Instruction] | None:
        if not callees(op) or "form" in op.attributes:
            return None
        if op.opcode == "case":
            return op.replace(**map_computations(op.attributes, lambda inner: self.form(inner, parallel)))
        if parallel and not opaque_op(op) and (spread := with_parallel_trips(op, self.config, self.policy.spreads)):
            form = f"its {spread['parallel'].total} trips are independent, and run in parallel"
            body = self.form(spread["body"], False) if self.policy.nests else spread["body"]
            return ops.results(spread.replace(body=body, form=form))[1:]
        loop, reason = op, self._choose(op)
        form = f"its trips run in turn: {reason}" if isinstance(reason, str) else "it computes what all tiles share"
        if isinstance(reason, str) and not opaque_op(op):
            loop, form = self.policy.coupled(op, form, parallel)
            self.has_dead_carries |= loop is not op
        loop = loop.replace(**map_computations(loop.attributes, lambda inner: self.form(inner, parallel)), form=form)
        return loop if loop.shapes == op.shapes else ops.results(loop)[: len(op.shapes)]


def _named(op: Instruction) -> str:
    return f"the {op.opcode}{f' at {op.source}' if str(op.source) else ''}"


def _outermost_first(split: Split) -> tuple[int, int]:
    """The axis that the most data has, and of those the one whose tiles are the most contiguous."""
    tiled = [(value, axis) for value, axis in split.axes.items() if axis is not None and value.kind == "elementwise"]
    return -sum(value.shape.size for value, _ in tiled), sum(axis for _, axis in tiled)
