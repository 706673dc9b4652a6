"""From structured MLIR to the LLVM dialect."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from mlir import ir
from mlir.passmanager import PassManager

from emitters.cpu.passes.async_dma import form_async_dma
from emitters.cpu.passes.fork_join import form_fork_join
from emitters.cpu.passes.lower_dma import lower_dma, lower_poisoned_dma
from emitters.cpu.passes.lower_nanokernels import lower_nanokernels
from emitters.cpu.passes.missing_instructions import emulate_missing_instructions
from emitters.cpu.passes.ping_pong import form_ping_pong
from emitters.cpu.passes.pool_calls import lower_to_pool_calls
from emitters.cpu.passes.scratch import hoist_scratch
from emitters.cpu.passes.spread_prefetches import spread_prefetches
from emitters.cpu.passes.vectorize_brgemms import vectorize_brgemms
from emitters.cpu.passes.virtual_threads import form_virtual_threads
from emitters.ir.target import Config, Target
from emitters.values.builder.editing import find_ops
from fusion.targets import is_x86
from fusion.toolchain.llvm_api import MESSAGE_LIMIT, handle, run_mlir
from hlo.errors import FusionError

# On a function: it is inlined into its callers, and no other function is. A kernel with it has no symbol of its own.
INLINE = "fusion.inline"

# On a public function: its time does not count, so its module may be compiled with less effort.
COLD = "fusion.cold"

# Sees the module after each pass, with the name of that pass.
Observer = Callable[[str, ir.Module], None]

UPSTREAM_PASSES = (
    "convert-scf-to-cf",
    "convert-to-llvm{filter-dialects=amx,arith,math,memref,cf,ub,index,vector allow-pattern-rollback=0}",
    "convert-func-to-llvm{use-bare-ptr-memref-call-conv=1}",
    "reconcile-unrealized-casts",
)
# It first rewrites vectors of several dimensions and the like, and takes half as long as the others together.
WHOLE_VECTOR_PASS = "convert-vector-to-llvm{enable-x86vector=1}"


def upstream_passes(module: ir.Module, config: Config) -> tuple[str, ...]:
    """The built-in emitters leave only vector ops that are one instruction of LLVM, but for x86's dot product."""
    needs_whole = config.emitters or find_ops(module, "x86vector.avx512.dot")
    return (WHOLE_VECTOR_PASS, *UPSTREAM_PASSES) if needs_whole else UPSTREAM_PASSES


def schedule(module: ir.Module, config: Config, observe: Observer | None = None) -> tuple[bool, bool]:
    """Both stages of threading and of double buffering. The result says whether there are threads and DMA, as ops."""
    threaded = form_virtual_threads(module, config)
    if observe:
        observe("virtual-threads", module)
    buffered = form_ping_pong(module)  # after the threads, so that each chunk of tiles is a pipeline of its own
    if observe:
        observe("ping-pong", module)
    if buffered:
        form_async_dma(module)
    if observe:
        observe("async-dma", module)
    if threaded:
        form_fork_join(module)
    if observe:
        observe("fork-join", module)
    return threaded, buffered


def lower(module: ir.Module, config: Config, observe: Observer | None = None) -> None:
    """Lower to the LLVM dialect."""
    run_own_passes(module, config, observe)
    for upstream in upstream_passes(module, config):
        run_passes(module, [upstream])
        if observe:
            observe(upstream.partition("{")[0], module)


def run_own_passes(module: ir.Module, config: Config, observe: Observer | None = None) -> None:
    """Those in Python, which leave only what the upstream passes lower."""
    vectorize_brgemms(module)
    if observe:
        observe("vectorize-brgemms", module)
    lower_nanokernels(module, config)
    if observe:
        observe("lower-nanokernels", module)
    threaded, buffered = schedule(module, config, observe)
    if buffered:
        (lower_poisoned_dma if config.poison_dma else lower_dma)(module, config)
    if observe:
        observe("lower-dma", module)
    spread_prefetches(module, config)
    if observe:
        observe("spread-prefetches", module)
    if threaded:
        lower_to_pool_calls(module)
    if observe:
        observe("pool-calls", module)
    emulate_missing_instructions(module, config)
    hoist_scratch(module)
    if observe:
        observe("hoist-scratch", module)


def keep_outer_loops_rolled(module: ir.Module) -> None:
    """Unrolling a loop that carries nothing, around another loop or a call, would only repeat their code."""
    rolled = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    for op in (*find_ops(module, "scf.for"), *find_ops(module, "func.call")):
        around = op.parent.operation
        if around.name == "scf.for" and not len(around.results):
            around.attributes["loop_annotation"] = rolled


def verify(module: ir.Module, when: str) -> None:
    """MLIR's passes assume valid input, and abort the process on anything else."""
    try:
        module.operation.verify()
    except ir.MLIRError as error:
        raise FusionError(f"invalid MLIR {when}: {str(error)[:MESSAGE_LIMIT]}") from None


def run_passes(module: ir.Module, passes: Sequence[str]) -> None:
    # A pass collects its patterns when it first runs, so each context keeps its managers.
    managers, pipeline = vars(module.context).setdefault("pass_managers", {}), f"builtin.module({','.join(passes)})"
    if not (manager := managers.get(pipeline)):
        manager = managers[pipeline] = PassManager.parse(pipeline, module.context)
        manager.enable_verifier(False)
    # `manager.run` would keep the GIL, and so stall the threads that are between two steps of LLVM.
    arguments = handle(manager), handle(module.operation)
    run_mlir("mlirPassManagerRunOnOp", module.context, arguments, "MLIR does not lower")


def set_function_attributes(
    module: ir.Module, target: Target, exported: Collection[str], inlined: Collection[str], linkage: str = "external"
) -> None:
    """Give each lowered function its linkage and what LLVM must know of the target."""
    settings = [("tune-cpu", target.cpu)]
    if is_x86(target):
        bits = str(8 * target.vector_bytes)
        settings += [("prefer-vector-width", bits), ("min-legal-vector-width", bits)]
    passthrough = ir.ArrayAttr.get([ir.ArrayAttr.get([ir.StringAttr.get(word) for word in pair]) for pair in settings])
    unit = ir.UnitAttr.get()
    public, internal = (ir.Attribute.parse(f"#llvm.linkage<{kind}>") for kind in (linkage, "internal"))
    for op in module.body.operations:
        if op.operation.name == "llvm.func" and len(op.regions[0].blocks):
            attributes = op.attributes
            name = attributes["sym_name"].value
            attributes["passthrough"], attributes["no_unwind"] = passthrough, unit
            attributes["linkage"] = public if name in exported else internal
            if name in inlined:
                attributes["always_inline"] = unit
