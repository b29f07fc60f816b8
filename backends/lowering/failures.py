"""The checks that compiled code makes: their conditions, and their messages, each of which names one buffer."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from loopwright.backends.lowering.nodes import Abort, Failure
from loopwright.ir.expr import LOGICAL, Binary, Expr, Select
from loopwright.ir.stmt import If, Stmt
from loopwright.ir.visit import own_expressions

OUT_OF_BOUNDS = {verb: f"the program {verb} {{}} out of bounds" for verb in ("reads", "writes")}
OUT_OF_MEMORY = "there is not enough memory for the temporary {!r}"


def own_checks(stmt: Stmt) -> Iterator[Expr]:
    """The conditions that `stmt` itself checks whatever its data are, without those of the statements in it."""
    pending, seen = list(own_expressions(stmt)), set()
    while pending:
        if (expr := pending.pop()) in seen:
            continue
        seen.add(expr)
        if isinstance(expr, Select) and isinstance(expr.if_false, Failure):
            yield expr.condition
            pending.append(expr.if_true)
        else:
            is_lazy = (isinstance(expr, Select) and expr.lazy) or (isinstance(expr, Binary) and expr.op in LOGICAL)
            pending += expr.operands[:1] if is_lazy else expr.operands
    if isinstance(stmt, If) and isinstance(stmt.otherwise, Abort):
        yield stmt.condition


def rename_failures(messages: Sequence[str], names: Mapping[str, str]) -> tuple[str, ...] | None:
    """The messages for buffers with new `names`. None if one of them is about something else."""
    forms = (*OUT_OF_BOUNDS.values(), OUT_OF_MEMORY) if messages else ()
    renamed = {form.format(old): form.format(new) for old, new in names.items() for form in forms}
    return tuple(map(renamed.__getitem__, messages)) if renamed.keys() >= set(messages) else None
