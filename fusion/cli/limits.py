"""The limits on running a module: the machine's memory, and the user's patience."""

from __future__ import annotations

import argparse
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from fusion.cli.inputs import arguments_for
from fusion.machine import usable_memory_bytes
from fusion.runtime.artifact import Artifact
from fusion.runtime.background import in_background
from fusion.runtime.executable import Executable
from hlo.errors import FusionError

_T = TypeVar("_T")


def check_memory(artifact: Artifact) -> None:
    """The system would grant the pages, and kill the process only once it had touched too many."""
    sizes = [shape.bytes for shape in (*artifact.parameters, *artifact.results)]
    needed = sum(sizes) + max(sizes, default=0) + artifact.arena_bytes  # one array at a time is also drawn or saved
    if needed > (usable := usable_memory_bytes()):
        raise FusionError(f"running {artifact.name} takes {needed:,} bytes of memory, but this machine has {usable:,}")


def try_once(executable: Executable, given: Sequence[np.ndarray], arguments: argparse.Namespace) -> list[np.ndarray]:
    """The arguments for timing a module, once one call on them has kept within the limits."""
    check_memory(executable.artifact)
    inputs = arguments_for(executable.artifact.parameters, given, arguments)
    within(arguments.timeout, executable.artifact.name, partial(executable, *inputs))
    return inputs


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
