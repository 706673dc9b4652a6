"""The graphs that the page draws. Each is a list of nodes, and a node names earlier ones by their positions."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan
from fusion.explaining.report import array_names
from fusion.planning.steps import Block, Launch, View
from hlo.ir import Instruction

Node = dict[str, Any]


def _node(label: str, detail: str, role: str, operands: Iterable[int]) -> Node:
    return {"label": label, "detail": detail, "role": role, "operands": list(dict.fromkeys(operands))}


def fusion_graph(plan: KernelPlan) -> list[Node]:
    """The ops of one kernel. A scalar constant and its broadcast are one node."""
    fusion, names = plan.fusion, array_names(plan.fusion)
    nodes = [_node(names[value], str(fusion.stored_shape(value)), "input", ()) for value in fusion.inputs]
    numbers = {value: number for number, value in enumerate(fusion.inputs)}
    for op in fusion.instructions:
        operands = [numbers[operand] for operand in op.operands]
        if op.opcode == "broadcast" and nodes[operands[0]]["role"] == "constant" and op not in names:
            numbers[op] = operands[0]
            continue
        numbers[op] = len(nodes)
        if op.opcode == "constant" and op.shape.size == 1:
            nodes.append(_node(str(op["value"].array.flat[0]), str(op.shape), "constant", ()))
        else:
            role = "hero" if op is plan.hero else "output" if op in fusion.outputs else "op"
            nodes.append(_node(names.get(op, op.name), f"{op.opcode} {op.shape}", role, operands))
    return nodes


def module_graph(block: Block, kernels: Mapping[Fusion, int]) -> list[Node]:
    """The launches and the control flow. A launch of one of `kernels` has that one's number."""
    nodes: list[Node] = []

    def add(node: Node) -> list[int]:
        nodes.append(node)
        return [len(nodes) - 1]

    def follow(block: Block, arguments: Sequence[list[int]]) -> list[int]:
        makers = dict(zip(block.computation.parameters, arguments, strict=True))

        def of(values: Iterable[Instruction]) -> list[int]:
            return [number for value in values for number in makers.get(value, ())]

        for step in block.steps:
            if isinstance(step, View):
                makers[step.result] = of([step.source])
            elif isinstance(step, Launch):
                fusion = step.plan.fusion
                node = _node(fusion.name, step.plan.emitter, "op", of(fusion.inputs))
                makers.update(dict.fromkeys(fusion.outputs, add(node | {"kernel": kernels.get(fusion)})))
            else:
                op = step.instruction
                made = add(_node(op.name, op.attributes.get("target", op.opcode), "control", of(op.operands)))
                ends = [n for inner in step.blocks for n in follow(inner, [made] * len(inner.computation.parameters))]
                if step.blocks:
                    made = add(_node(op.name, f"end of {op.opcode}", "control", ends or made))
                makers.update((result, made) for result in step.results if result is not None)
        return of(block.computation.roots)

    follow(block, [[] for _ in block.computation.parameters])
    return nodes
