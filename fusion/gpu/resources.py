"""What each kernel takes of a multiprocessor: registers, workgroup memory, and the occupancy that they leave."""

from __future__ import annotations

import importlib.util
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from emitters.gpu.target import GpuTarget, gpu_of
from fusion.gpu.exits import generate
from fusion.planning.planned import Planned
from hlo.errors import FusionError
from indexing.rounding import round_up

_REGISTER_GRANULE = 8
_SCHEDULERS = 4  # each has its own quarter of a multiprocessor's registers
_RESERVED_BYTES = {"cuda": 1024, "rocm": 0}  # of workgroup memory, for each group


class Resources(NamedTuple):
    """Registers are unknown for Vulkan, whose driver assigns them, and for CUDA without ptxas."""

    grid: tuple[int, int]
    threads: int
    workgroup_bytes: int
    registers: int | None
    spill_bytes: int | None
    occupancy: float | None


def find_ptxas() -> str | None:
    """That of NVIDIA's wheel, or else one on the path."""
    package = importlib.util.find_spec("nvidia")
    folders = (package and package.submodule_search_locations) or ()
    found = (str(path) for folder in folders for path in sorted(Path(folder).glob("*/bin/ptxas")))
    return next(found, None) or shutil.which("ptxas")


def assemble(ptx: bytes, arch: str, ptxas: str) -> dict[str, tuple[int, int]]:
    """The registers and the bytes of spill stores of each kernel."""
    with tempfile.TemporaryDirectory() as folder:
        (source := Path(folder, "module.ptx")).write_bytes(ptx)
        command = [ptxas, "-v", f"-arch={arch}", "-o", os.path.join(folder, "module.cubin"), str(source)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, check=False)
        except OSError as error:
            raise FusionError(f"cannot run {ptxas}: {error.strerror}") from None
    if done.returncode:
        raise FusionError(f"ptxas failed: {done.stderr.strip()[:1000]}")
    pattern = r"Function properties for (\w+).*?(\d+) bytes spill stores.*?Used (\d+) registers"
    found = re.findall(pattern, done.stdout + done.stderr, re.DOTALL)
    return {symbol: (int(registers), int(spilled)) for symbol, spilled, registers in found}


def kernel_resources(planned: Planned) -> dict[str, Resources]:
    """By each kernel's symbol."""
    gpu, made, used = gpu_of(planned.config), generate(planned), {}
    if gpu.name == "cuda" and (ptxas := find_ptxas()):
        used = assemble(made.code, gpu.cpu, ptxas)
    elif gpu.name == "rocm":
        pattern = r"\.symbol: +(\w+)\.kd.*?\.vgpr_count: +(\d+).*?\.vgpr_spill_count: +(\d+)"
        listed = re.findall(pattern, made.code.decode(), re.DOTALL)
        used = {symbol: (int(registers), 4 * int(spilled)) for symbol, registers, spilled in listed}
    found = {}
    for kernel in made.description["kernels"]:
        registers, spilled = used.get(kernel["symbol"], (None, None))
        threads, shared = kernel["threads"], kernel["workgroup_bytes"]
        share = None if registers is None else occupancy(gpu, threads, shared, registers)
        found[kernel["symbol"]] = Resources(kernel["grid"], threads, shared, registers, spilled, share)
    return found


def occupancy(gpu: GpuTarget, threads: int, workgroup_bytes: int, registers: int) -> float:
    """The share of a multiprocessor's threads that can be resident at once."""
    subgroup_registers = round_up(max(1, registers), _REGISTER_GRANULE) * gpu.subgroup
    subgroups = gpu.unit_registers // _SCHEDULERS // subgroup_registers * _SCHEDULERS
    by_memory = gpu.unit_workgroup_bytes // max(1, workgroup_bytes + _RESERVED_BYTES[gpu.name])
    groups = min(gpu.unit_groups, gpu.unit_threads // threads, subgroups * gpu.subgroup // threads, by_memory)
    return groups * threads / gpu.unit_threads
