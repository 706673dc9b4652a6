"""Every name of jax and jaxlib that is not public API. Nothing else in the package imports `jax._src`."""

from __future__ import annotations

import ctypes
import hashlib
import inspect
import re
from collections.abc import Callable, Sequence
from functools import partial, wraps
from typing import Any

import jax
import numpy as np

from hlo.errors import FusionError
from hlo.frozen import frozen

OLDEST_TESTED, NEWEST_TESTED = (0, 10, 2), (0, 12, 2)
_NOT_STARTED = "it starts when it is first asked for by name"
_COMPILE_PARAMETERS = ("computation", "compile_options", "host_callbacks", "executable_devices")


def version_complaint(version: str) -> str | None:
    """Why the backend does not start under this version of jax. A patch release is taken on trust."""
    numbers = tuple(int(number) for number in re.findall(r"\d+", version)[:3])
    return None if numbers >= OLDEST_TESTED and numbers[:2] <= NEWEST_TESTED[:2] else _advice(version)


def _advice(version: str) -> str:
    oldest, newest = (".".join(map(str, tested)) for tested in (OLDEST_TESTED, NEWEST_TESTED))
    return (
        f"hlo-fusion relies on internals of jax and is tested with jax {oldest} to {newest}, "
        f"but this is jax {version}. Install jax=={newest} or a newer hlo-fusion, or use JAX_PLATFORMS=cpu."
    )


def register_backend(name: str, make_client: Callable[[], Any], priority: int) -> None:
    """JAX starts every backend that it knows of. This one starts only if it is named, then or later."""
    from jax._src import xla_bridge

    def factory() -> Any:
        if name not in requested_platforms():
            raise FusionError(_NOT_STARTED)
        return make_client()

    stock = xla_bridge.canonicalize_platform  # JAX calls it just before it looks a backend up by name

    def canonicalize_platform(platform: str) -> str:
        if platform == name:
            with xla_bridge._backend_lock:
                if xla_bridge._backend_errors.get(name) == _NOT_STARTED:
                    try:
                        xla_bridge._backends[name] = make_client()
                        del xla_bridge._backend_errors[name]
                    except FusionError as error:
                        xla_bridge._backend_errors[name] = str(error)
        return stock(platform)

    xla_bridge.register_backend_factory(name, factory, priority=priority, fail_quietly=True)
    xla_bridge.canonicalize_platform = canonicalize_platform


def make_cpu_client() -> Any:
    from jax._src import xla_bridge

    return xla_bridge.make_cpu_client()


def has_cuda_plugin() -> bool:
    from jax._src import xla_bridge

    return "cuda" in xla_bridge._backend_factories


def make_cuda_client(preallocate: bool) -> Any:
    """As the plugin makes its own. Two clients cannot both take most of a card as they start."""
    from jax._src import xla_bridge
    from jaxlib import xla_client

    factory = xla_bridge._backend_factories["cuda"].factory
    if preallocate:
        return factory()
    return factory(options={**xla_client.generate_pjrt_gpu_plugin_options(), "preallocate": False})


def started_backends() -> dict[str, Any]:
    """JAX's own table of backends by name. Only a backend's factory may change it, as JAX then holds its lock."""
    from jax._src import xla_bridge

    return xla_bridge._backends


def requested_platforms() -> list[str]:
    return [name for name in (jax.config.jax_platforms or "").split(",") if name]


@frozen
class Request:
    """One call of JAX's compiler. `module` is cached by JAX and must not change."""

    client: Any
    module: Any
    options: Any
    host_callbacks: Sequence[Callable[..., Any]]
    devices: Any
    compile_unchanged: Callable[[], Any]

    @property
    def name(self) -> str:
        return self.module.operation.attributes["sym_name"].value

    @property
    def options_digest(self) -> bytes:
        """Of all that XLA is told beside the module, its flags and the devices included."""
        return hashlib.sha256(self.options.SerializeAsString()).digest()

    @property
    def spans_processes(self) -> bool:
        return len({device.process_index for device in self.devices}) > 1

    @property
    def keeps_subnormals(self) -> bool:
        """Whether `jax_cpu_flush_subnormals` is off. It is new in jax 0.12.2."""
        return not getattr(jax.config, "jax_cpu_flush_subnormals", True)

    def compile(self, module: Any, options: Any = None) -> Any:
        """Compile with XLA, past JAX's persistent cache, whose keys do not tell two CPU clients apart."""
        from jax._src import compiler

        options = options or self.options
        return compiler.backend_compile_and_load(self.client, module, self.devices, options, self.host_callbacks)


def intercept_compiles(client: Any, compile_: Callable[[Request], Any]) -> None:
    """Send what JAX compiles for `client` to `compile_`, in place of any client named earlier."""
    from jax._src import compiler

    stock = getattr(compiler.compile_or_get_cached, "stock", compiler.compile_or_get_cached)
    signature = inspect.signature(stock)  # the order of the parameters changes between patch releases

    def compile_or_get_cached(backend: Any, *arguments: Any, **keywords: Any) -> Any:
        unchanged = partial(stock, backend, *arguments, **keywords)
        if backend is not client:
            return unchanged()
        given = signature.bind(backend, *arguments, **keywords).arguments
        if missing := [name for name in _COMPILE_PARAMETERS if name not in given]:
            raise FusionError(f"jax no longer passes {missing[0]} to its compiler. {_advice(jax.__version__)}")
        module, options, host_callbacks, devices = (given[name] for name in _COMPILE_PARAMETERS)
        return compile_(Request(backend, module, options, host_callbacks, devices, unchanged))

    compile_or_get_cached.stock = stock  # type: ignore[attr-defined]
    compiler.compile_or_get_cached = compile_or_get_cached


def intercept_serialization(wrap: Callable[[Any, bytes], Any]) -> None:
    """Let `wrap(executable, data)` choose what `jax.experimental.serialize_executable` pickles for XLA's bytes."""
    from jax.experimental.serialize_executable import _JaxPjrtPickler
    from jaxlib import xla_client

    stock = _JaxPjrtPickler.persistent_id

    def persistent_id(pickler: Any, value: Any) -> Any:
        found = stock(pickler, value)
        return (
            (found[0], wrap(value, found[1]), *found[2:]) if isinstance(value, xla_client.LoadedExecutable) else found
        )

    _JaxPjrtPickler.persistent_id = persistent_id


def stateless_handler(target: str) -> Any:
    """The capsule of the FFI handler called `target`, if executing is the only stage that it has."""
    from jaxlib import xla_client

    stages = xla_client.custom_call_targets("cpu").get(target)
    if not isinstance(stages, dict) or list(stages) != ["execute"]:
        return None
    try:
        # The listing leaves out `instantiate`, but XLA accepts a second registration only if it is the same.
        xla_client.register_custom_call_target(target, stages, "cpu", 1)
    except jax.errors.JaxRuntimeError:
        return None
    return stages["execute"]


def python_callback_handler() -> Any:
    """The capsule of the FFI handler with which jaxlib calls Python."""
    from jaxlib import xla_client

    return xla_client.custom_call_targets("cpu")["xla_ffi_python_cpu_callback"]["execute"]


def hlo_to_stablehlo(module_proto: bytes) -> bytes:
    """Importing its public home, `jax.extend`, adds to the key of JAX's caches, and so has functions traced again."""
    from jaxlib import _jax

    return _jax.mlir.hlo_to_stablehlo(module_proto)


def hlo_text(module_proto: bytes) -> str:
    from jaxlib import xla_client

    return xla_client.XlaComputation(module_proto).as_hlo_text()


def tilings(executable: Any) -> list[list[np.ndarray | None]]:
    """For the parameters and for the results: the device of each tile of each, or None if it is replicated."""
    from jaxlib import xla_client

    def tiling(proto: Any) -> np.ndarray | None:
        sharding = xla_client.HloSharding.from_proto(proto)
        if sharding.is_replicated():
            return None
        return np.reshape(sharding.tile_assignment_devices(), sharding.tile_assignment_dimensions())

    sides = executable.get_parameter_shardings(), executable.get_output_shardings()
    return [[tiling(proto) for proto in side or ()] for side in sides]


def intercept_analyses(costs: Callable[[Any, Any], Any], memory: Callable[[Any, Any], Any]) -> None:
    """Let each `(XLA's executable, XLA's answer)` amend `Compiled.cost_analysis` and `Compiled.memory_analysis`."""
    from jax._src.stages import Executable

    def intercept(name: str, amend: Callable[[Any, Any], Any]) -> None:
        stock = inspect.unwrap(getattr(Executable, name))
        setattr(Executable, name, wraps(stock)(lambda self: amend(self.xla_extension_executable(), stock(self))))

    intercept("cost_analysis", costs)
    intercept("memory_analysis", memory)


def rename_devices(client: Any, name: Callable[[Any], str]) -> None:
    """Change the `repr` of that client's devices. Their `str`, which libraries save, stays as it is."""
    stock = inspect.unwrap(jax.Device.__repr__)
    jax.Device.__repr__ = wraps(stock)(lambda device: name(device) if device.client is client else stock(device))


def register_profiler(pjrt_api: int) -> None:
    """`pjrt_api` is the address of a `PJRT_Api` with a profiler's extension."""
    from jax._src.lib import _profiler

    signature = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.c_char_p, ctypes.c_void_p)
    _profiler.register_plugin_profiler(signature(("PyCapsule_New", ctypes.pythonapi))(pjrt_api, b"pjrt_c_api", None))
