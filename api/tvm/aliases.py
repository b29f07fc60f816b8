"""TVM's methods and attribute names, which are added to our classes when loopwright is imported.

They are plain class attributes, so they cost the core nothing, and none changes how a node compares or hashes.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from types import SimpleNamespace
from typing import Any, NamedTuple, NoReturn

import attrs

from loopwright.backends.kernel import Kernel
from loopwright.ir.analysis.declared_regions import block_reads, block_writes
from loopwright.ir.builders.tensors import Tensor
from loopwright.ir.builders.values import Value
from loopwright.ir.errors import ArgumentError, brief
from loopwright.ir.expr import Buffer, Expr, NormalForm, Var
from loopwright.ir.stmt import Block, BlockIter, For, ForKind, If, IRModule, IterKind, PrimFunc, Region, Seq, Stmt
from loopwright.schedule.schedule import Schedule
from loopwright.schedule.state.state import ScheduleState
from loopwright.trace.display import show_code
from loopwright.trace.trace import Trace
from loopwright.trace.values import PLAIN_DATA, MismatchError
from loopwright.tvm.arithmetic import OPERATORS, as_number, to_int
from loopwright.tvm.operation import operation_of
from loopwright.tvm.runtime import find_function, time_evaluator

_SYMBOL = "global_symbol"
_ITER_TYPES = {IterKind.SPATIAL: 0, IterKind.REDUCE: 2, IterKind.SCAN: 3, IterKind.OPAQUE: 4}


class Range(NamedTuple):
    min: int | Expr
    extent: int | Expr


class GlobalVar(str):
    """The name of a module's function."""

    name_hint = property(str)


class Attributes(dict[str, Any]):
    """A copy of a function's attributes, by key or as attributes of its own."""

    def __getattr__(self, key: str) -> Any:
        if key not in self:
            raise AttributeError(f"the function has no attribute {key!r}")
        return self[key]


def _range(start: Expr, extent: Expr) -> Range:
    return Range(as_number(start), as_number(extent))


def _alias(name: str) -> property:
    return property(lambda node: getattr(node, name), doc=f"TVM's name for `{name}`.")


def _show(node: object, style: object = None, black_format: object = None, **printer_options: object) -> None:
    """Print the text, highlighted in a terminal and as HTML in a notebook. TVM's options change nothing."""
    show_code(str(node))


def _taking_styles(show: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(show)
    def method(self: object, style: object = None, black_format: object = None, **options: Any) -> None:
        show(self, **options)

    return method


def _script(node: object, **printer_options: object) -> str:
    """The text. TVM's options change nothing."""
    return str(node)


def _taking_options(script: Callable[[Any], str]) -> Callable[..., str]:
    return functools.wraps(script)(lambda self, **printer_options: script(self))


def _with_attr(func: PrimFunc, attr_key_or_dict: str | Mapping[str, Any], attr_value: Any = None) -> PrimFunc:
    """The function with one more attribute, or with those of a dict. "global_symbol" also names it."""
    if not isinstance(attr_key_or_dict, str | Mapping):
        raise ArgumentError(f"with_attr takes a key and a value, or a dict, not {brief(attr_key_or_dict)}")
    given = {attr_key_or_dict: attr_value} if isinstance(attr_key_or_dict, str) else attr_key_or_dict
    try:
        added = PLAIN_DATA.check(given)
    except MismatchError as error:
        raise ArgumentError(f"a function's attribute {error}") from None
    if not isinstance(name := added.get(_SYMBOL, func.name), str) or not name:
        raise ArgumentError(f"{_SYMBOL} must be a name, not {brief(name)}")
    return attrs.evolve(func, name=name, attributes={**func.attributes, **added})


def _without_attr(func: PrimFunc, attr_key: str) -> PrimFunc:
    """The function without this attribute."""
    return attrs.evolve(func, attributes={key: value for key, value in func.attributes.items() if key != attr_key})


def _from_expr(expr: PrimFunc, functions: Mapping[str, PrimFunc] | None = None) -> IRModule:
    """A module of one function, under its "global_symbol" or else as "main", and of any other `functions`."""
    if not isinstance(expr, PrimFunc):
        raise ArgumentError(f"IRModule.from_expr takes a PrimFunc, not {brief(expr)}")
    return IRModule({**(functions or {}), str(expr.attributes.get(_SYMBOL, "main")): expr})


def _get_global_var(module: IRModule, name: str) -> GlobalVar:
    module[name]  # It refuses an unknown name.
    return GlobalVar(name)


def _refuse_change(module: IRModule, *arguments: object) -> NoReturn:
    raise ArgumentError('a module never changes; make another, as in IRModule({**mod.functions, "name": func})')


_COMMON = {"show": _show, "same_as": lambda node, other: node is other}
_ALIASES: dict[type, dict[str, Any]] = {
    Expr: {**_COMMON, **OPERATORS, "script": _script},
    NormalForm: {"__int__": to_int},
    Value: {"__int__": to_int},
    Tensor: {"op": property(operation_of)},
    Var: {"name_hint": _alias("name")},
    Buffer: _COMMON,
    Stmt: {**_COMMON, "script": _script},
    Seq: {"seq": _alias("stmts")},
    If: {"then_case": _alias("then"), "else_case": _alias("otherwise")},
    ForKind: {"__int__": lambda kind: list(ForKind).index(kind)},
    For: {
        "loop_var": _alias("var"),
        "min": property(lambda loop: as_number(loop.start)),
        "thread_binding": property(lambda loop: loop.thread and SimpleNamespace(thread_tag=loop.thread)),
    },
    BlockIter: {
        "dom": property(lambda axis: _range(axis.start, axis.extent)),
        "iter_type": property(lambda axis: _ITER_TYPES[axis.kind]),
        **dict(zip(("DataPar", "CommReduce", "Ordered", "Opaque"), _ITER_TYPES.values(), strict=True)),
    },
    Region: {"source": _alias("buffer"), "region": property(lambda region: [_range(*span) for span in region.spans])},
    Block: {
        "name_hint": _alias("name"),
        "iter_vars": _alias("iters"),
        "iter_values": _alias("bindings"),
        "alloc_buffers": _alias("allocations"),
        "match_buffers": (),
        "reads": property(block_reads),
        "writes": property(block_writes),
        "block": property(lambda block: block, doc="Itself: a block here holds its own bindings."),
    },
    PrimFunc: {
        **_COMMON,
        "script": _taking_options(PrimFunc.script),
        "attrs": property(lambda func: Attributes(func.attributes)),
        "with_attr": _with_attr,
        "with_attrs": _with_attr,
        "without_attr": _without_attr,
        "buffer_map": property(lambda func: {param: param for param in func.params if isinstance(param, Buffer)}),
    },
    IRModule: {
        **_COMMON,
        "script": _taking_options(IRModule.script),
        "from_expr": staticmethod(_from_expr),
        "get_global_var": _get_global_var,
        "get_global_vars": lambda module: list(map(GlobalVar, module)),
        "functions_items": lambda module: [(GlobalVar(name), module[name]) for name in sorted(module)],
        **dict.fromkeys(("__setitem__", "update", "update_func"), _refuse_change),
    },
    ScheduleState: {"get_sblock_scope": ScheduleState.get_block_scope},
    Schedule: {"show": _taking_styles(Schedule.show)},
    Trace: {"show": _taking_styles(Trace.show)},
    Kernel: {
        "time_evaluator": time_evaluator,
        "get_function": find_function,
        "entry_name": "main",
        "mod": property(lambda kernel: kernel, doc="Itself, as the runtime module of TVM's executable."),
        "jit": lambda kernel: kernel,
    },
}


def attach_aliases() -> None:
    for owner, members in _ALIASES.items():
        for name, member in members.items():
            setattr(owner, name, member)
