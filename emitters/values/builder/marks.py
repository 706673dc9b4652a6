"""The attributes by which emitters speak to the MLIR passes."""

from mlir import ir

# On an `scf.for` directly in a kernel function, from 0 by 1 to a constant: its iterations are independent work groups.
# The value is the estimated cost of one iteration in cycles, as an i64. The loop's body may use the function's
# arguments and constants, and nothing else from outside.
WORK_GROUPS = "fusion.work_groups"

# Beside `WORK_GROUPS`: the iterations differ in cost, so deal them out block-cyclically.
UNEVEN = "fusion.uneven"

# On an `scf.for` whose bounds are not constants: how many iterations it usually makes, as an i64.
TRIPS = "fusion.trips"

# On an `scf.for` that copies tiles to scratch and back: no iteration reads what another one copies back.
TILE_LOOP = "fusion.tile_loop"

# On a `memref.reinterpret_cast` to rows: a `memref.prefetch` of it stands for all of it, spread over the loops after.
TILE = "fusion.tile"

# On a private function, or its declaration: see `shared.py`.
SHARED = "fusion.shared"

# On a nanokernel's function until it is lowered: the tile size of each reduction, which one instruction takes.
NANOKERNEL = "fusion.nanokernel"


def unrolled_by(count: int) -> dict[str, ir.Attribute]:
    """For an `scf.for` that LLVM is to unroll, with a remainder loop. The attribute becomes `llvm.loop` metadata."""
    setting = f"count = {count} : i32" if count > 1 else "disable = true"
    return {"loop_annotation": ir.Attribute.parse(f"#llvm.loop_annotation<unroll = <{setting}>>")}
