"""This process's FFI targets, and the compiled programs that XLA's executables reach through them.

A custom call names its program by a key. XLA holds the program as the call's FFI state, so the program lives exactly
as long as some executable that calls it, including one that JAX has dropped while it still runs.
"""

from __future__ import annotations

import atexit
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from emitters.ir.target import Config
from fusion.cache import cached
from fusion.jax_backend import abi
from fusion.native.loading import load_runtime
from fusion.options import Options
from fusion.runtime import native
from fusion.runtime.library import Library, ObjectCode
from fusion.targets import resolve_target
from hlo.errors import FusionError

TARGET = "hlo_fusion"
_MESSAGES = {
    "unknown_program": b"this executable calls hlo-fusion code that is not loaded in this process. "
    b"Save and load it with jax.experimental.serialize_executable, or compile it again.",
    "out_of_memory": b"hlo-fusion could not allocate the memory for a call",
    "device_failed": b"hlo-fusion could not run its kernels: CUDA failed with ",
}
_Unary = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)


def function_address(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


@dataclass
class _Entry:
    record: Any
    owner: Any = None  # whatever the record points into


class Lease:
    """Keeps a program loaded until an executable has taken hold of it."""

    def __init__(self, release: Callable[[], Any]) -> None:
        weakref.finalize(self, release).atexit = False


class Bridge:
    """For the CPU client. `targets` has the name of each custom call, and the function of the glue that executes it."""

    platform = "cpu"
    targets: tuple[tuple[str, str], ...] = ((TARGET, "execute"),)

    @staticmethod
    def glue_code(config: Config) -> ObjectCode:
        from fusion.jax_backend.glue import glue_code

        return glue_code(config)

    def __init__(self) -> None:
        config = Config(resolve_target("host"))
        self._library = Library(
            cached(Options.resolve().cache_dir, lambda: ("glue", self.platform, config), lambda: self.glue_code(config))
        )
        self._retain, self._release = (_Unary(self._address(name)) for name in ("retain", "release"))
        self._process = abi.Process()
        _Unary(self._address("start"))(ctypes.addressof(self._process))
        self._lock = threading.Lock()
        self._entries: dict[int, _Entry] = {}
        self._spare: list[Any] = []  # XLA may be walking the list of records, so none is ever freed
        self._apis: list[Any] = []
        self._sweeper = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(self._sweep_when_idle)
        self._fill_process_record()
        self._register()
        self._serve_host_programs()
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # XLA calls the deleter even after Python has shut down
        atexit.register(self._stop_sweeping)
        os.register_at_fork(after_in_child=self._reset_lock)

    def _address(self, name: str) -> int:
        return self._library.address("glue_" + name)

    def _fill_process_record(self) -> None:
        process = self._process
        for name, message in _MESSAGES.items():
            setattr(process, name, function_address(ctypes.c_char_p(message)))
        process.sweep = function_address(self._sweeper)
        process.add_pending_call = function_address(ctypes.pythonapi.Py_AddPendingCall)

    def _register(self) -> None:
        for target, execute in self.targets:
            stages = {"instantiate": self._address("instantiate"), "execute": self._address(execute)}
            capsules = {stage: jax.ffi.pycapsule(address) for stage, address in stages.items()}
            jax.ffi.register_ffi_target(target, capsules, platform=self.platform)
        if not self._process.api:  # the query for metadata would have told us
            raise FusionError(f"XLA did not take hlo-fusion's custom call: JAX has no {self.platform} client")
        api = abi.Api.from_address(self._process.api)
        self._state_info = abi.sized(abi.TypeInfo, deleter=self._address("release"))
        name = ctypes.create_string_buffer(self.targets[0][0].encode())
        arguments = abi.sized(
            abi.TypeArguments,
            name=abi.Span(ctypes.addressof(name), len(name.value)),
            type=ctypes.addressof(self._process) + abi.Process.state_type.offset,
            info=ctypes.addressof(self._state_info),
        )
        if _Unary(api.type_register)(ctypes.addressof(arguments)):
            raise FusionError("XLA refused to register the state of hlo-fusion's custom call")

    def _serve_host_programs(self) -> None:
        load_runtime()
        self._process.hook = self._address("hook")
        self._process.fusion_call = native.address("fusion_call")
        self._process.advise_huge_pages = native.address("fusion_advise_huge_pages")
        self._process.site_api = self._api_with(
            future_create="future_create", future_set_available="future_done", future_set_error="future_failed"
        )
        self._process.python_api = self._api_with(context_get="callbacks_get", state_get="no_state")

    def _api_with(self, **functions: str) -> int:
        """The address of a copy of XLA's API, in which functions of the glue replace some of XLA's."""
        size = abi.Api.from_address(self._process.api).struct_size
        self._apis.append(ctypes.create_string_buffer(ctypes.string_at(self._process.api, size)))
        api = abi.Api.from_buffer(self._apis[-1])
        for member, function in functions.items():
            setattr(api, member, self._address(function))
        return ctypes.addressof(api)

    def reserve(self, key: int) -> Lease:
        """Let XLA compile calls of the program `key`. They must not run until it is defined."""
        with self._lock:
            self._sweep()
            if key not in self._entries:
                self._entries[key] = _Entry(self._spare.pop() if self._spare else self._new_record())
                self._entries[key].record.key = key
            address = ctypes.addressof(self._entries[key].record)
            self._retain(address)
        return Lease(lambda: self._release(address))

    def define(self, key: int, owner: Any, **members: int) -> None:
        """Fill in the `abi.Program` of a key that is on lease, unless that has been done."""
        with self._lock:
            entry = self._entries[key]
            if entry.owner is None:
                entry.owner = owner
                for name, value in members.items():
                    setattr(entry.record, name, value)

    def _new_record(self) -> Any:
        record = abi.Program(next=self._process.programs)
        self._process.programs = ctypes.addressof(record)
        return record

    def owners(self, keys: Sequence[int] | None = None) -> list[Any]:
        """What was defined under `keys`, or under every key that is still in use."""
        with self._lock:
            self._sweep()
            return [self._entries[key].owner for key in (self._entries if keys is None else keys)]

    def _sweep(self) -> None:
        if self._process.sweep_pending == 1:
            self._process.sweep_pending = 0
            for key in [key for key, entry in self._entries.items() if not entry.record.users]:
                record = self._entries.pop(key).record
                record.key = 0
                self._spare.append(record)

    def _sweep_when_idle(self, _: Any) -> int:
        # This runs between any two bytecodes of the main thread, which may hold the lock. The next compile sweeps then.
        if self._lock.acquire(blocking=False):
            try:
                self._sweep()
            finally:
                self._lock.release()
        return 0

    def _stop_sweeping(self) -> None:
        self._process.add_pending_call = 0

    def _reset_lock(self) -> None:
        self._lock = threading.Lock()


_creation = threading.Lock()
os.register_at_fork(before=_creation.acquire, after_in_parent=_creation.release, after_in_child=_creation.release)
_instances: dict[type[Bridge], Bridge] = {}


def bridge(kind: type[Bridge] = Bridge) -> Bridge:
    """The process's one bridge of this class, since XLA registers a custom call's target just once."""
    with _creation:
        if kind not in _instances:
            _instances[kind] = kind()
        return _instances[kind]


def bridge_of(target: str) -> Bridge:
    """The bridge that registered a custom call's target."""
    return next(each for each in _instances.values() if target in dict(each.targets))
