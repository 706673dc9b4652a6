"""What the threads of one subgroup do together. Each function maps their arguments, a row each, to their results."""

from __future__ import annotations

import ctypes

import ml_dtypes
import numpy as np

_FACTORS = {
    "bf16": (ml_dtypes.bfloat16, ml_dtypes.bfloat16),
    "f32.f32": (np.float16, np.float16),
    "tf32": (np.float32, np.float32),
    "s8": (np.int8, np.int8),
    "u8": (np.uint8, np.uint8),
    "s8.u8": (np.int8, np.uint8),
    "u8.s8": (np.uint8, np.int8),
}


class EmulationError(Exception):
    """The code did something that is undefined on a GPU."""


def together(name: str, slots: np.ndarray) -> np.ndarray:
    words, lanes = slots.astype(np.uint32), np.arange(len(slots))
    if name == "nvvm.shfl.sync.bfly.i32":
        if (words[:, 0] != 0xFFFF_FFFF).any() or (words[:, 3] != 31).any():
            raise EmulationError("a shuffle does not span the warp")
        return words[lanes ^ words[:, 2], 1:2]
    if name == "amdgcn.ds.bpermute":
        return words[words[:, 0] // 4 % len(slots), 1:2]
    if name == "amdgcn.ds.swizzle" and (pattern := int(words[0, 1])) < 1 << 15:  # masks to and, or and xor with
        return words[lanes & ~31 | (lanes & pattern & 31 | pattern >> 5 & 31) ^ pattern >> 10, :1]
    if name.startswith("nvvm.ldmatrix.sync.aligned.m8n8.x4"):
        lines = b"".join(ctypes.string_at(aligned(int(address), 16), 16) for address in slots[:, 0])
        matrices = np.frombuffer(lines, np.uint16).reshape(4, 8, 8)
        matrices = matrices.swapaxes(1, 2) if ".trans" in name else matrices
        return np.ascontiguousarray(matrices).view(np.uint32).reshape(4, 32).T
    if name.startswith("nvvm.mma.m16n8k"):
        return _mma(words, *_FACTORS[name.partition("row.col.")[2]]).view(np.uint32)
    raise EmulationError(f"{name} is not emulated")


def _mma(words: np.ndarray, a_type: type, b_type: type) -> np.ndarray:
    """The fragments of m16n8k8, m16n8k16 and m16n8k32, as the PTX manual lays them out."""
    factors, each = np.ascontiguousarray(words[:, :6]), 4 // np.dtype(a_type).itemsize
    if a_type is np.float32:
        factors &= 0xFFFF_E000  # tf32 ignores the rest
    group, member = np.arange(32) // 4, np.arange(32) % 4
    a, b = np.empty((16, 8 * each)), np.empty((8 * each, 8))
    for i in range(4 * each):
        register = i // each
        a[group + register % 2 * 8, (register // 2 * 4 + member) * each + i % each] = factors.view(a_type)[:, i]
    for i in range(2 * each):
        b[(i // each * 4 + member) * each + i % each, group] = factors.view(b_type)[:, 4 * each + i]
    sums = np.ascontiguousarray(words[:, 6:10]).view(np.int32 if each == 4 else np.float32)
    with np.errstate(all="ignore"):
        total = sums + np.stack([(a @ b)[group + i // 2 * 8, member * 2 + i % 2] for i in range(4)], 1)
        return total.astype(np.int64).astype(np.int32) if each == 4 else total.astype(np.float32)


def alone(name: str, slots: bytes) -> bytes | None:
    """The result of an intrinsic that is a function of its arguments, or else None."""
    words = np.frombuffer(slots, np.uint32)[::2]
    if name == "nvvm.prmt" and not words[2] & 0x8888:
        return bytes(words[:2].tobytes()[words[2] >> shift & 7] for shift in (0, 4, 8, 12))
    if name in ("nvvm.ff2bf16x2.rn", "nvvm.ff2f16x2.rn"):  # the first operand becomes the upper half
        return words[1::-1].view(np.float32).astype(ml_dtypes.bfloat16 if "bf16" in name else np.float16).tobytes()
    return None


def aligned(address: int, size: int) -> int:
    if address % size:
        raise EmulationError(f"an access of {size} bytes is not aligned")
    return address
