"""The process that runs jaxlib's parsers for `isolation`. It has one thread, and forks a child for each request."""

from __future__ import annotations

import faulthandler
import importlib
import os
import pickle
import re
import resource
import select
import signal
import tempfile
from collections.abc import Callable
from typing import IO, NoReturn

from hlo.errors import FusionError
from hlo.frozen import frozen

REQUESTS, REPLIES = 0, 1  # the server's file descriptors
DONE, REFUSED = b"+", b"-"  # the last byte of a reply, after the result or the message
IDLE_SECONDS = 60  # after this long without a request, the server ends and frees its memory

_FAILED_CHECK = re.compile(r"(?:Check failed:|LLVM ERROR:|Assertion|what\(\):|^F\d{4} [^\]]*\]) *(.*)", re.MULTILINE)

is_child = False  # whether this process was forked for a request


@frozen
class ParseRequest:
    work: Callable[[], bytes]
    filename: str
    seconds: int
    cpu_seconds: float
    imports: tuple[str, ...]  # slow ones, which the server does once for all its children


def serve() -> NoReturn:
    try:
        os.closerange(3, os.sysconf("SC_OPEN_MAX"))  # the client's readers must not wait for this process
        requests, replies = os.fdopen(os.dup(REQUESTS), "rb"), os.fdopen(os.dup(REPLIES), "wb")
        os.dup2(2, REPLIES)  # so that nothing that is printed reaches the client
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        while select.select([requests], [], [], IDLE_SECONDS)[0]:
            pickle.dump(reply(pickle.load(requests)), replies)
            replies.flush()
    finally:
        os._exit(0)


def summary(error: Exception) -> str:
    """The first line of jaxlib's message, without its status codes."""
    return re.sub(r"\b[A-Z_]{7,}: ", "", str(error).strip().partition("\n")[0])[:1000] or type(error).__name__


def reply(request: ParseRequest) -> bytes:
    for name in request.imports:
        importlib.import_module(name)
    try:
        with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
            if not (child := os.fork()):
                _work(request, answer, log)
            status = os.waitpid(child, 0)[1]
            answer.seek(0)
            if not status and (data := answer.read()).endswith((DONE, REFUSED)):
                return data
            log.seek(0)
            cause = _cause(request, -os.waitstatus_to_exitcode(status), log.read(1 << 16).decode(errors="replace"))
    except OSError as error:
        cause = f"cannot start a process to parse it: {error.strerror}"
    return f"{request.filename}: {cause}".encode(errors="replace") + REFUSED


def _cause(request: ParseRequest, ending_signal: int, log: str) -> str:
    if ending_signal == signal.SIGPROF:  # MLIR's reader spins on some damaged bytecode
        return f"it is damaged: the parser ran for {request.cpu_seconds:.0f} seconds on it"
    if ending_signal == signal.SIGALRM:
        return f"reading it took more than {request.seconds} seconds"
    check = _FAILED_CHECK.search(log)
    return f"the module is malformed: {check[1][:300] if check else 'the parser crashed on it'}"


def _work(request: ParseRequest, answer: IO[bytes], log: IO[bytes]) -> NoReturn:
    global is_child
    is_child = True
    try:
        os.dup2(log.fileno(), 2)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        for number in (signal.SIGALRM, signal.SIGPROF, signal.SIGINT):
            signal.signal(number, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
        signal.alarm(request.seconds)
        signal.setitimer(signal.ITIMER_PROF, request.cpu_seconds)
        try:
            data = request.work() + DONE
        except FusionError as error:
            data = str(error).encode(errors="replace") + REFUSED
        except Exception as error:
            data = f"{request.filename}: {summary(error)}".encode(errors="replace") + REFUSED
        answer.write(data)
        answer.flush()
    finally:
        os._exit(0)
