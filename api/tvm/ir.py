"""`tvm.ir`."""

from loopwright.ir.stmt import IRModule
from loopwright.tvm.equality import assert_structural_equal, structural_equal

__all__ = ["IRModule", "assert_structural_equal", "structural_equal"]
