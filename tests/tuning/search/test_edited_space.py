"""What a search learned of named decisions serves after the space is edited."""

import loopwright as lw


def before(sch):
    i, j, _ = sch.get_loops("C")
    sch.split(i, sch.sample_perfect_tile(i, n=2, name="tile_m"))
    sch.split(j, sch.sample_perfect_tile(j, n=2, name="tile_n"))


def after(sch):
    _, j, k = sch.get_loops("C")
    sch.split(k, sch.sample_perfect_tile(k, n=2, name="tile_k"))
    sch.split(j, sch.sample_perfect_tile(j, n=2, name="tile_n"))


def distance(candidate):
    return 1 + abs(candidate.decisions["tile_n"][1] - 10)


def test_the_best_decisions_are_tried_at_once_though_the_first_site_is_gone(tmp_path):
    func, options = lw.ops.matmul(1, 720, 4), {"runner": distance, "database": tmp_path / "runs.db", "seed": 0}
    assert lw.tune(func, space=before, strategy="exhaustive", **options).seconds == 1
    first, second = lw.tune(func, space=after, trials=2, **options).trials
    assert first.decisions["tile_n"] != second.decisions["tile_n"] == (72, 10)
