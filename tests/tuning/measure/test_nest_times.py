"""A candidate that changes one nest of a pipeline compiles and times that nest."""

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends.cpu_kernel import CpuKernel
from loopwright.backends.nests import lower
from loopwright.tuning.measure.bench import Bench
from loopwright.tuning.measure.checks import Placement

SIZE = 1000


def pipeline():
    X = last = te.placeholder((SIZE,), "int32", name="X")
    for stage in range(5):
        last = te.compute((SIZE,), lambda i: last[SIZE - 1 - i] + (7340 + stage), name=f"s{stage}")  # noqa: B023
    return te.create_prim_func([X, last])


def vectorized(*blocks):
    sch = lw.Schedule(pipeline())
    for block in blocks:
        sch.vectorize(sch.get_loops(block)[0])
    return sch.mod["main"].script()


@pytest.fixture
def bench(monkeypatch):
    """In its nth timing, every nest takes n seconds. `counts` are how many nests each timing ran."""
    bench = Bench()
    bench.counts = []

    def sample_nests(self, *arguments, seconds, count):
        bench.counts.append(count)
        return np.full((3, count), len(bench.counts))

    monkeypatch.setattr(CpuKernel, "sample_nests", sample_nests)
    monkeypatch.setattr("loopwright.tuning.measure.bench._SHORT_CALL", 0)
    monkeypatch.setattr("loopwright.tuning.measure.bench._JITTER", 1e9)
    bench.prepare(pipeline().script(), {}, None)
    return bench


def test_only_the_changed_nest_is_lowered(bench, monkeypatch):
    bench.build(vectorized(), "llvm")
    lowered, lower_nest = [], lower.lower_nest
    monkeypatch.setattr(
        lower, "lower_nest", lambda nest, target: lowered.append(nest.title) or lower_nest(nest, target)
    )
    bench.build(vectorized("s3").replace("T.vectorized", "T.parallel"), "llvm")
    assert lowered == ["s3"]


def test_the_changed_nest_and_the_next_are_timed_and_the_others_keep_their_times(bench):
    first, second, third, both = (
        bench.time(bench.build(vectorized(*blocks), "llvm"), False) for blocks in ((), ["s1"], ["s4"], ["s1", "s4"])
    )
    assert bench.counts == [5, 3, 5]
    assert first.seconds == 5 and second.nests == (("s0", 1), ("s1", 2), ("s2", 2), ("s3", 1), ("s4", 1))
    assert (second.seconds, third.seconds, both.seconds) == (7, 7, 9)


def test_a_kept_time_gives_way_to_a_far_shorter_one(bench):
    bench.counts += [0] * 9
    assert bench.time(bench.build(vectorized(), "llvm"), False).seconds == 50
    bench.counts.clear()
    assert [seconds for _, seconds in bench.time(bench.build(vectorized("s2"), "llvm"), False).nests] == [1] * 4 + [10]


def test_a_candidate_is_still_checked_whole_and_a_leader_is_timed_whole(bench):
    bench.time(bench.build(vectorized(), "llvm"), False)
    assert bench.time(bench.build(vectorized().replace("7341", "7342"), "llvm"), False).status == "wrong"
    leader = bench.time(bench.build(vectorized("s1"), "llvm"), True)
    assert leader.status == "ok" and not leader.nests and bench.counts == [5]


@pytest.mark.parametrize("offset", [0, 4, 48])
def test_arrays_keep_their_place_in_a_cache_line(offset, monkeypatch):
    bench, seen = Bench(), []
    monkeypatch.setattr(
        "loopwright.tuning.measure.bench.take_samples", lambda _, arrays, *rest, reset: seen.append(arrays) or [1.0]
    )
    places = [Placement(offset, (4,)), Placement(16, (4,))]
    bench.prepare(pipeline().script(), {}, [np.arange(SIZE, dtype="int32"), np.zeros(SIZE, "int32")], None, places)
    for _ in range(2):
        assert bench.time(bench.build(vectorized(), "llvm"), True).status == "ok"
    assert [list(map(Placement.of, arrays)) for arrays in seen] == [places] * 2
    assert not np.shares_memory(seen[0][0], seen[1][0])
