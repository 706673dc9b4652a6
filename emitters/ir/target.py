"""What a kernel is generated for."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import TYPE_CHECKING

from hlo.dtypes import DType

if TYPE_CHECKING:
    from emitters.ir.plan import Emitter


@dataclass(frozen=True)
class Target:
    """A CPU as the emitters and LLVM see it. `features` holds LLVM's names, without the plus."""

    name: str
    triple: str
    cpu: str
    features: frozenset[str]
    vector_bytes: int
    vector_registers: int
    l1_bytes: int = 32 << 10
    l2_bytes: int = 512 << 10
    l3_bytes: int = 16 << 20

    @property
    def is_gpu(self) -> bool:
        return self.name in ("cuda", "rocm", "vulkan")

    @property
    def has_mask_registers(self) -> bool:
        """Whether masked loads and stores of every element size are cheap."""
        return "avx512bw" in self.features

    @property
    def has_fma(self) -> bool:
        return self.is_gpu or not self.features.isdisjoint(("fma", "neon"))

    def masks_loads(self, dtype: DType) -> bool:
        """Whether a masked load of this type is one instruction for each register."""
        return "avx512bw" in self.features or ("avx" in self.features and dtype.bytes >= 4)

    def lanes(self, dtype: DType) -> int:
        """How many elements one register holds. Narrow floats are computed as f32."""
        return self.vector_bytes // (4 if dtype.is_narrow_float else dtype.bytes)


class Variant(IntEnum):
    """The rungs of the ladder. Each adds to the one before, and `AUTO` takes whichever pays."""

    SCALAR = 0
    VECTOR = 1
    THREADS = 2
    DOUBLE_BUFFER = 3
    AUTO = 4


class Overlap(IntEnum):
    """How the next tile arrives while this one is computed."""

    NONE = 0  # as far as the hardware prefetches it
    CACHED = 1  # by prefetches alone: the cache is the second buffer
    STAGED = 2  # by DMA into ping and pong buffers in scratch


@dataclass(frozen=True)
class Tuning:
    """Choices for one kernel that overrule the cost models. None leaves a choice to its model."""

    variant: Variant | None = None
    overlap: Overlap | None = None
    unroll: int | None = None  # vectors in one step of the innermost loop
    tile_bytes: int | None = None
    block_vectors: int | None = None  # the width of a product's register block, whose height follows from it


@dataclass(frozen=True)
class Config:
    """Everything but the fusion that decides what a kernel looks like."""

    target: Target
    variant: Variant = Variant.AUTO
    threads: int = 1
    strict_ieee: bool = False
    disable: frozenset[str] = frozenset()
    poison_dma: bool = False
    records: frozenset[tuple[bytes, Tuning]] = frozenset()  # each with the key of its fusion
    tuning: Tuning = Tuning()  # of the kernel in hand
    code_price: float = 0  # the cycles that each further instruction has to save, beyond the models' own least
    emitters: tuple[Emitter, ...] = ()  # from outside the package: they are asked first

    def tuned(self, tuning: Tuning) -> Config:
        """For one kernel."""
        return replace(self, variant=self.variant if tuning.variant is None else tuning.variant, tuning=tuning)

    @property
    def overlap(self) -> Overlap | None:
        """What is asked for. None leaves it to the overlap model."""
        if self.tuning.overlap is not None or self.variant == Variant.AUTO:
            return self.tuning.overlap
        return Overlap.STAGED if self.variant == Variant.DOUBLE_BUFFER else Overlap.NONE

    @property
    def threaded(self) -> bool:
        return self.variant >= Variant.THREADS and self.threads > 1

    def lanes(self, dtype: DType) -> int:
        return 1 if self.variant == Variant.SCALAR else self.target.lanes(dtype)
