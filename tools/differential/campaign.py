"""The tester's main loop: draw a module, check it in a worker, and shrink what fails."""

from __future__ import annotations

import random
import time
import traceback
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial

from fusion.native.loading import load_runtime
from fusion.options import Options
from hlo.errors import UnsupportedError
from hlo.ir import Instruction
from tools.differential import oracles
from tools.differential.generate import Focus, draw_graph
from tools.differential.harness import GpuRefusalError, MismatchError, Setup, check
from tools.differential.listing import as_test, given, op
from tools.differential.model import Model, OpenResultError
from tools.differential.shrink import Case, Results, shrink
from tools.differential.worker import WorkerDiedError, in_worker

BATCH = 4  # graphs in one module, which share the fixed cost of a compile


def draw_module(seed: int, focus: Focus) -> tuple[list[Results], Setup, Model]:
    setup = Setup.draw(random.Random(seed))
    setup = replace(setup, variant=focus.variant or setup.variant, also_for=focus.also_for or setup.also_for)
    if focus.gpu:
        drawn, setup = setup, Setup(focus.gpu, as_text=setup.as_text)
        if focus.gpu == "cuda":
            setup = replace(setup, strict_ieee=drawn.strict_ieee, donate=drawn.donate, cooperative=drawn.small_caches)
    model = Model(setup.strict_ieee)
    return [draw_graph(f"{seed} {number}", model, focus) for number in range(BATCH)], setup, model


def fault(results: Sequence[Instruction], setup: Setup, model: Model | None = None) -> tuple[str, list[str]]:
    """What goes wrong, if anything, and the emitters that ran. The text before the first colon is the kind of fault."""
    try:
        return "", check(results, setup, model)
    except OpenResultError:
        return "", []
    except MismatchError as error:
        return f"a wrong result: {error}", []
    except GpuRefusalError as refusal:
        return "", [f"refused ({refusal})"]
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        path = " < ".join(f"{frame.filename.rsplit('/')[-1]}:{frame.lineno}" for frame in frames[:-6:-1])
        return f"{type(error).__name__} in {frames[-1].name}: {str(error)[:600]} ({path})", []


def _first_failing(kind: str, cases: Sequence[Case], test: Callable[[Results, Setup], str]) -> tuple[int, str] | None:
    done = 0
    while done < len(cases):
        try:
            with closing(in_worker(partial(map, lambda case: test(*case), cases[done:]))) as outcomes:
                for outcome in outcomes:
                    if outcome.split(":")[0] == kind:
                        return done, outcome
                    done += 1
        except WorkerDiedError as death:
            if str(death) == kind:
                return done, kind
            done += 1
    return None


def report(name: str, graphs: list[Results], setup: Setup, message: str, test: Callable[[Results, Setup], str]) -> str:
    """Shrink a failure for as long as `test` finds a fault of the same kind, and give it as a test."""
    kind, messages = message.split(":")[0], [message]

    def first_failing(cases: Sequence[Case]) -> int | None:
        if found := _first_failing(kind, cases, test):
            messages.append(found[1])
        return found[0] if found else None

    cases = [*((graph, setup) for graph in graphs), (sum(graphs, ()), setup)]
    alone = first_failing(cases[:-1])
    case = shrink(cases[-1 if alone is None else alone], first_failing)
    return f"# {messages[-1]}\n{as_test(name, *case)}\n"


def _dispute(oracle: str, results: Results, setup: Setup, model: Model | None = None) -> str:
    try:
        wrong = oracles.disagreement(oracle, results, model or Model(setup.strict_ieee))
    except (OpenResultError, UnsupportedError):
        return "declined"
    return f"{oracle} differs: {wrong}" if wrong else ""


@dataclass
class Campaign:
    """`shares` has the share of graphs that each oracle sees."""

    focus: Focus
    shares: Mapping[str, float]
    disputes: bool = False
    shrinks: bool = True
    counts: Counter[str] = field(default_factory=Counter)
    emitters: Counter[str] = field(default_factory=Counter)
    shrunk: set[str] = field(default_factory=set)  # kinds of faults; the same exception is shrunk only once
    next_seed: int = 0

    def run(self, seeds: range, seconds: float) -> None:
        deadline, self.next_seed = time.monotonic() + seconds, seeds.start
        load_runtime(Options.resolve())
        check([op("negate", "f32[99]", given("f32[99]"))], Setup())  # so that no worker has to set LLVM up
        while self.next_seed < seeds.stop and time.monotonic() < deadline:
            self._until_failure(range(self.next_seed, seeds.stop), deadline)

    def summary(self) -> str:
        counts, emitters = (
            ", ".join(f"{n} {name}" for name, n in sorted(c.items())) for c in (self.counts, self.emitters)
        )
        return f"graphs: {counts}\nkernels: {emitters}\nnext seed: {self.next_seed}"

    def _work(self, seeds: range, deadline: float) -> Iterator[tuple[str, int, int, str, list[str]]]:
        """Each check is announced with the outcome `begun`, so that a crash can be laid at the right door."""
        for seed in seeds:
            if time.monotonic() > deadline:
                return
            yield "fusion", seed, 0, "begun", []
            graphs, setup, model = draw_module(seed, self.focus)
            yield "fusion", seed, 0, *fault(sum(graphs, ()), setup, model)
            rng = random.Random(f"{seed} oracles")
            for number, graph in enumerate(graphs):
                for oracle, share in self.shares.items():
                    if rng.random() < share and oracles.suits(oracle, graph):
                        yield oracle, seed, number, "begun", []
                        yield oracle, seed, number, _dispute(oracle, graph, setup, model), []

    def _until_failure(self, seeds: range, deadline: float) -> None:
        who, seed, number = "fusion", seeds.start, 0
        try:
            with closing(in_worker(partial(self._work, seeds, deadline))) as events:
                for event in events:
                    who, seed, number, outcome, emitters = event
                    self.next_seed = seed + 1
                    self.emitters.update(emitters)
                    if outcome != "begun" and self._count(who, outcome):
                        break
                else:
                    return
        except WorkerDiedError as death:
            outcome = str(death) if who == "fusion" else "declined"
            if not self._count(who, outcome):
                return
        print(f"# seed {seed}: {outcome}", flush=True)
        kind = outcome.split(":")[0]
        repeated = kind in self.shrunk and "Error in " in kind
        self.shrunk.add(kind)
        if self.shrinks and not repeated:
            graphs, setup, _ = draw_module(seed, self.focus)
            if who == "fusion":
                print(report(f"seed_{seed}", graphs, setup, outcome, lambda *case: fault(*case)[0]), flush=True)
            else:
                plain = Setup(strict_ieee=setup.strict_ieee)
                print(report(f"seed_{seed}", [graphs[number]], plain, outcome, partial(_dispute, who)), flush=True)

    def _count(self, who: str, outcome: str) -> bool:
        """Whether the outcome is to be reported."""
        if who == "fusion":
            self.counts["failed" if outcome else "passed"] += BATCH
            return bool(outcome)
        verdict = {"": "confirmed", "declined": "declined"}.get(outcome, "disputed")
        self.counts[f"{verdict} by {who}"] += 1
        return verdict == "disputed" and self.disputes
