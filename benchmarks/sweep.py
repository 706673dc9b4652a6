"""Time functions on shapes and types drawn at random beside XLA:CPU, and list the worst.

    python benchmarks/sweep.py --seed 1 --rounds 3 -k median -k product

Each problem goes three ways: under `jax.jit`, op by op without it, and through `fusion.compile` on NumPy arrays. The
last one's peer is a jitted function that is given NumPy arrays too. A ratio is XLA's time over ours, and one under 1
is timed again. Every result is checked against XLA's, and the status is 1 if one differs.
"""

import argparse
import math
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
from suite.families import FAMILIES, Dice, Problem

import fusion
from hlo.passes.pipeline import optimize
from hlo.read import read_module

ROUTES = ("jit", "eager", "compile")
_TURNS, _TURN_SECONDS = 2, 0.01
_PAUSE_SECONDS = 0.003  # for the other side's threads to stop spinning
_WORST = 10


def call_of(problem: Problem, route: str, backend: str) -> Callable[[], Any] | None:
    """None where `fusion.compile` cannot run the problem, since it needs JAX for LAPACK."""
    device, jitted = jax.devices(backend)[0], jax.jit(problem.function)
    if route != "compile":
        arguments = jax.device_put(list(problem.arguments), device)
        return partial(jitted if route == "jit" else problem.function, *arguments)
    if backend == "cpu":
        return lambda: jitted(*jax.device_put(list(problem.arguments), device))
    lowered = jitted.lower(*jax.device_put(list(problem.arguments), device))
    if any(op.opcode == "custom_call" for op in optimize(read_module(lowered)).entry.instructions):
        return None
    return partial(fusion.compile(lowered), *problem.arguments)


def agrees(got: Any, expected: Any) -> bool:
    """In the 2-norm, which sums in another order pass."""
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        tolerance = 0.05 if theirs.dtype.itemsize == 2 else 1e-3 * jax.numpy.issubdtype(theirs.dtype, np.inexact)
        a, b = (np.asarray(each).astype(np.complex128) for each in (ours, theirs))
        if a.shape != b.shape:
            return False
        error, size = np.linalg.norm(a[a != b] - b[a != b]), np.linalg.norm(b[np.isfinite(b)])
        if not error <= tolerance * size:
            return False
    return True


def speedup(theirs: Callable[[], Any], ours: Callable[[], Any]) -> float:
    best = {theirs: math.inf, ours: math.inf}
    for call in (theirs, ours) * _TURNS:
        time.sleep(_PAUSE_SECONDS)
        marks = [time.perf_counter()]
        while len(marks) < 3 or marks[-1] - marks[0] < _TURN_SECONDS:
            jax.block_until_ready(call())
            marks.append(time.perf_counter())
        best[call] = min(best[call], np.median(np.diff(marks)))
    return best[theirs] / best[ours]


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rounds", type=int, default=3, help="problems of each family (default: 3)")
    parser.add_argument("-k", action="append", choices=FAMILIES, metavar="FAMILY", help="only this family")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    options = parser.parse_args(words)
    ratios: dict[str, dict[str, float]] = {route: {} for route in options.routes}
    wrong = 0
    for number, name in enumerate([*FAMILIES] * options.rounds):
        if options.k and name not in options.k:
            continue
        problem = FAMILIES[name](Dice(options.seed, number))
        for route in options.routes:
            with jax.enable_x64(True):
                theirs, ours = (call_of(problem, route, backend) for backend in ("cpu", "fusion"))
                if not theirs or not ours:
                    continue
                right, ratio = agrees(ours(), theirs()), speedup(theirs, ours)
                ratio = speedup(theirs, ours) if ratio < 1 else ratio
            ratios[route][f"{number} {name} {problem}"], wrong = ratio, wrong + (not right)
            print(f"{ratio:8.2f}x {route:8}{number:4} {name} {problem}{'' if right else '  DIFFERS'}", flush=True)
    for route, own in ratios.items():
        if own:
            print(f"\n{route}: geomean {statistics.geometric_mean(own.values()):.2f}x of {len(own)}. The worst:")
            print(*(f"{own[label]:8.2f}x {label}" for label in sorted(own, key=own.__getitem__)[:_WORST]), sep="\n")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
