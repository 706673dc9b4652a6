"""Kernels in JAX's own trace, through the C interface by which a PJRT plugin adds a plane to it."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import jax

from fusion.jax_backend import private

if TYPE_CHECKING:
    from fusion.runtime.profile import Event, Timeline

_PLANE = "/device:CUSTOM:0"
_PROFILER_EXTENSION = 1  # PJRT_Extension_Type_Profiler
_STATS = ("function", "kernel", "emitter", "line", "scope")

# Each function of PLUGIN_Profiler_Api takes a record of words, of which the first is its size, and returns an error.
_Words = ctypes.POINTER(ctypes.c_size_t)
_Function = ctypes.CFUNCTYPE(ctypes.c_void_p, _Words)
_CREATED, _BUFFER, _BUFFER_SIZE = 3, 2, 3


class _Profiler:
    def __init__(self) -> None:
        self._timeline: Timeline | None = None
        self._data = b""

    def create(self, arguments: Any) -> None:
        arguments[_CREATED] = id(self)

    def start(self, _: Any) -> None:
        from fusion.runtime.profile import Timeline

        self._timeline = Timeline()

    def stop(self, _: Any) -> None:
        if timeline := self._timeline:
            timeline.stop()
            self._timeline = None
            self._data = jax.profiler.ProfileData.text_proto_to_serialized_xspace("\n".join(_plane(timeline)))

    def collect_data(self, arguments: Any) -> None:
        """The caller reads our buffer, or calls again with its own."""
        if arguments[_BUFFER]:
            ctypes.memmove(arguments[_BUFFER], self._data, len(self._data))
        else:
            arguments[_BUFFER] = ctypes.cast(self._data, ctypes.c_void_p).value  # type: ignore[arg-type]
        arguments[_BUFFER_SIZE] = len(self._data)


@functools.cache  # which keeps the records alive
def add_kernels_to_traces() -> Any:
    profiler, nothing = _Profiler(), lambda _: None
    handlers = [*[nothing] * 3, profiler.create, nothing, profiler.start, profiler.stop, profiler.collect_data]
    functions = [_Function(handler) for handler in handlers]  # the first three look at errors, and we return none
    api = _record(0, *(ctypes.cast(function, ctypes.c_void_p).value for function in functions), spare=8)
    extension = _record(_PROFILER_EXTENSION, 0, ctypes.addressof(api), 0)
    plugin = _record(ctypes.addressof(extension))
    private.register_profiler(ctypes.addressof(plugin))
    return functions, api, extension, plugin


def _record(*words: Any, spare: int = 0) -> Any:
    """`spare` words of zeros follow, for the members of later versions."""
    return (ctypes.c_size_t * (1 + len(words) + spare))(8 * (1 + len(words)), *words)


def _quoted(text: str) -> str:
    return '"' + "".join(f"\\{byte:03o}" for byte in text.encode(errors="replace")) + '"'


def _plane(timeline: Timeline) -> Iterator[str]:
    """An XSpace as a text proto. Calls that overlap go on lines of their own."""
    kinds: dict[tuple[str, Any], int] = {}
    lines: list[list[Event]] = []
    for event in timeline.events:
        kinds.setdefault(event[:2], len(kinds) + 1)
        free = (line for line in lines if line[-1].start_ns + line[-1].duration_ns <= event.start_ns + 1)
        if (line := next(free, None)) is None:
            lines.append(line := [])
        line.append(event)
    yield f"planes {{ name: {_quoted(_PLANE)}"
    for number, line in enumerate(lines):
        yield f'lines {{ id: {number} name: "hlo-fusion kernels" timestamp_ns: {timeline.started_ns}'
        for event in line:
            times = f"offset_ps: {event.start_ns * 1e3:.0f} duration_ps: {event.duration_ns * 1e3:.0f}"
            yield f"events {{ metadata_id: {kinds[event[:2]]} {times} }}"
        yield "}"
    for (function, launch), number in kinds.items():
        label = f"{launch.source.layer}: {launch.name}".removeprefix(": ") + " (backward)" * launch.source.backward
        values = (function, launch.name, launch.emitter, str(launch.source), launch.source.scope)
        stats = " ".join(f"stats {{ metadata_id: {n} str_value: {_quoted(v)} }}" for n, v in enumerate(values, 1) if v)
        yield f"event_metadata {{ key: {number} value {{ id: {number} name: {_quoted(label)} {stats} }} }}"
    if timeline.dropped or not lines:
        note = (
            f"{timeline.dropped:,} later launches were dropped" if lines else "set FUSION_PROFILE=1 to see the kernels"
        )
        yield f'lines {{ id: {len(lines)} name: "hlo-fusion" timestamp_ns: {timeline.started_ns}'
        yield f"events {{ metadata_id: {len(kinds) + 1} duration_ps: 1000000 }} }}"
        yield f"event_metadata {{ key: {len(kinds) + 1} value {{ id: {len(kinds) + 1} name: {_quoted(note)} }} }}"
    for number, name in enumerate(_STATS, 1):
        yield f'stat_metadata {{ key: {number} value {{ id: {number} name: "{name}" }} }}'
    yield "}"
