"""A kernel as an object file or a shared library with a C header. It needs only libc, libm and pthreads."""

from __future__ import annotations

import os
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from loopwright.backends.abi import BODY
from loopwright.backends.binary import Binary
from loopwright.backends.export import c_interface
from loopwright.backends.llvm.toolchain import compile_object
from loopwright.backends.runtime.services import standalone_texts
from loopwright.backends.runtime.signature import Array, Signature
from loopwright.backends.targets.cpu import Target, host_target
from loopwright.backends.targets.host import system_of
from loopwright.ir.atomic_write import replacing
from loopwright.ir.errors import ArgumentError, BuildError, brief

_LIBRARIES = (".so", ".dylib")


def export(
    signature: Signature,
    binary: Binary,
    target: Target,
    path: str | os.PathLike[str],
    name: str | None,
    frozen: Sequence[Array] = (),
) -> Path:
    """Write the code to `path` and the header beside it. Neither is touched unless both could be made.

    `frozen` are the arrays of the first parameters, which become constant data in the code.
    """
    if not isinstance(path, str | os.PathLike) or Path(path).suffix not in (".o", *_LIBRARIES):
        raise ArgumentError(
            f"export writes an object file (.o) or a shared library (.so, .dylib), but the path is {brief(path)}"
        )
    path = Path(path)
    is_library = path.suffix in _LIBRARIES
    library_name = path.stem.removeprefix("lib") if is_library else path.stem
    symbol = c_interface.choose_symbol(name, library_name, binary.generated.text)
    errors = binary.generated.errors
    texts = [f"{binary.generated.text}\n{c_interface.wrapper(signature, symbol, errors, BODY, target, frozen)}"]
    code = compile_object(texts + standalone_texts(binary.generated.text, binary.objects, target), target)
    header = path.with_suffix(".h")
    try:
        code, mode = (_link(code, target, path), 0o777) if is_library else (code, 0o666)
        with replacing(header, new_mode=0o666) as header_file, replacing(path, new_mode=mode) as code_file:
            header_file.write(c_interface.header(signature, symbol, target, frozen).encode("ascii"))
            header_file.flush()  # A full disk must show before the code has taken its place.
            code_file.write(code)
    except (OSError, ValueError) as error:
        raise BuildError(f"cannot write {path}: {getattr(error, 'strerror', None) or error}") from None
    return header


def _link(code: bytes, target: Target, path: Path) -> bytes:
    # A library of macOS records where programs are to find it, which by default is the temporary place.
    options = ["-install_name", str(path.absolute())] if "apple" in target.triple else []
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".loopwright-") as folder:
        source, result = (Path(folder, f"kernel{suffix}").absolute() for suffix in (".o", ".so"))
        source.write_bytes(code)
        command = [*_find_linker(target), "-o", str(result), str(source), *options]
        command += system_of(target.triple).link_options
        outcome = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
        if outcome.returncode != 0:
            raise BuildError(f"{command[0]} could not link the library for {target.triple}:\n{outcome.stderr.strip()}")
        return result.read_bytes()


def _find_linker(target: Target) -> list[str]:
    """`CC` if it is set, or else the usual C compilers for the target's architecture."""
    if chosen := shlex.split(os.environ.get("CC", "")):
        candidates = [chosen]
    elif target.triple == host_target().triple:
        candidates = [["cc"], ["gcc"], ["clang"]]
    else:
        candidates = [
            [f"{target.triple}-clang" if "apple" in target.triple else f"{target.architecture}-linux-gnu-gcc"]
        ]
    for command in candidates:
        if shutil.which(command[0]):
            return command
    raise BuildError(
        f"a shared library needs a C compiler as its linker, and {' or '.join(c[0] for c in candidates)} was not "
        "found; install one, name it in CC, or export an object file (.o) instead"
    )
