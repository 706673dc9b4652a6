"""Running jaxlib's parsers in another process. They abort on some bad input, and that must not end the caller.

The server is spawned on first use, and never forked from a program that calls us: a fork runs the handlers of every
library in it, and OpenBLAS's hangs if another thread is inside a product.
"""

from __future__ import annotations

import os
import pickle
import select
import signal
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from hlo.errors import FusionError
from hlo.read import parser_server
from hlo.read.limits import PARSE_CPU_SECONDS, PARSE_SECONDS
from hlo.read.parser_server import DONE, REPLIES, REQUESTS, ParseRequest, summary

_START = "import sys; sys.path[:] = sys.argv[1:]; from hlo.read.parser_server import serve; serve()"
_BROKEN = OSError, EOFError, pickle.UnpicklingError


def isolated(work: Callable[[], bytes], filename: str, size: int, imports: tuple[str, ...] = ()) -> bytes:
    """What `work`, which must pickle, returns. If it raises, crashes or hangs on `size` bytes, a `FusionError`."""
    if parser_server.is_child:
        return work()
    request = ParseRequest(
        work, filename, PARSE_SECONDS + (size >> 20), PARSE_CPU_SECONDS * (1 + 2 * size / 2**20), imports
    )
    try:
        reply = _client.ask(request)
    except _BROKEN as error:
        cause = getattr(error, "strerror", None) or f"{sys.executable} ended without an answer"
        raise FusionError(f"{filename}: cannot start a process to parse it: {cause}") from None
    if not reply.endswith(DONE):
        raise FusionError(reply[:-1].decode(errors="replace"))
    return reply[:-1]


def in_process(work: Callable[[], bytes], filename: str) -> bytes:
    """Like `isolated`, for a module that JAX made and would itself give to jaxlib in this process."""
    try:
        return work()
    except Exception as error:
        raise FusionError(f"{filename}: {summary(error)}") from None


def own_the_process() -> None:
    """For the command line: while it has one thread it can be its own server, and so pays for no second import."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    _client.owned = True


def _spawn(requests: int, replies: int) -> int:
    actions = [
        (os.POSIX_SPAWN_DUP2, requests, REQUESTS),
        (os.POSIX_SPAWN_DUP2, replies, REPLIES),
        (os.POSIX_SPAWN_OPEN, 2, os.devnull, os.O_WRONLY, 0),
    ]
    command = [sys.executable, "-c", _START, str(Path(__file__).parents[2]), *map(str, sys.path)]
    environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1"}
    return os.posix_spawn(sys.executable, command, environment, file_actions=actions, setpgroup=0)


class _Server:
    """It leads a process group of its own, which Ctrl-C does not reach, and ends when its pipe closes."""

    def __init__(self) -> None:
        (incoming, requests), (replies, outgoing) = os.pipe(), os.pipe()
        self.requests, self.replies = requests, replies
        for descriptor in (requests, replies):
            weakref.finalize(self, os.close, descriptor).atexit = False
        try:
            self.process = _spawn(incoming, outgoing)
        finally:
            os.close(incoming)
            os.close(outgoing)

    def ask(self, request: bytes) -> bytes:
        poll = select.poll()
        poll.register(self.replies, select.POLLIN)
        if poll.poll(0):  # it has ended, and a write could raise SIGPIPE
            raise EOFError
        with open(self.requests, "wb", closefd=False) as requests:
            requests.write(request)
        with open(self.replies, "rb", closefd=False) as replies:
            return pickle.load(replies)

    def stop(self) -> None:
        with suppress(ProcessLookupError, ChildProcessError, PermissionError):
            if not os.waitpid(self.process, os.WNOHANG)[0]:
                os.killpg(self.process, signal.SIGKILL)
                os.waitpid(self.process, 0)


class _Client:
    def __init__(self) -> None:
        self.owned = False
        self.reset()
        os.register_at_fork(after_in_child=self.reset)

    def reset(self) -> None:
        self.server: _Server | None = None
        self._turn = threading.Lock()

    def ask(self, request: ParseRequest) -> bytes:
        if self.owned and threading.active_count() == 1 and "jax" not in sys.modules:
            return parser_server.reply(request)
        with self._turn:
            if self.server:
                with suppress(*_BROKEN):  # it ends when it has been idle for a while
                    return self._ask(self.server, request)
            return self._ask(_Server(), request)

    def _ask(self, server: _Server, request: ParseRequest) -> bytes:
        self.server = None
        try:
            reply = server.ask(pickle.dumps(request))
        except BaseException:  # after an interrupt, its answer would go to the next request
            server.stop()
            raise
        self.server = server
        return reply


_client = _Client()
