"""What an emitter writes a kernel with: its buffers, its loops, and values at symbolic indices."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace

from mlir import ir

from emitters.ir.plan import KernelArgument, KernelDefinition, KernelPlan, KernelSpec
from emitters.ir.target import Config, Variant
from emitters.values.buffer import Buffer
from emitters.values.builder import INDEX, Builder, Value, marks
from emitters.values.builder.memory import Memory, memref_type
from emitters.values.evaluator import Evaluator, location_of
from hlo.ir import Instruction
from hlo.shape import Shape
from indexing.analysis import index_bits
from indexing.expr import Expr, constant


class KernelBuilder(Evaluator):
    """One kernel function. `stored` starts with the inputs and the arena's arrays, and `outputs` has the outputs."""

    def __init__(self, plan: KernelPlan, name: str, config: Config, alignments: Sequence[int] | None = None) -> None:
        fusion = plan.fusion
        fresh = [output for number, output in enumerate(fusion.outputs) if number not in plan.aliases]
        shapes = [*map(fusion.stored_shape, (*fusion.inputs, *fresh)), *plan.temporaries]
        written = {*plan.aliases.values(), *range(len(fusion.inputs), len(shapes))}
        alignments = alignments or [shape.dtype.bytes for shape in shapes]
        arguments = tuple(KernelArgument(s, alignments[n], n in written) for n, s in enumerate(shapes))
        self.config, self.spec = config, KernelSpec(name, arguments, plan.work, index_bits(fusion.instructions))

        module = ir.Module.create(ir.Location.unknown())
        module.operation.attributes["sym_name"] = ir.StringAttr.get(name)
        builder = Builder(module, name, [memref_type(s.dtype, s.size) for s in shapes], config)
        if config.located:
            builder.location = builder.function.location = location_of(plan.hero)
        super().__init__(builder, self.spec.index_bits)
        self.builder.function.attributes["arg_attrs"] = ir.ArrayAttr.get(list(map(self._promises, arguments)))

        # A step of a search takes positions, and gives new ones.
        given = shapes[: len(fusion.inputs)]
        searches = any(new.dtype.is_integer and new.dims and new.shape in given for new in fusion.outputs)
        memories = [Memory(builder, raw, s.dtype, s.size) for raw, s in zip(builder.arguments, shapes, strict=True)]
        buffers = [
            Buffer(self.indices, memory, shapes[n], read_only=n not in written, searched=searches)
            for n, memory in enumerate(memories)
        ]
        self.stored.update(zip(fusion.inputs, buffers, strict=False))
        self.outputs = dict(zip(fresh, buffers[len(fusion.inputs) :], strict=False))
        for number, source in plan.aliases.items():
            output = fusion.outputs[number]
            self.outputs[output] = Buffer(self.indices, buffers[source].memory, fusion.stored_shape(output))
        self.stored.update(
            zip((node.array for node in plan.in_arena), buffers[len(fusion.inputs) + len(fresh) :], strict=True)
        )

    def scratch(self, shape: Shape) -> Buffer:
        """An array on this thread's stack. Ask for it outside any loop but the one over work groups."""
        return Buffer(self.indices, Memory.on_stack(self.builder, shape.dtype, shape.size), shape)

    @contextmanager
    def subroutine(
        self, name: str, arrays: Mapping[Instruction, Buffer], given: Expr
    ) -> Iterator[tuple[KernelBuilder, Expr]]:
        """Call a new function, and build it: it has `arrays` as its stored values, and sees the value of `given`."""
        buffers = list(arrays.values())
        operands = [*(buffer.memory.raw for buffer in buffers), self.indices.value(given).raw]
        symbol = f"{self.spec.name}.{name}"
        self.builder.op("func.call", operands, [], {"callee": ir.FlatSymbolRefAttr.get(symbol)})
        builder = Builder(self.builder.module, symbol, [operand.type for operand in operands], self.config)
        builder.function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        inner = copy.copy(self)
        Evaluator.__init__(inner, builder, self.spec.index_bits)
        own = [
            replace(buffer, indices=inner.indices, memory=replace(buffer.memory, builder=builder, raw=raw))
            for buffer, raw in zip(buffers, builder.arguments, strict=False)
        ]
        inner.stored.update(zip(arrays, own, strict=True))
        inner.outputs = {}
        yield inner, inner.indices.bind(Value(builder, builder.arguments[-1], INDEX), given.low, given.high)
        builder.finish()

    @contextmanager
    def work_groups(self, count: int, cycles: float, uneven: bool = False) -> Iterator[Expr]:
        """A loop whose iterations, of about `cycles` each, may run on different threads.

        It stands directly in the function, and its body sees no value or scratch from before it.
        """
        builder = self.builder
        outer, builder.memo = builder.memo, {}
        if count == 1:
            yield constant(0)
        else:
            attributes = {marks.WORK_GROUPS: builder.attribute(f"{max(1, int(cycles))} : i64")}
            if self.config.variant < Variant.THREADS:  # a tuning record may keep one kernel on one thread
                attributes[marks.WORK_GROUPS] = builder.attribute("0 : i64")
            if uneven:
                attributes[marks.UNEVEN] = ir.UnitAttr.get()
            with builder.loop(0, count, 1, attributes) as group:
                yield self.indices.bind(group, 0, count - 1)
        builder.memo = outer

    @contextmanager
    def loop(self, start: Expr | int, stop: Expr | int, within: range | None = None, unroll: int = 1) -> Iterator[Expr]:
        """A loop by steps of one, limited to `within` if that is given. A single certain step needs no loop."""
        first, last, bounds = self._bounds(start, stop, within)
        if bounds is None:
            yield constant(first)
        else:
            hints = self._marks(start, stop, within) | (marks.unrolled_by(unroll) if unroll > 1 else {})
            with self.builder.loop(*bounds, 1, hints) as counter:
                yield self.indices.bind(counter, first, last)

    def fold(
        self,
        start: Expr | int,
        stop: Expr | int,
        initial: Sequence[Value],
        body: Callable[[Expr, list[Value]], Sequence[Value]],
        within: range | None = None,
    ) -> list[Value]:
        """Like `loop`, with carried values. `initial` must already have all its lanes."""
        first, last, bounds = self._bounds(start, stop, within)
        if bounds is None:
            results = body(constant(first), list(initial))
            return [result.splat(model.lanes) for result, model in zip(results, initial, strict=True)]
        hints = self._marks(start, stop, within)
        return self.builder.fold(*bounds, 1, initial, lambda k, vs: body(self.indices.bind(k, first, last), vs), hints)

    def finish(self) -> KernelDefinition:
        self.builder.finish()
        return KernelDefinition(self.spec, self.builder.module)

    def _bounds(
        self, start: Expr | int, stop: Expr | int, within: range | None
    ) -> tuple[int, int, tuple[Value, Value] | None]:
        start, stop = constant(0) + start, constant(0) + stop
        if within is not None:
            start = self.indices.clamped(start, within.start, max(start.high, within.start))
            stop = self.indices.clamped(stop, min(stop.low, within.stop), within.stop)
        if start.is_constant and stop is start + 1:
            return start.low, start.low, None
        return start.low, max(start.low, stop.high - 1), (self.indices.value(start), self.indices.value(stop))

    def _marks(self, start: Expr | int, stop: Expr | int, within: range | None) -> dict[str, ir.Attribute]:
        start, stop = constant(0) + start, constant(0) + stop
        if start.is_constant and stop.is_constant:
            return {}
        trips = (stop - start).high
        if within is not None:  # a loop over an edge usually makes no iteration at all
            trips = min(trips, len(within)) if 2 * len(within) >= stop.high - start.low else 0
        return {marks.TRIPS: self.builder.attribute(f"{trips} : i64")}

    def _promises(self, argument: KernelArgument) -> ir.Attribute:
        # `noalias` holds for inputs that overlap too, because it speaks only of memory that is written.
        promises = ["llvm.noalias", f"llvm.align = {argument.alignment} : i64"]
        if argument.shape.bytes:
            promises.append(f"llvm.dereferenceable = {argument.shape.bytes} : i64")
        return self.builder.attribute("{" + ", ".join(promises) + "}")
