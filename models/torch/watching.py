"""Whether some memory has changed, by whatever means.

PyTorch's version counters miss writes through `.data` and through NumPy, and to read all weights takes as long as a
small model's call. So we ask the system which pages were written, and compare only the bytes on those. Where it cannot
tell, every page counts as written, which is slower and as right.
"""

from __future__ import annotations

import bisect
import ctypes
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Sequence

from loopwright.models.torch.pages import PAGE, Scan, Span, find_pages, shared_spans, spans_in

#: One scan passes over a gap of up to this many bytes in less time than another scan takes to start.
_GAP = 2**22
#: Up to this many bytes, a comparison is quicker than a scan.
_FEW = 2**16

_WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()
_LOCK = threading.Lock()


class Watch:
    """Remembers what `spans` hold now. They must still be allocated whenever `has_changed` is called."""

    def __init__(self, spans: Iterable[Span]) -> None:
        self._spans = _merged(span for span in spans if span[0] < span[1])
        self._scan: Scan | None = None
        self._is_changed, self._doubts_edges, self._found = False, False, b""
        #: The parts that are compared in every call, and those that are compared once their page has been written.
        self._compared: list[tuple[bytes, memoryview]] = []
        self._edges: dict[Span, bytes] = {}
        self._insides: list[Span] = []
        pages = find_pages() if sum(end - start for start, end in self._spans) > _FEW else None
        with _LOCK:
            shared = shared_spans() if pages else []
            for other in _WATCHES if pages else ():
                other._take_note()  # The new marks may be on its pages too, and would hide what was written there.
                other._doubts_edges = True  # Another thread may write there before the marks are made.
            marked = []
            for span in self._spans:
                whole = (span[0] // PAGE * PAGE, -(-span[1] // PAGE) * PAGE)
                if pages and not _meets(span, shared) and pages.mark(whole):
                    marked.append(whole)
                    self._divide(span)
                else:
                    self._compared.append((bytes(_memory(span)), _memory(span)))
            self._scan = Scan(pages, _merged(marked, _GAP)) if pages and marked else None
            _WATCHES.add(self)

    def has_changed(self) -> bool:
        """It may also say so of bytes that were written with the values that they had."""
        with _LOCK:
            self._take_note()
            if self._doubts_edges:
                self._is_changed |= not all(before.startswith(_memory(edge)) for edge, before in self._edges.items())
                self._doubts_edges = False
            return self._is_changed or not all(itertools.starmap(bytes.startswith, self._compared))

    def _divide(self, span: Span) -> None:
        """A page at either end also holds the data of others, so a write to it may mean nothing."""
        start, end = span
        low = min(-(-start // PAGE) * PAGE, end)
        high = max(end // PAGE * PAGE, low)
        self._edges |= {edge: bytes(_memory(edge)) for edge in ((start, low), (high, end)) if edge[0] < edge[1]}
        self._insides += [(low, high)] * (low < high)

    def _take_note(self) -> None:
        """It reads none of the watched memory, which may have been freed."""
        if self._scan is None or self._is_changed or (found := self._scan.run()) == self._found:
            return
        self._found, written = found, spans_in(found)
        self._is_changed = any(_meets(inside, written) for inside in self._insides)
        for edge in [edge for edge in self._edges if _meets(edge, written)]:
            self._compared.append((self._edges.pop(edge), _memory(edge)))


def _memory(span: Span) -> memoryview:
    return memoryview((ctypes.c_char * (span[1] - span[0])).from_address(span[0]))


def _merged(spans: Iterable[Span], gap: int = 0) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1] + gap:
            merged[-1] = merged[-1][0], max(merged[-1][1], end)
        else:
            merged.append((start, end))
    return merged


def _meets(span: Span, others: Sequence[Span]) -> bool:
    """`others` are in order, and apart."""
    after = bisect.bisect_left(others, (span[1], 0))
    return after > 0 and others[after - 1][1] > span[0]


def _after_fork() -> None:
    """A child has no marks, and its descriptors still speak of the parent's memory."""
    for watch in _WATCHES:
        watch._is_changed |= watch._scan is not None
    _LOCK.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_LOCK.acquire, after_in_parent=_LOCK.release, after_in_child=_after_fork)
