"""Links an x86-64 ELF object file into this process, so that cached code runs without LLVM.

Loading LLVM takes a fifth of a first call. Its JIT uses the large code model, in which every
reference is an absolute address, so linking is only copying sections and filling in addresses.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import struct
from collections.abc import Mapping
from ctypes import c_int, c_int64, c_size_t
from typing import NamedTuple

_HEADER = struct.Struct("<6s10xHH20xQ12xHH")
_KIND = b"\x7fELF\x02\x01", 1, 62
"""The header of a 64-bit, little-endian, relocatable file for x86-64."""
_SECTION, _SYMBOL = struct.Struct("<4xIQ8xQQIIQ8x"), struct.Struct("<I2xHQ8x")
_RELOCATION, _ADDRESS = struct.Struct("<QIIq"), struct.Struct("<q")
_SHT_SYMTAB, _SHT_RELA, _SHF_WRITE, _SHF_ALLOC, _SHN_UNDEF, _R_X86_64_64 = 2, 4, 1, 2, 0, 1


class _Section(NamedTuple):
    type: int
    flags: int
    offset: int
    size: int
    link: int
    """For a table of symbols, the section of their names."""
    info: int
    """For a table of relocations, the section that they change."""
    alignment: int

    def read(self, code: bytes) -> bytes:
        return code[self.offset : self.offset + self.size]


def link(code: bytes, entry: str, symbols: Mapping[str, int]) -> int | None:
    """The address of `entry`, or None if the file needs more of a linker than this is.

    The code may refer to `symbols` and to the C library. It stays for the life of the process.
    """
    magic, kind, machine, table, count, _ = _HEADER.unpack_from(code)
    if (magic, kind, machine) != _KIND:
        return None
    headers = code[table : table + count * _SECTION.size]
    sections = list(map(_Section._make, _SECTION.iter_unpack(headers)))
    image, starts = bytearray(), {}
    for number, section in enumerate(sections):
        if section.flags & _SHF_ALLOC:
            if section.flags & _SHF_WRITE or section.alignment > mmap.PAGESIZE:
                return None
            image += bytes(-len(image) % max(section.alignment, 1))
            starts[number] = len(image)
            image += section.read(code)

    (listed,) = (section for section in sections if section.type == _SHT_SYMTAB)
    names = sections[listed.link].read(code)
    own = [
        (names[name : names.index(0, name)].decode(), section, value)
        for name, section, value in _SYMBOL.iter_unpack(listed.read(code))
    ]
    # Each patch is a place in the image, and an address, which may count from the image's start.
    patches: list[tuple[int, int, bool]] = []
    for each in (x for x in sections if x.type == _SHT_RELA and x.info in starts):
        for place, kind, symbol, addend in _RELOCATION.iter_unpack(each.read(code)):
            name, home, value = own[symbol]
            if home in starts:
                address = starts[home] + value
            else:
                address = (symbols.get(name) or _in_libc(name)) if home == _SHN_UNDEF else 0
            if kind != _R_X86_64_64 or not (address or home in starts):
                return None
            patches.append((starts[each.info] + place, address + addend, home in starts))

    # Python's own mappings end with the interpreter, when XLA may still be running a kernel.
    private, writable = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, mmap.PROT_READ | mmap.PROT_WRITE
    if (base := _libc().mmap(0, len(image), writable, private, -1, 0)) == -1:
        return None
    for place, address, is_relative in patches:
        _ADDRESS.pack_into(image, place, address + base * is_relative)
    ctypes.memmove(base, bytes(image), len(image))
    if _libc().mprotect(base, len(image), mmap.PROT_READ | mmap.PROT_EXEC):
        return None
    (start,) = (starts[home] + value for name, home, value in own if name == entry)
    return int(base + start)


def _in_libc(name: str) -> int:
    return ctypes.cast(getattr(_libc(), name, None) or 0, ctypes.c_void_p).value or 0


@functools.cache
def _libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None)
    library.mmap.argtypes = c_int64, c_size_t, c_int, c_int, c_int, c_int64
    library.mmap.restype = c_int64
    library.mprotect.argtypes = c_int64, c_size_t, c_int
    return library
