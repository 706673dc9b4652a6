"""The native code between XLA and a compiled module. One copy serves every module, steered by the records of `abi`."""

from __future__ import annotations

import ctypes
from collections.abc import Callable

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Value
from emitters.values.builder.core import borrowed_context
from fusion.jax_backend import abi
from fusion.native.structs import Struct
from fusion.native.system import ACQUIRE, RELEASE, WORD, SystemBuilder
from fusion.runtime.library import ObjectCode
from fusion.toolchain import compile_objects
from fusion.toolchain.lowering import COLD
from hlo.dtypes import S32, S64

_FUTURE_POLL_MICROSECONDS = 20  # an estimate: about the least that the kernel sleeps for


def glue_code(config: Config) -> ObjectCode:
    """Functions named `glue_...`. The first to call is `glue_start`, with the address of an `abi.Process`."""
    with borrowed_context():
        module = ir.Module.create()
        define_lifetimes(module, config)
        _define(module, config, _execute, _future_create, _future_done, _future_failed, _callbacks_get, _no_state)
        b = SystemBuilder(module, "glue_hook", 3, config, S32, public=True)
        b.finish(_hook(b, *b.words).raw)
        b.function.attributes[COLD] = ir.UnitAttr.get()  # it only passes a few words on, and every user waits for it
        return compile_objects([module], config)


def define_lifetimes(module: ir.Module, config: Config) -> None:
    """The functions through which XLA's executables find and hold their programs, on any platform."""
    _define(module, config, _start, _instantiate, _retain, _release)


def _define(module: ir.Module, config: Config, *functions: Callable[[SystemBuilder, Value], Value]) -> None:
    for function in functions:
        b = SystemBuilder(module, "glue" + function.__name__, 1, config, S64, public=True)
        b.finish(function(b, *b.words).raw)


def _process(b: SystemBuilder) -> Struct:
    return Struct(b, abi.Process, b.load(b.global_word("glue_process")))


def _start(b: SystemBuilder, process: Value) -> Value:
    b.store(b.global_word("glue_process"), process)
    return b.word(0)


def choose(b: SystemBuilder, condition: Value, then: Callable[[], Value], otherwise: Callable[[], Value]) -> Value:
    return b.branch(condition, [b.word(0)], lambda: [then()], lambda: [otherwise()])[0]


def _item(b: SystemBuilder, array: Value, number: Value | int) -> Value:
    return b.load(array + number * WORD)


def _call_xla(b: SystemBuilder, function: str, arguments: Struct) -> Value:
    return b.call_address(_process(b).follow("api", abi.Api)[function], arguments.address, result=S64)


def message(b: SystemBuilder, name: str) -> Value:
    return _process(b)[name]


def new_error(b: SystemBuilder, text: Value, code: int) -> Value:
    """An `XLA_FFI_Error`, which holds a copy of the text."""
    return _call_xla(b, "error_create", Struct.local(b, abi.ErrorArguments, message=text, code=code))


def _error(b: SystemBuilder, name: str, code: int) -> Value:
    return new_error(b, message(b, name), code)


def _handler(b: SystemBuilder, frame: Struct, body: Callable[[], Value], traits: int = 0) -> Value:
    """Answer XLA's query for metadata, which it makes as a handler is registered, or else run `body`."""
    extension = frame.follow("extension", abi.Extension)

    def describe() -> Value:
        metadata = extension.follow("metadata", abi.Metadata)
        metadata.part("version").set(struct_size=ctypes.sizeof(abi.Version), extension=0, numbers=abi.API_VERSION)
        metadata.set(traits=traits)
        _process(b).set(api=frame["api"])
        return b.word(0)

    kind = choose(b, extension.address.ne(0), lambda: extension["type"], lambda: b.word(0))
    return choose(b, kind.eq(abi.METADATA_EXTENSION), describe, body)


def _state(b: SystemBuilder, frame: Struct, state: Value | int) -> Struct:
    kind = _process(b).member("state_type")
    return Struct.local(b, abi.StateArguments, context=frame["context"], stage=abi.INSTANTIATE, type=kind, state=state)


def _instantiate(b: SystemBuilder, address: Value) -> Value:
    """As XLA builds an executable: find the program that the call's one attribute names, and make it the state."""
    frame = Struct(b, abi.Frame, address)

    def link() -> Value:
        key = b.load(Struct(b, abi.Scalar, _item(b, frame.part("attributes")["items"], 0))["value"])

        def passes_over(carried: list[Value]) -> Value:
            node = Struct(b, abi.Program, carried[0])
            return choose(b, node.address.ne(0), lambda: node["key"], lambda: key).ne(key)

        first = _process(b)["programs"]
        (found,) = b.while_([first], passes_over, lambda carried: [Struct(b, abi.Program, carried[0])["next"]])

        def attach() -> Value:
            _retain(b, found)
            return _call_xla(b, "state_set", _state(b, frame, found))

        return choose(b, found.ne(0), attach, lambda: _error(b, "unknown_program", abi.NOT_FOUND))

    return _handler(b, frame, link)


def _retain(b: SystemBuilder, program: Value) -> Value:
    return b.fetch_add(Struct(b, abi.Program, program).member("users"), b.word(1))


def _release(b: SystemBuilder, program: Value) -> Value:
    """The state's deleter. It runs on any thread and must not wait for the GIL, so it only asks for a sweep."""
    process = _process(b)
    was_last = b.fetch_add(Struct(b, abi.Program, program).member("users"), b.word(-1)).eq(1)
    with b.when(was_last), b.when(b.compare_and_swap(process.member("sweep_pending"), 0, 1)):
        add_pending_call = process["add_pending_call"]
        with b.when(add_pending_call.ne(0)):
            b.call_address(add_pending_call, process["sweep"], b.word(0), result=S32)
    return b.word(0)


def with_program(
    b: SystemBuilder, address: Value, run: Callable[[SystemBuilder, Struct, Struct], Value], traits: int = 0
) -> Value:
    """The body of a handler for the execute stage. `run` gets the frame and the call's program."""
    frame = Struct(b, abi.Frame, address)

    def fetch_and_run() -> Value:
        state = _state(b, frame, 0)
        error = _call_xla(b, "state_get", state)
        return choose(b, error.ne(0), lambda: error, lambda: run(b, frame, state.follow("state", abi.Program)))

    return _handler(b, frame, fetch_and_run, traits)


def buffer_table(b: SystemBuilder, frame: Struct, program: Struct) -> Value:
    """The driver's table, on the stack."""
    parameters = program["arguments"] + program["captured_count"]
    table = b.stack((parameters + program["results"]) * WORD)
    with b.count(0, program["captured_count"]) as number:
        b.store(table + (program["arguments"] + number) * WORD, _item(b, program["captured"], number))
    for side, start in (("arguments", table), ("results", table + parameters * WORD)):
        buffers = frame.part(side)["items"]
        with b.count(0, program[side]) as number:  # any tokens and spare results come last
            b.store(start + number * WORD, Struct(b, abi.Buffer, _item(b, buffers, number))["data"])
    return table


def _execute(b: SystemBuilder, address: Value) -> Value:
    return with_program(b, address, _run)


def _run(b: SystemBuilder, frame: Struct, program: Struct) -> Value:
    process, table = _process(b), buffer_table(b, frame, program)
    host = Struct.local(b, abi.Host, hook=process["hook"], frame=frame.address, program=program.address, error=0)
    with b.count(0, program["fresh_count"]) as number:
        fresh = program.follow("fresh", abi.Fresh, number)
        b.call_address(process["advise_huge_pages"], _item(b, table, fresh["slot"]), fresh["bytes"])
    status = b.call_address(process["fusion_call"], program["executable"], table, host.address, result=S32)
    no_arena = status.ne(0) & host["error"].eq(0)
    return choose(b, no_arena, lambda: _error(b, "out_of_memory", abi.RESOURCE_EXHAUSTED), lambda: host["error"])


def _hook(b: SystemBuilder, address: Value, number: Value, table: Value) -> Value:
    """What the driver calls at a foreign site. Only the low half of `number` is passed."""
    host = Struct(b, abi.Host, address)
    site = host.follow("program", abi.Program).follow("sites", abi.Site, number.to(S32).to(S64))
    error = choose(
        b, site["callbacks"].ne(0), lambda: _call_python(b, site, table), lambda: _call_handler(b, host, site, table)
    )
    host.set(error=error)
    return error.ne(0).to(S32)


def _call_python(b: SystemBuilder, site: Struct, table: Value) -> Value:
    """Through jaxlib's handler, whose one operand is the driver's table. See `sites._python` for the reason."""
    buffer, pointers = Struct.local(b, abi.Buffer), b.local()
    buffer.copy(site.follow("operands", abi.Operand).part("buffer"))
    buffer.set(data=table)
    b.store(pointers, buffer.address)
    frame = Struct.local(b, abi.Frame)
    frame.copy(site.follow("frame", abi.Frame))
    frame.set(api=_process(b)["python_api"], context=site["callbacks"])
    frame.part("arguments").set(items=pointers)
    return b.call_address(site["handler"], frame.address, result=S64)


def _callbacks_get(b: SystemBuilder, address: Value) -> Value:
    arguments = Struct(b, abi.ContextArguments, address)
    arguments.set(data=arguments["context"])
    return b.word(0)


def _no_state(b: SystemBuilder, address: Value) -> Value:
    """The state of jaxlib's handler serves only to transpose results, and it is given none."""
    Struct(b, abi.StateArguments, address).set(state=0)
    return b.word(0)


def _call_handler(b: SystemBuilder, host: Struct, site: Struct, table: Value) -> Value:
    """Call another FFI handler as XLA would, in the context that XLA gave to ours."""
    count = site["count"]
    pointers, buffers = b.stack(count * WORD), b.stack(count * ctypes.sizeof(abi.Buffer))
    with b.count(0, count) as number:
        operand = site.follow("operands", abi.Operand, number)
        buffer = Struct(b, abi.Buffer, buffers + number * ctypes.sizeof(abi.Buffer))
        buffer.copy(operand.part("buffer"))
        b.store(pointers + number * WORD, buffer.address)
        with b.when(operand["slot"] >= 0):
            buffer.set(data=_item(b, table, operand["slot"]))
        with b.when(operand["copy_bytes"] > 0):
            b.call("memmove", buffer["data"], _item(b, table, operand["copy_from"]), operand["copy_bytes"], result=S64)
    frame = Struct.local(b, abi.Frame)
    frame.copy(site.follow("frame", abi.Frame))
    frame.set(api=_process(b)["site_api"], context=host.follow("frame", abi.Frame)["context"])
    frame.part("arguments").set(items=pointers)
    frame.part("results").set(items=pointers + frame.part("arguments")["size"] * WORD)
    error = b.call_address(site["handler"], frame.address, result=S64)
    future = frame.follow("future", abi.Future)
    return choose(b, future.address.ne(0) & error.eq(0), lambda: _await(b, future), lambda: error)


def _await(b: SystemBuilder, future: Struct) -> Value:
    def pause(carried: list[Value]) -> list[Value]:
        b.call("usleep", _FUTURE_POLL_MICROSECONDS, result=S32)
        return carried

    b.while_([], lambda _: b.load(future.member("ready"), ACQUIRE).eq(0), pause)
    error = future["error"]
    b.call("free", future.address)
    return error


def _future_create(b: SystemBuilder, address: Value) -> Value:
    future = b.call("calloc", 1, ctypes.sizeof(abi.Future), result=S64)
    Struct(b, abi.FutureArguments, address).set(future=future)
    return choose(b, future.eq(0), lambda: _error(b, "out_of_memory", abi.RESOURCE_EXHAUSTED), lambda: b.word(0))


def _future_done(b: SystemBuilder, address: Value) -> Value:
    b.store(Struct(b, abi.FutureArguments, address).follow("future", abi.Future).member("ready"), 1, RELEASE)
    return b.word(0)


def _future_failed(b: SystemBuilder, address: Value) -> Value:
    arguments = Struct(b, abi.FutureArguments, address)
    arguments.follow("future", abi.Future).set(error=arguments["error"])
    return _future_done(b, address)
