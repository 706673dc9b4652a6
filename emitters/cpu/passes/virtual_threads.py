"""The first stage of threading: a loop over work groups becomes an `scf.forall` over virtual threads, if that pays.

Each virtual thread runs one chunk of consecutive groups. A real thread starts on a contiguous run of virtual threads,
so their numbering is the distribution: block gives it neighbouring chunks, and block-cyclic every `threads`-th chunk.
"""

from __future__ import annotations

from mlir import ir

from emitters.ir.target import Config
from emitters.model.threads import Distribution, distribute
from emitters.values.builder.editing import Cursor, constant_value, find_ops, i64
from emitters.values.builder.marks import UNEVEN, WORK_GROUPS

# On an `scf.forall`, and then on its `async.create_group`: how many real threads may run it, as an i64.
THREADS = "fusion.threads"


def form_virtual_threads(module: ir.Module, config: Config) -> bool:
    """The result says whether any loop was threaded."""
    if not config.threaded:
        return False
    threaded = False
    for loop in find_ops(module, "scf.for"):
        attributes = loop.attributes
        if WORK_GROUPS in attributes:
            groups = constant_value(loop.operands[1])
            if distribution := distribute(groups, attributes[WORK_GROUPS].value, UNEVEN in attributes, config):
                _wrap_in_forall(loop, groups, distribution)
                threaded = True
    return threaded


def _wrap_in_forall(loop: ir.Operation, groups: int, distribution: Distribution) -> None:
    attributes = {
        "staticLowerBound": ir.DenseI64ArrayAttr.get([0]),
        "staticUpperBound": ir.DenseI64ArrayAttr.get([distribution.chunks]),
        "staticStep": ir.DenseI64ArrayAttr.get([1]),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 0, 0, 0]),
        THREADS: i64(distribution.threads),
    }
    outside = Cursor(ir.InsertionPoint(loop))
    inside, (chunk,) = outside.enter(outside.op("scf.forall", [], [], attributes, 1), [ir.IndexType.get()])
    if distribution.cyclic:
        thread, turn = (inside.arith(name, chunk, distribution.chunks_per_thread) for name in ("divui", "remui"))
        chunk = inside.arith("addi", inside.arith("muli", turn, distribution.threads), thread)
    for bound, number in enumerate((chunk, inside.arith("addi", chunk, 1))):
        loop.operands[bound] = inside.arith("divui", inside.arith("muli", number, groups), distribution.chunks)
    terminator = inside.op("scf.forall.in_parallel", regions=1)
    inside.enter(terminator)
    loop.move_before(terminator)
    for mark in (WORK_GROUPS, UNEVEN):
        if mark in loop.attributes:
            del loop.attributes[mark]
