"""Finding and creating ops in a module that already exists."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from mlir import ir, rewrite

from hlo.errors import UnsupportedError


def find_ops(root: ir.Module | ir.Operation, name: str) -> list[ir.Operation]:
    """The ops called `name` under `root`. A pattern does the search, so that Python never sees the other ops."""
    found: list[ir.Operation] = []

    def note(op: ir.OpView, _: rewrite.PatternRewriter) -> bool:
        found.append(op.operation)
        return True  # no match

    patterns = rewrite.RewritePatternSet(root.context)
    patterns.add(name, note)
    rewrite.walk_and_apply_patterns(root.operation, patterns.freeze())
    return found


def enclosing_function(op: ir.Operation) -> ir.Operation:
    while op.name not in ("func.func", "llvm.func"):
        op = op.parent.operation
    return op


def body_of(op: ir.Operation) -> ir.Block:
    return op.regions[0].blocks[0]


def defining_op(value: ir.Value) -> ir.Operation | None:
    owner = value.owner
    return None if isinstance(owner, ir.Block) else owner.operation


def is_constant(value: ir.Value) -> bool:
    return (op := defining_op(value)) is not None and op.name == "arith.constant"


def constant_value(value: ir.Value) -> int:
    return int(value.owner.attributes["value"].value)


def dimensions_of(attribute: ir.Attribute) -> list[int]:
    """The dimension that each result of an affine map is."""
    affine = attribute.value
    if not affine.is_projected_permutation:
        raise UnsupportedError(f"{affine} does more than pick dimensions")
    return [ir.AffineDimExpr(result).position for result in affine.results]


def i64(number: int) -> ir.IntegerAttr:
    return ir.IntegerAttr.get(ir.IntegerType.get_signless(64), number)


class Cursor:
    """Creates ops at one place."""

    def __init__(self, at: ir.InsertionPoint) -> None:
        self.at, self._location = at, ir.Location.unknown()

    def op(
        self,
        name: str,
        operands: Sequence[ir.Value] = (),
        results: Sequence[ir.Type] = (),
        attributes: dict[str, ir.Attribute] | None = None,
        regions: int = 0,
    ) -> ir.Operation:
        return ir.Operation.create(
            name, list(results), list(operands), attributes, None, regions, self._location, self.at
        ).operation

    def constant(self, number: int, kind: ir.Type | None = None) -> ir.Value:
        """An integer, by default an index."""
        kind = kind or ir.IndexType.get()
        return self.op("arith.constant", [], [kind], {"value": ir.IntegerAttr.get(kind, number)}).result

    def arith(self, name: str, left: ir.Value, right: ir.Value | int) -> ir.Value:
        right = self.constant(right) if isinstance(right, int) else right
        return self.op("arith." + name, [left, right], [left.type]).result

    def less(self, left: ir.Value, right: ir.Value) -> ir.Value:
        signed_less = {"predicate": i64(2)}
        return self.op("arith.cmpi", [left, right], [ir.IntegerType.get_signless(1)], signed_less).result

    @contextmanager
    def when(self, condition: ir.Value) -> Iterator[Cursor]:
        inside, _ = self.enter(self.op("scf.if", [condition], regions=2))
        yield inside
        inside.op("scf.yield")

    @contextmanager
    def loop(
        self, start: ir.Value, stop: ir.Value, step: int, attributes: dict[str, ir.Attribute] | None = None
    ) -> Iterator[tuple[Cursor, ir.Value]]:
        loop = self.op("scf.for", [start, stop, self.constant(step)], [], attributes, 1)
        inside, (counter,) = self.enter(loop, [start.type])
        yield inside, counter
        inside.op("scf.yield")

    def enter(
        self, op: ir.Operation, arguments: Sequence[ir.Type] = (), region: int = 0
    ) -> tuple[Cursor, list[ir.Value]]:
        """Give `op` its block. The result is a cursor at the block's end, and the block's arguments."""
        block = op.regions[region].blocks.append(*arguments, arg_locs=[self._location] * len(arguments))
        return Cursor(ir.InsertionPoint(block)), list(block.arguments)
