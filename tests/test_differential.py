"""A short seeded slice of the differential tester, and checks that it can tell when something is wrong."""

import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tools.differential import listing
from tools.differential.campaign import draw_module
from tools.differential.generate import Focus
from tools.differential.harness import Setup, computation_of
from tools.differential.listing import as_test, body, constant, given, op
from tools.differential.model import Model, OpenResultError, Value, difference
from tools.differential.shrink import shrink


def python(*arguments):
    """In a process of its own, because the tester forks, and this one may have XLA's threads."""
    done = subprocess.run([sys.executable, *arguments], cwd=Path(__file__).parents[1], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_random_graphs():
    summary = python("-m", "tools.differential", "--seed", "0", "--count", "32")
    assert "32 passed" in summary
    assert "confirmed by interpreter" in summary and "confirmed by xla" in summary


def test_the_ops_that_the_importer_expands():
    steps = "map", "batch_norm", "random_bits", "quantised"
    summary = python("-m", "tools.differential", "--count", "8", "--elements", "24", "--xla", "0.5", "--steps", *steps)
    assert "8 passed" in summary and "confirmed by xla" in summary


def test_the_tester_outlives_a_crash():
    script = """if True:
        import os, signal
        from tools.differential.worker import WorkerDiedError, in_worker
        def work():
            yield "before"
            os.kill(os.getpid(), signal.SIGKILL)
        try:
            for item in in_worker(work):
                print(item)
        except WorkerDiedError as death:
            print(death)
    """
    assert python("-c", script) == "before\na crash with SIGKILL\n"


def test_a_match_is_exact_unless_the_model_gives_a_bound():
    zero, one = np.zeros(1, np.float32), np.ones(1, np.float32)
    assert difference(-zero, Value(zero))
    assert difference(np.nextafter(one, 2), Value(one))
    assert not difference(np.nextafter(one, 2), Value(one, np.array([2e-7])))
    assert difference(one * np.nan, Value(one, np.array([2e-7])))
    assert not difference(-(one * np.nan), Value(one * np.nan))


def test_the_model_bounds_only_what_may_vary():
    def total(style):
        x = given("f32[1000]", style)
        return op("reduce", "f32[]", x, constant("f32[]", 0), dimensions=(0,), body=body("f32[] f32[]", "add"))

    assert Model(strict_ieee=False)(total("small")).error is None
    assert 0 < Model(strict_ieee=False)(total("real")).error < 0.1
    with pytest.raises(OpenResultError):
        Model(strict_ieee=False)(op("floor", "f32[]", total("real")))


def test_the_model_moves_the_bound_of_a_scalar():
    old, new = (op("exp", "f32[]", constant("f32[]", x)) for x in (0.5, 3.0))
    model, reversed_old = Model(strict_ieee=False), op("reverse", "f32[]", old, dimensions=())
    assert model(op("dynamic_update_slice", "f32[]", reversed_old, new)).error == model(new).error > 0


def test_a_listing_rebuilds_its_graph():
    built = []
    for seed in range(1, 6):
        graphs, setup, _ = draw_module(seed, Focus())
        results = sum(graphs, ())
        names = {**vars(listing), "nan": math.nan, "inf": math.inf, "check": lambda *case: built.append(case)}
        exec(as_test("it", results, setup) + "\ntest_it()", names)
        assert computation_of(built[-1][0])[0].key == computation_of(results)[0].key
        assert built[-1][1] == setup


def test_shrinking_leaves_only_the_cause():
    x = op("abs", "s32[9]", op("negate", "s32[9]", given("s32[9]")))
    results = op("add", "s32[9]", op("clz", "s32[9]", x), x), x

    def first_failing(cases):
        return next((n for n, case in enumerate(cases) if "clz" in as_test("", *case) and case[1].masks), None)

    assert as_test("clz", *shrink((results, Setup(threads=3, masks=True)), first_failing)).splitlines() == [
        "def test_clz():",
        '    v0 = given("s32[9]", "small", 0)',
        '    v1 = op("clz", "s32[9]", v0)',
        "    check([v1], Setup(masks=True))",
    ]
