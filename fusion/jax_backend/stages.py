"""Ordering the ops of a block into stages. In each, our ops run as one call, and then those that stay with XLA."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from fusion.jax_backend.stablehlo import nested_ops, replace_operands, shape_of

CONSTANTS = ("stablehlo.constant", "sdy.constant")
# Cheaper to repeat in each stage than to pass through memory.
_REPEATED = (*CONSTANTS, "stablehlo.iota", "stablehlo.broadcast_in_dim")


@dataclass(eq=False)
class OrderedOp:
    """An op with its position in the block, to serve as a key: an op's own hash changes with its operands."""

    op: Any
    stays: bool
    stage: int = 0


def needs(op: Any) -> list[Any]:
    """The distinct operands of `op`, and the values that its regions capture."""
    if not len(op.regions):
        return list(dict.fromkeys(op.operands))
    inner = nested_ops(op)
    own = {result for nested in inner for result in nested.results}
    own |= {value for nested in inner for region in nested.regions for block in region for value in block.arguments}
    return list(dict.fromkeys(value for nested in inner for value in nested.operands if value not in own))


def arrange(nodes: Sequence[OrderedOp]) -> list[OrderedOp]:
    """Give each node of a block its stage. Cheap ops are copied and dead ones erased, so the list is a new one."""
    _assign_stages(nodes)
    live = []
    for node in reversed(_repeat_cheap_ops(nodes)):
        if node.op.name in _REPEATED and not any(True for _ in node.op.result.uses):
            node.op.erase()
        else:
            live.append(node)
    return live[::-1]


def _bytes(values: Iterable[Any]) -> int:
    return sum(shape.bytes for value in values if (shape := shape_of(value.type)))


def _assign_stages(nodes: Sequence[OrderedOp]) -> None:
    """As few stages as the dependences allow, so that independent collectives share one."""
    makers = {result: node for node in nodes for result in node.op.results if node.op.name not in CONSTANTS}
    inputs = {node: [value for value in needs(node.op) if value in makers] for node in nodes}
    users: dict[OrderedOp, list[OrderedOp]] = {node: [] for node in nodes}
    for node in nodes:
        for maker in map(makers.__getitem__, inputs[node]):
            node.stage = max(node.stage, maker.stage + (maker.stays and not node.stays))
            users[maker].append(node)
    # An op waits for its first user, to fuse with it, if no more memory then crosses between stages.
    last = max((node.stage for node in nodes if not node.stays), default=0)
    for node in reversed(nodes):
        if not node.stays and len(node.op.results):
            ours = (value for value in inputs[node] if not makers[value].stays)
            if _bytes(value for value in ours if makers[value].op.name not in _REPEATED) <= _bytes(node.op.results):
                node.stage = min([last, *(user.stage for user in users[node])])


def _repeat_cheap_ops(nodes: Sequence[OrderedOp]) -> list[OrderedOp]:
    """Give each stage its own copy of the constants, iotas and broadcasts that it reads, even from outer blocks."""
    at_hand = {(result, node.stage): result for node in nodes if not node.stays for result in node.op.results}
    extended = []

    def local(value: Any, user: OrderedOp) -> Any:
        chain = []
        while (value, user.stage) not in at_hand and isinstance(value, ir.OpResult) and value.owner.name in _REPEATED:
            chain.append(value.owner.operation)
            if not len(chain[-1].operands):
                break
            value = chain[-1].operands[0]
        value = at_hand.get((value, user.stage), value)
        for source in reversed(chain):
            copy = source.clone(ip=ir.InsertionPoint(user.op)).operation
            if len(copy.operands):
                copy.operands[0] = value
            value = at_hand[source.result, user.stage] = copy.result
            extended.append(OrderedOp(copy, False, user.stage))
        return value

    for node in nodes:
        if not node.stays:
            replace_operands(node.op, {value: local(value, node) for value in needs(node.op)})
        extended.append(node)
    return extended
