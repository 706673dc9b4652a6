"""Bringing the compiler into the process on its first miss, with the work that needs no GIL on another core."""

from __future__ import annotations

from functools import cache
from importlib import import_module

from fusion.host import HostCpu, open_libraries, probe_cpu
from fusion.jax_backend.bridge import bridge
from fusion.runtime.background import collector_paused, in_background

# An extension module would wait for the dynamic loader's lock, and these import none.
_PURE_PYTHON = ("hlo.passes.pipeline", "emitters.dispatch", "emitters.model.overlap", "fusion.planning.program")
_FOR_THE_BRIDGE = ("fusion.jax_backend.glue", "fusion.native.library")


@cache
def _open_libraries() -> None:
    with collector_paused():
        opened = in_background(open_libraries, "hlo-fusion start")
        for name in _PURE_PYTHON:
            import_module(name)
        opened.result()


def probe_and_import() -> HostCpu:
    """A cache that does not know this machine has no code for it either."""
    _open_libraries()
    return probe_cpu()


@cache
def start_compiler() -> None:
    """Have the bridge and the runtime built while the rest is imported and used. `bridge()` then waits for them."""
    _open_libraries()
    for name in _FOR_THE_BRIDGE:  # two threads that import at once can meet a module half made
        import_module(name)
    in_background(bridge, "hlo-fusion start")
