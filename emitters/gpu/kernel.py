"""What a GPU emitter writes a kernel with: its `gpu.launch`es, their memories, and the ways in which threads meet."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from mlir import ir

from emitters.gpu.buffers import DeviceBuffer, DeviceMemory
from emitters.gpu.indices import NarrowIndices
from emitters.gpu.target import ALIGNMENT, gpu_of
from emitters.ir.building import below
from emitters.ir.plan import KernelPlan
from emitters.ir.target import Config
from emitters.values.buffer import Buffer
from emitters.values.builder import INDEX, Value
from emitters.values.builder.memory import memref_type
from emitters.values.elemental.bits import as_unsigned
from emitters.values.kernel import KernelBuilder
from hlo import dtypes
from hlo.dtypes import PRED, S32, U32, U64, DType
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.expr import ZERO, Expr

_LAUNCH_ARGUMENTS = 12  # the group's and the thread's position, and the sizes of the grid and the group


class GpuKernel(KernelBuilder):
    """A function whose body is a launch for each fork of the schedule. `group` and `thread` are the current one's."""

    def __init__(self, plan: KernelPlan, name: str, config: Config) -> None:
        self.gpu, fusion = gpu_of(config), plan.fusion
        for dialect in ("gpu", "nvgpu", "nvvm") if self.gpu.name == "cuda" else ("gpu",):
            ir.Context.current.get_dialect_descriptor(dialect)
        count = len(fusion.inputs) + len(fusion.outputs) - len(plan.aliases) + len(plan.temporaries)
        super().__init__(plan, name, config, [ALIGNMENT] * count)
        self.indices = NarrowIndices(self.builder, self.value, self.spec.index_bits)
        self.stored = {value: self._on_device(buffer) for value, buffer in self.stored.items()}
        self.outputs = {value: self._on_device(buffer) for value, buffer in self.outputs.items()}
        self.group, self.thread, self.threads = ZERO, ZERO, 0

    @contextmanager
    def launch(self, groups: int, threads: int) -> Iterator[Expr]:
        builder, self.threads = self.builder, threads
        assert self.gpu.threads > 1 or threads == 1, "a team of one thread cannot run this kernel"
        columns, rows = self.gpu.grid(groups)
        kind = builder.type(INDEX)
        sizes = [
            builder.op("arith.constant", [], [kind], {"value": ir.IntegerAttr.get(kind, size)}).result
            for size in (columns, rows, 1, threads, 1, 1)
        ]
        segments = builder.attribute("array<i32: 0, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0>")
        self._launch = builder.op("gpu.launch", sizes, [], {"operandSegmentSizes": segments}, 1)
        with builder.isolated(builder.block(self._launch, 0, [kind] * _LAUNCH_ARGUMENTS)):
            column, row, thread = (
                self.indices.bind(Value(builder, builder.entry.arguments[number], INDEX), 0, size - 1)
                for number, size in ((0, columns), (1, rows), (3, threads))
            )
            with self.within(row * columns + column, groups) as self.group:
                self.thread = thread
                yield self.group
            builder.op("gpu.terminator")
        self.threads = 0

    # Guards

    @contextmanager
    def within(self, position: Expr, size: int) -> Iterator[Expr]:
        """Only the threads whose `position` is in `range(size)` go on. They get it back with those bounds."""
        inside = below(position, size)
        if inside.always:
            yield position
        else:
            with self.builder.when(self.indices.holds([inside])):
                yield self._bounded(position, size)

    def update_within(
        self, position: Expr, size: int, values: list[Value], update: Callable[[Expr], Sequence[Value]]
    ) -> list[Value]:
        """What `update` gives where `position` is in `range(size)`, and `values` elsewhere."""
        inside = below(position, size)
        if inside.always:
            return [new.splat(old.lanes) for new, old in zip(update(position), values, strict=True)]
        condition = self.indices.holds([inside])
        return self.builder.branch(condition, values, lambda: update(self._bounded(position, size)), lambda: values)

    def _bounded(self, position: Expr, size: int) -> Expr:
        low = min(max(position.low, 0), size - 1)
        return self.indices.bind(self.indices.value(position), low, max(low, min(position.high, size - 1)))

    # Memory

    def workgroup(self, dtype: DType, *dims: int) -> DeviceBuffer:
        """An array that the threads of a group share. It starts out holding anything."""
        if self.gpu.threads == 1:
            return self.private(dtype, *dims)
        shape, builder = Shape(dtype, dims), self.builder
        raw = builder.entry.add_argument(self._memref(shape, "workgroup"), builder.location)
        count = len(builder.entry.arguments) - _LAUNCH_ARGUMENTS
        self._launch.attributes["workgroup_attributions"] = builder.attribute(f"{count} : i64")
        return DeviceBuffer(self.indices, DeviceMemory(builder, raw, dtype, shape.size), shape)

    def private(self, dtype: DType, *dims: int) -> DeviceBuffer:
        """An array of one thread's own. If every index into it is a constant, it ends up in registers."""
        shape, builder = Shape(dtype, dims), self.builder
        attributes = {"operandSegmentSizes": builder.attribute("array<i32: 0, 0>")}
        at = ir.InsertionPoint.at_block_begin(builder.entry)
        op = ir.Operation.create("memref.alloca", [self._memref(shape, "private")], [], attributes, ip=at)
        return DeviceBuffer(self.indices, DeviceMemory(builder, op.result, dtype, shape.size, dtype.bytes), shape)

    def as_integers(self, buffer: Buffer) -> ir.Value:
        """Retype an argument that is not yet used as integers, since only those can be compared and swapped."""
        memory, builder = buffer.memory, self.builder
        memory.raw.set_type(memref_type(dtypes.unsigned(8 * memory.dtype.bytes), memory.size))
        signature = ir.FunctionType.get([argument.type for argument in builder.arguments], [])
        builder.function.attributes["function_type"] = ir.TypeAttr.get(signature)
        return memory.raw

    def _memref(self, shape: Shape, space: str) -> ir.MemRefType:
        element = memref_type(shape.dtype, shape.size).element_type
        return ir.MemRefType.get(
            [shape.size], element, memory_space=self.builder.attribute(f"#gpu.address_space<{space}>")
        )

    def _on_device(self, buffer: Buffer, widest: int = ALIGNMENT) -> DeviceBuffer:
        memory = buffer.memory
        own = DeviceMemory(self.builder, memory.raw, memory.dtype, memory.size, widest)
        return DeviceBuffer(self.indices, own, buffer.shape)

    def table(self, op: Instruction) -> Buffer:
        return self._on_device(super().table(op), op.dtype.bytes)

    # Meeting other threads. Every thread of the group, or of the subgroup, must get here.

    def barrier(self) -> None:
        if self.gpu.threads > 1:
            self.builder.op("gpu.barrier")

    def exchange(self, value: Value, distance: int) -> Value:
        """`value` as it is in the thread whose number is this one's xor `distance`, within a subgroup."""
        builder, dtype = self.builder, value.dtype
        if value.lanes > 1:
            return Value.join([self.exchange(value.lane(k), distance) for k in range(value.lanes)])
        if dtype is PRED:
            return self.exchange(value.to(U32), distance).ne(0)
        bits = as_unsigned(value)
        if dtype.bytes == 8:
            low, high = (self.exchange(half.to(U32), distance).to(U64) for half in (bits, bits >> 32))
            return (high << 32 | low).bitcast(dtype)
        operands = [bits.to(U32), builder.constant(distance, S32), builder.constant(self.gpu.subgroup, S32)]
        results, mode = [builder.type(U32), builder.type(PRED)], builder.attribute("#gpu<shuffle_mode xor>")
        op = builder.op("gpu.shuffle", [operand.raw for operand in operands], results, {"mode": mode})
        return Value(builder, op.results[0], U32).to(bits.dtype).bitcast(dtype)

    def is_upper(self, distance: int) -> Value:
        """Whether this thread has the greater number of a pair that `exchange` joins."""
        return (self.indices.value(self.thread).to(S32) & distance).ne(0)
