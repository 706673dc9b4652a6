"""A schedule in words. Any emitter's record can be shown, because it is read field by field."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from enum import Enum
from typing import Any

from emitters.cpu.nest.nest import Axis, Nest
from hlo.dtypes import DType

_DEEPEST = 4


def describe_schedule(schedule: Any) -> list[str]:
    if (value := _value(schedule)) is not None:
        return [value]
    return list(dict.fromkeys(_lines("", schedule, 0)))


def _lines(name: str, part: Any, depth: int) -> Iterator[str]:
    if isinstance(part, Nest):
        targets = ", ".join(dict.fromkeys(target.name for write in part.writes for target in write.targets))
        yield f"{targets}: {' > '.join(map(_axis, part.axes)) or 'one element'}"
    elif depth > _DEEPEST:
        return
    elif members := _members(part):
        if choices := [f"{key} {text}" for key, value in members.items() if (text := _value(value)) is not None]:
            yield f"{name or type(part).__name__}: {', '.join(choices)}".replace("_", " ")
        for key, value in members.items():
            yield from _lines(key, value, depth + 1)
    elif isinstance(part, tuple | list):
        for item in part:
            yield from _lines(name, item, depth + 1)


def _members(part: Any) -> dict[str, Any]:
    """The fields of a record of choices. The IR and the index maths, which such records point into, have none."""
    if type(part).__module__.partition(".")[0] in ("hlo", "indexing"):
        return {}
    if is_dataclass(part):
        return {field.name: getattr(part, field.name) for field in fields(part)}
    return part._asdict() if hasattr(part, "_asdict") else {}


def _value(value: Any) -> str | None:
    if isinstance(value, Enum):
        return value.value if isinstance(value.value, str) else value.name.lower()
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, float):
        return f"{value:.3g}"
    if isinstance(value, int | str | DType):
        return str(value)
    if type(value) is tuple and value and all(isinstance(item, int) for item in value):
        return str(list(value))
    return None


def _axis(axis: Axis) -> str:
    details = [
        *(["unrolled"] if axis.unrolled else []),
        *([f"{axis.tile} lanes"] if axis.tile > 1 else []),
        *([f"{axis.blocks} groups"] if axis.blocks > 1 else []),
        *([f"cut at {list(axis.cuts)}"] if axis.cuts else []),
    ]
    return f"{'reduce' if axis.reduced else 'for'} {axis.size}" + (f" ({', '.join(details)})" if details else "")
