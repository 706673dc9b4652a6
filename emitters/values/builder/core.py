"""Building one MLIR function: types, constants, ops and structured control flow."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import numpy as np
from mlir import ir
from mlir._mlir_libs import _mlir

from emitters.ir.target import Config
from emitters.values.builder.value import INDEX, Value
from hlo.dtypes import F32, F64, PRED, DType

_T = TypeVar("_T")
_create = ir.Operation.create

# Ops are made by name. The bindings would import each dialect's op classes at its first op, for up to 0.4 s.
_mlir.globals.dialect_search_modules = []

# The dialects whose ops may be created. Loading these takes 2 ms, and loading all of them 14.
_DIALECTS = [
    "amx",
    "arith",
    "async",
    "cf",
    "func",
    "linalg",
    "llvm",
    "math",
    "memref",
    "scf",
    "ub",
    "vector",
    "x86vector",
]


# Ops with results that may write memory. A loop counts, since a load in its body comes after its later stores too.
_MAY_WRITE = frozenset(("scf.for", "scf.while", "func.call", "memref.atomic_rmw", "memref.generic_atomic_rmw"))
_NEVER_WRITE = frozenset(("scf.yield", "scf.if", "memref.prefetch"))  # of the ops with no results


def new_context() -> ir.Context:
    context = ir.Context(load_on_create_dialects=_DIALECTS)
    context.enable_multithreading(False)  # an idle pool of MLIR threads would outlive every compile
    return context


# A context only grows, by the types and constants of each compile, so it is dropped after this many.
_CONTEXT_USES = 64
_idle_contexts: list[tuple[ir.Context, int]] = []


@contextmanager
def borrowed_context() -> Iterator[None]:
    """Enter a context that no other thread is using. Making and freeing one takes a third of a small compile."""
    try:
        context, uses = _idle_contexts.pop()
    except IndexError:
        context, uses = new_context(), 0
    with context, ir.Location.unknown():
        yield
    if uses + 1 < _CONTEXT_USES:
        _idle_contexts.append((context, uses + 1))


class Builder:
    """Appends ops to one `func.func`. The module's context must be current while it is used.

    In registers a predicate is `i1`, a float narrower than f32 is its raw bits, and an integer narrower than a byte
    is extended to one. A value of one lane is a scalar, and any other lane count is a vector of exactly that length.
    """

    def __init__(
        self,
        module: ir.Module,
        name: str,
        arguments: Sequence[ir.Type],
        config: Config,
        results: Sequence[ir.Type] = (),
    ) -> None:
        self.module, self.config, self.target = module, config, config.target
        self.location = ir.Location.unknown()
        signature = ir.TypeAttr.get(ir.FunctionType.get(list(arguments), list(results)))
        attributes = {"sym_name": ir.StringAttr.get(name), "function_type": signature}
        self.function = _create(
            "func.func", attributes=attributes, regions=1, loc=self.location, ip=ir.InsertionPoint(module.body)
        )
        self.entry = self.function.regions[0].blocks.append(*arguments, arg_locs=[self.location] * len(arguments))
        self.arguments = list(self.entry.arguments)
        self._at = ir.InsertionPoint(self.entry)
        self._types: dict[tuple[DType, int], ir.Type] = {}
        self._attributes: dict[str, ir.Attribute] = {}
        self._constants: dict[Hashable, Value] = {}
        self.linked: Container[str] = ()  # the shared functions that need only be declared
        self.memo: dict[Hashable, Any] = {}  # what is defined here; leaving a region forgets its entries
        self.writes = 0  # how many ops so far may write memory: a load can be reused while this stays the same

    # Types, attributes and ops

    def type(self, dtype: DType, lanes: int = 1) -> ir.Type:
        """The type of a value in registers."""
        found = self._types.get((dtype, lanes))
        if found is None:
            if lanes > 1:
                found = ir.VectorType.get([lanes], self.type(dtype), loc=self.location)
            elif dtype is INDEX:
                found = ir.IndexType.get()
            elif dtype is F32 or dtype is F64:
                found = ir.F32Type.get() if dtype is F32 else ir.F64Type.get()
            else:
                found = ir.IntegerType.get_signless(1 if dtype is PRED else 8 * dtype.bytes)
            self._types[dtype, lanes] = found
        return found

    def attribute(self, text: str) -> ir.Attribute:
        """The attribute that MLIR prints as `text`, such as `4 : i64`."""
        if text not in self._attributes:
            self._attributes[text] = ir.Attribute.parse(text)
        return self._attributes[text]

    def op(
        self,
        name: str,
        operands: Sequence[ir.Value] = (),
        results: Sequence[ir.Type] = (),
        attributes: dict[str, ir.Attribute] | None = None,
        regions: int = 0,
    ) -> ir.Operation:
        """Append any op, on raw MLIR values."""
        self.writes += name in _MAY_WRITE or (not results and name not in _NEVER_WRITE)
        return _create(name, results, operands, attributes, None, regions, self.location, self._at)

    def apply(
        self,
        name: str,
        *operands: Value,
        dtype: DType | None = None,
        attributes: dict[str, ir.Attribute] | None = None,
    ) -> Value:
        """A lane-wise op. Scalars are splat to match vectors, and the result has the last operand's type by default."""
        lanes = 1
        for operand in operands:
            if operand.lanes > lanes:
                lanes = operand.lanes
        dtype = dtype or operands[-1].dtype
        raw = [operand.raw if operand.lanes == lanes else operand.splat(lanes).raw for operand in operands]
        kind = self._types.get((dtype, lanes)) or self.type(dtype, lanes)
        op = _create(name, [kind], raw, attributes, None, 0, self.location, self._at)
        return Value(self, op.result, dtype, lanes)

    def intrinsic(self, name: str, operands: Sequence[ir.Value], dtype: DType, lanes: int = 1) -> Value:
        """A call of one of LLVM's intrinsics."""
        attributes = {
            "intrin": ir.StringAttr.get(name),
            "operandSegmentSizes": ir.DenseI32ArrayAttr.get([len(operands), 0]),
            "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
        }
        call = self.op("llvm.call_intrinsic", operands, [self.type(dtype, lanes)], attributes)
        return Value(self, call.result, dtype, lanes)

    def constant(self, value: Any, dtype: DType, lanes: int = 1) -> Value:
        """A number in every lane, or a sequence with one number for each lane."""
        if type(value) is not int:
            return self._array_constant(value, dtype, lanes)
        found = self._constants.get(key := (value, dtype, lanes))
        if found is None:
            if dtype is INDEX and lanes == 1:  # most are offsets, which need no array
                found = self._new_constant(ir.IntegerAttr.get(self.type(INDEX), value), INDEX, 1, np.int64(value))
            else:
                found = self._array_constant(value, dtype, lanes)
            self._constants[key] = found
        return found

    def _new_constant(self, attribute: ir.Attribute, dtype: DType, lanes: int, known: Any) -> Value:
        kind, at = self.type(dtype, lanes), ir.InsertionPoint.at_block_begin(self.entry)
        op = _create("arith.constant", [kind], [], {"value": attribute}, None, 0, self.location, at)
        return Value(self, op.result, dtype, lanes, known)

    def _array_constant(self, value: Any, dtype: DType, lanes: int) -> Value:
        array = np.asarray(value, dtype.numpy)
        if array.ndim and array.tobytes() == array[:1].tobytes() * len(array):
            array, lanes = array[0, ...], len(array)
        lanes = len(array) if array.ndim else lanes
        if dtype is INDEX and lanes == 1 and not array.ndim:
            return self.constant(int(array), INDEX)
        key = (array.tobytes(), dtype, lanes)
        if key not in self._constants:
            attribute = self._constant_attribute(array, dtype, lanes)
            self._constants[key] = self._new_constant(attribute, dtype, lanes, None if array.ndim else array[()])
        return self._constants[key]

    def _constant_attribute(self, array: np.ndarray, dtype: DType, lanes: int) -> ir.Attribute:
        if dtype.is_integer and dtype.bits < 8:
            array = array.astype(np.int8)
        bits = array.view(f"i{array.itemsize}")
        element = self.type(dtype)
        if dtype is not F32 and dtype is not F64:
            if array.ndim:
                return ir.DenseElementsAttr.get(
                    [ir.IntegerAttr.get(element, n) for n in bits.tolist()], self.type(dtype, lanes)
                )
            scalar = ir.IntegerAttr.get(element, int(bits))
        elif array.ndim:
            return ir.DenseElementsAttr.get(np.ascontiguousarray(array), type=self.type(dtype, lanes))
        elif np.isnan(array):  # a Python float would not keep the payload
            scalar = self.attribute(f"0x{int(array.view(f'u{array.itemsize}')):X} : {dtype}")
        else:
            scalar = ir.FloatAttr.get(element, float(array), loc=self.location)
        return scalar if lanes == 1 else ir.DenseElementsAttr.get_splat(self.type(dtype, lanes), scalar)

    def index(self, value: Value | int) -> Value:
        return value.to(INDEX) if isinstance(value, Value) else self.constant(value, INDEX)

    def cached(self, key: Hashable, make: Callable[[], _T]) -> _T:
        """What `make` gave for `key` earlier in this region or one around it, or else what it gives now."""
        found = self.memo.get(key)
        if found is None:
            found = self.memo[key] = make()
        return found

    def finish(self, *results: ir.Value) -> None:
        self.op("func.return", results)

    # Control flow

    @contextmanager
    def inside(self, block: ir.Block) -> Iterator[None]:
        """Append to `block` for a while."""
        outer, known = self._at, len(self.memo)
        self._at = ir.InsertionPoint(block)
        try:
            yield
        finally:
            self._at = outer
            while len(self.memo) > known:
                self.memo.popitem()

    @contextmanager
    def isolated(self, block: ir.Block) -> Iterator[None]:
        """Append to a block that has constants of its own, since it will become a function."""
        outer, self.entry, self._constants = (self.entry, self._constants), block, {}
        with self.inside(block):
            yield
        self.entry, self._constants = outer

    def block(self, op: ir.Operation, region: int, arguments: Sequence[ir.Type] = ()) -> ir.Block:
        return op.regions[region].blocks.append(*arguments, arg_locs=[self.location] * len(arguments))

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: int = 1, attributes: dict[str, ir.Attribute] | None = None
    ) -> Iterator[Value]:
        """An `scf.for` that carries nothing."""
        op = self.op("scf.for", [self.index(bound).raw for bound in (start, stop, step)], [], attributes, 1)
        body = self.block(op, 0, [self.type(INDEX)])
        with self.inside(body):
            yield Value(self, body.arguments[0], INDEX)
            self.op("scf.yield")

    def fold(
        self,
        start: Value | int,
        stop: Value | int,
        step: int,
        initial: Sequence[Value],
        body: Callable[[Value, list[Value]], Sequence[Value]],
        attributes: dict[str, ir.Attribute] | None = None,
    ) -> list[Value]:
        """An `scf.for` that carries values. `body` gets the counter and the values, and returns the next values."""
        bounds = [self.index(bound).raw for bound in (start, stop, step)]
        types = [value.raw.type for value in initial]
        op = self.op("scf.for", [*bounds, *(value.raw for value in initial)], types, attributes, 1)
        block = self.block(op, 0, [self.type(INDEX), *types])
        with self.inside(block):
            counter, *carried = block.arguments
            self._yield(body(Value(self, counter, INDEX), self._like(initial, carried)), initial)
        return self._like(initial, op.results)

    def while_(
        self,
        initial: Sequence[Value],
        condition: Callable[[list[Value]], Value],
        body: Callable[[list[Value]], Sequence[Value]],
    ) -> list[Value]:
        types = [value.raw.type for value in initial]
        op = self.op("scf.while", [value.raw for value in initial], types, None, 2)
        before, after = self.block(op, 0, types), self.block(op, 1, types)
        with self.inside(before):
            self.op("scf.condition", [condition(self._like(initial, before.arguments)).raw, *before.arguments])
        with self.inside(after):
            self._yield(body(self._like(initial, after.arguments)), initial)
        return self._like(initial, op.results)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        """An `scf.if` with no results."""
        with self.inside(self.block(self.op("scf.if", [condition.raw], [], None, 2), 0)):
            yield
            self.op("scf.yield")

    def branch(
        self,
        condition: Value,
        like: Sequence[Value],
        then: Callable[[], Sequence[Value]],
        otherwise: Callable[[], Sequence[Value]],
    ) -> list[Value]:
        """An `scf.if` whose results have the types and lanes of `like`."""
        op = self.op("scf.if", [condition.raw], [value.raw.type for value in like], None, 2)
        for region, arm in enumerate((then, otherwise)):
            with self.inside(self.block(op, region)):
                self._yield(arm(), like)
        return self._like(like, op.results)

    def _yield(self, values: Sequence[Value], like: Sequence[Value]) -> None:
        self.op("scf.yield", [value.splat(model.lanes).raw for value, model in zip(values, like, strict=True)])

    def _like(self, models: Sequence[Value], raws: Sequence[ir.Value]) -> list[Value]:
        return [Value(self, raw, model.dtype, model.lanes) for model, raw in zip(models, raws, strict=True)]
