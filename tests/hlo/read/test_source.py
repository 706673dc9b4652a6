import gzip
import itertools
import os
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jaxlib import _hlo

import fusion
from hlo.dtypes import F32, S32
from hlo.errors import FusionError
from hlo.passes.inline import inline
from hlo.printer import print_module
from hlo.read import DynamicShapeError, ElidedConstantError, list_modules, read_module
from hlo.read.isolation import isolated
from hlo.read.lowering import bytecode
from hlo.read.parsing import new_context, parse
from hlo.shape import Shape

FUSED = """fused {
  p = f32[2,3]{0,1} parameter(0)
  e = f32[2,3]{0,1} exponential(p), metadata={op_name="jit(f)/exp" source_file="model.py" source_line=3}
  ROOT b = f32[3,2]{1,0} bitcast(e)
}
"""
HLO = f"""HloModule m

{FUSED}
ENTRY main {{
  x = f32[2,3]{{0,1}} parameter(0)
  ROOT f = f32[3,2] fusion(x), kind=kLoop, calls=fused
}}
"""
STABLEHLO = """module @m {
  func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
    %0 = stablehlo.negate %x : tensor<4xf32>
    return %0 : tensor<4xf32>
  }
}
"""


def printed(source, **options):
    return print_module(read_module(source, **options), sources=False)


def proto(text):
    return _hlo.hlo_module_from_text(text).as_serialized_hlo_module_proto()


def wrapped(message):
    """`message` as field 1 of another."""
    assert 128 <= len(message) < 2**14
    return bytes([0x0A, len(message) & 0x7F | 0x80, len(message) >> 7]) + message


def test_hlo_keeps_fusions_layouts_names_and_source_lines():
    assert print_module(read_module(HLO)).splitlines()[2:7] == [
        "%f {",
        "  %p0 = f32[2,3]{0,1} parameter(0)",
        "  %e = f32[2,3]{0,1} exp(%p0)  // at model.py:3",
        "  ROOT %b = f32[3,2] bitcast(%e)  // at <input>:6",
        "}",
    ]


@pytest.mark.parametrize("text", [HLO, STABLEHLO], ids=["hlo", "stablehlo"])
def test_text_reads_the_same_however_it_was_saved(text):
    variants = [
        *(text.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")),
        text.replace("\n", "\r\n"),
        text.replace("\n", "\r").encode() + b"\x1a",
        "\n \n" + text.replace("\n", " \t\n\n").replace("  ", "\xa0\xa0"),
        f"It fails on this:\n```sh\nls\n```\n```mlir\n{text}```\nAny idea?",
        f"// caf\xe9: HloModule, func.func\n{text}".encode("latin-1"),
    ]
    assert {printed(variant) for variant in variants} == {printed(text)}


def test_binary_formats():
    assert printed(proto(HLO)) == printed(wrapped(proto(HLO))) == printed(wrapped(wrapped(proto(HLO)))) == printed(HLO)
    assert printed(bytecode(parse(STABLEHLO, new_context(), "test").operation)) == printed(STABLEHLO)


@pytest.mark.parametrize(
    "pasted",
    [
        FUSED,
        FUSED.replace("fused {", "%module (p: f32[2,3]) -> f32[3,2] {").replace("source_line=3", "stack_frame_id=7"),
        "\n".join(FUSED.splitlines()[1:-1]),
        "%b = f32[3,2] bitcast(f32[2,3] %e)",
    ],
)
def test_a_pasted_piece_of_a_dump(pasted):
    assert read_module(pasted).entry.roots[0].opcode == "bitcast"


def test_a_dump_folder(tmp_path):
    with pytest.raises(FusionError, match="holds no module"):
        read_module(tmp_path)
    (tmp_path / "module_0003.jit_f.before_optimizations.txt").write_text(FUSED)
    (tmp_path / "module_0003.jit_f.sm_8.0_gpu_after_optimizations.txt").write_text(HLO)
    (tmp_path / "module_0003.jit_f.sm_8.0_gpu_after_optimizations-buffer-assignment.txt").write_text("allocation 0")
    assert printed(tmp_path) == printed(HLO)
    (tmp_path / "module_0010.jit_g.cpu_after_optimizations.hlo.pb").write_bytes(wrapped(proto(HLO)))
    assert [(each.number, each.name) for each in list_modules(tmp_path)] == [(3, "jit_f"), (10, "jit_g")]
    with pytest.raises(FusionError, match=r"(?s)holds 2 modules.*3 jit_f.*10 jit_g"):
        read_module(tmp_path)
    assert printed(tmp_path, module="jit_g") == printed(tmp_path, module="0003") == printed(HLO)


def test_a_cublas_call_is_its_dot():
    text = """ENTRY main {
      a = f32[2,3] parameter(0)
      bias = f32[2] parameter(1)
      g = (f32[2,2]{1,0}, s8[64]) custom-call(a, a, bias), custom_call_target="__cublas$lt$matmul",
        backend_config={"gemm_backend_config":{"alpha_real":2,"beta":0,"epilogue":"BIAS_RELU",
          "dot_dimension_numbers":{"lhs_contracting_dimensions":["1"],"rhs_contracting_dimensions":["1"]}}}
      ROOT r = f32[2,2] get-tuple-element(g), index=0 }"""
    a, bias = np.float32([[1, 2, 3], [-1, 0, -2]]), np.float32([20, -5])
    np.testing.assert_array_equal(fusion.compile(text)(a, bias)[0], np.maximum(2 * a @ a.T + bias, 0))


def test_an_elided_constant_is_refused_with_the_flag():
    text = "ENTRY main {\n // constant({...})\n ROOT c = f32[100] constant({...})\n}"
    with pytest.raises(ElidedConstantError, match=r"<input>:3: .*--xla_dump_large_constants=true"):
        read_module(text)
    assert read_module(text, allow_elided=True).entry.roots[0].dims == (100,)


def test_jax_sources_take_every_argument_of_their_function():
    function = jax.jit(lambda unused, x, key: x * 2)
    arguments = np.int32(0), np.ones(3, np.float32), jax.random.key(0)
    exported = jax.export.export(function, platforms=("tpu", "cpu"))(*arguments)
    for source in (function.lower(*arguments), exported, exported.serialize()):
        assert [str(each.shape) for each in read_module(source).entry.parameters] == ["s32[]", "f32[3]", "u32[2]"]


def test_a_large_constant_stays_a_constant():
    table = np.arange(100_000, dtype=np.float32)
    entry = inline(read_module(jax.jit(lambda: jnp.negative(table)).lower()).entry)
    assert not entry.parameters and np.array_equal(entry.roots[0].operands[0]["value"].array, table)


def test_a_polymorphic_export_is_specialised():
    def function(x, unused):
        return jnp.cumsum(x.reshape(-1))[1:] / x.shape[0], jax.lax.top_k(x.T, x.shape[0])[0]

    specs = jax.ShapeDtypeStruct(jax.export.symbolic_shape("2*n, 3"), np.float32), jax.ShapeDtypeStruct((), np.int32)
    exported = jax.export.export(jax.jit(function))(*specs)
    for source in (exported, exported.serialize()):
        with pytest.raises(DynamicShapeError):
            read_module(source)
        assert [root.dims for root in read_module(source, [Shape(F32, (4, 3)), Shape(S32)]).entry.roots] == [
            (11,),
            (3, 4),
        ]
    with pytest.raises(FusionError, match="cannot be made static"):
        read_module(exported, [Shape(F32, (5, 3)), Shape(S32)])
    with pytest.raises(FusionError, match=r"argument 0 is f32\[4,2\]"):
        read_module(exported, [Shape(F32, (4, 2)), Shape(S32)])
    x = np.arange(18, dtype=np.float32).reshape(6, 3)
    np.testing.assert_allclose(fusion.compile(exported)(x, np.int32(0))[0], np.cumsum(x)[1:] / 6, 1e-6)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (" \n// nothing\n", "empty"),
        (42, "cannot read a int"),
        ("model.hlo", "pass a pathlib.Path"),
        (gzip.compress(HLO.encode(), mtime=0), "gzip"),
        (HLO.encode().replace(b"ENTRY", b"\x01"), "control character 0x01 on line 9"),
        (HLO.replace("exponential", "exponentiate"), r"<input>:5:\d+: .*exponentiate"),
        (HLO.replace("e = f32[2,3]", "e = f32[2,4]"), r"<input>:5: e: "),
        (HLO.replace("exponential(p)", "exponential(q)"), r"<input>:5:\d+: instruction does not exist: q"),
        (HLO.replace("parameter(0)", "parameter(1)"), r"<input>:4: parameter\(1\): .* from 0 to 0"),
        (HLO.replace("x = f32[2,3]", "x = f32[2,-3]"), "<input>:10: a dimension is negative"),
        (HLO.replace("{1,0}", "{1,1}"), "<input>:6: layout .* duplicate"),
        (HLO.replace("f32[3,2]", "f32[3,3]"), r"<input>:6.*size|<input>:6.*bitcast"),
        (f"```\n{STABLEHLO.replace('negate', 'negative')}```", r"<input>:4:\d+: .*negative"),
        (STABLEHLO.replace("4x", f"{2**50}x"), "limit"),
        ("x = " + "(" * 10_000, "nested more than"),
        (b"ML\xefR\x0dgarbage", "<input>"),
    ],
    ids=itertools.count(),
)
def test_bad_input_is_refused_with_its_cause(source, message):
    with pytest.raises(FusionError, match=message):
        read_module(source)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FusionError, match=r"absent\.hlo: No such file"):
        read_module(tmp_path / "absent.hlo")


def test_an_abort_in_a_parser_ends_only_the_child():
    with pytest.raises(FusionError, match="x: the module is malformed"):
        isolated(os.abort, "x", 0)


def test_mutated_input_is_read_or_refused():
    rng = random.Random(0)
    for original in (HLO.encode(), STABLEHLO.encode(), proto(HLO)):
        for _ in range(10):
            data = bytearray(original)
            data[rng.randrange(len(data))] = rng.choice(original)
            try:
                read_module(data)
            except FusionError as error:
                assert "<input>" in str(error)
