"""Turn fusions back into calls, which are then inlined like any other."""

from __future__ import annotations

from hlo import ops
from hlo.ir import Computation, Instruction
from hlo.passes.inline import callees_first
from hlo.passes.rewrite import everywhere, rewrite

_CONTROL_FLOW = ("while", "case", "call", "fusion")


def dissolve_fusions(computation: Computation) -> Computation:
    def as_call(fusion: Instruction) -> list[Instruction] | None:
        if fusion.opcode != "fusion":
            return None
        return ops.results(
            Instruction("call", fusion.shapes, fusion.operands, fusion.attributes, fusion.name, fusion.source)
        )

    return everywhere(computation, lambda inner: rewrite(inner, as_call))


def dissolve_scalar_fusions(computation: Computation) -> Computation:
    """Only those inside reducers and comparators, where a fusion cannot be a kernel."""

    def rule(op: Instruction) -> Instruction | None:
        inner = {} if op.opcode in _CONTROL_FLOW else op.attributes
        holding = {name: body for name, body in inner.items() if isinstance(body, Computation) and _has_fusion(body)}
        return (
            op.replace(None, None, **{name: dissolve_fusions(body) for name, body in holding.items()})
            if holding
            else None
        )

    return (
        everywhere(computation, lambda inner: rewrite(inner, rule), _CONTROL_FLOW)
        if _has_fusion(computation)
        else computation
    )


def _has_fusion(computation: Computation) -> bool:
    return any(op.opcode == "fusion" for each in callees_first(computation) for op in each.instructions)
