"""Predict, from the plans alone, how each case scales to many cores, and list the large kernels with few work groups.

Nothing is run. With no files it takes the suite's cases, and a few kernels that are hard to split.
"""

import argparse
import math
from pathlib import Path

import jax
import jax.numpy as jnp
from suite.case import Cases, integers, normal
from suite.peers import CASES

from emitters.ir.schedule import forks, group_count
from emitters.model.costs import cycles
from emitters.model.machines import machine_of
from emitters.model.overlap import predicted_cycles
from emitters.model.threads import distribute
from fusion.compiler import plan
from fusion.options import Options
from fusion.planning.program import Parallel, Switch, While
from fusion.planning.waves import Wave, in_waves
from hlo.read import read_module

THREADS = (8, 32, 64, 128)
ENOUGH_GROUPS = 64

HARD = Cases("hard")
HARD.add(normal(1, 4096), normal(4096, 4096))(lambda x, w: x @ w)
HARD.add(integers(8192, below=32000), normal(8192, 512))(lambda i, g: jnp.zeros((32000, 512)).at[i].add(g))
HARD.add(normal(8, 1 << 18))(lambda x: jax.nn.softmax(x))
HARD.add(normal(1 << 23))(lambda x: jnp.cumsum(x))
HARD.add(normal(1 << 23))(lambda x: jax.lax.top_k(x, 50))
_HARD_NAMES = ("decoding_matvec", "embedding_gradient", "softmax_of_8_rows", "long_cumsum", "long_top_k")


def program_cycles(planned):
    """A loop of unknown length counts once, and of several branches the longest."""
    config = planned.config
    own = {
        call: time for k in planned.kernels for time in [predicted_cycles(k.plan, config, k.inline)] for call in k.calls
    }

    def shared(count, each, estimate):
        threads = getattr(distribute(count, estimate, False, config), "threads", 1)
        return -(-count // threads) * each + machine_of(config.target).fork_cycles(threads)

    def of(step):
        match step:
            case Wave(calls, estimate):
                return shared(len(calls), sum(map(of, calls)) / len(calls), estimate)
            case While(parallel=Parallel(trips)):
                return shared(trips.total, sum(map(of, step.body)), trips.cycles)
            case While():
                return (1 if step.trips is None else step.trips) * sum(map(of, step.condition + step.body))
            case Switch():
                return max(sum(map(of, branch)) for branch in step.branches)
        return own.get(step, 0)

    return sum(map(of, in_waves(planned.program, planned.kernels, config)))


def narrow_kernels(planned, least_cycles):
    """Those that spend over `least_cycles` of one thread in loops with too few work groups."""
    for kernel in planned.kernels:
        loops = [(group_count(loop), cycles((loop,), planned.config.target)) for loop in forks(kernel.plan.schedule)]
        narrow = [(groups, time) for groups, time in loops if groups < ENOUGH_GROUPS]
        if sum(time for _, time in narrow) > least_cycles:
            yield kernel, max(narrow, key=lambda loop: loop[1])[0], sum(time for _, time in narrow)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--cycles", type=float, default=2e6, help="list narrow kernels above this (default: 2e6)")
    arguments = parser.parse_args()
    cases = [*zip(_HARD_NAMES, HARD, strict=True), *((case.name, case) for case in CASES.values())]
    sources = [(path.stem, path) for path in arguments.files] or ((name, case.lower()) for name, case in cases)
    print(f"{'predicted speedup over one thread':44}" + "".join(f"{threads:8}" for threads in THREADS))
    rows = []
    for name, source in sources:
        module = read_module(source, allow_elided=True)
        plans = {n: plan(module, Options(threads=n, cache_dir=None)) for n in (1, *THREADS)}
        rows.append([program_cycles(plans[1]) / program_cycles(plans[n]) for n in THREADS])
        print(f"{name:44}" + "".join(f"{speedup:8.1f}" for speedup in rows[-1]), flush=True)
        for kernel, groups, time in narrow_kernels(plans[ENOUGH_GROUPS], arguments.cycles):
            hero = kernel.plan.hero
            print(f"    {groups} groups in {time:.1e} cycles: {kernel.name} ({kernel.plan.emitter}), {hero.shape}")
    means = (math.prod(column) ** (1 / len(rows)) for column in zip(*rows, strict=True))
    print(f"{'geometric mean':44}" + "".join(f"{mean:8.1f}" for mean in means))


if __name__ == "__main__":
    main()
