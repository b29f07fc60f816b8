"""Both tiers of the dependence analysis against enumeration: every verdict, and every witness.

Each test counts its verdicts and demands a share of each, so a tier that stops deciding fails too.
"""

import itertools
import operator
import random
from collections import Counter, defaultdict

import pytest

from loopwright.ir.analysis import exact
from loopwright.ir.analysis.accesses import collect_accesses, find_sample, sample_sizes
from loopwright.ir.analysis.cover import fast_cover_depth
from loopwright.ir.analysis.dependence import find_conflict, find_separating_loops, is_never_after
from loopwright.ir.analysis.iterations.radix import find_leading_loops
from loopwright.ir.analysis.iterations.sites import Loop
from loopwright.ir.analysis.iterations.untile import is_one_to_one
from loopwright.ir.arith.index import Index, constant
from loopwright.ir.expr import Binary, Var
from loopwright.ir.stmt import For, If, statements
from loopwright.ir.visit import loads_in, size_variables
from support.generators.random_indices import (
    SIZE,
    elements_by_iteration,
    evaluate,
    random_accesses_program,
    random_point,
    random_site,
)
from support.seeds import fuzz_seeds

SEEDS = fuzz_seeds(100)
#: A claim about all sizes is checked at the first of these. A witness may need a larger size, from the second.
SMALL_SIZES, ANY_SIZES = (0, 1, 2, 3, 5), range(4096)
COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "!=": operator.ne}


def count_verdicts(check, least):
    """Run `check`, which yields a name for each verdict that it has confirmed. `least` is for a hundred cases."""
    counts = Counter()
    for seed in SEEDS:
        try:
            counts.update(check(random.Random(seed)))
        except AssertionError as error:
            pytest.fail(f"with random.Random({seed}): {error}")
    assert all(counts[verdict] >= number * len(SEEDS) // 100 for verdict, number in least.items()), counts


class Program:
    """A random program, with the iterations of its accesses to B as its text gives them, without any analysis."""

    def __init__(self, rng):
        self.func = random_accesses_program(rng)
        self.accesses = collect_accesses(self.func)
        self.uses = self.accesses.of(self.func.body.allocations[0])
        (self._size,) = size_variables(self.func)
        self._nests = statements(self.func.body.body.body.body)
        self._events = {}

    def element(self, use, size, point):
        """What `use` touches in the iteration `point`, or None if it does not run there."""
        values, counters = {self._size: size}, iter(point)
        for stmt in use.site.path:
            if isinstance(stmt, For):
                values[stmt.var] = next(counters)
                if not 0 <= values[stmt.var] < evaluate(stmt.extent, values):
                    return None
            elif isinstance(stmt, If) and not holds(stmt.condition, values):
                return None
        store = use.site.path[-1]
        return tuple(evaluate(index, values) for index in (store if use.is_write else loads_in(store.value)[0]).indices)

    def events(self, use, size):
        """For each element, the times at which `use` touches it: (i, j, the position of its nest, k)."""
        if (use, size) not in self._events:
            found = self._events[use, size] = defaultdict(list)
            loops = [stmt for stmt in use.site.path if isinstance(stmt, For)]
            for i, j, k in itertools.product(*(range(evaluate(loop.extent, {self._size: size})) for loop in loops)):
                if (element := self.element(use, size, (i, j, k))) is not None:
                    found[element].append((i, j, self._nests.index(loops[-1]), k))
        return self._events[use, size]

    def meet(self, first, second, related):
        """Whether the accesses touch one element at times that are `related`."""
        return any(
            related(x, y)
            for size in SMALL_SIZES
            for element, times in self.events(first, size).items()
            for x, y in itertools.product(times, self.events(second, size).get(element, ()))
        )

    def is_covered(self, read, writes, depth, sizes):
        """Whether each element that `read` loads was stored earlier in the same iteration of `depth` loops."""
        return all(
            any(x[:depth] == y[:depth] and x < y for write in writes for x in self.events(write, size).get(element, ()))
            for size in sizes
            for element, times in self.events(read, size).items()
            for y in times
        )


def holds(condition, values):
    if isinstance(condition, Binary):
        return COMPARISONS[condition.op](evaluate(condition.a, values), evaluate(condition.b, values))
    return condition.value


def check_conflict(program, first, second, order, related):
    """The exact tier's verdict, once enumeration has confirmed it. These programs are affine, so there must be one."""
    conflict = find_conflict(first, second, order)
    if conflict is None:
        assert not program.meet(first, second, related), "isl missed a conflict"
        return "apart"
    assert conflict.is_proved, "isl did not decide"
    x, y, element = conflict.witness.first, conflict.witness.second, conflict.witness.element
    assert related(x, y), f"the iterations of {conflict.witness} are not in order"
    assert any(program.element(first, size, x) == element == program.element(second, size, y) for size in ANY_SIZES), (
        f"{conflict.witness} does not occur"
    )
    return "conflict"


def test_separating_loops_carry_no_dependence():
    def check(rng):
        program, first = Program(rng), rng.randrange(2)
        last = rng.randint(first + 1, 2)
        separating = find_separating_loops(program.uses, first, last)
        for depth, (a, b) in itertools.product(range(first, last), itertools.product(program.uses[:2], repeat=2)):
            order = exact.within(first, exact.lexicographic([depth]))
            verdict = check_conflict(program, a, b, order, lambda x, y, d=depth: x[:first] == y[:first] and x[d] < y[d])
            yield verdict
        for depth in (depth for depth in range(first, last) if program.uses[0].site.variables[depth] in separating):
            for a, b in itertools.product(program.uses, repeat=2):
                assert not program.meet(a, b, lambda x, y, d=depth: x[:first] == y[:first] and x[d] != y[d])
            yield "separating"

    count_verdicts(check, {"separating": 10, "apart": 150, "conflict": 200})


def test_a_covered_load_sees_only_stored_elements():
    def check(rng):
        program = Program(rng)
        writes = [use for use in program.uses if use.is_write]
        for read in (use for use in program.uses if not use.is_write):
            fast = fast_cover_depth(program.accesses, read, writes)
            depth = fast if fast >= 0 else rng.randrange(3)
            ordered = [(write, program.accesses.precedes(write, read)) for write in writes]
            if exact.are_written_before(read, ordered, depth):
                assert program.is_covered(read, writes, depth, SMALL_SIZES), "isl found a cover where there is none"
                yield "covered by the fast tier" if fast >= 0 else "covered by isl alone"
            else:
                assert fast < 0, "the tiers disagree"
                assert not program.is_covered(read, writes, depth, range(64)), "isl missed a cover"
                yield "uncovered"

    count_verdicts(check, {"covered by the fast tier": 15, "covered by isl alone": 2, "uncovered": 30})


def test_an_access_that_is_never_after_another_is_not():
    def check(rng):
        program, depth = Program(rng), rng.randrange(3)
        early, late, *_ = program.uses
        order = exact.within(depth, exact.lexicographic(range(depth, 2)))
        verdict = check_conflict(program, late, early, order, lambda x, y: x[:depth] == y[:depth] and x[:2] < y[:2])
        if is_never_after(program.accesses, early, late, depth):
            assert verdict == "apart", "the tiers disagree"
            verdict = "never after, across iterations" if depth < 2 else "never after, within one"
        yield verdict

    count_verdicts(check, {"never after, across iterations": 3, "never after, within one": 20, "conflict": 30})


def takes(site, indices, size, point):
    """The values of `indices` in the iteration `point`, or None if `site` does not have that."""
    values = {SIZE: size, **dict(zip(site.variables, point, strict=True))}
    gaps = [evaluate(constraint, values) for constraint in site.constraints]
    for loop in site.loops:
        offset = values[loop.var] - evaluate(loop.start, values)
        gaps += [offset, evaluate(loop.extent, values) - 1 - offset]
    return tuple(evaluate(index, values) for index in indices) if min(gaps) >= 0 else None


def test_both_tiers_and_enumeration_agree_on_one_to_one():
    def check(rng):
        site = random_site(rng)
        indices, depth = random_point(rng, site), rng.randrange(len(site.loops))
        groups = elements_by_iteration(site, indices, site.variables[:depth])
        are_distinct = all(len(set(elements)) == len(elements) for _, elements in groups)
        later = exact.within(depth, exact.lexicographic(range(depth, len(site.loops))))
        witness = exact.find_meeting((site, indices), (site, indices), later)
        if is_one_to_one(site, indices, site.variables[:depth]):
            assert are_distinct and not (witness and witness.is_certain), "the fast tier is wrong"
            yield "one to one by the fast tier"
        if witness is None:
            assert are_distinct, "isl missed a meeting"
            yield "one to one by isl"
        elif witness.is_certain:
            x, y = witness.first, witness.second
            assert x[:depth] == y[:depth] and x < y, f"the iterations of {witness} are not in order"
            assert any(
                takes(site, indices, size, x) == witness.element == takes(site, indices, size, y) for size in ANY_SIZES
            ), f"{witness} does not occur"
            yield "meeting"

    count_verdicts(check, {"one to one by the fast tier": 25, "one to one by isl": 40, "meeting": 10})


def test_leading_loops_are_determined_by_their_index():
    def check(rng):
        names = [Var(name) for name in "ijk"]
        index = Index({var: rng.choice([-12, -4, -1, 1, 2, 3, 4, 16]) for var in names})
        sides = [[(rng.randrange(2), rng.randint(1, 4)) for _ in names] for _ in range(2)]
        loops = [
            Loop(None, v, constant(a), constant(n)) for side in sides for v, (a, n) in zip(names, side, strict=True)
        ]
        found, seen = find_leading_loops(index, loops), {}
        for point in (p for side in sides for p in itertools.product(*(range(a, a + n) for a, n in side))):
            values = dict(zip(names, point, strict=True))
            leading = [values[var] for var in names if var in found]
            assert seen.setdefault(evaluate(index, values), leading) == leading
        yield "some" if found else "none"

    count_verdicts(check, {"some": 20, "none": 20})


def test_a_sample_is_an_iteration_that_occurs():
    def check(rng):
        program = Program(rng)
        sizes = sample_sizes(program.uses[0].site)
        for use in program.uses:
            if sample := find_sample(use, rng.choice([None, 0, 1]), sizes):
                size = next((value.constant for value in sizes.values()), 1)
                assert program.element(use, size, sample[0]) == sample[1]
                yield "sampled"

    count_verdicts(check, {"sampled": 30})
