"""Top-k of a long row: scan for elements that beat the k-th best so far, and sort whenever enough have gathered.

A row in ascending order makes every element a candidate, and still costs only one short sort for every k of them.
"""

from __future__ import annotations

from collections.abc import Callable

from mlir import ir

from emitters.heroes.solo import position
from emitters.heroes.sort.network import Bitonic
from emitters.heroes.sort.records import Table
from emitters.values.builder import INDEX, Value
from emitters.values.builder.memory import Memory
from emitters.values.indices import lane
from emitters.values.kernel import KernelBuilder
from hlo.dtypes import PRED, U32
from indexing.expr import Expr
from indexing.rounding import power_of_two_above

STEP = 32  # elements that are scanned between two branches


def capacity(kept: int) -> int:
    """How many candidates are held, with the best `kept` so far among them."""
    return power_of_two_above(max(2 * kept, kept + STEP + STEP // 2))


def select_row(network: Bitonic, kernel: KernelBuilder, table: Table, row: Expr) -> None:
    records, builder = network.exchange.records, kernel.builder
    rows, (key,) = records.rows, records.keys
    width = STEP if kernel.config.lanes(U32) > 1 else 1
    records.fill(kernel, table, row, network.size)

    def scan(start: Value, count: Value, bar: Value) -> list[Value]:
        first = start.min(rows.length - width)  # the last step overlaps the one before it
        step = position(kernel, first, rows.length - width + 1) + lane(width)
        keys = key.encode(rows.elements(kernel, row, step)).splat(width)
        hits = keys < bar.to(keys.dtype)  # of equal keys the earlier one wins, and it is already here

        def gather() -> list[Value]:
            spilled = Memory.on_stack(builder, keys.dtype, width)
            spilled.store(0, keys)

            def append(found: Value, count: list[Value]) -> list[Value]:
                fields = [spilled.load(found), first + found][: len(records.fields)]
                table.store(network.place(count[0]), records.join(fields))
                return [count[0] + 1]

            overlap = (start - first).to(U32)
            return each_hit(as_bits(hits) >> overlap << overlap, [count], append)

        return [start + width, *builder.branch(hits.any(), [count], gather, lambda: [count])]

    def round_(state: list[Value]) -> list[Value]:
        network.sort(builder, table)
        bar = records.field(network.ranked(table, builder.index(rows.needed - 1)), 0)
        start, count = builder.while_(
            [state[0], builder.index(rows.needed)],
            lambda s: (s[0] < rows.length) & (s[1] <= network.size - width),
            lambda s: scan(s[0], s[1], bar),
        )
        return [start, count > rows.needed]

    builder.while_([builder.index(network.size), builder.constant(True, PRED)], lambda state: state[1], round_)
    network.write(kernel, table, row, rows.first)


def each_hit(bits: Value, state: list[Value], step: Callable[[Value, list[Value]], list[Value]]) -> list[Value]:
    """Fold over the numbers of the bits that are set, from the lowest."""
    builder = bits.builder

    def body(carried: list[Value]) -> list[Value]:
        left, *state = carried
        return [left & left - 1, *step(builder.apply("math.cttz", left).to(INDEX), state)]

    return builder.while_([bits, *state], lambda carried: carried[0].ne(0), body)[1:]


def as_bits(mask: Value) -> Value:
    """Bit k is lane k."""
    if mask.lanes == 1:
        return mask.to(U32)
    builder = mask.builder
    kind = ir.VectorType.get([1], builder.type(U32), loc=builder.location)
    return Value.from_vector(builder, builder.op("vector.bitcast", [mask.raw], [kind]).result, U32)
