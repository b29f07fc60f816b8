"""Index maps: functions from the indices of a point to other indices, held as expressions."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import attrs
import numpy as np

from loopwright.ir import operators
from loopwright.ir.arith.index import constant, to_index
from loopwright.ir.arith.ranges import Ranges
from loopwright.ir.errors import ArgumentError, ParseError
from loopwright.ir.expr import Binary, Call, Cast, Const, Expr, Var, integer, is_index
from loopwright.ir.limits import MAX_FORMULA_DEPTH, MAX_FORMULA_NODES, MAX_RANK
from loopwright.ir.maps.inverse import BoundMap
from loopwright.ir.maps.source import Lambda, call_function, read_lambda
from loopwright.ir.text.expression_printer import Names, format_expr
from loopwright.ir.visit import expr_depth, fold_expr, loads_in, rewrite_expr, tree_size, walk_expr

_NUMPY: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": np.add, "-": np.subtract, "*": np.multiply, "//": np.floor_divide, "%": np.mod},
    **{"min": np.minimum, "max": np.maximum},
}


@attrs.frozen(eq=False, repr=False)
class IndexMap:
    """`final_indices` as functions of `initial_indices`. Make one with `from_func`; primitives also take the function.

    Any other variable in it is one of `symbols`, which stand for sampled integers, or a size of the program, by name.
    """

    initial_indices: tuple[Var, ...]
    final_indices: tuple[Expr, ...]
    symbols: Mapping[Var, Any] = attrs.field(factory=dict)

    def __attrs_post_init__(self) -> None:
        sides = ((self.initial_indices, Var), (self.final_indices, Expr))
        if not all(isinstance(side, tuple) and all(isinstance(x, kind) for x in side) for side, kind in sides):
            raise ArgumentError("an index map holds tuples of variables and expressions; use IndexMap.from_func")
        if max(len(self.initial_indices), len(self.final_indices)) > MAX_RANK:
            raise ArgumentError(f"an index map may have at most {MAX_RANK} indices on each side")
        if sum(map(tree_size, self.final_indices)) > MAX_FORMULA_NODES:
            raise ArgumentError(f"an index map may have at most {MAX_FORMULA_NODES} operators and operands")
        if max(map(expr_depth, self.final_indices), default=0) > MAX_FORMULA_DEPTH:
            raise ArgumentError(f"the expressions of an index map may nest at most {MAX_FORMULA_DEPTH} deep")
        if loads_in(*self.final_indices):
            raise ArgumentError("an index map cannot load from a buffer")

    @classmethod
    def from_func(
        cls,
        mapping_function: Callable[..., Any],
        ndim: int | None = None,
        inverse_index_map: object = None,
        *,
        index_dtype: str = "int64",
    ) -> Self:
        """The map that a function such as `lambda i, j: (j // 4, i, j % 4)` computes. One with `*args` needs `ndim`.

        TVM's other two arguments change nothing: inverses are derived, and index arithmetic is exact.
        """
        return cls.from_lambda(call_function(mapping_function, ndim))

    @classmethod
    def parse(cls, text: str) -> Self:
        """The map that `str` printed as `text`, which is never run."""
        return cls.from_lambda(read_lambda(text))

    @classmethod
    def from_lambda(cls, source: Lambda) -> Self:
        """The map of a function that has been read already."""
        results = source.result if isinstance(source.result, tuple) else (source.result,)
        return cls(source.parameters, tuple(map(as_result, results)), source.symbols)

    def format(self, name: Callable[[Any], str] = repr) -> str:
        """The map as a Python lambda, with each sampled integer written as `name` says."""
        symbols = {var: Var(name(value), var.dtype) for var, value in self.symbols.items()}
        names = Names()
        for var in (*symbols.values(), *self.sizes):
            names.define(var)
        parameters = ", ".join(names.define(var) for var in self.initial_indices)
        results = [format_expr(result, names) for result in self.replace(symbols).final_indices]
        return f"lambda{parameters and ' '}{parameters}: {self._format_results(results)}"

    def _format_results(self, results: list[str]) -> str:
        return f"({', '.join(results)},)" if results else "()"

    def __repr__(self) -> str:
        return self.format(lambda value: "sampled")

    @property
    def sizes(self) -> list[Var]:
        """The variables that stand for sizes of a program."""
        found = (node for result in self.final_indices for node in walk_expr(result) if isinstance(node, Var))
        return [var for var in dict.fromkeys(found) if var not in self.initial_indices and var not in self.symbols]

    def replace(self, values: Mapping[Var, Expr]) -> Self:
        """The map with `values` in place of some of its sizes and symbols."""
        results = (rewrite_expr(result, lambda node: _replace(node, values)) for result in self.final_indices)
        symbols = {var: value for var, value in self.symbols.items() if var not in values}
        return attrs.evolve(self, final_indices=tuple(results), symbols=symbols)

    def map_indices(self, indices: Sequence[int]) -> tuple[int, ...]:
        """Where the point at `indices` goes."""
        point = _integers(indices, "indices")
        return tuple(index.constant for index in self._over([1] * len(point)).apply(list(map(constant, point))))

    def map_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape that an array of `shape` has in this layout, with any padding."""
        if (mapped := self._over(shape).shape) is None:
            raise ArgumentError(f"{self} may give a negative index on the shape {tuple(shape)}")
        return tuple(extent.constant for extent in mapped)

    def is_injective(self, shape: Sequence[int]) -> bool:
        """Whether it is proved that no two points of `shape` go to one place."""
        return self._over(shape).find_collision() is None

    def inverse(self, shape: Sequence[int]) -> IndexMap:
        """The map that takes each mapped point of `shape` back. It takes padding to arbitrary places."""
        bound, extents = self._injective_over(shape), self.map_shape(shape)
        if bound.inverse is None:
            raise ArgumentError(f"{self} is one-to-one, but no formula for its inverse was found")
        axes = [Var(var.name) for var in bound.mapped]
        ranges = Ranges().with_loops((var, constant(0), constant(n)) for var, n in zip(axes, extents, strict=True))
        point = bound.invert([to_index(var) for var in axes])
        return IndexMap(tuple(axes), tuple(ranges.simplify(index).tree() for index in point))

    def map_array(self, array: Any, pad_value: Any = 0) -> Any:
        """A copy of `array` in this layout, with `pad_value` wherever no element goes."""
        array = np.asarray(array)
        places = self._places(array.shape)
        try:
            mapped = np.full(self.map_shape(array.shape), pad_value, array.dtype)
        except (ValueError, TypeError, OverflowError, MemoryError) as error:
            raise ArgumentError(f"cannot make the {array.dtype} array in the layout {self}: {error}") from None
        mapped[places] = array if places else array.reshape(())
        return mapped

    def unmap_array(self, array: Any, shape: Sequence[int]) -> Any:
        """The array of `shape` that `map_array` turned into `array`."""
        array, expected = np.asarray(array), self.map_shape(shape)
        if array.shape != expected:
            raise ArgumentError(f"{self} maps the shape {tuple(shape)} to {expected}, but the array has {array.shape}")
        return np.array(array[self._places(shape)]).reshape(shape)

    def _places(self, shape: Sequence[int]) -> tuple[Any, ...]:
        bound = self._injective_over(shape)
        grids = dict(zip(self.initial_indices, np.indices(shape, np.int64, sparse=True), strict=True))
        with np.errstate(divide="ignore"):
            return tuple(np.broadcast_to(_evaluate(result.tree("int64"), grids), shape) for result in bound.results)

    def _injective_over(self, shape: Sequence[int]) -> BoundMap:
        bound = self._over(shape)
        if collision := bound.find_collision():
            raise ArgumentError(f"{self} is no layout for the shape {tuple(shape)}: {collision}")
        return bound

    def _over(self, shape: Sequence[int]) -> BoundMap:
        extents = _integers(shape, "a shape")
        if len(extents) != len(self.initial_indices) or min(extents, default=0) < 0:
            raise ArgumentError(f"{self} takes {len(self.initial_indices)} axes, and {tuple(extents)} does not fit")
        if self.symbols or self.sizes:
            raise ArgumentError(f"{self} uses a size or a sampled integer, which has a value only in a schedule")
        if not all(map(is_index, self.final_indices)):
            raise ArgumentError(f"{self} is not made of integers and +, -, *, //, %, min and max alone")
        axes = [(var, constant(0), constant(n)) for var, n in zip(self.initial_indices, extents, strict=True)]
        return BoundMap(axes, [to_index(result) for result in self.final_indices], Ranges())


@attrs.frozen(eq=False, repr=False)
class RangeMap(IndexMap):
    """A map to a region: each two `final_indices` are the start and the stop of an axis."""

    @classmethod
    def from_lambda(cls, source: Lambda) -> Self:
        ends: list[Expr] = []
        for axis in source.result if isinstance(source.result, tuple) else (source.result,):
            if isinstance(axis, tuple) and len(axis) != 2:
                raise ArgumentError("each axis of a region is an index or a pair (start, stop)")
            start = as_result(axis[0] if isinstance(axis, tuple) else axis)
            ends += [start, as_result(axis[1]) if isinstance(axis, tuple) else operators.binary("+", start, 1)]
        return cls(source.parameters, tuple(ends), source.symbols)

    def _format_results(self, results: list[str]) -> str:
        return f"[{', '.join(f'({a}, {b})' for a, b in zip(results[::2], results[1::2], strict=True))}]"


def as_result(value: object) -> Expr:
    """One thing that a map's function returned, as a plain expression. A bare float keeps all of its digits."""
    if not isinstance(value, Expr | int | float):
        raise ArgumentError(f"an index map gives numbers and expressions, not a {type(value).__name__}")
    try:
        expr = operators.plain(operators.as_expr(value, "float64" if isinstance(value, float) else "int32"))
    except ParseError as error:
        raise ArgumentError(error.cause) from None
    return rewrite_expr(expr, _negation_as_index)


def _negation_as_index(node: Expr) -> Expr:
    is_negation = isinstance(node, Call) and node.op == "neg" and is_index(node.args[0])
    return operators.binary("-", 0, node.operands[0]) if is_negation else node


def _replace(node: Expr, values: Mapping[Var, Expr]) -> Expr:
    if isinstance(node, Binary) and node.a.dtype != node.b.dtype:
        return operators.binary(node.op, node.a, node.b)
    if isinstance(node, Cast) and isinstance(node.value, Const) and is_index(node.value):
        return operators.cast(node.dtype, node.value)
    return values.get(node, node) if isinstance(node, Var) else node


def _integers(values: Sequence[int], noun: str) -> list[int]:
    kinds = (numbers.Integral, Const)
    if not isinstance(values, Sequence | np.ndarray) or not all(isinstance(value, kinds) for value in values):
        raise ArgumentError(f"{noun} must be a list of integers")
    return [integer(int(value)).value for value in values]


def _evaluate(expr: Expr, values: Mapping[Var, Any]) -> Any:
    def visit(node: Expr, operands: Sequence[Any]) -> Any:
        if isinstance(node, Binary):
            return _NUMPY[node.op](*operands)
        if isinstance(node, Const):
            return node.value
        return values[node] if isinstance(node, Var) else operands[0]

    return fold_expr(expr, visit)
