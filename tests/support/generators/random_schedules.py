"""One generated case: a random program, random steps, and the comparison with the original under the interpreter."""

import collections
import contextlib
import random
import traceback

import numpy as np

import loopwright as lw
from loopwright.ir.arith.index import constant, to_index
from loopwright.ir.maps.parameter_layouts import in_original_layouts
from loopwright.ir.stmt import For
from support.compiled import fenced
from support.generators import random_block_steps, random_layout_steps, random_nest_steps  # noqa: F401 (they add to STEPS)
from support.generators.random_programs import random_program
from support.generators.random_steps import STEPS, Chooser, NotApplicable

MAX_STEPS = 14


#: Sparse layouts and recomputation can multiply the work. Past this, a schedule is only run compiled.
MAX_INTERPRETED_ITERATIONS = 20_000_000


def _iterations(stmt, size):
    """Roughly, if each variable in an extent is `size`. An extent that is loaded counts as `size` too."""
    repeats = 1
    if isinstance(stmt, For):
        extent = to_index(stmt.extent)
        repeats = size if extent.has_data else max(extent.map_leaves(lambda _: constant(size)).constant, 1)
    return repeats * max(sum(_iterations(child, size) for child in stmt.children), 1)


class Case:
    """`counts` has, for each step's name, how often it was accepted (True) and refused (False)."""

    def __init__(self, rng, generate=random_program):
        self.rng = rng
        self.program = generate(rng)
        self.func = lw.parse(self.program.text)
        self.sch = lw.Schedule(self.func, seed=rng.randrange(1, 1000), debug_mask="all")
        self.inputs = [self.program.arguments(rng, turn > 1) for turn in range(4 if self.program.symbols else 1)]
        self.expected = [results_of(lambda *arrays: lw.interpret(self.func, *arrays), given) for given in self.inputs]
        self.counts = collections.Counter()
        self._attempting = None

    def run(self):
        """Take the steps and check the result. Raises AssertionError with all that is needed to repeat a failure."""
        try:
            self._take_steps()
        except Exception as error:
            raise AssertionError(self._describe(self.sch, f"{self._attempting} raised {summary_of(error)}")) from error
        if (fault := self.find_fault(self.sch)) is not None:
            shortest = self._shortened(self.sch, fault)
            raise AssertionError(self._describe(shortest, self.find_fault(shortest)))

    def _take_steps(self):
        for _ in range(self.rng.randint(1, MAX_STEPS)):
            step = self.rng.choice(STEPS)
            self._attempting = step.__name__
            try:
                step(self.sch, Chooser(self.sch, self.rng))
                self.counts[step.__name__, True] += 1
            except NotApplicable:
                continue
            except lw.ScheduleError as refusal:
                self.counts[step.__name__, False] += 1
                assert str(refusal), "a refusal has no message"
                recorded = self.sch.until(len(self.sch.trace.insts))
                assert self.sch.mod["main"] is recorded.mod["main"], "a refused step changed the program"

    def find_fault(self, sch):
        ways = {
            "interpreted": lambda: lambda *arrays: lw.interpret(sch, *arrays),
            "reparsed": lambda: _reparsed(sch.mod),
            "compiled": lambda: lw.build(sch),
        }
        size = max((length for given in self.inputs for x in given for length in np.shape(x)), default=1)
        if _iterations(sch.mod["main"].body, size) > MAX_INTERPRETED_ITERATIONS:
            del ways["interpreted"], ways["reparsed"]
        for way, prepare in ways.items():
            try:
                call = in_original_layouts(prepare(), self.func, sch.mod["main"])
                for given, expected in zip(self.inputs, self.expected, strict=True):
                    for param, got, want in zip(self.func.params, results_of(call, given), expected, strict=True):
                        if not np.array_equal(got, want):
                            return f"{way}, a wrong result\nin {param.name}, for shapes {[a.shape for a in given]}"
            except Exception as error:
                return f"{way}, {summary_of(error)}"
        return None

    def _shortened(self, sch, fault):
        """A schedule with as few of the steps as still fail in the same way."""

        def fails_alike(candidate):
            return (self.find_fault(candidate) or "").split("\n")[0] == fault.split("\n")[0]

        changes = [number for number, inst in enumerate(sch.trace.insts, 1) if not inst.kind.pure]
        sch = next(prefix for prefix in map(sch.until, [0, *changes, len(sch.trace.insts)]) if fails_alike(prefix))
        for number in reversed(changes):
            with contextlib.suppress(lw.LoopwrightError):
                shorter = lw.Schedule(self.func, seed=1)
                sch.trace.simplified().apply_to_schedule(shorter)
                kept = [position for position, inst in enumerate(shorter.trace.insts, 1) if not inst.kind.pure]
                if changes.index(number) < len(kept) and fails_alike(
                    shorter := shorter.without_step(kept[changes.index(number)])
                ):
                    sch = shorter
        return sch

    def _describe(self, sch, fault):
        steps = "\n".join(sch.trace.simplified().as_python())
        return f"{fault}\n\n{self.program.text}\n\n{steps}"


def summary_of(error):
    place = traceback.extract_tb(error.__traceback__)[-1]
    return f"{type(error).__name__} in {place.name}\n{place.filename}:{place.lineno}: {error}"


def _reparsed(module):
    again = lw.parse(text := module.script())
    assert again.script() == text, "the printed program parses to another text"
    return lambda *arrays: lw.interpret(again, *arrays)


def results_of(call, inputs):
    """The arrays after a call. Each has one of its ends at a page that faults."""
    arrays = [fenced(x, at_end=int(x.sum()) % 3 != 0) if isinstance(x, np.ndarray) else x for x in inputs]
    call(*arrays)
    return arrays


def run_seed(seed):
    """The counts of one case, and its failure or None."""
    case = Case(random.Random(seed))
    try:
        case.run()
    except AssertionError as failure:
        return case.counts, str(failure)
    return case.counts, None
