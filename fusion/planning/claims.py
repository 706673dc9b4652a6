"""Giving a fusion of its own to each op that an outside emitter claims."""

from __future__ import annotations

from emitters.ir.target import Config
from hlo import ops
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite


def isolate_claimed(computation: Computation, config: Config) -> Computation:
    """The planner keeps a formed fusion whole, so the op reads stored operands and nothing is merged with it."""
    claims = [emitter.wants for emitter in config.emitters if emitter.claims and emitter.name not in config.disable]

    def isolate(op: Instruction) -> Instruction | None:
        if op.kind == "control" or op.opcode == "constant" or not any(claim(op) for claim in claims):
            return None
        parameters = tuple(ops.parameter(n, operand.shape, operand.name) for n, operand in enumerate(op.operands))
        body = Computation(op.name, parameters, tuple(ops.results(op.replace(parameters))))
        return Instruction("fusion", op.shapes, op.operands, {"body": body}, op.name, op.source)

    return rewrite(computation, isolate) if claims else computation
