import re

import numpy as np
import pytest
from mlir import ir

import fusion
from emitters.heroes.nanokernel import isa
from emitters.heroes.nanokernel.brgemm import Arguments, Brgemm, DepthLoop
from emitters.values.builder import Builder, new_context
from emitters.values.builder.memory import Memory
from fusion.options import Options
from fusion.toolchain.pipeline import stages
from hlo import dtypes
from tests.emitters.nanokernel.cases import (
    BF16,
    F32,
    Case,
    check,
    config_for,
    convolution,
    einsum,
    lowered,
    matmul,
    planned,
)
from tests.emitters.nanokernel.emulation import emulated

S8, U8, S32 = np.int8, np.uint8, np.int32
on_avx2 = pytest.mark.skipif("avx2" not in config_for().target.features, reason="these kernels also use AVX2")


def used(plans):
    names = {name for plan in plans for name in re.findall(r"sums by (\w+)", str(plan.schedule_lines()))}
    return {each for each in vars(isa).values() if isinstance(each, isa.Multiplier) and each.name in names}


def constant_weights(case):
    return Case(lambda a: case.function(a, case.arguments[1]), case.arguments[:1], lambda a: case.expected())


def bf16_cases():
    return [
        matmul(67, 131, 70, BF16, F32),
        matmul(6, 64, 192, BF16, F32),
        matmul(6, 64, 75, BF16, F32),
        einsum("mk,nk->mn", (270, 2601), (45, 2601), BF16, F32),
        convolution((1, 9, 9, 7), (3, 3, 7, 32), dtype=BF16, result=F32),
        constant_weights(matmul(64, 64, 192, BF16, F32)),
    ]


def integer_cases():
    extreme = matmul(64, 256, 64, S8, S32)
    extreme.arguments[0][:32], extreme.arguments[0][32:], extreme.arguments[1][:] = -128, 127, -128
    return [
        extreme,
        matmul(67, 131, 170, S8, S32),
        einsum("bmk,bnk->bmn", (2, 70, 5003), (2, 145, 5003), S8, S32),
        matmul(67, 131, 70, U8, S32),
        Case(lambda a, b: a.astype(S32) @ b.astype(S32), matmul(40, 64, 70, U8, S32, S8).arguments),
        convolution((1, 12, 12, 31), (3, 3, 31, 64), dtype=S8, result=S32),
        constant_weights(matmul(64, 128, 192, S8, S32)),
    ]


@pytest.mark.parametrize("wide", [False, True])
def test_this_machines_own_instructions_for_dots(wide):
    config = config_for(wide)
    found = used(check([*bf16_cases(), *integer_cases()], config))
    features = config.target.features
    assert (isa.DOT_U8_S8 in found) == (("avx512vnni" if wide else "avxvnni") in features)
    assert (isa.DOT_BF16 in found) == (wide and "avx512bf16" in features)


@on_avx2
def test_avx512_bf16_in_both_layouts():
    assert used(emulated(bf16_cases(), "avx512bf16", wide=True)) >= {isa.DOT_BF16, isa.DOT_BF16_FLAT}


@on_avx2
def test_avx_ne_convert():
    assert isa.NE_CONVERT in used(emulated(bf16_cases()[:3], "avxneconvert", wide=False))


@on_avx2
@pytest.mark.parametrize(("features", "wide"), [("avx512vnni", True), ("avxvnni", False)])
def test_vnni_never_saturates(features, wide):
    assert used(emulated(integer_cases(), features, wide)) == {isa.DOT_U8_S8, isa.DOT_S16}


@on_avx2
def test_amx():
    cases = [*bf16_cases()[::3], *integer_cases()[:3]]
    assert used(emulated(cases, "amx-bf16 amx-int8", wide=True, name="amx")) == {isa.AMX_BF16, isa.AMX_S8}


def texts(modules, config):
    with new_context(), ir.Location.unknown():
        return dict(stages(modules(), config))


def test_the_three_steps_print():
    plan = planned([matmul(60, 64, 64)], config_for(target="avx2"))
    found = texts(lambda: [plan.emit_kernel(plan.kernels[0])], plan.config)
    assert "linalg.generic" in found["emitted"]
    assert all(f"vector.{op}" in found["vectorize-brgemms"] for op in ("contract", "transfer_read", "transfer_write"))
    assert found["lower-nanokernels"].count("math.fma") == 12


INSTRUCTIONS = {
    "fma_f32": r"vfmadd\d+ps|fmla",
    "fma_f64": r"vfmadd\d+pd|fmla",
    "widen_f16": r"vfmadd\d+ps",
    "widen_bf16": r"vfmadd\d+ps|fmla",
    "ne_convert": r"vfmadd\d+ps",
    "dot_bf16": "vdpbf16ps",
    "dot_bf16_flat": "vdpbf16ps",
    "madd_s16": "vpmaddwd",
    "dot_s16": "vpdpwssd",
    "dot_u8_s8": "vpdpbusd",
    "mul_s32": "vpmulld|mla",
    "amx_bf16": "tdpbf16ps",
    "amx_s8": "tdpbssd",
}


@pytest.mark.parametrize(
    ("target", "arch", "types"),
    [
        ("avx2", "haswell", "f32 f64 f16 bf16 s8"),
        ("avx2", "arrowlake", "bf16 s8"),
        ("avx512", "skylake-avx512", "f32 f64 f16 bf16 s8"),
        ("avx512", "znver5", "f32 bf16 s8"),
        ("amx", "sapphirerapids", "bf16 s8"),
        ("neon", "neoverse-n1", "f32 f64"),
    ],
)
def test_no_inner_loop_spills(target, arch, types):
    config = Options.resolve(target=target, arch=arch).config()
    pairs = [
        (t, dtypes.S32 if t.is_integer else t if t.bits == 64 else dtypes.F32)
        for t in map(dtypes.from_name, types.split())
    ]
    found = dict.fromkeys(m for dtype, sums in pairs for m in isa.multipliers(dtype, dtype, sums, config))
    blocks = [block for multiplier in found for block in isa.blocks(multiplier, 840, 1024, config)]
    blocks = [block for block in blocks if target != "amx" or block.multiplier.tiles]
    brgemms = [
        Brgemm(b, (DepthLoop(0, b.multiplier.group, 1024),), 512 if b.multiplier.flat else 1, row_stride=1024)
        for b in blocks
    ]

    def modules():
        module = ir.Module.create()
        builder = Builder(module, "caller", [], config)
        zero = builder.index(0)
        for brgemm in brgemms:
            types = brgemm.block.multiplier.a, brgemm.block.multiplier.b, brgemm.block.multiplier.accumulator
            memories = [Memory.on_stack(builder, dtype, 1) for dtype in types]
            rows = [zero] * (brgemm.block.rows // brgemm.height)
            brgemm.call(builder, Arguments(*memories, zero, zero, zero, zero > 0, rows))
        builder.finish()
        return [module]

    assembly = texts(modules, config)["asm"]
    faults = {}
    for brgemm in brgemms:
        function = assembly.split(f"\n{brgemm.name}:")[1].split(".Lfunc_end")[0]
        block, instruction = brgemm.block, INSTRUCTIONS[brgemm.block.multiplier.name]
        loops = (match[0] for match in re.finditer(r"(?s)\n(\.LBB\w+):((?!\.LBB\w+:).)*\s\1(?=\n)", function))
        loop = next(loop for loop in loops if re.search(instruction, loop))
        products = len(re.findall(instruction, loop))
        if re.search(r"%rsp|\bsp\b", loop) or products != block.rows // brgemm.height * block.vectors:
            faults[brgemm.name] = loop
    assert not faults, "\n".join([*faults, *faults.values()])


@pytest.mark.parametrize(("target", "arch"), [("neon", None), ("amx", None), ("avx2", "sierraforest")])
def test_a_target_that_this_cpu_lacks_is_an_error_to_run(target, arch):
    if config_for(target=target, arch=arch).target.features <= config_for().target.features:
        pytest.skip(f"this machine runs {target}")
    case = matmul(64, 64, 64, BF16, F32)
    with pytest.raises(fusion.FusionError, match="cannot run on this machine"):
        fusion.compile(lowered([case]), target=target, arch=arch)(*case.arguments)
