"""The reasons for which a primitive refuses a program."""

from __future__ import annotations

from loopwright.schedule.errors import Refusal


class StructureError(Refusal):
    """The loops or the block do not have the shape that the primitive works on."""


class CarriedDependenceError(Refusal):
    """Iterations that depend on each other would run at once, or in another order."""


class DataflowError(Refusal):
    """A load might see another value than it does now, or a store might be lost or added."""
