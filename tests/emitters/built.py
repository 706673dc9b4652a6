"""Running modules that a test builds instruction by instruction, for what JAX cannot write."""

from fusion.compiler import compile_module, plan
from fusion.gpu.exits import generate
from fusion.options import Options
from hlo import dtypes, ops
from hlo.ir import Module
from hlo.shape import Shape
from tools.gpu_emulator.running import emulated


def run(build, *arrays, **options):
    """`build` takes a parameter for each array. The target `cuda` runs on the emulator."""
    shapes = [Shape(dtypes.from_numpy(x.dtype), x.shape) for x in arrays]
    module, resolved = Module("m", ops.computation("main", shapes, build)), Options.resolve(**options)
    if resolved.target != "cuda":
        return compile_module(module, resolved)(*arrays)
    planned = plan(module, resolved)
    return emulated(planned, generate(planned, keep_llvm=True), backwards=True)(*arrays)
