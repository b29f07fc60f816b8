"""`tvm.ir`."""

from loopwright.ir.stmt import IRModule
from loopwright.tvm.equality import assert_structural_equal, structural_equal, structural_hash

__all__ = ["IRModule", "assert_structural_equal", "structural_equal", "structural_hash"]
