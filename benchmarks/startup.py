"""Time the whole scripts in `scripts/`, from the start of Python to its exit, beside stock JAX.

A first run has an empty cache, and a second finds what the first left. Stock JAX has no cache by default, so it is also
timed with its own, set to keep everything. A ratio is stock's time over ours, each the least of some turns. A script
prints one number, and the status is 1 if ours is more than 1% from stock's.
"""

import argparse
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPTS = sorted(Path(__file__).with_name("scripts").glob("*.py"))
_KEEP_ALL = {"JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0", "JAX_PERSISTENT_CACHE_MIN_ENTRY_SIZE_BYTES": "-1"}


def run(script: Path, **variables: str) -> tuple[float, float]:
    """The seconds that it took, and the number that it printed."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    start = time.perf_counter()
    output = subprocess.run([sys.executable, script], env=environment | variables, check=True, capture_output=True)
    return time.perf_counter() - start, float(output.stdout)


def turn(script: Path) -> list[tuple[float, float]]:
    """Stock, stock from its cache, and our first and second runs."""
    with tempfile.TemporaryDirectory() as theirs, tempfile.TemporaryDirectory() as ours:
        cached = [run(script, JAX_PLATFORMS="cpu", JAX_COMPILATION_CACHE_DIR=theirs, **_KEEP_ALL) for _ in range(2)]
        own = [run(script, JAX_PLATFORMS="fusion", FUSION_CACHE_DIR=ours) for _ in range(2)]
        return [run(script, JAX_PLATFORMS="cpu"), cached[1], *own]


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("-k", action="append", choices=[path.stem for path in SCRIPTS], help="only this script")
    parser.add_argument("--turns", type=int, choices=range(1, 100), default=3, metavar="N", help="(default: 3)")
    options = parser.parse_args(words)
    print("| Script | Stock s | First run | Second run | Second run, against stock's cache |\n|---|--:|--:|--:|--:|")
    rows, wrong = [], False
    for script in (path for path in SCRIPTS if not options.k or path.stem in options.k):
        turns = [turn(script) for _ in range(options.turns)]
        stock, cached, first, second = (min(seconds for seconds, _ in runs) for runs in zip(*turns, strict=True))
        differs = not all(math.isclose(number, runs[0][1], rel_tol=0.01) for runs in turns for _, number in runs)
        rows.append((stock / first, stock / second, cached / second))
        ratios, wrong = " | ".join(f"{ratio:.2f}x" for ratio in rows[-1]), wrong or differs
        print(f"| `{script.stem}`{' DIFFERS' * differs} | {stock:.2f} | {ratios} |", flush=True)
    means = " | ".join(f"{statistics.geometric_mean(column):.2f}x" for column in zip(*rows, strict=True))
    print(f"| Geomean | | {means} |")
    return int(wrong)


if __name__ == "__main__":
    sys.exit(main())
