"""The passes between import and fusion, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from hlo.ir import Computation, Module
from hlo.passes.dce import eliminate_dead_code
from hlo.passes.dissolve import dissolve_scalar_fusions
from hlo.passes.expand import expand
from hlo.passes.expand.fft import expand_ffts
from hlo.passes.expand.region_loops import loop_over_regions
from hlo.passes.fma import form_fmas
from hlo.passes.foreign_layouts import transpose_around_foreign_calls
from hlo.passes.guarded_writes import guard_writes
from hlo.passes.hoist import hoist_invariants
from hlo.passes.inline import inline
from hlo.passes.lapack import generate_small_lapack
from hlo.passes.layouts import normalize_layouts
from hlo.passes.settle import settle_loops
from hlo.passes.simplify import simplify
from hlo.passes.sparse import generate_sparse_products
from hlo.passes.split_scatters import split_scatters
from hlo.passes.widen import widen_narrow_floats

Pass = Callable[[Computation], Computation]

EXACT_PASSES: tuple[Pass, ...] = (
    dissolve_scalar_fusions,
    inline,
    normalize_layouts,
    generate_small_lapack,
    generate_sparse_products,
    expand,
    expand_ffts,
    transpose_around_foreign_calls,
    simplify,
    eliminate_dead_code,
    loop_over_regions,
    settle_loops,
    guard_writes,  # after the proof that finished elements stay as they are, which reads the selects
    hoist_invariants,
    simplify,  # again, now that use counts are right and hoisted work meets the code around its loop
    eliminate_dead_code,
)
# These change where results are rounded. They depend on use counts, so they come last.
RELAXED_PASSES: tuple[Pass, ...] = (split_scatters, widen_narrow_floats, form_fmas)


def stages(module: Module, strict_ieee: bool = False) -> Iterator[tuple[str, Module]]:
    """The name of each pass, and the module after it."""
    for run in EXACT_PASSES if strict_ieee else EXACT_PASSES + RELAXED_PASSES:
        module = module.map(run)
        yield run.__name__, module


def optimize(module: Module, strict_ieee: bool = False) -> Module:
    for _, after in stages(module, strict_ieee):
        module = after
    return module
