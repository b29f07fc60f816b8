"""One plan for the driver, with the nests of all of a model's tasks, so that no Python runs between two of them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import attrs

from loopwright.backends import abi
from loopwright.backends.abi import Generated, NestCall, Temporary
from loopwright.backends.binary import Binary
from loopwright.backends.kernel import restore_function
from loopwright.backends.lowering.failures import OUT_OF_MEMORY
from loopwright.backends.runtime.plan import Action, Plan, Step
from loopwright.backends.targets.cpu import Target
from loopwright.models.runtime.wiring import Call, Wiring

_WORD_BYTES = 8


def link(wiring: Wiring) -> Binary:
    """It has no text. Each of its nests is titled with the name of its task."""
    binaries = [Binary.from_bytes(piece.binary) for piece in wiring.pieces]
    objects: dict[bytes, list[str]] = {}
    for code, symbols in (entry for binary in binaries for entry in binary.objects.items()):
        objects[code] = list(dict.fromkeys([*objects.get(code, ()), *symbols]))
    return Binary(_join(wiring, [binary.generated for binary in binaries]), objects)


def link_with_text(wiring: Wiring, target: Target) -> Binary:
    """The same with its LLVM IR, which is generated again from the pieces' programs."""
    from loopwright.backends.codegen import generate, plan_text

    made = [generate(restore_function(piece.text, "main"), target) for piece in wiring.pieces]
    whole = _join(wiring, [generated for generated, _ in made])
    assert whole.plan is not None
    text = plan_text(whole.plan, (code for _, codes in made for code in codes), target)
    return Binary(attrs.evolve(whole, text=text), link(wiring).objects)


def _join(wiring: Wiring, pieces: Sequence[Generated]) -> Generated:
    table, arena = wiring.table, wiring.table + 2
    base = -(-wiring.words * _WORD_BYTES // abi.ALIGNMENT) * abi.ALIGNMENT  # Each task's own frame starts here.
    steps: list[Step] = [(Action.POINT, table, (table + 1) * _WORD_BYTES, 0)]
    errors, nests = [OUT_OF_MEMORY.format("arena")], list[NestCall]()
    for call in wiring.calls:
        piece = pieces[call.piece]
        own = list(_moved_steps(call, piece, base, len(errors)))
        nests += [NestCall(call.title, str(step[1])) for step in own if step[0] == Action.CALL]
        steps += own + [(Action.ALLOCATE, arena, abi.ALLOCATE, 1, 0, 1, table + 1)] * (call is wiring.calls[0])
        errors += [call.errors.get(error, f"in the task {call.title}, {error}") for error in piece.errors]
    steps.append((Action.FREE, arena, abi.FREE))
    frame = base + max((piece.plan.frame_bytes for piece in pieces if piece.plan), default=0)
    plan = Plan(wiring.slots, frame, max(len(step) - 3 for step in steps if step[0] == Action.CALL), steps)
    tasks = {call.title: pieces[call.piece] for call in wiring.calls if call.title}
    notes = tuple(f"in the task {name}, {note}" for name, piece in tasks.items() for note in piece.notes)
    temporaries = [attrs.evolve(x, name=f"{name}.{x.name}") for name, piece in tasks.items() for x in piece.temporaries]
    return Generated("", tuple(errors), notes, (Temporary("arena", None, "heap"), *temporaries), tuple(nests), plan)


def _moved_steps(call: Call, piece: Generated, base: int, failures: int) -> Iterator[Step]:
    """The steps of a piece, for a frame that starts `base` bytes into the whole, after that many `failures`."""
    if piece.plan is None:
        yield Action.CALL, piece.nests[0].symbol, failures, *call.words
        return

    def word(own: int | str) -> int:
        return call.words[int(own)] if int(own) < len(call.words) else base // _WORD_BYTES + int(own)

    for step in piece.plan.steps:
        match step:
            case Action.CALL, symbol, int(status), *words:
                yield Action.CALL, symbol, status + failures, *map(word, words)
            case Action.POINT, holder, int(offset), zeroed:
                yield Action.POINT, word(holder), base + offset, zeroed
            case Action.ALLOCATE, holder, symbol, int(status), is_zeroed, size, *factors:
                yield Action.ALLOCATE, word(holder), symbol, status + failures, is_zeroed, size, *map(word, factors)
            case Action.FREE, holder, symbol:
                yield Action.FREE, word(holder), symbol
            case _:
                raise AssertionError(step)
