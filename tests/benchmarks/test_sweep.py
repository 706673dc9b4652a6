import importlib
from pathlib import Path

import jax
import numpy as np
import pytest


@pytest.fixture
def sweep(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    return importlib.import_module("sweep")


def test_every_family_traces_and_follows_its_seed(sweep):
    for number, build in enumerate(sweep.FAMILIES.values()):
        first, again = (build(sweep.Dice(3, number, most=2000)) for _ in range(2))
        assert str(first) == str(again) and jax.tree.leaves(jax.eval_shape(first.function, *first.arguments))


def test_wrong_results_are_noticed(sweep):
    floats, integers = np.float32([1, 100, -np.inf]), np.int32([5000, 2])
    assert sweep.agrees([floats + 0.01, integers], [floats, integers])
    assert not any(sweep.agrees(wrong, floats) for wrong in (floats + 1, floats * np.nan, floats[:2]))
    assert not sweep.agrees(integers + 1, integers)
