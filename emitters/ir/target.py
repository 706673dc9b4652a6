"""What a kernel is generated for."""

from __future__ import annotations

from enum import IntEnum
from typing import Any, ClassVar

from hlo.dtypes import DType
from hlo.frozen import frozen

CACHE_LINE = 64


@frozen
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

    backend: ClassVar[str] = "cpu"
    divides_lanes: ClassVar[bool] = False  # whether integer division takes one instruction for all lanes

    @property
    def packs_masks(self) -> bool:
        """Whether LLVM packs the masks of several vectors into one for any logic on them."""
        return True

    @property
    def has_mask_registers(self) -> bool:
        """Whether masked loads and stores of every element size are cheap."""
        return "avx512bw" in self.features

    @property
    def has_fma(self) -> bool:
        return not self.features.isdisjoint(("fma", "neon"))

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


@frozen
class Tuning:
    """Choices for one kernel that overrule the cost models. None leaves a choice to its model."""

    variant: Variant | None = None
    overlap: Overlap | None = None
    unroll: int | None = None  # vectors in one step of the innermost loop
    tile_bytes: int | None = None
    block_vectors: int | None = None  # the width of a product's register block, whose height follows from it
    group_threads: int | None = None  # on a GPU, the most that a group should have


@frozen
class Config:
    """The user's options, as far as they shape a kernel."""

    target: Target
    variant: Variant = Variant.AUTO
    threads: int = 1
    strict_ieee: bool = False
    disable: frozenset[str] = frozenset()
    poison_dma: bool = False
    records: frozenset[tuple[bytes, Tuning]] = frozenset()  # each with the key of its fusion
    emitters: tuple[Any, ...] = ()  # from outside the package: they are asked first
    located: bool = False  # whether MLIR ops carry the layers and lines of their instructions

    @property
    def threaded(self) -> bool:
        return self.variant >= Variant.THREADS and self.threads > 1

    def lanes(self, dtype: DType) -> int:
        return 1 if self.variant == Variant.SCALAR else self.target.lanes(dtype)
