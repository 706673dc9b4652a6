"""Every option, and the one place where the `FUSION_<NAME>` variables are read."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterable
from dataclasses import field, fields
from pathlib import Path
from typing import Any

import platformdirs

from emitters.ir.target import Config, Variant
from fusion.machine import usable_cpus
from fusion.targets import TARGET_NAMES, resolve_target
from fusion.tuning_records import load_records
from hlo.errors import FusionError
from hlo.frozen import frozen

MAX_THREADS = 256
VARIANT_NAMES = ("auto", "scalar", "vector", "threads", "double_buffer")


def available_cpus() -> int:
    """The default number of threads."""
    return min(usable_cpus(), MAX_THREADS)


def _choice(*names: str) -> Callable[[Any], str]:
    def parse(value: Any) -> str:
        if not isinstance(value, str) or value not in names:
            raise ValueError(f"one of {', '.join(names)}")
        return value

    return parse


def _switch(value: Any) -> bool:
    text = str(value).lower()
    if text not in ("1", "true", "yes", "on", "0", "false", "no", "off"):
        raise ValueError("true or false")
    return text in ("1", "true", "yes", "on")


def _thread_count(value: Any) -> int:
    try:
        count = int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError):
        count = 0
    if isinstance(value, bool) or not 1 <= count <= MAX_THREADS:
        raise ValueError(f"a whole number from 1 to {MAX_THREADS}")
    return count


def _chip(value: Any) -> str | None:
    if value is not None and not isinstance(value, str):
        raise ValueError("the name of a chip")
    return value or None


def _names(value: Any) -> frozenset[str]:
    names = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(names, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in names):
        raise ValueError("names of emitters")
    return frozenset(names)


def _emitters(value: Any) -> tuple[Any, ...]:
    if not value:
        return ()
    from emitters.heroes.outside import load_emitter

    several = value.split(",") if isinstance(value, str) else value if isinstance(value, list | tuple) else [value]
    return tuple(map(load_emitter, several))


def _folder(value: Any) -> Path | None:
    if value is None or value is False or value in ("", "off"):
        return None
    if not isinstance(value, str | os.PathLike):
        raise ValueError("a folder, or off")
    return Path(os.path.abspath(os.path.expanduser(value)))


def _default_cache_dir() -> Path:
    return Path(platformdirs.user_cache_dir("hlo-fusion"))


def _option(parse: Callable[[Any], Any], description: str, **default: Any) -> Any:
    return field(metadata={"parse": parse, "help": description}, **default)


@frozen
class Options:
    """Each field also takes its value as text. Its metadata holds a line of `help`."""

    target: str = _option(_choice(*TARGET_NAMES), f"what to compile for: {', '.join(TARGET_NAMES)}", default="host")
    arch: str | None = _option(_chip, "the chip within the target, by LLVM's name for it", default=None)
    variant: str = _option(_choice(*VARIANT_NAMES), f"the schedule: {', '.join(VARIANT_NAMES)}", default="auto")
    threads: int = _option(_thread_count, "how many threads a call may use", default_factory=available_cpus)
    strict_ieee: bool = _option(_switch, "never contract, keep subnormals and round after every op", default=False)
    fallback: str = _option(
        _choice("warn", "error"), "under JAX, warn or error for an op with no emitter", default="warn"
    )
    disable: frozenset[str] = _option(_names, "emitters to pass over, separated by commas", default=frozenset())
    emitters: tuple[Any, ...] = _option(_emitters, ".py files or modules whose EMITTER is asked first", default=())
    poison_dma: bool = _option(_switch, "check DMA: spoil each destination until it is waited for", default=False)
    cache_dir: Path | None = field(
        default_factory=_default_cache_dir, metadata={"parse": _folder, "help": "where compiled code is kept, or off"}
    )
    log: bool = _option(_switch, "log each compile's kernels and time, and what is left to XLA", default=False)
    profile: bool = _option(_switch, "time each kernel", default=False)

    def __post_init__(self) -> None:
        for option in fields(self):
            value = getattr(self, option.name)
            try:
                object.__setattr__(self, option.name, option.metadata["parse"](value))
            except ValueError as expected:
                where = f"{option.name} ({_variable(option.name)})"
                raise FusionError(f"option {where} is {value!r}, but must be {expected}") from None

    @classmethod
    def resolve(cls, **keywords: Any) -> Options:
        """Keywords over `FUSION_<NAME>` variables over defaults. A keyword of None counts as not given."""
        check_option_names(keywords)
        names = [option.name for option in fields(cls)]
        values: dict[str, Any] = {name: text for name in names if (text := os.environ.get(_variable(name)))}
        return cls(**values | {name: value for name, value in keywords.items() if value is not None})

    def config(self) -> Config:
        """The options that the emitters see."""
        target = resolve_target(self.target, self.arch)
        variant = Variant[self.variant.upper()]
        records = load_records(self.cache_dir if variant == Variant.AUTO else None, target)
        return Config(
            target,
            variant,
            self.threads,
            self.strict_ieee,
            self.disable,
            self.poison_dma,
            records,
            emitters=self.emitters,
        )


def check_option_names(given: Iterable[str]) -> None:
    names = [option.name for option in fields(Options)]
    if unknown := sorted(set(given) - set(names)):
        raise FusionError(f"unknown option {', '.join(unknown)}: the options are {', '.join(names)}")


def _variable(name: str) -> str:
    return f"FUSION_{name.upper()}"
