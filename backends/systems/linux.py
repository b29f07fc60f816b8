"""What Linux says about this machine: affinity, control groups, /proc and /sys."""

from __future__ import annotations

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path

from loopwright.backends.systems.portable import System

_ARM_FEATURES = {"asimdhp": "fullfp16", "asimddp": "dotprod", "atomics": "lse", "i8mm": "i8mm"}


class Linux(System):
    sources = ("linux", "linux_standalone")
    link_options = ("-shared", "-lm", "-pthread", "-Wl,-z,nodelete")  # Workers sleep in it, so it must stay mapped.
    tracks_pages = True

    def __init__(self, root: Path = Path("/")) -> None:
        self._root = root

    def allowed_cores(self) -> int:
        return len(os.sched_getaffinity(0))

    def physical_cores(self) -> int:
        path = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
        return len({self._read(path.format(cpu)) for cpu in os.sched_getaffinity(0)})

    def core_quota(self) -> int | None:
        """The tightest of this process's control group and its ancestors."""
        quotas = []
        for folder in self._group_folders("cpu"):
            words = (self._read(folder / "cpu.max") or self._read(folder / "cpu.cfs_quota_us")).split()
            if len(words) == 1:
                words.append(self._read(folder / "cpu.cfs_period_us"))
            if len(words) == 2 and all(word.isdigit() and int(word) > 0 for word in words):
                quotas.append(math.ceil(int(words[0]) / int(words[1])))
        return min(quotas, default=None)

    def memory_limit(self) -> int:
        folders = self._group_folders("memory")
        texts = (self._read(each / "memory.max") or self._read(each / "memory.limit_in_bytes") for each in folders)
        return min([super().memory_limit(), *(int(text) for text in texts if text.isdigit())])

    def cache_sizes(self) -> dict[int, int]:
        sizes = {}
        for index in range(4):
            folder = Path(f"sys/devices/system/cpu/cpu0/cache/index{index}")
            if self._read(folder / "type") in ("Data", "Unified"):
                with contextlib.suppress(ValueError):
                    if size := int(self._read(folder / "size").removesuffix("K")) * 1024:
                        sizes[int(self._read(folder / "level"))] = size
        return sizes

    def arm_features(self) -> set[str]:
        return {_ARM_FEATURES[word] for word in self._cpu_field("Features").split() if word in _ARM_FEATURES}

    def processor_model(self) -> str:
        return self._cpu_field("model name|CPU part") or super().processor_model()

    def _cpu_field(self, names: str) -> str:
        found = re.search(rf"^(?:{names})\s*:\s*(.+)$", self._read("proc/cpuinfo"), re.MULTILINE)
        return found[1].strip() if found else ""

    def _group_folders(self, controller: str) -> Iterator[Path]:
        for line in self._read("proc/self/cgroup").splitlines():
            controllers, _, group = line.partition(":")[2].partition(":")
            if not controllers or controller in controllers.split(","):
                # Red Hat's kernels list these two in the other order than the mount's name has them.
                path, mount = Path(group.lstrip("/")), controllers.replace("cpuacct,cpu", "cpu,cpuacct")
                yield from (Path("sys/fs/cgroup", mount, ancestor) for ancestor in (path, *path.parents))

    def _read(self, path: Path | str) -> str:
        try:
            return (self._root / path).read_text(errors="replace").strip()
        except OSError:
            return ""
