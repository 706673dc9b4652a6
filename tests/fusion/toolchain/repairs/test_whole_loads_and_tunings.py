"""Graphs on which LLVM aborts if it may narrow a load, or hangs with its tuning for cross-lane shuffles."""

from tools.differential.harness import Setup, check
from tools.differential.listing import body, constant, given, op


def test_a_cold_transpose_of_records_does_not_abort_llvm():
    v0 = given("u64[2]", "bits", 941)
    v1 = op("custom_call", "u64[2] u64[1024,23]", v0, target="rng_bit_generator", algorithm="DEFAULT")
    v2 = op("get_tuple_element", "u64[1024,23]", v1, index=1)
    v3 = op("transpose", "u64[23,1024]", v2, permutation=(1, 0))
    v4 = constant("s32[]", 5)
    v5 = given("s32[]", "small", 992)
    v6 = given("f8e5m2fnuz[257,5]", "special", 373)

    def f7(w0, w1, w2):
        w3 = op("compare", "pred[]", w0, w1, direction="LE", total_order=False)
        return [w3]

    def f10(w0, w1, w2):
        w3 = op("slice", "f8e5m2fnuz[257,1]", w2, starts=(0, 0), limits=(257, 1), strides=(1, 1))
        w4 = op("add", "f8e5m2fnuz[257,1]", w3, w3)
        w5 = op("slice", "f8e5m2fnuz[257,1]", w2, starts=(0, 1), limits=(257, 2), strides=(1, 1))
        w6 = op("slice", "f8e5m2fnuz[257,1]", w2, starts=(0, 2), limits=(257, 3), strides=(1, 1))
        w7 = op("slice", "f8e5m2fnuz[257,1]", w2, starts=(0, 3), limits=(257, 4), strides=(1, 1))
        w8 = op("slice", "f8e5m2fnuz[257,1]", w2, starts=(0, 4), limits=(257, 5), strides=(1, 1))
        w9 = op("concatenate", "f8e5m2fnuz[257,5]", w4, w5, w6, w7, w8, dimension=1)
        return [w0, w1, w9]

    v7 = op(
        "while",
        "s32[] s32[] f8e5m2fnuz[257,5]",
        v4,
        v5,
        v6,
        condition=body("s32[] s32[] f8e5m2fnuz[257,5]", f7),
        body=body("s32[] s32[] f8e5m2fnuz[257,5]", f10),
    )
    v8 = op("get_tuple_element", "f8e5m2fnuz[257,5]", v7, index=2)
    check([v3, v8], Setup())


def test_a_padded_shuffle_of_bytes_compiles_for_intels_avx512():
    padding = {"low": (12, -1, 0, 1), "high": (3, 2, 0, 2), "interior": (1, 1, 0, 1)}
    padded = op("pad", "u8[44,6,12,10]", given("u8[15,3,12,4]"), constant("u8[]", 255), **padding)
    check([op("add", "u8[44,6,12,10]", padded, padded)], Setup(variant="double_buffer", also_for="amx"))


def test_a_scan_of_bytes_compiles_for_avx512():
    scanned = op(
        "cumulative", "u4[72]", given("u4[72]"), given("u4[]"), dimension=0, reverse=False, body=body("u4[] u4[]", "or")
    )
    check([scanned], Setup(also_for="amx"))
