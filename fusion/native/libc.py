"""The C library's constants on each operating system. They follow the target, since the host may be another system."""

from __future__ import annotations

from emitters.ir.target import Target
from hlo.frozen import frozen


@frozen
class System:
    """The values are the same on x86-64 and 64-bit Arm."""

    anonymous: int  # MAP_PRIVATE | MAP_ANONYMOUS
    madv_hugepage: int | None
    madv_discard: int  # the advice after which pages no longer count as the process's
    clock_monotonic: int
    sig_block: int
    sig_setmask: int
    faults: tuple[int, ...]  # SIGILL, SIGBUS, SIGFPE and SIGSEGV
    sc_nprocessors_onln: int
    has_affinity: bool
    read_write: int = 3  # PROT_READ | PROT_WRITE


LINUX = System(
    anonymous=0x22,
    madv_hugepage=14,
    madv_discard=4,  # MADV_DONTNEED
    clock_monotonic=1,
    sig_block=0,
    sig_setmask=2,
    faults=(4, 7, 8, 11),
    sc_nprocessors_onln=84,
    has_affinity=True,
)
DARWIN = System(
    anonymous=0x1002,
    madv_hugepage=None,
    madv_discard=7,  # MADV_FREE_REUSABLE
    clock_monotonic=6,
    sig_block=1,
    sig_setmask=3,
    faults=(4, 10, 8, 11),
    sc_nprocessors_onln=58,
    has_affinity=False,
)


def system_of(target: Target) -> System:
    return DARWIN if "apple" in target.triple else LINUX
