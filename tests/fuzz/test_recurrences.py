"""Random loop steps on programs whose iterations depend on each other, which the general generator seldom makes."""

import collections
import contextlib
import random

import loopwright as lw
from support.generators import random_block_steps, random_nest_steps, random_steps
from support.recurrences import histogram, jacobi, lower_product, seidel, triangle
from support.scheduling import assert_keeps_result, checked

STEPS = [random_steps.split, random_steps.reorder, random_steps.reorder, random_steps.skew, random_steps.shift]
STEPS += [random_steps.vectorize, random_steps.parallel, random_steps.fuse, random_block_steps.merge]
STEPS += [random_nest_steps.privatize]


def rfactor(sch, pick):
    sch.rfactor(pick.loop(), pick.one_of([0, -1]))


def random_recurrence(rng):
    size, kind = rng.choice([5, 9, "n"]), rng.randrange(8)
    if kind < 3:
        inner = rng.choice(["range(i)", "range(i)", "range(i + 1)", f"range(i + 1, {size})", f"range({size})"])
        update = rng.choice(["x[vi] - L[vi, vj] * x[vj]", "x[vj // 2] ^ x[vi]", "x[vi] + L[vi, vj]", "x[vj] - x[vi]"])
        where, init = rng.choice([None, None, "j < i", "j != i"]), rng.choice([None, None, "3", "x[0]"])
        return triangle(update, size, inner, where, init, rng.choice([None, "i"]) if inner == "range(i)" else None)
    if kind < 5:
        update = rng.choice(["BIN += W[vi, vj]", "BIN += H[5, 0]", "if BIN < 9:;     BIN += 1", "BIN = BIN * 3 + 1"])
        bins = rng.choice(["H[0, P[vi, vj] % 4]", "H[vj, P[vi, vj] % 4]", "H[vj // 2, vi % 4]"])
        options = rng.choice([{}, {"where": "i + j < 7"}, {"init": "G[0] = 2"}])
        return histogram(update, size, rng.choice(["RR", "RS", "SR"]), bins, **options)
    return [lower_product(size, rng.choice([3, "m"])), seidel(size), jacobi(size)][kind - 5]


def random_case(seed):
    """Check one program. Returns the names of the steps that were accepted."""
    rng, accepted = random.Random(seed), []
    sch = checked(func := random_recurrence(rng))
    for step in rng.choices([*STEPS, rfactor, rfactor], k=rng.randint(2, 7)):
        with contextlib.suppress(lw.ScheduleError, random_steps.NotApplicable):
            step(sch, random_steps.Chooser(sch, rng))
            accepted.append(step.__name__)
    assert_keeps_result(func, sch, sizes=(0, 1, 6))
    return accepted


def test_steps_on_recurrences_keep_their_results():
    counts = collections.Counter(name for seed in range(40) for name in random_case(seed))
    assert min(counts[name] for name in ("skew", "shift", "reorder", "rfactor", "vectorize")) >= 2, counts
