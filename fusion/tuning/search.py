"""The search: one choice at a time, each raced against the best so far, and checked against the untuned kernel."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from emitters.dispatch import classify
from emitters.ir.plan import KernelPlan
from emitters.ir.target import Tuning
from fusion.backends import backend_for
from fusion.checking.reference import difference
from fusion.compiler import load
from fusion.measuring.timing import BoundCall
from fusion.options import Options
from fusion.planning.kernels import SharedKernel
from fusion.planning.planned import Planned
from fusion.planning.steps import Block, Launch
from fusion.tuning.space import knobs
from fusion.tuning_records import Record, save_record, target_digest
from hlo.ir import Computation, Module
from hlo.shape import Shape

_LEAST_GAIN = 1.03  # a candidate has to win by this, and then again in a second race
_TURNS, _TURN_SECONDS = 4, 0.004
_SWEEPS = 2  # a choice may be worth another look once the others have changed


@dataclass
class TuningOutcome:
    """`wrong` has the candidates whose results differed from the untuned kernel's."""

    kernel: str
    tuning: Tuning
    seconds: float
    untuned_seconds: float
    tried: int
    wrong: list[Tuning]


class KernelSearch:
    """Tunes one kernel on its own, on the arrays that `draw` gives. Each gain is saved as soon as it is found."""

    def __init__(
        self,
        planned: Planned,
        kernel: SharedKernel,
        options: Options,
        cache_dir: Path,
        draw: Callable[[Sequence[Shape]], list[np.ndarray]],
    ) -> None:
        self._kernel, self._config, self._cache_dir = kernel, planned.config, cache_dir
        self._options = replace(options, profile=True)
        untuned = self._planned(Tuning())
        self._seen = {untuned.kernel_text(0)}
        executable = load(untuned, self._options)
        self._untuned = self._best = BoundCall(executable, draw(executable.artifact.parameters))
        self._untuned()
        self._expected = [result.copy() for result in self._untuned.results]
        (seconds,) = _race([self._untuned])
        self.outcome = TuningOutcome(kernel.name, Tuning(), seconds, seconds, 0, [])

    def run(self, deadline: float, progress: Callable[[float], None]) -> TuningOutcome:
        """`progress` is told the share of the candidates that are done. `deadline` is by `time.monotonic`."""
        if earlier := dict(self._config.records).get(self._kernel.plan.fusion.key):
            self._try(earlier)
        for share, tuning in self._candidates():
            if time.monotonic() >= deadline:
                break
            self._try(tuning)
            progress(share)
        if self._best is not self._untuned:
            self.outcome.untuned_seconds, self.outcome.seconds = _race([self._untuned, self._best])
            if self.outcome.seconds >= self.outcome.untuned_seconds:  # its wins were noise
                self.outcome.tuning, self.outcome.seconds = Tuning(), self.outcome.untuned_seconds
        self._save()
        return self.outcome

    def _candidates(self) -> Iterator[tuple[float, Tuning]]:
        choices = [(name, value) for name, values in knobs(self._kernel.plan, self._config).items() for value in values]
        for sweep in range(_SWEEPS):
            start = self.outcome.tuning
            for number, (name, value) in enumerate(choices, sweep * len(choices) + 1):
                yield number / (_SWEEPS * len(choices)), replace(self.outcome.tuning, **{name: value})  # type: ignore
            if self.outcome.tuning == start:
                return

    def _planned(self, tuning: Tuning) -> Planned:
        """Through a record, as a later compile will plan it."""
        fusion, name = self._kernel.plan.fusion, self._kernel.name
        config = replace(self._config, records=frozenset([(fusion.key, tuning)]))
        computation = Computation(name, fusion.inputs, fusion.outputs)
        plan = classify(fusion, backend := backend_for(config))
        assert isinstance(plan, KernelPlan)  # a tuning changes choices, and the loop emitter takes what is left
        return Planned.of(Module(name, computation), Block(computation, (Launch(plan),)), backend)

    def _try(self, tuning: Tuning) -> None:
        planned = self._planned(tuning)
        text = planned.kernel_text(0)
        if text in self._seen or planned.kernels[0].plan.emitter != self._kernel.plan.emitter:
            return
        self._seen.add(text)
        self.outcome.tried += 1
        candidate = self._untuned.with_executable(load(planned, self._options))
        for result in candidate.results:  # so that an element that it fails to write is noticed
            result.reshape(-1).view(np.uint8)[:] = 0xFF
        candidate()
        if difference(candidate.results, self._expected):
            self.outcome.wrong.append(tuning)
            return
        for _ in range(2):
            best, seconds = _race([self._best, candidate])
            if seconds * _LEAST_GAIN > best:
                return
        self._best, self.outcome.tuning, self.outcome.seconds = candidate, tuning, seconds
        self._save()

    def _save(self) -> None:
        target, found = self._config.target, self.outcome
        record = Record(self._kernel.plan.fusion.key, target.cpu, target_digest(target), found.tuning, found.kernel)
        save_record(self._cache_dir, replace(record, seconds=found.seconds, untuned_seconds=found.untuned_seconds))


def _race(calls: Sequence[BoundCall]) -> list[float]:
    """The least time of each one's kernel, by the driver's own clock. They take turns, so that noise meets them all."""
    best = [math.inf] * len(calls)
    for _ in range(_TURNS):
        for number, call in enumerate(calls):
            end, done = time.perf_counter() + _TURN_SECONDS, False
            call.executable.profile(reset=True)
            while not done:
                call()
                best[number] = min(best[number], sum(row.seconds for row in call.executable.profile(reset=True)))
                done = time.perf_counter() >= end
    return best
