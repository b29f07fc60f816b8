"""The rank-0 temporaries that hold the scalars which a program assigns again, and their types.

A scalar's type is the one in which all that is assigned to it meets. Those values may depend on the scalar, so a
function is read again for as long as a type widens.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Iterable

from loopwright.ir.dtypes import is_float, promote
from loopwright.ir.errors import ParseError
from loopwright.ir.expr import Buffer, Expr, Load
from loopwright.ir.operators import Operand, as_expr, cast
from loopwright.ir.stmt import Store
from loopwright.ir.text.statements.scalar_flow import Scalar, ScalarFlow


class Scalars:
    """`parameter_types` decide the width of a bare float, since it cannot wait for a type as it does in a formula."""

    def __init__(self, flow: ScalarFlow, parameter_types: Iterable[str], annotated: dict[str, str]) -> None:
        self.flow = flow
        #: The types that the annotations in the open scopes give to names.
        self.annotated = dict(annotated)
        self._annotated_at_first = annotated
        #: A scalar keeps such a type beyond the scope of the annotation.
        self._fixed: dict[Scalar, str] = {}
        self.has_widened = False
        self._starting: dict[ast.stmt | None, list[Scalar]] = {}
        for scalar in (scalar for scalar in flow.scalars if not scalar.is_declared):
            self._starting.setdefault(scalar.first, []).append(scalar)
        self._cells: dict[Scalar, Load] = {}
        self._taken: Counter[str] = Counter()
        dtypes = set(parameter_types)
        self._bare_float = "float32" if any(map(is_float, dtypes)) and "float64" not in dtypes else "float64"

    def restart(self) -> None:
        """Get ready to read the function again, with the types found so far."""
        self.has_widened = False
        self.annotated = dict(self._annotated_at_first)
        self._taken.clear()
        self._cells = {scalar: self.new_cell(scalar.name, cell.dtype) for scalar, cell in self._cells.items()}

    def new_cell(self, name: str, dtype: str) -> Load:
        self._taken[name] += 1
        return Load(
            Buffer(name if self._taken[name] == 1 else f"{name}_{self._taken[name] - 1}", (), dtype, "local"), ()
        )

    def starting_at(self, node: ast.stmt | None) -> list[Scalar]:
        """Those that `node` is the first to mention. None stands for the start of the function."""
        return self._starting.get(node, [])

    def cell(self, scalar: Scalar) -> Load:
        _check_number(scalar)
        if scalar not in self._cells:  # Its assignment had an error.
            raise ParseError(f"{scalar.name} has no value here")
        return self._cells[scalar]

    def assign(self, scalar: Scalar, value: Operand) -> Store:
        """The store of `value`, for which the scalar's type widens if it must."""
        _check_number(scalar)
        old = self._cells.get(scalar)
        if scalar.name in self.annotated:
            self._fixed[scalar] = self.annotated[scalar.name]
        dtype = self._fixed.get(scalar) or promote(old.dtype if old else "bool", self._type_of(value))
        if old is None or promote(old.dtype, dtype) != old.dtype:
            self.has_widened |= old is not None
            self._cells[scalar] = self.new_cell(scalar.name, dtype)
        cell = self._cells[scalar]
        return Store(cell.buffer, (), cast(cell.dtype, value))

    def _type_of(self, value: Operand) -> str:
        if isinstance(value, Expr | bool):
            return as_expr(value).dtype
        return as_expr(value, self._bare_float if isinstance(value, float) else "int64").dtype


def _check_number(scalar: Scalar) -> None:
    if scalar.is_declared:
        raise ParseError(
            f"{scalar.name} names a buffer, an axis or an expression, and cannot be assigned again or swapped; "
            "use another name for a number, and make a buffer once, then assign each element of it in a loop"
        )
