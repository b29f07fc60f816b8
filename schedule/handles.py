"""The handles that primitives take and return. They are the random variables of the schedule's trace."""

from loopwright.trace.variables import BlockRV, ExprRV, LoopRV

__all__ = ["BlockRV", "ExprRV", "IntLike", "LoopRV"]

#: An integer, a sampled one, or an expression over sampled ones.
IntLike = int | ExprRV
