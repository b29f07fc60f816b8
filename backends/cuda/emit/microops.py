"""The micro-op graph of one launch. It has scalars only, and a barrier is a FENCE on all memory that threads share."""

from __future__ import annotations

import math

from loopwright.backends.cuda.nodes import Barrier, has_barrier
from loopwright.backends.cuda.pipeline import Launch
from loopwright.backends.lowering.nodes import Allocate, written_buffers
from loopwright.backends.microops.build import GraphBuilder
from loopwright.backends.microops.indices import Linear
from loopwright.backends.microops.memory.accesses import Allocation
from loopwright.backends.microops.memory.state import Storage
from loopwright.backends.microops.nodes import POINTER, Op, Region
from loopwright.backends.targets.gpu import AXES, AXIS_LIMITS
from loopwright.ir.arith.index import to_index
from loopwright.ir.dtypes import size_in_bytes
from loopwright.ir.expr import Buffer
from loopwright.ir.stmt import For, Stmt, While


def build_launch_graph(launch: Launch, errors: dict[str, int]) -> Region:
    """`errors` numbers the failures of all launches. The position along `AXES[k]` is a SIZE with the slot `~k`."""
    builder = _LaunchBuilder(launch)
    builder.expressions.errors = errors
    builder.statement(launch.program.body)
    return builder.graph.root


class _LaunchBuilder(GraphBuilder):
    def __init__(self, launch: Launch) -> None:
        super().__init__(launch.program, launch.slots)
        self._fenced = [buffer for buffer in written_buffers(launch.program.body) if buffer in launch.slots]
        for buffer, slot in launch.slots.items():
            if isinstance(buffer, Buffer) and buffer not in self.accesses.allocations:
                pointer = self.graph.unique(Op.PARAMETER, POINTER, 1, (), slot, self.graph.root)
                self.accesses.allocations[buffer] = Allocation(pointer)

    def statement(self, stmt: Stmt) -> None:
        if isinstance(stmt, Barrier):
            self.memory.barrier(self._fenced)
        elif isinstance(stmt, For) and stmt.thread is not None:
            self._position(stmt, stmt.thread)
        elif isinstance(stmt, Allocate):
            self._local(stmt)
        else:
            super().statement(stmt)

    def _position(self, loop: For, axis: str) -> None:
        most = min(self.indices.evaluate(to_index(loop.extent)).bounds()[1], AXIS_LIMITS[axis])
        node = self.graph.unique(Op.SIZE, "int64", 1, (), ~AXES.index(axis), self.graph.root)
        self._iteration(loop, Linear.of(node.within(0, most - 1)))

    def _local(self, stmt: Allocate) -> None:
        buffer = stmt.buffer
        if buffer not in self.accesses.allocations:
            size = math.prod(max(to_index(extent).constant, 1) for extent in stmt.shape) * size_in_bytes(buffer.dtype)
            pointer = self.graph.unique(Op.STACK, POINTER, 1, (), size, self.graph.root)
            self.accesses.allocations[buffer] = Allocation(pointer)
        self.statement(stmt.body)
        self.memory.release(buffer)

    def _written(self, loop: For | While) -> list[Storage]:
        return [*super()._written(loop), *(self._fenced if has_barrier(loop) else ())]
