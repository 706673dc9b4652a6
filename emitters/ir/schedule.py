"""The schedule tree: the one description of a kernel's loops.

A hero builds it. The MLIR, the work dimensions, the maps from work to elements, the proof that an output may share an
input's buffer, the scratch and the cost are all derived from it. Values stay in the lazy evaluator, so a tree is small.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from enum import Enum
from typing import NamedTuple

from emitters.ir.statement import Statement
from emitters.ir.windows import Transfers
from hlo.frozen import frozen
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Constraint, Expr, Index, Variable
from indexing.work import WorkDimensions


class Role(Enum):
    """How the iterations of a loop run."""

    GROUP = "groups"  # in any order, side by side: chunks for the thread pool, or blocks of a grid
    THREAD = "threads"  # as the threads of one group, which may meet at a barrier
    SERIAL = "for"  # one after another
    REDUCE = "reduce"  # one after another, into the accumulators of the `Carry` around it
    UNROLL = "unroll"  # as copies of the body
    LANE = "lanes"  # as the lanes of a vector. Nested lane loops fill one vector in row-major order


class Storage(Enum):
    REGISTERS = "registers"  # of one thread
    SCRATCH = "scratch"  # of the thread that runs a work group
    WORKGROUP = "workgroup memory"  # shared by the threads of a group
    ARENA = "the arena"  # shared by all groups


@frozen(eq=False)
class Loop:
    """`variable` takes `count` values from `start`, as far as they are below `stop` and lie in `within`.

    Group loops are outermost, and are nested directly. Neighbouring values of a thread loop belong to threads that are
    `stride` apart. LLVM unrolls a serial loop by `unroll`. The groups of an `uneven` loop differ in cost.
    """

    variable: Variable
    role: Role
    count: int
    body: Schedule
    start: Expr = ZERO
    stop: Expr | None = None
    within: range | None = None
    stride: int = 1
    unroll: int = 1
    uneven: bool = False

    @property
    def bounds(self) -> range:
        return range(self.variable.low, self.variable.high + 1) if self.within is None else self.within


@frozen(eq=False)
class Where:
    """`variable` is `position`, and the body runs only if that lies in `bounds`."""

    variable: Variable
    position: Expr
    bounds: range
    body: Schedule


@frozen(eq=False)
class Compute:
    """A statement at one point. In the body of a `Carry` it folds in the elements at `ranges`, and stores nothing.

    `cycles` is the time for each point with every array in the L1 cache, where the backend has worked that out.
    """

    statement: Statement
    point: Index
    ranges: Index = ()
    cycles: float | None = None


@frozen(eq=False)
class Carry:
    """Accumulators that stay in registers while the body runs, and are then stored by `result`.

    The lanes and threads of the body each have their own, which meet at the end.
    """

    body: Schedule
    result: Compute


@frozen(eq=False)
class Allocate:
    """In the body, `array` lies in a buffer of `shape`, whose first element is the array's at `origin`.

    With a `slot`, the element that a leaf has in hand is at that index of the buffer, whatever its index in the array.
    The array may then be a copy of one of the leaf's `read`s, which it stands in for. An output is written to its own
    buffer as well.
    """

    array: Instruction
    storage: Storage
    shape: Shape
    body: Schedule
    origin: Index = ()
    slot: Index | None = None
    read: tuple[Instruction, Index] | None = None


@frozen(eq=False)
class Barrier:
    """What follows sees what came before: among the threads of a group, or outside the group loops among all groups."""


@frozen(eq=False)
class Fetch:
    """The body works on tile number `tile`, while the windows of the next one are prefetched or double-buffered."""

    transfers: Transfers
    tile: Expr
    body: Schedule


@frozen(eq=False)
class Function:
    """The body as a function of `variable`, since LLVM's time grows faster than the length of a function."""

    name: str
    variable: Variable
    body: Schedule


class Access(NamedTuple):
    """The elements of a value at `index`, for all values of the variables that no loop binds that meet `where`."""

    array: Instruction
    index: Index  # type: ignore[assignment]
    where: tuple[Constraint, ...] = ()


class Repeats(Enum):
    """Why a primitive may write an element more than once."""

    NEVER = ""
    OVERLAP = "a ragged last tile starts early, and stores the same values again"
    COMBINE = "it combines its first read into elements that the data chooses"


@frozen(eq=False)
class Primitive:
    """A hand-written core, such as a register block or a sorting network, with what it reads and writes.

    `emit` gets the kernel and the `Site`, which gives the loops' variables and the buffers. One call covers the
    variables in `tile` and takes `cycles`. With `reads_first`, a call stores nothing until it has loaded all that it
    reads, and it touches no element that its accesses give to another call.
    """

    name: str
    emit: Callable[..., None]
    tile: Index = ()
    reads: Sequence[Access] = ()
    writes: Sequence[Access] = ()
    cycles: float = 0
    repeats: Repeats = Repeats.NEVER
    reads_first: bool = False


@frozen(eq=False)
class Opaque:
    """A whole kernel from an outside emitter, which writes its own loops. The test kit holds it to `work`."""

    emit: Callable[..., None]
    work: WorkDimensions
    notes: tuple[str, ...] = ()


Parent = Loop | Where | Carry | Allocate | Fetch | Function
Leaf = Compute | Primitive | Barrier | Opaque
Node = Parent | Leaf
Schedule = tuple[Node, ...]
Path = tuple[Parent, ...]


def nodes(schedule: Schedule, path: Path = ()) -> Iterator[tuple[Node, Path]]:
    """Every node in order, with the nodes around it. The result of a `Carry` counts as following it."""
    for node in schedule:
        yield node, path
        if isinstance(node, Parent):
            yield from nodes(node.body, (*path, node))
        if isinstance(node, Carry):
            yield node.result, path


def loops_of(path: Path, *roles: Role) -> list[Loop]:
    return [node for node in path if isinstance(node, Loop) and node.role in roles]


def is_folding(path: Path) -> bool:
    return any(isinstance(node, Carry) for node in path)


def grid_of(loop: Loop) -> list[Loop]:
    """A group loop and those that are nested in it. Groups are numbered through them in row-major order."""
    inner = loop.body[0] if len(loop.body) == 1 else None
    return [loop, *grid_of(inner)] if isinstance(inner, Loop) and inner.role is Role.GROUP else [loop]


def forks(schedule: Schedule) -> list[Loop]:
    """The outermost group loops."""
    found = ((node, path) for node, path in nodes(schedule) if isinstance(node, Loop))
    return [loop for loop, path in found if not loops_of(path, Role.GROUP)]


def group_count(loop: Loop) -> int:
    return math.prod(each.count for each in grid_of(loop))
