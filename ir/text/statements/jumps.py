"""Rewrites the `break` and `continue` statements of one loop's body into conditions and flags."""

from __future__ import annotations

from collections.abc import Callable

import attrs

from loopwright.ir.expr import FALSE, TRUE, Load
from loopwright.ir.operators import call
from loopwright.ir.stmt import If, Let, Seq, Stmt, Store, sequence, statements
from loopwright.ir.visit import walk

_NOTHING = Seq(())


@attrs.frozen(eq=False)
class Jump(Stmt):
    """A `continue`, or a `break`. None is left once its loop has been read."""

    is_break: bool


def remove_jumps(body: Stmt, broken: Load | None, new_flag: Callable[[], Load]) -> Stmt:
    """`body`, in which a jump skips the rest. A `break` also sets the flag `broken`, which must be clear before."""
    return _Remover(broken, new_flag).followed_by(body, _NOTHING, ())


def _jumps(stmt: Stmt) -> list[Jump]:
    return [node for node in walk(stmt) if isinstance(node, Jump)]


def _may_end(stmt: Stmt) -> bool:
    """Whether some path through `stmt` has no jump."""
    if isinstance(stmt, If):
        return stmt.otherwise is None or any(map(_may_end, stmt.children))
    return all(map(_may_end, stmt.children)) if isinstance(stmt, Seq | Let) else not isinstance(stmt, Jump)


@attrs.frozen
class _Remover:
    broken: Load | None
    new_flag: Callable[[], Load]

    def followed_by(self, stmt: Stmt, rest: Stmt, flags: tuple[Load, ...]) -> Stmt:
        """`stmt`, and then `rest` unless it jumped. Every jump sets `flags`."""
        if not (jumps := _jumps(stmt)):
            return sequence([stmt, rest]) if statements(rest) else stmt
        match stmt:
            case Jump():
                own = [self.broken] if self.broken and stmt.is_break else []
                return sequence(Store(flag.buffer, (), TRUE) for flag in (*own, *flags))
            case Let():
                return Let(stmt.var, stmt.value, self.followed_by(stmt.body, rest, flags))
            case Seq():
                for child in reversed(stmt.stmts):
                    rest = self.followed_by(child, rest, flags)
                return rest
        assert isinstance(stmt, If), "a jump stands in no block, and inner loops have none left"
        sides = stmt.then, stmt.otherwise or _NOTHING
        if not statements(rest) or not all(map(_may_end, sides)):
            then, otherwise = (self.followed_by(x, rest if _may_end(x) else _NOTHING, flags) for x in sides)
            if not statements(then):
                return If(call("not", stmt.condition), otherwise) if statements(otherwise) else Seq(())
            return If(stmt.condition, then, otherwise if statements(otherwise) else None)
        if self.broken and all(jump.is_break for jump in jumps):
            return sequence([self.followed_by(stmt, _NOTHING, flags), If(call("not", self.broken), rest)])
        flag = self.new_flag()
        marked = self.followed_by(stmt, _NOTHING, (*flags, flag))
        return sequence([Store(flag.buffer, (), FALSE), marked, If(call("not", flag), rest)])
