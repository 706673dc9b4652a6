"""One compile under JAX: rewrite the module into calls of our programs, and hand what is left to XLA."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from jaxlib.mlir import ir

from emitters.dispatch import check_names
from fusion.backends import backend_for
from fusion.jax_backend import long_calls, report, sharding, stablehlo
from fusion.jax_backend.bridge import bridge
from fusion.jax_backend.partitioning import partition
from fusion.jax_backend.placement import Leftover, Placement
from fusion.jax_backend.private import Request
from fusion.jax_backend.programs import Part, Program, compile_program, new_key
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
from fusion.targets import GPU_TARGET_NAMES, check_runnable, resolve_target
from hlo.errors import DeviceError, FusionError, UnsupportedError
from hlo.read.lowering import run_passes


@dataclass(frozen=True)
class Outcome:
    executable: Any
    programs: list[Program]
    leftovers: list[Leftover]


def compile_request(request: Request, on_cuda: bool) -> Any:
    start, options = time.perf_counter(), Options.resolve(strict_ieee=request.keeps_subnormals or None)
    _check_target(options, on_cuda)
    with request.module.context, ir.Location.unknown():
        name = request.module.operation.attributes["sym_name"].value
        try:
            outcome = _compile(request, options)
        except DeviceError:
            raise
        except Exception as error:  # one of our limits or faults, which must not stop a program that XLA can run
            check_names(backend_for(options.config()))
            reason = str(error) if isinstance(error, FusionError) else f"{type(error).__name__}: {error}"
            outcome = Outcome(None, [], [Leftover("the whole function", reason, foreign=False, cause=error)])
    executable = outcome.executable or request.compile_unchanged()  # first, since XLA may refuse the module too
    report.fallbacks(outcome.leftovers, options)
    if options.log:
        report.log(name, outcome.programs, outcome.leftovers, time.perf_counter() - start)
    return executable


def _check_target(options: Options, on_cuda: bool) -> None:
    if options.target in GPU_TARGET_NAMES and options.target != "cuda":
        raise FusionError(f"under JAX the target must be a CPU or cuda, but FUSION_TARGET is {options.target}")
    if (options.target == "cuda") != on_cuda:
        raise FusionError(
            f"the backend was started for {'cuda' if on_cuda else 'a CPU'}, but FUSION_TARGET is now {options.target}: "
            "set it before the backend is first used"
        )
    target = resolve_target(options.target, options.arch)
    if not on_cuda:
        check_runnable(target)


def _compile(request: Request, options: Options) -> Outcome:
    if not ops_of(body_of(functions(request.module)["main"])):
        return Outcome(None, [], [])
    if not sharding.needs_partitioning(request.module):
        return _place_and_compile(request, request.module, options)
    return _place_and_compile(request, partition(request), options)


def _place_and_compile(request: Request, module: Any, options: Options) -> Outcome:
    """Try again for as long as each failure teaches that more ops must stay with XLA."""
    kind, compile_and_load = Placement, _compile_both
    if options.target == "cuda":
        from fusion.jax_backend.cuda.placement import CudaPlacement as kind
        from fusion.jax_backend.cuda.programs import compile_and_load
    placement = kind(module, sharding.has_peers(module))
    while True:
        known = len(placement.leftovers)
        try:
            if rewritten := _rewrite(module, placement, request.spans_processes):
                executable, programs = compile_and_load(request, *rewritten, options) if rewritten[1] else (None, [])
                return Outcome(executable, programs, list(dict.fromkeys(placement.leftovers.values())))
        except UnsupportedError as error:
            known = len(placement.leftovers)
            placement.blame(module, error)
            if len(placement.leftovers) == known:
                raise
        if len(placement.leftovers) == known:
            raise UnsupportedError(f"{list(placement.leftovers.values())[-1].name} cannot be set apart")


def _rewrite(module: Any, placement: Placement, shared: bool) -> tuple[Any, list[Part]] | None:
    """The module for XLA and the parts for us, or None if more ops turned out to need XLA."""
    if placement.splits:
        source = result = stablehlo.copy_module(module)
        placement.before_splitting(result)
        main, splitter = functions(result)["main"], Splitter(result, placement.stays)
        reuse = {number: body_of(main).arguments[argument] for number, argument in _donations(main).items()}
        sharding.split_local_code(result, splitter, reuse)
        placement.after_splitting(result)
        segments = splitter.segments
    else:
        source, (result, segments) = module, _whole_of_main(module)
    imported = [placement.import_function(source, segment.function) for segment in segments]
    if not all(imported):
        return None
    parts = []
    for segment, ours in zip(segments, filter(None, imported), strict=True):
        parts.append(Part(new_key(ours, shared), ours, segment.donated))
        stablehlo.bind_call(segment.call, parts[-1].key, bool(ours.entry.effects), segment.donated)
    if source is result:
        for name, function in functions(result).items():
            if name != "main":
                function.attributes["sym_visibility"] = ir.StringAttr.get("private")
        run_passes(result.operation, "symbol-dce")
    return result, parts


def _is_short(module: Any, parts: Sequence[Part]) -> bool:
    if any(op.name == "stablehlo.while" for op in nested_ops(module.operation)):
        return False
    return sum(long_calls.nanoseconds(part.module.entry, part.donated) for part in parts) < long_calls.SHORT_NANOSECONDS


def _compile_both(request: Request, module: Any, parts: Sequence[Part], options: Options) -> tuple[Any, list[Program]]:
    """XLA needs only the keys, and takes several milliseconds for the least of modules, so it works alongside."""
    if not sharding.has_peers(module) and not _is_short(module, parts):  # with peers no call is inline
        long_calls.add_flops_to_count(functions(module)["main"], parts[0].key)
    leases = [bridge().reserve(part.key) for part in parts]
    executable = in_background(lambda: request.compile(module), "hlo-fusion XLA compile")
    try:
        programs = [compile_program(part.key, part.module, options, part.donated) for part in parts]
        for program in programs:
            program.load(request.host_callbacks)
    finally:
        executable.exception()  # XLA must be done with the MLIR context before anyone else touches it
    del leases  # the executable now holds the programs
    return executable.result(), programs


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
