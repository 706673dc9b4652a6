"""The backends, and the one place where a target picks its own."""

from __future__ import annotations

import importlib

from emitters.ir.target import Config
from fusion.backends.base import CompilingBackend


def backend_for(config: Config) -> CompilingBackend:
    """Only the backend in use is imported."""
    backend: CompilingBackend = importlib.import_module(f"{__name__}.{config.target.backend}").BACKEND(config)
    return backend
