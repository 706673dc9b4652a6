"""Emitters that use only what the manual documents, and the mistakes that their authors make."""

import pytest

import fusion
from fusion.extend import Emitter, KernelPlan, Refusal, WorkDimensions, lane
from fusion.testing import check

ROW_MAXIMUM = """greater { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] maximum(a, b) }
ENTRY main {
  x = f32[20,37] parameter(0)
  least = f32[] constant(-inf)
  ROOT top = f32[20] reduce(x, least), dimensions={1}, to_apply=greater
}
// CHECK: kernel top: mine"""


def plan(fusion, config):
    hero = fusion.outputs[0]
    return KernelPlan(fusion, hero, WorkDimensions(20, 1, (1,))) if hero.opcode == "reduce" else Refusal("no")


def emitter(row_result, plan=plan, claims=lambda op: op.opcode == "reduce"):
    def emit(plan, kernel):
        with kernel.work_groups(20, cycles=10) as row:
            kernel.outputs[plan.hero].store((row,), row_result(kernel, plan.hero.operands[0], row))

    return Emitter("mine", plan, emit, claims)


def maximum(kernel, x, row):
    start = kernel.constant(float("-inf"), x.dtype).splat(8)
    (wide,) = kernel.fold(0, 4, [start], lambda k, most: [most[0].max(kernel.value(x, (row, k * 8 + lane(8))))])
    result = wide.lane(0)
    for other in [wide.lane(n) for n in range(1, 8)] + [kernel.value(x, (row, n)) for n in range(32, 37)]:
        result = (other > result).select(other, result)
    return result


def test_a_reduction_along_rows_passes_the_kit(tmp_path):
    (tmp_path / "case.hlo").write_text(ROW_MAXIMUM)
    check(tmp_path / "case.hlo", emitters=[emitter(maximum)])


def leaked(kernel, x, row):
    with kernel.loop(0, 3) as k:
        inner = kernel.value(x, (row, k))
    return inner + 1


@pytest.mark.parametrize(
    ("mistake", "lines_down", "cause"),
    [
        (lambda kernel, x, row: kernel.load(x), 0, "AttributeError: .* no attribute 'load'"),
        (lambda kernel, x, row: kernel.value(x, (row,)), 0, r"x is f32\[20,37\], so its index is a tuple of 2"),
        (lambda kernel, x, row: kernel.value(x, (row, row * row)), 0, "TypeError"),
        (lambda kernel, x, row: kernel.fold(0, 4, [0.0], None), 0, "must be a list of values"),
        (lambda k, x, row: k.fold(0, 4, [k.value(x, (0, 0))], lambda *_: [k.value(x, (0, lane(4)))]), 0, "`splat`"),
        (lambda kernel, x, row: 1 if kernel.value(x, (row, 0)) > 0 else 0, 0, "no truth value"),
        (leaked, 3, "used outside its loop"),
    ],
    ids=range(7),
)
def test_a_mistake_names_the_emitters_own_line(mistake, lines_down, cause):
    line = mistake.__code__.co_firstlineno + lines_down
    with pytest.raises(fusion.FusionError, match=f"the emitter mine fails at {__file__}:{line}: .*{cause}"):
        fusion.compile(ROW_MAXIMUM, emitters=[emitter(mistake)])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ({"plan": lambda fusion, config: fusion.hero}, r"at .*test_outside_emitters.py:\d+: AttributeError"),
        ({"claims": lambda op: op["axis"]}, r"at .*test_outside_emitters.py:\d+: KeyError: 'axis'"),
        ({"plan": lambda fusion, config: None}, "must return a KernelPlan .* or a Refusal, not None"),
    ],
)
def test_a_mistake_in_planning_is_the_emitters_too(parts, message):
    with pytest.raises(fusion.FusionError, match=f"the emitter mine fails.*{message}"):
        fusion.compile(ROW_MAXIMUM, emitters=[emitter(maximum, **parts)])
