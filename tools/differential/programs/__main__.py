"""python -m tools.differential.programs --seed S --count N"""

from __future__ import annotations

import argparse
import os
import sys
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from itertools import chain

from tools.differential.programs.draw import Program, draw_program, simpler
from tools.differential.worker import WorkerDiedError, in_worker

_PROGRAMS_PER_WORKER = 200  # JAX's caches only grow
_HANG_SECONDS = 240


def _verdicts(programs: Sequence[Program]) -> Iterator[str]:
    from tools.differential.programs.compare import verdicts  # only in a worker: JAX's threads do not survive a fork

    return chain.from_iterable(map(verdicts, programs))


def outcomes(programs: Sequence[Program]) -> Iterator[tuple[Program, str]]:
    done = 0
    while done < len(programs):
        work, of_stock = partial(_verdicts, programs[done : done + _PROGRAMS_PER_WORKER]), True
        try:
            with closing(in_worker(work, _HANG_SECONDS)) as found:
                for refusal in found:
                    of_stock, done = False, done + 1
                    fault = next(found)
                    yield programs[done - 1], f"declined: {refusal}" if refusal else fault
                    of_stock = True
        except WorkerDiedError as death:
            done += of_stock
            yield programs[done - 1], f"declined: {death}" if of_stock else str(death)


def shrunk(program: Program, outcome: str) -> tuple[Program, str]:
    kind = outcome.split(":")[0]
    while found := next((each for each in outcomes(list(simpler(program))) if each[1].split(":")[0] == kind), None):
        program, outcome = found
    return program, outcome


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m tools.differential.programs", description="Compare the JAX backend with stock JAX."
    )
    parser.add_argument("--seed", type=int, default=0, help="of the first program; odd seeds have several devices")
    parser.add_argument("--count", type=int, default=100, help="how many programs to draw")
    parser.add_argument("--no-shrink", action="store_true", help="report a failure without shrinking it")
    given = parser.parse_args()
    os.environ.update(JAX_PLATFORMS="cpu,fusion", JAX_NUM_CPU_DEVICES="4", FUSION_FALLBACK="error")
    os.environ.setdefault("FUSION_CACHE_DIR", "off")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")  # XLA warns of each sharding that it finds wasteful
    os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")  # LLVM's level: the HLO passes all run
    counts: Counter[str] = Counter()
    for program, outcome in outcomes([draw_program(given.seed + number) for number in range(given.count)]):
        if not outcome:
            counts["passed on several devices" if program.devices > 1 else "passed on one device"] += 1
        elif outcome.startswith("declined"):
            counts["that stock JAX cannot run"] += 1
            print(f"# seed {program.seed}: {outcome}", flush=True)
        else:
            counts["failed"] += 1
            if not given.no_shrink:
                program, outcome = shrunk(program, outcome)
            facts = ", ".join(f"{name} {getattr(program, name)}" for name in ("mesh", "spec", "shape", "donated"))
            print(f"# seed {program.seed}: {outcome}\n# {facts}\n{program.source()}\n", flush=True)
    print("programs:", ", ".join(f"{count} {name}" for name, count in sorted(counts.items())))
    return int(counts["failed"] > 0)


if __name__ == "__main__":
    sys.exit(main())
