"""`Tensor.op`: a read-only view of the stage behind a tensor."""

from __future__ import annotations

from typing import NamedTuple

from loopwright.ir.builders.tensors import Reduction, Scan, Stage, Tensor, TensorBuffer
from loopwright.ir.stmt import BlockIter, IterKind


class Operation(NamedTuple):
    """A placeholder is its own source, and has no axes and no inputs."""

    source: Stage | Scan | TensorBuffer

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def axis(self) -> list[BlockIter]:
        if not isinstance(stage := self.source, Stage):
            return []
        return [BlockIter(var, extent) for var, extent in zip(stage.axes, stage.extents, strict=True)]

    @property
    def reduce_axis(self) -> list[BlockIter]:
        if not isinstance(stage := self.source, Stage) or not isinstance(stage.body, Reduction):
            return []
        return [BlockIter(axis.var, axis.extent, IterKind.REDUCE, axis.start) for axis in stage.body.axes]

    @property
    def input_tensors(self) -> list[Tensor]:
        return [] if isinstance(self.source, TensorBuffer) else list(map(Tensor, dict.fromkeys(self.source.inputs())))

    def __repr__(self) -> str:
        return f"<operation {self.name}>"


def operation_of(tensor: Tensor) -> Operation:
    return Operation(next(iter(tensor.buffer.stages), tensor.buffer))
