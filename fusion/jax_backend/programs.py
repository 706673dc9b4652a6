"""A compiled segment, loading it for XLA to call, and carrying it along when JAX serialises an executable."""

from __future__ import annotations

import ctypes
import functools
import hashlib
import itertools
import re
import secrets
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from emitters.ir.target import Target
from fusion.compiler import compile_module
from fusion.jax_backend import abi, private
from fusion.jax_backend.bridge import TARGET, Bridge, Lease, bridge, bridge_of
from fusion.jax_backend.foreign import ForeignCall
from fusion.jax_backend.packing import with_packed_boundary
from fusion.jax_backend.sites import SiteTable
from fusion.options import Options
from fusion.runtime.abi import HUGE_BUFFER_BYTES
from fusion.runtime.artifact import Artifact
from fusion.runtime.executable import Executable
from fusion.targets import check_runnable, resolve_target
from hlo.errors import FusionError
from hlo.ir import Module

_KEY_BITS = 62
_shared_compiles: dict[bytes, Iterator[int]] = defaultdict(itertools.count)
_KEY_IN_HLO = re.compile(rf'custom_call_target="({TARGET}\w*)".*?program = (\d+)')


@dataclass(frozen=True)
class Part:
    """An imported segment, and the key that its custom call names."""

    key: int
    module: Module
    donated: dict[int, int]


@dataclass(frozen=True)
class Program:
    """Plain data. `key` is what a custom call knows it by, and `donated` has the results that reuse an argument."""

    key: int
    artifact: Artifact
    options: Options
    target: Target  # `options` may say `host`, which is another CPU where a saved program is loaded
    donated: frozenset[int]
    calls: tuple[ForeignCall, ...]

    @staticmethod
    def bridge() -> Bridge:
        return bridge()

    def check_runnable(self) -> None:
        check_runnable(self.target)

    def load(self, host_callbacks: Sequence[Callable[..., Any]]) -> None:
        """The key must be on lease."""
        executable = Executable(self.artifact, self.options, _no_kernel_text)
        sites, arguments = SiteTable(self.calls, host_callbacks), len(self.artifact.parameters)
        large = [
            abi.Fresh(arguments + number, shape.bytes)
            for number, shape in enumerate(self.artifact.results)
            if shape.bytes >= HUGE_BUFFER_BYTES and number not in self.donated
        ]
        fresh = (abi.Fresh * len(large))(*large)
        carry_programs_along()
        bridge().define(
            self.key,
            (self, executable, sites, fresh),
            executable=executable.handle,
            arguments=arguments,
            results=len(self.artifact.results),
            sites=sites.address,
            fresh_count=len(fresh),
            fresh=ctypes.addressof(fresh),
        )


def new_key(module: Module, shared: bool) -> int:
    """A key that no loaded program has. `shared` says that other processes are compiling the same module."""
    if not shared:
        return secrets.randbits(_KEY_BITS) + 1  # an executable from another process must not find a program of this one
    # Gloo tags its messages with the executable's fingerprint, so all processes must come to the same key.
    content = module.entry.key
    digest = hashlib.sha256(content + str(next(_shared_compiles[content])).encode()).digest()
    return int.from_bytes(digest) % (1 << _KEY_BITS) + 1


def compile_program(key: int, module: Module, options: Options, donated: Mapping[int, int]) -> Program:
    artifact = compile_module(with_packed_boundary(module), options, foreign=True, donated=donated).artifact
    calls = tuple(dict(site["config"])["site"] for site in artifact.foreign_sites)
    target = resolve_target(options.target, options.arch)
    options = replace(options, emitters=())  # a program may be pickled, and needs none of their code
    return Program(key, replace(artifact, foreign_sites=()), options, target, frozenset(donated), calls)


def _no_kernel_text(number: int) -> str:
    raise FusionError("a program under JAX does not keep the plans of its kernels")


class _Leased(bytes):
    """XLA's serialised executable, holding on to its programs until it has been loaded."""

    leases: list[Lease]


def _restore(data: bytes, programs: Sequence[Program]) -> bytes:
    for program in programs:
        program.check_runnable()
    leased = _Leased(data)
    leased.leases = [program.bridge().reserve(program.key) for program in programs]
    for program in programs:
        program.load(())
    return leased


@dataclass(frozen=True)
class _Serialised:
    data: bytes
    programs: tuple[Program, ...]

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.data, self.programs)


def programs_of(executable: Any) -> tuple[Program, ...]:
    """Those that an executable of XLA's calls."""
    calls = [call for module in executable.hlo_modules() for call in _KEY_IN_HLO.findall(module.to_string())]
    owners = bridge_of(calls[0][0]).owners(sorted({int(key) for _, key in calls})) if calls else ()
    return tuple(program for program, *_ in owners)


def _with_programs(executable: Any, data: bytes) -> Any:
    programs = programs_of(executable) if TARGET.encode() in data else ()
    return _Serialised(data, programs) if programs else data


@functools.cache
def carry_programs_along() -> None:
    private.intercept_serialization(_with_programs)
