"""Target descriptions: everything that schedules and generated code may assume about a CPU."""

from __future__ import annotations

import difflib
import functools

import attrs

from loopwright.backends.llvm.lock import LOCK
from loopwright.backends.targets.host import system_of, thread_count
from loopwright.backends.targets.processors import BASELINES, PROCESSORS
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.errors import BuildError

#: The rest of the triple for another system than this machine's, by a word in the one that was given.
_SYSTEMS = {"linux": "unknown-linux-gnu", "apple-darwin": "apple-macosx11.0.0", "apple-macos": "apple-macosx11.0.0"}


@attrs.frozen(cache_hash=True)
class Target:
    """A CPU. Code may use `features` and nothing else; `cpu` only tunes it. Cache sizes are in bytes."""

    triple: str
    cpu: str
    features: frozenset[str] = attrs.field(repr=False)
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    cores: int
    is_host: bool = False
    cache_line_bytes: int = 64

    @property
    def architecture(self) -> str:
        """Either "x86_64" or "aarch64"."""
        return _architecture(self.triple)

    @property
    def vector_bytes(self) -> int:
        return 64 if "avx512bw" in self.features else 32 if "avx" in self.features else 16

    @property
    def vector_registers(self) -> int:
        return 32 if self.architecture == "aarch64" or "avx512bw" in self.features else 16

    @property
    def has_fma(self) -> bool:
        return self.architecture == "aarch64" or "fma" in self.features

    @property
    def has_masked_access(self) -> bool:
        """Whether a masked load or store of 32 or 64-bit elements is one instruction."""
        return "avx" in self.features

    @property
    def function_attributes(self) -> str:
        """The LLVM attributes that every generated function carries."""
        bits = 8 * self.vector_bytes
        return f'nounwind "tune-cpu"="{self.cpu}" "min-legal-vector-width"="{bits}" "prefer-vector-width"="{bits}"'

    def lanes(self, dtype: str) -> int:
        """The elements of `dtype` in one vector register."""
        return self.vector_bytes // size_in_bytes(dtype)

    def __str__(self) -> str:
        return "llvm" if self.is_host else f"llvm -mtriple={self.triple} -mcpu={self.cpu}"


@functools.cache
def host_target() -> Target:
    """This CPU, with all its features."""
    import llvmlite.binding as llvm

    with LOCK:
        triple, cpu = llvm.get_process_triple(), llvm.get_host_cpu_name()
    architecture = _architecture(triple)
    if architecture not in BASELINES:
        raise BuildError(f"this machine is {triple}, but only x86-64 and AArch64 are supported")
    model, system = PROCESSORS.get(cpu, PROCESSORS[_oldest_cpu(architecture, triple)]), system_of()
    if architecture == "x86_64":
        with LOCK:
            features = frozenset(name for name, present in llvm.get_host_cpu_features().items() if present)
    else:
        features = model.features | system.arm_features()
    caches = dict(enumerate(model.caches, start=1)) | system.cache_sizes()
    return Target(triple, cpu, features, caches[1], caches[2], caches[3], thread_count(), is_host=True)


def find_obstacle(target: Target) -> str | None:
    """Why this machine cannot run code for `target`."""
    host = host_target()
    if target.triple != host.triple:
        return f"it was built for {target.triple}, and this machine is {host.triple}"
    if missing := sorted(target.features - host.features):
        return f"it was built for {target.cpu}, and this CPU ({host.cpu}) lacks {', '.join(missing)}"
    return None


def runnable_target(target: Target) -> Target:
    """`target` if this machine can run its code, and otherwise this machine."""
    return host_target() if find_obstacle(target) else target


def is_another_host(target: Target) -> bool:
    """Whether it was the host of a machine that is not like this one."""
    return target.is_host and (target.cpu != host_target().cpu or find_obstacle(target) is not None)


def named_target(cpu: str | None, triple: str | None) -> Target:
    """The CPU with this name and triple. What is None is taken from this machine."""
    host = host_target()
    wanted = None if triple is None else _architecture(triple)
    if wanted is not None and wanted not in BASELINES:
        raise BuildError(f"unknown triple {triple!r}; it must begin with x86_64 or aarch64")
    if cpu in (None, "native") and wanted in (None, host.architecture) and _is_same_system(triple, host.triple):
        return host
    if cpu in (None, "generic"):
        cpu = _oldest_cpu(wanted or host.architecture, triple or host.triple)
    if cpu not in PROCESSORS:
        close = difflib.get_close_matches(str(cpu), PROCESSORS, n=3)
        hint = f"did you mean {' or '.join(close)}?" if close else f"the known ones are {', '.join(PROCESSORS)}"
        raise BuildError(f"unknown CPU {cpu!r}; {hint}")
    model = PROCESSORS[cpu]
    if wanted not in (None, model.architecture):
        raise BuildError(f"{cpu} is an {model.architecture} CPU, but the triple is {triple!r}")
    system = host.triple.partition("-")[2]
    if not _is_same_system(triple, host.triple):
        system = next((name for word, name in _SYSTEMS.items() if word in str(triple)), "")
        if not system:
            raise BuildError(f"the triple {triple!r} names neither Linux nor macOS")
    same = model.architecture == host.architecture and _is_same_system(triple, host.triple)
    return Target(
        host.triple if same else f"{model.architecture}-{system}", cpu, model.features, *model.caches, host.cores
    )


def _oldest_cpu(architecture: str, triple: str) -> str:
    return "apple-m1" if architecture == "aarch64" and "apple" in triple else BASELINES[architecture]


def _architecture(triple: str) -> str:
    name = triple.partition("-")[0]
    return "aarch64" if name == "arm64" else name


def _is_same_system(triple: str | None, host: str) -> bool:
    return triple is None or "-" not in triple or any(word in triple and word in host for word in ("linux", "apple"))
