"""jaxlib's StableHLO passes, for the features that the importer leaves to them. They only ever see copies."""

from __future__ import annotations

import functools
import io
from collections.abc import Sequence

from jaxlib import _jax
from jaxlib.mlir import ir, passmanager
from jaxlib.mlir.dialects import func, stablehlo

from hlo.errors import FusionError, UnsupportedError
from hlo.read.attributes import mlir_type_text
from hlo.read.errors import DynamicShapeError
from hlo.read.isolation import in_process, isolated
from hlo.shape import Shape


@functools.cache
def _register_passes() -> None:
    stablehlo.register_stablehlo_passes()


def run_passes(module: ir.Operation, pipeline: str) -> None:
    _register_passes()
    try:
        passmanager.PassManager.parse(f"builtin.module({pipeline})", module.context).run(module)
    except ir.MLIRError as error:
        raise FusionError("; ".join(each.message for each in error.error_diagnostics) or str(error)) from None


def load_quant_dialect(context: ir.Context) -> None:
    """The bindings cannot register this dialect, but a pass that depends on it loads it."""
    empty = ir.Module.create(ir.Location.unknown(context))
    run_passes(empty.operation, "vhlo-legalize-to-stablehlo")


def isolate(operation: ir.Operation) -> tuple[ir.Module, str]:
    """A module whose one function is a copy of the op, and its text."""
    module = ir.Module.create()
    kinds = [value.type for value in operation.operands], [value.type for value in operation.results]
    function = func.FuncOp("main", kinds, ip=ir.InsertionPoint(module.body))
    block = function.add_entry_block()
    with ir.InsertionPoint(block):
        copy = operation.clone()
        for index, argument in enumerate(block.arguments):
            copy.operands[index] = argument
        func.ReturnOp(list(copy.results))
    try:
        module.operation.verify()
    except ir.MLIRError:
        raise UnsupportedError("its region uses values from outside") from None
    return module, str(module)


def legalize(module: ir.Module, kind: str) -> ir.Region:
    """The body of an isolated op's function, restated in plain StableHLO."""
    step = "chlo-legalize-to-stablehlo" if kind.startswith("chlo.") else "stablehlo-legalize-deprecated-ops"
    try:
        run_passes(module.operation, f"func.func({step},shape-legalize-to-stablehlo)")
    except FusionError as error:
        raise UnsupportedError(str(error)) from None
    body = module.body.operations[0].regions[0]
    if any(view.operation.name == kind for view in body.blocks[0].operations):
        raise UnsupportedError("this op is not supported")
    return body


def specialise(module: ir.Operation, function: str, shapes: Sequence[Shape] | None, from_jax: bool) -> ir.Operation:
    """A copy of the module without dynamic shapes."""
    module = module.clone(ip=False).operation
    declared = list(ir.SymbolTable(module)[function].type.inputs)
    arrays = [each for each in declared if isinstance(each, ir.ShapedType)]
    is_polymorphic = not all(each.has_static_shape for each in arrays)
    if is_polymorphic:
        if shapes is None:
            signature = ", ".join(map(str, declared))
            raise DynamicShapeError(f"the module takes ({signature}): its shapes depend on the arguments")
        _check_arguments(arrays, shapes)
        given = iter(shapes)
        types = [mlir_type_text(next(given)) if isinstance(each, ir.ShapedType) else str(each) for each in declared]
        run_passes(module, f"stablehlo-refine-arguments{{types='{','.join(types)}'}}")
    code = bytecode(module)
    refine = functools.partial(_refine, code)
    try:
        problem = "the module's shapes cannot be made static"
        return ir.Module.parse(
            in_process(refine, problem) if from_jax else isolated(refine, problem, len(code))
        ).operation
    except FusionError as error:
        # With static arguments the module is not at fault: its shapes depend on its data.
        raise (error if is_polymorphic else UnsupportedError(str(error))) from None


def _refine(code: bytes) -> bytes:
    return _jax.mlir.refine_polymorphic_shapes(
        code, enable_shape_assertions=True, validate_static_shapes=True, enable_shardy=True
    )


def _check_arguments(declared: Sequence[ir.ShapedType], shapes: Sequence[Shape]) -> None:
    if len(declared) != len(shapes):
        raise FusionError(f"the module takes {len(declared)} arguments, but {len(shapes)} were given")
    for number, (expected, shape) in enumerate(zip(declared, shapes, strict=True)):
        fits = expected.element_type == ir.Type.parse(mlir_type_text(shape)).element_type
        if fits and expected.has_rank:
            fits = expected.rank == shape.rank and all(
                size < 0 or size == given for size, given in zip(expected.shape, shape.dims, strict=True)
            )
        if not fits:
            raise FusionError(f"argument {number} is {shape}, but the module takes {expected}")


def bytecode(module: ir.Operation) -> bytes:
    stream = io.BytesIO()
    module.write_bytecode(stream)
    return stream.getvalue()
