"""PyTorch's symbolic sizes, which are SymPy expressions, as a model's sizes."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

import torch

from loopwright.models.errors import ModelError
from loopwright.models.sizes import Assumptions, Extent, Shape, count


def example_value(size: Any) -> int:
    """The value that a size had while the graph was traced. Unlike `int`, this does not fix the size to it."""
    if (value := size.node.hint if isinstance(size, torch.SymInt) else size) is None:
        raise ModelError("a size depends on the values in a tensor")
    return int(value)


def symbols_in(*sizes: Any) -> set[Any]:
    return {symbol for size in sizes if isinstance(size, torch.SymInt) for symbol in size.node.expr.free_symbols}


class Symbols:
    """`labels` names each symbol that the inputs' shapes decide."""

    def __init__(self, sizes: Assumptions, labels: Mapping[Any, str]) -> None:
        self.sizes, self._labels = sizes, labels

    def extent(self, size: Any) -> Extent:
        return self._convert(size.node.expr) if isinstance(size, torch.SymInt) else int(size)

    def shape(self, example: torch.Tensor) -> Shape:
        return tuple(map(self.extent, example.shape))

    def require(self, room: Extent) -> None:
        """Accept only calls in which `room` is not negative."""
        self.sizes.require(room, "the sizes do not meet a condition that the module was traced under")

    def require_condition(self, condition: Any) -> None:
        self.require(self._room(condition))

    def _room(self, condition: Any) -> Extent:
        """What is not negative exactly where the condition holds."""
        kind, parts = type(condition).__name__, condition.args
        if kind in ("BooleanTrue", "BooleanFalse"):
            return 0 if condition else -1
        if kind in ("And", "Or"):
            return functools.reduce(self.sizes.minimum if kind == "And" else self.sizes.maximum, map(self._room, parts))
        if not condition.is_Relational:
            raise ModelError(f"the condition {condition} on sizes is not supported")
        gap = self._convert(parts[0]) - self._convert(parts[1])
        if condition.rel_op in ("==", "!="):
            distance = self.sizes.maximum(gap, -gap)
            return -distance if condition.rel_op == "==" else distance - 1
        return {">=": gap, ">": gap - 1, "<=": -gap, "<": -gap - 1}[condition.rel_op]

    def _convert(self, expr: Any) -> Extent:
        if expr.is_Integer:
            return int(expr)
        if expr.is_Symbol:
            if expr not in self._labels:
                raise ModelError("a size depends on the values in a tensor")
            return self.sizes.size(self._labels[expr])
        kind = type(expr).__name__
        if kind in ("TruncToInt", "FloorToInt") and (scaled := self._scaled(expr.args[0])) is not None:
            return scaled
        if kind in ("Add", "Mul", "Min", "Max", "FloorDiv", "CleanDiv", "Mod", "PythonMod", "Pow", "PowByNatural"):
            match kind, list(map(self._convert, expr.args)):
                case "Add", parts:
                    return sum(parts)
                case "Mul", parts:
                    return count(parts)
                case "Min" | "Max", parts:
                    return functools.reduce(self.sizes.minimum if kind == "Min" else self.sizes.maximum, parts)
                case "FloorDiv" | "CleanDiv", [total, divisor] if divisor != 0:
                    return total // divisor
                case "Mod" | "PythonMod", [total, int(divisor)] if divisor:
                    return total % divisor
                case "Pow" | "PowByNatural", [base, int(power)] if power >= 0:
                    return count([base] * power)
        raise ModelError(f"the size {expr} is not supported")

    def _scaled(self, expr: Any) -> Extent | None:
        """A size times a scale factor, rounded down, if floats compute that product exactly."""
        factor, rest = expr.as_coeff_Mul()
        above, below = float(factor).as_integer_ratio()
        if type(rest).__name__ != "ToFloat" or not 0 < above < 2**10 or below > 2**10:
            return None
        size = self._convert(rest.args[0])
        return size * above // below if self.sizes.is_nonnegative(size) else None
