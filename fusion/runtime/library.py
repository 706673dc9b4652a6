"""Object code, and linking it into this process."""

from __future__ import annotations

import ctypes
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any

from fusion.runtime.linker import Mapping, can_link
from hlo.errors import FusionError
from hlo.frozen import frozen

_process = ctypes.CDLL(None)


@frozen
class ObjectCode:
    """Object files that link together. `imports` names what they need of the native runtime."""

    objects: tuple[bytes, ...]
    exports: tuple[str, ...]
    imports: tuple[str, ...] = ()


class Library:
    """Object code loaded into this process. It is unloaded when the library is collected.

    `runtime` gives the address of each of the code's imports.
    """

    def __init__(self, code: ObjectCode, runtime: Callable[[str], int] | None = None) -> None:
        self.code = code
        imports = {symbol: runtime(symbol) for symbol in code.imports} if runtime else {}
        if all(map(can_link, code.objects)):
            self._mapping = Mapping(code.objects, lambda symbol: imports.get(symbol) or _in_process(symbol))
            self._addresses = {symbol: self._mapping.addresses[symbol] for symbol in code.exports}
        else:
            self._addresses = self._link_with_llvm(imports)

    def _link_with_llvm(self, imports: dict[str, int]) -> dict[str, int]:
        """Link with LLVM's JIT linker, which Arm and macOS need."""
        from llvmlite import binding as llvm

        llvm.initialize_native_target()
        llvm.initialize_native_asmprinter()
        linker = llvm.JITLibraryBuilder().add_current_process()
        for image in self.code.objects:
            linker.add_object_img(image)
        for symbol in self.code.exports:
            linker.export_symbol(symbol)
        for symbol, address in imports.items():
            linker.import_symbol(symbol, address)
        # A JIT keeps a record of each library that it ever linked, so each library has its own.
        # JITLink maps an object's sections as one, so they are always within reach of each other's relocations.
        jit = llvm.create_lljit_compiler(use_jit_link=True, suppress_errors=True)
        try:
            tracker = linker.link(jit, "library")
        except RuntimeError as error:
            raise FusionError(f"the compiled code does not link: {error}") from None
        # The tracker must go before its JIT. The collector keeps no order, but a finalizer does.
        weakref.finalize(self, _unload, tracker, jit).atexit = False
        return {symbol: tracker[symbol] for symbol in self.code.exports}

    def address(self, symbol: str) -> int:
        """Where a public function is. The address is valid while this library is alive."""
        if symbol not in self._addresses:
            raise FusionError(f"the library exports no {symbol}")
        return self._addresses[symbol]


@cache
def _in_process(symbol: str) -> int:
    try:
        return ctypes.cast(_process[symbol], ctypes.c_void_p).value or 0
    except AttributeError:
        raise FusionError(f"the compiled code does not link: nothing defines {symbol}") from None


def _unload(tracker: Any, jit: Any) -> None:
    tracker.close()
    jit.close()
