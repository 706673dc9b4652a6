"""The command line.

A command is a module of this package that is listed in `COMMANDS`. Its docstring is its help, `add_arguments(parser)`
declares its flags, and `main(arguments)` returns its status: 0 on success and 1 on a failed check. Bad input is a
`FusionError`, which becomes one message and status 2.
"""

from __future__ import annotations

import argparse
import gc
import importlib
import os
import signal
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from types import ModuleType
from typing import NoReturn

from fusion.wording import printable
from hlo.errors import FusionError

COMMANDS = ("run", "explain", "emit", "bench", "tune", "build")

BAD_INPUT = 2


def main(argv: Sequence[str] | None = None) -> int:
    """With no `argv` it is the process's own command, and does not return if that leaves a call running."""
    status = _run(sys.argv[1:] if argv is None else argv)
    if argv is None and any(thread.daemon for thread in threading.enumerate()):
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)  # the call keeps MLIR's objects alive, and their library aborts if they outlive Python
    return status


def _run(argv: Sequence[str]) -> int:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "1")  # as JAX does, which is too late once jaxlib is loaded
    try:
        arguments = _parse(argv)
        status = arguments.main(arguments)
        sys.stdout.flush()
        return status
    except FusionError as error:
        return _refuse(str(error))
    except MemoryError:
        return _refuse("out of memory")
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or the flush at exit fails again
        return 128 + signal.SIGPIPE
    except OSError as error:
        return _refuse(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        return _refuse(f"internal error, {error!r}: `python -X dev -m fusion` shows where")


def _refuse(message: str) -> int:
    print(f"fusion: error: {printable(message)}", file=sys.stderr)
    return BAD_INPUT


def _import_command(name: str) -> ModuleType:
    """Imports are most of a small command's time. They make no garbage, and no command has a use for BLAS's threads."""
    if "numpy" in sys.modules:  # this is not the start of a process
        return importlib.import_module(f"{__name__}.{name}")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    gc.disable()
    try:
        module = importlib.import_module(f"{__name__}.{name}")
        from hlo.read.isolation import own_the_process
    finally:
        gc.freeze()
        gc.enable()
    if threading.current_thread() is threading.main_thread():
        own_the_process()
    return module


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(_refuse(f"{message}: see {self.prog} --help"))


def _parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser(prog="fusion", description="An XLA-style fusion code generator.")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for name in [name for name in COMMANDS if name in argv[:1]] or COMMANDS:  # each has imports of its own
        module = _import_command(name)
        summary = (module.__doc__ or "").partition("\n")[0]
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(main=module.main)
        if name in argv[:1]:  # only a parser without commands lets files follow flags
            return command.parse_intermixed_args(argv[1:])
    return parser.parse_args(argv)
