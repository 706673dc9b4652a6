"""The overlap model: a loop's time from its computation, its transfers, and how far the two run side by side.

Left to the hardware, each stage of a tile takes the longer of its own computation and its own transfers, and waits
at the start of each short row. Fetched a tile ahead, the whole tile takes the longer of all its computation and all
its transfers. Staging in scratch adds a copy to that. All figures are in cycles, fitted on Zen 3.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from emitters.cpu.passes.virtual_threads import distribute
from emitters.ir.target import Config, Target
from emitters.ir.windows import Transfers, Window
from emitters.values.builder.memory import CACHE_LINE

_PAGE = 4096
_SHORT_ROW_BYTES = 512
_PREFETCH_CYCLES = 0.4  # for each line
_COPY_CYCLES = 5  # for each line that is staged
_HIDDEN_WAIT = 0.65  # the part of a row's wait that a prefetch hides
_CONTENTION = 0.1  # the part of the shorter of computation and transfer that still adds to the longer
_BURSTS = 1.15  # transfers are this much slower in stages that come and go than as a steady stream
_SPREAD_ROWS = 0.1  # of a row's wait, where the stride spreads the rows over the cache's sets
_FORK_JOIN_CYCLES = 2500
_MOST_L3_BYTES = 32 << 20  # a larger cache is shared with many other cores


class Level(NamedTuple):
    """Where a kernel's arrays live."""

    bytes_per_cycle: float  # for one core
    cores: int  # that use up the bandwidth of the whole level; an estimate
    row_wait: float  # at the start of a row that is too short for the hardware to prefetch


L2 = Level(32, 256, 0)
L3 = Level(12.5, 16, 24)
MEMORY = Level(3.7, 6, 130)


def level_of(footprint: int, target: Target) -> Level:
    if footprint <= 2 * target.l2_bytes:
        return L2
    return L3 if footprint <= 0.8 * min(target.l3_bytes, _MOST_L3_BYTES) else MEMORY


class Phase(NamedTuple):
    """One stage over all tiles: its cycles with everything in the L1 cache, and the bytes that it moves."""

    compute: float
    traffic: float


@dataclass(frozen=True)
class TileLoop:
    phases: Sequence[Phase]
    tiles: int
    windows: Sequence[Window]
    level: Level
    bytes_per_cycle: float = 0  # for one core, where it has been measured

    def cycles(self, transfers: Transfers | None, config: Config) -> float:
        """From the start of the loop to its end, on as many threads as it gets."""
        compute, traffic = (sum(figures) for figures in zip(*self.phases, strict=True))
        estimate = max(compute, traffic / L3.bytes_per_cycle) / self.tiles
        distribution = distribute(self.tiles, int(estimate), False, config)
        threads = distribution.threads if distribution else 1
        rate = (self.bytes_per_cycle or self.level.bytes_per_cycle) * min(1, self.level.cores / threads)
        ahead = [w for w in transfers.windows if self.stays(w, config.target)] if transfers else []
        waits = sum(self._waits(w) * (1 - _HIDDEN_WAIT * (w in ahead)) for w in self.windows)
        if transfers is None:
            rate /= _BURSTS if len(self.phases) > 1 else 1
            busy = sum(_side_by_side(phase.compute, phase.traffic / rate) for phase in self.phases)
        else:
            lines = self.tiles * transfers.bytes / CACHE_LINE
            busy = _side_by_side(compute, traffic / rate) + lines * _PREFETCH_CYCLES
            busy += lines * _COPY_CYCLES * transfers.staged
            if distribution:  # nothing is computed while the first tile of a chunk arrives
                busy += min(compute, traffic / rate) * distribution.chunks / self.tiles * transfers.staged
        return (busy + waits) / threads + _FORK_JOIN_CYCLES * (threads > 1)

    def stays(self, window: Window, target: Target) -> bool:
        """Whether prefetched rows are still nearer when they are needed. A stride of 2^n crowds them into few sets."""
        stride = window.stride * window.shape.dtype.bytes
        return self.level is MEMORY or window.rows.length * (stride & -stride) <= target.l2_bytes

    def _waits(self, window: Window) -> float:
        if not is_scattered(window):
            return 0
        crowded = self.level is MEMORY or window.stride * window.shape.dtype.bytes % (_PAGE // 4) == 0
        return self.tiles * window.rows.length * self.level.row_wait * (1 if crowded else _SPREAD_ROWS)


def is_scattered(window: Window) -> bool:
    """Whether its rows end before the hardware has learnt to prefetch them."""
    return window.rows.length > 2 and window.run_bytes <= _SHORT_ROW_BYTES


def _side_by_side(compute: float, transfer: float) -> float:
    return max(compute, transfer) + _CONTENTION * min(compute, transfer)
