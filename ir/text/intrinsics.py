"""The functions that program text may call in an expression, as `T.name(...)`, and the operators on bare numbers."""

from __future__ import annotations

import difflib
import functools
import inspect
import math
import operator
import re
from collections.abc import Callable, Iterable
from typing import Any

import attrs

from loopwright.ir import operators
from loopwright.ir.dtypes import BITS, is_float
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import Cast, Expr
from loopwright.ir.functions import FUNCTIONS, power, reinterpret
from loopwright.ir.literals import settled
from loopwright.ir.operators import Operand, as_expr, binary, call, check_dtype, const
from loopwright.ir.text.libraries import call_libm
from loopwright.ir.text.views import Array, Pointer, element

_MAX_NUMBER_BITS = 1024
_KINDS: dict[type, str] = {tuple: "a list", dict: "a dict", str: "a string", Pointer: "a pointer"}
#: Every name of an element type, with TVM's short ones such as f32.
TYPE_NAMES = {name: dtype for dtype in BITS for name in (dtype, re.sub("loat|(?<=u)int|(?<=^i)nt", "", dtype))}

_BINARY_NAMES = {
    **{"Add": "+", "Sub": "-", "Mul": "*", "FloorDiv": "//", "floordiv": "//", "FloorMod": "%", "floormod": "%"},
    **{"Div": "truncdiv", "div": "truncdiv", "truncdiv": "truncdiv", "Mod": "truncmod", "truncmod": "truncmod"},
    **{"min": "min", "Min": "min", "max": "max", "Max": "max", "indexdiv": "//", "indexmod": "%"},
    **{"LT": "<", "LE": "<=", "GT": ">", "GE": ">=", "EQ": "==", "NE": "!=", "And": "and", "Or": "or"},
    **{"bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "shift_left": "<<", "shift_right": ">>"},
    **{"BitwiseAnd": "&", "BitwiseOr": "|", "BitwiseXor": "^", "LShift": "<<", "RShift": ">>"},
}
_ON_NUMBERS: dict[str, Callable[[Any, Any], Any]] = {
    **{"+": operator.add, "-": operator.sub, "*": operator.mul, "/": operator.truediv, "//": operator.floordiv},
    **{"%": operator.mod, "**": operator.pow, "<<": operator.lshift, ">>": operator.rshift},
    **{"&": operator.and_, "|": operator.or_, "^": operator.xor, "min": min, "max": max},
    **{"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne},
}


@attrs.frozen(eq=False)
class Helper:
    """A Python `function` around a decorated program. `call` takes its arguments and its keywords."""

    name: str
    function: Callable[..., Any]
    call: Callable[[tuple[Any, ...], dict[str, Any]], Any]

    def __repr__(self) -> str:
        return f"the function {self.name}"


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name."""
    nearest = difflib.get_close_matches(name[:80], list(known), n=1)
    return f"; did you mean {nearest[0]}?" if nearest else ""


def describe(value: object) -> str:
    """What a value is, for an error."""
    if isinstance(value, Array):
        return f"the whole buffer {value.name}"
    if isinstance(value, Expr):
        return f"a value of type {value.dtype}"
    return _KINDS.get(type(value)) or repr(value)


def operand(value: object) -> Operand:
    """`value`, if it is a number or an expression."""
    if not isinstance(value, Expr | int | float):
        raise ParseError(f"expected a number, but this is {describe(value)}")
    return value


def apply_operator(op: str, a: Operand, b: Operand) -> Operand:
    """`a op b`. Two bare numbers give the bare number that Python would."""
    if isinstance(a, Expr) or isinstance(b, Expr):
        return power(a, b) if op == "**" else binary(op, a, b)
    try:
        result = None if op in ("**", "<<") and abs(b) > _MAX_NUMBER_BITS else _ON_NUMBERS[op](a, b)
    except (ArithmeticError, TypeError, ValueError) as error:
        raise ParseError(f"cannot compute this constant: {error}") from None
    if not isinstance(result, int | float) or (isinstance(result, int) and result.bit_length() > _MAX_NUMBER_BITS):
        raise ParseError("this constant is out of range")
    return result


def check_number(value: int) -> int:
    """`value`, if some type comes near to holding it."""
    if value.bit_length() > _MAX_NUMBER_BITS:
        raise ParseError("this constant is out of range")
    return value


def explicit_cast(dtype: object, value: object) -> Expr:
    """A cast that stays even between equal types, since it ends index arithmetic."""
    expr = as_expr(operand(value), "float64" if isinstance(value, float) else "int32")
    return Cast(check_dtype(dtype), settled(expr, check_dtype(dtype)))


def _literal(dtype: str, value: object) -> Expr:
    if isinstance(value, str) and is_float(dtype):
        try:
            value = float(value)
        except ValueError:
            raise ParseError(f"{value!r} is not a number") from None
    value = operand(value)
    return operators.cast(dtype, value) if isinstance(value, Expr) else const(value, dtype)


def _ceildiv(a: object, b: object) -> Operand:
    divisor = operand(b)
    return apply_operator("//", apply_operator("+", operand(a), apply_operator("-", divisor, 1)), divisor)


def _assume(cond: object) -> None:
    """A claim, which nothing trusts."""
    operators.condition(operand(cond))


def _external(*args: Any, dtype: object = None) -> Expr:
    """Early releases give the result's type as a keyword, and later ones first."""
    if dtype is None and args:
        dtype, args = args[0], args[1:]
    name, *rest = args or (None,)
    value = call_libm(name, map(operand, rest))
    return operators.cast(check_dtype(dtype), value)


def _builtin_operator(dtype: object = None, name: object = None, *args: Any) -> Expr:
    if not isinstance(name, str) or (short := name.removeprefix("tirx.").removeprefix("tir.")) not in FUNCTIONS:
        raise ParseError('T.call_intrin takes a type, the name of a math function such as "tirx.exp", and its operands')
    return operators.cast(check_dtype(dtype), call_intrinsic(short, args, {}))


def _load(array: object, indices: object) -> Expr:
    if not isinstance(array, Array) or not isinstance(indices, tuple):
        raise ParseError("T.BufferLoad takes a buffer and a list of indices")
    return element(array, [operators.subscript(operand(index)) for index in indices])


def _named(value: object, type_annotation: object = None) -> Operand:
    return operand(value) if type_annotation is None else operators.cast(check_dtype(type_annotation), operand(value))


def _on_operands(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda *args: function(*map(operand, args))


#: Each function's parameter names and its implementation.
INTRINSICS: dict[str, tuple[tuple[str, ...], Callable[..., Any]]] = {
    **{name: (("a", "b"), _on_operands(functools.partial(binary, op))) for name, op in _BINARY_NAMES.items()},
    **{name: (parameters, _on_operands(function)) for name, (parameters, function) in FUNCTIONS.items()},
    "Not": (("a",), _on_operands(functools.partial(call, "not"))),
    **dict.fromkeys(("bitwise_not", "BitwiseNot"), (("x",), _on_operands(functools.partial(call, "~")))),
    "reinterpret": (("dtype", "value"), lambda dtype, value: reinterpret(dtype, operand(value))),
    **{name: (("value",), functools.partial(_literal, dtype)) for name, dtype in TYPE_NAMES.items()},
    "Cast": (("dtype", "value"), explicit_cast),
    "cast": (("value", "dtype"), lambda value, dtype: explicit_cast(dtype, value)),
    "IntImm": (("dtype", "value"), lambda dtype, value: _literal(check_dtype(dtype), value)),
    "FloatImm": (("dtype", "value"), lambda dtype, value: _literal(check_dtype(dtype), value)),
    "Select": (("condition", "true_value", "false_value"), _on_operands(operators.select)),
    "if_then_else": (("cond", "t", "f"), _on_operands(functools.partial(operators.select, lazy=True))),
    "min_value": (("dtype",), operators.lowest),
    "max_value": (("dtype",), operators.highest),
    "infinity": (("dtype",), functools.partial(const, math.inf)),
    "ceildiv": (("lhs", "rhs"), _ceildiv),
    **dict.fromkeys(("likely", "ignore_loop_partition", "tvm_thread_invariant"), (("cond",), operand)),
    "BufferLoad": (("buffer", "indices"), _load),
    "meta_var": (("value",), lambda value: value),
    "Range": (("begin", "end"), lambda begin, end: (begin, end)),
    "assume": (("cond",), _assume),
    "evaluate": (("value",), lambda value: None),
    "address_of": (("obj",), lambda obj: Pointer()),
}
#: Those that take more or fewer arguments from call to call.
_FLEXIBLE: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("call_pure_extern", "call_extern"), _external),
    **dict.fromkeys(("bind", "LetStmt"), _named),
    "call_intrin": _builtin_operator,
    "undef": lambda dtype=None: 0 if dtype is None else const(0, dtype),
    "target": lambda config, host=None: config,
    "type_annotation": lambda dtype: dtype,
    "tvm_access_ptr": lambda *args, dtype=None: Pointer(),
}
#: What TVMScript has and this language lacks, by how the names start, with the way out.
_LACKING = {
    ("Ramp", "ramp", "Broadcast", "broadcast", "Shuffle", "vector", "vscale", "masked_", "get_active_lane_mask"): (
        "works on vector types, which programs do not have; write a loop over the lanes and vectorize it"
    ),
    ("tvm_", "ptx", "cuda", "call_", "llvm_", "mma_", "simdgroup_", "cooperative_", "dp4a"): (
        "calls a runtime or a machine's own instruction, which a program cannot do; write its work as loops"
    ),
    ("allocate_const",): "puts an array into the program; pass it as a parameter, and mark that with with_constants",
}


def find_lack(name: str) -> str | None:
    """Why `T.name` is not supported, if it is known to be one of TVM's."""
    if re.fullmatch(r"[a-z]+\d+x\w+", name):
        return f"T.{name} {next(iter(_LACKING.values()))}"
    return next((f"T.{name} {cause}" for starts, cause in _LACKING.items() if name.startswith(starts)), None)


def check_intrinsic(name: str) -> None:
    if name not in INTRINSICS and name not in _FLEXIBLE:
        raise ParseError(find_lack(name) or f"T.{name} is not a supported function{suggest(name, INTRINSICS)}")


def call_intrinsic(name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """The value of `T.name(*args, **options)`."""
    check_intrinsic(name)
    if name in _FLEXIBLE:
        try:
            inspect.signature(_FLEXIBLE[name]).bind(*args, **options)
        except TypeError as error:
            raise ParseError(f"T.{name} cannot take these arguments: {error}") from None
        return _FLEXIBLE[name](*args, **options)
    parameters, function = INTRINSICS[name]
    if len(args) > len(parameters):
        raise ParseError(f"T.{name} got too many arguments")
    if not options and len(args) == len(parameters):
        return function(*args)
    if name == "reinterpret" and len(args) == 1 and list(options) == ["dtype"]:
        return function(options["dtype"], *args)
    rest = parameters[len(args) :]
    # Early releases printed the result's type as a keyword.
    if unexpected := [key for key in options if key not in rest and (key != "dtype" or key in parameters)]:
        raise ParseError(f"T.{name} got an unexpected argument {unexpected[0]}")
    if missing := [key for key in rest if key not in options]:
        raise ParseError(f"T.{name} got no argument {missing[0]}")
    return function(*args, *(options[key] for key in rest))
