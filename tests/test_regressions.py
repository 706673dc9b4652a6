"""Faults that the differential tester or a review found, each shrunk to a few ops. See docs/testing.md."""

import math

import pytest

from fusion.backends import backend_for
from fusion.options import Options
from fusion.planning.planned import Planned
from fusion.planning.planner import plan_module
from hlo import ops
from hlo.dtypes import F32, PRED
from hlo.ir import Computation, Instruction, Module
from hlo.shape import Shape
from tools.differential.harness import Setup, check, computation_of
from tools.differential.listing import body, constant, given, op


def test_gather_whose_indices_are_one_broadcast_value():
    indices = op("broadcast", "s32[99,1]", given("s32[]"), dimensions=())
    numbers = {"operand_batching_dims": (), "start_indices_batching_dims": (), "index_vector_dim": 1}
    numbers |= {"offset_dims": (), "collapsed_slice_dims": (0,), "start_index_map": (0,), "slice_sizes": (1,)}
    check([op("gather", "f32[99]", given("f32[7]", "spread"), indices, **numbers)], Setup())


def test_folded_scatter_applies_overlapping_windows_in_the_order_of_their_indices():
    operands = constant("s32[3]", 7, 8, 9), constant("s32[2,1]", 0, 1), constant("s32[2,2]", 1, 2, 3, 4)
    numbers = {"input_batching_dims": (), "scatter_indices_batching_dims": (), "index_vector_dim": 1}
    numbers |= {"update_window_dims": (0,), "inserted_window_dims": (), "scatter_dims_to_operand_dims": (0,)}
    assign = body("s32[] s32[]", lambda _, new: new)
    check([op("scatter", "s32[3]", *operands, **numbers, unique_indices=False, body=assign)], Setup())


def test_scalar_dynamic_slice_survives_as_text():
    check([op("dynamic_slice", "s32[]", given("s32[]"))], Setup(as_text=True))


def test_loop_with_effects_stays_one_when_its_first_carry_is_transposed():
    shapes = [Shape(F32, (300, 3)), Shape(PRED)]
    records, flag = (ops.parameter(number, shape) for number, shape in enumerate(shapes))
    field = ops.slice_along(records, 1, 0, 1)
    effect = Instruction("custom_call", (), [field], {"target": "print", "config": "", "has_side_effect": True})
    step = Computation("step", (records, flag), (ops.elementwise("negate", records), flag), (effect,))
    inits = tuple(ops.parameter(number, shape) for number, shape in enumerate(shapes))
    loop = Instruction(
        "while", shapes, inits, {"condition": ops.computation("go", shapes, lambda _, go: go), "body": step}
    )
    main = Computation("main", inits, tuple(ops.results(loop)), (loop,))
    assert [
        each.opcode for each in plan_module(Module("main", main), backend_for(Options().config())).computation.effects
    ] == ["while"]


def test_staged_window_whose_unread_corner_lies_beyond_the_array():
    x = given("f32[15000]")
    parts = [op("slice", "f32[3000]", x, starts=(n,), limits=(n + 3000,), strides=(1,)) for n in (0, 4020, 8020, 12000)]
    total = op("add", "f32[3000]", op("add", "f32[3000]", *parts[:2]), op("add", "f32[3000]", *parts[2:]))
    check([total], Setup(variant="double_buffer"))


def test_unrolling_does_not_multiply_a_store_that_goes_lane_by_lane():
    numbers = {"window_dimensions": (2, 7), "window_strides": (1, 1), "base_dilations": (2, 2)}
    numbers |= {"window_dilations": (1, 1), "padding": ((1, 1), (0, 0)), "body": body("s8[] s8[]", "add")}
    sums = op("reduce_window", "s8[624,7]", given("s8[312,7]"), constant("s8[]", 0), **numbers)
    module, config = Module("main", computation_of([sums])[0]), Setup(vector_bytes=64).config()
    assert (
        Planned.of(module, plan_module(module, backend := backend_for(config)), backend).kernel_text(0).count("\n")
        < 10_000
    )


def test_shuffles_of_computed_vectors_of_odd_length():
    def scan(dtype, length):
        attributes = {"dimension": 0, "reverse": True, "body": body(f"{dtype}[] {dtype}[]", "xor")}
        return op(
            "cumulative", f"{dtype}[{length}]", given(f"{dtype}[{length}]"), constant(f"{dtype}[]", 0), **attributes
        )

    scans = [scan("s32", 10_747), scan("s32", 10_750), scan("s16", 10_755), scan("u8", 10_759), scan("s64", 10_747)]
    check(scans, Setup(also_for="avx512"))


def test_pair_sums_take_the_width_of_their_vectors():
    v0 = given("s16[23,26,2]", "spread", 78)
    v1 = given("s16[2,26,66]", "small", 0)
    v2 = op("dot", "s32[2,23,66]", v0, v1, lhs_batch=(2,), rhs_batch=(0,), lhs_contracting=(1,), rhs_contracting=(1,))
    check([v2], Setup(vector_bytes=16))


@pytest.mark.parametrize("scalar", ["f32[]", "f64[]"])
def test_a_cold_select_reads_only_its_operand(scalar):
    first, second, third = (given(scalar, "small", seed) for seed in range(3))
    chosen = op("compare", "pred[]", first, second, direction="GE", total_order=False)
    check([op("select", scalar, chosen, third, first)], Setup())


def test_a_long_run_of_bytes_at_an_edge_takes_no_branch_for_each_lane():
    numbers = {"window_dimensions": (33,), "window_strides": (3,), "base_dilations": (1,), "window_dilations": (1,)}
    numbers |= {"padding": ((16, 16),), "body": body("pred[] pred[]", "and")}
    windows = op("reduce_window", "pred[683]", given("pred[2048]"), constant("pred[]", True), **numbers)
    module, config = Module("main", computation_of([windows])[0]), Options(target="avx2").config()
    assert "maskedload" not in Planned.of(
        module, plan_module(module, backend := backend_for(config)), backend
    ).kernel_text(0)
    check([windows], Setup())


def test_a_start_that_is_read_from_a_staged_update_sees_the_whole_array():
    v0 = given("c128[7,25,8]", "unit", 859)
    v1 = op("bitcast", "c128[7,25,8]{2,0,1}", v0)
    v2 = op("slice", "c128[7,24,7]", v0, starts=(0, 1, 0), limits=(7, 25, 7), strides=(1, 1, 1))
    v3 = given("s32[]", "below 7", 479)
    v4 = op("bitcast", "c128[7,25,2,4]{2,0,1,3}", v1)
    v5 = op("slice", "c128[7,5,2,1]", v4, starts=(0, 1, 0, 1), limits=(7, 25, 2, 2), strides=(1, 5, 1, 1))
    v6 = op("reshape", "c128[70]", v5)
    v7 = op("slice", "c128[1]", v6, starts=(69,), limits=(70,), strides=(1,))
    v8 = op("reshape", "c128[]", v7)
    v9 = op("convert", "s32[]", v8)
    v10 = constant("s32[]", -2)
    v11 = op("dynamic_update_slice", "c128[7,25,8]{2,0,1}", v1, v2, v3, v9, v10)
    check([v11], Setup(variant="double_buffer"))


@pytest.mark.parametrize("rows, columns, block", [(64, 96, 16), (7, 90, 3), (64, 97, 4)])
def test_a_scalar_product_folds_a_block_of_sums_at_once(rows, columns, block):
    numbers = {"lhs_batch": (), "rhs_batch": (), "lhs_contracting": (1,), "rhs_contracting": (0,)}
    product = op("dot", f"f32[{rows},{columns}]", given(f"f32[{rows},40]"), given(f"f32[40,{columns}]"), **numbers)
    module, config = Module("main", computation_of([product])[0]), Options(variant="scalar").config()
    planned = Planned.of(module, plan_module(module, backend := backend_for(config)), backend)
    assert math.prod(planned.kernels[0].plan.work.tile) == block * 40
    assert "vector<" not in planned.kernel_text(0)
    check([product], Setup(variant="scalar"))


def test_a_product_of_powers_of_two_underflows_in_f32():
    x = given("f8e8m0fnu[3,11]", "bits", 320)
    check([op("multiply", "f8e8m0fnu[3,11]", x, x)], Setup(strict_ieee=True))


def test_an_input_that_one_stage_reads_rarely_is_not_staged_for_another():
    def both(table, row):
        zero = constant("u32[]", 0)
        picked = op("dynamic_slice", "s8[4,1,49]", table, zero, row, zero)
        fixed = op("slice", "s8[3,1,49]", table, starts=(0, 79, 0), limits=(3, 80, 49), strides=(1, 1, 1))
        return [picked, op("concatenate", "s8[7,1,49]", fixed, picked, dimension=0)]

    operands = given("s8[4,1140,49]"), given("u32[]")
    fused = op("fusion", "s8[4,1,49] s8[7,1,49]", *operands, body=body("s8[4,1140,49] u32[]", both))
    check(ops.results(fused), Setup(variant="double_buffer"))
