"""Automatically sharded modules. XLA partitions one, and we restate the result as a `shard_map` over all devices."""

from __future__ import annotations

import copy
import math
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from fusion.jax_backend import private, stablehlo
from fusion.jax_backend.regions import MANUAL
from fusion.jax_backend.replica_groups import list_groups
from fusion.jax_backend.stablehlo import attributes_of, functions, is_token, nested_ops
from hlo.errors import UnsupportedError
from hlo.read.hlo_formats import first_field

_PASS = "spmd-partitioning"
_LOCAL_MAIN, _MESH = "fusion_local_main", "fusion_mesh"


def partition(request: private.Request) -> Any:
    """A module with the same signature, whose `main` is one manual computation."""
    original = request.module
    main = functions(original)["main"]
    kind = main.attributes["function_type"].value
    if any("unreduced" in str(value) for value in attributes_of(main).values()):
        raise UnsupportedError("it is sharded automatically, and takes or gives unreduced arrays")
    local, executable = _partitioned_by_xla(request)
    parameters, results = private.tilings(executable)
    tilings = [*parameters, *results[: len(kind.results)]]  # an empty tuple of results has a sharding too
    if len(tilings) != len(kind.inputs) + len(kind.results):
        raise UnsupportedError("it is sharded automatically, and XLA does not say how")
    types = [*kind.inputs, *kind.results]
    tilings = [None if is_token(each) else tiling for tiling, each in zip(tilings, types, strict=True)]
    mesh, shardings = _on_one_mesh(original, tilings, types)

    module = stablehlo.shell_of(original)
    at = ir.InsertionPoint(module.body)
    for op in _meshes(original):
        op.clone(ip=at)
    ir.Operation.create("sdy.mesh", attributes={"sym_name": ir.StringAttr.get(_MESH), "mesh": mesh}, ip=at)
    local_main = functions(local)["main"]
    ir.SymbolTable.set_symbol_name(local_main, _LOCAL_MAIN)
    local_kind = local_main.attributes["function_type"].value
    for name in ("arg_attrs", "res_attrs"):
        if name in local_main.attributes:
            del local_main.attributes[name]
    for function in functions(local).values():
        function.clone(ip=at)

    body = stablehlo.create_function(module, attributes_of(main))
    axes = [ir.StringAttr.get(sdy.MeshAxisAttr(axis).name) for axis in sdy.MeshAttr(mesh).axes]
    attributes = {
        "in_shardings": sdy.TensorShardingPerValueAttr.get(shardings[: len(kind.inputs)]),
        "out_shardings": sdy.TensorShardingPerValueAttr.get(shardings[len(kind.inputs) :]),
        "manual_axes": sdy.ManualAxesAttr.get(axes),
    }
    with ir.InsertionPoint(body):
        manual = ir.Operation.create(MANUAL, list(kind.results), list(body.arguments), attributes, regions=1)
        ir.Operation.create("func.return", operands=list(manual.results))
    inner = manual.regions[0].blocks.append(*local_kind.inputs)
    with ir.InsertionPoint(inner):
        callee = {"callee": ir.FlatSymbolRefAttr.get(_LOCAL_MAIN)}
        call = ir.Operation.create("func.call", list(local_kind.results), list(inner.arguments), callee)
        ir.Operation.create("sdy.return", operands=list(call.results))
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise UnsupportedError(f"it is sharded automatically, in a way that no shard_map states: {error}") from None
    return module


def _partitioned_by_xla(request: private.Request) -> tuple[Any, Any]:
    """What each device runs, before XLA optimises it, and the executable that XLA went on to make."""
    options = copy.deepcopy(request.options)
    with tempfile.TemporaryDirectory(prefix="hlo-fusion-") as folder:  # a dump is the only way to see between passes
        options.env_option_overrides = [
            *options.env_option_overrides,
            ("xla_dump_to", folder),
            ("xla_dump_hlo_pass_re", _PASS),
            ("xla_dump_hlo_module_re", ".*"),
            ("xla_dump_hlo_as_proto", True),
            ("xla_dump_compress_protos", False),
            ("xla_backend_optimization_level", 0),
        ]
        executable = request.compile(request.module, options)
        dumps = list(Path(folder).glob(f"*.after_{_PASS}.*.hlo.pb"))
        if len(dumps) != 1:
            raise UnsupportedError("it is sharded automatically, and XLA does not show its partitioned form")
        proto = first_field(dumps[0].read_bytes()) or b""  # the module in an `HloProto`
    try:
        local = ir.Module.parse(private.hlo_to_stablehlo(proto))
    except (RuntimeError, ir.MLIRError) as error:
        raise UnsupportedError(
            f"it is sharded automatically, and its partitioned form is not StableHLO: {error}"
        ) from None
    for op in nested_ops(local.operation):
        if op.name == "stablehlo.custom_call" and len(op.results) == 1 and isinstance(op.result.type, ir.TupleType):
            _flatten_results(op)
    list_groups(nested_ops(local.operation), private.hlo_text(proto))
    return local, executable


def _flatten_results(call: Any) -> None:
    """HLO gives a custom call one result, a tuple. JAX and we give it several."""
    kind, users = call.result.type, [use.owner.operation for use in call.result.uses]
    if kind.num_types == 1 or any(user.name != "stablehlo.get_tuple_element" for user in users):
        return
    attributes = {
        name: value for name, value in attributes_of(call).items() if name not in ("xla_shape", "result_layout")
    }
    types = [kind.get_type(number) for number in range(kind.num_types)]
    flat = ir.Operation.create(
        call.name, types, list(call.operands), attributes, loc=call.location, ip=ir.InsertionPoint(call)
    )
    for user in users:
        user.result.replace_all_uses_with(flat.results[user.attributes["index"].value])
        user.erase()
    call.erase()


def _meshes(module: Any) -> list[Any]:
    return [view.operation for view in module.body.operations if view.operation.name == "sdy.mesh"]


def _devices(mesh: Any) -> np.ndarray:
    sizes = [sdy.MeshAxisAttr(axis).size for axis in mesh.axes]
    return np.reshape(list(mesh.device_ids) or range(math.prod(sizes)), sizes)


def _on_one_mesh(module: Any, tilings: Sequence[np.ndarray | None], types: Sequence[Any]) -> tuple[Any, list[Any]]:
    """One of the module's meshes, and on it the sharding of each argument and result."""
    count = module.operation.attributes["mhlo.num_partitions"].value
    flat = sdy.MeshAttr.get([sdy.MeshAxisAttr.get("device", count)])
    for mesh in (*(sdy.MeshAttr(op.attributes["mesh"]) for op in _meshes(module)), flat):
        axes = [sdy.MeshAxisAttr(axis) for axis in mesh.axes]
        if math.prod(axis.size for axis in axes) != count:
            continue
        devices = _devices(mesh)
        ranks = [kind.rank if isinstance(kind, ir.RankedTensorType) else 0 for kind in types]
        specs = [axes_of_dimensions(tiling, rank, devices) for tiling, rank in zip(tilings, ranks, strict=True)]
        if all(spec is not None for spec in specs):
            return mesh, [_sharding([[axes[a].name for a in group] for group in spec or ()]) for spec in specs]
    raise UnsupportedError("it is sharded automatically, over more than one mesh")


def axes_of_dimensions(tiling: np.ndarray | None, rank: int, mesh: np.ndarray) -> list[list[int]] | None:
    """For each dimension of an array, the mesh axes that split it, major first. None if no axes give this tiling.

    `tiling` has the device of each tile, and any further dimensions hold replicas. None is a replicated array.
    """
    if tiling is None:
        return [[] for _ in range(rank)]
    if tiling.size != mesh.size:
        return None
    places = np.unravel_index(np.argsort(tiling, axis=None)[mesh], tiling.shape)
    coordinates, spec = np.indices(mesh.shape), []
    for place in places[:rank]:
        steps = {axis: place.take(1, axis).flat[0] for axis, size in enumerate(mesh.shape) if size > 1}
        axes = sorted((axis for axis, step in steps.items() if step), key=lambda axis: -steps[axis])
        expected = np.zeros_like(place)
        for axis in axes:
            expected = expected * mesh.shape[axis] + coordinates[axis]
        if not np.array_equal(place, expected):
            return None
        spec.append(axes)
    return spec


def _sharding(spec: Sequence[Sequence[str]]) -> Any:
    dimensions = [sdy.DimensionShardingAttr.get([sdy.AxisRefAttr.get(name) for name in axes], True) for axes in spec]
    return sdy.TensorShardingAttr.get(ir.FlatSymbolRefAttr.get(_MESH), dimensions)
