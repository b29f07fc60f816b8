"""Whole models, for inference: from ONNX or PyTorch to tasks, and from those to one compiled callable."""

import importlib
import sys
from typing import TYPE_CHECKING, TypeGuard

from loopwright.ir.lazy import load_later

if TYPE_CHECKING:
    from loopwright.models import operators
    from loopwright.models.errors import FallbackWarning, ModelError
    from loopwright.models.importing import from_onnx, from_torch
    from loopwright.models.model import Model
    from loopwright.models.onnx.backend import OnnxBackend as OnnxBackend
    from loopwright.models.runtime.executable import ModelKernel
    from loopwright.models.runtime.report import ModelReport
    from loopwright.models.tasks import Task
    from loopwright.models.tuning.result import ModelProgress, ModelTuningResult

__all__ = [
    "FallbackWarning",
    "Model",
    "ModelError",
    "ModelKernel",
    "ModelProgress",
    "ModelReport",
    "ModelTuningResult",
    "Task",
    "from_onnx",
    "from_torch",
    "operators",
]

_NAMES_BY_MODULE = {
    "errors": ("FallbackWarning", "ModelError"),
    "importing": ("from_onnx", "from_torch"),
    "model": ("Model",),
    "runtime.executable": ("ModelKernel",),
    "runtime.report": ("ModelReport",),
    "tasks": ("Task",),
    "tuning.result": ("ModelProgress", "ModelTuningResult"),
}
_load, __dir__ = load_later(globals(), _NAMES_BY_MODULE)


def __getattr__(name: str) -> object:
    if name == "OnnxBackend":  # It is not listed, since `import *` must work without the extra.
        importlib.import_module(f"{__name__}.importing").require_extra("onnx")
        return importlib.import_module(f"{__name__}.onnx.backend").OnnxBackend
    return importlib.import_module(f"{__name__}.{name}") if name == "operators" else _load(name)


def is_model(value: object) -> "TypeGuard[Model]":
    """It loads nothing: there is no model before its module is loaded."""
    module = sys.modules.get(f"{__name__}.model")
    return module is not None and isinstance(value, module.Model)
