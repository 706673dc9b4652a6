"""Choosing how the tiles of a planned kernel reach the core: by the variant, a tuning record or the overlap model."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from emitters.cpu.chain import Chain
from emitters.cpu.nest.nest import Nest
from emitters.cpu.overlap.tiles import chain_accesses, nest_accesses, with_tiles
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan
from emitters.ir.target import Config, Overlap
from emitters.ir.windows import Access, Transfers, find_windows
from emitters.model import overlap as model
from emitters.model.overlap import Phase, TileLoop

_STACK_BYTES = 448 << 10  # for all of a kernel's scratch
_ISSUE = 0.75  # a nest's estimate allows two instructions a cycle, and Zen 3 manages nearly three
_LEAST_GAIN = 1.04  # a smaller predicted gain is within the model's error
# Outside these bounds the model promises too much: kernels of real programs ran 5% to 30% slower on Zen 3.
_LEAST_RUN_BYTES = 256
_LEAST_CACHES = 4  # L2 caches' worth of bytes that are fetched ahead
_LEAST_COVER = 0.3  # their share of the kernel's traffic
_LEAST_TILES = 3  # where overlap is asked for, even a small kernel is cut into these


def with_tile_size(fusion: Fusion, config: Config) -> Config:
    """A chain whose next tile is on its way takes half of the L1 cache for each."""
    if len(fusion.stages) == 1 or config.tuning.tile_bytes or config.overlap == Overlap.NONE:
        return config
    if config.overlap is None and not _streams_rows(fusion, config):
        return config
    return config.tuned(replace(config.tuning, tile_bytes=config.target.l1_bytes // 2))


def schedule_overlap(plan: KernelPlan, config: Config) -> KernelPlan:
    overlap, fusion, schedule = config.overlap, plan.fusion, plan.schedule
    if overlap == Overlap.NONE or (overlap is None and not _may_gain(fusion, config)):
        return plan
    room = _STACK_BYTES - plan.scratch_bytes
    if isinstance(schedule, Chain):
        transfers = _choose(chain_loop(schedule, fusion, config), room, config)
        scratch = plan.scratch_bytes + (transfers.scratch_bytes if transfers else 0)
        return replace(plan, schedule=replace(schedule, transfers=transfers), scratch_bytes=scratch)
    if type(schedule) is not tuple or not any(isinstance(part, Nest) for part in schedule):
        return plan
    room //= len(schedule)
    parts = tuple(_scheduled(p, fusion, room, config) if isinstance(p, Nest) and p.axes else p for p in schedule)
    work = next((new.work for old, new in zip(schedule, parts, strict=True) if old.work == plan.work), plan.work)
    scratch = sum(part.transfers.scratch_bytes for part in parts if isinstance(part, Nest) and part.transfers)
    return replace(plan, schedule=parts, work=work, scratch_bytes=plan.scratch_bytes + scratch)


def nest_loop(nest: Nest, fusion: Fusion, config: Config) -> TileLoop:
    accesses = nest_accesses(nest, fusion)
    phase = Phase(_ISSUE * nest.compute_cycles, _traffic(accesses))
    return TileLoop([phase], nest.groups, find_windows(accesses), model.level_of(int(phase.traffic), config.target))


def chain_loop(chain: Chain, fusion: Fusion, config: Config) -> TileLoop:
    """An input comes from afar for the first stage that reads it, and is in the cache for the rest."""
    tiles, phases = math.prod(chain.counts), []
    afar = {*fusion.inputs, *fusion.outputs}
    for stage, tile in zip(fusion.stages, chain.tiles, strict=True):
        moved = afar.intersection((*stage.inputs, *stage.results))
        afar -= moved
        phases.append(Phase(_ISSUE * tiles * tile.nest.compute_cycles, sum(value.shape.bytes for value in moved)))
    return TileLoop(phases, tiles, find_windows(chain_accesses(chain, fusion)), _level(fusion, config))


def _level(fusion: Fusion, config: Config) -> model.Level:
    return model.level_of(sum(value.shape.bytes for value in (*fusion.inputs, *fusion.outputs)), config.target)


def _streams_rows(fusion: Fusion, config: Config) -> bool:
    """Whether large arrays pass through reductions of their rows. Other chains need wide tiles, to share loads."""
    folds = [op for op in fusion.instructions if op.kind == "reduction"]
    largest = max((value.shape.size for value in fusion.inputs), default=0)
    return bool(folds and not fusion.layouts) and all(
        op.opcode == "reduce"
        and tuple(op["dimensions"]) == (op.operands[0].shape.rank - 1,)
        and op.operands[0].shape.size <= largest
        and op.operands[0].shape.bytes >= _LEAST_CACHES * config.target.l2_bytes
        for op in folds
    )


def _may_gain(fusion: Fusion, config: Config) -> bool:
    """Spares most kernels the analysis. The hardware keeps up with one stage that streams through its arrays."""
    if _level(fusion, config) is model.L2:
        return False
    streams = all(op.kind == "elementwise" or op.opcode in ("broadcast", "constant") for op in fusion.instructions)
    return len(fusion.stages) > 1 or bool(fusion.layouts) or not streams


def _traffic(accesses: Sequence[Access]) -> int:
    touched = {
        a.array: min(a.shape.size, math.prod(a.spans[v].size for v in a.offset.variables)) * a.shape.dtype.bytes
        for a in accesses
    }
    counts = {array: sum(a.array is array for a in accesses) for array in touched}
    return sum(min(array.shape.bytes, each * counts[array]) for array, each in touched.items())


def _scheduled(nest: Nest, fusion: Fusion, room: int, config: Config) -> Nest:
    plain = nest_loop(nest, fusion, config)
    wanted = int(plain.phases[0].traffic) // (config.tuning.tile_bytes or config.target.l1_bytes)
    tiled = with_tiles(nest, max(wanted, _LEAST_TILES))
    loop = plain if tiled == nest else nest_loop(tiled, fusion, config)
    transfers = _choose(loop, room, config)
    return replace(tiled, transfers=transfers) if transfers else nest


def _choose(loop: TileLoop, room: int, config: Config) -> Transfers | None:
    if (overlap := config.overlap) is not None:
        return next(_candidates(loop, [overlap], room, config), None)
    long = [window for window in loop.windows if window.run_bytes >= _LEAST_RUN_BYTES]
    least = max(_LEAST_CACHES * config.target.l2_bytes, _LEAST_COVER * sum(phase.traffic for phase in loop.phases))
    candidates = [
        transfers
        for transfers in _candidates(replace(loop, windows=long), [Overlap.CACHED, Overlap.STAGED], room, config)
        if transfers.tiles * transfers.bytes >= least and 4 * transfers.bytes <= config.target.l2_bytes
    ]
    best = min(candidates, key=lambda transfers: loop.cycles(transfers, config), default=None)
    return best if best and loop.cycles(best, config) * _LEAST_GAIN < loop.cycles(None, config) else None


def _candidates(loop: TileLoop, kinds: Sequence[Overlap], room: int, config: Config) -> Iterator[Transfers]:
    """For each kind, as many of the windows as there is room for."""
    for kind in kinds:
        staged = kind == Overlap.STAGED
        if staged:
            windows = [window for window in loop.windows if window.exact]
        else:  # a store to a line in the L3 cache does not hold the core up, so its prefetch gains nothing
            windows = [w for w in loop.windows if not w.written or loop.level is model.MEMORY or model.is_scattered(w)]
            windows = [window for window in windows if loop.stays(window, config.target)]
        windows.sort(key=lambda window: window.bytes)
        while windows:
            transfers = Transfers(loop.tiles, tuple(windows), staged)
            if transfers.scratch_bytes <= room and 2 * transfers.bytes <= config.target.l2_bytes:
                yield transfers
                break
            windows.pop()
