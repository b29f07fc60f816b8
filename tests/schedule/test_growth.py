"""A step pays for what it changes. Its work is counted in calls and in retained bytes, never timed."""

import functools
import gc
import pickle
import random
import tracemalloc

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.ir.outline import allocations, persistent, sequences
from loopwright.ir.visit import walk_expr
from loopwright.schedule.errors import CarriedDependenceError
from loopwright.schedule.legality import concurrency
from support.counting import count_calls
from support.generators import random_schedules
from support.generators.random_programs import random_program
from support.pipelines import STEPS, pipeline
from support.scheduling import checked


def retained_sizes(action):
    """The bytes of each block of memory that `action` allocates and keeps."""
    gc.collect(0)
    tracemalloc.start()
    try:
        action()
        gc.collect(0)
        return [trace.size for trace in tracemalloc.take_snapshot().traces]
    finally:
        tracemalloc.stop()


@functools.cache
def long_schedule(groups):
    return lw.Schedule(pipeline(groups), seed=0)


@pytest.mark.parametrize("name", STEPS)
def test_a_step_costs_the_same_among_48_stages_and_among_1000(name):
    def costs(groups):
        sch, step = long_schedule(groups).copy(), STEPS[name]
        step(sch, 1)  # The first edit of a long list puts it in a form that is shared from then on.
        work = count_calls(lambda: [step(sch, n) for n in (3, groups // 2, groups - 1)])
        # The least of many steps, since a cache that all schedules share may double its table during any one.
        places = 2, 4, groups // 2 - 1, groups // 2 + 1, groups - 4, groups - 3, groups - 2
        kept = [retained_sizes(functools.partial(step, sch, n)) for n in places]
        return work, min(map(sum, kept)), min(map(max, kept))

    (work, held, _), (more_work, more_held, largest) = costs(12), costs(250)
    assert more_work < 1.5 * work + 300
    # Trees grow a few levels deeper. An object for each stage would add 48,000 bytes or more.
    assert more_held < 1.5 * held + 16_000
    # One tuple of all stages or of all temporaries would take 8,000 bytes.
    assert largest < 6_000


def test_a_long_schedule_is_right_and_can_be_undone_pickled_and_replayed(tmp_path):
    func = pipeline(len(STEPS), rows=4)
    sch = lw.Schedule(func, debug_mask=1)
    for n, step in enumerate(STEPS.values()):
        step(sch, n)
    sch.save(tmp_path / "long.lwt")
    text = sch.mod.script()
    assert lw.replay(tmp_path / "long.lwt").mod.script() == text
    assert pickle.loads(pickle.dumps(sch.mod)).script() == text
    assert sch.until(0).mod["main"] is func
    x, w = np.arange(64, dtype="int32").reshape(4, 16), np.arange(16, dtype="int32")
    lw.interpret(func, x, w, expected := np.zeros_like(x))
    np.testing.assert_array_equal(lw.build(sch)(x, w), expected)


def random_walk(seed):
    rng = random.Random(seed)
    sch, verdicts = lw.Schedule(lw.parse(random_program(rng).text), seed=1, debug_mask=1), []
    for _ in range(10):
        step = functools.partial(rng.choice(random_schedules.STEPS), sch, random_schedules.Chooser(sch, rng))
        try:
            verdicts.append(sch.attempt(step))
        except random_schedules.NotApplicable:
            verdicts.append(None)
    return verdicts, sch.mod.script()


def test_the_forms_for_large_programs_give_what_the_plain_ones_give(monkeypatch):
    plain = [random_walk(seed) for seed in range(30)]
    monkeypatch.setattr(sequences, "LONGEST_SCANNED", 1)
    monkeypatch.setattr(allocations, "LONGEST_TUPLE", 0)
    monkeypatch.setattr(persistent, "_LEAF_SIZE", 2)
    monkeypatch.setattr(concurrency, "CROWDED", 0)
    assert [random_walk(seed) for seed in range(30)] == plain
    assert sum(verdicts.count(True) for verdicts, _ in plain) > 100


def chain(stages, formula, size=64):
    last = X = te.placeholder((size,), "int32", name="X")
    for n in range(stages):
        last = te.compute((size,), lambda i: formula(last, i), name=f"s{n}")  # noqa: B023
    return te.create_prim_func([X, last])


def test_a_step_in_a_crowded_nest_proves_only_what_it_changes(monkeypatch):
    sch = lw.Schedule(chain(30, lambda last, i: last[i] + 1))
    tiles, _ = sch.split(sch.get_loops("s29")[0], [None, 8])
    sch.parallel(tiles)
    for n in range(28, 0, -1):
        sch.compute_at(f"s{n}", tiles)
        sch.vectorize(sch.get_loops(f"s{n}")[-1])
    asked, find = [], concurrency.find_carried_dependence

    def spy(func, loop, *, allow_reduction, buffers):
        asked.extend(buffer.name for buffer in buffers)
        return find(func, loop, allow_reduction=allow_reduction, buffers=buffers)

    monkeypatch.setattr(concurrency, "find_carried_dependence", spy)
    sch.compute_at("s0", tiles)
    assert "s0" in asked and set(asked) <= {"s0", "s1", "s2"}


def test_a_remembered_proof_ends_with_the_uses_that_it_rests_on(monkeypatch):
    monkeypatch.setattr(concurrency, "CROWDED", 0)
    sch = checked(lw.ops.gemv(8, 8))
    i, k = sch.get_loops(sch.get_child_blocks("root")[0])
    sch.vectorize(k)
    with pytest.raises(CarriedDependenceError):
        sch.parallel(k)
    sch.parallel(i)


@pytest.mark.parametrize("is_guarded", [False, True])
def test_inlining_stages_that_read_their_input_twice_does_not_double(is_guarded):
    def formula(last, i):
        return te.if_then_else(last[i] > 3, last[i] - 1, last[i] * 2) if is_guarded else last[i] * last[i] + 1

    sch = lw.Schedule(chain(40, formula, size=8))
    for n in range(39):
        sch.compute_inline(f"s{n}")
    assert len(list(walk_expr(sch.get("s39").body.value))) < 300
    sch.vectorize(sch.get_loops("s39")[0])
    given = wanted = np.arange(8, dtype="int32")
    for _ in range(40):
        wanted = np.where(wanted > 3, wanted - 1, wanted * 2) if is_guarded else wanted * wanted + 1
    np.testing.assert_array_equal(lw.build(sch)(given), wanted)
