"""The reference interpreter. It uses no simplifier and shares no code with the back ends."""

from loopwright.ir.interpreter.statements import interpret

__all__ = ["interpret"]
