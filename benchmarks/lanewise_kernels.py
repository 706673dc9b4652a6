"""Loops around `emitters.values.elemental` with a chosen lane count, for its tests and measurements."""

import ctypes
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Builder, Value, new_context
from emitters.values.builder.memory import Memory, memref_type
from fusion.native.loading import compile_modules
from fusion.native.system import SystemBuilder
from fusion.runtime.abi import float_mode
from fusion.targets import resolve_target
from fusion.toolchain import stages
from hlo.dtypes import S64, DType

_CAPACITY = 1 << 30


@dataclass(frozen=True)
class Loop:
    """`body` takes one value for each of `inputs`, and returns one value or a list of them."""

    body: Callable[..., Value | Sequence[Value]]
    inputs: Sequence[DType]
    outputs: Sequence[DType]
    lanes: int


def host_config(strict_ieee: bool = False) -> Config:
    return Config(resolve_target(), strict_ieee=strict_ieee)


def _emit(module: ir.Module, name: str, loop: Loop, config: Config) -> None:
    dtypes = [S64, *loop.inputs, *loop.outputs]
    builder = Builder(module, name, [memref_type(dtype, _CAPACITY) for dtype in dtypes], config)
    counts, *buffers = (Memory(builder, *pair, _CAPACITY) for pair in zip(builder.arguments, dtypes, strict=True))
    with builder.loop(0, counts.load(1)), builder.loop(0, counts.load(0), loop.lanes) as at:
        results = loop.body(*(buffer.load(at, loop.lanes) for buffer in buffers[: len(loop.inputs)]))
        results = [results] if isinstance(results, Value) else results
        for buffer, result in zip(buffers[len(loop.inputs) :], results, strict=True):
            assert (result.dtype, result.lanes) == (buffer.dtype, loop.lanes)
            buffer.store(at, result)
    builder.finish()


def assembly(loop: Loop, config: Config) -> str:
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        _emit(module, "loop", loop, config)
        return next(str(text) for stage, text in stages([module], config) if stage == "asm")


class Kernels:
    """Loops compiled together. They run in the floating-point mode that the runtime would set."""

    def __init__(self, loops: Mapping[Hashable, Loop], config: Config) -> None:
        self.loops, self.mode = loops, float_mode(config.target, config.strict_ieee)
        self.names = {key: f"loop{number}" for number, key in enumerate(loops)}
        with new_context(), ir.Location.unknown():
            module = ir.Module.create()
            for key, loop in loops.items():
                _emit(module, self.names[key], loop, config)
            system = SystemBuilder(module, "swap_mode", 1, config, S64, public=True)
            before = system.get_float_mode()
            system.change_float_mode(before, system.words[0])
            system.finish(before.raw)
            self.library = compile_modules([module], config)
        self.swap_mode = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(self.library.address("swap_mode"))

    def bind(self, key: Hashable, arrays: Sequence[np.ndarray], rounds: int = 1) -> Callable[[], None]:
        """The loop over its inputs and then its outputs, whose length is a multiple of the lanes."""
        arrays = [np.array([len(arrays[0]), rounds]), *arrays]
        function = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * len(arrays))(self.library.address(self.names[key]))
        pointers = [array.ctypes.data_as(ctypes.c_void_p) for array in arrays]

        def run() -> None:
            before = self.swap_mode(self.mode)
            function(*pointers)
            self.swap_mode(before)

        return run

    def __call__(self, key: Hashable, *inputs: np.ndarray) -> list[np.ndarray]:
        loop, size = self.loops[key], len(inputs[0])
        assert [array.dtype for array in inputs] == [dtype.numpy for dtype in loop.inputs]
        padded = size + -size % loop.lanes
        outputs = [np.empty(padded, dtype.numpy) for dtype in loop.outputs]
        self.bind(key, [*(np.resize(array, padded) for array in inputs), *outputs])()
        return [output[:size] for output in outputs]
