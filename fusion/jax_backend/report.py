"""Telling the user what ran where."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Sequence

from fusion.jax_backend.placement import Leftover
from fusion.jax_backend.programs import CompiledSegment
from fusion.options import Options
from fusion.wording import counted
from hlo.errors import UnsupportedError


class FallbackWarning(UserWarning):
    """An op runs on XLA because it has no emitter, or a function does because it is past one of our limits."""


def fallbacks(leftovers: Sequence[Leftover], options: Options) -> None:
    """Warn once for each kind of op that falls back, or refuse."""
    by_name = {leftover.name: leftover for leftover in reversed(leftovers) if not leftover.foreign}
    for name, leftover in by_name.items():
        if options.fallback == "error":
            message = f"{name} would run on XLA, which fallback=error forbids: {leftover.reason}"
            raise UnsupportedError(message) from leftover.cause
        warnings.warn(f"hlo-fusion runs {name} on XLA: {leftover.reason}", FallbackWarning, stacklevel=1)


def summary(programs: Sequence[CompiledSegment], leftovers: Sequence[Leftover]) -> str:
    """For the log, after the compiler's own lines, which list the kernels."""
    kernels = sum(len(program.artifact.kernels) for program in programs)
    lines = [f"{counted(kernels, 'kernel')} in {counted(len(programs), 'native call')}"]
    sites = Counter(call.target for program in programs for call in program.calls)
    lines += [f"  calls {target} at {counted(count, 'site')}" for target, count in sites.items()]
    lines += [
        f"  {'left' if leftover.foreign else 'falls back'} to XLA: {leftover.name}: {leftover.reason}"
        for leftover in leftovers
    ]
    return "\n".join(lines)
