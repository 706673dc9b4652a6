"""Buffer assignment: from steps on values to a `Program` on buffers.

One pass goes through the steps in order. A result takes over the buffer of an operand that dies, where that is allowed,
and otherwise gets a new one. At the end of a block its roots' buffers are merged into those they are due in, so that
they were computed there all along. What still has no place then is packed into the arena.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace

from emitters.ir.plan import KernelPlan
from fusion.planning.liveness import Handover, Liveness, operands_of, results_of
from fusion.planning.loops import close_body
from fusion.planning.program import (
    Adopt,
    Call,
    Copy,
    Foreign,
    Operation,
    Parallel,
    Program,
    ProgramBuffer,
    Switch,
    While,
    walk,
)
from fusion.planning.scope import Scope
from fusion.planning.steps import Block, Control, Launch, View
from fusion.planning.storage import Ledger, is_small
from hlo.errors import FusionError
from hlo.passes.simplify.induction import constant_trips

# A kernel that covers more elements than this takes so long that a call adds nothing: 2,048 did no better on
# an ODE solver, HMC or NUTS.
_INLINE_ELEMENTS = 256

# A loop with more kernels than this calls them all. On Zen 3, inlining 256 one-vector kernels halved a loop's time and
# compiled as fast, and inlining 1,500 doubled the time to compile.
_INLINE_KERNELS = 512


def assign_buffers(block: Block, donated: Mapping[int, int] | None = None) -> Program:
    """`donated` maps the number of a result to that of the parameter whose buffer it is."""
    storage, computation, donated = Ledger(), block.computation, donated or {}
    values = (*computation.parameters, *computation.roots)
    table = [storage.external(value.shape, position) for position, value in enumerate(values)]
    parameters, results = table[: len(computation.parameters)], table[len(computation.parameters) :]
    _check_donation(donated, parameters, results)
    adoptions = [Adopt(results[result], parameters[parameter]) for result, parameter in sorted(donated.items())]
    for result, parameter in donated.items():
        parameters[parameter] = results[result]
    owned = [adoption.target for adoption in adoptions]
    storage.use(owned)
    scope = _assign(Scope(storage, Liveness(block), parameters, owned, dict(enumerate(results))))
    scope.deliver(scope.roots(scope.targets))
    return storage.finish([*adoptions, *scope.operations])


def _check_donation(
    donated: Mapping[int, int], parameters: Sequence[ProgramBuffer], results: Sequence[ProgramBuffer]
) -> None:
    if len(set(donated.values())) < len(donated):
        raise FusionError("a parameter is donated to two results")
    for result, parameter in donated.items():
        if not (0 <= result < len(results) and 0 <= parameter < len(parameters)):
            raise FusionError(f"parameter {parameter} is donated to result {result}, and one of them does not exist")
        if results[result].bytes != parameters[parameter].bytes:
            raise FusionError(f"parameter {parameter} is donated to result {result}, which has another size")


def _assign(scope: Scope) -> Scope:
    for number, step in enumerate(scope.liveness.block.steps):
        if isinstance(step, View):
            continue
        scope.step = number
        operands = [scope.buffer(value) for value in operands_of(step)]
        if isinstance(step, Launch):
            _launch(scope, step, operands)
        elif "parallel" in step.instruction.attributes:
            _parallel(scope, step, operands)
        elif step.instruction.opcode == "allocate":
            scope.define(step.results[0], buffer := scope.new(step.instruction.shape))
            scope.storage.use([buffer])
        elif step.instruction.opcode == "while":
            _while(scope, step, operands)
        elif step.instruction.opcode == "case":
            _case(scope, step, operands)
        else:
            _foreign(scope, step, operands)
    return scope


def _match(
    scope: Scope, step: Launch | Control, operands: Sequence[ProgramBuffer], free: set[ProgramBuffer]
) -> dict[int, int]:
    """For some results, the operand whose buffer they take. Each of the `free` buffers is given out once."""
    results = results_of(step)
    ranked: list[tuple[int, Handover]] = []
    for handover in scope.liveness.handovers(step):
        buffer, result = operands[handover.operand], results[handover.result]
        if buffer in free and result is not None and result.shape.bytes == buffer.bytes:
            drawback = -1 if handover.forced else scope.drawback(buffer, result)
            if drawback is not None:
                ranked.append((drawback, handover))
    taken: dict[int, int] = {}
    for _, (result_number, operand, _) in sorted(ranked, key=lambda entry: entry[0]):
        if result_number not in taken and operands[operand] in free:
            taken[result_number] = operand
            free.remove(operands[operand])
    return taken


def _launch(scope: Scope, step: Launch, operands: list[ProgramBuffer]) -> None:
    plan, outputs = step.plan, step.plan.fusion.outputs
    if not any(output.shape.bytes for output in outputs):
        for output in outputs:
            scope.define(output, scope.new(output.shape))
        scope.storage.use(map(scope.buffer, outputs))
        return
    counts = Counter(operands)
    for operand in plan.aliases.values():
        buffer = operands[operand]
        if counts[buffer] > 1 or not scope.may_overwrite(buffer):
            counts[buffer] -= 1
            operands[operand] = scope.duplicate(buffer)
    forced = {operands[operand] for operand in plan.aliases.values()}
    free = {b for b, count in counts.items() if count == 1 and b not in forced and scope.may_overwrite(b)}
    aliases = dict(sorted({**_match(scope, step, operands, free), **plan.aliases}.items()))

    arguments = list(operands)
    for number, output in enumerate(outputs):
        if number not in aliases:
            arguments.append(scope.new(output.shape))
        scope.define(output, arguments[aliases.get(number, -1)])
    arguments += [scope.new(shape) for shape in plan.temporaries]
    scope.storage.use(arguments)
    inline = scope.registers and _is_tiny(plan)
    scope.operations.append(Call(replace(plan, aliases=aliases), tuple(arguments), inline))


def _is_tiny(plan: KernelPlan) -> bool:
    """Whether all its loops are short. An update loops over what it writes, and a reduction over what it reads."""
    fusion = plan.fusion
    looped = [hero for stage in fusion.stages for hero in stage.heroes]
    for op in fusion.instructions:
        if op.kind in ("reduction", "hero") and op.opcode != "scatter":
            looped += op.operands
    in_place = {"dynamic_update_slice": 1, "scatter": -1} if plan.aliases else {}
    sizes = ((op.operands[in_place[op.opcode]] if op.opcode in in_place else op).shape.size for op in looped)
    return max(sizes) <= _INLINE_ELEMENTS


def _count_kernels(block: Block) -> int:
    """The kernels that would be inlined into one iteration, leaving out those of inner loops."""
    count = 0
    for step in block.steps:
        if isinstance(step, Launch):
            count += _is_tiny(step.plan)
        elif isinstance(step, Control) and step.instruction.opcode == "case":
            count += sum(map(_count_kernels, step.blocks))
    return count


def _while(scope: Scope, step: Control, operands: list[ProgramBuffer]) -> None:
    registers = sum(map(_count_kernels, step.blocks)) <= _INLINE_KERNELS
    scope.operations.append(_loop(scope, step, _carries(scope, step, operands, registers), registers))


def _parallel(scope: Scope, step: Control, operands: list[ProgramBuffer]) -> None:
    """The trips run in order after all, unless they only update the other carries in place and their buffers fit."""
    storage = scope.storage
    _, *shared = _carries(scope, step, operands, False, skip_first=True)
    counter = scope.new(operands[0], registers=True)
    written = {b for n, b in enumerate(shared, 1) if n not in scope.liveness.unchanged(step)}
    loop = _loop(scope, step, [counter, *shared], sum(map(_count_kernels, step.blocks)) <= _INLINE_KERNELS)
    own = storage.since(counter)
    hosts = {storage.places[buffer].within for buffer in own if buffer in storage.places}
    apart = hosts <= own.keys() and all(_only_updates(operation, written) for operation in walk([loop]))
    if apart and (private := storage.make_private(own)):
        loop = replace(loop, parallel=Parallel(step.instruction["parallel"], counter, private))
    else:
        scope.operations.append(Copy(counter, operands[0]))
    scope.operations.append(loop)


def _only_updates(operation: Operation, arrays: set[ProgramBuffer]) -> bool:
    """Whether an operation touches `arrays` at most by writing a window of them."""
    match operation:
        case Call(plan, arguments):
            in_place = plan.aliases.values() if plan.emitter == "dynamic_update_slice" else ()
            return all(n in in_place for n, buffer in enumerate(arguments) if buffer in arrays)
        case Copy(target, source):
            return arrays.isdisjoint((target, source))
        case While(cycles=cycles):
            return all(map(arrays.isdisjoint, cycles))
    return isinstance(operation, Switch)


def _carries(
    scope: Scope, step: Control, operands: list[ProgramBuffer], registers: bool, skip_first: bool = False
) -> list[ProgramBuffer]:
    """A buffer for each carry, which the loop may overwrite if the carry changes."""
    storage, invariants = scope.storage, scope.liveness.unchanged(step)
    taken = {operands[number] for number in invariants}
    carries: list[ProgramBuffer] = []
    for number, buffer in enumerate(operands):
        # A small value moves to the stack, where LLVM can tell that nothing else writes to it.
        moves = registers and is_small(buffer) and not storage.in_registers(buffer)
        blocked = number not in invariants and (buffer in taken or not scope.may_overwrite(buffer))
        carries.append(
            scope.duplicate(buffer, registers) if (moves or blocked) and (number or not skip_first) else buffer
        )
        taken.add(carries[-1])
    return carries


def _loop(scope: Scope, step: Control, carries: list[ProgramBuffer], registers: bool) -> While:
    storage, invariants = scope.storage, scope.liveness.unchanged(step)
    homes = {number: buffer for number, buffer in enumerate(carries) if number not in invariants}
    storage.use(carries)
    start = storage.now

    condition_liveness, body_liveness = scope.liveness.inner[step]
    condition = _assign(Scope(storage, condition_liveness, carries, registers=registers))
    predicate = condition.roots([0])[0]
    body = _assign(Scope(storage, body_liveness, carries, homes.values(), homes, registers, rotates=True))
    cycles = close_body(body)

    rotating = [buffer for cycle in cycles for buffer in cycle]
    storage.use([*carries, *rotating])
    for buffer in rotating:  # a spare is in use throughout
        storage.first_use[buffer] = min(storage.first_use[buffer], start)
    for number, home in homes.items():
        scope.define(step.results[number], home)
    restored = frozenset(home for number, home in homes.items() if step.results[number] is not None) & set(rotating)
    trips = constant_trips(step.instruction)
    parts = tuple(condition.operations), predicate, tuple(body.operations)
    return While(*parts, cycles, restored, trips, instruction=step.instruction)


def _case(scope: Scope, step: Control, operands: list[ProgramBuffer]) -> None:
    storage, unchanged = scope.storage, scope.liveness.unchanged(step)
    index, *arguments = operands
    owned = [buffer for buffer in arguments if scope.may_overwrite(buffer)]
    taken = _match(scope, step, operands, set(owned))
    targets = {
        number: operands[taken[number]] if number in taken else scope.new(result.shape)
        for number, result in enumerate(step.results)
        if result is not None and number not in unchanged
    }
    storage.use([index, *targets.values()])
    branches = []
    for liveness in scope.liveness.inner[step]:
        branch = _assign(Scope(storage, liveness, arguments, owned, targets, scope.registers))
        branch.deliver(branch.roots(targets))
        branches.append(tuple(branch.operations))
    storage.use(targets.values())
    for number, target in targets.items():
        scope.define(step.results[number], target)
    scope.operations.append(Switch(index, tuple(branches)))


def _foreign(scope: Scope, step: Control, operands: list[ProgramBuffer]) -> None:
    storage = scope.storage
    results = [scope.new(shape) for shape in step.instruction.shapes]
    for value, buffer in zip(step.results, results, strict=True):
        scope.define(value, buffer)
    storage.use([*operands, *results])
    scope.operations.append(Foreign(len(storage.foreign_sites), tuple(operands), tuple(results)))
    storage.foreign_sites.append(step.instruction)
