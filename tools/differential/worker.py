"""Running work in a forked child, so that the tester outlives a crash or a hang."""

from __future__ import annotations

import os
import pickle
import signal
import sys
import traceback
from collections.abc import Callable, Generator, Iterator
from typing import TypeVar

Item = TypeVar("Item")

_CPU_SECONDS = 60  # for one item
_WALL_SECONDS = 900  # a deadlock uses no CPU


class WorkerDiedError(Exception):
    pass


def in_worker(work: Callable[[], Iterator[Item]], wall_seconds: float = _WALL_SECONDS) -> Generator[Item, None, None]:
    """What `work` yields. The child ends when this iterator is closed."""
    sys.stdout.flush()
    reading, writing = os.pipe()
    if not (child := os.fork()):
        os.close(reading)
        _serve(work, writing, wall_seconds)
    os.close(writing)
    try:
        with os.fdopen(reading, "rb") as pipe:
            while pipe.peek(1):
                yield pickle.load(pipe)
    except BaseException:
        os.kill(child, signal.SIGKILL)
        raise
    finally:
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    if status > 0:
        raise RuntimeError("the tester itself failed")
    if status:
        hangs = -status in (signal.SIGPROF, signal.SIGALRM)
        raise WorkerDiedError("a hang" if hangs else f"a crash with {signal.Signals(-status).name}")


def _serve(work: Callable[[], Iterator[Item]], descriptor: int, wall_seconds: float) -> None:
    def wind_up() -> None:
        signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
        signal.setitimer(signal.ITIMER_REAL, wall_seconds)

    status = 1
    try:
        with os.fdopen(descriptor, "wb") as pipe:
            wind_up()
            for item in work():
                pipe.write(pickle.dumps(item))
                pipe.flush()
                wind_up()
        status = 0
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(status)
