"""The FFI handlers for XLA:GPU. They find the module on the call's card, and enqueue it on XLA's stream."""

from __future__ import annotations

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Value, new_context
from fusion.gpu.cuda import records
from fusion.jax_backend import abi, glue
from fusion.native.structs import Struct
from fusion.native.system import WORD, SystemBuilder
from fusion.runtime.library import ObjectCode
from fusion.runtime.records import record
from fusion.toolchain import compile_objects
from hlo.dtypes import S32, S64

# What `abi.Program.executable` points to. `modules` has, for each of `cards` ordinals, a `records.Module` or 0.
# With `has_arena`, the call's last result is the arena.
Loaded = record("Loaded", "run cards modules has_arena")
_MESSAGE_BYTES = 256


def glue_code(config: Config) -> ObjectCode:
    """As the CPU's glue, with `glue_execute_captured` for programs that XLA may record in its command buffers."""
    with new_context(), ir.Location.unknown():
        module = ir.Module.create()
        glue.define_lifetimes(module, config)
        for name, traits in (("glue_execute", 0), ("glue_execute_captured", abi.COMMAND_BUFFER_COMPATIBLE)):
            b = SystemBuilder(module, name, 1, config, S64, public=True)
            b.finish(glue.with_program(b, b.words[0], _execute, traits).raw)
        return compile_objects([module], config)


def _execute(b: SystemBuilder, frame: Struct, program: Struct) -> Value:
    loaded = program.follow("executable", Loaded)
    stream = Struct.local(b, abi.StreamArguments, context=frame["context"], stream=0)
    card = Struct.local(b, abi.OrdinalArguments, context=frame["context"], ordinal=0)

    def ask(function: str, arguments: Struct) -> Value:
        return b.call_address(frame.follow("api", abi.Api)[function], arguments.address, result=S64)

    def arena() -> Value:
        results = frame.part("results")
        return Struct(b, abi.Buffer, b.load(results["items"] + (results["size"] - 1) * WORD))["data"]

    def enqueue(module: Value) -> Value:
        memory = glue.buffer_table(b, frame, program), glue.choose(b, loaded["has_arena"].ne(0), arena, zero)
        status = b.call_address(loaded["run"], module, stream["stream"], *memory, result=S64)
        return glue.choose(b, status.ne(0), lambda: _failure(b, Struct(b, records.Module, module), status), zero)

    def on_card() -> Value:
        ordinal = card["ordinal"]
        module = glue.choose(b, ordinal < loaded["cards"], lambda: b.load(loaded["modules"] + ordinal * WORD), zero)
        missing = glue.message(b, "unknown_program")
        return glue.choose(b, module.ne(0), lambda: enqueue(module), lambda: glue.new_error(b, missing, abi.NOT_FOUND))

    def zero() -> Value:
        return b.word(0)

    first = ask("stream_get", stream)
    error = glue.choose(b, first.ne(0), lambda: first, lambda: ask("ordinal_get", card))
    return glue.choose(b, error.ne(0), lambda: error, on_card)


def _failure(b: SystemBuilder, module: Struct, status: Value) -> Value:
    """An `XLA_FFI_Error` that names a `CUresult`."""
    name, text = b.local(), b.local(_MESSAGE_BYTES // WORD)
    b.store(name, 0)
    b.call_address(module.follow("card", records.Card)["cuGetErrorName"], status, name, result=S32)
    b.call("strcpy", text, glue.message(b, "device_failed"), result=S64)
    with b.when(b.load(name).ne(0)):
        b.call("strncat", text, b.load(name), _MESSAGE_BYTES // 2, result=S64)
    return glue.new_error(b, text, abi.INTERNAL)
