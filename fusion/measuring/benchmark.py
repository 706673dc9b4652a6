"""One module's benchmark, as data: each kernel against the roofline, and beside XLA."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from fusion.planning.counts import Cost
from hlo.provenance import Attribution


@dataclass(frozen=True)
class KernelResult:
    """`seconds` is one call inside a run of the module, and `least_seconds` is what the roofline's `bound` allows.

    `alone` and `xla` are calls from Python of this kernel by itself, with fresh results, where those were timed.
    """

    name: str
    emitter: str
    origin: Attribution
    cost: Cost
    calls: int
    seconds: float
    least_seconds: float
    bound: str
    alone: float | None = None
    xla: float | None = None

    @property
    def total_seconds(self) -> float:
        return self.calls * self.seconds

    def rate(self, amount: float) -> float:
        return amount / self.seconds if self.seconds else 0.0


@dataclass(frozen=True)
class Benchmark:
    """`seconds` and `xla` are calls from Python of the whole module. The kernels are in the order of first calls."""

    name: str
    cpu: str
    threads: int
    peak_flops: float
    bandwidths: dict[int, float]
    seconds: float
    xla: float | None
    kernels: Sequence[KernelResult]

    @property
    def slowest(self) -> list[KernelResult]:
        return sorted((kernel for kernel in self.kernels if kernel.calls), key=lambda kernel: -kernel.total_seconds)


def size_text(size: int) -> str:
    return f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB"
