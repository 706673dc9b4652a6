"""Rearranging lanes across several registers."""

from __future__ import annotations

from collections.abc import Sequence

from emitters.values.builder import Value

_SHUFFLE_UNIT_BYTES = 16  # x86 shuffles are cheapest within 128 bits


def pick(parts: Sequence[Value], picks: Sequence[int]) -> Value:
    """The lanes `picks` of `parts` laid end to end."""
    side = len(parts)
    square = side > 2 and not side & (side - 1) and all(part.lanes == side for part in parts)
    if square and list(picks) == [column * side + row for row in range(side) for column in range(side)]:
        return Value.join(transposed(parts))
    return Value.join(parts).shuffle(picks)


def transposed_in_units(rows: Sequence[Value]) -> list[Value]:
    """Transpose each square of 128 bits a side where it lies."""
    rows, lanes = list(rows), rows[0].lanes
    unit = min(lanes, _SHUFFLE_UNIT_BYTES // rows[0].dtype.bytes)
    half = unit // 2
    zips = [
        [start + offset + k // 2 + k % 2 * lanes for start in range(0, lanes, unit) for k in range(unit)]
        for offset in (0, half)
    ]
    for _ in range(unit.bit_length() - 1):
        rows = [
            rows[start + k // 2].shuffle(zips[k % 2], rows[start + k // 2 + half])
            for start in range(0, len(rows), unit)
            for k in range(unit)
        ]
    return rows


def transposed(rows: Sequence[Value]) -> list[Value]:
    """The columns of a square whose side is a power of two, in log2(side) rounds of two-input shuffles."""
    rows, side = transposed_in_units(rows), len(rows)
    block = _SHUFFLE_UNIT_BYTES // rows[0].dtype.bytes
    while block < side:  # swaps the blocks off the diagonal
        upper = [k - block + side if k & block else k for k in range(side)]
        lower = [k + side if k & block else k + block for k in range(side)]
        rows = [rows[r & ~block].shuffle(lower if r & block else upper, rows[r | block]) for r in range(side)]
        block *= 2
    return rows
