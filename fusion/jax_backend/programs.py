"""A compiled segment, loading it for XLA to call, and carrying it along when JAX serialises an executable."""

from __future__ import annotations

import ctypes
import functools
import pickle
import re
import secrets
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np

from emitters.ir.target import Target
from fusion.jax_backend import abi, private
from fusion.jax_backend.bridge import TARGET, Bridge, Lease, bridge, bridge_of
from fusion.jax_backend.sites import ForeignCall, SiteTable
from fusion.options import Options
from fusion.runtime.abi import HUGE_BUFFER_BYTES
from fusion.runtime.arrays import allocate
from fusion.runtime.artifact import Artifact
from fusion.runtime.executable import Executable
from fusion.targets import check_runnable
from hlo.dtypes import U8
from hlo.errors import FusionError
from hlo.frozen import frozen
from hlo.shape import Shape

KEYS = range(10**18, 1 << 62)  # all have 19 digits, so one can replace another in a serialised executable

# Of a saved executable. It changes with the classes that are pickled, and with how their code calls the runtime.
SAVED_FORMAT = 2

# A smaller captured array may stay in a cache, where loads that straddle its lines would show, so it is copied once.
_STREAMED_BYTES = 16 << 20

_KEY_IN_HLO = re.compile(rf'custom_call_target="({TARGET}\w*)".*?program = (\d+)')


@frozen
class CompiledSegment:
    """Plain data. `key` is what a custom call knows it by, and `donated` has the results that reuse an argument.

    `captured` holds the values of the last parameters, which XLA does not pass.
    """

    key: int
    artifact: Artifact
    options: Options
    target: Target  # `options` may say `host`, which is another CPU where a saved program is loaded
    donated: frozenset[int]
    calls: tuple[ForeignCall, ...]
    captured: tuple[np.ndarray, ...] = ()

    @staticmethod
    def bridge() -> Bridge:
        return bridge()

    def check_runnable(self) -> None:
        check_runnable(self.target)

    def load(self, host_callbacks: Sequence[Callable[..., Any]]) -> None:
        """Load the code under its key, which a `Lease` must be holding."""
        executable = Executable(self.artifact, self.options, _no_kernel_text)
        sites, arguments = SiteTable(self.calls, host_callbacks), len(self.artifact.parameters)
        large = [
            abi.Fresh(arguments + number, shape.bytes)
            for number, shape in enumerate(self.artifact.results)
            if shape.bytes >= HUGE_BUFFER_BYTES and number not in self.donated
        ]
        fresh = (abi.Fresh * len(large))(*large)
        captured = list(map(_placed, self.captured))
        addresses = (ctypes.c_int64 * len(captured))(*(array.ctypes.data for array in captured))
        carry_programs_along()
        bridge().define(
            self.key,
            (self, executable, sites, fresh, captured, addresses),
            executable=executable.handle,
            arguments=arguments - len(captured),
            results=len(self.artifact.results),
            sites=sites.address,
            fresh_count=len(fresh),
            fresh=ctypes.addressof(fresh),
            captured_count=len(captured),
            captured=ctypes.addressof(addresses),
        )


def random_key() -> int:
    """A random key, so that an executable from another process never finds a program of this one."""
    return KEYS[secrets.randbelow(len(KEYS))]


def key_in_config(key: int) -> bytes:
    """How a key reads in a serialised executable."""
    return b"program = %d : i64" % key


def _placed(array: np.ndarray) -> np.ndarray:
    if array.nbytes >= _STREAMED_BYTES:
        return array
    aligned = allocate(Shape(U8, (array.nbytes,)))
    aligned[:] = array.reshape(-1).view(np.uint8)
    return aligned


def _no_kernel_text(number: int) -> str:
    raise FusionError("a program under JAX does not keep the plans of its kernels")


class _Leased(bytes):
    """XLA's serialised executable, holding on to its programs until it has been loaded."""

    leases: list[Lease]


def _refuse_format(version: int) -> NoReturn:
    raise FusionError(
        f"this executable was saved in format {version}, and this version of hlo-fusion runs format {SAVED_FORMAT}. "
        "Compile the function again, and keep it with jax.export where it has to outlast an upgrade"
    )


def __getattr__(name: str) -> NoReturn:
    """Format 1 has no number, and is known by the function that it asks for."""
    if name == "_restore":
        _refuse_format(1)
    raise AttributeError(name)


def _load_saved(version: int, data: bytes, pickled: bytes) -> bytes:
    """The programs are unpickled only once their format is known to be ours."""
    if version != SAVED_FORMAT:
        _refuse_format(version)
    programs = pickle.loads(pickled)
    for program in programs:
        program.check_runnable()
    leased = _Leased(data)
    leased.leases = [program.bridge().reserve(program.key) for program in programs]
    for program in programs:
        program.load(())
    return leased


@frozen
class _Serialised:
    data: bytes
    programs: tuple[CompiledSegment, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _load_saved, (SAVED_FORMAT, self.data, pickle.dumps(self.programs))


def programs_of(executable: Any) -> tuple[CompiledSegment, ...]:
    """The compiled segments that an XLA executable calls."""
    calls = [call for module in executable.hlo_modules() for call in _KEY_IN_HLO.findall(module.to_string())]
    owners = bridge_of(calls[0][0]).owners(sorted({int(key) for _, key in calls})) if calls else ()
    return tuple(program for program, *_ in owners)


def _with_programs(executable: Any, data: bytes) -> Any:
    programs = programs_of(executable) if TARGET.encode() in data else ()
    return _Serialised(data, programs) if programs else data


@functools.cache
def carry_programs_along() -> None:
    private.intercept_serialization(_with_programs)
