"""Classifying a fusion: a backend's emitters are asked in order, and the first that has a plan takes it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import replace

from emitters.ir.backend import Backend
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal, Thrift
from hlo.errors import FusionError


def check_names(backend: Backend, others: Sequence[str] = ()) -> None:
    """`others` are the further names that the option `disable` takes."""
    names = [emitter.name for emitter in backend.emitters]
    if repeated := next((name for name in names if names.count(name) > 1), None):
        raise FusionError(f"two emitters are named {repeated}")
    if unknown := sorted(backend.config.disable - {*names, *others}):
        raise FusionError(f"cannot disable {', '.join(unknown)}: the emitters are {', '.join(names)}")


def classify(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    """The plan of the first emitter that takes `fusion`, with the reasons of those that did not."""
    refusals: list[tuple[str, str]] = []
    if backend.config.records and (tuning := dict(backend.config.records).get(fusion.key)):
        backend = replace(backend.tuned(tuning), code_price=0)  # as it was when it was tuned
    for emitter in backend.emitters:
        plan = Refusal("it is disabled") if emitter.name in backend.config.disable else emitter.plan(fusion, backend)
        if isinstance(plan, KernelPlan):
            thrift = Thrift(backend.code_price, backend.repeats)
            return replace(plan, emitter=emitter.name, refusals=tuple(refusals), tuning=backend.tuning, thrift=thrift)
        refusals.append((emitter.name, plan.reason))
    reasons = "; ".join(f"{name}: {reason}" for name, reason in refusals)
    return Refusal(f"no emitter for target {backend.config.target.name} takes it ({reasons})")


class Classifier:
    """`classify` for the fusions of one module, whose layers repeat. Equal fusions are planned once."""

    def __init__(self) -> None:
        self._plans: dict[Hashable, KernelPlan] = {}

    def classify(self, fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
        if backend.config.emitters:  # an outside one may go by names, which the key leaves out
            return classify(fusion, backend)
        key = fusion.key, backend.tuning, backend.config
        if (known := self._plans.get(key)) and known.thrift.covers(Thrift(backend.code_price, backend.repeats)):
            return known.for_twin(fusion)
        if isinstance(plan := classify(fusion, backend), KernelPlan):
            self._plans[key] = plan
        return plan
