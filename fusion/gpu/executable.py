"""A module compiled for a GPU."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import numpy as np

from fusion.devices.launcher import Device, LaunchError, Runner
from fusion.gpu.exits import DeviceCode, generate
from fusion.gpu.launches import find_launches
from fusion.gpu.sequencing import HostCode, compile_driver
from fusion.planning.planned import Planned
from fusion.runtime.arrays import allocate, checked_arguments
from fusion.runtime.artifact import Artifact, KernelSummary
from fusion.runtime.executable import Executable
from fusion.runtime.library import ObjectCode
from hlo.errors import DeviceError, FusionError
from hlo.frozen import frozen


@frozen
class GpuArtifact(Artifact):
    """For CUDA, `code` is the driver, and `replay_keys` and `launches` are those of its `HostCode`."""

    device_code: DeviceCode
    replay_keys: tuple[int, ...]
    launches: float


def build_for_gpu(planned: Planned) -> GpuArtifact:
    made, entry = generate(planned), planned.module.entry
    host = HostCode(ObjectCode((), ()), (), made.description["arena_bytes"], math.inf)
    if planned.config.target.name == "cuda":
        host = compile_driver(find_launches(planned, made.prototypes))
    return GpuArtifact(
        name=planned.module.name,
        parameters=tuple(value.shape.with_dims(value.dims) for value in entry.parameters),
        results=tuple(value.shape.with_dims(value.dims) for value in entry.roots),
        code=host.code,
        constants=made.constants,
        arena_bytes=host.arena_bytes,
        scratch_bytes=0,
        kernels=tuple(KernelSummary(k.name, k.plan.emitter, k.plan.work) for k in planned.kernels),
        foreign_sites=(),
        device_code=made,
        replay_keys=host.keys,
        launches=host.launches,
    )


class GpuExecutable(Executable):
    """The device is opened on first use."""

    artifact: GpuArtifact

    def profile(self, reset: bool = False) -> NoReturn:
        raise FusionError(f"kernels are not profiled on target {self.options.target}")

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:
            raise DeviceError(f"{self.artifact.name} cannot run on {self.options.target}: {error}") from None


class DescribedExecutable(GpuExecutable):
    """It follows the launch description from Python. The device holds the module's buffers, so calls take turns."""

    _runner: Runner | None = None

    @property
    def handle(self) -> int:
        """This loads the code. There is no native entry point, so the handle is null."""
        self.runner()
        return 0

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        arrays = checked_arguments(self.artifact.name, self.artifact.parameters, arguments)
        runner, results = self.runner(), [allocate(shape) for shape in self.artifact.results]
        with self._reported():
            runner.call(arrays, results)
        return results

    def runner(self) -> Runner:
        """For running the module on arguments that stay on the device."""
        with self._loading, self._reported():
            if self._runner is None:
                code = self.artifact.device_code
                self._runner = Runner(code.description, code.constants, _open(code))
                weakref.finalize(self, self._runner.close).atexit = False
            return self._runner


def _open(code: DeviceCode) -> Device:
    if code.description["target"] == "vulkan":
        from fusion.gpu.vulkan_device import Vulkan

        return Vulkan(code.description, code.code)
    raise LaunchError("there is no runtime for it. `fusion emit --stage amdgcn` writes its code")
