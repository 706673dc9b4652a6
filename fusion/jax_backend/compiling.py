"""One compile under JAX: rewrite the module into calls of our programs, and hand what is left to XLA."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jaxlib.mlir import ir

from emitters.dispatch import check_names
from fusion.backends import backend_for
from fusion.jax_backend import long_calls, report, sharding, stablehlo
from fusion.jax_backend.bridge import Lease, bridge
from fusion.jax_backend.captured import UNKNOWN, Captured
from fusion.jax_backend.lifting import with_parameters_for
from fusion.jax_backend.parts import Part, new_key
from fusion.jax_backend.placement import Leftover, Placement, kind_of
from fusion.jax_backend.private import Request
from fusion.jax_backend.programs import CompiledSegment
from fusion.jax_backend.regions import Segment, Splitter
from fusion.jax_backend.stablehlo import (
    attributes_of,
    body_of,
    functions,
    is_token,
    nested_ops,
    ops_of,
    terminator,
    tokens_last,
)
from fusion.options import Options
from fusion.runtime.background import in_background
from hlo.errors import DeviceError, FusionError, UnsupportedError
from hlo.frozen import frozen
from hlo.read.lowering import run_passes

# While it partitions a module, XLA calls the user's Python for these.
_PARTITIONED_BY_CALLBACK = ("CustomSPMDPartitioning", "InspectSharding")


@frozen
class Outcome:
    """It is `reusable` if it follows from the module alone, and not from what else this process has registered."""

    executable: Any
    programs: list[CompiledSegment]
    leftovers: list[Leftover]
    reusable: bool = False
    log: str = ""


def compile_request(request: Request, options: Options, captured: Captured, is_cached: bool) -> Outcome:
    """`is_cached` says that the caller keeps a reusable outcome."""
    with request.module.context, ir.Location.unknown():
        try:
            outcome = _compile(request, options, captured, is_cached)
        except DeviceError:
            raise
        except Exception as error:  # one of our limits or faults, which must not stop a program that XLA can run
            check_names(backend_for(options.config()))
            reason = str(error) if isinstance(error, FusionError) else f"{type(error).__name__}: {error}"
            outcome = Outcome(None, [], [Leftover("the whole function", reason, foreign=False, cause=error)])
    executable = outcome.executable or request.compile_unchanged()  # first, since XLA may refuse the module too
    report.fallbacks(outcome.leftovers, options)
    log = report.summary(outcome.programs, outcome.leftovers) if options.log else ""
    return replace(outcome, executable=executable, log=log)


def _compile(request: Request, options: Options, captured: Captured, is_cached: bool) -> Outcome:
    module = request.module
    if not ops_of(body_of(functions(module)["main"])):
        return Outcome(None, [], [], reusable=True)
    if not sharding.needs_partitioning(module):
        return _place_and_compile(request, module, options, captured, is_cached)
    from fusion.jax_backend.partitioning import partition

    is_cached = is_cached and not any(kind_of(op) in _PARTITIONED_BY_CALLBACK for op in nested_ops(module.operation))
    return _place_and_compile(request, partition(request), options, captured, is_cached)


def _place_and_compile(request: Request, module: Any, options: Options, captured: Captured, is_cached: bool) -> Outcome:
    """Try again for as long as each failure teaches that more ops must stay with XLA."""
    kind, compile_and_load = Placement, _compile_both
    if options.target == "cuda":
        from fusion.jax_backend.cuda.placement import CudaPlacement as kind
        from fusion.jax_backend.cuda.programs import compile_and_load
    placement = kind(module, sharding.has_peers(module))
    while True:
        known = len(placement.leftovers)
        try:
            if rewritten := _rewrite(module, placement, request.spans_processes, captured):
                leftovers = list(dict.fromkeys(placement.leftovers.values()))
                reusable = is_cached and (not leftovers or (placement.only_collectives_stay and not captured.lifted))
                parts = [replace(part, is_cached=reusable) for part in rewritten[1]]
                executable, programs = compile_and_load(request, rewritten[0], parts, options) if parts else (None, [])
                return Outcome(executable, programs, leftovers, reusable)
        except UnsupportedError as error:
            known = len(placement.leftovers)
            placement.blame(module, error)
            if len(placement.leftovers) == known:
                raise
        if len(placement.leftovers) == known:
            raise UnsupportedError(f"{list(placement.leftovers.values())[-1].name} cannot be set apart")


def _rewrite(
    module: Any, placement: Placement, shared: bool, captured: Captured = UNKNOWN
) -> tuple[Any, list[Part]] | None:
    """The module for XLA and the parts for us, or None if more ops turned out to need XLA."""
    if placement.splits:
        source = result = stablehlo.copy_module(module)
        placement.before_splitting(result)
        main, splitter = functions(result)["main"], Splitter(result, placement.stays)
        reuse = {number: body_of(main).arguments[argument] for number, argument in _donations(main).items()}
        sharding.split_local_code(result, splitter, reuse)
        placement.after_splitting(result)
        segments, captured = splitter.segments, UNKNOWN
    else:
        source = with_parameters_for(module, captured.lifted) if captured.lifted else module
        result, segments = _whole_of_main(module)
    imported = [placement.import_function(source, segment.function) for segment in segments]
    if not all(imported):
        return None
    parts = []
    for segment, ours in zip(segments, filter(None, imported), strict=True):
        parts.append(Part(new_key(ours, shared), ours, segment.donated, captured.arrays))
        stablehlo.bind_call(segment.call, parts[-1].key, bool(ours.entry.effects), segment.donated)
    if source is result:
        for name, function in functions(result).items():
            if name != "main":
                function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        run_passes(result.operation, "symbol-dce")
    return result, parts


def _is_short(module: Any, parts: Sequence[Part], options: Options) -> bool:
    if any(op.name == "stablehlo.while" for op in nested_ops(module.operation)):
        return False
    return long_calls.are_short(parts, options.config().target)


def _compile_both(
    request: Request, module: Any, parts: Sequence[Part], options: Options
) -> tuple[Any, list[CompiledSegment]]:
    """XLA needs only the keys, and takes several milliseconds for the least of modules, so it works alongside."""
    if not sharding.has_peers(module) and not _is_short(module, parts, options):  # with peers no call is inline
        long_calls.add_flops_to_count(functions(module)["main"], parts[0].key)
    leases: list[Lease] = []

    def compile_calls() -> Any:
        leases.extend(bridge().reserve(part.key) for part in parts)
        return request.compile(module)

    compiled = in_background(compile_calls, "hlo-fusion XLA compile")
    try:
        programs = [part.compile(options) for part in parts]
    finally:
        compiled.exception()  # XLA must be done with the MLIR context before anyone else touches it
    executable = compiled.result()
    for program in programs:
        program.load(request.host_callbacks)
    leases.clear()  # the executable now holds the programs
    return executable, programs


def _whole_of_main(module: Any) -> tuple[Any, list[Segment]]:
    """A module whose `main` has the same signature and is one custom call."""
    result, main = stablehlo.shell_of(module), functions(module)["main"]
    for view in module.body.operations:
        if view.operation.name != "func.func":  # the meshes that the signature names
            view.operation.clone(ip=ir.InsertionPoint(result.body))
    body = stablehlo.create_function(result, attributes_of(main))
    returned, operands = list(terminator(body_of(main)).operands), tokens_last(body.arguments)
    order = sorted(range(len(returned)), key=lambda number: is_token(returned[number].type))
    call = stablehlo.create_call(operands, [returned[number].type for number in order], ir.InsertionPoint(body))
    places = {number: place for place, number in enumerate(order)}
    values = [call.results[places[number]] for number in range(len(returned))]
    ir.Operation.create("func.return", operands=values, ip=ir.InsertionPoint(body))
    parameters = {operand.arg_number: place for place, operand in enumerate(operands)}
    donated = {places[number]: parameters[argument] for number, argument in _donations(main).items()}
    return result, [Segment("main", call, donated)]


def _donations(main: Any) -> dict[int, int]:
    """For some results of `main`, the donated argument whose buffer it takes."""
    if "arg_attrs" not in main.attributes:
        return {}
    kind = main.attributes["function_type"].value
    arguments, results = list(kind.inputs), list(kind.results)
    donated, donors = {}, defaultdict(list)
    for number, attributes in enumerate(main.attributes["arg_attrs"]):
        if "tf.aliasing_output" in attributes:
            donated[attributes["tf.aliasing_output"].value] = number
        elif "jax.buffer_donor" in attributes:
            donors[arguments[number]].append(number)
    for number, result in enumerate(results):  # in order, as XLA pairs them
        if number not in donated and donors.get(result):
            donated[number] = donors[result].pop(0)
    return {
        number: argument
        for number, argument in donated.items()
        if results[number] == arguments[argument] and not is_token(results[number])
    }
