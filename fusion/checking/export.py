"""Restating a computation in StableHLO, so that XLA can run any part of a module, or print it as HLO."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxlib import _hlo, _jax
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from emitters.heroes.nanokernel import attention
from fusion.checking.rewrites import in_opcodes_of_xla
from hlo import dtypes, ops
from hlo.errors import UnsupportedError
from hlo.ir import Computation, Instruction, Module
from hlo.passes.inline import inline
from hlo.passes.layouts import normalize_layouts
from hlo.provenance import Source
from hlo.read.attributes import mlir_type_text
from hlo.read.parsing import new_context
from hlo.shape import Shape

_RENAMED = {
    "clz": "count_leading_zeros", "exp": "exponential", "expm1": "exponential_minus_one", "log1p": "log_plus_one",
    "sin": "sine", "cos": "cosine", "broadcast": "broadcast_in_dim", "dot": "dot_general",
    "cumulative": "reduce_window",
}  # fmt: skip
_CHLO = ("asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv", "lgamma",
         "digamma", "next_after", "mulhi", "top_k")  # fmt: skip
_ATTRIBUTE_NAMES = {
    "broadcast": {"dimensions": "broadcast_dimensions"},
    "iota": {"dimension": "iota_dimension"},
    "pad": {"low": "edge_padding_low", "high": "edge_padding_high", "interior": "interior_padding"},
    "slice": {"starts": "start_indices", "limits": "limit_indices"},
}
_LOOP = "#mhlo<fusion_kind kLoop>"
_TYPED_CALLS = 4  # the version of the API for custom calls
_ENUMS = {"fft_type": stablehlo.FftTypeAttr, "transpose_a": stablehlo.TransposeAttr}


def to_stablehlo(computation: Computation) -> str:
    """A module for XLA to run, whose `main` is the computation on row-major arrays, without its fusions."""
    return _module(computation, "", as_written=False)


def to_hlo(module: Module, large_constants: bool = True) -> str:
    """HLO text that XLA's parser and ours read. It keeps fusions, foreign calls, layers and lines, but no layouts."""
    try:
        code = _jax.mlir.mlir_module_to_xla_computation(_module(module.entry, module.name, as_written=True))
    except RuntimeError as error:
        raise UnsupportedError(f"HLO cannot state {module.name}: {str(error)[:300]}") from None
    options = _hlo.HloPrintOptions()
    options.print_large_constants = large_constants
    return code.as_hlo_module().to_string(options).rstrip() + "\n"


def _module(computation: Computation, name: str, as_written: bool) -> str:
    computation = in_opcodes_of_xla(normalize_layouts(inline(computation)))
    with new_context() as context, ir.Location.unknown():
        context.load_all_available_dialects()
        module = ir.Module.create()
        if name:
            module.operation.attributes["sym_name"] = ir.StringAttr.get(name)
        types = [[_type(value.shape) for value in group] for group in (computation.parameters, computation.roots)]
        attributes = {
            "sym_name": ir.StringAttr.get("main"),
            "function_type": ir.TypeAttr.get(ir.FunctionType.get(*types)),
        }
        main = ir.Operation.create("func.func", [], [], attributes, regions=1, ip=ir.InsertionPoint(module.body))
        _fill(main.regions[0], computation, as_written, terminator="func.return")
        try:
            module.operation.verify()
        except ir.MLIRError as error:
            raise UnsupportedError(f"StableHLO cannot state {computation.name}: {str(error)[:300]}") from None
        return module.operation.get_asm(enable_debug_info=as_written)


def _type(shape: Shape) -> Any:
    return ir.Type.parse(mlir_type_text(shape))


def _fill(
    region: Any,
    computation: Computation,
    as_written: bool,
    captured: Sequence[Any] | None = None,
    terminator: str = "stablehlo.return",
) -> None:
    """The parameters are the block's arguments, unless they are `captured` from outside."""
    parameters = computation.parameters if captured is None else ()
    block = region.blocks.append(*[_type(p.shape) for p in parameters], arg_locs=[_location(p) for p in parameters])
    with ir.InsertionPoint(block):
        ir.Operation.create(
            terminator, [], _body(computation, list(block.arguments) if captured is None else captured, as_written)
        )


def _body(computation: Computation, arguments: Sequence[Any], as_written: bool) -> list[Any]:
    values: dict[Instruction, list[Any]] = {p: [a] for p, a in zip(computation.parameters, arguments, strict=True)}
    for instruction in computation.instructions[len(arguments) :]:
        if instruction.opcode == "get_tuple_element":
            values[instruction] = [values[instruction.operands[0]][instruction["index"]]]
        else:
            with _location(instruction) if as_written else ir.Location.current:
                values[instruction] = _operation(instruction, [values[x][0] for x in instruction.operands], as_written)
    return [values[root][0] for root in computation.roots]


def _location(instruction: Instruction) -> Any:
    source = instruction.source or Source()
    frame = ir.Location.name(instruction.name, ir.Location.file(source.file, source.line, 0)) if source.file else None
    return ir.Location.name(f"{source.scope}/{instruction.name}".lstrip("/"), frame)


def _operation(instruction: Instruction, operands: list[Any], as_written: bool) -> list[Any]:
    opcode, types = instruction.opcode, [_type(shape) for shape in instruction.shapes]
    if as_written and opcode == "custom_call":
        return _custom_call(instruction, operands, types)
    if as_written and opcode == "fusion":
        fusion = ir.Operation.create(
            "mhlo.fusion", types, operands, {"fusion_kind": ir.Attribute.parse(_LOOP)}, regions=1
        )
        _fill(fusion.regions[0], instruction["body"], as_written, terminator="mhlo.return")
        return list(fusion.results)
    if as_written and opcode == "draw":
        ends = [_constant(ops.constant(end, dtypes.U64)) for end in dtypes.U64.integer_range]
        scalar, uniform = _constant(ops.constant(np.zeros(0, np.int64))), stablehlo.RngDistributionAttr.get("UNIFORM")
        return list(ir.Operation.create("stablehlo.rng", types, [*ends, scalar], {"rng_distribution": uniform}).results)
    if as_written and opcode == "fma":
        return [stablehlo.add(stablehlo.multiply(*operands[:2]), operands[2])]
    if as_written and opcode == "top_k":
        attributes = {name: _attribute(name, value) for name, value in instruction.attributes.items()}
        return list(ir.Operation.create("mhlo.topk", types, operands, attributes).results)
    if opcode in ("custom_call", "draw", "csr_dot", "syevj", "gesvj", "geqrf", "orgqr") or (
        opcode == "top_k" and not instruction["largest"]
    ):
        raise UnsupportedError("it cannot be restated for XLA", instruction)
    if opcode == "copy" or (opcode == "dynamic_slice" and not instruction.dims):  # StableHLO cannot parse the latter
        return operands
    if opcode in ("fusion", "attention_gradient"):
        return _body(instruction["body"], operands, as_written)
    if opcode == "attention":
        return _body(attention.expanded(instruction), operands, as_written)
    if opcode == "constant":
        return [_constant(instruction)]
    if opcode == "fma":  # not every jaxlib has it, and in f64 the product of narrower floats is exact
        wide = _type(instruction.shape.with_dtype(dtypes.F64))
        a, b, c = (stablehlo.convert(wide, operand) for operand in operands)
        return [stablehlo.convert(types[0], stablehlo.add(stablehlo.multiply(a, b), c))]
    name = f"chlo.{opcode}" if opcode in _CHLO else f"stablehlo.{_RENAMED.get(opcode, opcode)}"
    captured, operands = (operands[1:], operands[:1]) if opcode == "case" else (None, operands)
    order = {"while": ("condition", "body"), "select_and_scatter": ("select", "scatter")}.get(opcode)
    regions = [instruction[region] for region in order] if order else list(instruction.computations())
    op = ir.Operation.create(name, types, operands, _attributes(instruction), regions=len(regions))
    for region, computation in zip(op.regions, regions, strict=True):
        _fill(region, computation, as_written, captured)
    return list(op.results)


def _custom_call(instruction: Instruction, operands: list[Any], types: list[Any]) -> list[Any]:
    """The importer keeps no types for a typed call's attributes. JAX's calls of LAPACK have only letters."""
    config, target = dict(instruction["config"]), instruction["target"]
    attributes = {"call_target_name": ir.StringAttr.get(target)}
    attributes["has_side_effect"] = ir.BoolAttr.get(instruction["has_side_effect"])
    for name in ("operand_layouts", "result_layouts"):
        if name in config:
            layouts = (f"dense<{list(each) or ''}> : tensor<{len(each)}xindex>" for each in config.pop(name))
            attributes[name] = ir.Attribute.parse(f"[{', '.join(layouts)}]")
    if isinstance(text := config.get("backend_config"), str | bytes):
        attributes["backend_config"] = ir.StringAttr.get(text)
    elif target.endswith("_ffi") or config.keys() - {"refusal", "called_computations"}:
        letter = ir.IntegerType.get_unsigned(8) if target.startswith("lapack_") else ir.IntegerType.get_signless(64)
        plain = {name: _typed(value, letter) for name, value in config.items() if name != "called_computations"}
        attributes["backend_config"] = ir.DictAttr.get(plain)
        attributes["api_version"] = ir.IntegerAttr.get(ir.IntegerType.get_signless(32), _TYPED_CALLS)
    return list(ir.Operation.create("stablehlo.custom_call", types, operands, attributes).results)


def _typed(value: Any, integer: Any) -> Any:
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.Attribute.parse(f"{value} : {integer}")
    return ir.FloatAttr.get_f64(value) if isinstance(value, float) else ir.StringAttr.get(str(value))


def _constant(instruction: Instruction) -> Any:
    array, shape = instruction["value"].array, instruction.shape
    if shape.dtype.bits < 8:  # MLIR's versions differ in how they store these
        shape = shape.with_dtype(dtypes.F32)
        array = array.astype(np.float32)
    value = ir.DenseElementsAttr.get(np.frombuffer(array.tobytes(), np.uint8), type=_type(shape))
    constant = stablehlo.constant(value)
    return constant if shape is instruction.shape else stablehlo.convert(_type(instruction.shape), constant)


def _attributes(instruction: Instruction) -> dict[str, Any]:
    opcode, given = instruction.opcode, dict(instruction.attributes)

    def take(names: str) -> list[Any]:
        return [list(value) if isinstance(value, tuple) else value for value in map(given.pop, names.split())]

    built: dict[str, Any] = {}
    if opcode == "compare":
        direction, total_order = take("direction total_order")
        built["comparison_direction"] = stablehlo.ComparisonDirectionAttr.get(direction)
        if total_order:
            built["compare_type"] = stablehlo.ComparisonTypeAttr.get("TOTALORDER")
    elif opcode == "dot":
        numbers = take("lhs_batch rhs_batch lhs_contracting rhs_contracting")
        built["dot_dimension_numbers"] = stablehlo.DotDimensionNumbers.get(*numbers)
    elif opcode == "gather":
        numbers = take("offset_dims collapsed_slice_dims operand_batching_dims start_indices_batching_dims")
        built["dimension_numbers"] = stablehlo.GatherDimensionNumbers.get(
            *numbers, *take("start_index_map index_vector_dim")
        )
    elif opcode == "scatter":
        numbers = take("update_window_dims inserted_window_dims input_batching_dims scatter_indices_batching_dims")
        built["scatter_dimension_numbers"] = stablehlo.ScatterDimensionNumbers.get(
            *numbers, *take("scatter_dims_to_operand_dims index_vector_dim")
        )
    elif opcode == "convolution":
        lhs, rhs, out = take("lhs_dims rhs_dims out_dims")
        numbers = [lhs[0], lhs[1], lhs[2:], rhs[1], rhs[0], rhs[2:], out[0], out[1], out[2:]]
        built["dimension_numbers"] = stablehlo.ConvDimensionNumbers.get(*numbers)
        built["window_reversal"] = ir.DenseBoolArrayAttr.get(*take("window_reversal"))
    elif opcode == "cumulative":
        dimension, reverse = take("dimension reverse")
        window = [size if number == dimension else 1 for number, size in enumerate(instruction.dims)]
        given |= {"window_dimensions": window, "padding": [(0, n - 1) if reverse else (n - 1, 0) for n in window]}
    elif opcode == "dynamic_slice":
        given["slice_sizes"] = instruction.dims
    elif opcode == "sort":
        given["is_stable"] = True
    elif opcode == "top_k":
        take("largest")
    renamed = _ATTRIBUTE_NAMES.get(opcode, {})
    for name, value in given.items():
        if name != "branches" and not isinstance(value, Computation):
            built[renamed.get(name, name)] = _attribute(name, value)
    return built


def _attribute(name: str, value: Any) -> Any:
    if name in _ENUMS:
        return _ENUMS[name].get(value)
    if name == "padding":
        return ir.DenseIntElementsAttr.get(np.array(value, np.int64).reshape(-1, 2))
    if isinstance(value, bool):
        return ir.BoolAttr.get(value)
    if isinstance(value, int):
        return ir.IntegerAttr.get(ir.IntegerType.get_signless(32 if name.endswith("_bits") else 64), value)
    return ir.DenseI64ArrayAttr.get(list(value))
