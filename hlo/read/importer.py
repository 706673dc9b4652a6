"""The importer: from a parsed StableHLO module to a `Module`."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from jaxlib.mlir import ir

from hlo import ops
from hlo.errors import FusionError, UnsupportedError
from hlo.ir import Computation, Instruction, Module
from hlo.provenance import Source
from hlo.read import chlo, custom_calls, lowering, operations, quantised_ops, regions
from hlo.read.attributes import Decoder, flatten, unflatten
from hlo.read.constants import Constants
from hlo.read.errors import DynamicShapeError, NeedsLoweringError
from hlo.read.limits import MAX_REGION_DEPTH
from hlo.read.locations import hlo_name
from hlo.read.opaque import why_it_cannot_run
from hlo.read.scope import Handler, Op, RegionScope, Value
from hlo.shape import Shape

Foreign = Callable[[ir.Operation], Hashable | None]

_HANDLERS: dict[str, Handler] = operations.HANDLERS | regions.HANDLERS | chlo.HANDLERS | custom_calls.HANDLERS
_TERMINATORS = frozenset(("func.return", "stablehlo.return", "mhlo.return", "sdy.return"))
_HOLDERS_OF_KERNELS = ("func.func", "stablehlo.while", "stablehlo.case", "stablehlo.if", "mhlo.fusion")
_MAX_NESTED_IMPORTS = 16  # past this many open regions a callee is imported first, from the top of the stack


def import_stablehlo(
    module: Any,
    function: str = "main",
    foreign: Foreign | None = None,
    *,
    argument_shapes: Sequence[Shape] | None = None,
    filename: str = "<input>",
    lines: Mapping[str, int] | None = None,
    allow_elided: bool = False,
    opaque: bool = False,
    from_jax: bool = True,
) -> Module:
    """Import one function of a verified jaxlib MLIR module, or of its op. The module is left unchanged.

    `foreign` is asked about each custom call that is not plain maths, and each op that cannot be imported. If it gives
    a key, the op becomes a `custom_call` with ("site", key) in its config. `argument_shapes` specialises a module with
    dynamic shapes. `lines` says where in `filename` the ops of those names are, for ops with no source of their own.
    With `opaque`, an op that cannot be imported becomes a `custom_call` with ("refusal", reason) in its config.
    A module that is `from_jax` was made in this process, and jaxlib is trusted with it: reading it never forks.
    """
    operation = module.operation
    with operation.context, ir.Location.unknown():

        def importer(root: ir.Operation, at_bounds: bool = False) -> Importer:
            return Importer(root, foreign, Decoder(filename, lines, at_bounds), allow_elided, opaque)

        first = importer(operation)
        function = first.entry_name(function)
        with suppress(NeedsLoweringError):
            return first.module(function)
        refusal: FusionError = UnsupportedError("the module has dynamic shapes that cannot be removed")
        try:
            with suppress(NeedsLoweringError):
                return importer(lowering.specialise(operation, function, argument_shapes, from_jax)).module(function)
        except (UnsupportedError, DynamicShapeError) as error:
            refusal = error
        # Arguments at their bounds meet no op that would refuse to run, so those are only for looking at.
        if opaque and (allow_elided or not isinstance(refusal, DynamicShapeError)):
            with suppress(NeedsLoweringError):
                bounded = importer(operation, at_bounds=True)
                imported = bounded.module(function)
                if bounded.opaque_ops or allow_elided:
                    return imported
        raise refusal


class _CalleeFirstError(Exception):
    """Raised to import a callee first, so that a long chain of calls does not overflow Python's stack."""


class Importer:
    def __init__(
        self, module: ir.Operation, foreign: Foreign | None, decoder: Decoder, allow_elided: bool, opaque: bool
    ) -> None:
        self.opaque, self.opaque_ops = opaque, 0
        self.operation = module
        self.foreign = foreign
        self.constants = Constants(allow_elided)
        self.decoder = decoder
        self.legalized: dict[str, Computation] = {}
        self._definitions = {
            op.attributes["sym_name"].value: op
            for op in (view.operation for view in module.regions[0].blocks[0].operations)
            if op.name == "func.func"
        }
        self._functions: dict[str, Computation] = {}
        self._open: list[str] = []
        self._depth = 0
        # Only modules that came from HLO state layouts, and looking for one on every op is not free.
        self._has_layouts = "mhlo.cross_program_prefetches" in module.attributes

    def entry_name(self, wanted: str) -> str:
        """A module's only function is its main one, whatever it is called."""
        return next(iter(self._definitions)) if wanted == "main" and len(self._definitions) == 1 else wanted

    def module(self, function: str) -> Module:
        pending = [function]
        while pending:
            self._open, self._depth = pending[:-1], 0
            try:
                self.function(pending[-1])
                pending.pop()
            except _CalleeFirstError as callee:
                pending += [*self._open[len(pending) :], callee.args[0]]
        attributes = self.operation.attributes
        name = hlo_name(attributes["sym_name"].value) if "sym_name" in attributes else ""
        return Module(name or "module", self._functions[function])

    def function(self, name: str) -> Computation:
        if name in self._functions:
            return self._functions[name]
        if name not in self._definitions:
            raise FusionError(f"{self.decoder.filename}: the module has no function named {name}")
        if name in self._open:
            raise UnsupportedError(f"the function {name} is recursive")
        body = self._definitions[name].regions[0]
        if not len(body.blocks):
            raise FusionError(f"the function {name} is declared but has no body")
        if self._depth > _MAX_NESTED_IMPORTS:
            raise _CalleeFirstError(name)
        layouts = self._entry_layouts() if name == "main" else ()
        self._open.append(name)
        scope = self.region(body, RegionScope(None, []), layouts)
        self._open.pop()
        self._functions[name] = scope.finish(hlo_name(name) or "function")
        return self._functions[name]

    def _entry_layouts(self) -> Sequence[Any]:
        key, attributes = "mhlo.xla_entry_computation_parameter_layouts", self.operation.attributes
        return self.decoder.attribute(attributes[key]) if key in attributes else ()

    def region(self, region: ir.Region, scope: RegionScope, layouts: Sequence[Any] = ()) -> RegionScope:
        """Import a region into `scope`. `layouts` are those of its arguments, where they are known."""
        if scope.depth > MAX_REGION_DEPTH:
            raise FusionError(f"regions are nested more than {MAX_REGION_DEPTH} deep")
        if len(region.blocks) != 1:
            raise UnsupportedError(f"a region has {len(region.blocks)} blocks, and only one is supported")
        block = region.blocks[0]
        for index, argument in enumerate(block.arguments):
            types = self.decoder.type(argument.type)
            if index < len(layouts):
                types = _with_layout(types, layouts[index])
            name = self.decoder.location(argument.location)[0]
            first = len(scope.parameters)
            scope.parameters += [ops.parameter(first + i, shape, name) for i, shape in enumerate(flatten(types))]
            scope.values[argument] = unflatten(types, iter(scope.parameters[first:]))
        self._depth += 1
        self._block(block, scope)
        self._depth -= 1
        return scope

    def _block(self, block: ir.Block, scope: RegionScope) -> None:
        values, lookup, decoder = scope.values, scope.lookup, self.decoder
        for view in block.operations:
            operation = view.operation
            kind = operation.name
            operands = [values.get(operand) or lookup(operand) for operand in list(operation.operands)]
            if kind in _TERMINATORS:
                scope.roots = flatten(operands)
                return
            name, source = decoder.location(operation.location)
            try:
                if kind in operations.DIRECT:  # most ops are, so they are spared the cost of a handler
                    (opcode, names), result = operations.DIRECT[kind], operation.result
                    attributes = names and {
                        ours: decoder.attribute(operation.attributes[n]) for ours, n in names.items()
                    }
                    shape = self._laid_out(operation, decoder.type(result.type))
                    if not decoder.quantisations:
                        values[result] = Instruction(opcode, shape, operands, attributes, name, source)
                        continue
                results = list(operation.results)
                types = [self._laid_out(operation, decoder.type(result.type)) for result in results]
                imported = self._import(Op(self, scope, operation, kind, operands, types, name, source))
            except FusionError as error:
                raise _located(error, kind, name, source) from None
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                # MLIR verifies StableHLO's own attributes, but not those inside composites and custom calls.
                raise _located(FusionError(f"it is malformed: {error!r}"), kind, name, source) from error
            if isinstance(imported, Instruction):
                values[results[0]] = imported
            else:
                values.update(zip(results, imported, strict=True))
        raise FusionError("a region does not end in a return")

    def _laid_out(self, operation: ir.Operation, shape: Any) -> Any:
        if self._has_layouts and "result_layout" in operation.attributes:
            return _with_layout(shape, self.decoder.attribute(operation.attributes["result_layout"]))
        return shape

    def _import(self, op: Op) -> Instruction | Sequence[Value]:
        handler = _HANDLERS.get(op.kind)
        mark = Instruction("constant", ()).serial if op.source else 0
        try:
            if handler is None or (self.decoder.at_bounds and _uses_a_bound(op)):
                raise UnsupportedError(why_it_cannot_run(op.kind) or "this op is not supported")
            imported = quantised_ops.import_op(op, handler) if self.decoder.quantisations else handler(op)
        except UnsupportedError as error:
            key = None if self.foreign is None or hasattr(error, "located") else self.foreign(op.operation)
            if key is not None:
                return custom_calls.foreign_op(op, key)
            if (alone := operations.without_peers(op)) is not None:
                imported = alone
            elif self.opaque and op.operation.parent.name in _HOLDERS_OF_KERNELS:
                self.opaque_ops += 1
                imported = custom_calls.opaque_op(op, str(error))
            else:
                raise
        if op.source and not (isinstance(imported, Instruction) and imported.serial == mark + 1 and imported.source):
            _inherit_source(flatten(imported), op.source, mark)
        return imported


def _uses_a_bound(op: Op) -> bool:
    """Whether the op gives an array its size at run time, or asks for that size."""
    if op.kind == "stablehlo.get_dimension_size":
        return op.operation.operands[0].type.is_dynamic_dim(op["dimension"])
    return op.kind.partition(".")[2] in ("set_dimension_size", "dynamic_reshape")


def _inherit_source(values: list[Instruction], source: Source, mark: int) -> None:
    """Give a source line to the instructions that a handler made, which are those after serial number `mark`."""
    seen = set()
    while values:
        instruction = values.pop()
        if instruction.serial > mark and instruction not in seen:
            seen.add(instruction)
            instruction.source = instruction.source or source
            values += instruction.operands


def _with_layout(shape: Any, layout: Any) -> Any:
    if isinstance(shape, Shape) and isinstance(layout, tuple) and set(layout) == set(range(shape.rank)):
        return Shape(shape.dtype, shape.dims, layout if len(layout) == shape.rank > 1 else None)
    return shape


def _located(error: FusionError, kind: str, name: str, source: Source | None) -> FusionError:
    """The error with the op that caused it, unless an op further in has already been named."""
    if hasattr(error, "located"):
        return error
    located = type(error)(f"{f'{name} ({kind})' if name else kind}{source.described() if source else ''}: {error}")
    located.located = True  # type: ignore[attr-defined]
    return located
