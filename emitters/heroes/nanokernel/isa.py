"""What each instruction set multiplies, and the register blocks that follow from its register file."""

from __future__ import annotations

from collections.abc import Iterator

from emitters.ir.target import Config, Target
from hlo.dtypes import BF16, F16, F32, F64, S8, S16, S32, S64, U8, DType
from hlo.frozen import frozen

# Each row of a block has its address in a general register, and x86 has no more to give.
_MOST_ROWS = 8
_MOST_VECTORS = 8
# Two multiply-add pipes with a latency of four, two loads and four instructions a cycle: Haswell to Zen 5 have these.
_LATENCY = 4.4
_LOADS_PER_CYCLE = 2
_ISSUE_WIDTH = 4
_L2_CYCLES = 2  # for each vector of B, which streams from the L2 cache
TILE_ROWS = 16  # an AMX tile has this many rows of 64 bytes


@frozen
class Multiplier:
    """One way to add products of `a` and `b` to a register of `accumulator`s.

    Each lane takes `group` neighbouring products along the depth at once. B is then VNNI-packed, with the members of
    a group side by side, unless the multiplier is `flat`: such a one reads row-major B where it lies. `spare` counts
    the registers that it needs besides its operands, and `cycles` is the reciprocal of its throughput.
    """

    name: str
    a: DType
    b: DType
    accumulator: DType
    group: int = 1
    spare: int = 0
    cycles: float = 0.5
    flat: bool = False
    tiles: bool = False

    @property
    def pairs_vectors(self) -> bool:
        """Whether one load of B fills two registers."""
        return self.flat and self.b is BF16

    @property
    def depth_multiple(self) -> int:
        return self.group * (TILE_ROWS if self.tiles else 1)


FMA_F32 = Multiplier("fma_f32", F32, F32, F32)
FMA_F64 = Multiplier("fma_f64", F64, F64, F64)
MUL_S32 = Multiplier("mul_s32", S32, S32, S32, spare=1, cycles=1)
MUL_S64 = Multiplier("mul_s64", S64, S64, S64, spare=4, cycles=3)
WIDEN_F16 = Multiplier("widen_f16", F32, F16, F32, spare=1, flat=True, cycles=0.55)
WIDEN_BF16 = Multiplier("widen_bf16", F32, BF16, F32, spare=2, flat=True, cycles=0.53)
NE_CONVERT = Multiplier("ne_convert", BF16, BF16, F32, flat=True)
DOT_BF16 = Multiplier("dot_bf16", BF16, BF16, F32, group=2)
DOT_BF16_FLAT = Multiplier("dot_bf16_flat", BF16, BF16, F32, group=2, spare=2, flat=True, cycles=0.55)
MADD_S16 = Multiplier("madd_s16", S16, S16, S32, group=2, spare=1, cycles=0.6)
DOT_S16 = Multiplier("dot_s16", S16, S16, S32, group=2)
DOT_U8_S8 = Multiplier("dot_u8_s8", U8, S8, S32, group=4)
AMX_BF16 = Multiplier("amx_bf16", BF16, BF16, F32, group=2, tiles=True, cycles=1 / 16)
AMX_S8 = Multiplier("amx_s8", S8, S8, S32, group=4, tiles=True, cycles=1 / 16)

_PLAIN = {F32: FMA_F32, F64: FMA_F64, S32: MUL_S32, S64: MUL_S64}


def multipliers(a: DType, b: DType, accumulator: DType, config: Config) -> Iterator[Multiplier]:
    """The target's ways to multiply `a` by `b` that drop no bit of either and never saturate."""
    target = config.target
    features, wide = target.features, target.vector_bytes == 64
    amx = target.name == "amx"
    if accumulator is F32:
        if a is b is BF16 and not config.strict_ieee:  # these instructions always flush subnormals
            if amx and "amx-bf16" in features:
                yield AMX_BF16
            if wide and "avx512bf16" in features:
                yield from (DOT_BF16, DOT_BF16_FLAT)
            if target.vector_bytes == 32 and "avxneconvert" in features:
                yield NE_CONVERT
        if b is BF16:
            yield WIDEN_BF16
        if b is F16 and "f16c" in features:
            yield WIDEN_F16
    elif accumulator is S32 and "avx2" in features and _fits(a, S16) and _fits(b, S16):
        if amx and "amx-int8" in features and _fits(a, S8) and _fits(b, S8):
            yield AMX_S8
        vnni = "avx512vnni" in features if wide else "avxvnni" in features
        if vnni and a.bits <= 8 and _fits(b, S8):
            yield DOT_U8_S8  # a signed A is offset by 128
        yield DOT_S16 if vnni else MADD_S16
        return
    yield _PLAIN[accumulator]


def _fits(dtype: DType, into: DType) -> bool:
    (least, most), (low, high) = dtype.integer_range, into.integer_range
    return low <= least and most <= high


@frozen
class RegisterBlock:
    """The accumulators of one nanokernel: `rows` by `vectors` registers of `lanes` each."""

    multiplier: Multiplier
    rows: int
    vectors: int
    lanes: int

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes

    @property
    def registers(self) -> int:
        return self.rows * self.vectors + min(self.rows, self.vectors) + 1 + self.multiplier.spare

    @property
    def cycles(self) -> float:
        """For one group along the depth."""
        products, loads = self.rows * self.vectors, self.rows + self.vectors
        if self.multiplier.tiles:
            return products * self.multiplier.cycles
        issue = (products + loads + 2) / _ISSUE_WIDTH
        limits = products * self.multiplier.cycles, loads / _LOADS_PER_CYCLE, issue, self.vectors * _L2_CYCLES, _LATENCY
        return max(limits) + sum(limits) / 32  # a limit that is nearly reached costs something too


def blocks(multiplier: Multiplier, rows: int, columns: int, config: Config) -> Iterator[RegisterBlock]:
    """For each width worth trying on a product of this size, the tallest block that does not spill."""
    target: Target = config.target
    lanes = target.vector_bytes // multiplier.accumulator.bytes
    if multiplier.tiles:  # four tiles of accumulators, two of A and two of B are all eight
        if rows >= 2 * TILE_ROWS:
            yield RegisterBlock(multiplier, 2 * TILE_ROWS, 2, lanes)
        return
    # A product that is rounded before it is added needs a register to pass through.
    rounded = multiplier.accumulator.is_float and not fuses(config) and not multiplier.spare
    step = 2 if multiplier.pairs_vectors else 1
    for vectors in range(step, min(_MOST_VECTORS, -(-columns // lanes)) + 1, step):
        heights = range(min(rows, _MOST_ROWS), 0, -1)
        fitting = (RegisterBlock(multiplier, height, vectors, lanes) for height in heights)
        if block := next((b for b in fitting if b.registers + rounded <= target.vector_registers), None):
            yield RegisterBlock(multiplier, -(-rows // -(-rows // block.rows)), vectors, lanes)


def fuses(config: Config) -> bool:
    """Whether a multiply and an add are one instruction."""
    return not config.strict_ieee and config.target.has_fma
