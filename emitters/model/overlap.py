"""A loop over work groups: its time from its computation, its transfers, and how far the two run side by side.

Left to the hardware, each stage of a tile takes the longer of its own computation and its own transfers, and waits
at the start of each short row. Fetched a tile ahead, the whole tile takes the longer of all its computation and all
its transfers. Staging in scratch adds a copy to that.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

from emitters.ir.footprint import group_accesses
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan
from emitters.ir.schedule import Fetch, Loop, forks, grid_of, group_count
from emitters.ir.statement import Statement
from emitters.ir.target import CACHE_LINE, Config, Target
from emitters.ir.windows import TileAccess, Transfers, Window, find_windows
from emitters.model import costs
from emitters.model.costs import Phase
from emitters.model.machines import Level, machine_of
from emitters.model.threads import distribute
from hlo.frozen import frozen
from hlo.ir import post_order
from indexing.expr import RuntimeValue

_PAGE = 4096
_SHORT_ROW_BYTES = 512
_SPREAD_ROWS = 0.1  # of a row's wait, where the stride spreads the rows over the cache's sets


@frozen
class TileLoop:
    phases: Sequence[Phase]
    tiles: int
    windows: Sequence[Window]
    level: Level

    @staticmethod
    def of(groups: Loop, fusion: Fusion, target: Target) -> TileLoop:
        """An array comes from afar for the first statement that touches it, and is in the cache for the rest."""
        accesses, moved, phases = group_accesses(groups, fusion), set[object](), []
        whole = sum(value.shape.bytes for value in (*fusion.inputs, *fusion.outputs))
        estimates = costs.phases((groups,), target)
        for key, (compute, _) in estimates.items():
            if isinstance(key, Statement):
                phases.append(Phase(compute, _traffic([each for each in accesses[key] if each.array not in moved])))
                moved.update(each.array for each in accesses[key])
            else:
                phases.append(Phase(compute, whole * compute / (sum(p.compute for p in estimates.values()) or 1)))
        windows = find_windows(access for own in accesses.values() for access in own)
        windows = [window for window in windows if not _waits_for_a_stage(window, fusion)]
        level = machine_of(target).level_of(sum(phase.traffic for phase in phases), target)
        return TileLoop(phases, group_count(groups), windows, level)

    @property
    def traffic(self) -> float:
        return sum(phase.traffic for phase in self.phases)

    def cycles(self, transfers: Transfers | None, config: Config) -> float:
        """From the start of the loop to its end, on as many threads as it gets."""
        machine, compute, traffic = machine_of(config.target), sum(p.compute for p in self.phases), self.traffic

        def side_by_side(compute: float, transfer: float) -> float:
            return max(compute, transfer) + machine.contention * min(compute, transfer)

        estimate = max(compute, traffic / machine.streamed_bytes) / self.tiles
        distribution = distribute(self.tiles, int(estimate), False, config)
        threads = distribution.threads if distribution else 1
        rate = self.level.bytes_per_cycle * min(1, self.level.cores / threads)
        ahead = [w for w in transfers.windows if self.stays(w, config.target)] if transfers else []
        waits = sum(self._waits(w) * (1 - machine.hidden_wait * (w in ahead)) for w in self.windows)
        if transfers is None:
            rate /= machine.bursts if len(self.phases) > 1 else 1
            busy = sum(side_by_side(phase.compute, phase.traffic / rate) for phase in self.phases)
        else:
            lines = self.tiles * transfers.bytes / CACHE_LINE
            busy = side_by_side(compute + lines * machine.prefetch_issue, traffic / rate)
            busy += lines * (machine.prefetch_cycles + machine.copy_cycles * transfers.staged)
            if distribution:  # nothing is computed while the first tile of a chunk arrives
                busy += min(compute, traffic / rate) * distribution.chunks / self.tiles * transfers.staged
        return (busy + waits) / threads + machine.fork_cycles(threads)

    @property
    def from_memory(self) -> bool:
        return self.level.name == "memory"

    def stays(self, window: Window, target: Target) -> bool:
        """Whether prefetched rows are still nearer when they are needed. A stride of 2^n crowds them into few sets."""
        stride = window.stride * window.shape.dtype.bytes
        return self.from_memory or window.rows.length * (stride & -stride) <= target.l2_bytes

    def _waits(self, window: Window) -> float:
        if not is_scattered(window):
            return 0
        crowded = self.from_memory or window.stride * window.shape.dtype.bytes % (_PAGE // 4) == 0
        return self.tiles * window.rows.length * self.level.row_wait * (1 if crowded else _SPREAD_ROWS)


def is_scattered(window: Window) -> bool:
    """Whether its rows end before the hardware has learnt to prefetch them."""
    return window.rows.length > 2 and window.run_bytes <= _SHORT_ROW_BYTES


def _traffic(accesses: Sequence[TileAccess]) -> int:
    touched = {a.array: min(a.shape.size, math.prod(a.spans[v].size for v in a.offset.variables)) for a in accesses}
    counts = {array: sum(a.array is array for a in accesses) for array in touched}
    return sum(min(array.shape.size, each * counts[array]) * array.dtype.bytes for array, each in touched.items())


def predicted_cycles(
    plan: KernelPlan, config: Config, inlined: bool = False, bandwidth: Callable[[int], float] | None = None
) -> float:
    """For a whole kernel. `bandwidth` gives one core's measured bytes a cycle over a working set, for the table's."""
    config = config if plan.tuning.variant is None else replace(config, variant=plan.tuning.variant)
    total = 0.0 if inlined else machine_of(config.target).call_cycles
    for groups in forks(plan.schedule):
        loop, first = TileLoop.of(groups, plan.fusion, config.target), grid_of(groups)[-1].body[0]
        if bandwidth:
            loop = replace(loop, level=loop.level._replace(bytes_per_cycle=bandwidth(int(loop.traffic))))
        total += loop.cycles(first.transfers if isinstance(first, Fetch) else None, config)
    return total


def _waits_for_a_stage(window: Window, fusion: Fusion) -> bool:
    """Whether the kernel itself computes where the window starts, which is after the tile would be fetched."""
    starts = [atom.source for atom in window.first.atoms() if isinstance(atom, RuntimeValue)]
    return any(value in fusion.results for value in post_order(starts, set(fusion.inputs)))
