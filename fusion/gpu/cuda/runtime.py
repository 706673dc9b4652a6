"""Generates the native code between a module's driver and libcuda. One copy serves every module and card."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from functools import cache
from pathlib import Path

from mlir import ir

from emitters.ir.target import Config
from emitters.values.builder import Value, new_context
from fusion.cache import cached
from fusion.gpu.cuda import records
from fusion.native.structs import Struct
from fusion.native.system import RELEASE, WORD, SystemBuilder
from fusion.runtime.library import Library, ObjectCode
from fusion.targets import resolve_target
from fusion.toolchain import compile_objects
from hlo.dtypes import S32, S64

RUN = "fusion_cuda_run"  # i64 (module, stream, buffers, arena): enqueue one call, and give a `CUresult`

_CAPTURE_MODE_RELAXED = 2  # a capture that restricts no thread's other calls


@cache
def library(cache_dir: Path | None) -> Library:
    config = Config(resolve_target("host"))
    return Library(cached(cache_dir, lambda: ("cuda runtime", config), lambda: _code(config)))


def _code(config: Config) -> ObjectCode:
    with new_context(), ir.Location.unknown():
        module, queue = ir.Module.create(), {}
        for name, (arity, body) in _QUEUE.items():
            queue[name] = b = SystemBuilder(module, "queue_" + name, arity, config, S64)
            b.finish(body(_Call(b, b.words[0]), *b.words[1:]).raw)
        b = SystemBuilder(module, RUN, 4, config, S64, public=True)
        b.finish(_run(b, queue, *b.words).raw)
        return compile_objects([module], config)


class _Call(Struct):
    """A `records.Call`, which remembers the first failure."""

    def __init__(self, b: SystemBuilder, address: Value) -> None:
        super().__init__(b, records.Call, address)
        self.module = self.follow("module", records.Module)
        self.card = self.module.follow("card", records.Card)

    def always(self, name: str, *arguments: Value | int) -> None:
        b = self.builder
        status = b.call_address(self.card[name], *map(b.word, arguments), result=S32)
        self.set(status=self["status"].eq(0).select(status.to(S64), self["status"]))

    def cuda(self, name: str, *arguments: Value | int) -> Value:
        """Call the driver, unless something has failed."""
        with self.builder.when(self["status"].eq(0)):
            self.always(name, *arguments)
        return self["status"]

    def zero_word(self) -> Value:
        """The address of a word for the driver to fill. It may fill only a part."""
        address = self.builder.local()
        self.builder.store(address, 0)
        return address


def _run(b: SystemBuilder, queue: dict[str, SystemBuilder], module: Value, stream: Value, *memory: Value) -> Value:
    """A call whose stream is being captured by someone else, or that finds the card busy, makes plain launches."""
    call = _Call(b, Struct.local(b, records.Call, module=module, stream=stream, owns=0, status=0).address)
    call.part("queue").set(**{name: b.function_address(function) for name, function in queue.items()})
    with b.when(call.cuda("cuCtxPushCurrent_v2", call.card["context"]).eq(0)):
        captured = call.zero_word()
        call.cuda("cuStreamIsCapturing", stream, captured)
        with b.when(b.load(captured).eq(0)):
            call.set(owns=b.compare_and_swap(call.card.member("busy"), 0, 1))
        b.call_address(call.module["entry"], *memory, call.module["constants"], call.address, result=S32)
        with b.when(call["owns"].ne(0)):
            b.store(call.card.member("busy"), 0, RELEASE)
        call.always("cuCtxPopCurrent_v2", b.local())
    return call["status"]


def _launch(call: _Call, number: Value, addresses: Value) -> Value:
    b, kernel = call.builder, call.module.follow("kernels", records.Kernel, number)
    parameters = b.stack(kernel["arguments"] * WORD)
    with b.count(0, kernel["arguments"]) as n:
        b.store(parameters + n * WORD, addresses + n * WORD)
    sizes = kernel["columns"], kernel["rows"], 1, kernel["threads"], 1, 1, kernel["dynamic_bytes"]
    with b.when(kernel["cooperative"].ne(0)):
        call.cuda("cuLaunchCooperativeKernel", kernel["function"], *sizes, call["stream"], parameters)
    with b.when(kernel["cooperative"].eq(0)):
        call.cuda("cuLaunchKernel", kernel["function"], *sizes, call["stream"], parameters, 0)
    return call["status"]


def _copy(call: _Call, target: Value, source: Value, size: Value) -> Value:
    with call.builder.when(target.ne(source)):
        call.cuda("cuMemcpyDtoDAsync_v2", target, source, size, call["stream"])
    return call["status"]


def _read(call: _Call, source: Value, size: Value) -> Value:
    b = call.builder
    word = call["owns"].ne(0).select(call.card["pinned"], b.local())
    b.store(word, 0)
    call.cuda("cuMemcpyDtoHAsync_v2", word, source, size, call["stream"])
    return call.cuda("cuStreamSynchronize", call["stream"]).eq(0).select(b.load(word), 0)


def _replay(call: _Call, number: Value, function: Value, key: Value) -> Value:
    """Addresses that come for the first time get plain launches, since they may never come again."""
    b, replay = call.builder, call.module.follow("replays", records.Replay, number)

    def launch_each() -> None:
        b.call_address(function, key, b.load(key), call.module["constants"], call.address, result=S32)

    replayed = call.zero_word()
    with b.when(call["owns"].ne(0) & call["status"].eq(0)):
        graph, known = _look_up(call, replay, key)
        with b.when(known & graph["executable"].eq(0)):
            _capture(call, graph, launch_each)
        with b.when(known):
            call.cuda("cuGraphLaunch", graph["executable"], call["stream"])
            b.store(replayed, 1)
    with b.when(b.load(replayed).eq(0)):
        launch_each()
    return call["status"]


def _look_up(call: _Call, replay: Struct, key: Value) -> tuple[Struct, Value]:
    """The graph of `key` and true, or else the one that was used longest ago, cleared for this key, and false."""
    b, size, head = call.builder, replay["words"] * WORD, ctypes.sizeof(records.Graph)

    def visit(number: Value, carried: list[Value]) -> list[Value]:
        found, oldest = carried
        graph = Struct(b, records.Graph, replay["graphs"] + number.to(S64) * (size + head))
        same = graph["used"].ne(0) & b.call("memcmp", graph.address + head, key, size, result=S32).eq(0)
        older = graph["used"] < Struct(b, records.Graph, oldest)["used"]
        return [same.select(graph.address, found), older.select(graph.address, oldest)]

    found, oldest = b.fold(0, records.GRAPHS_PER_REPLAY, 1, [b.word(0), replay["graphs"]], visit)
    graph = Struct(b, records.Graph, found.ne(0).select(found, oldest))
    with b.when(found.eq(0)):
        with b.when(graph["executable"].ne(0)):
            call.always("cuGraphExecDestroy", graph["executable"])  # one that is running is freed when it ends
        graph.set(executable=0)
        b.call("memcpy", graph.address + head, key, size, result=S64)
    call.card.set(clock=call.card["clock"] + 1)
    graph.set(used=call.card["clock"])
    return graph, found.ne(0)


def _capture(call: _Call, graph: Struct, launch_each: Callable[[], None]) -> None:
    """On the card's own stream, as other threads may be adding work to the caller's."""
    b, stream, own = call.builder, call["stream"], call.card["capture_stream"]
    with b.when(call.cuda("cuStreamBeginCapture_v2", own, _CAPTURE_MODE_RELAXED).eq(0)):
        call.set(stream=own)
        launch_each()
        call.set(stream=stream)
        recorded, executable = call.zero_word(), call.zero_word()
        call.always("cuStreamEndCapture", own, recorded)
        with b.when(call.cuda("cuGraphInstantiateWithFlags", executable, b.load(recorded), 0).eq(0)):
            graph.set(executable=b.load(executable))
        with b.when(b.load(recorded).ne(0)):
            call.always("cuGraphDestroy", b.load(recorded))


_QUEUE: dict[str, tuple[int, Callable[..., Value]]] = {
    "launch": (3, _launch),
    "copy": (4, _copy),
    "read": (3, _read),
    "replay": (4, _replay),
}
