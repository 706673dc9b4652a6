import re

import pytest

from benchmarks.lanewise_kernels import Loop, assembly
from emitters.ir.target import Config
from emitters.values.elemental import apply, convert
from fusion.targets import resolve_target
from hlo.dtypes import BF16, F16, F32, F64, S8, S32, S64, U64
from hlo.opcodes import OPCODES

FLOAT_OPS = [
    op
    for op in OPCODES.values()
    if op.kind == "elementwise" and "f" in op.types and not op.attributes and op.name not in ("complex", "is_finite")
]


def text_of(loop, target):
    return assembly(loop, Config(resolve_target(target)))


def arithmetic(body, dtype=F32):
    """The AVX2 instructions for one register of results, without moves."""
    names = re.findall(r"^\t(v\w+)", text_of(Loop(body, [dtype], [dtype], 8), "avx2"), re.MULTILINE)
    return [name for name in names if not re.match("vmov|vp?broadcast|vzeroupper|vxorps|vpxor|vpcmpeqd", name)]


@pytest.mark.parametrize(
    ("target", "dtype", "lanes"), [("avx2", F32, 1), ("avx512", F32, 16), ("neon", F64, 2)], ids=str
)
def test_no_float_op_calls_a_library(target, dtype, lanes):
    def body(*values):
        return [apply(op.name, values[: op.arity]) for op in FLOAT_OPS]

    text = text_of(Loop(body, [dtype] * 3, [dtype] * len(FLOAT_OPS), lanes), target)
    assert not re.search(r"^\t(callq?|bl)\t", text, re.MULTILINE)


@pytest.mark.parametrize("target", ["avx2", "avx512", "neon"])
@pytest.mark.parametrize("lanes", [1, 3])
def test_no_half_precision_op_calls_a_library(target, lanes):
    others = [F64, S8, S64, U64, BF16]

    def body(x, y, *values):
        results = [apply(op, [x, y, x][: OPCODES[op].arity]) for op in ("add", "maximum", "floor", "sqrt", "fma")]
        return results + [convert(value, F16) for value in values] + [convert(x, dtype) for dtype in others]

    text = text_of(Loop(body, [F16, F16, *others], [F16] * 10 + others, lanes), target)
    assert not re.search(r"^\t(callq?|bl)\t", text, re.MULTILINE)


@pytest.mark.parametrize(("op", "limit"), [("exp", 14), ("tanh", 16), ("logistic", 14), ("log", 20), ("erf", 23)])
def test_the_common_transcendentals_stay_short(op, limit):
    assert len(arithmetic(lambda x: apply(op, [x]))) <= limit


def test_relu_takes_two_instructions():
    assert len(arithmetic(lambda x: apply("maximum", [x, x.like(0)]))) == 2


def test_integer_vectors_are_not_divided_lane_by_lane():
    text = text_of(
        Loop(lambda x, y: [apply("divide", [x, y]), apply("remainder", [x, x.like(7)])], [S32] * 2, [S32] * 2, 8),
        "avx2",
    )
    assert "idiv" not in text
