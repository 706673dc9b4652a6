"""The GPU backends: their rewrites, and how a planned module becomes code for a device.

The rewrites are for a machine where the groups of one kernel cannot wait for each other."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

from mlir import ir

from emitters.gpu.backend import GpuBackend
from emitters.gpu.linalg import workspace_bytes
from emitters.gpu.matmul import LEAST_SIDE, SMALL_TILE
from emitters.gpu.matmul.attention import choose_attention
from emitters.gpu.matmul.tensor_cores import is_tf32
from emitters.gpu.scatter import LONGEST_SERIAL, atomic_opcodes, colliding_axes
from emitters.gpu.target import THREADS, gpu_of
from emitters.heroes.nanokernel.product import accumulator_of
from emitters.heroes.scatter import Axes
from emitters.ir.reductions import fold_length
from emitters.ir.target import Tuning
from emitters.values.monoid import Monoid
from fusion.backends.base import CompilingBackend, Stage
from fusion.gpu import exits
from fusion.gpu.cuda import dlpack
from fusion.gpu.cuda.executable import CudaExecutable
from fusion.gpu.executable import DescribedExecutable, build_for_gpu
from fusion.gpu.loops.forming import form_loops
from fusion.gpu.loops.teams import describe_teams
from fusion.gpu.resources import kernel_resources
from fusion.options import Options
from fusion.planning import scans
from fusion.planning.attention import form_attention
from fusion.planning.blocked_solvers import in_blocks
from fusion.planning.counts import kernel_cost
from fusion.planning.kernels import SharedKernel
from fusion.planning.loop_forms import loop_forms
from fusion.planning.planned import Planned
from fusion.planning.prepare import in_parts, in_short_chains, own_fills
from fusion.planning.products import dot_in_parts
from fusion.runtime.artifact import Artifact, LoopSummary
from fusion.runtime.executable import Executable
from fusion.stopwatch import Stopwatch
from fusion.toolchain import verified_text
from hlo import ops
from hlo.dtypes import S32
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction
from hlo.passes.rewrite import rewrite
from hlo.shape import Shape
from indexing.reads import range_sizes
from indexing.rounding import power_of_two_above

# Estimates.
_ENOUGH_GROUPS = 256
_ROW_PART = 8192  # elements of a long row that one group folds
_COLUMN_PART = 256  # and of a long column
_DOT_PART = 512  # and of the depth of a product
_COLUMNS_IN_A_GROUP = 128
_SCANNED_ROW_PART, _SCANNED_COLUMN_PART = 2048, 128
_LEAST_COLUMNS = 32  # fewer than a group of a column reduction takes are folded as rows

_LARGEST_BLOCK = 64  # of a factorisation or a solve: products do the rest, on more than one group


_LAUNCH_SECONDS, _BYTES_A_SECOND, _FLOPS = 2e-6, 2e12, 5e13  # round figures for a data-centre card


class Gpu(GpuBackend, CompilingBackend):
    relays_records = runs_on_host = False

    def form_loops(self, entry: Computation) -> Computation:
        return form_loops(entry, self.config) if gpu_of(self.config).has_loop_kernels else entry

    def inside(self, op: Instruction) -> Self:
        threads = op.attributes.get("team")
        if not threads:
            return self
        team = self.tuned(Tuning(group_threads=threads))
        return replace(team, config=replace(team.config, records=frozenset()))  # those were tuned as launches

    def loops(self, planned: Planned) -> tuple[LoopSummary, ...]:
        return tuple(loop_forms(planned.block, describe_teams(planned)))

    def prepare(self, computation: Computation) -> Computation:
        config = self.config
        for op in computation.instructions:
            if op.opcode == "draw":
                raise UnsupportedError(f"{op.opcode} has no emitter for target {config.target.name}", op)
        if config.strict_ieee and config.target.name == "vulkan":
            raise UnsupportedError("Vulkan cannot honour strict_ieee: a driver may flush subnormals")
        if not config.strict_ieee and "matmul" not in config.disable:
            computation = form_attention(computation, self._takes_attention)
        for rule in (
            self._in_blocks,
            self._split_dot,
            _own_roundings,
            _split_scan,
            in_short_chains,
            _split_reduction,
            _overwrite_in_parallel,
            _separate_operands,
            _keep_scattered,
        ):
            computation = rewrite(computation, rule)
        return own_fills(computation)

    def _in_blocks(self, op: Instruction) -> list[Instruction] | None:
        def is_small(height: int, width: int) -> bool:
            fits = workspace_bytes(op, height, width) <= gpu_of(self.config).roomy_bytes
            return fits and min(height, width) <= _LARGEST_BLOCK

        return in_blocks(op, is_small)

    def _takes_attention(self, dot: Instruction, attention: Instruction) -> bool:
        """Tensor cores round the weights to the values' type, so the program must have done that too."""
        alike = dot.operands[0].dtype is dot.operands[1].dtype
        alike &= gpu_of(self.config).threads == THREADS
        return alike and choose_attention(attention, set(attention.operands), self.config) is not None

    def _split_dot(self, op: Instruction) -> Instruction | None:
        """A long dot with too few results to fill the device, as a batch of shorter ones."""
        if op.opcode != "dot" or not op.shape.size or not accumulator_of(op) or not op.operands[0].shape.size:
            return None
        depth, batch = max(range_sizes(op), default=1), math.prod(op.dims[: len(op["lhs_batch"])])
        sides = [operand.shape.size // (batch * math.prod(range_sizes(op))) for operand in op.operands]
        wide = sides.index(max(sides))
        if min(sides) >= LEAST_SIDE:
            groups = batch * math.prod(-(-side // SMALL_TILE) for side in sides)
        elif op.operands[wide].shape.rank - 1 in op[("lhs_contracting", "rhs_contracting")[wide]]:
            groups, depth = op.shape.size, depth // _ROW_PART * _DOT_PART
        else:
            groups = -(-op.shape.size // _COLUMNS_IN_A_GROUP)
        units = gpu_of(self.config).units
        parts = min(power_of_two_above(-(-2 * units // groups)), depth // _DOT_PART)
        return dot_in_parts(op, 1 << parts.bit_length() - 1) if groups < units and parts > 1 else None

    def prepare_formed(self, body: Computation) -> Computation:
        return self.prepare(body)

    def text_of(self, kernels: Sequence[ir.Module]) -> str:
        return verified_text(kernels)

    def generate(self, planned: Planned, options: Options, stopwatch: Stopwatch) -> Artifact:
        with stopwatch.phase("lower"):
            return build_for_gpu(planned)

    def load(self, artifact: Artifact, options: Options, kernel_text: Callable[[int], str]) -> Executable:
        return (CudaExecutable if options.target == "cuda" else DescribedExecutable)(artifact, options, kernel_text)

    def stages(self, planned: Planned, kernel: SharedKernel | None, wanted: str, profile: bool) -> Iterator[Stage]:
        return exits.stages(planned.alone(kernel) if kernel else planned, wanted)

    def kernel_stages(self, planned: Planned, kernel: SharedKernel) -> Iterator[Stage]:
        alone = planned.alone(kernel)
        yield "mlir", alone.kernel_text(0)
        for name in ("outlined", "llvm", "ptx", "amdgcn"):
            yield from (stage for stage in exits.stages(alone, name) if stage[0] == name)

    def predicted_seconds(self, kernel: SharedKernel) -> float:
        cost = kernel_cost(kernel.plan)
        return _LAUNCH_SECONDS + max(cost.bytes / _BYTES_A_SECOND, cost.flops / _FLOPS)

    def notes(self, planned: Planned) -> Mapping[str, Mapping[str, Any]]:
        return {symbol: {"gpu": own._asdict()} for symbol, own in kernel_resources(planned).items()}

    def argument_shape(self, number: int, argument: Any) -> Shape:
        on_cards = self.config.target.name == "cuda"
        return dlpack.argument_shape(number, argument) if on_cards else super().argument_shape(number, argument)


BACKEND = Gpu


def _split_reduction(op: Instruction) -> list[Instruction] | None:
    """Reduce in two kernels where one would have too few groups. The split depends on the shape alone."""
    if op.opcode != "reduce" or not op.operands[0].shape.size or fold_length(op) < 2 or not Monoid.of(op).regroups:
        return None
    dims = op.operands[0].dims
    reduced = [d for d in op["dimensions"] if dims[d] > 1]
    if math.prod(dims[reduced[-1] + 1 :]) < _LEAST_COLUMNS:
        part, groups = _ROW_PART, op.shape.size
    else:
        part, groups = _COLUMN_PART, op.shape.size // _COLUMNS_IN_A_GROUP
    step = max(1, part * dims[reduced[0]] // fold_length(op))
    step = next((size for size in range(step, step // 2, -1) if dims[reduced[0]] % size == 0), step)
    if groups >= _ENOUGH_GROUPS or fold_length(op) < 4 * part or 2 * step > dims[reduced[0]]:
        return None
    return in_parts(op, reduced[0], step)


def _own_roundings(op: Instruction) -> Instruction | None:
    """A product sees that its operands are tf32 only if it rounds them itself."""
    if op.opcode not in ("dot", "convolution") or not all(map(is_tf32, op.operands)):
        return None
    return op.replace(operand.replace() for operand in op.operands)


def _split_scan(op: Instruction) -> Instruction | None:
    """Scan in two levels where one would have too few groups. A subgroup takes a row, and a thread a column."""
    if op.opcode != "cumulative":
        return None
    length, rows = op.dims[op["dimension"]], math.prod(op.dims[op["dimension"] + 1 :]) == 1
    part, lines = (_SCANNED_ROW_PART, 8) if rows else (_SCANNED_COLUMN_PART, 256)
    few = op.shape.size < _ENOUGH_GROUPS * lines * length and length > 4 * part
    return scans.in_parts(op, part if few else length)


def _overwrite_in_parallel(op: Instruction) -> Instruction | None:
    """Of many updates that overwrite one element the last must win, so first find each element's last update."""
    if op.opcode != "scatter" or len(op.shapes) > 1 or op["body"].roots[0] is not op["body"].parameters[1]:
        return None
    axes, (operand, indices, updates) = Axes(op), op.operands
    serial = math.prod(axes.sizes(colliding_axes(axes)))
    if op["unique_indices"] or serial <= LONGEST_SERIAL or not 0 < updates.shape.size < 1 << 31:
        return None
    flat, numbers = ops.reshape(updates, (updates.shape.size,)), op.shape.with_dtype(S32)
    counted = ops.reshape(ops.iota(Shape(S32, flat.dims), 0), updates.dims)
    winners = op.replace([ops.full(numbers, -1), indices, counted], numbers, body=ops.reducer("maximum", S32))
    lookup = {
        "offset_dims": (), "collapsed_slice_dims": (0,), "operand_batching_dims": (), "start_index_map": (0,),
        "start_indices_batching_dims": (), "index_vector_dim": op.shape.rank, "slice_sizes": (1,),
    }  # fmt: skip
    chosen = ops.convert(Instruction("gather", op.shape.with_dtype(flat.dtype), [flat, winners], lookup), op.dtype)
    return ops.elementwise("select", ops.compare("GE", winners, ops.full(numbers, 0)), chosen, operand)


def _separate_operands(op: Instruction) -> Instruction | None:
    """An array that a scatter updates must not also be another of its operands."""
    count = len(op.shapes) if op.opcode == "scatter" else 0
    repeated = [n for n in range(count) if op.operands[n] in op.operands[n + 1 :]]
    if not repeated:
        return None
    return op.replace(Instruction("copy", x.shape, [x]) if n in repeated else x for n, x in enumerate(op.operands))


def _keep_scattered(op: Instruction) -> list[Instruction] | None:
    """A combiner may read all the arrays of a scatter, so each needs a buffer even if its result is unused."""
    if op.opcode != "scatter" or len(op.shapes) == 1 or atomic_opcodes(Axes(op)):
        return None
    return list(ops.results(Instruction("optimization_barrier", op.shapes, ops.results(op))))
