"""The second stage of threading: an `scf.forall` over virtual threads becomes a fork and a join.

%group = async.create_group %count
scf.for %thread = 0 to %count {
  %token = async.execute { ... }
  async.add_to_group %token, %group
}
async.await_all %group
"""

from __future__ import annotations

from mlir import ir

from emitters.cpu.passes.virtual_threads import THREADS
from emitters.values.builder.editing import Cursor, body_of, find_ops


def form_fork_join(module: ir.Module) -> None:
    for forall in find_ops(module, "scf.forall"):
        if THREADS in forall.attributes:
            _replace(forall)


def _replace(forall: ir.Operation) -> None:
    index = ir.IndexType.get()
    outside = Cursor(ir.InsertionPoint(forall))
    zero, count, one = (outside.constant(n) for n in (0, forall.attributes["staticUpperBound"][0], 1))
    threads = {THREADS: forall.attributes[THREADS]}
    group = outside.op("async.create_group", [count], [ir.Type.parse("!async.group")], threads).result
    spawning, (thread,) = outside.enter(outside.op("scf.for", [zero, count, one], regions=1), [index])
    outside.op("async.await_all", [group])

    segments = {"operandSegmentSizes": ir.DenseI32ArrayAttr.get([0, 0])}
    execute = spawning.op("async.execute", [], [ir.Type.parse("!async.token")], segments, 1)
    spawning.op("async.add_to_group", [execute.result, group], [index])
    spawning.op("scf.yield")

    end = spawning.enter(execute)[0].op("async.yield")
    body = body_of(forall)
    for op in list(body.operations)[:-1]:
        op.move_before(end)
    body.arguments[0].replace_all_uses_with(thread)
    forall.erase()
