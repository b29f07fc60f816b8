"""TVM's names for what loopwright has, so that a script runs with `from loopwright import tvm`.

Nothing outside this package uses them.
"""

import sys

from loopwright.ir.builders import te
from loopwright.ir.stmt import IRModule
from loopwright.tvm import ir, runtime, script, target, testing, tir
from loopwright.tvm.equality import structural_equal, structural_hash
from loopwright.tvm.runtime import cpu, cuda, device
from loopwright.tvm.tir import build

compile = build
#: Releases have given these modules several names.
tirx = s_tir = tir
nd = runtime

_PATHS = {
    **{"te": te, "tirx": tir, "s_tir": tir, "tir.schedule": tir, "s_tir.schedule": tir},
    **{"nd": runtime, "ir.module": ir, "script.parser": script},
}
sys.modules.update({f"{__name__}.{path}": module for path, module in _PATHS.items()})

__all__ = [
    "IRModule", "build", "compile", "cpu", "cuda", "device", "ir", "nd", "runtime", "s_tir", "script",
    "structural_equal", "structural_hash", "target", "te", "testing", "tir", "tirx",
]  # fmt: skip
