"""The segments of a module that we compile, from when they are imported."""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fusion.compiler import compile_module
from fusion.jax_backend.packing import with_packed_boundary
from fusion.jax_backend.programs import KEYS, CompiledSegment, random_key
from fusion.options import Options
from fusion.targets import resolve_target
from hlo.frozen import frozen
from hlo.ir import Module

_shared_compiles: dict[bytes, Iterator[int]] = defaultdict(itertools.count)


@frozen
class Part:
    """An imported segment, and the key that its custom call names. `is_cached` says that the loader will keep it."""

    key: int
    module: Module
    donated: dict[int, int]
    captured: tuple[np.ndarray, ...] = ()
    is_cached: bool = False

    def compile(self, options: Options) -> CompiledSegment:
        module, donated = with_packed_boundary(self.module), self.donated
        artifact = compile_module(module, options, foreign=True, donated=donated, cache=not self.is_cached).artifact
        calls = tuple(dict(site["config"])["site"] for site in artifact.foreign_sites)
        target = resolve_target(options.target, options.arch)
        options = replace(options, emitters=())  # a program may be pickled, and needs none of their code
        artifact = replace(artifact, foreign_sites=())
        return CompiledSegment(self.key, artifact, options, target, frozenset(donated), calls, self.captured)


def new_key(module: Module, shared: bool) -> int:
    """A key that no loaded program has. `shared` says that other processes are compiling the same module."""
    if not shared:
        return random_key()
    # Gloo tags its messages with the executable's fingerprint, so all processes must come to the same key.
    content = module.entry.key
    digest = hashlib.sha256(content + str(next(_shared_compiles[content])).encode()).digest()
    return KEYS[int.from_bytes(digest) % len(KEYS)]
