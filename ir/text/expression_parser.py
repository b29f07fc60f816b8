"""Evaluates the expressions of program text to nodes and constants, in a scope of names."""

from __future__ import annotations

import ast
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from loopwright.ir import operators
from loopwright.ir.dtypes import BITS
from loopwright.ir.errors import LimitError, ParseError
from loopwright.ir.expr import ONE, ZERO, Buffer, Const, Expr, Var
from loopwright.ir.limits import MAX_LIST_LENGTH, MAX_MACRO_NODES, MAX_WRITTEN_CHAIN, MAX_WRITTEN_DEPTH
from loopwright.ir.operators import binary, call, check_dtype
from loopwright.ir.stmt import Region
from loopwright.ir.text import intrinsics, views
from loopwright.ir.text.constants import (
    USE_A_PARAMETER,
    check_flat,
    compare_constants,
    format_constant,
    join_constants,
    slice_constant,
)
from loopwright.ir.text.intrinsics import Helper, apply_operator, describe, operand, suggest
from loopwright.ir.text.libraries import PYTHON_FUNCTIONS, call_python
from loopwright.ir.text.source import Source, dotted_name
from loopwright.ir.text.spans import as_bound, extent_between
from loopwright.ir.text.statements.macros import Macro
from loopwright.ir.text.unsupported import explain_unsupported
from loopwright.ir.text.views import Array, Pointer, Span
from loopwright.ir.visit import free_variables

#: An expression, an array, a pointer, a number, a string, a helper, a macro, None, or a tuple or dict of those.
Value = Any
#: Gives the value of a dotted name from around the function, or raises KeyError.
Surroundings = Callable[[str], Value]

_OPERATORS: dict[type, str] = {
    **{ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**"},
    **{ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>"},
    **{ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.Eq: "==", ast.NotEq: "!="},
}
_UNARY_OPERATORS: dict[type, str] = {ast.USub: "neg", ast.Not: "not", ast.Invert: "~"}
_MODULE_CONSTANTS = {
    **{f"{module}.{x}": getattr(math, x) for module in ("math", "np", "numpy") for x in ("pi", "e", "inf", "nan")},
    **{f"{module}.{dtype}": dtype for module in ("np", "numpy") for dtype in BITS},
}
_BUILTINS = ("min", "max", "abs", "float", "int", "bool", "len", "str", "divmod")
#: What TVM's manual has renamed since release 0.27.
_NEWER_NAMES = {"Tensor": "Buffer", "sblock_alloc_tensor": "sblock_alloc_buffer"}


class ExpressionParser:
    """`dialect` is what the text calls TVMScript's `T`, as in "lw.T"."""

    def __init__(self, source: Source, surroundings: Surroundings, dialect: str = "T") -> None:
        self.source = source
        self.scope: dict[str, Value] = {}
        #: The variables that have a value. None while the signature, which defines the sizes, is read.
        self.defined: set[Var] | None = None
        self._surroundings = surroundings
        self._prefixes = (f"{dialect}.", "T.")
        self._depth = self._expanded = 0

    def dialect_name(self, node: ast.expr | None) -> str | None:
        """The name within the dialect, such as axis.remap for `T.axis.remap`."""
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == "T":
            return _NEWER_NAMES.get(node.attr, node.attr)
        if isinstance(node, ast.Attribute) and (name := dotted_name(node)):
            for prefix in self._prefixes:
                if name.startswith(prefix):
                    return _NEWER_NAMES.get(rest := name[len(prefix) :], rest)
        return None

    def callee(self, node: ast.expr | None) -> str | None:
        """The dialect function that `node` calls, such as grid for `T.grid(4, 4)`."""
        return self.dialect_name(node.func) if isinstance(node, ast.Call) else None

    def evaluate(self, node: ast.expr, convert: Callable[[Value], Any] | None = None) -> Any:
        """The value of `node`, passed through `convert`, whose errors then point at the node."""
        self._depth += 1
        try:
            if self._depth > MAX_WRITTEN_DEPTH:
                raise ParseError(f"expressions may nest at most {MAX_WRITTEN_DEPTH} deep; name a part of this one")
            method = _EVALUATORS.get(type(node))
            if method is None:
                raise ParseError(explain_unsupported(node))
            value = method(self, node)
            return value if convert is None else convert(value)
        except ParseError as error:
            raise self.source.locate(error, node) from None
        finally:
            self._depth -= 1

    def arguments(self, node: ast.Call, required: Sequence[str], optional: Sequence[str] = ()) -> dict[str, ast.expr]:
        """A call's arguments by parameter name."""
        names = (*required, *optional)
        bound = dict(zip(names, node.args, strict=False))
        problem = "too many arguments" if len(node.args) > len(names) else None
        for keyword in node.keywords:
            if keyword.arg is None or keyword.arg not in names or keyword.arg in bound:
                problem = f"an unexpected argument {keyword.arg or '**'}"
            else:
                bound[keyword.arg] = keyword.value
        problem = problem or next((f"no argument {name}" for name in required if name not in bound), None)
        if problem:
            raise self.source.error(f"{dotted_name(node.func) or 'this call'} got {problem}", node)
        return bound

    def elements(self, nodes: Sequence[ast.expr], convert: Callable[[Value], Any] | None = None) -> tuple[Any, ...]:
        """The values of `nodes`, with `*sequence` spread out."""
        values: list[Any] = []
        for node in nodes:
            if isinstance(node, ast.Starred):
                spread = self.evaluate(node.value, as_tuple)
                values.extend(spread if convert is None else map(convert, spread))
            else:
                values.append(self.evaluate(node, convert))
        return tuple(values)

    def regions(self, nodes: Sequence[ast.expr]) -> list[Region]:
        """The arguments of `T.reads` or `T.writes`."""
        regions = []
        for node in nodes:
            if isinstance(node, ast.List | ast.Tuple):
                regions += self.regions(node.elts)
            else:
                regions.append(views.region(*self.spans(node)))
        return regions

    def spans(self, node: ast.expr) -> tuple[Array, tuple[Span, ...]]:
        """The array of a region such as `A[i, 0:4]` or `A`, and a start and an extent along each of its axes."""
        if not isinstance(node, ast.Subscript):
            array = self.evaluate(node, as_array)
            return array, tuple((ZERO, extent) for extent in array.shape)
        array, items = self.evaluate(node.value, as_array), _subscripts(node)
        has_slice = any(isinstance(item, ast.Slice) for item in items)
        points = () if has_slice else self._indices(node)
        try:
            views.check_rank(array, len(items if has_slice else points))
        except ParseError as error:
            raise self.source.locate(error, node) from None
        return array, tuple(map(self._span, items, array.shape)) if has_slice else tuple((x, ONE) for x in points)

    def _indices(self, node: ast.Subscript) -> tuple[Expr, ...]:
        if isinstance(node.slice, ast.Tuple):
            return self.elements(node.slice.elts, as_index)
        indices: tuple[Expr, ...] = self.evaluate(node.slice, _as_indices)
        return indices

    def _span(self, node: ast.expr, size: Expr) -> tuple[Expr, Expr]:
        if not isinstance(node, ast.Slice):
            return self.evaluate(node, as_index), ONE
        if node.step is not None:
            raise self.source.error("a region cannot have a step", node)
        start = ZERO if node.lower is None else as_bound(self.evaluate(node.lower, as_index))
        stop = size if node.upper is None else self.evaluate(node.upper, as_index)
        return start, extent_between(start, as_bound(stop))

    def look_up(self, name: str) -> Value:
        """The value of a name."""
        try:
            value = self.scope[name] if name in self.scope else self._surroundings(name)
        except KeyError:
            if name in _MODULE_CONSTANTS:
                return _MODULE_CONSTANTS[name]
            raise ParseError(f"{name} is not defined here{suggest(name, self.scope)}") from None
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, Var) and self.defined is not None and item not in self.defined:
                raise ParseError(f"the size {item.name} is in no parameter's shape, so no argument gives its value")
        return value

    def has_value(self, name: str) -> bool:
        try:
            self.look_up(name)
        except ParseError:
            return False
        return True

    def _constant(self, node: ast.Constant) -> Value:
        if isinstance(node.value, int):
            return intrinsics.check_number(node.value)
        if node.value is None or isinstance(node.value, float | str):
            return node.value
        raise ParseError(f"{ast.unparse(node)[:40]} is not supported as a constant; write a real number or a string")

    def _name(self, node: ast.Name) -> Value:
        return self.look_up(node.id)

    def _attribute(self, node: ast.Attribute) -> Value:
        if (name := self.dialect_name(node)) in intrinsics.TYPE_NAMES:
            return intrinsics.TYPE_NAMES[name]
        name = dotted_name(node)
        if name is not None and name.partition(".")[0] not in self.scope:
            return self.look_up(name)
        owner = self.evaluate(node.value)
        if node.attr == "dtype" and isinstance(owner, Array | Expr):
            return owner.dtype
        if node.attr == "shape" and isinstance(owner, Array):
            return owner.shape
        if node.attr == "size" and isinstance(owner, Array):
            return functools.reduce(functools.partial(binary, "*"), owner.shape) if owner.shape else 1
        if node.attr == "data" and isinstance(owner, Array):
            return Pointer(views.owner_of(owner))
        if node.attr in ("strides", "elem_offset", "ndim") and isinstance(owner, Buffer):
            return {"strides": owner.strides or (), "elem_offset": 0, "ndim": len(owner.shape)}[node.attr]
        raise ParseError(f"{describe(owner)} has no attribute {node.attr}")

    def _sequence(self, node: ast.Tuple | ast.List) -> Value:
        return self.elements(node.elts)

    def _dict(self, node: ast.Dict) -> Value:
        keys = [key for key in node.keys if key is not None]
        if len(keys) != len(node.keys):
            raise ParseError("** is not supported in a dict; write out each key")
        return {self.evaluate(key, as_text): self.evaluate(value) for key, value in zip(keys, node.values, strict=True)}

    def _subscript(self, node: ast.Subscript) -> Value:
        outer = [node]
        while isinstance(inner := outer[-1].value, ast.Subscript):
            outer.append(inner)
        value = self.evaluate(inner)
        while outer and not isinstance(value, Array):
            value = self._item(value, outer.pop())
        if not outer:
            return value
        return views.element(value, [index for each in reversed(outer) for index in self._indices(each)])

    def _item(self, owner: Value, node: ast.Subscript) -> Value:
        if isinstance(owner, tuple | str) and isinstance(part := node.slice, ast.Slice):
            return slice_constant(owner, [x and self.evaluate(x) for x in (part.lower, part.upper, part.step)])
        if isinstance(owner, dict):
            if (key := self.evaluate(node.slice, as_text)) not in owner:
                raise ParseError(f"this dict has no key {key!r}")
            return owner[key]
        if isinstance(owner, tuple):
            position = self.evaluate(node.slice)
            if not isinstance(position, int) or not -len(owner) <= position < len(owner):
                way_out = f"; to index it as the program runs, {USE_A_PARAMETER}" if isinstance(position, Expr) else ""
                raise ParseError(f"a list of {len(owner)} constants needs a constant position within it{way_out}")
            return owner[position]
        raise ParseError(f"expected a buffer, but this is {describe(owner)}")

    def _binary(self, node: ast.BinOp) -> Value:
        chain = [node]
        while isinstance(left := chain[-1].left, ast.BinOp):
            chain.append(left)
        if len(chain) > MAX_WRITTEN_CHAIN:
            raise ParseError(f"at most {MAX_WRITTEN_CHAIN} operators may stand in a row; name a part of this chain")
        value = self.evaluate(left, _operand_or_sequence)
        for link in reversed(chain):
            try:
                if type(link.op) not in _OPERATORS:
                    raise ParseError(
                        "the operator @ is not supported; write the product as loops that add A[i, k] * B[k, j]"
                    )
                if isinstance(value, str | tuple) and isinstance(link.op, ast.Add):
                    value = join_constants(value, self.evaluate(link.right))
                    continue
                value = apply_operator(_OPERATORS[type(link.op)], operand(value), self.evaluate(link.right, operand))
            except ParseError as error:
                raise self.source.locate(error, link) from None
        return value

    def _unary(self, node: ast.UnaryOp) -> Value:
        value, op = self.evaluate(node.operand, operand), _UNARY_OPERATORS.get(type(node.op))
        if op is None:
            return value
        if op in ("neg", "not") and not isinstance(value, Expr):
            return -value if op == "neg" else not value
        return call(op, value)

    def _logical(self, node: ast.BoolOp) -> Value:
        op = "and" if isinstance(node.op, ast.And) else "or"
        tests: list[Expr] = []
        for part in node.values:
            value = self.evaluate(part, lambda x: x if isinstance(x, bool) and not tests else as_condition(x))
            if not isinstance(value, bool):
                tests.append(value)
            elif value == (op == "or") or part is node.values[-1]:
                return value
        return functools.reduce(functools.partial(binary, op), tests)

    def _comparison(self, node: ast.Compare) -> Value:
        values = self.elements([node.left, *node.comparators])
        if len(values) == 2 and (truth := compare_constants(node.ops[0], *values)) is not None:
            return truth
        if any(type(op) not in _OPERATORS for op in node.ops):
            raise ParseError("`is` and `in` are not supported; compare with == or !=, and join the tests with `or`")
        values = tuple(map(operand, values))
        tests = map(apply_operator, (_OPERATORS[type(op)] for op in node.ops), values, values[1:])
        return functools.reduce(functools.partial(binary, "and"), tests)

    def _choice(self, node: ast.IfExp) -> Value:
        test = self.evaluate(node.test, operand)
        if isinstance(test, bool):
            return self.evaluate(node.body if test else node.orelse)
        test = operators.truth(test)
        a, b = (self.evaluate(side, _operand_or_sequence) for side in (node.body, node.orelse))
        if isinstance(a, tuple) and isinstance(b, tuple) and len(a) == len(b):
            return tuple(operators.select(test, operand(x), operand(y), lazy=True) for x, y in zip(a, b, strict=True))
        return operators.select(test, operand(a), operand(b), lazy=True)

    def _text(self, node: ast.JoinedStr) -> Value:
        text = ""
        for part in node.values:
            if isinstance(part, ast.FormattedValue):
                spec = "" if part.format_spec is None else self.evaluate(part.format_spec)
                text = join_constants(text, format_constant(self.evaluate(part.value), part.conversion, spec))
            else:
                text = join_constants(text, self.evaluate(part))
        return text

    def _given(self, node: ast.Call) -> tuple[tuple[Value, ...], dict[str, Value]]:
        if any(keyword.arg is None for keyword in node.keywords):
            raise ParseError("** is not supported in a call; write out each argument")
        return self.elements(node.args), {str(keyword.arg): self.evaluate(keyword.value) for keyword in node.keywords}

    def _call(self, node: ast.Call) -> Value:
        if (name := self.callee(node)) == "Let":
            return self._let(node)
        if name is not None:
            intrinsics.check_intrinsic(name)
            return intrinsics.call_intrinsic(name, *self._given(node))
        if isinstance(node.func, ast.Attribute) and node.func.attr == "astype":
            dtype = self.evaluate(self.arguments(node, ("dtype",))["dtype"], check_dtype)
            return intrinsics.explicit_cast(dtype, self.evaluate(node.func.value))
        if isinstance(node.func, ast.Attribute) and node.func.attr == "access_ptr":
            self.evaluate(node.func.value, as_array)
            return Pointer()
        name = dotted_name(node.func) or (
            f".{node.func.attr}" if isinstance(node.func, ast.Attribute) else "that value"
        )
        if name in _BUILTINS and not node.keywords:
            return self._builtin(name, node)
        callee = self.look_up(name) if self.has_value(name) else None
        if isinstance(callee, Macro):
            return self._macro_value(callee, node)
        args, options = (
            self._given(node) if callee is not None or name in PYTHON_FUNCTIONS or name == "pow" else ((), {})
        )
        if isinstance(callee, Helper):
            return self._checked(callee.call(args, options))
        if isinstance(callee, str) and callee in BITS:
            return intrinsics.call_intrinsic(callee, args, options)
        if name == "pow" and len(args) == 2 and not options:
            return apply_operator("**", *map(operand, args))
        if name in PYTHON_FUNCTIONS and not options:
            return call_python(name, [operand(each) for each in args])
        raise ParseError(
            f"{name} cannot be called in a program like this; its functions are written T.name(...), and a Python "
            "function can be called only from under the decorator @T.prim_func"
        )

    def _checked(self, value: Value) -> Value:
        """What a helper gave, if all its variables are the program's."""
        for item in value if isinstance(value, tuple) else (value,):
            if isinstance(item, tuple):
                self._checked(item)
            elif (
                isinstance(item, Expr) and self.defined is not None and (unknown := free_variables(item) - self.defined)
            ):
                raise ParseError(f"this gives a value that uses {unknown.pop().name}, which is not defined here")
        return value

    def _within(self, node: ast.expr, **changes: Any) -> Value:
        """The value of `node`, with some of the parser's attributes changed meanwhile."""
        outer = {key: getattr(self, key) for key in changes}
        vars(self).update(changes)
        try:
            return self.evaluate(node)
        finally:
            vars(self).update(outer)

    def _let(self, node: ast.Call) -> Value:
        bound = self.arguments(node, ("expr", "where"))
        match bound["where"]:
            case ast.Dict(keys=[ast.Name(id=name)], values=[value]) if isinstance(var := self.scope.get(name), Var):
                named = intrinsics.explicit_cast(var.dtype, self.evaluate(value))
                return self._within(bound["expr"], scope={**self.scope, name: named})
        raise ParseError("T.Let needs where={x: value}, for one name that is declared as in x = T.int32()")

    def macro_arguments(self, macro: Macro, node: ast.Call) -> dict[str, ast.expr]:
        """The arguments of a call that is about to be expanded, by parameter name."""
        self._expanded += macro.size
        if self._expanded > MAX_MACRO_NODES:
            raise LimitError(f"the macros in one function may expand to at most {MAX_MACRO_NODES} pieces of syntax")
        optional = list(macro.defaults)[::-1]
        return self.arguments(node, [name for name in macro.parameters if name not in optional], optional)

    def _macro_value(self, macro: Macro, node: ast.Call) -> Value:
        if macro.result is None or macro.surroundings is None:
            raise ParseError(f"{macro!r} has a value only if it is one `return`, hygienic, and outside the function")
        given = {name: self.evaluate(value, check_flat) for name, value in self.macro_arguments(macro, node).items()}
        there: dict[str, Any] = {"source": macro.source, "_surroundings": macro.surroundings}
        defaults = {name: self._within(x, scope={}, **there) for name, x in macro.defaults.items() if name not in given}
        return self._within(macro.result, scope={**defaults, **given}, **there)

    def _builtin(self, name: str, node: ast.Call) -> Value:
        if name in ("min", "max") and len(node.args) > 1:
            return functools.reduce(functools.partial(apply_operator, name), self.elements(node.args, operand))
        if name == "divmod":
            bound = self.arguments(node, ("x", "y"))
            sides = self.elements([bound["x"], bound["y"]], operand)
            return apply_operator("//", *sides), apply_operator("%", *sides)
        value = self.evaluate(self.arguments(node, ("x",))["x"])
        if name == "str":
            return format_constant(value, ord("s"), "")
        if name == "len":
            return value.shape[0] if isinstance(value, Array) and value.shape else len(as_tuple(value))
        if name in ("float", "int") and isinstance(value, Expr):
            is_kept = value.dtype in (("float64",) if name == "float" else ("int64", "uint64"))
            return value if is_kept else operators.cast(f"{name}64", value)
        if name == "bool":
            return operators.cast("bool", value) if isinstance(value, Expr) else bool(operand(value))
        if name == "abs":
            return call("abs", value) if isinstance(operand(value), Expr) else abs(value)
        if name in ("float", "int") and isinstance(value, int | float | str):
            try:
                return float(value) if name == "float" else intrinsics.check_number(int(value))
            except (ValueError, OverflowError) as error:
                raise ParseError(str(error)) from None
        raise ParseError(f"{name} cannot take {describe(value)}")


_EVALUATORS: dict[type, Callable[[ExpressionParser, Any], Value]] = {
    ast.Constant: ExpressionParser._constant,
    ast.Name: ExpressionParser._name,
    ast.Attribute: ExpressionParser._attribute,
    ast.Tuple: ExpressionParser._sequence,
    ast.List: ExpressionParser._sequence,
    ast.Dict: ExpressionParser._dict,
    ast.Subscript: ExpressionParser._subscript,
    ast.BinOp: ExpressionParser._binary,
    ast.UnaryOp: ExpressionParser._unary,
    ast.BoolOp: ExpressionParser._logical,
    ast.Compare: ExpressionParser._comparison,
    ast.IfExp: ExpressionParser._choice,
    ast.JoinedStr: ExpressionParser._text,
    ast.Call: ExpressionParser._call,
}


def _subscripts(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def as_index(value: Value) -> Expr:
    return operators.subscript(operand(value))


def as_condition(value: Value) -> Expr:
    return operators.condition(operand(value))


def _as_indices(value: Value) -> tuple[Expr, ...]:
    return tuple(map(as_index, value if isinstance(value, tuple) else (value,)))


def _operand_or_sequence(value: Value) -> Value:
    return value if isinstance(value, str | tuple) else operand(value)


def as_array(value: Value) -> Array:
    if not isinstance(value, Array):
        raise ParseError(f"expected a buffer, but this is {describe(value)}")
    return value


def as_text(value: Value) -> str:
    if not isinstance(value, str):
        raise ParseError(f"expected a string, but this is {describe(value)}")
    return value


def as_tuple(value: Value) -> tuple[Value, ...]:
    if not isinstance(value, tuple):
        raise ParseError(f"expected a list, but this is {describe(value)}")
    return value


def is_nameable(value: Value) -> bool:
    """Whether a name may stand for `value` as a constant. Lists are flat and short, so that none can explode."""
    if isinstance(value, tuple):
        return len(value) <= MAX_LIST_LENGTH and all(
            isinstance(item, int | float | str | Var | Const) for item in value
        )
    return isinstance(value, int | float | str)
