"""Give each buffer its memory layout, and turn its subscripts into one offset.

An axis whose stride is symbolic stays a subscript of its own, so that later passes can still tell its rows apart.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping

import attrs

from loopwright.backends.lowering.nodes import Allocate, FlatBuffer, Program, written_buffers
from loopwright.backends.lowering.placement import PLAIN, Placement
from loopwright.ir.arith.index import Index, combine, constant, to_index
from loopwright.ir.expr import Binary, Buffer, Expr, Load, Var
from loopwright.ir.stmt import If, Stmt
from loopwright.ir.transform.map_accesses import map_own_accesses
from loopwright.ir.visit import is_index_comparison, map_children


@attrs.frozen
class _Addressing:
    """The first `rows` subscripts are kept, and the others are summed with `strides`."""

    buffer: FlatBuffer
    rows: int
    strides: list[Index]

    def apply(self, indices: tuple[Expr, ...], known: Mapping[Var, Index]) -> Load:
        """Where the `known` sizes make every stride a constant, there are no rows."""
        strides, rows = self.strides, self.rows
        if rows and known and all(known.keys() >= stride.variables for stride in strides):
            strides, rows = [stride.substitute(known) for stride in strides], 0
        pairs = zip(indices[rows:], strides[rows:], strict=True)
        offset = combine((to_index(i) * s, 1) if s.terms else (to_index(i), s.constant) for i, s in pairs)
        return Load(self.buffer, (*indices[:rows], offset))


def flatten(program: Program) -> Program:
    def placement(buffer: Buffer) -> Placement:
        return program.placements.get(buffer, PLAIN)

    layouts = {p: _parameter_layout(p, placement(p)) for p in program.params if isinstance(p, Buffer)}
    # Accesses that may conflict keep one form, so that they can be compared.
    written = written_buffers(program.body)

    def lay_out(buffer: Buffer, shape: tuple[Expr, ...]) -> Buffer:
        layouts[buffer] = _compact_layout(buffer, shape, placement(buffer))
        return layouts[buffer].buffer

    def visit(old: Stmt, known: Mapping[Var, Index]) -> Stmt:
        if isinstance(old, Allocate):
            buffer = lay_out(old.buffer, old.shape)
            return Allocate(buffer, visit(old.body, known), buffer.shape)
        stmt = map_own_accesses(old, lambda x: layouts[x.buffer].apply(x.indices, {} if x.buffer in written else known))
        if isinstance(stmt, If) and stmt.otherwise is None:
            known = {**known, **_find_fixed_sizes(stmt.condition)}
        return map_children(stmt, lambda child: visit(child, known))

    flat = tuple(layouts[param].buffer if isinstance(param, Buffer) else param for param in program.params)
    temporaries = {buffer: buffer.shape for buffer in itertools.starmap(lay_out, program.temporaries.items())}
    return attrs.evolve(program.changed(visit(program.body, {})), params=flat, temporaries=temporaries)


def _find_fixed_sizes(condition: Expr) -> dict[Var, Index]:
    """The variable that a condition such as `n == 1` fixes, with its value."""
    if not (is_index_comparison(condition) and isinstance(condition, Binary) and condition.op == "=="):
        return {}
    size, value = map(to_index, condition.operands)
    return {size.atom: value} if isinstance(size.atom, Var) and not value.terms else {}


def size_factors(buffer: Buffer, placement: Placement) -> list[Index]:
    """What multiplies to the number of elements that a temporary takes, its padding included."""
    return list(map(to_index, _compact_layout(buffer, placement.stored_shape(buffer.shape), placement).buffer.shape))


def _parameter_layout(param: Buffer, placement: Placement) -> _Addressing:
    """Only a temporary that another nest shares is a parameter with a box or with padding."""
    if param.strides is None:
        return _compact_layout(param, placement.stored_shape(param.shape), placement)
    flat = FlatBuffer(param.name, param.shape, param.dtype, param.scope, (), False, placement.is_streamed)
    return _Addressing(flat, 0, list(map(to_index, param.strides)))


def _compact_layout(buffer: Buffer, shape: tuple[Expr, ...], placement: Placement) -> _Addressing:
    """The flat buffer's shape holds factors of its size, which are multiplied only where an overflow is caught."""
    strides: list[Index] = []
    factors: list[Index] = []
    stride, alignments, is_streamed = constant(1), placement.alignments, placement.is_streamed
    for axis in reversed(range(len(shape))):
        if axis in alignments:
            factor, offset = alignments[axis]
            stride += (offset - stride) % factor
            factors = [stride] if len([size for size in factors if size.terms]) < 2 else [*factors, constant(factor)]
        strides.insert(0, stride)
        factors.append(to_index(shape[axis]))
        stride *= factors[-1]
    rows = max((axis + 1 for axis, step in enumerate(strides) if step.terms), default=0)
    flat = FlatBuffer(buffer.name, tuple(factors), buffer.dtype, buffer.scope, tuple(strides[:rows]), True, is_streamed)
    return _Addressing(flat, rows, strides)
