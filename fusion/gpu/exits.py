"""A planned module as code for a GPU, and the stages on the way there."""

from __future__ import annotations

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from mlir import ir

from emitters.gpu.target import gpu_of
from emitters.values.builder.core import new_context
from fusion.devices import launcher
from fusion.gpu import llvm_exits
from fusion.gpu.description import describe
from fusion.gpu.launches import find_launches
from fusion.gpu.loops.steps import write_loops
from fusion.gpu.outlining import Prototype, outline
from fusion.gpu.spirv import write_spirv
from fusion.planning.planned import Planned

_EXITS = {"cuda": "ptx", "rocm": "amdgcn", "vulkan": "spirv"}


@dataclass(frozen=True, repr=False)
class DeviceCode:
    """`code` is PTX, AMDGPU assembly or a SPIR-V binary. `llvm` is what either of the first two was generated from."""

    code: bytes
    description: dict[str, Any]
    constants: bytes
    prototypes: tuple[Prototype, ...]
    llvm: str = ""


def generate(planned: Planned, keep_llvm: bool = False) -> DeviceCode:
    gpu = gpu_of(planned.config)
    with _outlined(planned) as (module, prototypes):
        launches = find_launches(planned, prototypes)
        description, constants = describe(planned, launches)
        if gpu.name == "vulkan":
            spirv = write_spirv(module, prototypes)
            for kernel, own in zip(description["kernels"], spirv.kernels, strict=True):
                kernel |= own
            needs = {"capabilities": spirv.capabilities, "subgroup": gpu.subgroup}
            return DeviceCode(spirv.binary, description | needs, constants, tuple(prototypes))
        llvm_exits.lower(module, gpu)
        static = {each.symbol for each in launches.prototypes if not each.dynamic_bytes}
        dynamic = {each.symbol for each in prototypes if each.workgroup_bytes} - static
        if dynamic or launches.loops:
            llvm_exits.use_dynamic_memory(module, dynamic)
        if launches.loops:
            write_loops(module, launches.loops, planned.program, launches.steps, planned.config)
        llvm_exits.erase(module, {each.symbol for each in prototypes} - {each.symbol for each in launches.prototypes})
        optimized = llvm_exits.optimized(module, gpu)
    text = str(optimized) if keep_llvm else ""
    return DeviceCode(llvm_exits.assembly(optimized, gpu).encode(), description, constants, tuple(prototypes), text)


def stages(planned: Planned, wanted: str) -> Iterator[tuple[str, str | bytes]]:
    """The stages after `mlir`. Only the one that is `wanted` is made."""
    target = planned.config.target.name
    names = ["outlined", *(() if target == "vulkan" else ("llvm",)), _EXITS[target], "launch"]
    for name in (*names, "launcher") if target == "cuda" else names:
        yield name, _stage(planned, name) if name == wanted else ""


def _stage(planned: Planned, name: str) -> str | bytes:
    if name == "launcher":
        return Path(launcher.__file__).read_text()
    if name == "outlined":
        with _outlined(planned) as (module, _):
            return str(module)
    made = generate(planned, keep_llvm=name == "llvm")
    if name == "ptx":
        return launcher.with_description(made.code.decode(), made.description, made.constants)
    if name == "launch":
        return json.dumps(made.description, indent=1) + "\n"
    return made.llvm if name == "llvm" else made.code if name == "spirv" else made.code.decode()


@contextmanager
def _outlined(planned: Planned) -> Iterator[tuple[ir.Module, list[Prototype]]]:
    """All the kernels in one module, in a context of their own."""
    with new_context() as context, ir.Location.unknown():
        context.get_dialect_descriptor("gpu")
        yield outline(map(planned.emit_kernel, planned.kernels), gpu_of(planned.config))
