"""Everything of a `Schedule` but its primitives: making one, looking into it, showing it and saving it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from typing import Any, Self, overload

from loopwright.ir.errors import ScheduleError, brief
from loopwright.ir.stmt import Block, For, ForKind, IRModule, PrimFunc
from loopwright.ir.visit import walk
from loopwright.schedule.core import PSEUDO_LOOPS
from loopwright.schedule.errors import RENDER_LEVELS, BadArgumentError
from loopwright.schedule.handles import BlockRV, ExprRV, LoopRV
from loopwright.schedule.history import ScheduleHistory
from loopwright.schedule.sampling.randomness import Random
from loopwright.schedule.state.sref import SRef, SRefView
from loopwright.schedule.state.state import ScheduleState
from loopwright.trace.display import code_as_html, diff_lines, show_code
from loopwright.trace.formats.files import PathLike
from loopwright.trace.trace import Trace
from loopwright.trace.values import FLAG, INTEGER, MismatchError
from loopwright.trace.variables import RandomVariable, label

_KIND_WORDS = {ForKind.PARALLEL: "parallel", ForKind.VECTORIZED: "vectorized", ForKind.UNROLLED: "unrolled"}


class ScheduleBase(ScheduleHistory):
    """The methods of a schedule that are not steps."""

    def __init__(
        self,
        program: PrimFunc | IRModule | None = None,
        *,
        mod: PrimFunc | IRModule | None = None,
        seed: int | None = None,
        debug_mask: str | int = "none",
        enable_check: bool = True,
        error_render_level: str = "detail",
    ) -> None:
        """Start a schedule of `program`, which is never changed. A function becomes the "main" of a module.

        The same `seed` gives the same decisions everywhere; None or -1 picks one at random. `debug_mask` is "none",
        "all" or bits: after each change, 1 verifies the sref tree and 2 the cached flags. `enable_check=False` skips
        the legality checks, and with them the promise that results are kept. `error_render_level` is "detail", "fast"
        (no way out) or "none" (only the step). `mod` is TVM's keyword for `program`.
        """
        if program is not None and mod is not None:
            raise ScheduleError("a Schedule takes one program; `mod` is another name for `program`")
        program = mod if program is None else program
        if not isinstance(program, PrimFunc | IRModule):
            hint = "; read text with loopwright.parse" if isinstance(program, str) else ""
            raise ScheduleError(f"a Schedule takes a PrimFunc or an IRModule, not {brief(program)}{hint}")
        if not isinstance(error_render_level, str) or error_render_level not in RENDER_LEVELS:
            raise ScheduleError(
                f'error_render_level must be "detail", "fast" or "none", not {brief(error_render_level)}'
            )
        try:
            checks = FLAG.check(enable_check)
        except MismatchError as error:
            raise ScheduleError(f"enable_check {error}") from None
        state = ScheduleState(program, debug_mask=debug_mask, enable_check=checks)
        super().__init__(state, _seed(seed), error_render_level)

    @property
    def mod(self) -> IRModule:
        """The module as it is scheduled so far."""
        return self.state.mod

    @property
    def func_working_on(self) -> str | None:
        """The function in which blocks are looked up by default, if there is one."""
        return self.function_name() if self._function is not None or len(self.mod) == 1 else None

    def work_on(self, func_name: str) -> None:
        """Look up blocks in this function from now on, wherever no `func_name` is given."""
        if not isinstance(func_name, str):
            raise BadArgumentError(f"work_on takes the name of a function, not {brief(func_name)}")
        self._function = self.function_name(func_name)

    def seed(self, seed: int) -> None:
        """Start the random decisions again from `seed`; -1 picks one at random."""
        self.random = Random(_seed(seed))

    @overload
    def get(self, rand_var_or_sref: LoopRV) -> For: ...
    @overload
    def get(self, rand_var_or_sref: BlockRV | str) -> Block: ...
    @overload
    def get(self, rand_var_or_sref: ExprRV | int) -> int | None: ...
    @overload
    def get(self, rand_var_or_sref: object) -> For | Block | int | None: ...
    def get(self, rand_var_or_sref: object) -> For | Block | int | None:
        """What a handle, a block name or an sref stands for now: a loop, a block or an integer."""
        if isinstance(rand_var_or_sref, ExprRV | int):
            return self.int_value(rand_var_or_sref)
        target: Any = rand_var_or_sref.sref if isinstance(rand_var_or_sref, SRefView) else rand_var_or_sref
        stmt: For | Block = self.state.stmt(target if isinstance(target, SRef) else self.any_sref(target))
        return stmt

    def get_sref(self, rand_var_or_stmt: BlockRV | LoopRV | str | Block | For) -> SRefView | None:
        """The place of a block or a loop in the sref tree. A statement that is not in the module gives None."""
        if isinstance(rand_var_or_stmt, Block | For):
            return self.state.get_sref(rand_var_or_stmt)
        return self.state.view(self.any_sref(rand_var_or_stmt))

    def save(self, path: PathLike, metadata: Mapping[str, Any] | None = None) -> None:
        """Write the program and the trace to a file, for `loopwright.replay`.

        The file is JSON if its name ends in .json, Python if in .py, and otherwise binary (.lwt). An existing file is
        replaced whole or not at all. `metadata` is any JSON-like dict.
        """
        self.trace.save(path, metadata)

    def diff(self, context: int = 2) -> str:
        """The lines of the program that the last change touched, marked + and -, with `context` lines around them."""
        if not isinstance(context, int) or context < 0:
            raise BadArgumentError(f"context must be a number of lines, not {brief(context)}")
        if (index := self._last_change()) is None:
            return ""
        lines = diff_lines(self._text_after(index), self._text_after(len(self._steps)), context)
        return "\n".join([f"# step {index + 1}: {self._steps[index].instruction!r}", *lines])

    def show(self, *, diff: bool = False, trace: bool = False) -> None:
        """Print the program, highlighted in a terminal and as HTML in a notebook.

        With `diff`, print only what the last change did. With `trace`, print the numbered steps as well.
        """
        if diff:
            show_code(self.diff(), "diff")
        else:
            show_code(self._text_after(len(self._steps)))
        if trace:
            self.trace.show()

    def _repr_html_(self) -> str:
        return code_as_html(self._text_after(len(self._steps)))

    def __repr__(self) -> str:
        count = len(self._steps)
        return f"<Schedule of {', '.join(self.mod)}: {count} step{'' if count == 1 else 's'}>"

    def _describe(self, variable: RandomVariable) -> str:
        if variable not in self._values:
            return f"<{variable.noun} {label(variable)}: undone>"
        value = self._values[variable]
        if not isinstance(value, SRef):
            return f"<integer {value}>" if isinstance(variable, ExprRV) else f"<location: {PSEUDO_LOOPS[value]}>"
        if not self.state.is_live(value):
            return f"<{variable.noun} {label(variable)}: stale>"
        stmt = self.state.stmt(value)
        return _describe_loop(stmt) if isinstance(stmt, For) else self._describe_block(value)

    def _describe_block(self, sref: SRef[Block]) -> str:
        names = [loop.var.name for loop in self.state.loops_around(sref)]
        return f'<block "{self.state.stmt(sref).name}"' + (f": under {', '.join(names)}>" if names else ">")

    def __copy__(self) -> Self:
        return self._clone()

    def __deepcopy__(self, memo: object) -> Self:
        return self._clone()

    def __reduce__(self) -> tuple[Any, ...]:
        state = self.state
        options = {
            "debug_mask": state.debug_mask,
            "enable_check": state.enable_check,
            "error_render_level": self._render_level,
        }
        return (_unpickle, (type(self), self.trace, options, self.random.state, self._function))


def _unpickle(
    cls: type[ScheduleBase], trace: Trace, options: dict[str, Any], random_state: int, function: str | None
) -> ScheduleBase:
    """Replay with the trace's own variables, so that handles pickled beside the schedule still work."""
    assert trace.program is not None
    sch = cls(trace.program, **options)._resume(trace, 0, adapt=False)
    sch.random.state, sch._function = random_state, function
    return sch


def _describe_loop(loop: For) -> str:
    parts = [str(loop.extent)]
    if loop.kind is not ForKind.SERIAL:
        parts.append(_KIND_WORDS.get(loop.kind, f"bound to {loop.thread}"))
    if names := [f'"{stmt.name}"' for stmt in walk(loop) if isinstance(stmt, Block)]:
        parts.append("in " + ", ".join(names[:3]) + (f" and {len(names) - 3} more" if len(names) > 3 else ""))
    return f"<loop {loop.var.name}: {', '.join(parts)}>"


def _seed(seed: object) -> int:
    if seed is None or (isinstance(seed, int) and seed == -1):
        return int.from_bytes(os.urandom(8))
    if type(seed) is int and 0 <= seed < 2**64:
        return seed
    try:
        if (number := INTEGER.check(seed)) >= 0:
            return int(number)
    except MismatchError:
        pass
    raise ScheduleError(f"a seed must be an integer from 0 to 2**64 - 1, or None, not {brief(seed)}")
