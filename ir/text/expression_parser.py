"""Evaluates the expressions of program text to nodes and constants, in a scope of names."""

from __future__ import annotations

import ast
import difflib
import functools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from loopwright.ir import operators
from loopwright.ir.dtypes import BITS, is_float, is_integer
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import ONE, ZERO, Buffer, Const, Expr, Var
from loopwright.ir.limits import MAX_WRITTEN_CHAIN, MAX_WRITTEN_DEPTH
from loopwright.ir.operators import binary, call, check_dtype
from loopwright.ir.stmt import Region
from loopwright.ir.text import intrinsics
from loopwright.ir.text.intrinsics import INTRINSICS, apply_operator, describe, operand
from loopwright.ir.text.source import Source, dotted_name
from loopwright.ir.text.spans import as_bound, extent_between
from loopwright.ir.text.unsupported import explain_unsupported

#: An expression, a buffer, a number, a string, None, or a tuple or dict of those.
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
    f"{module}.{name}": getattr(math, name) for module in ("math", "np", "numpy") for name in ("pi", "e", "inf", "nan")
}
#: What TVM's manual has renamed since release 0.27.
_NEWER_NAMES = {"Tensor": "Buffer", "sblock_alloc_tensor": "sblock_alloc_buffer"}


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    nearest = difflib.get_close_matches(name[:80], list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


class ExpressionParser:
    """`dialect` is what the text calls TVMScript's `T`, as in "lw.T"."""

    def __init__(self, source: Source, surroundings: Surroundings, dialect: str = "T") -> None:
        self.source = source
        self.scope: dict[str, Value] = {}
        #: The variables that have a value. None while the signature, which defines the sizes, is read.
        self.defined: set[Var] | None = None
        self._surroundings = surroundings
        self._prefixes = (f"{dialect}.", "T.")
        self._depth = 0

    def dialect_name(self, node: ast.expr | None) -> str | None:
        """The name within the dialect, such as axis.remap for `T.axis.remap`."""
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
            elif isinstance(node, ast.Subscript):
                buffer, items = self.evaluate(node.value, as_buffer), _subscripts(node)
                if len(items) != len(buffer.shape):
                    cause = f"{buffer.name} has rank {len(buffer.shape)}, but is given {len(items)} indices"
                    raise self.source.error(cause, node)
                regions.append(Region(buffer, tuple(map(self._span, items, buffer.shape))))
            else:
                buffer = self.evaluate(node, as_buffer)
                regions.append(Region(buffer, tuple((ZERO, extent) for extent in buffer.shape)))
        return regions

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

    def _constant(self, node: ast.Constant) -> Value:
        if isinstance(node.value, int):
            return intrinsics.check_number(node.value)
        if node.value is None or isinstance(node.value, float | str):
            return node.value
        raise ParseError(f"{ast.unparse(node)[:40]} is not supported as a constant; write a real number or a string")

    def _name(self, node: ast.Name) -> Value:
        return self.look_up(node.id)

    def _attribute(self, node: ast.Attribute) -> Value:
        if (name := self.dialect_name(node)) in BITS:
            return name
        name = dotted_name(node)
        if name is not None and name.partition(".")[0] not in self.scope:
            return self.look_up(name)
        owner = self.evaluate(node.value)
        if node.attr == "dtype" and isinstance(owner, Buffer | Expr):
            return owner.dtype
        if node.attr == "shape" and isinstance(owner, Buffer):
            return owner.shape
        raise ParseError(f"{describe(owner)} has no attribute {node.attr}")

    def _sequence(self, node: ast.Tuple | ast.List) -> Value:
        return self.elements(node.elts)

    def _dict(self, node: ast.Dict) -> Value:
        keys = [key for key in node.keys if key is not None]
        if len(keys) != len(node.keys):
            raise ParseError("** is not supported in a dict; write out each key")
        return {self.evaluate(key, as_text): self.evaluate(value) for key, value in zip(keys, node.values, strict=True)}

    def _subscript(self, node: ast.Subscript) -> Value:
        owner = self.evaluate(node.value)
        if isinstance(owner, tuple):
            position = self.evaluate(node.slice)
            if not isinstance(position, int) or not -len(owner) <= position < len(owner):
                raise ParseError(f"a list of {len(owner)} constants needs a constant position within it")
            return owner[position]
        return operators.load(as_buffer(owner), self.elements(_subscripts(node), as_index))

    def _binary(self, node: ast.BinOp) -> Value:
        chain = [node]
        while isinstance(left := chain[-1].left, ast.BinOp):
            chain.append(left)
        if len(chain) > MAX_WRITTEN_CHAIN:
            raise ParseError(f"at most {MAX_WRITTEN_CHAIN} operators may stand in a row; name a part of this chain")
        value = self.evaluate(left, operand)
        for link in reversed(chain):
            try:
                if type(link.op) not in _OPERATORS:
                    raise ParseError(
                        "the operator @ is not supported; write the product as loops that add A[i, k] * B[k, j]"
                    )
                value = apply_operator(_OPERATORS[type(link.op)], value, self.evaluate(link.right, operand))
            except ParseError as error:
                raise self.source.locate(error, link) from None
        return value

    def _unary(self, node: ast.UnaryOp) -> Value:
        value, op = self.evaluate(node.operand, operand), _UNARY_OPERATORS.get(type(node.op))
        if op is None:
            return value
        if op == "neg" and not isinstance(value, Expr):
            return -value
        return call(op, value)

    def _logical(self, node: ast.BoolOp) -> Value:
        op = "and" if isinstance(node.op, ast.And) else "or"
        return functools.reduce(functools.partial(binary, op), self.elements(node.values, as_condition))

    def _comparison(self, node: ast.Compare) -> Value:
        if any(type(op) not in _OPERATORS for op in node.ops):
            raise ParseError("`is` and `in` are not supported; compare with == or !=, and join the tests with `or`")
        values = self.elements([node.left, *node.comparators], operand)
        tests = map(apply_operator, (_OPERATORS[type(op)] for op in node.ops), values, values[1:])
        return functools.reduce(functools.partial(binary, "and"), tests)

    def _choice(self, node: ast.IfExp) -> Value:
        test = self.evaluate(node.test, operand)
        if isinstance(test, bool):
            return self.evaluate(node.body if test else node.orelse)
        test = operators.truth(test)
        return operators.select(test, self.evaluate(node.body, operand), self.evaluate(node.orelse, operand), lazy=True)

    def _call(self, node: ast.Call) -> Value:
        if isinstance(node.func, ast.Attribute) and node.func.attr == "astype":
            dtype = self.evaluate(self.arguments(node, ("dtype",))["dtype"], check_dtype)
            return intrinsics.explicit_cast(dtype, self.evaluate(node.func.value))
        name = self.callee(node)
        if name is None:
            return self._builtin(node)
        if name not in INTRINSICS:
            raise ParseError(f"T.{name} is not a supported function{suggest(name, INTRINSICS)}")
        parameters, function = INTRINSICS[name]
        # Early releases printed the result's type as a keyword.
        bound = self.arguments(node, parameters, ("dtype",) if node.keywords else ())
        return function(*self.elements([bound[parameter] for parameter in parameters]))

    def _builtin(self, node: ast.Call) -> Value:
        name = dotted_name(node.func)
        if name not in ("min", "max", "abs", "float", "int", "len") or node.keywords:
            raise ParseError(f"{name or 'this'} cannot be called in a program; its functions are written T.name(...)")
        if name in ("min", "max") and len(node.args) > 1:
            return functools.reduce(
                functools.partial(apply_operator, name), [self.evaluate(a, operand) for a in node.args]
            )
        value = self.evaluate(self.arguments(node, ("x",))["x"])
        if name == "len":
            return value.shape[0] if isinstance(value, Buffer) and value.shape else len(as_tuple(value))
        if name in ("float", "int") and isinstance(value, Expr):
            is_kept = is_float(value.dtype) if name == "float" else is_integer(value.dtype)
            return value if is_kept else operators.cast(f"{name}64", value)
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
    ast.Call: ExpressionParser._call,
}


def _subscripts(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def as_index(value: Value) -> Expr:
    return operators.subscript(operand(value))


def as_condition(value: Value) -> Expr:
    return operators.condition(operand(value))


def as_buffer(value: Value) -> Buffer:
    if not isinstance(value, Buffer):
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
        return len(value) <= 1024 and all(isinstance(item, int | float | str | Var | Const) for item in value)
    return isinstance(value, int | float | str)
