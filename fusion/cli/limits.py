"""The limits on running a module: the machine's memory, and the user's patience."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import TypeVar

from fusion.machine import usable_memory_bytes
from fusion.runtime.artifact import Artifact
from fusion.runtime.background import in_background
from hlo.errors import FusionError

_T = TypeVar("_T")


def check_memory(artifact: Artifact) -> None:
    """The system would grant the pages, and kill the process only once it had touched too many."""
    sizes = [shape.bytes for shape in (*artifact.parameters, *artifact.results)]
    needed = sum(sizes) + max(sizes, default=0) + artifact.arena_bytes  # one array at a time is also drawn or saved
    if needed > (usable := usable_memory_bytes()):
        raise FusionError(f"running {artifact.name} takes {needed:,} bytes of memory, but this machine has {usable:,}")


def within(seconds: float, name: str, call: Callable[[], _T]) -> _T:
    """Native code cannot be interrupted, so it runs on a thread that a time limit or Ctrl-C can leave behind."""
    outcome = in_background(call, name, daemon=True)
    try:
        return outcome.result(min(seconds, threading.TIMEOUT_MAX))
    except TimeoutError:
        raise FusionError(
            f"{name} is still running after {seconds:g} seconds: a loop may never end on these arguments, "
            "or it needs a longer --timeout"
        ) from None
