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
from fusion.compiler import plan
from fusion.options import Options
from fusion.planning.origins import origins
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


def seconds(planned):
    """A loop of unknown length counts once."""
    runs = {fusion: origin.runs for fusion, origin in origins(planned.block).items()}
    calls = ((kernel, sum(runs[call.plan.fusion] for call in kernel.calls)) for kernel in planned.kernels)
    return sum(count * planned.backend.predicted_seconds(kernel) for kernel, count in calls)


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
        rows.append([seconds(plans[1]) / seconds(plans[n]) for n in THREADS])
        print(f"{name:44}" + "".join(f"{speedup:8.1f}" for speedup in rows[-1]), flush=True)
        for kernel, groups, time in narrow_kernels(plans[ENOUGH_GROUPS], arguments.cycles):
            hero = kernel.plan.hero
            print(f"    {groups} groups in {time:.1e} cycles: {kernel.name} ({kernel.plan.emitter}), {hero.shape}")
    means = (math.prod(column) ** (1 / len(rows)) for column in zip(*rows, strict=True))
    print(f"{'geometric mean':44}" + "".join(f"{mean:8.1f}" for mean in means))


if __name__ == "__main__":
    main()
