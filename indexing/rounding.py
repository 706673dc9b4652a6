"""Rounding sizes up."""

from __future__ import annotations


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def power_of_two_above(count: int) -> int:
    """The least power of two that is `count` or more."""
    return 1 << max(0, count - 1).bit_length()
