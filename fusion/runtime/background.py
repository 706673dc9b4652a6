"""Running one piece of work on a Python thread of its own, or with the garbage collector paused."""

from __future__ import annotations

import gc
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import TypeVar

_T = TypeVar("_T")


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
