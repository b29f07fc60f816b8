"""A sentence for each nest with real work that the scheduler leaves scalar or on one thread, with the reason."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Collection, Iterator, Mapping

import attrs

from loopwright.backends.lowering.costs import likely_extent, repeats, work
from loopwright.backends.lowering.nodes import VectorLoop
from loopwright.backends.lowering.pipeline import lower
from loopwright.backends.nests.lower import vector_unit
from loopwright.backends.targets.cpu import Target
from loopwright.ir.errors import BuildError
from loopwright.ir.expr import Var
from loopwright.ir.stmt import Block, For, ForKind, PrimFunc, Stmt, statements
from loopwright.ir.visit import walk
from loopwright.tuning.auto.cpu.nests.outer_loops import scalar_work
from loopwright.tuning.auto.operands import points
from loopwright.tuning.auto.plain_block import PlainBlock

#: A block that takes this many cycles in one call is worth a warning.
_REAL_WORK = 1_000_000
#: The instructions of scalar code that run in one cycle.
_WIDTH = 3


@attrs.frozen
class _Statement:
    """A scalar block with no loop to itself."""

    name: str
    cycles: float
    is_serial: bool
    cause: str


@attrs.frozen
class _Block:
    """A block with loops to itself, in the nest whose outermost loop had the variable `nest`."""

    name: str
    nest: Var
    is_scalar: bool
    is_serial: bool
    cause: str


class SlowNests:
    """`tried_loops` tells why each shared loop that was tried could not be parallel."""

    def __init__(self, tried_loops: Mapping[Var, str]) -> None:
        self._tried_loops = tried_loops
        self._notes: list[str] = []
        self._blocks: list[_Block] = []
        #: By the variable of a nest's outermost loop.
        self._statements: dict[Var, list[_Statement]] = {}
        self._cycles: Counter[Var] = Counter()

    def add(self, stage: PlainBlock, around: list[For], cycles: float, is_scalar: bool, is_serial: bool) -> None:
        """Take note of a block whose plan has been made. `around` are the loops that it was in, innermost first."""
        if not around:
            return
        self._cycles[around[-1].var] += round(cycles)
        cause = self._outer_cause(around)
        if points(stage.axes) > 1:
            if cycles >= _REAL_WORK and (is_scalar or is_serial):
                self._blocks.append(_Block(stage.block.name, around[-1].var, is_scalar, is_serial, _why(stage, cause)))
        elif all(loop.kind is not ForKind.VECTORIZED for loop in around):
            statement = _Statement(stage.block.name, cycles, is_serial, cause)
            self._statements.setdefault(around[-1].var, []).append(statement)

    def add_while(self, name: str, around: list[For], cycles: float, is_serial: bool) -> None:
        """The same for a block that holds a while loop."""
        if around:
            self._cycles[around[-1].var] += round(cycles)
            if is_serial and cycles >= _REAL_WORK:
                self._notes.append(_note([name], False, True, self._outer_cause(around) or "its loops are too short"))

    def _outer_cause(self, around: list[For]) -> str:
        return next((self._tried_loops[x.var] for x in reversed(around) if x.var in self._tried_loops), "")

    def notes(self, func: PrimFunc, shaped: Collection[object], target: Target) -> list[str]:
        """`shaped` has the identities of the blocks that the user has scheduled."""
        own = [*self._notes_on_blocks(func, target), *self._notes, *self._notes_on_statements(func, target)]
        return [*own, *_notes_on_shaped(func, shaped, target)]

    def _notes_on_blocks(self, func: PrimFunc, target: Target) -> Iterator[str]:
        """In a nest with no vector loop, the compiler may find one: around a recurrence, or one that reads ahead."""
        gets_vectors = functools.cache(lambda nest: _gets_vectors(func, nest, target))
        for each in self._blocks:
            unmarked = (nest for nest in _nests_of(func, each.nest) if ForKind.VECTORIZED not in _kinds_in(nest))
            is_scalar = each.is_scalar and not any(map(gets_vectors, unmarked))
            if is_scalar or each.is_serial:
                yield _note([each.name], is_scalar, each.is_serial, each.cause)

    def _notes_on_statements(self, func: PrimFunc, target: Target) -> Iterator[str]:
        """A statement for each row, beside vector loops that take most of the time, is as it should be."""
        for nest, group in self._statements.items():
            if sum(each.cycles for each in group) >= max(_REAL_WORK, self._cycles[nest] / 2):
                names, cause = [each.name for each in group], group[0].cause
                is_serial = all(each.is_serial for each in group)
                if not any(_gets_vectors(func, loop, target) for loop in _nests_of(func, nest)):
                    why = "no loop around it can run in vectors" if len(group) == 1 else "they could not be separated"
                    yield _note(names, True, is_serial, f"{why}, and {cause}" if cause else why)
                elif is_serial and cause:
                    yield _note(names, False, True, cause)


def _nests_of(func: PrimFunc, var: Var) -> Iterator[For]:
    return (stmt for stmt in statements(func.body.body) if isinstance(stmt, For) and stmt.var is var)


def _kinds_in(nest: Stmt) -> set[ForKind]:
    return {stmt.kind for stmt in walk(nest) if isinstance(stmt, For)}


def _gets_vectors(func: PrimFunc, nest: Stmt, target: Target) -> bool:
    """Whether the compiler puts most of the work of `nest` into vector lanes, though no step has asked for it."""
    try:
        body = lower(attrs.evolve(func, body=attrs.evolve(func.body, body=nest)), vector_unit(target)).body
    except BuildError:
        return False
    return 2 * _vector_work(body) > work(body)


def _vector_work(stmt: Stmt) -> int:
    if isinstance(stmt, VectorLoop):
        return work(stmt)
    return sum(map(_vector_work, stmt.children)) * (likely_extent(stmt) if isinstance(stmt, For) else repeats(stmt))


def _notes_on_shaped(func: PrimFunc, shaped: Collection[object], target: Target) -> Iterator[str]:
    for nest in statements(func.body.body) if shaped else ():
        blocks = [stmt for stmt in walk(nest) if isinstance(stmt, Block) and stmt.identity in shaped]
        kinds = _kinds_in(nest)
        if not blocks or scalar_work(nest, {}) < _WIDTH * _REAL_WORK:
            continue
        is_scalar = ForKind.VECTORIZED not in kinds and not _gets_vectors(func, nest, target)
        is_serial = target.cores > 1 and ForKind.PARALLEL not in kinds
        if is_scalar or is_serial:
            why = "the program or a rule has scheduled the nest already, so it is left as it is"
            yield _note([block.name for block in blocks], is_scalar, is_serial, why)


def _note(names: list[str], is_scalar: bool, is_serial: bool, why: str) -> str:
    listed = ", ".join(f'"{name}"' for name in names[:4]) + ", ..." * (len(names) > 4)
    subject = f"block {listed} runs" if len(names) == 1 else f"blocks {listed} run"
    return f"{subject} {' and '.join(['scalar'] * is_scalar + ['on one thread'] * is_serial)}: {why}"


def _why(stage: PlainBlock, outer_cause: str) -> str:
    if carried := [axis.var.name for axis in stage.axes if axis.is_carried and not axis.is_reduce]:
        return f"each iteration of {' and '.join(carried)} reads what another one writes"
    if stage.is_scatter:
        return "data decides where it stores, so any two iterations may collide"
    if outer_cause:
        return f"its own loops are too short, and {outer_cause}"
    if stage.reduce and stage.reduction is None:
        return "its update is not known to allow its terms in another order"
    return "its loops are too short, or the steps that would help were refused"
