"""The nanokernel emitter: dots, convolutions and attention, composed from register-level batch-reduce GEMMs."""

from __future__ import annotations

import math

from emitters.heroes.nanokernel import streaming
from emitters.heroes.nanokernel.product import accumulator_of
from emitters.heroes.nanokernel.streaming import choose_streaming, plan_streaming
from emitters.ir.backend import Backend, Emitter
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.target import Variant
from hlo.ir import Instruction
from indexing.reads import range_sizes

# Below these a loop nest, which can also fuse with its neighbours, was as fast on Zen 3.
_LEAST_PRODUCTS = 1 << 14
_LEAST_SHORT_SIDE, _LEAST_LONG_SIDE, _LEAST_DEPTH = 4, 8, 5
_LONG_DEPTH, _MANY_CHANNELS = 256, 8
MANY_ROWS = 64
_SHALLOW = range(13, 128)  # where a nest with three columns spends its time on meeting its lanes, on Zen 5
_REGISTER_SIDES = (8, 16)  # a nest unrolls a product with such sides in whole registers


def claims(op: Instruction) -> bool:
    """Whether `op` is a product with enough reuse, or a skinny one with enough to stream."""
    if op.opcode not in ("dot", "convolution"):
        return op.opcode == "attention"
    depth = math.prod(range_sizes(op))
    if op.shape.size * depth < _LEAST_PRODUCTS or depth < _LEAST_DEPTH or not op.operands[0].shape.size:
        return False
    return accumulator_of(op) is not None and (_claims_dot(op, depth) if op.opcode == "dot" else _has_reuse(op))


def _has_reuse(convolution: Instruction) -> bool:
    features = convolution.dims[convolution["out_dims"][1]]
    groups = convolution["feature_group_count"] * convolution["batch_group_count"]
    short, long = sorted((convolution.shape.size // features, features // groups))
    deep = convolution.operands[1].dims[convolution["rhs_dims"][1]] >= _MANY_CHANNELS
    return short >= (2 if deep else _LEAST_SHORT_SIDE) and long >= _LEAST_LONG_SIDE


def _claims_dot(dot: Instruction, depth: int) -> bool:
    batches = math.prod(dot.dims[: len(dot["lhs_batch"])])
    rows, columns = (operand.shape.size // (batches * depth) for operand in dot.operands)
    short, long = sorted((rows, columns))
    side, wide = ("lhs", dot.operands[0]) if rows > columns else ("rhs", dot.operands[1])
    minor = max(d for d, size in enumerate(wide.dims) if size > 1)
    along_rows = minor not in (*dot[f"{side}_batch"], *dot[f"{side}_contracting"])
    if short > streaming.FEW_ROWS:
        unrolls = along_rows and all(size in _REGISTER_SIDES for size in (rows, columns, depth))
        return long >= _LEAST_LONG_SIDE and not unrolls
    if columns == 3 and rows >= MANY_ROWS and depth in _SHALLOW and not along_rows:
        return True
    streams = long >= streaming.LEAST_COLUMNS and long * depth >= streaming.LEAST_ELEMENTS
    return along_rows and (
        streams or (short == _LEAST_SHORT_SIDE and long >= _LEAST_LONG_SIDE and depth >= _LONG_DEPTH)
    )


def stores_operand(op: Instruction, number: int) -> bool:
    """Whether the arithmetic behind an operand of a claimed op is better done before its kernel.

    It is free as the epilogue of the product that it follows. And A would be staged anyway, where a stored value can
    serve other users too. Widening stays with the product, which then reads fewer bytes, and so does rounding,
    which may allow a faster multiplier.
    """
    operand = op.operands[number]
    chain, stack = {operand}, [operand]
    while stack:
        step = stack.pop()
        if step.kind == "elementwise" or step.opcode == "reshape":
            stack += set(step.operands) - chain
            chain.update(step.operands)
    arithmetic = [step for step in chain if step.kind == "elementwise"]
    if not arithmetic or any(step.opcode in ("convert", "reduce_precision") for step in arithmetic):
        return False
    if any(map(claims, chain)):
        return True
    is_streamed = op.shape.size * math.prod(range_sizes(op)) <= streaming.FEW_ROWS * operand.shape.size
    return op.opcode == "dot" and number == 0 and not is_streamed


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    """Every fusion is shown to this emitter first, so each kind of product is imported when one comes."""
    hero = fusion.stages[0].hero
    if hero.opcode == "attention_gradient":
        from emitters.heroes.nanokernel.attention_gradient import plan_attention_gradient

        return KernelPlan(fusion, hero, plan_attention_gradient(fusion, backend), "its weights need never be stored")
    if not claims(hero) or len(fusion.stages) > 2:
        return Refusal(f"{hero.name} is not a product that is large enough")
    if backend.config.variant == Variant.SCALAR:
        return Refusal("nanokernels are vector code")
    if hero.opcode == "attention":
        from emitters.heroes.nanokernel.attention import plan_attention

        return KernelPlan(fusion, hero, plan_attention(fusion, backend), "its scores need never be stored")
    if skinny := choose_streaming(fusion, backend.config):
        return KernelPlan(
            fusion, hero, plan_streaming(fusion, skinny), f"{hero.name} has few rows, and a wide B to stream"
        )
    from emitters.heroes.nanokernel.gemm import plan_gemm

    return KernelPlan(fusion, hero, plan_gemm(fusion, backend), f"{hero.name} has enough reuse for register blocks")


EMITTER = Emitter("nanokernel", plan)
