"""Which pages of this process's memory have been written, as Linux 6.7 and later can tell without reading them.

A page that is marked through a userfaultfd takes one fault at its next write, in which the kernel itself clears the
mark and goes on. No thread or signal handler of ours is involved. A scan of the page tables finds the unmarked pages.
Whatever loses a mark, such as unmapping the memory, makes a page count as written.
"""

from __future__ import annotations

import ctypes
import functools
import mmap
import os
import platform
import struct
from collections.abc import Sequence

from loopwright.backends.targets.host import system_of

#: The addresses from the first up to the second.
Span = tuple[int, int]
PAGE = mmap.PAGESIZE

_USERFAULTFD = {"x86_64": 323, "aarch64": 282}
_USER_MODE_ONLY, _API_VERSION = 1, 0xAA
#: UFFD_FEATURE_WP_UNPOPULATED and UFFD_FEATURE_WP_ASYNC.
_FEATURES = 1 << 13 | 1 << 15
_API, _REGISTER, _WRITEPROTECT, _PAGEMAP_SCAN = 0xC018AA3F, 0xC020AA00, 0xC018AA06, 0xC0606610
_REGISTER_FOR_WRITES, _PROTECT, _IS_WRITTEN = 2, 1, 2
_REGION = struct.Struct("3Q")


class Pages:
    """The descriptors are those of one process, and stay open."""

    def __init__(self, faults: int, tables: int) -> None:
        import fcntl

        self._ioctl, self._faults, self._tables = fcntl.ioctl, faults, tables
        self._ioctl(faults, _API, struct.pack("3Q", _API_VERSION, _FEATURES, 0))

    def mark(self, span: Span) -> bool:
        """Make these whole pages count as not written. False if that cannot be done."""
        start, end = span
        try:
            self._ioctl(self._faults, _REGISTER, struct.pack("4Q", start, end - start, _REGISTER_FOR_WRITES, 0))
            self._ioctl(self._faults, _WRITEPROTECT, struct.pack("3Q", start, end - start, _PROTECT))
        except OSError:
            return False
        return True

    def scan(self, request: bytearray) -> int:
        return int(self._ioctl(self._tables, _PAGEMAP_SCAN, request))


class Scan:
    """A prepared search of some whole pages, with room for the longest answer. For one thread at a time."""

    def __init__(self, pages: Pages, spans: Sequence[Span]) -> None:
        room = max((end - start) // PAGE for start, end in spans) // 2 + 2
        self._pages, self._regions = pages, mmap.mmap(-1, room * _REGION.size, mmap.MAP_PRIVATE)
        at = ctypes.addressof(ctypes.c_char.from_buffer(self._regions))
        wanted = (0, _IS_WRITTEN, 0, _IS_WRITTEN)
        self._requests = [bytearray(struct.pack("12Q", 96, 0, *span, 0, at, room, 0, *wanted)) for span in spans]

    def run(self) -> bytes:
        """The written pages, in a form that is quick to compare, and that `spans_in` reads."""
        scan, regions = self._pages.scan, self._regions
        return b"".join([regions[: scan(request) * _REGION.size] for request in self._requests])


def spans_in(found: bytes) -> list[Span]:
    return [(start, end) for start, end, _ in _REGION.iter_unpack(found)]


def shared_spans() -> list[Span]:
    """The mappings that another process can write to, which our page tables would not show."""
    with open("/proc/self/maps", "rb") as lines:
        ends = (fields[0].split(b"-") for fields in map(bytes.split, lines) if fields[1].endswith(b"s"))
        return [(int(start, 16), int(end, 16)) for start, end in ends]


def find_pages() -> Pages | None:
    """None on other systems, and where a sandbox does not allow it."""
    return _open(os.getpid())


@functools.cache
def _open(process: int) -> Pages | None:
    if not system_of().tracks_pages or platform.machine() not in _USERFAULTFD:
        return None
    faults = ctypes.CDLL(None).syscall(_USERFAULTFD[platform.machine()], os.O_CLOEXEC | _USER_MODE_ONLY)
    if faults < 0:
        return None
    opened = [faults]
    try:
        opened.append(os.open("/proc/self/pagemap", os.O_RDONLY))
        if _sees_a_write(pages := Pages(*opened)):
            return pages
    except OSError:
        pass
    for descriptor in opened:
        os.close(descriptor)
    return None


def _sees_a_write(pages: Pages) -> bool:
    """A system that only imitates Linux might accept the requests and do nothing."""
    with mmap.mmap(-1, PAGE, mmap.MAP_PRIVATE) as memory:
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        scan, memory[0] = Scan(pages, [span := (start, start + PAGE)]), 1
        is_clean = pages.mark(span) and not scan.run()
        memory[0] = 2
        return is_clean and spans_in(scan.run()) == [span]
