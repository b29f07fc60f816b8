"""What loopwright asks of an operating system, with answers that need only POSIX. macOS gets these."""

from __future__ import annotations

import os
import platform


class System:
    """The facts are about this machine. The class attributes also serve code that is exported for another."""

    #: The files of `runtime/` with its code: what every process needs, and what one without Python needs too.
    sources = ("portable", "portable_standalone")
    link_options: tuple[str, ...] = ("-shared", "-lm", "-ldl", "-pthread")
    #: Whether the system may be able to say which pages of memory have been written.
    tracks_pages = False

    def allowed_cores(self) -> int:
        """The processors on which this process may run."""
        return os.cpu_count() or 1

    def physical_cores(self) -> int:
        """At least this many of them are no siblings in one core."""
        return 1

    def core_quota(self) -> int | None:
        """The cores' worth of time that a container or a job queue grants, rounded up."""
        return None

    def memory_limit(self) -> int:
        """The most bytes that this process could hold. The system may grant more, and kill it when it uses them."""
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")

    def cache_sizes(self) -> dict[int, int]:
        """The bytes of data cache at each level that the system reports."""
        return {}

    def arm_features(self) -> set[str]:
        """LLVM's names for those features of an AArch64 CPU that LLVM does not detect."""
        return set()

    def processor_model(self) -> str:
        return platform.machine()
