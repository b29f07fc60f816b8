"""Arguments from .npy and .npz files, and results to them. Pickled objects are never loaded."""

from __future__ import annotations

import argparse
import os
import tokenize
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from loopwright import ArgumentError, PrimFunc
from loopwright.backends.runtime.signature import Signature
from loopwright.ir.atomic_write import replacing
from loopwright.ir.expr import Buffer, Var


def add_input_option(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--input",
        action="extend",
        nargs="+",
        default=[],
        metavar="FILE",
        help=".npy files in the order of the parameters, or .npz files by parameter name (default: random data)",
    )


def given_arguments(func: PrimFunc, paths: Sequence[str]) -> list[Any]:
    """One argument for each parameter. Outputs that the files lack start as zeros."""
    signature, given = Signature.of(func), read_arguments(func, paths)
    if missing := [param.name for param in func.params if param not in given and param not in signature.outputs]:
        raise ArgumentError(f"the input files have nothing for {', '.join(missing)}")
    absent = [param for param in func.params if isinstance(param, Buffer) and param not in given]
    present = Signature.of(attrs.evolve(func, params=tuple(param for param in func.params if param in given)))
    checked = present.assign([given[param] for param in present.params], {})
    sizes = signature.infer_sizes(checked)
    checked.update({param: np.zeros(signature.shape_of(param, sizes), param.dtype) for param in absent})
    return [checked[param] for param in func.params]


def read_arguments(func: PrimFunc, paths: Sequence[str]) -> dict[Buffer | Var, Any]:
    """The arrays of an .npz go to the parameters of their names. All others fill the remaining parameters in order."""
    by_name = {param.name: param for param in func.params}
    given: dict[Buffer | Var, Any] = {}
    unnamed = []
    for path in paths:
        for name, array in _load(path).items():
            if name not in by_name and name.removeprefix("arr_").isdecimal():
                unnamed.append(array)
            elif name not in by_name:
                raise ArgumentError(f"{path} holds {name!r}, but the parameters are {', '.join(by_name)}")
            elif given.setdefault(by_name[name], array) is not array:
                raise ArgumentError(f"{name} is given twice")
    remaining = [param for param in func.params if param not in given]
    if len(unnamed) > len(remaining):
        raise ArgumentError(f"there are {len(unnamed) + len(given)} arrays for the parameters {', '.join(by_name)}")
    given |= dict(zip(remaining, unnamed, strict=False))
    # A .npy file cannot name bfloat16, so np.save calls its elements two plain bytes.
    return given | {p: x.view(p.dtype) for p, x in given.items() if p.dtype == "bfloat16" and x.dtype == "V2"}


def _load(path: str) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            if not file.read(6).startswith((b"\x93NUMPY", b"PK")):
                raise ArgumentError(f"{path} is not a .npy or .npz file; write one with np.save or np.savez")
            file.seek(0)
            loaded = np.load(file, allow_pickle=False)
            arrays = {"arr_0": loaded} if isinstance(loaded, np.ndarray) else dict(loaded)
    except (OSError, ValueError, EOFError, SyntaxError, tokenize.TokenError, zipfile.BadZipFile, zlib.error) as error:
        raise ArgumentError(f"cannot read {path}: {getattr(error, 'strerror', None) or error}") from None
    if not all(isinstance(array, np.ndarray) for array in arrays.values()):
        raise ArgumentError(f"{path} is an archive that holds files other than arrays")
    return {name: np.array(array, array.dtype.newbyteorder("="), order="C") for name, array in arrays.items()}


def check_output_path(path: str, names: Sequence[str]) -> None:
    if not path.lower().endswith((".npy", ".npz")):
        raise ArgumentError(f"the output file must end in .npy or .npz, but is {path}")
    if path.lower().endswith(".npy") and len(names) != 1:
        raise ArgumentError(f"a .npy file holds one array, but the outputs are {', '.join(names) or 'none'}; use .npz")
    if not os.path.isdir(os.path.dirname(path) or "."):
        raise ArgumentError(f"cannot write {path}: its folder does not exist")


def write_results(path: str, results: Mapping[str, Any]) -> None:
    """Replace the file, or leave it whole."""
    try:
        with replacing(path) as file:
            if path.lower().endswith(".npy"):
                np.save(file, *results.values())
            else:  # np.savez would take an array named "file" for its own argument.
                with zipfile.ZipFile(file, "w") as archive:
                    for name, array in results.items():
                        with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                            np.save(member, array)
    except OSError as error:
        raise ArgumentError(f"cannot write {path}: {error.strerror}") from None
