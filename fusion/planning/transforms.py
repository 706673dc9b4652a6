"""Fourier transforms that read and write complex arrays as they lie at the module's edge, with their parts alternating.

That saves a pass over the array at each end. A transform along several axes then works in place in its result.
"""

from __future__ import annotations

from hlo import ops
from hlo.fourier import sides_of
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite


def interleave_transforms(computation: Computation) -> Computation:
    if not any(op.opcode == "dft" for op in computation.instructions):
        return computation
    joined: set[Instruction] = set()  # the transforms whose results are only wanted interleaved
    for op in reversed(computation.instructions):
        if (op.opcode == "concatenate" and _joins_parts(op)) or op in joined:
            source = _sole_source(op, computation)
            if source is not None and source.dims[-1] > 1:
                joined.add(source)
    turn = (op in joined for op in computation.instructions if op.opcode == "dft")

    def rule(op: Instruction) -> Instruction | list[Instruction] | None:
        if op.opcode == "concatenate":
            whole = _whole(op) if _joins_parts(op) else None
            return whole and ops.reshape(whole, op.dims)
        if op.opcode != "dft":
            return None
        (given, made), whole = sides_of(op), _whole(op)
        if whole and given.dims[-1] > 1:
            op = op.replace([ops.reshape(whole, given._replace(interleaved=True).array_dims)], interleaved_operand=True)
        if not next(turn):
            return op
        result = op.replace(
            shapes=op.shape.with_dims(made._replace(interleaved=True).array_dims), interleaved_result=True
        )
        pairs = ops.reshape(result, (*made.dims, 2))
        return [ops.reshape(ops.slice_along(pairs, len(made.dims), part, part + 1), made.dims) for part in (0, 1)]

    return rewrite(computation, rule)


def _joins_parts(concatenate: Instruction) -> bool:
    return concatenate["dimension"] == concatenate.shape.rank - 1 and concatenate.dims[-1] == 2


def _reshaped(value: Instruction) -> list[Instruction]:
    """The value, and then what each reshape on the way to it was applied to."""
    chain = [value]
    while chain[-1].opcode == "reshape":
        chain.append(chain[-1].operands[0])
    return chain


def _sole_source(user: Instruction, computation: Computation) -> Instruction | None:
    """The transform whose two results are the operands of `user`, if nothing else needs them."""
    chains = list(map(_reshaped, user.operands))
    parts = [chain[-1] for chain in chains]
    if [part.opcode for part in parts] != ["get_tuple_element"] * 2 or [part["index"] for part in parts] != [0, 1]:
        return None
    source = parts[0].operands[0]
    alone = all(len(computation.users[x]) == 1 and x not in computation.roots for chain in chains for x in chain)
    return source if alone and source.opcode == "dft" and set(computation.users[source]) == set(parts) else None


def _whole(user: Instruction) -> Instruction | None:
    """The array whose even and odd elements are the two operands of `user`."""
    parts = [_reshaped(operand)[-1] for operand in user.operands]
    if [part.opcode for part in parts] != ["slice"] * 2 or parts[0].operands != parts[1].operands:
        return None
    whole = parts[0].operands[0]
    halves = all(part.dims == (*whole.dims[:-1], 1) for part in parts) and whole.dims[-1:] == (2,)
    return whole if halves and [part["starts"][-1] for part in parts] == [0, 1] else None
