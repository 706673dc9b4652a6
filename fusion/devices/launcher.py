"""Run a PTX file from `fusion emit --target cuda --stage ptx` with NumPy and the CUDA driver alone.

    python launcher.py model.ptx arguments.npz results.npz

This file imports nothing of hlo-fusion, so a copy of it can travel with the PTX, whose last lines describe the
launches. `Runner` follows that description on any device, and `Cuda` is the one that the driver offers.
"""

from __future__ import annotations

import base64
import ctypes
import json
import sys
import threading
import zipfile
import zlib
from collections.abc import Sequence
from contextlib import closing, suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from pathlib import Path
from typing import Any, Protocol

import numpy as np

FORMAT = 2  # format 1 is the same without `trips`, `dynamic_bytes` and `cooperative`
DESCRIPTION_MARK, CONSTANTS_MARK = "// launch description: ", "// constants: "
PADDING = 64  # an atomic on a narrow element touches the whole word around it


class LaunchError(Exception):
    """There is no driver, no device or not enough memory, or a launch or an argument is not acceptable."""


class Device(Protocol):
    """One module on one device. Memory is named by addresses, and work happens in the order that it is asked for."""

    def allocate(self, size: int) -> int: ...
    def free(self, address: int) -> None: ...
    def upload(self, address: int, data: np.ndarray) -> None: ...
    def download(self, data: np.ndarray, address: int) -> None: ...
    def copy(self, target: int, source: int, size: int) -> None: ...
    def launch(self, kernel: int, addresses: Sequence[int]) -> None: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...


class Runner:
    """Sequences a module's kernels. Buffers stay on the device, and the host reads only what steers control flow."""

    def __init__(self, description: dict[str, Any], constants: bytes, device: Device) -> None:
        self.description, self.device, self._lock = description, device, threading.Lock()
        self._spaces: list[int] = []  # the arena, the constants, the parameters and the results
        try:
            arrays = description["parameters"] + description["results"]
            for size in (description["arena_bytes"], len(constants), *(array["bytes"] for array in arrays)):
                self._spaces.append(device.allocate(size + PADDING))
            if constants:
                device.upload(self._spaces[1], np.frombuffer(constants, np.uint8))
        except BaseException:
            self.close()
            raise

    def __call__(self, *arguments: Any) -> list[np.ndarray]:
        """A type that NumPy lacks, such as bfloat16, comes back as its raw bits."""
        results = [np.empty(array["shape"], _dtype(array)) for array in self.description["results"]]
        self.call(arguments, results)
        return results

    def call(self, arguments: Sequence[Any], results: Sequence[np.ndarray]) -> None:
        """Calls from several threads take turns."""
        with self._lock:
            self.upload(arguments)
            self.run()
            for result, address in zip(results, self._spaces[2 + len(arguments) :], strict=True):
                if result.size:
                    self.device.download(result, address)

    def upload(self, arguments: Sequence[Any]) -> None:
        parameters = self.description["parameters"]
        if len(arguments) != len(parameters):
            raise LaunchError(f"{self.description['name']} takes {len(parameters)} arguments, but got {len(arguments)}")
        for number, (wanted, argument) in enumerate(zip(parameters, arguments, strict=True)):
            array = np.asarray(argument, order="C")
            as_bits = _dtype(wanted).name != wanted["dtype"] and array.dtype.kind in "uV"
            typed = array.dtype.name == wanted["dtype"] or (as_bits and array.itemsize == wanted["itemsize"])
            if not typed or not array.dtype.isnative or list(array.shape) != wanted["shape"]:
                expected, given = f"{wanted['dtype']}{wanted['shape']}", f"{array.dtype}{list(array.shape)}"
                raise LaunchError(f"argument {number} must be {expected}, but is {given}")
            if array.size:
                self.device.upload(self._spaces[2 + number], array)

    def run(self) -> None:
        """Start the kernels on the arguments that were uploaded last. They may still be running afterwards."""
        self._sequence(self.description["operations"], {})

    def close(self) -> None:
        with suppress(LaunchError):
            while self._spaces:
                self.device.free(self._spaces.pop())
        self.device.close()

    def _address(self, buffer: int, rotated: dict[int, int]) -> int:
        offset = 0
        while buffer not in rotated:
            place = self.description["buffers"][buffer]
            offset += place["offset"]
            if "space" in place:
                return self._spaces[place["space"]] + offset
            buffer = place["buffer"]
        return rotated[buffer] + offset

    def _read(self, buffer: int, rotated: dict[int, int], dtype: type) -> int:
        value: np.ndarray = np.empty(1, dtype)
        self.device.download(value, self._address(buffer, rotated))
        return int(value[0])

    def _sequence(self, operations: list[dict[str, Any]], rotated: dict[int, int]) -> None:
        for step in operations:
            if step["do"] == "launch":
                self.device.launch(step["kernel"], [self._address(buffer, rotated) for buffer in step["arguments"]])
            elif step["do"] == "copy":
                target, source = self._address(step["target"], rotated), self._address(step["source"], rotated)
                if target != source:
                    self.device.copy(target, source, step["bytes"])
            elif step["do"] == "switch":
                index, branches = self._read(step["index"], rotated, np.int32), step["branches"]
                self._sequence(branches[index if 0 <= index < len(branches) else -1], rotated)
            else:
                self._loop(step, rotated)

    def _loop(self, loop: dict[str, Any], outer: dict[int, int]) -> None:
        """After each iteration, each buffer of a cycle takes the address that the next one had."""
        homes = {buffer: self._address(buffer, outer) for cycle in loop["cycles"] for buffer in cycle}
        rotated = outer | homes

        def proceeds() -> int:
            self._sequence(loop["condition"], rotated)
            return self._read(loop["predicate"], rotated, np.uint8)

        for _ in range(loop["trips"]) if "trips" in loop else iter(proceeds, 0):
            self._sequence(loop["body"], rotated)
            rotated |= {cycle[n - 1]: rotated[buffer] for cycle in loop["cycles"] for n, buffer in enumerate(cycle)}
        strays = [(homes[b], rotated[b], size) for b, size in loop["restored"] if homes[b] != rotated[b] and size]
        spares: list[int] = []
        try:
            for number, (home, current, size) in enumerate(strays):
                if any(current == other for other, _, _ in strays):  # it is in another's home
                    spares.append(self.device.allocate(size))
                    self.device.copy(spares[-1], current, size)
                    strays[number] = home, spares[-1], size
            for stray in strays:
                self.device.copy(*stray)
        finally:
            for spare in spares:
                self.device.free(spare)


def _dtype(array: dict[str, Any]) -> np.dtype[Any]:
    try:
        return np.dtype(array["dtype"])
    except TypeError:
        return np.dtype(f"u{array['itemsize']}")


_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "cuInit": (c_uint,),
    "cuGetErrorName": (c_int, POINTER(c_char_p)),
    "cuDeviceGet": (POINTER(c_int), c_int),
    "cuDeviceGetAttribute": (POINTER(c_int), c_int, c_int),
    "cuDevicePrimaryCtxRetain": (POINTER(c_void_p), c_int),
    "cuDevicePrimaryCtxRelease_v2": (c_int,),
    "cuCtxPushCurrent_v2": (c_void_p,),
    "cuCtxPopCurrent_v2": (POINTER(c_void_p),),
    "cuCtxSynchronize": (),
    "cuModuleLoadData": (POINTER(c_void_p), c_char_p),
    "cuModuleUnload": (c_void_p,),
    "cuModuleGetFunction": (POINTER(c_void_p), c_void_p, c_char_p),
    "cuFuncSetAttribute": (c_void_p, c_int, c_int),
    "cuMemAlloc_v2": (POINTER(c_uint64), c_size_t),
    "cuMemFree_v2": (c_uint64,),
    "cuMemcpyHtoD_v2": (c_uint64, c_void_p, c_size_t),
    "cuMemcpyDtoH_v2": (c_void_p, c_uint64, c_size_t),
    "cuMemcpyDtoD_v2": (c_uint64, c_uint64, c_size_t),
    "cuLaunchKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), POINTER(c_void_p)),
    "cuLaunchCooperativeKernel": (c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p)),
}
_OUT_OF_MEMORY, _NO_DEVICE = 2, 100
_MOST_THREADS, _MOST_COLUMNS, _MOST_ROWS, _MAJOR, _MINOR, _MOST_SHARED_BYTES = 1, 5, 6, 75, 76, 97
_UNITS, _COOPERATES = 16, 95
_MOST_DYNAMIC_BYTES = 8  # of a function


def load_driver() -> Any:
    try:
        return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError as error:
        raise LaunchError(f"there is no CUDA driver, so install NVIDIA's or choose another target: {error}") from None


class Driver:
    """The CUDA driver and one of its devices. `more` has the signatures of other functions that will be called."""

    def __init__(self, ordinal: int = 0, more: dict[str, tuple[Any, ...]] | None = None) -> None:
        self._library, self.device = load_driver(), c_int()
        for name, arguments in (_SIGNATURES | (more or {})).items():
            function = self._function(name)
            function.restype, function.argtypes = c_int, arguments
        self.call("cuInit", 0)
        self.call("cuDeviceGet", byref(self.device), ordinal)

    def _function(self, name: str) -> Any:
        try:
            return getattr(self._library, name)
        except AttributeError:
            raise LaunchError(f"the CUDA driver is too old to have {name}: update it") from None

    def address(self, name: str) -> int | None:
        return ctypes.cast(self._function(name), c_void_p).value

    def call(self, name: str, *arguments: Any) -> None:
        status = self._function(name)(*arguments)
        self.check(status, name, f" for {arguments[1]:,} bytes" if name in ("cuMemAlloc_v2", "cuMemAllocAsync") else "")

    def check(self, status: int, name: str, wanted: str = "") -> None:
        if status == _NO_DEVICE:
            raise LaunchError("there is no CUDA device: check nvidia-smi and CUDA_VISIBLE_DEVICES")
        if status == _OUT_OF_MEMORY:
            advice = "use smaller arrays, or if JAX holds the card set XLA_PYTHON_CLIENT_PREALLOCATE=false"
            raise LaunchError(f"out of device memory{wanted}: {advice}")
        if status:
            self._library.cuGetErrorName(status, byref(text := c_char_p()))
            raise LaunchError(f"CUDA's {name} failed with {text.value.decode() if text.value else status}")

    def attribute(self, number: int) -> int:
        value = c_int()
        self.call("cuDeviceGetAttribute", byref(value), number, self.device)
        return value.value

    @property
    def capability(self) -> int:
        return 10 * self.attribute(_MAJOR) + self.attribute(_MINOR)


def check_limits(kernel: dict[str, Any], threads: int, grid: Sequence[int], workgroup_bytes: int) -> None:
    for what, needed, limit in (
        ("threads in a group", kernel["threads"], threads),
        ("groups along x", kernel["grid"][0], grid[0]),
        ("groups along y", kernel["grid"][1], grid[1]),
        ("bytes of workgroup memory", kernel["workgroup_bytes"], workgroup_bytes),
    ):
        if needed > limit:
            raise LaunchError(f"{kernel['symbol']} needs {needed:,} {what}, and the device allows {limit:,}")


class Context:
    """A device's primary context, which is current only during each call."""

    def __init__(self, ordinal: int = 0, more: dict[str, tuple[Any, ...]] | None = None) -> None:
        self.driver, self.handle = Driver(ordinal, more), c_void_p()
        self.driver.call("cuDevicePrimaryCtxRetain", byref(self.handle), self.driver.device)

    def call(self, name: str, *arguments: Any) -> None:
        self.driver.call("cuCtxPushCurrent_v2", self.handle)
        try:
            self.driver.call(name, *arguments)
        finally:
            with suppress(LaunchError):  # after a fault this fails too, and would hide the cause
                self.driver.call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def close(self) -> None:
        with suppress(LaunchError):
            if self.handle:
                self.driver.call("cuDevicePrimaryCtxRelease_v2", self.driver.device)
        self.handle = c_void_p()


class CudaModule:
    """PTX that the driver has compiled, with the function and the grid of each kernel of its description."""

    def __init__(self, context: Context, description: dict[str, Any], ptx: bytes) -> None:
        self._context, self._handle, driver, kernels = context, c_void_p(), context.driver, description["kernels"]
        if driver.capability < int(description["arch"].removeprefix("sm_")):
            raise LaunchError(f"code for {description['arch']} cannot run on this device, an sm_{driver.capability}")
        threads, *grid, shared = map(driver.attribute, (_MOST_THREADS, _MOST_COLUMNS, _MOST_ROWS, _MOST_SHARED_BYTES))
        for kernel in kernels:
            check_limits(kernel, threads, grid, shared)
        if any(map(is_cooperative, kernels)) and not driver.attribute(_COOPERATES):
            raise LaunchError("this device cannot make a cooperative launch: compile with FUSION_DISABLE=iterate")
        self.functions, units = [c_void_p() for _ in kernels], driver.attribute(_UNITS)
        self.grids = [grid_on(units, kernel) for kernel in kernels]
        try:
            context.call("cuModuleLoadData", byref(self._handle), ptx)
            for function, kernel in zip(self.functions, kernels, strict=True):
                context.call("cuModuleGetFunction", byref(function), self._handle, kernel["symbol"].encode())
                if dynamic_bytes(kernel):
                    context.call("cuFuncSetAttribute", function, _MOST_DYNAMIC_BYTES, dynamic_bytes(kernel))
        except LaunchError:
            self.close()
            raise

    def close(self) -> None:
        with suppress(LaunchError):  # after a fault the unload fails, and only a release lets the context start afresh
            if self._handle:
                self._context.call("cuModuleUnload", self._handle)
        self._handle = c_void_p()


def dynamic_bytes(kernel: dict[str, Any]) -> int:
    """The workgroup memory that a launch must ask for."""
    return kernel.get("dynamic_bytes", 0)


def is_cooperative(kernel: dict[str, Any]) -> bool:
    return kernel.get("cooperative", False)


def grid_on(units: int, kernel: dict[str, Any]) -> tuple[int, int]:
    """The groups of a cooperative launch must all be resident, and each multiprocessor can hold one."""
    columns, rows = kernel["grid"]
    return min(columns, units) if is_cooperative(kernel) else columns, rows


class Cuda:
    """A `Device` on the first card. All work is on the default stream."""

    def __init__(self, description: dict[str, Any], ptx: bytes) -> None:
        self._kernels, self._context = description["kernels"], Context()
        self._call = self._context.call
        try:
            self._module = CudaModule(self._context, description, ptx)
        except LaunchError:
            self._context.close()
            raise

    def allocate(self, size: int) -> int:
        address = c_uint64()
        self._call("cuMemAlloc_v2", byref(address), size)
        return address.value

    def free(self, address: int) -> None:
        self.wait()
        self._call("cuMemFree_v2", address)

    def upload(self, address: int, data: np.ndarray) -> None:
        self._call("cuMemcpyHtoD_v2", address, data.ctypes.data, data.nbytes)

    def download(self, data: np.ndarray, address: int) -> None:
        self._call("cuMemcpyDtoH_v2", data.ctypes.data, address, data.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        self._call("cuMemcpyDtoD_v2", target, source, size)

    def launch(self, kernel: int, addresses: Sequence[int]) -> None:
        own = self._kernels[kernel]
        sizes = *self._module.grids[kernel], 1, own["threads"], 1, 1, dynamic_bytes(own)
        values = (c_uint64 * len(addresses))(*addresses)
        pointers = (c_void_p * len(addresses))(*(ctypes.addressof(values) + 8 * n for n in range(len(addresses))))
        name, *extra = ("cuLaunchCooperativeKernel",) if is_cooperative(own) else ("cuLaunchKernel", None)
        self._call(name, self._module.functions[kernel], *sizes, None, pointers, *extra)

    def wait(self) -> None:
        self._call("cuCtxSynchronize")

    def close(self) -> None:
        self._module.close()
        self._context.close()


def with_description(code: str, description: dict[str, Any], constants: bytes) -> str:
    """The code, followed by comments from which `load` can run it."""
    encoded = base64.b64encode(constants).decode()
    return f"{code}\n{DESCRIPTION_MARK}{json.dumps(description)}\n{CONSTANTS_MARK}{encoded}\n"


def load(path: str | Path) -> Runner:
    try:
        code, _, rest = Path(path).read_text().partition("\n" + DESCRIPTION_MARK)
        text, encoded = rest.split("\n" + CONSTANTS_MARK)
        description, constants = json.loads(text), base64.b64decode(encoded)
        usable = (description["format"], description["target"], description["constant_bytes"])
    except OSError as error:
        raise LaunchError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, KeyError, TypeError):
        raise LaunchError(f"{path} does not end with a launch description") from None
    if usable not in ((number, "cuda", len(constants)) for number in (1, FORMAT)):
        raise LaunchError(f"{path} is not whole, or is not PTX with a launch description of format 1 or {FORMAT}")
    return Runner(description, constants, Cuda(description, code.encode()))


def _read_arguments(path: str) -> list[np.ndarray]:
    try:
        with zipfile.ZipFile(path), np.load(path) as archive:  # NumPy would also take a lone array
            return list(archive.values())
    except (zipfile.BadZipFile, zlib.error, EOFError):
        raise LaunchError(f"{path} is not a whole .npz file") from None


def main(arguments: Sequence[str]) -> int:
    if len(arguments) != 3:
        print("usage: python launcher.py MODEL.ptx ARGUMENTS.npz RESULTS.npz", file=sys.stderr)
        return 2
    try:
        with closing(load(arguments[0])) as runner:
            results = runner(*_read_arguments(arguments[1]))
        np.savez(arguments[2], *results)
    except (LaunchError, OSError, ValueError, TypeError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
