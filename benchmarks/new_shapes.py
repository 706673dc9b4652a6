"""The median time to compile a product, a convolution, an FFT or a sort of a new shape, after others of its kind."""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from suite.families import Dice, Problem

_BEFORE, _TIMED = 8, 24


def _product(dice: Dice) -> Problem:
    rows, depth, columns = (dice.size(32, 1000) for _ in range(3))
    return Problem(jnp.matmul, [dice.array((rows, depth)), dice.array((depth, columns))])


def _convolution(dice: Dice) -> Problem:
    side, channels = dice.size(8, 64), dice.size(8, 128)
    numbers = "NHWC", "HWIO", "NHWC"
    convolve = partial(jax.lax.conv_general_dilated, window_strides=(1, 1), padding="SAME", dimension_numbers=numbers)
    return Problem(convolve, [dice.array((2, side, side, channels)), dice.array((3, 3, channels, dice.size(8, 128)))])


def _fft(dice: Dice) -> Problem:
    length = dice.one_of((1, 3, 5)) << dice.one_of(range(4, 10))
    return Problem(jnp.fft.fft, [dice.array((dice.size(8, 200), length), "complex64")])


def _sort(dice: Dice) -> Problem:
    return Problem(jnp.sort, [dice.array((dice.size(2, 200), dice.size(16, 5000)))])


KINDS: dict[str, Callable[[Dice], Problem]] = {
    "Product": _product,
    "Convolution": _convolution,
    "FFT": _fft,
    "Sort": _sort,
}


def compile_seconds(problem: Problem, backend: str) -> float:
    lowered = jax.jit(problem.function).lower(*jax.device_put(list(problem.arguments), jax.devices(backend)[0]))
    start = time.perf_counter()
    lowered.compile()
    return time.perf_counter() - start


def main() -> None:
    print("| New shape of a | hlo-fusion ms | XLA ms |\n|---|--:|--:|")
    for name, draw in KINDS.items():
        problems = [draw(Dice(0, number)) for number in range(_BEFORE + _TIMED)]
        times = ([compile_seconds(problem, backend) for problem in problems][_BEFORE:] for backend in ("fusion", "cpu"))
        print(f"| {name} | {' | '.join(f'{1e3 * statistics.median(each):.0f}' for each in times)} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["FUSION_CACHE_DIR"]:
        main()
