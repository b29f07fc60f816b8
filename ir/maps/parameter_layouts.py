"""The layouts that a schedule gave to a function's parameters, and converting arrays to and from them.

They are kept in a function attribute, as text, so that they travel with the printed program.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs
import numpy as np

from loopwright.ir import operators
from loopwright.ir.errors import ArgumentError, LoopwrightError, brief
from loopwright.ir.expr import Buffer, Const, Expr, Load, Var, find_constant, integer
from loopwright.ir.interpreter import interpret
from loopwright.ir.interpreter.arguments import bind_arguments, entry_function
from loopwright.ir.maps.index_map import IndexMap
from loopwright.ir.stmt import Annotations, Block, For, PrimFunc, Store
from loopwright.ir.visit import rewrite_expr, walk

LAYOUTS_KEY = "loopwright.layouts"


@attrs.frozen
class ParameterLayout:
    """One change of a parameter's layout. `shape` is the one before it, and `result` the one after it.

    Symbolic extents are text. With those, `result` may be larger than the map needs, and the rest is padding.
    """

    param: str
    shape: tuple[int | str, ...]
    index_map: IndexMap
    pad_value: IndexMap | None
    result: tuple[int | str, ...] = ()


def with_layout(func: PrimFunc, param: Buffer, index_map: IndexMap, pad_value: IndexMap | None) -> Annotations:
    """The attributes of `func`, with one more change of layout."""
    layouts_of(func)
    entry = {"param": param.name, "shape": list(_shape_of(param)), "map": str(index_map), "pad": str(pad_value or "")}
    return {**func.attributes, LAYOUTS_KEY: [*func.attributes.get(LAYOUTS_KEY, ()), entry]}


def _shape_of(param: Buffer | Var) -> tuple[int | str, ...]:
    return tuple(str(extent) if (size := find_constant(extent)) is None else size for extent in param.shape)


def layouts_of(func: PrimFunc) -> list[ParameterLayout]:
    """Every change of a parameter's layout, the earliest first."""
    layouts: list[ParameterLayout] = []
    if LAYOUTS_KEY not in func.attributes:
        return layouts
    shapes = {param.name: _shape_of(param) for param in func.params}
    try:
        for entry in reversed(func.attributes[LAYOUTS_KEY]):
            name, shape, pad = entry["param"], tuple(entry["shape"]), entry["pad"] and IndexMap.parse(entry["pad"])
            layouts.append(
                ParameterLayout(name, shape, IndexMap.parse(entry["map"]), pad or None, shapes.get(name, ()))
            )
            shapes[name] = shape
        return layouts[::-1]
    except (TypeError, KeyError):
        raise ArgumentError(f"the attribute {LAYOUTS_KEY} of {func.name} is not as transform_layout wrote it") from None


def to_layout(program: object, param: str, array: Any, *, sizes: Mapping[str, int] | None = None) -> Any:
    """A copy of `array`, an argument of the original program, in the layout that `program` now has for `param`.

    `program` is a schedule, a module or a function. Padding holds the pad value, or zeros. `sizes` gives, by name, any
    symbolic sizes that the maps use and that the array's shape does not show.
    """
    layouts = _layouts_for(entry_function(program), param)
    array = np.asarray(array)
    return _apply(layouts, array, _bind_sizes(layouts, array.shape, sizes))


def from_layout(
    program: object,
    param: str,
    array: Any,
    shape: Sequence[int] | None = None,
    *,
    sizes: Mapping[str, int] | None = None,
) -> Any:
    """The inverse of `to_layout`. `shape` is the original one, and is needed only where that is symbolic."""
    layouts = _layouts_for(entry_function(program), param)
    if shape is None:
        shape = [size for size in layouts[0].shape if isinstance(size, int)] if layouts else np.shape(array)
        if layouts and len(shape) < len(layouts[0].shape):
            raise ArgumentError(f"the original shape of {param} is symbolic, so pass it as `shape`")
    return _revert(layouts, np.asarray(array), shape, _bind_sizes(layouts, shape, sizes))


def in_original_layouts(call: Callable[..., object], original: PrimFunc, func: PrimFunc) -> Callable[..., object]:
    """`call`, which runs `func`, as a function of the arguments of `original`, which `func` was scheduled from."""
    layouts = layouts_of(func)[len(layouts_of(original)) :]
    if not layouts:
        return call
    written = {stmt.buffer.name for stmt in walk(func.body) if isinstance(stmt, Store)}
    chains = [[layout for layout in layouts if layout.param == param.name] for param in original.params]

    def converting_call(*arguments: Any) -> None:
        sizes = {var.name: size for var, size in bind_arguments(original, arguments, set()).items()}
        converted = [_apply(chain, old, sizes) if chain else old for chain, old in zip(chains, arguments, strict=True)]
        call(*converted)
        for chain, old, new in zip(chains, arguments, converted, strict=True):
            if chain and chain[0].param in written:
                old[...] = _revert(chain, new, old.shape, sizes)

    return converting_call


def _layouts_for(func: PrimFunc, param: str) -> list[ParameterLayout]:
    names = [each.name for each in func.params if isinstance(each, Buffer)]
    if param not in names:
        raise ArgumentError(f"{func.name} has no array parameter {brief(param)}; it has {', '.join(names)}")
    return [layout for layout in layouts_of(func) if layout.param == param]


def _bind_sizes(
    layouts: Sequence[ParameterLayout], shape: Sequence[int], given: Mapping[str, int] | None
) -> dict[str, int]:
    if not isinstance(given, Mapping | None) or not isinstance(shape, Sequence):
        raise ArgumentError("shape must be a list of integers, and sizes a dict by name")
    sizes = dict(given or {})
    for layout in layouts[:1]:
        pairs = list(zip(layout.shape, shape, strict=False))
        if len(shape) != len(layout.shape) or any(isinstance(want, int) and want != got for want, got in pairs):
            raise ArgumentError(f"{layout.param} has the original shape {layout.shape}, not {tuple(shape)}")
        sizes.update((name, size) for name, size in pairs if isinstance(name, str))
    return sizes


def _with_sizes(index_map: IndexMap, sizes: Mapping[str, int]) -> IndexMap:
    if missing := [var.name for var in index_map.sizes if not isinstance(sizes.get(var.name), int | np.integer)]:
        raise ArgumentError(f"{index_map} uses {', '.join(missing)}; give an integer for each in `sizes`")
    return index_map.replace({var: integer(int(sizes[var.name])) for var in index_map.sizes})


def _apply(layouts: Sequence[ParameterLayout], array: Any, sizes: Mapping[str, int]) -> Any:
    for layout in layouts:
        index_map, before = _with_sizes(layout.index_map, sizes), array
        shape = _result_shape(layout, index_map.map_shape(before.shape), sizes)
        array = _grown(index_map.map_array(before), shape, 0)
        if layout.pad_value is not None and array.size > before.size:
            is_padding = _grown(index_map.map_array(np.zeros(before.shape, bool), True), shape, True)
            array[is_padding] = evaluate_at(_with_sizes(layout.pad_value, sizes), np.argwhere(is_padding))
    return array if layouts else array.copy()


def _revert(layouts: Sequence[ParameterLayout], array: Any, shape: Sequence[int], sizes: Mapping[str, int]) -> Any:
    if not layouts:
        return array.copy()
    index_map = _with_sizes(layouts[0].index_map, sizes)
    needed = index_map.map_shape(shape)
    array = _revert(layouts[1:], array, declared := _result_shape(layouts[0], needed, sizes), sizes)
    return index_map.unmap_array(array[(*map(slice, needed), ...)] if array.shape == declared else array, shape)


def _result_shape(layout: ParameterLayout, needed: tuple[int, ...], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """The shape that the program declares, as far as `sizes` tell it, and otherwise the one that the map needs."""
    shape = list(needed)
    for axis, extent in enumerate(layout.result[: len(shape)]):
        with contextlib.suppress(LoopwrightError):
            (size,) = _with_sizes(IndexMap.parse(f"lambda: {extent}"), sizes).map_indices([])
            shape[axis] = max(shape[axis], size)
    return tuple(shape)


def _grown(array: Any, shape: tuple[int, ...], fill: int) -> Any:
    widths = [(0, new - old) for new, old in zip(shape, array.shape, strict=True)]
    return array if shape == array.shape else np.pad(array, widths, constant_values=fill)


def evaluate_at(function: IndexMap, points: Any) -> Any:
    """The one result of `function` at each row of `points`, by the interpreter."""
    (result,) = function.final_indices
    if isinstance(result, Const):
        return np.full(len(points), result.value, result.dtype)
    row, count = Var("row"), integer(len(points))
    table, values = (
        Buffer("points", (count, integer(points.shape[1])), "int64"),
        Buffer("values", (count,), result.dtype),
    )
    cells: dict[Expr, Expr] = {
        var: operators.cast(var.dtype, Load(table, (row, integer(axis))))
        for axis, var in enumerate(function.initial_indices)
    }
    store = Store(values, (row,), rewrite_expr(result, lambda node: cells.get(node, node)))
    found = np.zeros(len(points), result.dtype)
    interpret(PrimFunc((table, values), Block("root", (), (), For(row, count, store))), points.astype(np.int64), found)
    return found
