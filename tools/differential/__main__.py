"""python -m tools.differential --seed S --count N"""

from __future__ import annotations

import argparse
import os
import sys
from contextlib import nullcontext

# Before NumPy and XLA load: the workers are forked, and XLA's best code is not worth its compile time here.
os.environ["OPENBLAS_NUM_THREADS"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

from fusion.options import VARIANT_NAMES
from hlo.dtypes import BY_NAME
from tools.differential.campaign import BATCH, Campaign
from tools.differential.generate import STEPS, Focus
from tools.differential.harness import OTHER_TARGETS
from tools.gpu_emulator.fake_cuda import FakeCuda, install


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.differential", description="Test the compiler on random graphs."
    )
    parser.add_argument("--seed", type=int, default=0, help=f"of the first module; each holds {BATCH} graphs")
    parser.add_argument("--count", type=int, default=400, help="how many graphs to test")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="start no module after this long")
    parser.add_argument("--steps", nargs="+", choices=STEPS, default=(), help="draw only these steps")
    parser.add_argument("--types", nargs="+", choices=BY_NAME, default=(), help="favour these element types")
    parser.add_argument("--elements", type=int, default=0, help="about how large every graph's arrays are")
    parser.add_argument("--variant", choices=VARIANT_NAMES, default="", help="compile with only this variant")
    parser.add_argument("--also-for", choices=OTHER_TARGETS, default="", help="compile each module for this target too")
    parser.add_argument("--gpu", choices=("cuda", "vulkan"), default="", help="run on this GPU target, and not the CPU")
    parser.add_argument("--emulate", action="store_true", help="with --gpu cuda: on the emulator, and not a card")
    parser.add_argument("--interpreter", type=float, default=1, help="the share of small graphs to interpret as well")
    parser.add_argument("--xla", type=float, default=0.1, help="the share of graphs to run on XLA as well")
    parser.add_argument("--disputes", action="store_true", help="print the graphs on which an oracle differs")
    parser.add_argument("--no-shrink", action="store_true", help="report a failure without shrinking it")
    given = parser.parse_args()
    focus = Focus(tuple(given.steps), tuple(given.types), given.elements, given.variant, given.also_for, given.gpu)
    campaign = Campaign(
        focus, {"interpreter": given.interpreter, "xla": given.xla}, given.disputes, not given.no_shrink
    )
    with install(FakeCuda()) if given.emulate else nullcontext():
        campaign.run(range(given.seed, given.seed - (-given.count // BATCH)), given.seconds)
    print(campaign.summary())
    return int(campaign.counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
