"""Running jaxlib's parsers in a forked child. They abort on some bad input, and that must not end the caller."""

from __future__ import annotations

import faulthandler
import os
import re
import resource
import select
import signal
import tempfile
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import IO, NoReturn

from hlo.errors import FusionError
from hlo.read.limits import PARSE_CPU_SECONDS, PARSE_SECONDS

_DONE, _REFUSED = b"+", b"-"
_FAILED_CHECK = re.compile(r"(?:Check failed:|LLVM ERROR:|Assertion|what\(\):|^F\d{4} [^\]]*\]) *(.*)", re.MULTILINE)

# A child that needs a lock which another thread held at the fork would wait for ever. So it sends a byte for each
# beat of CPU time that it uses, and one that stays silent is replaced. The last child gets all the time that is left.
_BEAT_SECONDS = 0.01
_SILENT_SECONDS = (2.0, 4.0, 8.0)
_POLL_MILLISECONDS = 50

_FORKING = threading.Lock()  # neither the warning filters nor all libraries' fork handlers allow two forks at once


def isolated(work: Callable[[], bytes], filename: str, size: int) -> bytes:
    """What `work` returns. If it raises, crashes or hangs on `size` bytes of input, a `FusionError`."""
    seconds = PARSE_SECONDS + (size >> 20)
    deadline, cpu_seconds = time.monotonic() + seconds, PARSE_CPU_SECONDS * (1 + 2 * size / 2**20)
    for patience in (*_SILENT_SECONDS, seconds):
        with tempfile.TemporaryFile() as answer, tempfile.TemporaryFile() as log:
            hearing, beating = os.pipe()
            try:
                try:
                    if not (child := _fork(filename)):
                        _serve(work, answer, log, beating, filename, seconds, cpu_seconds)
                finally:
                    os.close(beating)
                status = _wait(child, hearing, patience, deadline)
            finally:
                os.close(hearing)
            if status == signal.SIGPROF:  # MLIR's reader spins on some damaged bytecode
                raise FusionError(f"{filename}: it is damaged: the parser ran for {cpu_seconds:.0f} seconds on it")
            if status is not None and status != signal.SIGALRM:
                return _outcome(answer, log, status, filename)
        if time.monotonic() >= deadline:
            break
    raise FusionError(f"{filename}: reading it took more than {seconds} seconds")


def in_process(work: Callable[[], bytes], filename: str) -> bytes:
    """Like `isolated` with no fork, for a module that JAX made and would itself give to jaxlib in this process."""
    try:
        return work()
    except Exception as error:
        raise FusionError(f"{filename}: {_summary(error)}") from None


def _fork(filename: str) -> int:
    with _FORKING, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Python and JAX warn of the deadlock that `_wait` breaks
        try:
            return os.fork()
        except OSError as error:
            raise FusionError(f"{filename}: cannot start a process to parse it: {error.strerror}") from None


def _outcome(answer: IO[bytes], log: IO[bytes], status: int, filename: str) -> bytes:
    answer.seek(0)
    data = answer.read()
    if data.endswith(_DONE) and not status:
        return data[:-1]
    if data.endswith(_REFUSED) and not status:
        raise FusionError(data[:-1].decode(errors="replace"))
    log.seek(0)
    check = _FAILED_CHECK.search(log.read(1 << 16).decode(errors="replace"))
    raise FusionError(f"{filename}: the module is malformed: {check[1][:300] if check else 'the parser crashed on it'}")


def _wait(child: int, hearing: int, patience: float, deadline: float) -> int | None:
    """The signal that ended the child, or 0. None if it was killed, silent for `patience` or past `deadline`."""
    poll, heard, ended = select.poll(), time.monotonic(), 0
    poll.register(hearing, select.POLLIN)
    try:
        while time.monotonic() < min(heard + patience, deadline):
            closed = False
            if poll.poll(_POLL_MILLISECONDS):
                closed, heard = not os.read(hearing, 4096), time.monotonic()
            # The pipe stays open after the child's end if another thread has forked meanwhile.
            ended, status = os.waitpid(child, 0 if closed else os.WNOHANG)
            if ended:
                return os.WTERMSIG(status) if os.WIFSIGNALED(status) else 0
        return None
    except ChildProcessError:  # SIGCHLD is ignored, so the child has ended and left no status
        ended = child
        return 0
    finally:
        if not ended:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(child, signal.SIGKILL)
                os.waitpid(child, 0)


def _summary(error: Exception) -> str:
    """The first line of jaxlib's message, without its status codes."""
    return re.sub(r"\b[A-Z_]{7,}: ", "", str(error).strip().partition("\n")[0])[:1000] or type(error).__name__


def _serve(
    work: Callable[[], bytes],
    answer: IO[bytes],
    log: IO[bytes],
    beating: int,
    filename: str,
    seconds: int,
    cpu_seconds: float,
) -> NoReturn:
    try:
        os.dup2(log.fileno(), 2)
        faulthandler.disable()
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(seconds)  # in case the parent is gone by then
        os.set_blocking(beating, False)
        signal.set_wakeup_fd(beating, warn_on_full_buffer=False)  # written even while a parser holds the GIL
        signal.signal(signal.SIGVTALRM, lambda *_: None)
        signal.siginterrupt(signal.SIGVTALRM, False)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (signal.SIGALRM, signal.SIGVTALRM, signal.SIGPROF))
        signal.signal(signal.SIGPROF, signal.SIG_DFL)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        signal.setitimer(signal.ITIMER_VIRTUAL, _BEAT_SECONDS, _BEAT_SECONDS)
        try:
            data = work() + _DONE
        except FusionError as error:
            data = str(error).encode(errors="replace") + _REFUSED
        except Exception as error:
            data = f"{filename}: {_summary(error)}".encode(errors="replace") + _REFUSED
        answer.write(data)
        answer.flush()
    finally:
        os._exit(0)
