"""The errors that the whole project raises."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from hlo.ir import Instruction


class FusionError(Exception):
    """Bad input, or something that cannot be compiled or run. The message names the cause."""

    def __init__(self, message: str, instruction: Instruction | None = None) -> None:
        if instruction is not None:
            where = instruction.source.described() if instruction.source else ""
            message = f"{instruction.name} ({instruction.opcode}){where}: {message}"
        super().__init__(message)
        self.instruction = instruction


class UnsupportedError(FusionError):
    """A valid op or type that has no emitter. Under JAX it follows the `fallback` option."""


class DeviceError(FusionError):
    """A GPU or its driver cannot run the code. Under JAX it never becomes a fallback."""
