import ctypes
import gc
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Builder, new_context
from emitters.values.builder.memory import Memory, memref_type
from fusion.native.library import runtime_code
from fusion.native.loading import compile_modules
from fusion.runtime.library import Library
from fusion.targets import is_x86, resolve_target
from fusion.toolchain import batching, compile_objects, stages
from fusion.toolchain.pieces import Pieces
from hlo.dtypes import F32
from hlo.errors import FusionError

HOST = Config(resolve_target("host"), threads=2)


def adding(name, amount, marks=""):
    """A kernel whose helper has the same name and text in every module, but reads a different table."""
    return f"""
    memref.global "private" constant @table : memref<1xf32> = dense<{amount}.0>
    func.func private @amount() -> f32 {{
      %zero = arith.constant 0 : index
      %table = memref.get_global @table : memref<1xf32>
      %amount = memref.load %table[%zero] : memref<1xf32>
      return %amount : f32
    }}
    func.func @{name}(%x: memref<1xf32> {{llvm.noalias}}) attributes {{{marks}}} {{
      %zero = arith.constant 0 : index
      %old = memref.load %x[%zero] : memref<1xf32>
      %amount = func.call @amount() : () -> f32
      %new = arith.addf %old, %amount : f32
      memref.store %new, %x[%zero] : memref<1xf32>
      return
    }}"""


def driver(names):
    declarations = "\n".join(f"llvm.func @{name}(!llvm.ptr)" for name in names)
    calls = "\n".join(f"llvm.call @{name}(%x) : (!llvm.ptr) -> ()" for name in names)
    return f"{declarations}\nfunc.func @main(%x: !llvm.ptr) {{ {calls}\nreturn }}"


SCALE = """
func.func @scale(%x: memref<4096xf32> {llvm.noalias, llvm.align = 64, llvm.dereferenceable = 16384},
                 %s: memref<1xf32> {llvm.noalias}) {
  %zero = arith.constant 0 : index
  %step = arith.constant 16 : index
  %end = arith.constant 4096 : index
  scf.for %i = %zero to %end step %step {
    %s0 = memref.load %s[%zero] : memref<1xf32>
    %root = math.sqrt %s0 : f32
    %all = vector.broadcast %root : f32 to vector<16xf32>
    %v = vector.load %x[%i] : memref<4096xf32>, vector<16xf32>
    %product = arith.mulf %v, %all : vector<16xf32>
    %sum = arith.addf %product, %v : vector<16xf32>
    vector.store %sum, %x[%i] : memref<4096xf32>, vector<16xf32>
  }
  return
}"""


def parsed(*texts):
    context = new_context()
    return [ir.Module.parse(text, context) for text in texts]


def run(library):
    x = np.zeros(1, np.float32)
    ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("main"))(x.ctypes.data)
    return x[0]


def test_kernels_link_by_name_and_keep_their_own_helpers(monkeypatch):
    monkeypatch.setattr(batching, "BATCH_OPS", 25)
    names = [f"k{n}" for n in range(12)]
    kernels = [adding(name, 1 << n // 2, "fusion.inline" if n % 3 == 0 else "") for n, name in enumerate(names)]
    library = compile_modules(parsed(*kernels[:5], driver(names), *kernels[5:]), HOST)
    assert run(library) == 2 * 63
    assert len(library.code.objects) > 1
    assert run(Library(library.code)) == 2 * 63
    with pytest.raises(FusionError, match="exports no k0"):
        library.address("k0")


def test_llvms_linker_serves_where_ours_does_not(monkeypatch):
    monkeypatch.setattr("fusion.runtime.library.can_link", lambda image: False)
    assert run(compile_modules(parsed(adding("a", 1), adding("b", 2), driver("ab")), HOST)) == 3


def test_an_inlined_kernel_leaves_no_call():
    texts = dict(stages(parsed(driver(["a", "b"]), adding("a", 1, "fusion.inline"), adding("b", 1)), HOST))
    assert "@a(" not in texts["llvm"] and "call void @b(" in texts["llvm"]
    assert len(re.findall(r"define .*@amount", texts["llvm"])) == 1


def test_attributes_reach_llvm_and_invariants_leave_the_loop():
    texts = dict(stages(parsed(SCALE), HOST))
    assert "ptr noalias align 64 dereferenceable(16384)" in texts["llvm-unoptimized"]
    assert texts["llvm"].index("@llvm.sqrt") < texts["llvm"].index("phi")
    order = ["emitted", "virtual-threads", "fork-join", "pool-calls", "convert-scf-to-cf", "llvm", "asm", "object"]
    assert [name for name in texts if name in order] == order
    assert isinstance(texts["object"], bytes)


@pytest.mark.parametrize(
    "name, arch, multiply",
    [("avx512", "skylake-avx512", r"vmulps.*zmm"), ("avx2", "haswell", r"vmulps.*ymm"), ("neon", None, r"fmul.*4s")],
)
def test_full_width_vectors_that_are_never_contracted(name, arch, multiply):
    assembly = dict(stages(parsed(SCALE), Config(resolve_target(name, arch))))["asm"]
    assert re.search(multiply, assembly)
    assert not re.search("vfmadd|fmla", assembly)


@pytest.mark.skipif(not is_x86(HOST.target), reason="x86 only")
def test_a_plain_x86_gets_no_avx():
    plain = replace(HOST.target, features=frozenset({"sse2"}), vector_bytes=16)
    assembly = dict(stages(parsed(SCALE), Config(plain)))["asm"]
    assert "\tmulps" in assembly and "\tv" not in assembly


def test_small_scratch_lives_in_registers():
    text = """func.func @f(%x: f32) -> f32 {
      %zero = arith.constant 0 : index
      %scratch = memref.alloca() : memref<4xf32>
      %all = vector.broadcast %x : f32 to vector<4xf32>
      vector.store %all, %scratch[%zero] : memref<4xf32>, vector<4xf32>
      %y = memref.load %scratch[%zero] : memref<4xf32>
      return %y : f32
    }"""
    assert " = alloca" not in dict(stages(parsed(text), HOST))["llvm"]


def test_the_runtime_compiles_for_arm():
    assert "fusion_call" in runtime_code(Config(resolve_target("neon"))).code.exports


def test_invalid_mlir_raises():
    (module,) = parsed(SCALE)
    list(module.body.operations[0].regions[0].blocks[0].operations)[-1].erase()
    with pytest.raises(FusionError, match="invalid MLIR"):
        compile_modules([module], HOST)


@pytest.mark.parametrize(
    "texts, message",
    [
        ([driver(["absent_kernel"])], "does not link"),
        ([adding("a", 1), adding("a", 2)], "two modules define a"),
        ([driver(["scale"]), SCALE.replace("}) {", "}) attributes {fusion.inline} {")], "after lowering"),
        (["func.func @f(%x: f32) -> f32 { %y = math.erfc %x : f32\nreturn %y : f32 }"], "does not translate"),
    ],
)
def test_what_cannot_be_compiled_raises(texts, message):
    with pytest.raises(FusionError, match=message):
        compile_modules(parsed(*texts), HOST)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_unmapped_with_its_library():
    def executable_bytes():
        with open("/proc/self/maps") as maps:
            ranges = [line.split()[0].split("-") for line in maps if "x" in line.split()[1]]
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)

    code = compile_objects(parsed(SCALE), HOST)
    Library(code)
    gc.collect()
    before = executable_bytes()
    for _ in range(20):
        Library(code)
    assert executable_bytes() <= before


def test_batches_share_one_copy_of_a_nanokernel(monkeypatch, check, draw):
    monkeypatch.setattr(batching, "BATCH_OPS", 1)
    executable = check(lambda a, b, c, d: (a @ b, -(c @ d)), *(draw(96, 96) for _ in range(4)), rtol=1e-4)
    assert [kernel.emitter for kernel in executable.kernels] == ["nanokernel"] * 2
    assert len(executable.artifact.code.objects) == 4  # with the driver


def test_cold_kernels_get_batches_of_their_own():
    modules = parsed(adding("a", 1, "fusion.cold"), adding("b", 2), adding("c", 4, "fusion.cold"), driver("abc"))
    with modules[0].context, ir.Location.unknown():
        batches = batching.make_batches(modules, Pieces(None, HOST), [])
        efforts = {tuple(batch.exports): batch.effort.name for batch in batches}
    assert efforts == {("a", "c"): "COLD", ("b",): "NORMAL", ("main",): "NORMAL"}


@pytest.mark.parametrize("outer, inner, stores", [(1, 4, 4), (1, 22, 1), (3, 4, 4)])
def test_only_short_innermost_loops_are_unrolled(outer, inner, stores):
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        builder = Builder(module, "copy", [memref_type(F32, 4096)], HOST)
        memory = Memory(builder, builder.arguments[0], F32, 4096)
        with builder.loop(0, outer) as row, builder.loop(0, inner) as column:
            memory.store(row * 256 + column * 8, memory.load(row * 256 + column * 8 + 2048, 8))
        builder.finish()
        assert dict(stages([module], HOST))["llvm"].count("store <") == stores
