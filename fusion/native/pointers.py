"""A function builder for the driver's kind of code: raw pointers, calls and globals in the LLVM dialect."""

from __future__ import annotations

from collections.abc import Sequence

from mlir import ir

from emitters.values.builder.core import Builder
from emitters.values.builder.value import Value
from hlo.dtypes import PRED, S64, U8, DType

_DYNAMIC_INDEX = -(1 << 31)


def pointer_type() -> ir.Type:
    return ir.Type.parse("!llvm.ptr")


def call_attributes(operands: int) -> dict[str, ir.Attribute]:
    """What `llvm.call` and `llvm.call_intrinsic` need, with no operand bundles."""
    return {
        "operandSegmentSizes": ir.DenseI32ArrayAttr.get([operands, 0]),
        "op_bundle_sizes": ir.DenseI32ArrayAttr.get([]),
    }


def _bytes_type(size: int) -> ir.Attribute:
    return ir.TypeAttr.get(ir.Type.parse(f"!llvm.array<{size} x i8>"))


def declare_function(module: ir.Module, name: str, pointers: int) -> None:
    """A function of another module, which takes pointers and returns nothing."""
    signature = ir.Type.parse(f"!llvm.func<void ({', '.join(['ptr'] * pointers)})>")
    attributes = {"sym_name": ir.StringAttr.get(name), "function_type": ir.TypeAttr.get(signature)}
    ir.Operation.create("llvm.func", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))


def define_global(module: ir.Module, name: str, data: bytes, alignment: int, constant: bool) -> None:
    attributes = {
        "sym_name": ir.StringAttr.get(name),
        "global_type": _bytes_type(len(data)),
        "value": ir.StringAttr.get(data),
        "linkage": ir.Attribute.parse("#llvm.linkage<private>"),
        "alignment": ir.Attribute.parse(f"{alignment} : i64"),
    }
    if constant:
        attributes["constant"] = ir.UnitAttr.get()
    ir.Operation.create("llvm.mlir.global", attributes=attributes, regions=1, ip=ir.InsertionPoint(module.body))


class PointerBuilder(Builder):
    """Pointers are raw MLIR values, and offsets count bytes."""

    def alloca(self, size: int, alignment: int) -> ir.Value:
        """It goes in the entry block, so a loop around it does not grow the stack."""
        attributes = {"elem_type": _bytes_type(size), "alignment": self.attribute(f"{alignment} : i64")}
        one = self.constant(1, S64).raw
        at = ir.InsertionPoint.after(one.owner)
        return ir.Operation.create("llvm.alloca", [pointer_type()], [one], attributes, loc=self.location, ip=at).result

    def function_address(self, function: Builder) -> ir.Value:
        attributes = function.function.attributes
        symbol = {"value": self._symbol(attributes["sym_name"].value)}
        constant = self.op("func.constant", [], [attributes["function_type"].value], symbol).result
        return self.op("builtin.unrealized_conversion_cast", [constant], [pointer_type()]).result

    def address_of(self, name: str) -> ir.Value:
        return self.op("llvm.mlir.addressof", [], [pointer_type()], {"global_name": self._symbol(name)}).result

    def offset(self, pointer: ir.Value, offset: Value | int) -> ir.Value:
        if isinstance(offset, int) and not offset:
            return pointer
        attributes = {
            "elem_type": self.attribute("i8"),
            "rawConstantIndices": self.attribute(f"array<i32: {_DYNAMIC_INDEX}>"),
        }
        operands = [pointer, (offset if isinstance(offset, Value) else self.constant(offset, S64)).raw]
        return self.op("llvm.getelementptr", operands, [pointer.type], attributes).result

    def load(self, pointer: ir.Value, dtype: DType) -> Value:
        if dtype is PRED:
            return self.load(pointer, U8).ne(0)
        return Value(self, self.op("llvm.load", [pointer], [self.type(dtype)]).result, dtype)

    def load_entry(self, table: ir.Value, number: int) -> ir.Value:
        """An entry of a table of pointers that never changes."""
        attributes = {"invariant": self.attribute("unit")}
        return self.op("llvm.load", [self.offset(table, 8 * number)], [table.type], attributes).result

    def store(self, pointer: ir.Value, value: ir.Value) -> None:
        self.op("llvm.store", [value, pointer])

    def memcpy(self, target: ir.Value, source: ir.Value, size: int) -> None:
        operands = [target, source, self.constant(size, S64).raw]
        self.op("llvm.intr.memcpy", operands, [], {"isVolatile": self.attribute("false")})

    def same(self, first: ir.Value, second: ir.Value) -> Value:
        equal = {"predicate": self.attribute("0 : i64")}
        return Value(self, self.op("llvm.icmp", [first, second], [self.type(PRED)], equal).result, PRED)

    def choose(self, condition: Value, if_true: ir.Value, if_false: ir.Value) -> ir.Value:
        return self.op("llvm.select", [condition.raw, if_true, if_false], [if_true.type]).result

    def call(
        self, callee: str | ir.Value, arguments: Sequence[ir.Value], results: Sequence[ir.Type] = ()
    ) -> ir.Operation:
        """Call a function by its name or through a pointer."""
        operands = list(arguments) if isinstance(callee, str) else [callee, *arguments]
        attributes = call_attributes(len(operands))
        if isinstance(callee, str):
            attributes["callee"] = self._symbol(callee)
        return self.op("llvm.call", operands, results, attributes)

    def call_function(self, name: str, arguments: Sequence[ir.Value]) -> None:
        """Call a `func.func` with no results. One that the module lacks is declared."""
        if name not in ir.SymbolTable(self.module.operation):
            attributes = {
                "sym_name": ir.StringAttr.get(name),
                "function_type": ir.TypeAttr.get(ir.FunctionType.get([value.type for value in arguments], [])),
                "sym_visibility": ir.StringAttr.get("private"),
            }
            with self.inside(self.module.body):
                self.op("func.func", [], [], attributes, 1)
        self.op("func.call", arguments, [], {"callee": self._symbol(name)})

    def clock(self) -> Value:
        """The processor's cycle counter."""
        attributes = {**call_attributes(0), "intrin": ir.StringAttr.get("llvm.readcyclecounter")}
        return Value(self, self.op("llvm.call_intrinsic", [], [self.type(S64)], attributes).result, S64)

    def _symbol(self, name: str) -> ir.Attribute:
        return ir.FlatSymbolRefAttr.get(name)
