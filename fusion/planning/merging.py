"""Merging stages into fusions: first into shared loops, then into shared tiles, and epilogues onto their heroes."""

from __future__ import annotations

import math
from collections.abc import Container, Iterator

from emitters.ir.backend import Backend
from emitters.ir.fusion import Stage
from emitters.ir.hero import is_wide_concatenate, stage_hero
from emitters.ir.reductions import fold_length, folds
from emitters.ir.statement import SINGLE_VECTOR, stage_loads
from emitters.ir.tile_axes import TileAxis, joined_axes, own_axes
from fusion.planning.graph import Graph, Node
from fusion.planning.heroes import has_own_emitter, takes_epilogue
from hlo.ir import Instruction, post_order
from indexing.reads import identity_index, linearize, range_sizes

_MOST_STREAMS = 24  # arrays that one loop over large arrays reads and writes
_MOST_SIBLINGS = 8  # earlier readers of an array that a stage tries to share a loop with
_MOST_INSTRUCTIONS = 600
_MOST_STAGES = 12


def is_view(stage: Stage) -> bool:
    """Whether a stage would only copy its input's bytes."""
    return len(stage.results) == len(stage.inputs) == 1 and all(op.opcode == "reshape" for op in stage.instructions)


def share_loops(graph: Graph, roots: Container[Instruction]) -> None:
    """Join producers and siblings that walk the same space into one stage with several results."""
    for node in list(graph.nodes):
        if not _is_plain(node):
            continue
        for other in list(_neighbours(graph, node)):
            if (
                other in graph.nodes
                and _is_plain(other)
                and _same_loops(other.stages[0], node.stages[0])
                and graph.can_merge(other, node)
            ):
                a, b = other.stages[0], node.stages[0]
                results = [
                    r for r in (*a.results, *b.results)
                    if r in roots or any(reader not in (node, other) for reader in graph.readers.get(r, ()))
                ]  # fmt: skip
                inputs = {
                    value for value in (*a.inputs, *b.inputs) if value not in a.results and value not in b.results
                }
                needed = tuple(op for op in post_order(results, inputs) if op in inputs)
                graph.merge(node, other, [Stage(tuple(results), needed)])


def attach_epilogues(graph: Graph, roots: Container[Instruction]) -> None:
    """Give an elementwise stage to the hero that it reads index for index, if nothing else needs the hero's result."""
    for node in list(graph.nodes):
        if not _is_plain(node) or folds(node.stages[0].hero):
            continue
        (stage,) = node.stages
        for value in stage.inputs:
            other = graph.maker.get(value)
            only = (
                other is not None and len(other.stages) == 1 and value not in roots and len(graph.readers[value]) == 1
            )
            if (
                other
                and only
                and takes_epilogue(value)
                and _reads_in_step(stage, value)
                and graph.can_merge(other, node)
            ):
                graph.merge(node, other, [other.stages[0], stage])
                break


def share_tiles(graph: Graph, backend: Backend) -> None:
    """Join producers and consumers whose tiles line up, so that the values between them stay in the cache."""
    axes: dict[Node, list[TileAxis]] = {
        node: own_axes(node.stages[0]) for node in graph.schedule(()) if _is_plain(node)
    }
    for node in list(axes):
        for other in [
            graph.maker[value] for value in sorted(node.reads, key=lambda v: -v.shape.bytes) if value in graph.maker
        ]:
            if other is node or other not in graph.nodes or other not in axes or not graph.can_merge(other, node):
                continue
            stages = [*other.stages, *node.stages]
            if len(stages) > _MOST_STAGES or sum(len(stage.instructions) for stage in stages) > _MOST_INSTRUCTIONS:
                continue
            links = [(a, r, b) for a in other.stages for b in node.stages for r in a.results if r in b.inputs]
            joined = joined_axes(axes[other], axes[node], links)
            if backend.chain_pays(stages, joined):
                graph.merge(node, other, stages)
                axes[node] = joined


def is_plain_stage(stage: Stage) -> bool:
    """Whether a loop nest computes the stage in full."""
    special = has_own_emitter(stage.hero) or stage.hero.opcode == "dynamic_update_slice" or is_view(stage)
    return not special and stage.hero.shape.size > 0 and not any(map(is_wide_concatenate, stage.instructions))


def _is_plain(node: Node) -> bool:
    return len(node.stages) == 1 and is_plain_stage(node.stages[0])


def _neighbours(graph: Graph, node: Node) -> Iterator[Node]:
    """The producers of a stage, and the latest other readers of the arrays that it reads in full."""
    hero = node.stages[0].hero
    found = [graph.maker[value] for value in node.reads if value in graph.maker]
    for value in node.reads:
        if 2 * value.shape.size >= hero.shape.size * (fold_length(hero) if folds(hero) else 1):
            found += [other for other in graph.readers[value] if other.number < node.number][-_MOST_SIBLINGS:]
    return iter(dict.fromkeys(found))


def _same_loops(a: Stage, b: Stage) -> bool:
    if a.hero.dims != b.hero.dims or folds(a.hero) != folds(b.hero):
        return False
    if len(a.instructions) + len(b.instructions) > _MOST_INSTRUCTIONS:
        return False
    linked = [(r, y) for x, y in ((a, b), (b, a)) for r in x.results if r in y.inputs]
    if folds(a.hero):
        alike = a.hero.opcode == b.hero.opcode == "reduce" and a.hero["dimensions"] == b.hero["dimensions"]
        return (
            alike and range_sizes(a.hero) == range_sizes(b.hero) and not linked and len(a.results) + len(b.results) <= 4
        )
    if a.hero.shape.size > SINGLE_VECTOR:
        streams = {value for stage in (a, b) for value in (*stage.inputs, *stage.results) if value.shape.size > 1}
        if len(streams) > _MOST_STREAMS or any(
            stage_hero(stage).opcode in ("concatenate", "transpose") for stage in (a, b)
        ):
            return False
    return all(_reads_in_step(consumer, value) and value.dims == consumer.hero.dims for value, consumer in linked)


def _reads_in_step(stage: Stage, value: Instruction) -> bool:
    """Whether each point of a stage reads just the element of `value` that has its own row-major position."""
    dims = stage.hero.dims
    position = linearize(identity_index(dims), dims)
    same = (linearize(index, value.dims) is position for array, index in stage_loads(stage) if array is value)
    return value.shape.size == math.prod(dims) and all(same)
