"""Time whole `jax.jit` calls on a GPU beside XLA:GPU on the same card, and print a Markdown table.

    python benchmarks/gpu.py                        # a tiny function, and the kernels and programs of run.py
    python benchmarks/gpu.py -k softmax

It needs hlo-fusion[jax-cuda]. Both sides have their arguments on the card, and multiply in full precision. A figure is
the least time for a call over several turns: once with calls queued back to back, and once with each waited for.
Every result is checked against XLA's, and the status is 1 if one differs.
"""

import argparse
import os
import statistics
import sys
import time

os.environ["FUSION_TARGET"] = "cuda"
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # XLA would take most of the card

import jax
import numpy as np
from suite.case import Case, normal
from suite.kernels import KERNELS
from suite.programs import PROGRAMS

from fusion.checking.reference import difference

TURNS, TURN_SECONDS = 5, 0.05
TINY = Case("tiny_call", "kernels", lambda x: x * 2 + 1, (normal(8),))


def seconds_for(calls, function, arguments):
    began = time.perf_counter()
    for _ in range(calls):
        pending = function(*arguments)
    jax.block_until_ready(pending)
    return (time.perf_counter() - began) / calls


def measure(case, devices):
    """For XLA and for us, the seconds of a queued call and of one that is waited for. Then how the results differ."""
    with jax.enable_x64(case.is_double):
        sides = [(case.lower(device).compile(), jax.device_put(case.arguments(), device)) for device in devices]
        expected, got = ([*map(np.asarray, function(*arguments))] for function, arguments in sides)
        narrow = any(array.dtype.itemsize < 4 for array in expected)
        calls = max(1, min(200, int(TURN_SECONDS / max(seconds_for(1, *side) for side in sides))))
        turns = [
            [(seconds_for(calls, *side), min(seconds_for(1, *side) for _ in range(calls))) for side in sides]
            for _ in range(TURNS)
        ]
    return *np.min(turns, axis=0), difference(got, expected, None if narrow else 2 * case.tolerance)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("-k", default="", metavar="WORD", help="only the cases whose names have this in them")
    options = parser.parse_args()
    jax.config.update("jax_default_matmul_precision", "highest")
    try:
        devices = jax.devices("cuda")[0], jax.devices("fusion")[0]
    except RuntimeError as error:
        print(f"error: there is no GPU here, or hlo-fusion[jax-cuda] is not installed: {error}", file=sys.stderr)
        return 2

    print(f"On {devices[0].device_kind}\n")
    print("| Case | XLA (us) | hlo-fusion (us) | Speed-up | When waited for | Note |\n|---|--:|--:|--:|--:|---|")
    ratios, wrong = [], False
    for case in (case for case in (TINY, *KERNELS, *PROGRAMS) if options.k in case.name):
        xla, ours, error = measure(case, devices)
        queued, waited = xla / ours
        ratios.append(queued)
        wrong |= bool(error)
        times = f"{xla[0] * 1e6:.1f} | {ours[0] * 1e6:.1f} | {queued:.2f}x | {waited:.2f}x"
        print(f"| {case.name} | {times} | {error or ''} |", flush=True)
    if ratios:
        print(f"\nGeomean of {len(ratios)}: {statistics.geometric_mean(ratios):.2f}x")
    return int(wrong or not ratios)


if __name__ == "__main__":
    sys.exit(main())
