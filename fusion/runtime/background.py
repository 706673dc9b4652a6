"""Running one piece of work on a Python thread of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable
from concurrent.futures import Future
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
