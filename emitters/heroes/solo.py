"""What the emitters of ops that get a kernel to themselves have in common."""

from __future__ import annotations

from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from emitters.ir.fusion import Fusion
from emitters.ir.plan import Refusal
from emitters.values.builder import Value
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo.ir import Instruction
from hlo.opcodes import OPCODES
from indexing.expr import Expr, Index
from indexing.reads import delinearize

STACK_BYTES = 256 << 10  # a workspace beyond this lives in the arena
_UNROLLED_VECTORS = 2
_CHEAP = 8  # instructions for each element that cost about as much as storing it and loading it again; an estimate


def sole_hero(fusion: Fusion, opcodes: Container[str], what: str) -> Instruction | Refusal:
    """The hero of a fusion that is one of `opcodes` with its fused operands, and nothing else."""
    stage = fusion.stages[0]
    if len(fusion.stages) > 1 or len(stage.heroes) > 1 or stage.hero.opcode not in opcodes:
        return Refusal(f"it is not {what}")
    if len(live_results(fusion)) != len(fusion.outputs):
        return Refusal(f"a result of {stage.hero.name} is asked for twice")
    return stage.hero


def live_results(fusion: Fusion) -> dict[int, Instruction]:
    """The outputs, by their numbers among the hero's results."""
    return {value["index"] if value.opcode == "get_tuple_element" else 0: value for value in fusion.outputs}


def is_cheap(value: Instruction) -> bool:
    """Whether computing `value` again, or one element at a time, is better than storing it."""
    seen, stack, cost = set(), [value], 0
    while stack and cost <= _CHEAP:
        op = stack.pop()
        if op not in seen and op.kind in ("elementwise", "movement"):
            seen.add(op)
            cost += OPCODES[op.opcode].cost
            stack.extend(op.operands)
    return cost <= _CHEAP


def each_vector(kernel: KernelBuilder, size: int, lanes: int, body: Callable[[Expr], None]) -> None:
    """Call `body` with positions of up to `lanes` lanes that together cover `range(size)` once."""
    whole, rest = divmod(size, lanes)
    if whole > _UNROLLED_VECTORS:
        with kernel.loop(0, whole) as step:
            body(step * lanes + lane(lanes))
    else:
        for number in range(whole):
            body(number * lanes + lane(lanes))
    if rest:
        body(whole * lanes + lane(rest))


@contextmanager
def nested_loops(kernel: KernelBuilder, sizes: Sequence[int]) -> Iterator[list[Expr]]:
    """Nested loops from zero, the first outermost."""
    with ExitStack() as stack:
        yield [stack.enter_context(kernel.loop(0, size)) for size in sizes]


def index_along(dims: Sequence[int], axis: int, line: Expr, step: Expr) -> Index:
    """The index of `step` along `axis`, in the line with this row-major number among the other dimensions."""
    others = delinearize(line, (*dims[:axis], *dims[axis + 1 :]))
    return (*others[:axis], step, *others[axis:])


def position(kernel: KernelBuilder, value: Value, size: int) -> Expr:
    """An index for a scalar that is known to lie in `range(size)`."""
    return kernel.indices.bind(value, 0, size - 1)
