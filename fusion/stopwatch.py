"""Timing the phases of a compile, for the log."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")


class Stopwatch:
    """The seconds that each phase of one compile took."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        """Time spent in a phase inside this one counts only for that one."""
        start, counted = time.perf_counter(), sum(self.seconds.values())
        yield
        inner = sum(self.seconds.values()) - counted
        self.seconds[name] = self.seconds.get(name, 0) + time.perf_counter() - start - inner

    def each(self, name: str, modules: Iterator[_T]) -> Iterator[_T]:
        """`modules`, with the time that it takes to make them counted as a phase."""
        while True:
            with self.phase(name):
                module = next(modules, None)
            if module is None:
                return
            yield module

    def __str__(self) -> str:
        phases = ", ".join(f"{name} {seconds * 1e3:.0f}" for name, seconds in self.seconds.items())
        return f"{sum(self.seconds.values()) * 1e3:.0f} ms ({phases})"
