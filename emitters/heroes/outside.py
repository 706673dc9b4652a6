"""Finding the emitters that a user names."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from types import ModuleType
from typing import Any

from emitters.ir.plan import Emitter
from hlo.errors import FusionError


def load_emitter(given: Any) -> Emitter:
    """An `Emitter` as it is, or the `EMITTER` of a `.py` file or of a module with that name."""
    if isinstance(given, Emitter):
        return given
    if not isinstance(given, str | os.PathLike):
        raise ValueError("emitters, or the .py files or modules that define an EMITTER")
    name = os.fspath(given)
    try:
        module = _import_file(os.path.abspath(name)) if name.endswith(".py") else importlib.import_module(name)
    except Exception as error:
        raise FusionError(f"cannot load the emitter in {name}: {type(error).__name__}: {error}") from error
    if not isinstance(getattr(module, "EMITTER", None), Emitter):
        raise FusionError(f"{name} does not define EMITTER = Emitter(...)")
    return module.EMITTER


def _import_file(path: str) -> ModuleType:
    """Once for each process, like any import."""
    name = f"fusion_emitter_{hashlib.sha256(os.fsencode(path)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
