"""The ladder's figures: scalar, vector, threads and double buffering, and what unrolling gains.

    python benchmarks/ladder.py [ladder] [sizes] [overlap] [unroll] [stream] [--plots FOLDER]

ladder   the rungs for an add of 2^24 elements, GELU, RMSNorm and softmax
sizes    GELU's time on one thread and on all, and the speed-up, against its size
overlap  each kind of kernel with its transfers left to the hardware, prefetched, and staged in scratch
unroll   each interleave factor on one thread, beside the model's choice
stream   the add's bandwidth beside an OpenMP loop on the same arrays, if there is a C compiler

Results go to memory that is already mapped. Plots need the extra `plot`.
"""

from __future__ import annotations

import argparse
import ctypes
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp

from emitters.cpu.nest.unroll import FACTORS
from emitters.ir.target import Overlap, Tuning
from fusion.backends import backend_for
from fusion.cli.arrays import random_arrays
from fusion.cli.ladder import ladder_table
from fusion.compiler import load, plan
from fusion.measuring import plots
from fusion.measuring.ladder import climb, draw_ladder
from fusion.measuring.timing import BoundCall, best_seconds
from fusion.options import Options
from fusion.planning.planned import Planned
from fusion.planning.planner import plan_module
from fusion.runtime.executable import Executable
from hlo.dtypes import F32
from hlo.ir import Module
from hlo.passes.pipeline import optimize
from hlo.read import read_module


def draw(executable: Executable) -> list[Any]:
    return random_arrays(executable.artifact.parameters, seed=0)


def module_of(function: Callable[..., Any], *shapes: tuple[int, ...]) -> Module:
    return read_module(jax.jit(function).lower(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)))


def rmsnorm(x: jax.Array, scale: jax.Array) -> jax.Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-6) * scale


def rotate(x: jax.Array) -> jax.Array:
    return jnp.concatenate([x[:, :64] - x[:, 64:], x[:, :64] + x[:, 64:]], 1)


def many_live_values(x: jax.Array) -> Any:
    terms = [x * (k + 1.5) + k for k in range(10)]
    total = sum(term * term for term in terms)
    return sum(term * total - term**3 for term in terms)


def time_tunings(module: Module, tunings: Sequence[Tuning], options: Options, seconds: float) -> list[float]:
    backends = [backend_for(options.config()).tuned(tuning) for tuning in tunings]
    executables = [load(Planned.of(module, plan_module(optimize(module), b), b), options) for b in backends]
    first = BoundCall(executables[0], draw(executables[0]))
    return best_seconds([first.with_executable(executable) for executable in executables], seconds)


def ladder(figure: Any, options: Options, seconds: float) -> None:
    cases = {
        "add, 2^24": module_of(jnp.add, (1024, 16384), (1024, 16384)),
        "GELU, 2^20": module_of(jax.nn.gelu, (1 << 20,)),
        "RMSNorm, 1024 x 2048": module_of(rmsnorm, (1024, 2048), (2048,)),
        "softmax, 2048 x 1024": module_of(jax.nn.softmax, (2048, 1024)),
    }
    for number, (name, module) in enumerate(cases.items(), 1):
        rungs = climb(module, options, draw, seconds)
        print(f"\n{name}", *ladder_table(rungs), sep="\n")
        if figure:
            draw_ladder(figure.add_subplot(2, 2, number), name, rungs)


def sizes(figure: Any, options: Options, seconds: float) -> None:
    counts, one, every = [1 << power for power in range(10, 25, 2)], [], []
    print(f"\n{'GELU':>10} {'one thread us':>14} {'threads us':>11} {'speed-up':>9}")
    for count in counts:
        rungs = climb(module_of(jax.nn.gelu, (count,)), options, draw, seconds, ("vector", "threads"))
        one.append(rungs[0].seconds * 1e6)
        every.append(rungs[1].seconds * 1e6)
        print(f"{count:10} {one[-1]:14.1f} {every[-1]:11.1f} {one[-1] / every[-1]:8.2f}x")
    if figure:
        times, gains = figure.subplots(1, 2)
        times.loglog(counts, one, "o-", label="one thread")
        times.loglog(counts, every, "o-", label=f"{options.threads} threads")
        times.set(xlabel="elements", ylabel="microseconds a call", title="GELU")
        times.legend()
        gains.semilogx(counts, [a / b for a, b in zip(one, every, strict=True)], "o-")
        gains.set(xlabel="elements", ylabel="speed-up", title="Threads against one", ylim=(0, options.threads * 1.1))


def overlap(figure: Any, options: Options, seconds: float) -> None:
    cases = {
        "add, 192 MB": module_of(jnp.add, (1 << 24,), (1 << 24,)),
        "GELU, 8 MB": module_of(jax.nn.gelu, (1 << 20,)),
        "concatenate, 8 MB": module_of(rotate, (8192, 128)),
        "update slice, 8 MB": module_of(lambda x, y: x.at[7:1031].set(jnp.tanh(y)), (1040, 1024), (1024, 1024)),
        "RMSNorm, 16 MB": module_of(rmsnorm, (1024, 2048), (2048,)),
        "RMSNorm, 128 MB": module_of(rmsnorm, (8192, 2048), (2048,)),
        "softmax, 16 MB": module_of(jax.nn.softmax, (2048, 1024)),
        "softmax, 128 MB": module_of(jax.nn.softmax, (16384, 1024)),
        "column sum, 8 MB": module_of(lambda x: x.sum(0), (4096, 512)),
        "transpose, 12 MB": module_of(jnp.transpose, (1536, 1024)),
        "transpose, 128 MB": module_of(jnp.transpose, (4096, 4096)),
        "64 of 1024 columns": module_of(lambda x: jnp.tanh(x[:, :64]), (65536, 1024)),
        "product, 1024^3": module_of(jnp.dot, (1024, 1024), (1024, 1024)),
        "product, 128 rows": module_of(jnp.dot, (128, 2048), (2048, 2048)),
    }
    names = ("prefetched", "staged", "auto")
    gains = {}
    print(f"\n{'':20} {'hardware us':>11}", *(f"{name:>10}" for name in names))
    for name, module in cases.items():
        plain, *rest = time_tunings(module, [*(Tuning(overlap=kind) for kind in Overlap), Tuning()], options, seconds)
        gains[name] = [plain / each for each in rest]
        print(f"{name:20} {plain * 1e6:11.0f}", *(f"{gain:9.2f}x" for gain in gains[name]), flush=True)
    if figure:
        axes = figure.subplots()
        for number, name in enumerate(names):
            rows = [row + 0.27 * (number - 1) for row in range(len(gains))]
            axes.barh(rows, [each[number] for each in gains.values()], 0.27, label=name)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set_yticks(range(len(gains)), list(gains))
        axes.set(xlabel="speed-up over the hardware's own prefetching")
        axes.invert_yaxis()
        axes.legend()


def unroll(figure: Any, options: Options, seconds: float) -> None:
    cases = {
        "exp": jnp.exp,
        "GELU": jax.nn.gelu,
        "power": lambda x: abs(x) ** 1.3,
        "sin times exp": lambda x: jnp.sin(x) * jnp.exp(x),
        "many live values": many_live_values,
    }
    options, factors = replace(options, threads=1), (*FACTORS, 16)
    axes = figure.subplots() if figure else None
    print(f"\n{'us for 2^14':17}", *(f"{factor:7}" for factor in factors), "  chosen")
    for name, function in cases.items():
        module = module_of(function, (1 << 14,))
        times = time_tunings(module, [Tuning(unroll=factor) for factor in factors], options, seconds)
        chosen = plan(module, options).kernels[0].plan.work.tile[-1] // options.config().lanes(F32)
        print(f"{name:17}", *(f"{each * 1e6:7.1f}" for each in times), f"{chosen:8}")
        if axes:
            (line,) = axes.plot(factors, [times[0] / each for each in times], ".-", label=name)
            axes.plot(chosen, times[0] / times[factors.index(chosen)], "*", color=line.get_color(), markersize=14)
    if axes:
        axes.set_xscale("log", base=2)
        axes.set(xlabel="interleave factor (a star marks the model's choice)", ylabel="speed-up over factor 1")
        axes.legend()


def stream(figure: Any, options: Options, seconds: float) -> None:
    if not shutil.which("cc"):
        print("\nstream needs a C compiler")
        return
    with tempfile.TemporaryDirectory() as folder:
        source, flags = Path(__file__).with_name("add_peer.c"), "-O3 -march=native -fopenmp -shared -fPIC"
        subprocess.run(["cc", *flags.split(), source, "-o", f"{folder}/peer.so"], check=True)
        add = ctypes.CDLL(f"{folder}/peer.so").add
    count = 1 << 24
    executable = load(plan(module_of(jnp.add, (count,), (count,)), options), options)
    ours = BoundCall(executable, draw(executable))
    pointers = [ctypes.c_void_p(array.ctypes.data) for array in (*ours.inputs, *ours.results)]
    theirs = partial(add, *pointers, ctypes.c_long(count), options.threads)
    rates = [12e-9 * count / each for each in best_seconds([ours, theirs], max(seconds, 1))]
    print(f"\nadd, 2^24: {rates[0]:.1f} GB/s, and {rates[1]:.1f} in C: {rates[0] / rates[1]:.0%}")
    if figure:
        axes = figure.subplots()
        axes.bar(["hlo-fusion", "C with OpenMP"], rates)
        axes.set(ylabel="GB/s", title="add, 2^24")


def main() -> None:
    figures = {function.__name__: function for function in (ladder, sizes, overlap, unroll, stream)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("figures", nargs="*", help="default: all of them")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="draw each figure there")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each timing (default: 0.3)")
    arguments, options = parser.parse_args(), replace(Options.resolve(), cache_dir=None)
    if unknown := set(arguments.figures) - set(figures):
        parser.error(f"there is no figure {', '.join(sorted(unknown))}")
    heading = f"{options.config().target.cpu}, threads: {options.threads}"
    print(heading)
    for name in arguments.figures or figures:
        figure = (
            plots.new_figure(f"{name}.png", 11, 7 if name in ("ladder", "overlap") else 4.5)
            if arguments.plots
            else None
        )
        figures[name](figure, options, arguments.seconds)
        if figure:
            figure.suptitle(heading)
            arguments.plots.mkdir(parents=True, exist_ok=True)
            (arguments.plots / f"{name}.png").write_bytes(plots.figure_bytes(figure, f"{name}.png"))


if __name__ == "__main__":
    main()
