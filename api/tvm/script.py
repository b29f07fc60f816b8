"""`tvm.script`."""

from loopwright.ir.builders.decorators import I, T
from loopwright.ir.text.parser import parse

ir = I
tir = tirx = s_tir = T
ir_module = I.ir_module
from_source = parse

__all__ = ["from_source", "ir", "ir_module", "s_tir", "tir", "tirx"]
