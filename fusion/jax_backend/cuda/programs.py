"""Compiled segments on cards, and the custom calls that stand for them."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxlib.mlir import ir

from fusion.devices.launcher import LaunchError
from fusion.gpu.cuda.cards import LoadedModule, open_card
from fusion.gpu.executable import GpuArtifact
from fusion.jax_backend import NAME, stablehlo
from fusion.jax_backend.bridge import TARGET, Bridge, bridge
from fusion.jax_backend.cuda import glue
from fusion.jax_backend.parts import Part
from fusion.jax_backend.private import Request
from fusion.jax_backend.programs import CompiledSegment, carry_programs_along
from fusion.options import Options
from hlo.errors import DeviceError
from hlo.frozen import frozen

_SEQUENCED, _CAPTURED = f"{TARGET}_cuda", f"{TARGET}_cuda_captured"

# XLA records a call anew whenever its buffers move. An estimate of what that may cost: a longer one replays its parts.
_MOST_CAPTURED_LAUNCHES = 512


class CudaBridge(Bridge):
    """The plugin holds a copy of XLA of its own, with its own handlers and types."""

    platform = "CUDA"
    targets = ((_SEQUENCED, "execute"), (_CAPTURED, "execute_captured"))
    glue_code = staticmethod(glue.glue_code)

    def _serve_host_programs(self) -> None:
        """A program on a card needs neither the CPU's runtime nor foreign sites."""


@frozen
class CudaProgram(CompiledSegment):
    artifact: GpuArtifact

    @staticmethod
    def bridge() -> Bridge:
        return bridge(CudaBridge)

    def check_runnable(self) -> None:
        """The driver checks the chip as it loads the code."""

    def load(self, host_callbacks: Sequence[Callable[..., Any]], devices: Sequence[Any] | None = None) -> None:
        """On the cards of `devices`, or else on every card of this process."""
        ordinals = {device.local_hardware_id for device in devices or jax.local_devices(backend=NAME)}
        try:
            modules = {n: LoadedModule(self.artifact, open_card(n), self.options.cache_dir) for n in ordinals}
        except LaunchError as error:
            raise DeviceError(f"{self.artifact.name} cannot run on cuda: {error}") from None
        cards = max(ordinals) + 1
        table = (ctypes.c_int64 * cards)(*(modules[n].address if n in modules else 0 for n in range(cards)))
        loaded = glue.Loaded(
            modules[cards - 1].run_address, cards, ctypes.addressof(table), self.artifact.arena_bytes > 0
        )
        carry_programs_along()
        self.bridge().define(
            self.key,
            (self, modules, table, loaded),
            executable=ctypes.addressof(loaded),
            arguments=len(self.artifact.parameters),
            results=len(self.artifact.results),
        )


def compile_and_load(
    request: Request, module: Any, parts: Sequence[Part], options: Options
) -> tuple[Any, list[CompiledSegment]]:
    """XLA's executable and our programs. Ours come first, since XLA has to know the size of each arena."""
    programs = [CudaProgram(**vars(part.compile(options))) for part in parts]
    _complete_calls(module, programs)
    leases = [CudaProgram.bridge().reserve(program.key) for program in programs]
    local = [device for device in request.devices if device.process_index == request.client.process_index()]
    for program in programs:
        program.load((), local)
    executable = request.compile(module)
    del leases  # the executable now holds the programs
    return executable, list(programs)


def _complete_calls(module: Any, programs: Sequence[CudaProgram]) -> None:
    """Give each of our calls its arena, as one more result, and the target that says whether XLA may capture it."""
    by_key = {program.key: program for program in programs}
    for call in stablehlo.nested_ops(module.operation):
        if call.name == "stablehlo.custom_call" and call.attributes["call_target_name"].value == TARGET:
            program = by_key[call.attributes["backend_config"]["program"].value]
            if size := program.artifact.arena_bytes:
                call = stablehlo.with_result(call, ir.RankedTensorType.get([size], ir.IntegerType.get_unsigned(8)))
            captured = 0 < program.artifact.launches <= _MOST_CAPTURED_LAUNCHES
            call.attributes["call_target_name"] = ir.StringAttr.get(_CAPTURED if captured else _SEQUENCED)
