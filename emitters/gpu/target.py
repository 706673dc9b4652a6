"""A GPU as the emitters see it, and the check of a launch against it."""

from __future__ import annotations

from dataclasses import replace

from emitters.ir.target import Config, Target
from hlo.errors import FusionError
from hlo.frozen import frozen
from indexing.work import WorkDimensions

ALIGNMENT = 16  # of every buffer on a device, and the widest access of one thread
STATIC_BYTES = 48 << 10  # of workgroup memory. On CUDA a kernel that takes more must ask for it at each launch
THREADS = 256  # in a group, unless an emitter has a reason; every target allows as many


@frozen
class GpuTarget(Target):
    """`subgroup` threads can shuffle among themselves. The `unit_` limits are those of one multiprocessor, or 0."""

    subgroup: int = 32
    threads: int = THREADS  # that emitters give a group. Fewer are for the team that runs an element of a loop
    max_threads: int = 1024
    max_grid: tuple[int, int] = (2**31 - 1, 65535)
    max_arguments: int = 512
    workgroup_bytes: int = STATIC_BYTES
    units: int = 32  # multiprocessors of a large device
    unit_threads: int = 0
    unit_groups: int = 0
    unit_registers: int = 0
    unit_workgroup_bytes: int = 0

    backend = "gpu"
    divides_lanes = True  # the lanes of a thread are separate registers

    @property
    def packs_masks(self) -> bool:
        return False

    @property
    def has_fma(self) -> bool:
        return True

    @property
    def has_loop_kernels(self) -> bool:
        """Whether loops can run inside a launch, which takes a barrier for a part of a group."""
        return self.name == "cuda"

    def for_team(self, threads: int) -> GpuTarget:
        """A team of one has no others to meet, and what a group would share is its own."""
        return replace(self, threads=threads, subgroup=min(self.subgroup, threads))

    @property
    def roomy_bytes(self) -> int:
        """Workgroup memory for one group that leaves room on a multiprocessor for a second."""
        return min(self.workgroup_bytes, max(STATIC_BYTES, self.unit_workgroup_bytes // 2 - 1024))

    def grid(self, groups: int) -> tuple[int, int]:
        """Groups that one row of the grid cannot hold go into several, which may have a few to spare."""
        rows = -(-groups // self.max_grid[0])
        return -(-groups // rows), rows

    def check(self, name: str, work: WorkDimensions, workgroup_bytes: int, arguments: int) -> None:
        for what, needed, limit in (
            ("threads in a group", work.items, self.max_threads),
            ("groups", work.groups, self.max_grid[0] * self.max_grid[1]),
            ("bytes of workgroup memory", workgroup_bytes, self.workgroup_bytes),
            ("arguments", arguments, self.max_arguments),
        ):
            if needed > limit:
                raise FusionError(f"{name} needs {needed:,} {what}, and {self.name} ({self.cpu}) allows {limit:,}")


def gpu_of(config: Config) -> GpuTarget:
    assert isinstance(config.target, GpuTarget)
    return config.target
