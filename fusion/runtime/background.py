"""Running one piece of work on a Python thread of its own, or with the garbage collector paused."""

from __future__ import annotations

import gc
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")

_QUICK_SWITCH_SECONDS = 2e-4
_switching = threading.Lock()
_usual_switches: list[float] = []  # one for each thread that is in `quick_switches`


def in_background(work: Callable[[], _T], name: str, daemon: bool = False) -> Future[_T]:
    """The process does not wait for a `daemon` as it exits, which no executor allows."""
    future: Future[_T] = Future()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    try:
        threading.Thread(target=run, name=name, daemon=daemon).start()
    except RuntimeError:  # no thread starts once Python is shutting down
        run()
    return future


@contextmanager
def collector_paused() -> Iterator[None]:
    """A compile makes many objects and few cycles. Scanning them took a tenth of the time of a transformer's."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextmanager
def quick_switches() -> Iterator[None]:
    """Let threads take the GIL soon. One that drives LLVM needs it between steps, and by default waits 5 ms for it."""
    with _switching:
        _usual_switches.append(_usual_switches[0] if _usual_switches else sys.getswitchinterval())
        sys.setswitchinterval(min(_usual_switches[0], _QUICK_SWITCH_SECONDS))
    try:
        yield
    finally:
        with _switching:
            usual = _usual_switches.pop()
            if not _usual_switches:
                sys.setswitchinterval(usual + 1e-7)  # Python rounds it down to whole microseconds
