"""The backends, and the one place where a target picks its own."""

from __future__ import annotations

import importlib

from emitters.ir.target import Config
from fusion.planning.backend import PlanningBackend


def backend_for(config: Config) -> PlanningBackend:
    """Only the backend in use is imported."""
    backend: PlanningBackend = importlib.import_module(f"{__name__}.{config.target.backend}").BACKEND(config)
    return backend
