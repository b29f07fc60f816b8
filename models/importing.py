"""The importers, as users call them. Each loads its library only then."""

from __future__ import annotations

import importlib.util
import os
from typing import Any

from loopwright.models.errors import ModelError
from loopwright.models.model import Model


def require_extra(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise ModelError(f'this needs the package {name}: pip install "loopwright[{name}]"')


def from_onnx(path_or_proto: str | os.PathLike[str] | Any) -> Model:
    """The model in an ONNX file, or in a `ModelProto`. The dimensions that it names stay symbolic."""
    require_extra("onnx")
    from loopwright.models.onnx.importer import import_model

    return import_model(path_or_proto)


def from_torch(module: Any, example_args: Any = (), dynamic_shapes: Any = None) -> Model:
    """A `torch.nn.Module` as `torch.export` traces it on these arguments, or an `ExportedProgram`.

    `example_args` are a tuple, or a dict by name. `dynamic_shapes` is as for `torch.export.export`. The model has its
    own copy of the weights as they are now.
    """
    require_extra("torch")
    from loopwright.models.torch.exported import import_model

    return import_model(module, example_args, dynamic_shapes)
