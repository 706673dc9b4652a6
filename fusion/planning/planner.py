"""From an optimised module to ordered steps: partition, merge, order, and classify each fusion."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

from emitters.dispatch import Classifier, check_names
from emitters.heroes import dynamic_update_slice
from emitters.ir.fusion import Fusion, Stage
from emitters.ir.hero import find_hero
from emitters.ir.plan import KernelPlan
from fusion.planning import merging
from fusion.planning.backend import PlanningBackend
from fusion.planning.code_price import CodePrices
from fusion.planning.graph import Graph, Node
from fusion.planning.heroes import has_own_emitter, updated_operands
from fusion.planning.layouts import choose_layouts
from fusion.planning.partition import is_given, is_in_place, partition
from fusion.planning.steps import Block, Control, Launch, Step, View
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, Module, post_order

ITERATE = "iterate"  # under this name, the option `disable` leaves every loop as it is


class _Shared(NamedTuple):
    """What the computations of a module have in common."""

    prices: CodePrices
    classifier: Classifier


def plan_module(module: Module, backend: PlanningBackend) -> Block:
    check_names(backend, [ITERATE])
    has_loops = any(op.opcode in ("while", "case") for op in module.entry.instructions)
    entry = backend.form_loops(module.entry) if has_loops and ITERATE not in backend.config.disable else module.entry
    shared = _Shared(CodePrices(entry, backend.config.target), Classifier())
    return _plan_computation(entry, replace(backend, code_price=shared.prices.of(entry)), shared)


def _plan_computation(computation: Computation, backend: PlanningBackend, shared: _Shared) -> Block:
    computation = backend.prepare(computation)
    graph = _merged_graph(computation, backend)
    return Block(computation, tuple(_steps(graph.schedule(computation.roots), graph, computation, backend, shared)))


def _merged_graph(computation: Computation, backend: PlanningBackend, in_place: bool = True) -> Graph:
    updates = {op for op in computation.instructions if in_place and is_in_place(op)}
    stages = {stage.hero: stage for stage in partition(computation, updates)}
    nodes: dict[Instruction, Node] = {}
    for op in computation.instructions:
        if stage := stages.get(op):
            nodes[op] = Node(len(nodes), [stage], stage.inputs, stage.results)
        elif op.kind == "control" and op.opcode != "get_tuple_element":
            nodes[op] = Node(len(nodes), [], op.operands, [op] if len(op.shapes) == 1 else computation.users[op], op)
    graph, roots = Graph(list(nodes.values())), set(computation.roots)
    for first, second in pairwise(computation.effects):
        graph.order(nodes[first], nodes[second])
    for op, node in nodes.items():  # whoever reads the old value goes first, so that no copy is needed
        for target in updated_operands(op) if op in updates else ():
            for reader in graph.readers.get(target, ()):
                graph.order(reader, node)
    merging.share_loops(graph, roots)
    merging.attach_epilogues(graph, roots)
    if "tiled" not in backend.config.disable and backend.repeats == 1:  # in the tile of a loop, all is in the cache
        merging.share_tiles(graph, backend)
    return graph


def _steps(
    nodes: Sequence[Node],
    graph: Graph,
    computation: Computation,
    backend: PlanningBackend,
    shared: _Shared,
    name: str = "",
) -> Iterator[Step]:
    roots = {*computation.roots, *computation.effects}
    layouts = choose_layouts(graph, roots) if backend.relays_records else {}
    # Loops are planned first: their kernels get the most effort, and so can serve equal fusions outside them.
    controls = {
        node: list(_control(node.control, list(node.defines), backend, shared)) for node in nodes if node.control
    }
    for node in nodes:
        if node in controls:
            yield from controls[node]
        elif _is_view(node):
            yield View(node.stages[0].results[0], node.stages[0].inputs[0])
        else:
            outputs = tuple(r for stage in node.stages for r in stage.results if r in roots or graph.readers.get(r))
            own = tuple((value, layouts[value]) for value in (*node.reads, *node.defines) if value in layouts)
            fusion = Fusion(name or outputs[0].name, tuple(node.stages), outputs, own)
            yield from _launches(fusion, backend, shared)


def _launches(fusion: Fusion, backend: PlanningBackend, shared: _Shared) -> Iterator[Launch]:
    """One kernel if an emitter takes all the stages, and otherwise one for each."""
    plan = shared.classifier.classify(fusion, backend)
    if isinstance(plan, KernelPlan):
        yield Launch(plan)
    elif len(fusion.stages) == 1 or fusion.layouts:
        raise UnsupportedError(plan.reason, find_hero(fusion))
    else:
        for stage in fusion.stages:
            yield from _launches(Fusion(stage.results[0].name, (stage,), stage.results), backend, shared)


def _is_view(node: Node) -> bool:
    return len(node.stages) == 1 and merging.is_view(node.stages[0])


def _control(op: Instruction, values: list[Instruction], backend: PlanningBackend, shared: _Shared) -> Iterator[Step]:
    by_index = {0: op} if len(op.shapes) == 1 else {value["index"]: value for value in reversed(values)}
    if op.opcode == "optimization_barrier":
        yield from (View(value, op.operands[index]) for index, value in by_index.items())
    elif op.opcode == "fusion":
        body = _copy(op["body"], op.operands)  # one body may serve several fusions, and a value is defined once
        body = backend.prepare_formed(body)
        yield from map(View, body.parameters, op.operands)
        yield from _formed(op.name, body, backend, shared)
        yield from (View(value, body.roots[index]) for index, value in by_index.items())
    else:
        called = (op["condition"], op["body"]) if op.opcode == "while" else op.computations()
        results = tuple(by_index.get(index) for index in range(len(op.shapes)))
        blocks = [_plan_computation(inner, _inside(op, inner, backend, shared.prices), shared) for inner in called]
        yield Control(op, results, backend.inside(op).finish_loop(blocks) if op.opcode == "while" else tuple(blocks))
    if len(op.shapes) > 1:
        yield from (View(value, by_index[value["index"]]) for value in values if by_index[value["index"]] is not value)


def _inside(op: Instruction, inner: Computation, backend: PlanningBackend, prices: CodePrices) -> PlanningBackend:
    inside, price = backend.inside(op), prices.inside(op, inner, backend.code_price / backend.repeats)
    return replace(inside, code_price=price * inside.repeats)


def _formed(name: str, body: Computation, backend: PlanningBackend, shared: _Shared) -> Iterator[Step]:
    """A fusion that arrives formed stays one kernel, unless it holds an op that needs a kernel to itself."""
    separate = not backend.groups_can_wait or any(
        has_own_emitter(op) or (op.kind == "control" and op.opcode != "get_tuple_element") for op in body.instructions
    )
    graph = _merged_graph(body, backend)
    nodes = graph.schedule(body.roots)
    if not separate and any(is_in_place(op) for op in body.instructions):
        stages = [stage for node in nodes if not _is_view(node) for stage in node.stages]
        if all(stage.hero.opcode == "dynamic_update_slice" for stage in stages):
            roots = tuple(dict.fromkeys(root for root in body.roots if root.opcode != "parameter"))
            whole = Fusion(
                name, tuple(Stage((root,), tuple(filter(is_given, post_order([root])))) for root in roots), roots
            )
            if isinstance(dynamic_update_slice.plan(whole, backend), KernelPlan):
                yield from _launches(whole, backend, shared)
                return
        graph = _merged_graph(body, backend, in_place=False)
        nodes = graph.schedule(body.roots)
    if separate or len(nodes) < 2:
        yield from _steps(nodes, graph, body, backend, shared, name)
    else:
        stages = [stage for node in nodes for stage in node.stages]
        outputs = tuple(result for stage in stages for result in stage.results if result in body.roots)
        yield from _launches(Fusion(name, tuple(stages), outputs), backend, shared)


def _copy(body: Computation, operands: Sequence[Instruction]) -> Computation:
    """The parameters take the names of `operands`."""
    new: dict[Instruction, Instruction] = {}
    for op in body.instructions:
        new[op] = op.replace(new[operand] for operand in op.operands)
    for parameter, operand in zip(body.parameters, operands, strict=True):
        new[parameter].name = operand.name
    return Computation(
        body.name, *(tuple(new[op] for op in ops) for ops in (body.parameters, body.roots, body.effects))
    )
