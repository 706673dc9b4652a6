"""The emitter of small eigenvalue, singular value and QR decompositions, with one matrix in each lane.

Each array has the batch as its last dimension. No lane's result depends on its neighbours.
"""

from __future__ import annotations

from emitters.heroes.decompose import householder, jacobi
from emitters.heroes.decompose.lanes import LaneBatch, Matrix
from emitters.heroes.solo import live_results, sole_hero
from emitters.ir.backend import Backend, Emitter
from emitters.ir.building import allocate, below, counter, groups, workspace
from emitters.ir.fusion import Fusion
from emitters.ir.plan import KernelPlan, Refusal
from emitters.ir.schedule import Access, Primitive, Repeats, Storage
from emitters.values.kernel import KernelBuilder
from emitters.values.site import Site
from hlo.ir import Instruction
from indexing.reads import identity_index

# The core of each op, and its cycles for each of rows * columns^2. Jacobi's methods take about six sweeps.
_CORES = {
    "syevj": (jacobi.eigenvalues, 16),
    "gesvj": (jacobi.singular_values, 20),
    "geqrf": (householder.factorise, 2),
    "orgqr": (householder.multiply_out, 2),
}
OPCODES, _JACOBI = tuple(_CORES), ("syevj", "gesvj")
_CYCLES_PER_ELEMENT = 60  # of roots and divisions


def plan(fusion: Fusion, backend: Backend) -> KernelPlan | Refusal:
    op = sole_hero(fusion, _CORES, "a decomposition of small matrices")
    if isinstance(op, Refusal):
        return op
    (rows, columns, count), results, (core, cost) = op.operands[0].dims, live_results(fusion), _CORES[op.opcode]
    lanes = min(backend.config.lanes(op.operands[0].dtype), 1 << (count - 1).bit_length())
    group, matrix = counter("group", -(-count // lanes)), counter("matrix", min(lanes, count))
    least = min(rows, columns)
    shapes = {"matrix": (rows, columns), "vectors": (least if op.opcode in _JACOBI else 1,) * 2, "scalars": (3, least)}
    # An odd stride between columns keeps a row from falling into a few sets of the cache.
    arrays = {workspace(name, op.operands[0].dtype, n, m | 1, lanes): (m, n) for name, (m, n) in shapes.items()}

    def emit(kernel: KernelBuilder, site: Site) -> None:
        first = kernel.indices.clamped(site(group) * lanes, 0, max(0, count - lanes))
        core(
            LaneBatch(
                kernel,
                op,
                results,
                first,
                lanes,
                [Matrix(kernel.stored[array], *dims) for array, dims in arrays.items()],
            )
        )

    def access(value: Instruction) -> Access:
        number = group * lanes + matrix
        return Access(value, (*identity_index(value.dims[:-1], "e"), number), (below(number, count),))

    leaf = Primitive(
        f"{op.opcode}, a matrix in each lane", emit, (matrix, *identity_index((rows, columns), "e")),
        list(map(access, op.operands)), list(map(access, results.values())),
        rows * columns * (cost * columns + _CYCLES_PER_ELEMENT),
        Repeats.OVERLAP if count > lanes and count % lanes else Repeats.NEVER,
    )  # fmt: skip
    return KernelPlan(
        fusion, op, groups([group], *allocate(Storage.SCRATCH, list(arrays), leaf)), f"it is a {op.opcode}"
    )


EMITTER = Emitter("decompose", plan)
