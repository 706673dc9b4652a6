"""Keeping work that few inputs need out of the hot path."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from emitters.values.builder import Value


def rarely(needed: Value, usual: Sequence[Value], general: Callable[[], Sequence[Value]]) -> list[Value]:
    """`usual`, unless some lane needs `general`. That must give the lanes that don't need it their usual bits."""
    builder = needed.builder
    condition = needed.any()
    if builder.target.triple.startswith(("x86", "aarch64", "arm64")):
        # Without the hint, LLVM gives the registers to the loops in the rare path.
        condition = builder.apply("llvm.intr.expect", condition, condition.like(False))
    return builder.branch(condition, usual, general, lambda: usual)
