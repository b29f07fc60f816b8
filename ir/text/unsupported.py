"""What to tell a user who writes Python that the language lacks: what it is, and what to write instead."""

from __future__ import annotations

import ast

_OUTSIDE = "move it out of the function"
_STATUS = "store a status in a buffer, and check that after the call"
_FILL = "fill a buffer in a for loop"

#: By the name of Python's node, since not every release has them all: the user's word for it, and the way out.
_LACKING: dict[str, tuple[str, str]] = {
    "FunctionDef": ("a function inside a program", "write its body where it is called"),
    "AsyncFunctionDef": ("`async def`", "write the function's body where it is called"),
    "ClassDef": ("a class", _OUTSIDE),
    "Return": ("`return`", "store each result in a buffer parameter, and leave a loop early with `break`"),
    "Delete": ("`del`", "remove it: names and temporaries end by themselves"),
    "TypeAlias": ("`type`", 'name the element type with a string, as in dtype = "float32"'),
    "AsyncFor": ("`async for`", "use a plain `for`, or `for i in T.parallel(n)`"),
    "AsyncWith": ("`async with`", 'the only `with` statements are `with T.sblock("name"):` and `with T.init():`'),
    "Match": ("`match`", "use `if` and `elif`"),
    "Raise": ("`raise`", _STATUS),
    "Try": ("`try`", "test for the case with `if`"),
    "TryStar": ("`try`", "test for the case with `if`"),
    "Assert": ("`assert`", f"check the arguments before the call, or {_STATUS}"),
    "Import": ("`import`", _OUTSIDE),
    "ImportFrom": ("`import`", _OUTSIDE),
    "Global": ("`global`", "pass a buffer for what the program changes"),
    "Nonlocal": ("`nonlocal`", "pass a buffer for what the program changes"),
    "Expr": ("a value that stands alone", "assign it to a name or to an element of a buffer"),
    "NamedExpr": ("`:=`", "assign the name on a line of its own"),
    "Lambda": ("`lambda`", "write its formula where it is used"),
    "Set": ("a set", "compare with each member, and join the tests with `or`"),
    "ListComp": ("a list comprehension", _FILL),
    "SetComp": ("a set comprehension", _FILL),
    "DictComp": ("a dict comprehension", _FILL),
    "GeneratorExp": ("a generator expression", "write a for loop that updates a scalar, as in total += A[i]"),
    "Await": ("`await`", "remove it: a program runs to its end"),
    "Yield": ("`yield`", "store each result in a buffer parameter"),
    "YieldFrom": ("`yield from`", "store each result in a buffer parameter"),
    "JoinedStr": ("an f-string", "write a plain string"),
    "FormattedValue": ("an f-string", "write a plain string"),
    "TemplateStr": ("a t-string", "write a plain string"),
    "Interpolation": ("a t-string", "write a plain string"),
    "Starred": ("`*` in front of a value", "write out each item"),
    "Slice": ("a slice", "loop over the elements, and index one at a time"),
}


def explain_unsupported(node: ast.stmt | ast.expr) -> str:
    """The cause of the error for `node`."""
    if isinstance(node, ast.Expr) and not isinstance(node.value, ast.Starred) and type(node.value).__name__ in _LACKING:
        node = node.value
    if isinstance(node, ast.Expr) and isinstance(node.value, ast.Call):
        called = node.value.func.id if isinstance(node.value.func, ast.Name) else "a function"
        return f"a program cannot call {called} for its effect; it can only store values in buffers"
    what, way_out = _LACKING.get(type(node).__name__, ("this syntax", "use loops, `if` and assignments"))
    return f"{what} is not supported in a program; {way_out}"
