"""The driver's part for a loop whose trips run in parallel: one fork, of tasks that each make a run of trips."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from mlir import ir

from emitters.cpu.passes.pool_calls import FORK_JOIN, PASSED_WORDS
from emitters.cpu.passes.virtual_threads import distribute
from emitters.values.builder import Value
from emitters.values.builder.marks import unrolled_by
from fusion.native.pointers import PointerBuilder, pointer_type
from fusion.planning.steps import Trips
from hlo.dtypes import S32, S64


def run_trips(
    caller: PointerBuilder,
    name: str,
    trips: Trips,
    pointers: Sequence[ir.Value],
    prepare: Callable[[PointerBuilder], Callable[[Value], None]],
) -> None:
    """`prepare` gets a function whose first arguments are `pointers`, and gives what emits one trip there."""
    module, config = caller.module, caller.config
    pointer, word = pointer_type(), caller.type(S64)
    groups = trips.total - trips.overlap
    distribution = distribute(groups, trips.cycles, False, config)
    chunks = min(groups, distribution.chunks) if distribution else 1

    run = _private(PointerBuilder(module, name, [*[pointer] * len(pointers), word], config))
    emit_trip, chunk = prepare(run), Value(run, run.arguments[-1], S64)
    stop = chunk.eq(chunks - 1).select(trips.total, (chunk + 1) * groups / chunks)
    with run.loop(chunk * groups / chunks, stop, 1, unrolled_by(1)) as trip:
        emit_trip(trip.to(S32))
    run.finish()
    if not distribution:
        caller.call_function(name, [*pointers, caller.constant(0, S64).raw])
        return

    task = _private(PointerBuilder(module, f"{name}.task", [pointer, word], config))
    task.call_function(
        name, [*(task.load_entry(task.arguments[0], n) for n in range(len(pointers))), task.arguments[1]]
    )
    task.finish()

    # Workers read the table, so it has cache lines of its own.
    table = caller.alloca(8 * PASSED_WORDS * -(-len(pointers) // PASSED_WORDS), 8 * PASSED_WORDS)
    for number, address in enumerate(pointers):
        caller.store(caller.offset(table, 8 * number), address)
    counts = [caller.constant(n, S64).raw for n in (chunks, distribution.threads)]
    caller.call_function(FORK_JOIN, [caller.function_address(task), table, *counts])


def _private(builder: PointerBuilder) -> PointerBuilder:
    builder.function.attributes["sym_visibility"] = ir.StringAttr.get("private")
    return builder
