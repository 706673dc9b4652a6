"""What the compiler and its tools ask of a backend, once a module is planned."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar

from fusion.options import Options
from fusion.planning.backend import PlanningBackend
from fusion.planning.kernels import SharedKernel
from fusion.planning.loop_forms import loop_forms
from fusion.planning.planned import Planned
from fusion.runtime.arrays import argument_shape
from fusion.runtime.artifact import Artifact, LoopSummary
from fusion.runtime.executable import Executable
from fusion.stopwatch import Stopwatch
from hlo.shape import Shape

Stage = tuple[str, str | bytes]  # its name and its text


class CompilingBackend(PlanningBackend):
    runs_on_host: ClassVar[bool] = True  # so that its kernels can be timed one by one, and linked into a C program

    @abstractmethod
    def generate(self, planned: Planned, options: Options, stopwatch: Stopwatch) -> Artifact:
        """Machine code for the kernels, and for whatever calls them."""

    @abstractmethod
    def load(self, artifact: Artifact, options: Options, kernel_text: Callable[[int], str]) -> Executable: ...

    @abstractmethod
    def stages(self, planned: Planned, kernel: SharedKernel | None, wanted: str, profile: bool) -> Iterator[Stage]:
        """Those after `mlir`, of one kernel or of the whole module. Any but the one that is `wanted` may be empty."""

    @abstractmethod
    def kernel_stages(self, planned: Planned, kernel: SharedKernel) -> Iterator[Stage]:
        """All of one kernel, from its MLIR on."""

    @abstractmethod
    def predicted_seconds(self, kernel: SharedKernel) -> float:
        """Of one call. It serves to rank kernels: no clock or bandwidth is measured for it."""

    def loops(self, planned: Planned) -> tuple[LoopSummary, ...]:
        """The form that each loop took."""
        return tuple(loop_forms(planned.block, {}))

    def notes(self, planned: Planned) -> Mapping[str, Mapping[str, Any]]:
        """Further entries for the report on each kernel, by its symbol."""
        return {}

    def argument_shape(self, number: int, argument: Any) -> Shape:
        return argument_shape(number, argument)

    @property
    def threads(self) -> int | None:
        """Of the host, if those run the kernels."""
        return None
