"""A compiled module, loaded and ready to be called."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections.abc import Callable
from dataclasses import field
from functools import partial
from typing import Any

import numpy as np

from fusion.options import Options
from fusion.runtime import native
from fusion.runtime.abi import MAIN, OUT_OF_MEMORY
from fusion.runtime.arrays import OutOfMemoryError, allocate, checked_arguments
from fusion.runtime.artifact import Artifact, KernelSummary
from fusion.runtime.library import Library
from fusion.runtime.profile import KernelTime, Profile
from fusion.targets import check_runnable
from hlo.dtypes import U8
from hlo.errors import FusionError
from hlo.frozen import frozen
from hlo.shape import Shape


@frozen
class Kernel(KernelSummary):
    _emit: Callable[[], str] = field(repr=False, compare=False)

    @property
    def mlir(self) -> str:
        """The scheduled kernel, while its threads and DMA are still ops. It is emitted anew for the asking."""
        return self._emit()


class Executable:
    """Call it with flat arrays to get a flat list of new ones. Calls from several threads may overlap.

    `kernel_text` gives the MLIR of a kernel by its number. The code is loaded on first use, so a module for a target
    that this machine lacks can still be looked at. `load_runtime` is called first.
    """

    def __init__(
        self,
        artifact: Artifact,
        options: Options,
        kernel_text: Callable[[int], str],
        load_runtime: Callable[[], None] = lambda: None,
    ) -> None:
        self.artifact, self.options, self._load_runtime = artifact, options, load_runtime
        self.kernels = [
            Kernel(kernel.name, kernel.emitter, kernel.work_dimensions, partial(kernel_text, number))
            for number, kernel in enumerate(artifact.kernels)
        ]
        self._table = ctypes.c_void_p * (len(artifact.parameters) + len(artifact.results))
        self._loading = threading.Lock()
        self._native: native.NativeProgram | None = None
        self._profile: Profile | None = None

    @property
    def temp_bytes(self) -> int:
        """The arena and the scratch of one call."""
        return self.artifact.arena_bytes + self.artifact.scratch_bytes

    @property
    def handle(self) -> int:
        """The first argument of the runtime's `fusion_call`. It is valid while this executable is alive."""
        return (self._native or self._load()).handle

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        artifact = self.artifact
        program = self._native or self._load()
        if artifact.foreign_sites:
            raise FusionError("a foreign call can only run under JAX", artifact.foreign_sites[0])
        arrays = checked_arguments(artifact.name, artifact.parameters, arguments)
        results = [allocate(shape) for shape in artifact.results]
        table = self._table(*[array.ctypes.data for array in arrays + results])
        status = program.call(ctypes.addressof(table))
        if status == OUT_OF_MEMORY:
            raise OutOfMemoryError(f"out of memory for the arena of {artifact.name} ({artifact.arena_bytes:,} bytes)")
        if status:
            raise FusionError(f"{artifact.name} failed with status {status}")
        return results

    def profile(self, reset: bool = False) -> list[KernelTime]:
        """The calls and the time of each of `kernels` so far. With `reset`, counting starts again."""
        self._load()
        if self._profile is None:
            raise FusionError(f"{self.artifact.name} was compiled without the profile option")
        rows = self._profile.read()
        if reset:
            self._profile.reset()
        return rows

    def leave_out_of_report(self) -> None:
        """For code that is profiled to be measured, and not for the table at the end of the process."""
        self._load()
        if self._profile:
            self._profile.is_reported = False

    def _load(self) -> native.NativeProgram:
        with self._loading:
            if self._native is None:
                artifact = self.artifact
                check_runnable(self.options.config().target)
                self._load_runtime()
                library = Library(artifact.code, native.address)
                pool = allocate(Shape(U8, (len(artifact.constants),)))
                pool[:] = np.frombuffer(artifact.constants, np.uint8)
                if self.options.profile:
                    self._profile = Profile(artifact, library)
                    weakref.finalize(self, self._profile.retire)
                entry, strict = library.address(MAIN), self.options.strict_ieee
                self._native = native.NativeProgram(
                    entry, artifact.arena_bytes, pool.ctypes.data, strict, (library, pool)
                )
            return self._native

    def __repr__(self) -> str:
        parameters, results = (
            ", ".join(map(str, shapes)) for shapes in (self.artifact.parameters, self.artifact.results)
        )
        return f"<executable {self.artifact.name}({parameters}) -> ({results})>"
