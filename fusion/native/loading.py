"""Bringing the runtime library into this process. The compiler is imported only if the cache lacks it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from emitters.ir.target import Config
from fusion.cache import cached
from fusion.options import Options
from fusion.runtime import native
from fusion.runtime.library import Library
from fusion.targets import check_runnable, resolve_target


def load_runtime(options: Options | None = None) -> None:
    """On its first use, through the cache of `options`. Otherwise the variables decide."""

    def generate() -> native.RuntimeCode:
        from fusion.native.library import runtime_code

        return runtime_code(config)

    config = Config(resolve_target("host"))
    native.install(lambda: cached((options or Options.resolve()).cache_dir, lambda: ("runtime", config), generate))


def compile_modules(modules: Iterable[Any], config: Config) -> Library:
    """Compile, link and load MLIR modules that share one context. They are consumed."""
    from fusion.toolchain import compile_objects

    check_runnable(config.target)
    code = compile_objects(modules, config)
    load_runtime()
    return Library(code, native.address)
