"""The state of one graph while it is drawn, and the draws that all steps share."""

from __future__ import annotations

import math
import random
from collections.abc import Callable, Sequence

from hlo import dtypes, ops
from hlo.dtypes import BF16, F16, F32, F64, PRED, S8, S16, S32, S64, U8, U32, U64, DType
from hlo.ir import Instruction
from hlo.shape import Shape
from tools.differential.inputs import input_array, make_input
from tools.differential.model import Model, OpenResultError

Step = Callable[["Draw", Instruction], Instruction | Sequence[Instruction] | None]

_COMMON = (F32,) * 9 + (S32,) * 6 + (F64, F64, BF16, BF16, F16, S8, U8, S16, U32, S64, U64, PRED, dtypes.C64)
_INDEX_TYPES = (S32,) * 6 + (S64, S64, U8, S8, U32, U64, S16, dtypes.U4)
# Around vector widths, register blocks, and the lengths at which the planner changes its mind.
_SIZES = (
    1, 1, 2, 2, 3, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 11, 12, 13, 15, 16, 16, 17, 23, 24, 25, 31, 32, 33, 37, 47, 48, 49, 63,
    64, 65, 67, 96, 97, 127, 128, 129, 255, 256, 257, 300, 509, 512, 1000, 1025, 2049,
)  # fmt: skip
_MOST_RANK = 5


class Draw(random.Random):
    """`scale` is about how many elements the arrays have. `pool` holds the values so far."""

    def __init__(self, seed: str | int, scale: int, model: Model, steps: Sequence[Step] = ()) -> None:
        super().__init__(seed)
        self.types: Sequence[DType] = ()  # to choose from, if not all
        self.scale, self.model, self.steps = scale, model, steps
        self.pool: list[Instruction] = []
        self.depth = 0
        self.tame = self.chance(0.6)  # whole numbers alone, with which most steps are exact
        self.empty = self.choice((0,) * 9 + (0.12,))

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def subset(self, count: int, probability: float = 0.5) -> tuple[int, ...]:
        return tuple(d for d in range(count) if self.chance(probability))

    def permutation(self, count: int) -> tuple[int, ...]:
        return tuple(self.sample(range(count), count))

    def size(self, most: float) -> int:
        return 0 if self.chance(self.empty) else self.choice([n for n in _SIZES if n <= max(most, 1)])

    def room(self, x: Instruction) -> int:
        """How many times larger than `x` a result may be."""
        return max(2, 2 * self.scale // max(1, x.shape.size))

    def dims(self, rank: int, elements: int) -> tuple[int, ...]:
        dims: list[int] = []
        for left in reversed(range(rank)):
            rest = elements // max(1, math.prod(dims))
            dims.append(self.size(rest ** (0.75 if left else 1)))
            if not left and rest > 16 and self.chance(0.8):
                dims[-1] = self.choice([self.randint(rest // 2, rest), 1 << rest.bit_length() - 1, rest // 16 * 12])
        self.shuffle(dims)
        if rank > 1 and self.chance(0.15):  # narrow records
            dims = [*self.dims(rank - 1, elements // 3), self.choice((2, 3, 3, 3, 4, 5, 6, 9))]
        return tuple(dims)

    def dtype(self) -> DType:
        return self.choice(self.types or (_COMMON if self.chance(0.8) else list(dtypes.BY_NAME.values())))

    def index_type(self) -> DType:
        return self.choice(_INDEX_TYPES)

    def shape(self) -> Shape:
        rank = self.choice((1, 1, 2, 2, 2, 2, 3, 3, 4) if self.scale > 64 else (0, 1, 1, 2, 2, 3, 4))
        return Shape(self.dtype(), self.dims(rank, self.scale))

    def style(self, dtype: DType) -> str:
        if self.tame and not dtype.is_integer:
            return self.choice(("unit", "small", "small", "spread" if dtype.bits > 16 else "small"))
        wild = "bits" if self.model.strict else "normal"
        return self.choice(("small", "spread", "special", "special", "real", "steady", "scattered", wild))

    def input(self, shape: Shape, style: str = "") -> Instruction:
        return make_input(shape, style or self.style(shape.dtype), self.randrange(1000))

    def constant(self, shape: Shape, style: str = "") -> Instruction:
        style = style or self.style(shape.dtype).replace("bits", "special").replace("normal", "special")
        return ops.constant(input_array(shape, style, self.getrandbits(32)))

    def value(self, shape: Shape) -> Instruction:
        """An earlier value of that shape, or one that is made from an earlier value, constants or a new input."""
        draw = self.random()
        fitting = [v for v in self.pool if v.dims == shape.dims]
        if fitting and draw < 0.45:
            return ops.convert(self.choice(fitting), shape.dtype)
        source = self.choice(self.pool) if self.pool else None
        if source and draw < 0.55 and source.shape.size >= shape.size:
            if source.shape.rank == shape.rank and all(a >= b for a, b in zip(source.dims, shape.dims, strict=True)):
                starts = [self.randint(0, a - b) for a, b in zip(source.dims, shape.dims, strict=True)]
                part = ops.slice_(source, starts, [a + b for a, b in zip(starts, shape.dims, strict=True)])
            else:
                start = self.choice((0, source.shape.size - shape.size))
                part = ops.slice_along(ops.reshape(source, [source.shape.size]), 0, start, start + shape.size)
            return ops.convert(ops.reshape(part, shape.dims), shape.dtype)
        draw = self.random()
        if draw < 0.08 and shape.rank and shape.dtype is not PRED:
            return ops.iota(shape, self.randrange(shape.rank))
        if draw < 0.3 and len(axes := self.subset(shape.rank)) < shape.rank:
            return ops.broadcast(self.value(shape.with_dims(shape.dims[d] for d in axes)), shape.dims, axes)
        if draw < 0.38 and shape.size <= 300:
            return self.constant(shape)
        return ops.broadcast(self.constant(Shape(shape.dtype)), shape.dims, ()) if draw < 0.48 else self.input(shape)

    def indices(self, shape: Shape, bound: int) -> Instruction:
        draw = self.random()
        if draw < 0.2 and shape.size <= 300:
            return self.constant(shape, f"below {bound}")
        if draw < 0.45:
            return self.value(shape)
        if shape.rank or draw < 0.6:
            return self.input(shape, f"below {bound}")
        counters = [v for v in self.pool if not v.dims and v.dtype.is_integer]
        return ops.convert(self.choice(counters), shape.dtype) if counters else self.input(shape, "small")

    def known(self, value: Instruction) -> bool:
        if value.shape.size > 4 * self.scale + 40_000 * (self.scale > 64) or value.shape.rank > _MOST_RANK:
            return False
        try:
            error = self.model(value).error
        except OpenResultError:
            return False
        return error is None or 2 * (error == math.inf).sum() <= error.size

    def like(self, shape: Shape) -> Instruction:
        """A `value` that the model can tell."""
        return value if self.known(value := self.value(shape)) else self.input(shape)

    def grow(self, count: int) -> None:
        for _ in range(4 * count):
            x = self.pool[-1] if self.chance(0.7) else self.choice(self.pool)
            if x.shape.size * 16 < self.scale and self.chance(0.5):
                x = max(self.sample(self.pool, min(3, len(self.pool))), key=lambda value: value.shape.size)
            made = self.choice(self.steps)(self, x) or []
            values = [made] if isinstance(made, Instruction) else made
            if values and values != [x] and all(map(self.known, values)):
                self.pool += values
                if not (count := count - 1):
                    return
