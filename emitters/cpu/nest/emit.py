"""Emitting a nest's loops, and at their centre its loads, arithmetic and stores."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import AbstractContextManager

from emitters.cpu.nest.nest import Axis, Nest
from emitters.cpu.nest.point import Step, lane_point
from emitters.cpu.nest.reduce import reduce_writes
from emitters.cpu.overlap.staging import transferring
from emitters.values.buffer import Buffer
from emitters.values.builder import Value
from emitters.values.kernel import KernelBuilder
from hlo.ir import Instruction
from indexing.expr import Expr, Index, Variable, constant, substitute
from indexing.reads import delinearize

_EDGE_SHARE = 8  # a piece with less than one in this many of its loop's steps is an edge, and is not cut further


def emit_nest(
    kernel: KernelBuilder,
    nest: Nest,
    buffers: Mapping[Instruction, Buffer],
    outer: Mapping[Variable, Expr] | None = None,
) -> None:
    """Write the nest's targets to `buffers`. Inside a work group of the caller's, `outer` binds its variables."""
    groups: AbstractContextManager[Expr]
    groups = (
        kernel.work_groups(nest.groups, nest.cycles / nest.groups) if outer is None else kernel.loop(0, nest.groups)
    )
    with groups as group, transferring(kernel, nest.transfers, group, buffers) as buffers:
        blocks = delinearize(group, [axis.blocks for axis in nest.axes])
        loops = [
            (axis, block)
            for axis, block in zip(nest.axes, blocks, strict=True)
            if not axis.reduced and not axis.unrolled
        ]
        _Emitter(kernel, nest, buffers, outer or {}, loops).descend({}, cut=True)


class _Emitter:
    def __init__(
        self,
        kernel: KernelBuilder,
        nest: Nest,
        buffers: Mapping[Instruction, Buffer],
        outer: Mapping[Variable, Expr],
        loops: list[tuple[Axis, Expr]],
    ) -> None:
        self.kernel, self.nest, self.buffers, self.outer, self.loops = kernel, nest, buffers, outer, loops

    def descend(self, steps: dict[Variable, Step], cut: bool) -> None:
        if len(steps) == len(self.loops):
            self._body(steps, cut)
            return
        axis, block = self.loops[len(steps)]
        pieces, span = axis.pieces(cut), axis.block or axis.steps
        longest = max(len(piece) for piece, _ in pieces)
        for piece, lanes in pieces:
            inner_cut = cut and (len(piece) * _EDGE_SHARE > longest or not axis.cuts)
            unroll = axis.llvm_unroll if len(piece) == longest else 1
            if axis.blocks > 1 and len(pieces) == 1 and axis.steps % span == 0:
                with self.kernel.loop(0, span, unroll=unroll) as k:
                    self.descend({**steps, axis.variable: Step((block * span + k) * axis.tile, lanes)}, inner_cut)
            else:
                with self.kernel.loop(block * span, block * span + span, piece, unroll) as k:
                    self.descend({**steps, axis.variable: Step(k * axis.tile, lanes)}, inner_cut)

    def _body(self, steps: dict[Variable, Step], cut: bool) -> None:
        """All loads come before all stores, so an output may share an input's buffer."""
        kernel, nest = self.kernel, self.nest
        unrolled = [axis for axis in nest.axes if axis.unrolled]
        copies = [
            {**steps, **{axis.variable: Step(constant(k), 1) for axis, k in zip(unrolled, ks, strict=True)}}
            for ks in itertools.product(*(range(axis.size) for axis in unrolled))
        ]
        reduced = iter(reduce_writes(kernel, nest, copies, self.outer, cut))
        stores: dict[Instruction, list[tuple[Index, Value]]] = {}
        for copy in copies:
            point = lane_point(nest.axes, copy, self.outer)
            for write in nest.writes:
                values = (
                    [kernel.value(write.value, substitute(write.index, point))]
                    if write.ranges is None
                    else next(reduced)
                )
                for target in write.targets:
                    value = values[target["index"] if len(values) > 1 else 0]
                    stores.setdefault(target, []).append((substitute(write.at, point), value))
        for target, items in stores.items():
            self.buffers[target].store_all(items)
