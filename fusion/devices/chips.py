"""The GPUs that code can be generated for."""

from __future__ import annotations

from contextlib import suppress

from emitters.gpu.target import ALIGNMENT, GpuTarget
from fusion.devices import launcher
from hlo.errors import FusionError


def _nvidia(chip: str, threads: int, groups: int, kibibytes: int, units: int) -> GpuTarget:
    ptx = "ptx87" if int(chip[3:]) >= 100 else "ptx78"
    return GpuTarget(
        "cuda", "nvptx64-nvidia-cuda", chip, frozenset({ptx}), ALIGNMENT, 255,
        workgroup_bytes=kibibytes - 1 << 10, units=units,  # the driver keeps 1 KB for each group
        unit_threads=threads, unit_groups=groups, unit_registers=65536, unit_workgroup_bytes=kibibytes << 10,
    )  # fmt: skip


def _amd(chip: str, wave: int, registers: int, units: int) -> GpuTarget:
    return GpuTarget(
        "rocm", "amdgcn-amd-amdhsa", chip, frozenset(), ALIGNMENT, 256,
        subgroup=wave, max_grid=(2**22 - 1, 65535), workgroup_bytes=64 << 10, units=units,
        unit_threads=2048 if wave == 64 else 1024, unit_groups=32, unit_registers=registers,
        unit_workgroup_bytes=64 << 10,
    )  # fmt: skip


def _vulkan(subgroup: int) -> GpuTarget:
    """Vulkan 1.2, with limits that a device is checked against when the code is loaded."""
    return GpuTarget(
        "vulkan", "spirv64-unknown-vulkan1.2", f"subgroup{subgroup}", frozenset(), ALIGNMENT, 0,
        subgroup=subgroup, max_threads=256, max_grid=(65535, 65535), max_arguments=4096, workgroup_bytes=32 << 10,
    )  # fmt: skip


# The first of each target is its default where no device is present.
_CHIPS = (
    _nvidia("sm_80", 2048, 32, 164, 108),
    _nvidia("sm_86", 1536, 16, 100, 84),
    _nvidia("sm_87", 1536, 16, 164, 16),
    _nvidia("sm_89", 1536, 24, 100, 142),
    _nvidia("sm_90", 2048, 32, 228, 132),
    _nvidia("sm_100", 2048, 32, 228, 148),
    _nvidia("sm_120", 1536, 24, 100, 188),
    _amd("gfx90a", 64, 131072, 110),
    _amd("gfx942", 64, 131072, 304),
    _amd("gfx1100", 32, 98304, 96),
    *map(_vulkan, (8, 4, 16, 32, 64)),
)


OLDEST_CAPABILITY = 80


def resolve_gpu(name: str, arch: str | None = None) -> GpuTarget:
    chips = {chip.cpu: chip for chip in _CHIPS if chip.name == name}
    if arch is None:
        return _present(name, list(chips.values())) or next(iter(chips.values()))
    if arch not in chips:
        raise FusionError(f"unknown arch {arch!r} for target {name}: its chips are {', '.join(chips)}")
    return chips[arch]


def _present(name: str, chips: list[GpuTarget]) -> GpuTarget | None:
    """The newest chip whose code this machine's device runs."""
    with suppress(launcher.LaunchError):
        if name == "cuda":
            capability = launcher.Driver().capability
            return next((chip for chip in reversed(chips) if int(chip.cpu[3:]) <= capability), None)
        if name == "vulkan":
            from fusion.devices.vulkan_adapter import find_adapter

            adapter = find_adapter()
            size = adapter.subgroup_for(adapter.since_1_1.subgroupSize)
            return max((chip for chip in chips if chip.subgroup <= size), key=lambda c: c.subgroup, default=None)
    return None
