"""This machine's limits, measured with our own kernels: the clock, the FMA peak and the bandwidths."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import numpy as np
from mlir import ir

from emitters.values.builder import Builder, Value, new_context
from emitters.values.builder.memory import Memory, memref_type
from fusion.compiler import compile_module
from fusion.measuring.timing import best_seconds, kernel_timings
from fusion.native.loading import compile_modules
from fusion.options import Options
from fusion.planning.counts import Cost
from fusion.runtime.arrays import allocate
from hlo import ops
from hlo.dtypes import F32, S32, DType
from hlo.ir import Computation, Instruction, Module
from hlo.shape import Shape

_CHAINS = 12  # more than the latency of an FMA times its ports, and few enough for 16 registers
_MULTIPLY_CYCLES = 3  # the latency on x86 since Haswell and Zen; Arm's cores take 2 or 3
_STEPS = 500_000
_PROBE_SECONDS = 0.03
_LEAST_BYTES, _MOST_BYTES = 16 << 10, 256 << 20
_READ_STREAMS = 7


class Roofline:
    """Each limit is measured when it is first asked for, with the target and the threads of `options`."""

    def __init__(self, options: Options) -> None:
        self.options = replace(options, variant="auto", disable=frozenset(), profile=True, log=False)
        self.peaks: dict[DType, float] = {}
        self.bandwidths: dict[int, float] = {}

    def peak(self, dtype: DType = F32) -> float:
        """Flops a second, of multiply-adds in registers on every thread at once."""
        if dtype not in self.peaks:
            self.peaks[dtype] = _fma_peak(dtype, self.options)
        return self.peaks[dtype]

    def bandwidth(self, working_set: int = _MOST_BYTES) -> float:
        """Bytes a second over the power of two at or below `working_set`: the better of a copy and of mostly reads."""
        size = 1 << min(max(working_set, _LEAST_BYTES), _MOST_BYTES).bit_length() - 1
        if size not in self.bandwidths:
            self.bandwidths[size] = max(_stream(size, reads, self.options) for reads in (1, _READ_STREAMS))
        return self.bandwidths[size]

    def bound(self, cost: Cost) -> tuple[float, str]:
        """The least seconds that `cost` allows, and whether `memory` or `compute` sets them."""
        compute = cost.flops / self.peak(cost.dtype) if cost.flops else 0.0
        return max((cost.bytes / self.bandwidth(cost.bytes), "memory"), (compute, "compute"))


def _stream(size: int, reads: int, options: Options) -> float:
    shape = Shape(F32, (size // (reads + 1) // F32.bytes,))
    parameters = tuple(ops.parameter(number, shape) for number in range(reads))
    total = Instruction("negate", shape, parameters[:1])
    for parameter in parameters[1:]:
        total = Instruction("add", shape, [total, parameter])
    executable = compile_module(Module("stream", Computation("stream", parameters, (total,))), options)
    inputs = [allocate(shape) for _ in parameters]
    for array in inputs:
        array.fill(1)
    return size / max(sum(timing.seconds for timing in kernel_timings(executable, inputs, _PROBE_SECONDS)), 1e-12)


def clock(options: Options) -> float:
    """A core's cycles a second, from a chain of integer multiplications."""
    return _MULTIPLY_CYCLES * _step_rate(S32, 1, 1, lambda x: x * x, replace(options, threads=1))


def _fma_peak(dtype: DType, options: Options) -> float:
    lanes = options.config().target.lanes(dtype)
    return 2 * _CHAINS * lanes * _step_rate(dtype, lanes, _CHAINS, lambda x: x.fma(x, x), options)


def _step_rate(dtype: DType, lanes: int, count: int, step: Callable[[Value], Value], options: Options) -> float:
    """The steps a second of a loop that carries `count` values in registers, summed over all threads at once."""
    config = options.config()
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        builder = Builder(module, "probe", [memref_type(dtype, lanes * count)], config)
        memory = Memory(builder, builder.arguments[0], dtype, lanes * count)
        chains = [memory.load(number * lanes, lanes) for number in range(count)]
        for number, end in enumerate(builder.fold(0, _STEPS, 1, chains, lambda _, values: list(map(step, values)))):
            memory.store(number * lanes, end)
        builder.finish()
        library = compile_modules([module], config)
    run = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(library.address("probe"))

    def rate(_: int) -> float:
        zeros = np.zeros(lanes * count, dtype.numpy)
        return _STEPS / best_seconds([partial(run, zeros.ctypes.data)], _PROBE_SECONDS)[0]

    with ThreadPoolExecutor(options.threads) as pool:
        return sum(pool.map(rate, range(options.threads)))
