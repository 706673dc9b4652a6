"""Choosing how the tiles of a loop over work groups reach the core: by the variant, a tuning record or the model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from emitters.cpu.nest.nest import Nest
from emitters.ir.backend import Backend
from emitters.ir.fusion import Fusion
from emitters.ir.plan import scratch_bytes
from emitters.ir.schedule import Fetch, Loop, Schedule, grid_of
from emitters.ir.target import Overlap, Target
from emitters.ir.windows import Transfers
from emitters.model.machines import machine_of
from emitters.model.overlap import TileLoop, is_scattered
from indexing.expr import of_atom
from indexing.reads import linearize

_MOST_SCRATCH_BYTES = 448 << 10  # of a work group, so that it stays in the L2 cache
_LEAST_GAIN = 1.04  # a smaller predicted gain is within the model's error
# Outside these bounds the model promises too much: kernels of real programs ran 5% to 30% slower on Zen 3.
_LEAST_RUN_BYTES = 256
_LEAST_CACHES = 4  # L2 caches' worth of bytes that are fetched ahead
_LEAST_COVER = 0.3  # their share of the kernel's traffic
_LEAST_TILES = 3  # where overlap is asked for, even a small kernel is cut into these


def with_tile_size(fusion: Fusion, backend: Backend) -> Backend:
    """A chain whose next tile is on its way takes half of the L1 cache for each."""
    target = backend.config.target
    if backend.tuning.tile_bytes or backend.overlap == Overlap.NONE:
        return backend
    if backend.overlap is None and not _streams_rows(fusion, target):
        return backend
    return replace(backend, tuning=replace(backend.tuning, tile_bytes=target.l1_bytes // 2))


def overlapped_nest(nest: Nest, fusion: Fusion, backend: Backend) -> Schedule:
    """The nest's groups are made smaller first, so that each is a tile that fits the cache."""
    plain, target = nest.in_groups(), backend.config.target
    if not nest.axes or not _may_gain(fusion, backend):
        return plain
    traffic = TileLoop.of(_only_loop(plain), fusion, target).traffic
    wanted = int(traffic) // (backend.tuning.tile_bytes or target.l1_bytes)
    return overlapped(nest.with_groups(max(wanted, _LEAST_TILES)).in_groups(), fusion, backend) or plain


def overlapped(schedule: Schedule, fusion: Fusion, backend: Backend) -> Schedule | None:
    """A loop over work groups with its body in a `Fetch`, if that is asked for or pays."""
    if not _may_gain(fusion, backend):
        return None
    grid = grid_of(_only_loop(schedule))
    loop = TileLoop.of(grid[0], fusion, backend.config.target)
    if not (transfers := _choose(loop, _MOST_SCRATCH_BYTES - scratch_bytes(schedule), backend)):
        return None
    tile = linearize([of_atom(each.variable) for each in grid], [each.count for each in grid])
    body: Schedule = (Fetch(transfers, tile, grid[-1].body),)
    for each in reversed(grid):
        body = (replace(each, body=body),)
    return body


def _only_loop(schedule: Schedule) -> Loop:
    (groups,) = schedule
    assert isinstance(groups, Loop)
    return groups


def _streams_rows(fusion: Fusion, target: Target) -> bool:
    """Whether large arrays pass through reductions of their rows. Other chains need wide tiles, to share loads."""
    folds = [op for op in fusion.instructions if op.kind == "reduction"]
    largest = max((value.shape.size for value in fusion.inputs), default=0)
    return bool(folds and not fusion.layouts) and all(
        op.opcode == "reduce"
        and tuple(op["dimensions"]) == (op.operands[0].shape.rank - 1,)
        and op.operands[0].shape.size <= largest
        and op.operands[0].shape.bytes >= _LEAST_CACHES * target.l2_bytes
        for op in folds
    )


def _may_gain(fusion: Fusion, backend: Backend) -> bool:
    """Spares most kernels the analysis. The hardware keeps up with one stage that streams through its arrays."""
    if backend.overlap is not None:
        return backend.overlap != Overlap.NONE
    target, footprint = backend.config.target, sum(value.shape.bytes for value in (*fusion.inputs, *fusion.outputs))
    if (machine := machine_of(target)).level_of(footprint, target) is machine.l2:
        return False
    streams = all(op.kind == "elementwise" or op.opcode in ("broadcast", "constant") for op in fusion.instructions)
    return len(fusion.stages) > 1 or bool(fusion.layouts) or not streams


def _choose(loop: TileLoop, room: int, backend: Backend) -> Transfers | None:
    config, target = backend.config, backend.config.target
    if backend.overlap is not None:
        return next(_candidates(loop, [backend.overlap], room, target), None)
    long = [window for window in loop.windows if window.run_bytes >= _LEAST_RUN_BYTES]
    least = max(_LEAST_CACHES * target.l2_bytes, _LEAST_COVER * loop.traffic)
    candidates = [
        transfers
        for transfers in _candidates(replace(loop, windows=long), [Overlap.CACHED, Overlap.STAGED], room, target)
        if transfers.tiles * transfers.bytes >= least and 4 * transfers.bytes <= target.l2_bytes
    ]
    best = min(candidates, key=lambda transfers: loop.cycles(transfers, config), default=None)
    return best if best and loop.cycles(best, config) * _LEAST_GAIN < loop.cycles(None, config) else None


def _candidates(loop: TileLoop, kinds: Sequence[Overlap], room: int, target: Target) -> Iterator[Transfers]:
    """For each kind, as many of the windows as there is room for."""
    for kind in kinds:
        staged = kind == Overlap.STAGED
        if staged:
            windows = [window for window in loop.windows if window.exact]
        else:  # a store to a line in the L3 cache does not hold the core up, so its prefetch gains nothing
            windows = [w for w in loop.windows if not w.written or loop.from_memory or is_scattered(w)]
            windows = [window for window in windows if loop.stays(window, target)]
        windows.sort(key=lambda window: window.bytes)
        while windows:
            transfers = Transfers(loop.tiles, tuple(windows), staged)
            if transfers.scratch_bytes <= room and 2 * transfers.bytes <= target.l2_bytes:
                yield transfers
                break
            windows.pop()
