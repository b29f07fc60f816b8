"""The plan by which driver.ll runs the nests of a kernel, and the table of words that it reads.

The driver has a frame of 64-bit words, which begins as a copy of the kernel's slots. A step names words by position.
"""

from __future__ import annotations

import enum
import functools
import string
from collections.abc import Sequence
from pathlib import Path

import attrs

DRIVER = "lw.drive"
#: A number, or the symbol of a function, which stands for its address.
Word = int | str
Step = Sequence[Word]


class Action(enum.IntEnum):
    """The first word of a step. The comments give the others."""

    END = 0
    CALL = 1  # the nest, what to add to its status if it fails, the word for each of its slots
    POINT = 2  # a word, the offset in the frame that it gets the address of, the bytes to zero there
    ALLOCATE = 3  # a word, lw_alloc, the status of a failure, whether to zero, bytes, words that multiply the bytes
    FREE = 4  # a word, lw_free
    STAMP = 5  # clock_gettime, the clock, the address that gets the time


@attrs.frozen
class Plan:
    """The frame has `frame_bytes`, and `slots` of its words are given. No call has more than `widest_call` slots."""

    slots: int
    frame_bytes: int
    widest_call: int
    steps: Sequence[Step]

    @property
    def uses_heap(self) -> bool:
        return any(step[0] == Action.ALLOCATE for step in self.steps)

    @property
    def call_count(self) -> int:
        return sum(step[0] == Action.CALL for step in self.steps)

    def words(self) -> list[Word]:
        """In the table, each step has its length after its action."""
        words: list[Word] = [self.slots, self.frame_bytes, self.widest_call]
        for action, *operands in (*self.steps, (Action.END,)):
            words += [int(action), 2 + len(operands), *operands]
        return words

    def with_stamps(self, function: int, clock: int, addresses: Sequence[int]) -> Plan:
        """The plan that also stores the time at the first of `addresses` when it starts, and at one after each call."""
        stamps = ((Action.STAMP, function, clock, address) for address in addresses)
        steps: list[Step] = [next(stamps)]
        for step in self.steps:
            steps += [step, next(stamps)] if step[0] == Action.CALL else [step]
        return attrs.evolve(self, steps=steps)

    def until(self, calls: int) -> Plan:
        """The plan that ends after this many calls. It still frees all that it has allocated by then."""
        end = [place for place, step in enumerate(self.steps) if step[0] == Action.CALL][calls - 1] + 1
        held = {step[1] for step in self.steps[:end] if step[0] == Action.ALLOCATE}
        frees = [step for step in self.steps[end:] if step[0] == Action.FREE and step[1] in held]
        return attrs.evolve(self, steps=[*self.steps[:end], *frees])

    def text(self, body: str, attributes: str) -> str:
        """LLVM IR of the table, and of the function `body` that hands it to the driver."""
        words = [
            f"i64 ptrtoint (ptr @{word} to i64)" if isinstance(word, str) else f"i64 {word}" for word in self.words()
        ]
        return "\n".join(
            [
                f"@lw.plan = private constant [{len(words)} x i64] [{', '.join(words)}]",
                f"define internal i32 @{body}(ptr %slots) {attributes} {{",
                f"  %status = call i32 @{DRIVER}(ptr %slots, ptr @lw.plan)",
                "  ret i32 %status",
                "}",
            ]
        )


@functools.cache
def driver_text() -> str:
    template = string.Template(Path(__file__).with_name("driver.ll").read_text())
    return template.substitute({action.name: action.value for action in Action})
