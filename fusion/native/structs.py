"""Reading and writing ctypes records from generated code."""

from __future__ import annotations

import ctypes
from typing import Any

from emitters.values.builder import Value
from fusion.native.system import WORD, SystemBuilder

_LOW_HALF = (1 << 32) - 1


class Struct:
    """A record at an address that is known at run time.

    Memory is accessed in whole words, so a 32-bit member must be followed by padding.
    """

    def __init__(self, builder: SystemBuilder, record: Any, address: Value) -> None:
        self.builder, self.record, self.address = builder, record, address

    @staticmethod
    def local(builder: SystemBuilder, record: Any, **members: Value | int) -> Struct:
        """A struct on the stack. One of XLA's gets its size and no extension."""
        struct = Struct(builder, record, builder.local(ctypes.sizeof(record) // WORD))
        if hasattr(record, "struct_size"):
            members = {"struct_size": ctypes.sizeof(record), "extension": 0, **members}
        struct.set(**members)
        return struct

    def member(self, name: str) -> Value:
        return self.address + getattr(self.record, name).offset

    def __getitem__(self, name: str) -> Value:
        word = self.builder.load(self.member(name))
        return word if getattr(self.record, name).size == WORD else word & _LOW_HALF

    def set(self, **members: Value | int) -> None:
        for name, value in members.items():
            self.builder.store(self.member(name), value)

    def part(self, name: str) -> Struct:
        """A member that is itself a struct."""
        return Struct(self.builder, dict(self.record._fields_)[name], self.member(name))

    def follow(self, name: str, record: Any, number: Value | int = 0) -> Struct:
        """The struct that a member points to, or one of an array of them."""
        return Struct(self.builder, record, self[name] + number * ctypes.sizeof(record))

    def copy(self, source: Struct) -> None:
        for offset in range(0, ctypes.sizeof(self.record), WORD):
            self.builder.store(self.address + offset, self.builder.load(source.address + offset))
