import ctypes
import re
from dataclasses import replace

import numpy as np
import pytest
from mlir import ir

from emitters.cpu.passes.fork_join import form_fork_join
from emitters.cpu.passes.pool_calls import lower_to_pool_calls
from emitters.cpu.passes.scratch import hoist_scratch
from emitters.cpu.passes.virtual_threads import Distribution, distribute, form_virtual_threads
from emitters.ir.target import Config, Variant
from emitters.values.builder import new_context
from fusion.backends import backend_for
from fusion.native.loading import compile_modules
from fusion.targets import resolve_target
from hlo.errors import FusionError
from tests.emitters.passes.running import after

FOUR = Config(resolve_target("host"), threads=4)


def kernel(groups, cycles=100_000, marks="", name="k"):
    """Each group counts its own visits, through 256 KB of scratch. A second loop copies the counts in reverse."""
    array, mark = f"memref<{groups}xindex>", f"{{fusion.work_groups = {cycles} : i64 {marks}}}"
    return f"""
    func.func @{name}(%visits: {array} {{llvm.noalias}}, %reversed: {array} {{llvm.noalias}}) {{
      %zero = arith.constant 0 : index
      %one = arith.constant 1 : index
      %groups = arith.constant {groups} : index
      %last = arith.subi %groups, %one : index
      scf.for %g = %zero to %groups step %one {{
        %scratch = memref.alloca() : memref<32768xindex>
        %old = memref.load %visits[%g] : {array}
        memref.store %old, %scratch[%old] : memref<32768xindex>
        %kept = memref.load %scratch[%g] : memref<32768xindex>
        %new = arith.addi %kept, %one : index
        memref.store %new, %visits[%g] : {array}
      }} {mark}
      scf.for %g = %zero to %groups step %one {{
        %mirror = arith.subi %last, %g : index
        %count = memref.load %visits[%mirror] : {array}
        memref.store %count, %reversed[%g] : {array}
      }} {mark}
      return
    }}"""


def virtual(module):
    form_virtual_threads(module, FOUR)


@pytest.mark.parametrize(
    "groups, cycles, uneven, expected",
    [
        (100, 10, False, None),
        (1, 10**9, False, None),
        (3, 10**9, False, Distribution(3, 1, False)),
        (130, 100, False, Distribution(2, 1, False)),
        (10**6, 10**6, False, Distribution(4, 32, False)),
        (20, 10**6, True, Distribution(4, 5, True)),
    ],
)
def test_threads_only_where_they_pay(groups, cycles, uneven, expected):
    assert distribute(groups, cycles, uneven, FOUR) == expected


@pytest.mark.parametrize("config", [replace(FOUR, threads=1), replace(FOUR, variant=Variant.VECTOR)])
def test_a_serial_config_changes_nothing(config):
    assert after(kernel(8), lambda module: form_virtual_threads(module, config)) == after(kernel(8))


def test_each_marked_loop_becomes_a_forall():
    text = after(kernel(8), virtual)
    assert len(re.findall(r"scf.forall \(%\w+\) in \(8\)", text)) == text.count("fusion.threads = 4") == 2
    assert "fusion.work_groups" not in text


def test_a_forall_becomes_a_fork_and_a_join():
    text = after(after(kernel(8), virtual), form_fork_join)
    assert re.findall(r"async\.(\w+) %|async\.(execute)|scf\.forall", text) == 2 * [
        ("create_group", ""),
        ("", "execute"),
        ("add_to_group", ""),
        ("await_all", ""),
    ]


def test_a_fork_becomes_one_pool_call_and_a_task_with_the_kernels_attributes():
    text = after(after(kernel(8), virtual, form_fork_join), lower_to_pool_calls)
    assert "async" not in text and text.count("call @fusion_fork_join") == 2
    assert re.search(r"@k.task0\(%arg0: !llvm.ptr, %arg1: index, .*llvm.noalias", text)
    assert "entry" not in text


def test_a_group_may_not_use_what_was_loaded_outside():
    text = kernel(8).replace("arith.subi %groups, %one : index", "memref.load %visits[%one] : memref<8xindex>")
    with pytest.raises(FusionError, match=r"memref\.load"):
        after(text, virtual, form_fork_join, lower_to_pool_calls)


def test_scratch_leaves_the_loop():
    text = after(kernel(8), hoist_scratch)
    assert text.index("memref.alloca") < text.index("scf.for")


def test_the_scheduled_text_has_threads_as_ops():
    with new_context():
        assert "async.execute" in backend_for(FOUR).text_of([ir.Module.parse(kernel(8))])


def test_every_group_runs_once_and_loops_join():
    cases = [(g, c, m) for g in (2, 5, 131, 4099) for c, m in ((1, ""), (10**5, ""), (10**5, ", fusion.uneven"))]
    context = new_context()
    modules = [ir.Module.parse(kernel(*case, name=f"k{n}"), context) for n, case in enumerate(cases)]
    library = compile_modules(modules, FOUR)
    for number, (groups, _, _) in enumerate(cases):
        visits, reverse = np.arange(groups), np.zeros(groups, np.int64)
        function = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p)(library.address(f"k{number}"))
        function(visits.ctypes.data, reverse.ctypes.data)
        assert list(visits) == list(reverse[::-1]) == list(range(1, groups + 1))
