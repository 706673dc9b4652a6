"""A linker for the x86-64 ELF objects that LLVM makes of our modules, so that loading code needs no LLVM.

The objects are position-independent and use the small code model. All their sections go in one mapping, where each is
within reach of the others. A symbol from outside is reached through a slot that holds its address, and a jump to it.
"""

from __future__ import annotations

import ctypes
import mmap
import struct
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from hlo.errors import FusionError

_HEADER = b"\x7fELF\x02\x01", b"\x01\x00\x3e\x00"  # 64 bits and little-endian; at byte 16, relocatable and x86-64
_SECTION, _SYMBOL, _RELOCATION = struct.Struct("<IIQQQQIIQQ"), struct.Struct("<IBBHQQ"), struct.Struct("<QIIq")
_SYMBOL_TABLE, _RELOCATIONS, _ZEROS, _UNWIND_TABLE = 2, 4, 8, 0x70000001
_WRITTEN, _LOADED = 1, 2
_ABSOLUTE, _RELATIVE, _CALL, _RELATIVE_64 = 1, 2, 4, 24
_THROUGH_SLOT = 9, 41, 42, 43  # GOTPCREL, and its forms that a linker may relax
_JUMP = b"\xff\x25\x02\x00\x00\x00\xcc\xcc"  # jmp *2(%rip), which is the slot that follows
_STUB_BYTES = 16

_put_32, _put_64 = struct.Struct("<i").pack_into, struct.Struct("<q").pack_into

_libc = ctypes.CDLL(None)
_mmap = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 6)(("mmap", _libc))
_mprotect = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 3)(("mprotect", _libc))
_munmap = ctypes.CFUNCTYPE(ctypes.c_int32, *[ctypes.c_int64] * 2)(("munmap", _libc))


class _Section(NamedTuple):
    name: int
    kind: int
    flags: int
    address: int
    start: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def can_link(image: bytes) -> bool:
    return image.startswith(_HEADER[0]) and image.startswith(_HEADER[1], 16)


class _Object:
    def __init__(self, image: bytes) -> None:
        (table,), (count,) = struct.unpack_from("<Q", image, 40), struct.unpack_from("<H", image, 60)
        self.image = image
        self.sections = list(map(_Section._make, _SECTION.iter_unpack(image[table : table + count * _SECTION.size])))
        self.offsets: dict[int, int] = {}  # in the mapping, of the sections that are loaded
        symbols = next(section for section in self.sections if section.kind == _SYMBOL_TABLE)
        names = self.contents(self.sections[symbols.link])
        # Each as (name, section, offset). Local symbols come first, and have no use for a name.
        self.symbols = [
            (names[name : names.index(0, name)].decode() if number >= symbols.info else "", section, offset)
            for number, (name, _, _, section, offset, _) in enumerate(_SYMBOL.iter_unpack(self.contents(symbols)))
        ]

    def contents(self, section: _Section) -> bytes:
        return self.image[section.start : section.start + section.size]

    def place(self, end: int, written: bool) -> int:
        """Lay out the sections that are `written`, or else the others, from `end`. The result is the new end."""
        for number, section in enumerate(self.sections):
            if section.flags & (_LOADED | _WRITTEN) == _LOADED | written and section.kind != _UNWIND_TABLE:
                self.offsets[number] = _round_up(end, section.alignment or 1)
                end = self.offsets[number] + section.size
        return end


class Mapping:
    """Linked objects in this process. `outside` gives the address of a symbol that none of them defines."""

    def __init__(self, images: Sequence[bytes], outside: Callable[[str], int]) -> None:
        objects = list(map(_Object, images))
        names = dict.fromkeys(name for each in objects for name, _, _ in each.symbols if name)
        stubs, end = {name: number * _STUB_BYTES for number, name in enumerate(names)}, len(names) * _STUB_BYTES
        for each in objects:
            end = each.place(end, written=False)
        end = code_bytes = _round_up(end or 1, mmap.PAGESIZE)
        for each in objects:
            end = each.place(end, written=True)

        base = _mmap(0, end, mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)
        if base == -1:
            raise FusionError(f"out of memory for {end:,} bytes of code")
        weakref.finalize(self, _munmap, base, end).atexit = False
        memory = memoryview((ctypes.c_char * end).from_address(base)).cast("B")

        self.addresses = {
            name: base + each.offsets[section] + offset
            for each in reversed(objects)  # of a weak symbol, the first definition counts
            for name, section, offset in each.symbols
            if name and section in each.offsets
        }
        for name, stub in stubs.items():
            memory[stub : stub + len(_JUMP)] = _JUMP
            _put_64(memory, stub + len(_JUMP), self.addresses.get(name) or outside(name))
        for each in objects:
            self._fill(each, memory, base, stubs)
        if _mprotect(base, code_bytes, mmap.PROT_READ | mmap.PROT_EXEC):
            raise FusionError("the operating system does not let this process run code that it has generated")

    def _fill(self, linked: _Object, memory: memoryview, base: int, stubs: dict[str, int]) -> None:
        for number, start in linked.offsets.items():
            if (section := linked.sections[number]).kind != _ZEROS:
                memory[start : start + section.size] = linked.contents(section)
        for table in linked.sections:
            if table.kind != _RELOCATIONS or table.info not in linked.offsets:
                continue
            start = linked.offsets[table.info]
            for place, kind, symbol, addend in _RELOCATION.iter_unpack(linked.contents(table)):
                name, home, offset = linked.symbols[symbol]
                if kind in _THROUGH_SLOT:
                    target = stubs[name] + len(_JUMP)
                elif not name:
                    target = linked.offsets[home] + offset
                elif kind == _CALL and name not in self.addresses:
                    target = stubs[name]
                else:
                    target = struct.unpack_from("<q", memory, stubs[name] + len(_JUMP))[0] - base
                place += start
                if kind in (_RELATIVE, _CALL, *_THROUGH_SLOT):
                    _put_32(memory, place, target + addend - place)
                elif kind in (_ABSOLUTE, _RELATIVE_64):
                    _put_64(memory, place, target + addend + (base if kind == _ABSOLUTE else -place))
                else:
                    raise FusionError(f"the compiled code does not link: it has a relocation of type {kind}")


def _round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple
