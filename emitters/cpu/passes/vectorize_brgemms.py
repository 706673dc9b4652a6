"""The second step of a nanokernel: each `linalg.generic` becomes loops around `vector.contract`s.

The function's mark has a tile size for each reduction, which must divide it. The parallel dimensions are taken whole.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from mlir import ir

from emitters.values.builder.editing import Cursor, body_of, defining_op, dimensions_of, find_ops, is_constant
from emitters.values.builder.marks import NANOKERNEL
from emitters.values.builder.views import DYNAMIC, sizes_of
from hlo.errors import UnsupportedError

CASTS = ("arith.bitcast", "arith.extf", "arith.extsi", "arith.extui")
ADDS = ("arith.addf", "arith.addi")


def nanokernels(module: ir.Module) -> list[ir.Operation]:
    return [op.operation for op in module.body.operations if NANOKERNEL in op.attributes]


def require(condition: object, reason: str) -> None:
    if not condition:
        raise UnsupportedError(f"a nanokernel cannot be lowered: {reason}")


def vectorize_brgemms(module: ir.Module) -> None:
    for function in nanokernels(module):
        for generic in find_ops(function, "linalg.generic"):
            _Vectorizer(generic, list(function.attributes[NANOKERNEL])).rewrite()


class _Vectorizer:
    def __init__(self, generic: ir.Operation, tile: list[int]) -> None:
        self.generic, self.at, self.views = generic, Cursor(ir.InsertionPoint(generic)), list(generic.operands)
        self.maps, self.zero = list(generic.attributes["indexing_maps"]), self.at.constant(0)
        self.dimensions = list(map(dimensions_of, self.maps))
        self.arguments, self.first_output = (
            list(body_of(generic).arguments),
            generic.attributes["operandSegmentSizes"][0],
        )
        self.outputs = range(self.first_output, len(self.views))
        self.kinds = [
            "reduction" if "reduction" in str(k) else "parallel" for k in generic.attributes["iterator_types"]
        ]
        # For each dimension, a view that has it, and where.
        self.places = {d: (v, n) for v, ds in zip(self.views, self.dimensions, strict=True) for n, d in enumerate(ds)}
        self.sizes = {d: view.type.shape[n] for d, (view, n) in self.places.items()}
        reductions = [d for d, kind in enumerate(self.kinds) if kind == "reduction"]
        require(len(tile) == len(reductions), f"it has {len(reductions)} reductions and {len(tile)} tile sizes")
        self.tile = self.sizes | dict(zip(reductions, tile, strict=True))
        require(DYNAMIC not in self.tile.values(), "the size of its block is not static")
        whole = all(size == DYNAMIC or size % self.tile[d] == 0 for d, size in self.sizes.items())
        require(whole, "a tile size does not divide its reduction")
        self.looped = [d for d in reductions if self.tile[d] != self.sizes[d]]
        # A matrix unit cannot add two of its tiles, so it accumulates on top of C.
        self.starts_from_c = sum(size > 1 for size in tile) > 1

    def rewrite(self) -> None:
        """Sums start from zero and meet C at the end, which hides its latency and shortens the chain of roundings."""
        at, cleared = self.at, self._take_clearing()
        zeros = [self._zeros(at, self._type(n)) for n in self.outputs]

        def unless_cleared(values: Sequence[ir.Value], make: Callable[[Cursor], list[ir.Value]]) -> list[ir.Value]:
            if cleared is None:
                return make(at)
            choice = at.op("scf.if", [cleared], [value.type for value in values], None, 2)
            at.enter(choice)[0].op("scf.yield", values)
            otherwise, _ = at.enter(choice, region=1)
            otherwise.op("scf.yield", make(otherwise))
            return list(choice.results)

        def read(at: Cursor) -> list[ir.Value]:
            return [self._read(at, n, {}) for n in self.outputs]

        def added(at: Cursor) -> list[ir.Value]:
            name = ADDS[isinstance(sums[0].type.element_type, ir.IntegerType)]
            return [at.op(name, pair, [pair[0].type]).result for pair in zip(sums, read(at), strict=True)]

        sums = self._loops(at, {}, unless_cleared(zeros, read) if self.starts_from_c else zeros)
        for n, total in zip(self.outputs, sums if self.starts_from_c else unless_cleared(sums, added), strict=True):
            rank = len(self.dimensions[n])
            at.op("vector.transfer_write", [total, self.views[n], *[self.zero] * rank], [], _transfer(rank, 1, 1, rank))
        self.generic.erase()

    def _take_clearing(self) -> ir.Value | None:
        """Remove a conditional fill of just the outputs with zero from before the generic, and give its condition."""
        siblings = list(self.generic.block.operations)
        before = [op for op in siblings[: siblings.index(self.generic)] if op.name != "arith.constant"]
        if not before or before[-1].name != "scf.if" or len(before[-1].regions[1].blocks):
            return None
        *fills, _ = body_of(before[-1]).operations
        if any(op.name != "linalg.fill" or not is_constant(op.operands[0]) for op in fills):
            return None
        if any(op.operands[0].owner.attributes["value"].value for op in fills):
            return None
        if [op.operands[1] for op in fills] != self.views[self.first_output :]:
            return None
        condition = before[-1].operands[0]
        before[-1].erase()
        return condition

    def _loops(self, at: Cursor, counters: dict[int, ir.Value], sums: list[ir.Value]) -> list[ir.Value]:
        if len(counters) == len(self.looped):
            return list(self._contractions(at, counters, sums))
        d, types = self.looped[len(counters)], [value.type for value in sums]
        view, position = self.places[d]
        bounds = self.zero, sizes_of(at, view)[position], at.constant(self.tile[d])
        loop = at.op("scf.for", [*bounds, *sums], types, None, 1)
        inside, (counter, *carried) = at.enter(loop, [self.zero.type, *types])
        inside.op("scf.yield", self._loops(inside, {**counters, d: counter}, carried))
        return list(loop.results)

    def _contractions(self, at: Cursor, counters: dict[int, ir.Value], sums: list[ir.Value]) -> Iterator[ir.Value]:
        vectors: dict[ir.Value, tuple[int, ir.Value]] = {}

        def vector(scalar: ir.Value) -> tuple[int, ir.Value]:
            """The number of the input behind a factor, and the factor's tile."""
            if scalar not in vectors:
                if cast := defining_op(scalar):
                    require(cast.name in CASTS, f"a factor is the result of {cast.name}")
                    n, source = vector(cast.operands[0])
                    vectors[scalar] = n, at.op(cast.name, [source], [self._type(n, scalar.type)]).result
                else:
                    require(scalar in self.arguments[: self.first_output], "a factor is not an input")
                    vectors[scalar] = (n := self.arguments.index(scalar)), self._read(at, n, counters)
            return vectors[scalar]

        kinds = ir.Attribute.parse(f"[{', '.join(f'#vector.iterator_type<{kind}>' for kind in self.kinds)}]")
        for n, result, total in zip(self.outputs, body_of(self.generic).operations[-1].operands, sums, strict=True):
            add = defining_op(result)
            terms = [term for term in add.operands if term != self.arguments[n]] if add and add.name in ADDS else []
            product = defining_op(terms[0]) if len(terms) == 1 else None
            require(product and product.name in ("arith.mulf", "arith.muli"), "its body does not add a product")
            (i, a), (j, b) = map(vector, product.operands if product else ())
            attributes = {"indexing_maps": ir.ArrayAttr.get([self.maps[k] for k in (i, j, n)]), "iterator_types": kinds}
            yield at.op("vector.contract", [a, b, total], [total.type], attributes).result

    def _type(self, number: int, element: ir.Type | None = None) -> ir.Type:
        return ir.VectorType.get(
            [self.tile[d] for d in self.dimensions[number]], element or self.arguments[number].type
        )

    def _read(self, at: Cursor, number: int, counters: dict[int, ir.Value]) -> ir.Value:
        kind, index = self._type(number), [counters.get(d, self.zero) for d in self.dimensions[number]]
        operands = [self.views[number], *index, at.op("ub.poison", [], [kind.element_type]).result]
        return at.op("vector.transfer_read", operands, [kind], _transfer(len(index), 1, len(index), 1)).result

    def _zeros(self, at: Cursor, kind: ir.Type) -> ir.Value:
        return at.op("arith.constant", [], [kind], {"value": ir.DenseElementsAttr.get_splat(kind, _zero(kind))}).result


def _zero(kind: ir.Type) -> ir.Attribute:
    element = kind.element_type
    return ir.IntegerAttr.get(element, 0) if isinstance(element, ir.IntegerType) else ir.FloatAttr.get(element, 0)


def _transfer(rank: int, *segments: int) -> dict[str, ir.Attribute]:
    return {
        "permutation_map": ir.AffineMapAttr.get(ir.AffineMap.get_identity(rank)),
        "in_bounds": ir.ArrayAttr.get([ir.BoolAttr.get(True)] * rank),
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([*segments, 0]),
    }
