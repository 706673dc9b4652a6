"""The functions that a profiled driver has besides `fusion_main`. `fusion.runtime.profile` reads what they write."""

from __future__ import annotations

from mlir import ir

from emitters.ir.target import Config
from fusion.native.pointers import PointerBuilder
from fusion.native.system import WORD, SystemBuilder
from fusion.runtime.abi import CLOCK, PROFILE
from fusion.runtime.profile import EVENT_WORDS, Log
from hlo.dtypes import S64

RECORD = "record_launch"  # (launch, start, end)


def emit_timers(module: ir.Module, launches: int, config: Config) -> None:
    clock = PointerBuilder(module, CLOCK, [], config, [ir.IntegerType.get_signless(64)])
    clock.finish(clock.clock().raw)
    getter = SystemBuilder(module, PROFILE, 0, config, S64, public=True)
    getter.finish(getter.global_word("profile_table", 1 + 2 * launches).raw)

    b = SystemBuilder(module, RECORD, 3, config)
    launch, start, end = b.words
    table = b.address_of("profile_table")
    log, row = b.load(table), table + (1 + 2 * launch) * WORD
    b.fetch_add(row, b.word(1))
    b.fetch_add(row + WORD, end - start)
    capacity = b.load(log + Log.capacity.offset)
    with b.when(capacity.ne(0)):
        number = b.fetch_add(log + Log.count.offset, b.word(1))
        with b.when(number < capacity):
            event = b.load(log + Log.events.offset) + number * (EVENT_WORDS * WORD)
            for place, value in enumerate((row, start, end)):
                b.store(event + place * WORD, value)
    b.finish()
