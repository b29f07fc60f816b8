"""The disk cache of machine code.

An entry is a file named by the hash of its key, holding a checksum and the content. It is written under another name
and renamed, so no reader sees half of one; an entry that fails its checksum is a miss. The cache is never needed: any
trouble with the disk is a miss too. Entries are run as code, so a folder that another user can write is not used.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import importlib.util
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from loopwright.ir.atomic_write import replacing

MAX_BYTES = 256 * 2**20
_SUFFIX = ".lwc"
_DIGEST_BYTES = 32
_LAYERS = ("ir", "trace", "schedule", "backends", "tuning", "models")


def fetch(key: Sequence[str], make: Callable[[], bytes]) -> bytes:
    """The content stored under `key`, or else `make()`, which is then stored."""
    folder = find_folder()
    if folder is None:
        return make()
    name = hashlib.sha256(repr(tuple(key)).encode()).digest()
    path = folder / (name.hex() + _SUFFIX)
    content = _read(path, name)
    if content is None:
        content = make()
        _write(path, _checksum(name, content) + content)
        if name[0] % 16 == 0:  # Listing the folder on every write would cost more than a build.
            trim(folder, MAX_BYTES)
    return content


def find_folder() -> Path | None:
    """`LOOPWRIGHT_CACHE_DIR`, or loopwright in the user's cache folder. An empty variable turns the cache off."""
    chosen = os.environ.get("LOOPWRIGHT_CACHE_DIR")
    if chosen == "":
        return None
    try:
        folder = Path(chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "loopwright"))
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
    except (OSError, RuntimeError):
        return None
    return folder if status.st_uid == os.geteuid() and not status.st_mode & 0o002 else None


def trim(folder: Path, limit: int) -> None:
    """Remove the entries that were used longest ago, until the rest take at most `limit` bytes."""
    entries = []
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(OSError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            with contextlib.suppress(OSError):
                path.unlink()


@functools.cache
def compiler_version() -> str:
    """A text that changes whenever the code that makes kernels does, in a release or in a checkout."""
    import llvmlite

    digest = hashlib.sha256(repr((llvmlite.__version__, _isl_release())).encode())
    for package in ("loopwright", *(f"loopwright.{layer}" for layer in _LAYERS)):
        for path in _source_files(_folder_of(package)):
            with open(path, "rb", buffering=0) as file:
                digest.update(os.path.basename(path).encode() + b"\0" + file.read() + b"\0")
    return digest.hexdigest()


def _folder_of(package: str) -> str:
    spec = importlib.util.find_spec(package)
    assert spec is not None and spec.origin is not None
    return os.path.dirname(spec.origin)


def _source_files(folder: str, skipped: Sequence[str] = _LAYERS) -> Iterator[str]:
    """Where the package is installed, the layers lie inside its folder. They are left out, as in a checkout."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".ll")):
            yield entry.path
        elif entry.is_dir() and entry.name not in ("__pycache__", *skipped):
            yield from _source_files(entry.path, ())


def _isl_release() -> list[str]:
    """From the names of its installed folders, since to import islpy or its metadata takes longer than a build."""
    return sorted(name for name in os.listdir(os.path.dirname(_folder_of("islpy"))) if name.startswith("islpy"))


def _checksum(name: bytes, content: bytes) -> bytes:
    return hashlib.sha256(name + content).digest()


def _read(path: Path, name: bytes) -> bytes | None:
    try:
        with path.open("rb") as file:
            is_ours = os.fstat(file.fileno()).st_uid == os.geteuid()
            checksum, content = file.read(_DIGEST_BYTES), file.read()
    except OSError:
        return None
    if not is_ours or checksum != _checksum(name, content):
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return content


def _write(path: Path, data: bytes) -> None:
    # The draft has the suffix too, so that `trim` clears away what a killed process left.
    with contextlib.suppress(OSError), replacing(path, new_mode=0o600, is_durable=False, draft_suffix=_SUFFIX) as file:
        file.write(data)
