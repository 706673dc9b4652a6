"""Emitters from outside the package, which write their own loops: finding them, and fitting them in."""

from __future__ import annotations

import hashlib
import importlib
import importlib.util
import os
import sys
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from functools import partial
from types import ModuleType
from typing import Any

from emitters.heroes.outside_kernel import OutsideKernel, blaming, emit_checked
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Opaque
from emitters.ir.target import Config
from hlo.errors import FusionError
from hlo.frozen import frozen
from hlo.ir import Instruction
from indexing.work import WorkDimensions


@frozen
class DeclaredPlan:
    """What an outside emitter says that it will do. `schedule` is its own record of its choices."""

    fusion: Fusion
    hero: Instruction
    work: WorkDimensions
    schedule: Any = None


@frozen
class OutsideEmitter:
    """With `claims`, it names the ops that it wants alone in a fusion."""

    name: str
    plan: Callable[[Fusion, Config], DeclaredPlan | Refusal]
    emit: Callable[[DeclaredPlan, OutsideKernel], None]
    claims: Callable[[Instruction], bool] | None = None

    def wants(self, op: Instruction) -> bool:
        with blaming(f"the emitter {self.name} fails"):
            return bool(self.claims and self.claims(op))


def as_built_in(emitter: OutsideEmitter) -> Emitter:
    def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
        with blaming(f"the emitter {emitter.name} fails"):
            declared = emitter.plan(fusion, backend.config)
            if isinstance(declared, Refusal):
                return declared
            if not isinstance(declared, DeclaredPlan) or not isinstance(declared.work, WorkDimensions):
                raise FusionError(f"`plan` must return a KernelPlan with WorkDimensions or a Refusal, not {declared!r}")
        record = declared.schedule
        notes = [f"{f.name}: {getattr(record, f.name)}" for f in fields(record)] if is_dataclass(record) else []
        kernel = Opaque(
            partial(emit_checked, emitter.name, partial(emitter.emit, declared)), declared.work, tuple(notes)
        )
        return KernelPlan(fusion, declared.hero, (kernel,), "it is asked first, and has a plan")

    return Emitter(emitter.name, plan)


def load_emitter(given: Any) -> OutsideEmitter:
    """An emitter as it is, or the `EMITTER` of a `.py` file or of a module with that name."""
    if isinstance(given, OutsideEmitter):
        return given
    if not isinstance(given, str | os.PathLike):
        raise ValueError("emitters, or the .py files or modules that define an EMITTER")
    name = os.fspath(given)
    with blaming(f"cannot load the emitter in {name}"):
        module = _import_file(os.path.abspath(name)) if name.endswith(".py") else importlib.import_module(name)
    if not isinstance(getattr(module, "EMITTER", None), OutsideEmitter):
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
