"""The three batch normalisation ops, as the StableHLO spec defines them. Narrow floats are worked in f32."""

from __future__ import annotations

import math

from hlo import ops
from hlo.ir import Instruction
from hlo.passes.expand.array import Array


def _widened(*operands: Instruction) -> list[Array]:
    return [Array(each).widened() for each in operands]


def _sum(x: Array, feature: int) -> Array:
    others = [d for d in range(len(x.dims)) if d != feature]
    return Array(ops.reduce([x.instruction], [ops.constant(0, x.dtype)], others, ops.reducer("add", x.dtype))[0])


def _count(x: Array, feature: int) -> int:
    return math.prod(size for d, size in enumerate(x.dims) if d != feature)


def _normalized(centred: Array, scale: Array, offset: Array, variance: Array, epsilon: float, feature: int) -> Array:
    factor = scale / (variance + epsilon).apply("sqrt")
    return centred * factor.broadcast(centred.dims, [feature]) + offset.broadcast(centred.dims, [feature])


def inference(*operands: Instruction, epsilon: float, feature: int) -> list[Instruction]:
    x, scale, offset, mean, variance = _widened(*operands)
    result = _normalized(x - mean.broadcast(x.dims, [feature]), scale, offset, variance, epsilon, feature)
    return [result.astype(operands[0].dtype).instruction]


def training(*operands: Instruction, epsilon: float, feature: int) -> list[Instruction]:
    x, scale, offset = _widened(*operands)
    mean = _sum(x, feature) / _count(x, feature)
    centred = x - mean.broadcast(x.dims, [feature])
    variance = _sum(centred * centred, feature) / _count(x, feature)
    results = _normalized(centred, scale, offset, variance, epsilon, feature), mean, variance
    return [result.astype(operands[0].dtype).instruction for result in results]


def grad(*operands: Instruction, epsilon: float, feature: int) -> list[Instruction]:
    x, scale, mean, variance, gradient = _widened(*operands)
    count, deviation = _count(x, feature), (variance + epsilon).apply("sqrt")

    def spread(value: Array) -> Array:
        return value.broadcast(x.dims, [feature])

    centred = x - spread(mean)
    offset_gradient, correlation = _sum(gradient, feature), _sum(gradient * centred, feature)
    residual = gradient * count - spread(offset_gradient) - centred * spread(correlation / (variance + epsilon))
    results = spread(scale / deviation / count) * residual, correlation / deviation, offset_gradient
    return [result.astype(operands[0].dtype).instruction for result in results]
