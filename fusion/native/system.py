"""A builder for the native runtime's functions: raw memory, atomics, the C library and the floating-point mode."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Builder, Value
from fusion.native.libc import system_of
from fusion.native.pointers import call_attributes, pointer_type
from fusion.targets import is_x86
from hlo.dtypes import S32, S64, DType

WORD = 8

# LLVM's atomic orderings.
RELAXED, ACQUIRE, RELEASE, SEQUENTIAL = 2, 4, 5, 7

_MXCSR_FLAGS = 0x3F


class SystemBuilder(Builder):
    """Builds a function whose arguments are 64-bit words. An address is a word too, as it is in the C convention."""

    def __init__(
        self,
        module: ir.Module,
        name: str,
        arity: int,
        config: Config,
        result: DType | None = None,
        public: bool = False,
    ) -> None:
        word = ir.IntegerType.get_signless(64)
        results = [] if result is None else [ir.IntegerType.get_signless(result.bits)]
        super().__init__(module, name, [word] * arity, config, results)
        if not public:
            self.function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        self.words = [Value(self, argument, S64) for argument in self.arguments]
        self.system = system_of(config.target)
        self._pointer_type = pointer_type()

    def word(self, value: Value | int) -> Value:
        return value.to(S64) if isinstance(value, Value) else self.constant(value, S64)

    @contextmanager
    def count(self, start: Value | int, stop: Value | int) -> Iterator[Value]:
        with self.loop(start, stop) as counter:
            yield counter.to(S64)

    # Memory

    def _pointer(self, address: Value) -> ir.Value:
        return self.op("llvm.inttoptr", [address.raw], [self._pointer_type]).result

    def _address(self, pointer: ir.Value) -> Value:
        return Value(self, self.op("llvm.ptrtoint", [pointer], [self.type(S64)]).result, S64)

    def _atomic(self, **numbers: int) -> dict[str, ir.Attribute]:
        return {name: self.attribute(f"{number} : i64") for name, number in {**numbers, "alignment": WORD}.items()}

    def load(self, address: Value, ordering: int = RELAXED) -> Value:
        op = self.op("llvm.load", [self._pointer(address)], [self.type(S64)], self._atomic(ordering=ordering))
        return Value(self, op.result, S64)

    def store(self, address: Value, value: Value | int, ordering: int = RELAXED) -> None:
        self.op("llvm.store", [self.word(value).raw, self._pointer(address)], [], self._atomic(ordering=ordering))

    def fetch_add(self, address: Value, amount: Value) -> Value:
        operands, attributes = [self._pointer(address), amount.raw], self._atomic(bin_op=1, ordering=SEQUENTIAL)
        return Value(self, self.op("llvm.atomicrmw", operands, [self.type(S64)], attributes).result, S64)

    def compare_and_swap(self, address: Value, expected: Value | int, desired: Value | int) -> Value:
        """Whether the word at `address` was `expected`, and so was replaced."""
        before = self.word(expected)
        operands = [self._pointer(address), before.raw, self.word(desired).raw]
        attributes = self._atomic(success_ordering=SEQUENTIAL, failure_ordering=SEQUENTIAL)
        pair = self.op("llvm.cmpxchg", operands, [ir.Type.parse("!llvm.struct<(i64, i1)>")], attributes).result
        found = self.op("llvm.extractvalue", [pair], [self.type(S64)], {"position": ir.DenseI64ArrayAttr.get([0])})
        return Value(self, found.result, S64).eq(before)

    def fence(self) -> None:
        self.op("llvm.fence", [], [], {"ordering": self.attribute(f"{SEQUENTIAL} : i64")})

    def prefetch(self, address: Value) -> None:
        hints = {"rw": self.attribute("0 : i32"), "hint": self.attribute("3 : i32"), "cache": self.attribute("1 : i32")}
        self.op("llvm.intr.prefetch", [self._pointer(address)], [], hints)

    def local(self, words: int = 1) -> Value:
        """The address of words on this function's stack."""
        count = self.word(words).raw
        inner, self._at = self._at, ir.InsertionPoint.after(count.owner)
        attributes = {"elem_type": ir.TypeAttr.get(self.type(S64)), "alignment": self.attribute("16 : i64")}
        pointer = self.op("llvm.alloca", [count], [self._pointer_type], attributes).result
        self._at = inner
        return self._address(pointer)

    def stack(self, size: Value) -> Value:
        """The address of bytes on this function's stack, whose number is known only at run time."""
        attributes = {"elem_type": self.attribute("i8"), "alignment": self.attribute("16 : i64")}
        return self._address(self.op("llvm.alloca", [size.raw], [self._pointer_type], attributes).result)

    def switch_stack(self, top: Value) -> Value:
        """Run the rest of this function on the stack below `top`. The result is the top of the one that it leaves."""
        old = self._address(self.op("llvm.intr.stacksave", [], [self._pointer_type]).result)
        self.op("llvm.intr.stackrestore", [self._pointer(top)])
        # An allocation whose size LLVM cannot know gives the function a frame pointer, by which it returns to the old.
        room = self._pointer(self.stack(self.word(WORD) + (top & WORD)))
        self.op("llvm.store", [old.raw, room], [], {"volatile_": self.attribute("unit")})
        return old

    def release_pages(self, start: Value, size: Value) -> None:
        """Give whole pages back to the system. Their addresses stay valid, and their contents are lost."""
        self.call("madvise", start, size, self.system.madv_discard)

    def global_word(self, name: str, words: int = 1, linkage: str = "internal") -> Value:
        """The address of words that all functions share. They start as zero."""
        if name not in ir.SymbolTable(self.module.operation):
            attributes = {
                "sym_name": ir.StringAttr.get(name),
                "global_type": self.attribute(f"!llvm.array<{words} x i64>"),
                "linkage": self.attribute(f"#llvm.linkage<{linkage}>"),
                "value": self.attribute(f"dense<0> : tensor<{words}xi64>"),
            }
            with self.inside(self.module.body):
                self.op("llvm.mlir.global", [], [], attributes, 1)
        return self.address_of(name)

    def address_of(self, name: str) -> Value:
        """The address of a global, or of a function in the LLVM dialect."""
        attributes = {"global_name": ir.FlatSymbolRefAttr.get(name)}
        return self._address(self.op("llvm.mlir.addressof", [], [self._pointer_type], attributes).result)

    # Calls

    def call(self, name: str, *arguments: Value | int, result: DType | None = None) -> Value:
        """Call a function that is already in this module, or else one of the C library. No result reads as zero."""
        operands = [self.word(argument).raw for argument in arguments]
        results = [] if result is None else [self.type(result)]
        if name not in ir.SymbolTable(self.module.operation):
            attributes = {
                "sym_name": ir.StringAttr.get(name),
                "function_type": ir.TypeAttr.get(ir.FunctionType.get([operand.type for operand in operands], results)),
                "sym_visibility": ir.StringAttr.get("private"),
            }
            with self.inside(self.module.body):
                self.op("func.func", [], [], attributes, 1)
        op = self.op("func.call", operands, results, {"callee": ir.FlatSymbolRefAttr.get(name)})
        return self.word(0) if result is None else Value(self, op.result, result)

    def call_address(self, address: Value, *arguments: Value, result: DType | None = None) -> Value:
        operands = [self._pointer(address), *(argument.raw for argument in arguments)]
        results = [] if result is None else [self.type(result)]
        op = self.op("llvm.call", operands, results, call_attributes(len(operands)))
        return self.word(0) if result is None else Value(self, op.result, result)

    def function_address(self, function: SystemBuilder) -> Value:
        attributes = function.function.attributes
        symbol = {"value": ir.FlatSymbolRefAttr.get(attributes["sym_name"].value)}
        constant = self.op("func.constant", [], [attributes["function_type"].value], symbol).result
        return self._address(self.op("builtin.unrealized_conversion_cast", [constant], [self._pointer_type]).result)

    def _intrinsic(self, name: str, operands: list[ir.Value], results: list[ir.Type]) -> ir.Operation:
        attributes = {"intrin": ir.StringAttr.get(name), **call_attributes(len(operands))}
        return self.op("llvm.call_intrinsic", operands, results, attributes)

    # The machine

    def pause(self) -> None:
        """Tell the core that this is a spin loop."""
        if is_x86(self.target):
            self._intrinsic("llvm.x86.sse2.pause", [], [])
        else:
            self._intrinsic("llvm.aarch64.isb", [self.constant(15, S32).raw], [])

    def nanoseconds(self) -> Value:
        now = self.local(2)
        self.call("clock_gettime", self.system.clock_monotonic, now)
        return self.load(now) * 1_000_000_000 + self.load(now + WORD)

    def get_float_mode(self) -> Value:
        if not is_x86(self.target):
            return Value(self, self._intrinsic("llvm.aarch64.get.fpcr", [], [self.type(S64)]).result, S64)
        pointer = self._pointer(self.local())
        self._intrinsic("llvm.x86.sse.stmxcsr", [pointer], [])
        return Value(self, self.op("llvm.load", [pointer], [self.type(S32)]).result, S32).to(S64)

    def change_float_mode(self, current: Value, wanted: Value) -> None:
        """Writing the register stalls the pipeline, so it is left alone if only the exception flags differ."""
        x86 = is_x86(self.target)
        with self.when(((current ^ wanted) & ~(_MXCSR_FLAGS if x86 else 0)).ne(0)):
            if x86:
                register = self.local()
                self.store(register, wanted)
                self._intrinsic("llvm.x86.sse.ldmxcsr", [self._pointer(register)], [])
            else:
                self._intrinsic("llvm.aarch64.set.fpcr", [wanted.raw], [])
