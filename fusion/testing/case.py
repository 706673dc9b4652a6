"""One `.hlo` test: its directives and its three checks."""

from __future__ import annotations

import contextlib
import io
import re
import shlex
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from fusion.cli.arrays import random_arrays
from fusion.compiler import load, plan, refuse_foreign
from fusion.options import Options, check_option_names
from fusion.planning.kernels import SharedKernel
from fusion.planning.planned import Planned
from fusion.targets import check_runnable
from fusion.testing.promises import broken_promise
from fusion.testing.stores import StoreRecord, record_stores
from hlo.errors import FusionError
from hlo.read import read_module, text

_DIRECTIVE = re.compile(r"^[ \t]*//[ \t]*(OPTIONS|TOLERANCE|WRITES):(.*)$", re.MULTILINE)
_WRITES = ("exactly once", "repeatedly")

# What the IR is made for unless the file names a chip, so that its CHECK lines hold on every machine.
_FIXED_CHIP = {"target": "avx2", "arch": "haswell"}
_THREADS = 2


class CheckError(AssertionError):
    """A check did not hold."""


class Case:
    """No `FUSION_<NAME>` variable, cache or tuning record has a say in a test."""

    def __init__(self, path: Path, overrides: Mapping[str, Any]) -> None:
        self.path, self.module = path, read_module(path)
        self.text = "\n".join((text.decode(path.read_bytes()) or "").removeprefix("\ufeff").splitlines()) + "\n"
        self.tolerance: float | None = None
        self.repeats = False
        self._given: dict[str, Any] = {"threads": _THREADS, "cache_dir": None}
        for found in _DIRECTIVE.finditer(self.text):
            try:
                self._follow(found[1], found[2].strip())
            except (ValueError, FusionError) as error:
                raise FusionError(f"{path}:{text.line_at(self.text, found.start())}: {found[1]}: {error}") from None
        self.options = _options(self._given | dict(overrides))
        named = self.options.arch or self.options.target != "host"
        self.ir_options = self.options if named else _options(self._given | dict(overrides) | _FIXED_CHIP)

    def _follow(self, directive: str, value: str) -> None:
        if directive == "TOLERANCE":
            self.tolerance = float(value)
            if not 0 <= self.tolerance < float("inf"):
                raise ValueError("it must be a finite number from 0")
        elif directive == "WRITES":
            if value not in _WRITES:
                raise ValueError(f"it must be {' or '.join(map(repr, _WRITES))}")
            self.repeats = value == "repeatedly"
        else:
            for name, equals, setting in (word.partition("=") for word in shlex.split(value)):
                self._given[name] = setting if equals else True
                if name == "emitters":
                    self._given[name] = [self.path.parent / n if n.endswith(".py") else n for n in setting.split(",")]
            _options(self._given)

    @cached_property
    def not_runnable(self) -> str | None:
        try:
            check_runnable(self.options.config().target)
        except FusionError as error:
            return str(error)
        return None

    @cached_property
    def planned(self) -> Planned:
        return plan(self.module, self.options)

    @cached_property
    def records(self) -> dict[SharedKernel, StoreRecord]:
        return {kernel: record_stores(kernel.plan, self.options) for kernel in self.planned.kernels}


def _options(given: Mapping[str, Any]) -> Options:
    check_option_names(given)
    return Options(**given)


def checked_text(planned: Planned) -> str:
    """What the CHECK lines are matched against."""
    parts = []
    for number, kernel in enumerate(planned.kernels):
        parts.append(f"// kernel {kernel.name}: {kernel.plan.emitter}, {kernel.plan.work}\n")
        parts += [f"// {emitter} refused: {reason}\n" for emitter, reason in kernel.plan.refusals]
        parts.append(planned.kernel_text(number))
    return "".join(parts) or "// no kernels\n"


def check_ir(case: Case) -> None:
    try:
        from filecheck.finput import FInput
        from filecheck.matcher import Matcher
        from filecheck.options import Options as FileCheckOptions
        from filecheck.parser import Parser, pattern_for_opts
    except ImportError:
        raise FusionError("CHECK lines need the filecheck package: pip install 'hlo-fusion[test]'") from None
    listing, settings = checked_text(plan(case.module, case.ir_options)), FileCheckOptions(str(case.path), "IR")
    lines = Parser(settings, io.StringIO(case.text), *pattern_for_opts(settings))
    with contextlib.redirect_stderr(io.StringIO()) as complaint:
        status = Matcher(settings, FInput("IR", listing), lines).run()
    if status:
        numbered = "".join(f"{number:5} {line}" for number, line in enumerate(listing.splitlines(True), 1))
        raise CheckError(f"The IR:\n{numbered}\n{complaint.getvalue()}")


def check_writes(case: Case) -> None:
    for kernel, record in case.records.items():
        if fault := _fault(record, case.repeats) or broken_promise(kernel.plan, record):
            raise CheckError(f"{case.path}: kernel {kernel.name} ({kernel.plan.emitter}) {fault}")


def _fault(record: StoreRecord, repeats: bool) -> str | None:
    """An output in an input's buffer already holds the elements that the kernel leaves alone."""
    if record.stray:
        return record.stray
    for output in record.outputs:
        if not output.in_place and (unwritten := output.fewest == 0).any():
            return f"never writes {output.describe(unwritten)}"
        if not repeats and (repeated := output.most > 1).any():
            return f"writes {output.describe(repeated)}, more than once (up to {output.most.max()} times)"
    for output in record.outputs:
        if output.poisoned.any():
            return f"computes {output.describe(output.poisoned)}, from memory that it has not written"
    return None


def check_numbers(case: Case) -> None:
    from fusion.checking.export import to_stablehlo  # these import JAX
    from fusion.checking.reference import Xla, difference

    refuse_foreign(case.planned)
    for kernel, record in case.records.items():
        if record.stray:  # it would overwrite this process's own memory
            raise CheckError(f"{case.path}: not run, because kernel {kernel.name} {record.stray}")
    executable = load(case.planned, case.options)
    inputs = random_arrays(executable.artifact.parameters, 0)
    expected = Xla().compile(to_stablehlo(case.module.entry))(*inputs)
    if found := difference(executable(*inputs), expected, case.tolerance):
        raise CheckError(f"{case.path}: {found}")


CHECKS: Mapping[str, Callable[[Case], None]] = {"ir": check_ir, "writes": check_writes, "numbers": check_numbers}
