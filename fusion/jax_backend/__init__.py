"""The JAX backend: a stock CPU or CUDA client whose modules are rewritten into calls of our own code.

JAX imports this package in every process, so nothing more is imported until the first compile for that client.
"""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any

from hlo.errors import FusionError

if TYPE_CHECKING:
    from fusion.jax_backend.private import Request

NAME = "fusion"
_PRIORITY = -100  # below the stock CPU backend, which stays the default


def initialize() -> None:
    """Called by JAX as it starts."""
    from fusion.jax_backend import private

    private.register_backend(NAME, _make_client, _PRIORITY)


def _make_client() -> Any:
    import jax

    from fusion.jax_backend import private

    if complaint := private.version_complaint(jax.__version__):
        raise FusionError(complaint)
    on_cuda = os.environ.get("FUSION_TARGET") == "cuda"
    if on_cuda:
        from fusion.jax_backend.cuda.client import make_client
    client = make_client() if on_cuda else _make_cpu_client()
    private.rename_devices(client, lambda device: f"FusionDevice(id={device.id})")
    if NAME in private.requested_platforms() or os.environ.get("FUSION_PROFILE"):  # a trace may start before a compile
        _show_in_tools()
    private.intercept_compiles(client, partial(_compile, on_cuda=on_cuda))
    return client


def _make_cpu_client() -> Any:
    import jax

    from fusion.jax_backend import private

    started, requested = private.started_backends(), private.requested_platforms()
    # Each client of a cluster announces itself under the name "cpu", so a process can only have one.
    if jax.distributed.is_initialized() and ("cpu" in started or "cpu" in requested):
        raise FusionError("under jax.distributed it cannot run beside the cpu backend: set JAX_PLATFORMS=fusion")
    client = private.make_cpu_client()
    if requested and "cpu" not in requested:
        started["cpu"] = client  # callbacks and DLPack look for a backend of that name
    return client


def _show_in_tools() -> None:
    from fusion.jax_backend.inspection import show_in_tools

    show_in_tools()


def _compile(request: Request, on_cuda: bool) -> Any:
    from fusion.jax_backend.loading import load_or_compile

    _show_in_tools()
    return load_or_compile(request, on_cuda)
