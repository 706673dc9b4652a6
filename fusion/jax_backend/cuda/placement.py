"""Which ops stay with XLA on a GPU: those that a vendor's library does better, and those that XLA fuses with them.

A cut between XLA's ops and ours is made only at a value that XLA would have stored in any case.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from typing import Any

from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo as dialect

from fusion.jax_backend.placement import Leftover, Placement, kind_of
from fusion.jax_backend.regions import MANUAL
from fusion.jax_backend.stablehlo import functions, inline_calls, nested_ops, shape_of
from fusion.wording import counted
from hlo.passes.lapack import CUDA_TARGETS

# Estimates of where a library's kernel starts to gain more than the launches and stores that fusing saves.
_LARGE_MULTIPLY_ADDS = 1 << 21
_LONG_DEPTH = 1024  # a library splits such a sum among groups
_LEAST_OPERAND_ELEMENTS = 100  # below it, by its xla_gpu_gemm_rewrite_size_threshold, XLA calls no library either
_THIN_SIDE = 32  # memory limits a product with two such sides. In a loop it is ours, so that the loop can be one launch
_LONG_SORT = 1024
_LONG_FFT, _LARGE_FFT = 512, 1 << 16
_LARGE_ORDER = 32

_PRODUCTS = ("stablehlo.dot_general", "stablehlo.convolution")
_SORTS = ("stablehlo.sort", "chlo.top_k", "mhlo.topk", "TopK", "ApproxTopK")
_SOLVERS = ("stablehlo.cholesky", "stablehlo.triangular_solve", *CUDA_TARGETS)
# XLA fuses nothing into these, nor these into anything.
_UNFUSED = frozenset(
    (
        *(
            "stablehlo.while",
            "stablehlo.case",
            "stablehlo.if",
            "stablehlo.rng",
            MANUAL,
            "stablehlo.optimization_barrier",
        ),
        *("stablehlo.fft", "stablehlo.after_all", "stablehlo.create_token", *_SORTS, *_SOLVERS),
    )
)
_VIEWS = ("stablehlo.transpose", "stablehlo.reshape")  # XLA folds them into a library call's layouts
_MARK = "fusion.stays"


class CudaPlacement(Placement):
    """No driver on a GPU makes foreign calls, so every custom call but a small solver's is XLA's."""

    def __init__(self, module: Any, has_peers: bool) -> None:
        super().__init__(module, has_peers)
        defined = functions(module)
        in_loops = _in_loops(module)
        for op in nested_ops(module.operation):
            inner = [op]
            if op.name == "stablehlo.composite" and kind_of(op) not in _SORTS:
                inner = nested_ops(defined[op.attributes["decomposition"].value])
            if reason := next(filter(None, (library_reason(each, op in in_loops) for each in inner)), None):
                self._leave(op, reason, foreign=True)

    def _site(self, op: Any, splits: bool) -> Hashable | None:
        return kind_of(op) if kind_of(op) in CUDA_TARGETS else None  # a pass makes it an op of ours

    def stays(self, op: Any) -> bool:
        return _MARK in op.attributes or super().stays(op)

    def before_splitting(self, module: Any) -> None:
        if not self.leftovers:
            return
        inline_calls(module)  # XLA fuses across them
        pending = [
            op for anchor in nested_ops(functions(module)["main"]) if self.stays(anchor) for op in _joining(anchor)
        ]
        taken, count = set(), 0
        while pending:
            op, spreads = pending.pop()
            if not len(op.results) or (op.results[0], spreads) in taken or not self._is_fusible(op):
                continue
            taken.add((op.results[0], spreads))
            count += _MARK not in op.attributes and op.name != "stablehlo.constant"
            op.attributes[_MARK] = ir.UnitAttr.get()
            pending += [(each, True) for each in _region_neighbours(op)] if spreads else []
        self.leftovers.pop(_MARK, None)
        if count:
            self.leftovers[_MARK] = Leftover(counted(count, "other op"), "XLA may fuse them with those", foreign=True)

    def after_splitting(self, module: Any) -> None:
        for op in nested_ops(module.operation):
            if _MARK in op.attributes:
                del op.attributes[_MARK]

    def _is_fusible(self, op: Any) -> bool:
        return kind_of(op) not in _UNFUSED and not super().stays(op)


def _in_loops(module: Any) -> set[Any]:
    """The ops that a `while` holds or calls."""
    defined, found = functions(module), set[Any]()
    pending = [op for op in nested_ops(module.operation) if op.name == "stablehlo.while"]
    while pending:
        if (outer := pending.pop()) not in found:
            found.update(inner := nested_ops(outer))
            pending += (defined[op.attributes["callee"].value] for op in inner if op.name == "func.call")
    return found


def library_reason(op: Any, in_loop: bool) -> str | None:
    """Why a vendor's library should run `op`, if it should."""
    kind = kind_of(op)
    if kind == "stablehlo.rng":
        return "XLA holds the state of its generator"
    if kind not in (*_PRODUCTS, *_SORTS, *_SOLVERS, "stablehlo.fft"):
        return None
    shapes = [shape_of(value.type) for value in (*op.operands, *op.results)]
    known = [shape for shape in shapes if shape]
    if len(known) < len(shapes) or not all(shape.size for shape in known):
        return None
    first, last = known[0], known[-1]
    if kind == "stablehlo.dot_general":
        numbers = dialect.DotDimensionNumbers(op.attributes["dot_dimension_numbers"])
        batch, depth = (
            math.prod(first.dims[d] for d in dimensions)
            for dimensions in (numbers.lhs_batching_dimensions, numbers.lhs_contracting_dimensions)
        )
        rows, columns = (shape.size // (batch * depth) for shape in known[:2])
        tiled = min(rows, columns, depth) > 1 and (rows + columns) * depth >= _LEAST_OPERAND_ELEMENTS
        thin = in_loop and sorted((rows, columns, depth))[1] <= _THIN_SIDE
        return "it is a large product" if tiled and not thin and _is_large(last.size, depth) else None
    if kind == "stablehlo.convolution":
        features = dialect.ConvDimensionNumbers(op.attributes["dimension_numbers"]).kernel_output_feature_dimension
        return "it is a large convolution" if _is_large(last.size, known[1].size // known[1].dims[features]) else None
    if kind in _SORTS:
        along = op.attributes["dimension"].value if "dimension" in op.attributes else None
        length = max(first.dims) if kind == "ApproxTopK" else first.dims[-1 if along is None else along]
        return "it is a long sort" if length > _LONG_SORT else None
    if kind == "stablehlo.fft":
        large = max(op.attributes["fft_length"]) > _LONG_FFT or max(first.size, last.size) > _LARGE_FFT
        return "it is a large FFT" if large else None
    order = max(first.dims[-2:]) if "pivots" not in kind else last.dims[-1]
    return "its matrices are large" if order > _LARGE_ORDER else None


def _is_large(results: int, depth: int) -> bool:
    return results * depth > _LARGE_MULTIPLY_ADDS or depth > _LONG_DEPTH


def _joining(anchor: Any) -> Iterator[tuple[Any, bool]]:
    """The ops that XLA may fuse into `anchor` or into a change of layout at its edge, and whether their regions follow.

    A result with several readers is stored, so only its views stay.
    """
    if anchor.name not in _PRODUCTS and kind_of(anchor) not in _SORTS and not _has_own_layout(anchor):
        return
    yield from ((maker, True) for maker in _makers(anchor))
    values = list(anchor.results)
    while values:
        readers = _readers(values.pop())
        if len(readers) == 1:
            is_view = readers[0].name in _VIEWS
            yield readers[0], not is_view
            values += readers[0].results if is_view else []


def _has_own_layout(op: Any) -> bool:
    if op.name in ("stablehlo.cholesky", "stablehlo.triangular_solve", "stablehlo.composite"):
        return True
    layouts = (
        list(layout)
        for name in ("operand_layouts", "result_layouts")
        if name in op.attributes
        for layout in op.attributes[name]
    )
    return any(layout != sorted(layout, reverse=True) for layout in layouts)


def _region_neighbours(op: Any) -> Iterator[Any]:
    """Readers are not joined to each other by a sum, which is stored, or by a scalar, which each of them recomputes."""
    yield from _makers(op)
    for value in op.results:
        readers = _readers(value)
        if _is_uniform(value):
            yield from (reader for reader in readers if _is_scalar(reader) and len(op.operands))
        elif len(readers) == 1 or not _is_sum(op):
            yield from readers


def _is_sum(op: Any) -> bool:
    while op.name in _VIEWS and (makers := _makers(op)):
        op = makers[0]
    return op.name in (*_PRODUCTS, "stablehlo.reduce")


def _is_scalar(op: Any) -> bool:
    return all(shape is not None and shape.size <= 1 for shape in (shape_of(value.type) for value in op.results))


def _is_uniform(value: Any) -> bool:
    while isinstance(value, ir.OpResult) and value.owner.name == "stablehlo.broadcast_in_dim":
        value = value.owner.operands[0]
    shape = shape_of(value.type)
    return shape is None or shape.size <= 1 or (isinstance(value, ir.OpResult) and not len(value.owner.operands))


def _makers(op: Any) -> list[Any]:
    made = (value.owner.operation for value in op.operands if isinstance(value, ir.OpResult))
    return [maker for maker in made if maker.block == op.block]


def _readers(value: Any) -> list[Any]:
    """An op is listed for each of its operands that is `value`, but readers in inner regions are left out."""
    block = value.owner.operation.block
    return [use.owner.operation for use in value.uses if use.owner.operation.block == block]
