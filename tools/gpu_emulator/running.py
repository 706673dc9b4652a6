"""Compiling a source for a GPU target and running it without one: on the emulator, or on whatever Vulkan offers."""

from __future__ import annotations

from typing import Any

from emitters.gpu.target import gpu_of
from fusion.compiler import plan
from fusion.devices.launcher import Driver, LaunchError, Runner
from fusion.devices.vulkan_adapter import find_adapter
from fusion.gpu.exits import DeviceCode
from fusion.options import Options
from fusion.planning.planned import Planned
from hlo.read import read_module
from tools.gpu_emulator.machine import EmulatedDevice, Machine

ARCHES = {"cuda": "sm_80", "rocm": "gfx90a", "vulkan": "subgroup8"}


def plan_for(source: Any, target: str, **options: Any) -> Planned:
    return plan(read_module(source), Options.resolve(**{"target": target, "arch": ARCHES[target], **options}))


def emulated(planned: Planned, code: DeviceCode, backwards: bool = False) -> Runner:
    """`code` must have kept its LLVM IR."""
    machine = Machine(code.llvm, gpu_of(planned.config).subgroup, backwards)
    return Runner(code.description, code.constants, EmulatedDevice(code.description, machine))


def has_card() -> bool:
    """Whether this machine has an NVIDIA GPU. If so, the tests of `cuda` run on it, and not on the emulator."""
    try:
        Driver()
    except LaunchError:
        return False
    return True


def why_no_vulkan() -> str | None:
    try:
        find_adapter()
    except LaunchError as error:
        return f"{error} (Debian's mesa-vulkan-drivers has one that needs no GPU)"
    return None
