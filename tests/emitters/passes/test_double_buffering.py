import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest
from mlir import ir

from emitters.cpu.passes.async_dma import form_async_dma
from emitters.cpu.passes.lower_dma import lower_dma, lower_poisoned_dma
from emitters.cpu.passes.ping_pong import form_ping_pong
from emitters.cpu.passes.spread_prefetches import spread_prefetches
from emitters.ir.target import Config
from emitters.values.builder import new_context
from emitters.values.builder.editing import find_ops
from fusion.native.loading import compile_modules
from fusion.targets import resolve_target
from fusion.toolchain import lowering
from tests.emitters.passes.running import after

CONFIG = Config(resolve_target("host"))
ROWS, COLUMNS = 4, 200


def tile_loop(mark="{fusion.tile_loop}", offset="arith.muli %t, %width"):
    """Doubles the first `tiles[0]` tiles of 4 by 40."""
    array, tile = f"memref<{ROWS}x{COLUMNS}xf32>", "memref<4x40xf32>"
    view = f"memref<4x40xf32, strided<[{COLUMNS}, 1], offset: ?>>"
    return f"""
    func.func @k(%x: {array}, %y: {array}, %tiles: memref<1xindex>) {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %height = arith.constant 4 : index
      %width = arith.constant 40 : index
      %count = memref.load %tiles[%zero] : memref<1xindex>
      scf.for %t = %zero to %count step %one {{
        %left = {offset} : index
        %from = memref.subview %x[0, %left] [4, 40] [1, 1] : {array} to {view}
        %in = memref.alloc() : {tile}
        memref.copy %from, %in : {view} to {tile}
        %out = memref.alloc() : {tile}
        scf.for %i = %zero to %height step %one {{
          scf.for %j = %zero to %width step %one {{
            %v = memref.load %in[%i, %j] : {tile}
            %w = arith.addf %v, %v : f32
            memref.store %w, %out[%i, %j] : {tile}
          }}
        }}
        %to = memref.subview %y[0, %left] [4, 40] [1, 1] : {array} to {view}
        memref.copy %out, %to : {tile} to {view}
        memref.dealloc %in : {tile}
        memref.dealloc %out : {tile}
      }} {mark}
      return
    }}"""


def steps(text):
    """The transfers and the computation, in the order of the text."""
    return re.findall(r'dma_start|dma_wait|(?<=fusion.anchor = ")\w+', text)


def compiled(text, **settings):
    with new_context(), ir.Location.unknown():
        library = compile_modules([ir.Module.parse(text)], replace(CONFIG, **settings))

    def run(tiles):
        x = np.arange(1, ROWS * COLUMNS + 1, dtype=np.float32).reshape(ROWS, COLUMNS)
        arrays = x, np.zeros_like(x), np.array([tiles])
        ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 3)(library.address("k"))(*(a.ctypes.data for a in arrays))
        return arrays[1], np.where(np.arange(COLUMNS) < 40 * tiles, 2 * x, 0)

    return run


def test_ping_pong_builds_a_prologue_and_two_halves():
    text = after(tile_loop(), form_ping_pong)
    assert steps(text) == ["prefetch", *["prefetch", "compute", "write_back"] * 2]
    assert text.count("memref.alloc(") == text.count("memref.dealloc") == 4
    assert re.search(r"iter_args\(%\w+ = %true\)", text) and "arith.xori" in text
    targets = re.findall(r'memref.copy %\w+, (%\w+) {fusion.anchor = "prefetch"}', text)
    assert targets[0] == targets[2] != targets[1]  # ping, then pong from the ping half, then ping again


def test_a_loop_whose_tiles_may_depend_on_each_other_is_left_alone():
    assert after(tile_loop(mark=""), form_ping_pong) == after(tile_loop(mark=""))


def test_each_buffer_gets_a_tag_and_each_transfer_a_wait():
    text = after(after(tile_loop(), form_ping_pong), form_async_dma)
    half = ["dma_start", "dma_wait", "dma_wait", "compute", "dma_start"]
    assert steps(text) == ["dma_start", *half, *half, "dma_wait", "dma_wait"]
    tags = re.findall(r"(%\w+) = memref.alloc\(\) : memref<1xi32>", text)
    assert len(tags) == 4 and "memref.copy" not in text
    assert all(text.count(f"memref.dealloc {tag} ") == 1 for tag in tags)


def test_the_transfers_in_flight_are_prefetched_inside_the_compute_loop():
    def innermost(module):
        prefetches = find_ops(module, "memref.prefetch")
        assert len(prefetches) == 4  # the next tile and the last one's write-back, in each half
        assert all(any(op.name == "arith.addf" for op in each.block.operations) for each in prefetches)

    passes = form_ping_pong, form_async_dma, lambda m: lower_dma(m, CONFIG), lambda m: spread_prefetches(m, CONFIG)
    assert not re.search(r"dma_|subview|memref\.alloc\(", after(tile_loop(), *passes, innermost))
    assert "memref.prefetch" not in after(tile_loop(), *passes[:2], lambda m: lower_poisoned_dma(m, CONFIG))


@pytest.mark.parametrize("poison", [False, True])
@pytest.mark.parametrize("mark", ["{fusion.tile_loop}", ""])
def test_any_number_of_tiles(poison, mark):
    run = compiled(tile_loop(mark), poison_dma=poison)
    for tiles in range(6):
        np.testing.assert_array_equal(*run(tiles))


@pytest.mark.parametrize("missing", range(6))
def test_poison_shows_each_missing_wait(monkeypatch, missing):
    def careless(module):
        form_async_dma(module)
        find_ops(module, "memref.dma_wait")[missing].erase()

    monkeypatch.setattr(lowering, "form_async_dma", careless)
    got, expected = compiled(tile_loop(), poison_dma=True)(5)
    assert np.isnan(got).any() and not np.isnan(expected).any()
