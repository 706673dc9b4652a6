import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from jax import lax

import fusion
from hlo import dtypes, ops
from hlo.errors import FusionError, UnsupportedError
from hlo.passes.inline import inline
from hlo.printer import print_module
from hlo.read import import_stablehlo, read_module
from hlo.read.parsing import new_context, parse
from hlo.verify import verify

F, V = "tensor<f32>", "tensor<4xf32>"


def imported(text, **options):
    module = import_stablehlo(parse(text, new_context(), "test"), **options)
    verify(module)
    return module


def traced(function, *arguments):
    module = read_module(jax.jit(function).lower(*arguments)).map(inline)
    verify(module)
    return module.entry


def find(computation, opcode):
    return [instruction for instruction in computation.instructions if instruction.opcode == opcode]


def test_instructions_know_the_line_of_the_user():
    def function(x):
        return jnp.tanh(x)

    (root,) = traced(function, np.float32(1)).roots
    assert (root.name, str(root.source)) == ("tanh", f"{__file__}:{function.__code__.co_firstlineno + 1}")


def test_a_captured_value_becomes_a_carry_and_a_captured_constant_is_made_again():
    (loop,) = find(
        imported(f"""func.func @main(%x: {F}, %limit: {F}) -> {F} {{
          %c = stablehlo.constant dense<2.0> : {F}
          %0 = stablehlo.while(%i = %x) : {F} cond {{
            %p = stablehlo.compare LT, %i, %limit : ({F}, {F}) -> tensor<i1>
            stablehlo.return %p : tensor<i1>
          }} do {{
            %n = stablehlo.multiply %i, %c : {F}
            stablehlo.return %n : {F} }}
          return %0 : {F} }}""").entry,
        "while",
    )
    body = loop["body"]
    assert len(loop.operands) == 2 and body.roots[1] is body.parameters[1]
    assert ops.splat_value(body.roots[0].operands[1]) == 2


def test_regions_may_capture_scalars_and_if_picks_its_branch():
    text = f"""func.func @main(%x: {V}, %c: {F}, %p: tensor<i1>) -> ({F}, {V}, {F}) {{
      %low = stablehlo.constant dense<-9.0> : {F}
      %0 = stablehlo.reduce(%x init: %low) across dimensions = [0] : ({V}, {F}) -> {F}
        reducer(%a: {F}, %b: {F}) {{
          %m = stablehlo.maximum %a, %b : {F}
          %r = stablehlo.minimum %m, %c : {F}
          stablehlo.return %r : {F} }}
      %1 = "stablehlo.sort"(%x) ({{ ^bb0(%a: {F}, %b: {F}):
          %u = stablehlo.remainder %a, %c : {F}
          %v = stablehlo.remainder %b, %c : {F}
          %r = stablehlo.compare LT, %u, %v : ({F}, {F}) -> tensor<i1>
          stablehlo.return %r : tensor<i1> }}) : ({V}) -> {V}
      %2 = "stablehlo.if"(%p) ({{ stablehlo.return %c : {F} }}, {{ stablehlo.return %low : {F} }}) : (tensor<i1>) -> {F}
      return %0, %1, %2 : {F}, {V}, {F} }}"""
    results = fusion.compile(text)(np.array([3, 9, 6, 5], np.float32), np.float32(5), np.True_)
    assert [result.tolist() for result in results] == [5, [5, 6, 3, 9], 5]


@pytest.mark.parametrize("dtype", dtypes.BY_NAME.values(), ids=str)
def test_constants_of_every_type_keep_their_bits(dtype):
    data = np.random.default_rng(0).integers(0, 2 ** min(dtype.bits, 8), 120 * dtype.bytes, np.uint8)
    long = data.view(dtype.numpy)  # MLIR prints more than 100 elements in hexadecimal
    arrays = [long, long[:7], long[3], np.broadcast_to(long[5], (2, 3)).copy()]
    with jax.enable_x64(True):
        roots = traced(lambda: arrays).roots
    for root, array in zip(roots, arrays, strict=True):
        while root.opcode != "constant":
            (root,) = root.operands
        assert np.broadcast_to(root["value"].array, array.shape).tobytes() == array.tobytes()


def test_a_resource_constant_is_read():
    (root,) = imported("""func.func @main() -> tensor<2xi16> {
      %0 = stablehlo.constant dense_resource<blob> : tensor<2xi16>
      return %0 : tensor<2xi16> }
    {-# dialect_resources: { builtin: { blob: "0x020000000100FEFF" } } #-}""").entry.roots
    assert root["value"].array.tolist() == [1, -2]


def test_maths_that_jax_wraps_stays_whole():
    def function(x):
        return lax.erf(x), lax.lgamma(x), lax.digamma(x), lax.acos(x), lax.top_k(x, 2)[0]

    x = np.ones(4, np.float32)
    for source in (jax.jit(function).lower(x), jax.export.export(jax.jit(function))(x)):
        opcodes = {instruction.opcode for instruction in inline(read_module(source).entry).instructions}
        assert {"erf", "acos", "top_k"} <= opcodes and "custom_call" not in opcodes


def test_products_keep_narrow_operands_and_follow_their_algorithm():
    x = np.ones((2, 2), np.float32)
    half = x.astype(ml_dtypes.bfloat16)
    (wide,) = find(traced(lambda a: jnp.dot(a, a, preferred_element_type=np.float32), half), "dot")
    (rounded,) = find(traced(lambda a: jnp.dot(a, a, precision="BF16_BF16_F32"), x), "dot")
    for dot in (wide, rounded):
        assert (dot.dtype, dot.operands[0].dtype, dot.operands[1].dtype) == (dtypes.F32, dtypes.BF16, dtypes.BF16)


def test_a_tight_tolerance_is_met_in_f64():
    entry = traced(lambda x: lax.exp(x, accuracy=lax.Tolerance(ulps=1)), np.float32(1))
    assert find(entry, "exp")[0].dtype is dtypes.F64


def test_a_custom_call_has_its_config_decoded():
    (call,) = find(traced(lambda a: lax.linalg.cholesky(a), np.eye(3, dtype=np.float32)), "custom_call")
    assert call["target"] == "lapack_spotrf_ffi" and not call["has_side_effect"]
    assert call["config"] == (("operand_layouts", ((0, 1),)), ("result_layouts", ((0, 1), ())), ("uplo", ord("L")))


OUTFEED = f"""func.func private @send(%x: {V}, %t: !stablehlo.token) -> !stablehlo.token {{
  %0 = "stablehlo.outfeed"(%x, %t) : ({V}, !stablehlo.token) -> !stablehlo.token
  return %0 : !stablehlo.token }}
func.func @main(%x: {V}, %t: !stablehlo.token) -> !stablehlo.token {{
  %0 = stablehlo.custom_call @first(%t) : (!stablehlo.token) -> !stablehlo.token
  %1 = call @send(%x, %0) : ({V}, !stablehlo.token) -> !stablehlo.token
  %2 = stablehlo.custom_call @last(%1) : (!stablehlo.token) -> !stablehlo.token
  return %2 : !stablehlo.token }}"""


def test_an_unsupported_op_is_named_with_its_line():
    with pytest.raises(UnsupportedError, match=r"^stablehlo\.outfeed at <input>:2: "):
        imported(OUTFEED)


def test_foreign_ops_become_sites_in_the_order_of_their_tokens():
    entry = inline(imported(OUTFEED, foreign=lambda op: op.name).entry)
    assert (len(entry.parameters), entry.roots) == (1, ())
    assert [effect["target"] for effect in entry.effects] == ["first", "stablehlo.outfeed", "last"]
    assert entry.effects[1]["config"] == (("site", "stablehlo.outfeed"),)


def chain(length, calls):
    body = "".join(f"%v{i + 1} = call @f{{0}}(%v{i}) : ({F}) -> {F}\n" for i in range(calls))
    links = [
        f"func.func @{f'f{n}' if n else 'main'}(%v0: {F}) -> {F} {{ {body.format(n + 1)} return %v{calls} : {F} }}"
        for n in range(length)
    ]
    last = f"func.func @f{length}(%x: {F}) -> {F} {{ %0 = stablehlo.negate %x : {F}\n return %0 : {F} }}"
    return "\n".join([*links, last])


def test_a_long_chain_of_calls_needs_no_deep_stack():
    module = imported(chain(1500, 1))
    assert print_module(module).count(" call(") == 1500
    assert [each.opcode for each in inline(module.entry).instructions] == ["parameter", "negate"]


def test_calls_that_multiply_without_end_are_refused():
    with pytest.raises(FusionError, match="once calls are inlined"):
        inline(imported(chain(40, 2)).entry)
    with pytest.raises(UnsupportedError, match="recursive"):
        imported(chain(30, 1).replace("call @f30", "call @f3"))


def test_dynamic_ops_with_constant_operands_and_old_ops():
    i = "tensor<1xi64>"
    text = f"""func.func @main(%x: {V}) -> (tensor<2xf32>, tensor<6xf32>, {F}, {V}) {{
      %one = stablehlo.constant dense<1> : {i}
      %zero = stablehlo.constant dense<0> : {i}
      %three = stablehlo.constant dense<3> : {i}
      %fill = stablehlo.constant dense<7.0> : {F}
      %0 = stablehlo.real_dynamic_slice %x, %one, %three, %one : ({V}, {i}, {i}, {i}) -> tensor<2xf32>
      %1 = stablehlo.dynamic_pad %x, %fill, %one, %one, %zero : ({V}, {F}, {i}, {i}, {i}) -> tensor<6xf32>
      %2 = stablehlo.dot %x, %x : ({V}, {V}) -> {F}
      %3 = chlo.broadcast_subtract %x, %fill : ({V}, {F}) -> {V}
      return %0, %1, %2, %3 : tensor<2xf32>, tensor<6xf32>, {F}, {V} }}"""
    results = fusion.compile(text)(np.arange(4, dtype=np.float32))
    assert [result.tolist() for result in results] == [[1, 2], [7, 0, 1, 2, 3, 7], 14, [-7, -6, -5, -4]]


def test_a_ragged_dot():
    x, w, sizes = np.ones((5, 2), np.float32), np.arange(12, dtype=np.float32).reshape(2, 2, 3), np.int32([2, 3])
    (got,) = fusion.compile(jax.jit(lax.ragged_dot).lower(x, w, sizes))(x, w, sizes)
    np.testing.assert_array_equal(got, np.concatenate([x[:2] @ w[0], x[2:] @ w[1]]))
