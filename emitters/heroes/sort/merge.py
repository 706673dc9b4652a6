"""A stable merge sort of positions, for any comparator. Even one that is no order at all yields a permutation."""

from __future__ import annotations

from emitters.heroes.solo import position
from emitters.heroes.sort.records import Lines, Table
from emitters.values import elemental
from emitters.values.builder import Value
from emitters.values.kernel import KernelBuilder
from indexing.expr import Expr

CYCLES_PER_COMPARISON = 20  # an estimate: each waits for the one before it


def sort_row(rows: Lines, kernel: KernelBuilder, table: Table, row: Expr) -> None:
    """`table` has room for the positions of two rows."""
    builder, length, levels = kernel.builder, rows.length, (rows.length - 1).bit_length()
    with builder.loop(0, length) as step:
        table.store(step, [step.to(rows.position_type)])

    def precedes(first: Value, second: Value) -> Value:
        sides = [rows.elements(kernel, row, position(kernel, origin, length)) for origin in (first, second)]
        return elemental.call(rows.op["comparator"], [x for pair in zip(*sides, strict=True) for x in pair])[0]

    with builder.loop(0, levels) as level:
        source, target = table.shifted((level & 1) * length), table.shifted((~level & 1) * length)
        run = builder.index(1) << level
        with builder.loop(0, (builder.index(length - 1) >> level + 1) + 1) as number:
            start = number * run * 2
            middle, stop = (start + run).min(length), (start + run * 2).min(length)

            def take(step: Value, heads: list[Value]) -> list[Value]:
                left, right = (source.load(head.min(length - 1))[0] for head in heads)
                from_right = (heads[0] >= middle) | ((heads[1] < stop) & precedes(right, left))
                target.store(step, [from_right.select(right, left)])
                return [heads[0] + (~from_right).to(step.dtype), heads[1] + from_right.to(step.dtype)]

            builder.fold(start, stop, 1, [start, middle], take)
    with kernel.loop(0, length) as place:
        rows.move(kernel, row, place, table.load(kernel.indices.value(place) + levels % 2 * length)[0])
