from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
import pytest

import fusion
from emitters.heroes.outside import load_emitter
from fusion.extend import Emitter, KernelPlan, Refusal, WorkDimensions, lane
from fusion.testing import check

pytest_plugins = ["pytester"]

EXAMPLES = Path(__file__).parents[3] / "examples"
REVERSE = load_emitter(EXAMPLES / "reverse_emitter.py")
NEGATE = "ENTRY main {\n x = f32[32] parameter(0)\n ROOT y = f32[32] negate(x)\n}\n// CHECK: kernel y\n"


@pytest.fixture
def case(tmp_path):
    def write(text=NEGATE):
        (tmp_path / "case.hlo").write_text(text)
        return tmp_path / "case.hlo"

    return write


def emitter(body, work=None):
    """`body(kernel, output, value)` writes the kernel, with `value(position)` for the right elements."""

    def emit(plan, checked):
        kernel = checked._kernel  # some of the faults take more than the public members allow
        body(kernel, kernel.outputs[plan.hero], lambda at: kernel.value(plan.hero, (at,)))

    return Emitter("mine", lambda fusion, _: KernelPlan(fusion, fusion.outputs[0], work or WorkDimensions()), emit)


def runs(*spans):
    return lambda _, out, value: [out.store((start + lane(n),), value(start + lane(n))) for start, n in spans]


def masked(kernel, out, value):
    odd = kernel.indices.value(lane(32) % 2).eq(1)
    out.memory.store(0, value(lane(32)), odd)


def scattered(kernel, out, value):
    out.memory.scatter(0, kernel.indices.value(lane(32) // 2), value(lane(32)))


def onto_input(kernel, out, value):
    out.store((lane(32),), value(lane(32)))
    next(iter(kernel.stored.values())).store((lane(32),), value(lane(32)))


@pytest.mark.parametrize(
    ("body", "complaint"),
    [
        (runs((0, 31)), r"never writes 1 of the 32 elements of y, first \[31\]"),
        (runs((0, 16), (8, 8), (16, 16)), r"writes 8 of the 32 elements of y, first \[8\], more than once"),
        (runs((0, 32), (32, 4)), "writes past the end of y"),
        (masked, r"never writes 16 of the 32 elements of y, first \[0\]"),
        (scattered, r"never writes 16 of the 32 elements of y, first \[16\]"),
        (onto_input, "writes to its input x"),
        (lambda _, out, value: out.store((lane(32),), out.load((lane(32),)) + value(lane(32))), "has not written"),
        (lambda _, out, value: out.store((lane(32),), value(31 - lane(32))), "differs in 32 of 32 elements"),
    ],
)
def test_the_kit_catches_a_faulty_emitter(case, body, complaint):
    with pytest.raises(AssertionError, match=complaint):
        check(case(), emitters=[emitter(body)])


def in_four_groups(kernel, out, value):
    with kernel.work_groups(4, 10) as group:
        out.store((group * 8 + lane(8),), value(group * 8 + lane(8)))


@pytest.mark.parametrize(
    ("body", "work", "complaint"),
    [
        (in_four_groups, WorkDimensions(1, 4, (8,)), "declares 1 groups .* and runs 4 work groups"),
        (runs((0, 32)), WorkDimensions(4, 1, (8,)), "declares 4 groups .* and runs 1 work groups"),
        (in_four_groups, WorkDimensions(4, 1, (2,)), "covers 8 elements, and writes 32"),
        (in_four_groups, WorkDimensions(4, 128, (32,)), "covers 16,384 elements, and writes 32"),
    ],
)
def test_the_kit_holds_an_emitter_to_its_work_dimensions(case, body, work, complaint):
    check(case(), emitters=[emitter(in_four_groups, WorkDimensions(4, 1, (8,)))])
    with pytest.raises(AssertionError, match=complaint):
        check(case(), emitters=[emitter(body, work)])


def test_repeated_writes_can_be_allowed(case):
    check(case(NEGATE + "// WRITES: repeatedly\n"), emitters=emitter(runs((0, 32), (8, 8))))


@pytest.mark.parametrize("line", ["OPTIONS: threads=0", "OPTIONS: colour=red", "WRITES: twice", "TOLERANCE: some"])
def test_a_bad_directive_names_its_line(case, line):
    with pytest.raises(fusion.FusionError, match=r"case\.hlo:6: "):
        check(case(f"{NEGATE}// {line}\n"))


def test_pytest_collects_only_files_with_check_lines(pytester):
    pytester.makefile(".hlo", wrong=NEGATE + "// CHECK: arith.mulf\n", plain=NEGATE.partition("//")[0])
    result = pytester.runpytest_inprocess("-k", "ir or plain", "-p", "no:xdist")
    result.assert_outcomes(failed=1, deselected=2)
    result.stdout.fnmatch_lines(["*arith.negf*", '*wrong.hlo:6: *Couldn*t match "arith.mulf"*'])


def test_a_claimed_op_gets_its_own_kernel_even_in_a_loop():
    def function(x):
        return jax.lax.fori_loop(0, 3, lambda _, v: (v * 2)[::-1, ::-1] + x, x)

    x = np.arange(60, dtype=np.int32).reshape(20, 3)
    executable = fusion.compile(jax.jit(function).lower(x), emitters=[REVERSE])
    assert "reverse" in [kernel.emitter for kernel in executable.kernels]
    np.testing.assert_array_equal(executable(x)[0], function(x))


def test_the_cache_never_answers_for_an_outside_emitter(tmp_path):
    for mine, name in ((REVERSE, "reverse"), (replace(REVERSE, plan=lambda *_: Refusal("no")), "loop")):
        assert fusion.compile(EXAMPLES / "reverse.hlo", emitters=[mine], cache_dir=tmp_path).kernels[0].emitter == name


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"emitters": "missing.py"}, "cannot load the emitter in missing.py"),
        ({"emitters": "json"}, "does not define EMITTER"),
        ({"emitters": [3]}, "option emitters"),
        ({"emitters": [replace(REVERSE, name="loop")]}, "two emitters are named loop"),
        ({"disable": "tield"}, "cannot disable tield"),
    ],
)
def test_bad_emitter_names_are_refused(options, cause):
    with pytest.raises(fusion.FusionError, match=cause):
        fusion.compile(NEGATE, **options)
