"""Have one loaded library call other functions in place of the C library's, for a while.

A library calls such a function through a pointer in its own data, which the loader has filled in.
Changing that pointer leaves the rest of the process as it is.
"""

import contextlib
import ctypes
import mmap
import os
import struct
from collections.abc import Iterator

_LIBC = ctypes.CDLL(None, use_errno=True)
_LOADED, _READ_ONLY_ONCE_LOADED, _WRITABLE = 1, 0x6474E552, 2  # ELF's PT_LOAD, PT_GNU_RELRO, PF_W
_WORD = 8


@contextlib.contextmanager
def pointers_of(member: object) -> Iterator["_Pointers"]:
    """Those of the library that has the function `member`. They are restored after the block."""
    pointers = _Pointers(_address(member))
    try:
        yield pointers
    finally:
        pointers.restore()


class _Pointers:
    """Setting an attribute to a C function redirects the calls of that name."""

    _data: list[range]
    _protected: list[range]
    _originals: dict[int, int]

    def __init__(self, inside: int) -> None:
        found = (ctypes.c_size_t * 4)()  # a Dl_info, whose second field is where the library begins
        _LIBC.dladdr(ctypes.c_void_p(inside), found)
        start, data, protected = found[1], [], []
        table, size, count = struct.unpack("32xQ14xHH", ctypes.string_at(start, 58))
        with open(ctypes.string_at(found[0]), "rb") as file:  # the table need not be in memory
            for n in range(count):
                header = os.pread(file.fileno(), 48, table + n * size)
                kind, flags, at, length = struct.unpack("II8xQ16xQ", header)
                if kind == _LOADED and flags & _WRITABLE:
                    data.append(range(start + at, start + at + length))
                elif kind == _READ_ONLY_ONCE_LOADED:
                    protected.append(range(_page(start + at), _page(start + at + length)))
        vars(self).update(_data=data, _protected=protected, _originals={})

    def __setattr__(self, name: str, function: object) -> None:
        original = _address(getattr(_LIBC, name))
        for segment in self._data:
            contents, at = ctypes.string_at(segment.start, len(segment)), -1
            while (at := contents.find(struct.pack("Q", original), at + 1)) >= 0:
                if segment[at] % _WORD == 0:
                    self._originals[segment[at]] = original
                    self._write(segment[at], _address(function))

    def restore(self) -> None:
        for at, original in self._originals.items():
            self._write(at, original)

    def _write(self, at: int, value: int) -> None:
        if is_protected := any(at in pages for pages in self._protected):
            _protect(at, mmap.PROT_READ | mmap.PROT_WRITE)
        ctypes.memmove(at, struct.pack("Q", value), _WORD)
        if is_protected:
            _protect(at, mmap.PROT_READ)


def _address(function: object) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0  # type: ignore[arg-type]


def _page(at: int) -> int:
    return at - at % mmap.PAGESIZE


def _protect(at: int, access: int) -> None:
    if _LIBC.mprotect(ctypes.c_void_p(_page(at)), ctypes.c_size_t(mmap.PAGESIZE), access):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
