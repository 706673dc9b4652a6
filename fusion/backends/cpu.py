"""The planner's choices for a CPU."""

from __future__ import annotations

from emitters.cpu.backend import CpuBackend
from fusion.planning.backend import PlanningBackend
from fusion.planning.claims import isolate_claimed
from fusion.planning.layouts import transpose_narrow_carries
from fusion.planning.prepare import own_fills, split_long_reductions
from fusion.planning.products import prepare_products
from fusion.planning.scans import split_long_scans
from hlo.ir import Computation


class Cpu(CpuBackend, PlanningBackend):
    relays_records = True

    def prepare(self, computation: Computation) -> Computation:
        computation = prepare_products(isolate_claimed(computation, self.config), self)
        return own_fills(split_long_reductions(split_long_scans(transpose_narrow_carries(computation))))


BACKEND = Cpu
