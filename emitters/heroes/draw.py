"""The key of one run of an `rng` op.

A count of the runs tells apart those of one executable, on any threads. The clock tells executables apart, which may
be the same cached code.
"""

from __future__ import annotations

from functools import partial

from mlir import ir

from emitters.heroes.solo import sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import groups
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive
from emitters.values.builder import Value
from emitters.values.builder.memory import memref_type
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.dtypes import U64
from hlo.ir import Instruction

_STEP = 0x9E37_79B9_7F4A_7C15  # 2^64 over the golden ratio: no few steps add up to a short time on the clock


def plan(fusion: Fusion, _: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, ("draw",), "the key of an rng op")
    if isinstance(op, Refusal):
        return op
    core = Primitive("draw a key", partial(_emit, op), writes=[Access(op, ())])
    return KernelPlan(fusion, op, groups((), core), "it is the key of an rng op")


def _emit(op: Instruction, kernel: KernelBuilder, _: Site) -> None:
    builder, name, kind = kernel.builder, f"{kernel.spec.name}.count", memref_type(U64, 1)
    definition = {
        "sym_name": ir.StringAttr.get(name),
        "sym_visibility": ir.StringAttr.get("private"),
        "type": ir.TypeAttr.get(kind),
        "initial_value": builder.attribute("dense<1> : tensor<1xi64>"),
    }
    ir.Operation.create("memref.global", attributes=definition, ip=ir.InsertionPoint(builder.module.body))
    counter = builder.op("memref.get_global", [], [kind], {"name": ir.FlatSymbolRefAttr.get(name)}).result
    operands = [builder.constant(_STEP, U64).raw, counter, builder.index(0).raw]
    count = builder.op(
        "memref.atomic_rmw", operands, [builder.type(U64)], {"kind": builder.attribute("1 : i64")}
    )  # addi
    clock = builder.intrinsic("llvm.readcyclecounter", [], U64)
    kernel.outputs[op].store((), Value(builder, count.result, U64) + clock)


EMITTER = Emitter("draw", plan)
