"""Time each transcendental on one core and in cache, beside XLA:CPU.

taskset -c 0 python -m benchmarks.elemental_speed [--dtype f32|f64] [--registers N] [op ...]
"""

import argparse
import timeit
from collections.abc import Callable

import jax
import numpy as np

from benchmarks.lanewise_kernels import Kernels, host_config
from benchmarks.ulp_sweep import REFERENCES, known_op, loop_of
from hlo.dtypes import BY_NAME
from hlo.opcodes import OPCODES

_SIZE = 3 << 11
_ROUNDS = 100  # inside one call, so that dispatch does not count


def _nanoseconds(run: Callable[[], object]) -> float:
    run()
    return min(timeit.repeat(run, number=1, repeat=15)) / _ROUNDS / _SIZE * 1e9


def _xla(op: str, inputs: list[np.ndarray]) -> Callable[[], object]:
    function = getattr(jax.lax, "pow" if op == "power" else op)

    @jax.jit
    def repeat(*rows: jax.Array) -> jax.Array:
        # Alternating between two rows keeps the op from being hoisted out of the loop.
        return jax.lax.fori_loop(0, _ROUNDS, lambda i, _: function(*(row[i & 1] for row in rows)), rows[0][0])

    rows = [jax.device_put(np.stack([x, x])) for x in inputs]
    return lambda: repeat(*rows).block_until_ready()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("ops", nargs="*", type=known_op, default=list(REFERENCES))
    parser.add_argument("--dtype", choices=["f32", "f64"], default="f32")
    parser.add_argument("--registers", type=int, default=4, help="the width of the vectors")
    parser.add_argument("--ours-only", action="store_true")
    arguments = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    dtype, config, random = BY_NAME[arguments.dtype], host_config(), np.random.default_rng(0)
    lanes = arguments.registers * config.lanes(dtype)
    kernels = Kernels({op: loop_of(op, dtype, lanes) for op in arguments.ops}, config)
    print(f"ns an element on {config.target.cpu}: ours, XLA, ratio")
    for op in arguments.ops:
        low, high = (-1, 1) if op in ("asin", "acos", "atanh", "erf_inv") else (1 if op == "acosh" else 0.01, 8)
        inputs = [random.uniform(low, high, _SIZE).astype(dtype.numpy) for _ in range(OPCODES[op].arity or 0)]
        ours = _nanoseconds(kernels.bind(op, [*inputs, np.empty_like(inputs[0])], _ROUNDS))
        theirs = np.nan if arguments.ours_only else _nanoseconds(_xla(op, inputs))
        print(f"{op:10}{ours:7.3f}{theirs:8.3f}{theirs / ours:7.1f}", flush=True)


if __name__ == "__main__":
    main()
