"""`compare`, its report and its command. A function stands in for timing, but for one test."""

import html.parser
import itertools
import json
import re
import sys
import time

import numpy as np
import pytest

import loopwright as lw
from loopwright.cli import main
from loopwright.tuning import Annealing, Comparison, Database, SearchRun, Task, TimingSettings, Trial, compare, settings
from loopwright.tuning.measure.runner import FunctionRunner
from support.searches import bowl, branching_space, needs_ray, small_matmul, tile_space, wide_space

MARKUP = '</title></svg><script>alert("&")</script>\x1b[2J\udc80'


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contest(programs=None, strategies=("random", "annealing"), **options):
    defaults = {"space": tile_space, "runner": bowl, "seeds": 2, "trials": 4}
    return compare(small_matmul() if programs is None else programs, strategies, **{**defaults, **options})


class Counting:
    """A runner function that is interrupted at its call number `last`."""

    def __init__(self, last=None):
        self.calls, self.last = 0, last

    def __call__(self, candidate):
        self.calls += 1
        if self.calls == self.last:
            raise KeyboardInterrupt
        return bowl(candidate)


class Page(html.parser.HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes.update(dict(attributes))

    def handle_data(self, data):
        self.text += data


def made_up(strategy, seed, times, program="p"):
    """Trial n ends at 2 * n seconds, and its predicted cycles are in proportion to its time."""
    trials = [
        Trial(
            f"{strategy}{seed}{n}",
            "",
            (),
            {"model:cycles": 3e9 * (each or 1)},
            "ok" if each else "wrong",
            each,
            "",
            2.0 * n,
        )
        for n, each in enumerate(times, 1)
    ]
    return SearchRun(program, strategy, seed, tuple(trials))


def test_each_run_is_the_search_that_tune_makes_alone():
    programs = {"small": small_matmul(16), "large": small_matmul(32)}
    result = contest(programs, {"draws": "random", "cold": Annealing(0.01), "usual": Annealing}, seeds=[3, 5])
    expected = list(itertools.product(programs, ["draws", "cold", "usual"], [3, 5]))
    assert [(run.program, run.strategy, run.seed) for run in result.runs] == expected
    alone = lw.tune(programs["large"], space=tile_space, runner=bowl, strategy=Annealing(0.01), seed=5, trials=4)
    assert [trial.trace for trial in result.runs[-3].trials] == [trial.trace for trial in alone.trials]
    assert len(result.rows()) == 6 and "recorded" not in str(result)


def test_equal_time(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])

    def slow(candidate):
        now[0] += 0.25
        return bowl(candidate) / 100

    result = contest(space=wide_space, runner=slow, seeds=1, trials=None, seconds=4)
    assert all(2 < run.trials[-1].elapsed <= 4 for run in result.runs)
    assert "seconds of searching" in result.html()


def test_an_interrupted_comparison_resumes():
    first_seed, all_calls = Counting(), Counting()
    contest(runner=first_seed, seeds=1)
    whole = contest(runner=all_calls)
    with pytest.raises(KeyboardInterrupt):
        contest(runner=Counting(last=first_seed.calls + 3), database="runs.db")
    with Database("runs.db") as database:
        assert [len(run.trials) for run in database.runs()] == [4, 4]
        database.start_run(database.runs()[0].workload, database.runs()[0].label, 1)  # As if killed while saving.
    resumed = contest(runner=(rest := Counting()), database="runs.db")
    assert rest.calls == all_calls.calls - first_seed.calls
    assert [run.best_so_far for run in resumed.runs] == [run.best_so_far for run in whole.runs]
    assert contest(runner=Counting(last=1), database="runs.db").rows() == resumed.rows()


def test_runs_with_another_budget_or_space_do_not_count():
    def make_space(width):
        return lambda sch: sch.split(sch.get_loops("C")[0], [None, width])

    for options in ({}, {"trials": 3}, {"space": make_space(2)}, {"space": make_space(4)}):
        contest(strategies=["random"], seeds=1, runner=(runner := Counting()), database="runs.db", **options)
        assert runner.calls


def is_measured(**options):
    contest(**{"strategies": ["random"], **options}, seeds=1, runner=(runner := Counting()), database="runs.db")
    return runner.calls > 0


def test_a_space_is_known_by_the_values_that_it_uses():
    def make_space(options):
        return lambda sch: sch.split(sch.get_loops("C")[0], [None, sch.sample_categorical(**options)])

    spaces = [make_space({"candidates": [2, last], "probs": [0.99, 0.01]}) for last in (4, 8, 4)]
    assert [is_measured(space=space) for space in spaces] == [True, True, False]


def test_a_strategy_is_known_by_its_class_and_its_settings():
    strategies = [Annealing(0.1), Annealing(0.2), "beam", Annealing(0.1)]
    assert [is_measured(strategies={"mine": each}) for each in strategies] == [True, True, True, False]


def test_runs_on_other_data_do_not_count():
    tasks = [
        Task(small_matmul(), "llvm", arguments=[np.full((32, 32), x, "float32") for x in (given, 1, result)])
        for given, result in [(1, 0), (2, 0), (2, 5)]
    ]
    assert [is_measured(programs=task) for task in tasks] == [True, True, False]


def test_a_run_with_no_valid_candidate_is_a_result():
    class Stubborn:
        def propose(self, search):
            return filter(None, [search.find_new(lambda site: 16)])

    def build_only(width):
        def runner(candidate):
            if candidate.choices[0].decision != width:
                raise lw.BuildError("too large")
            return 1.0

        return runner

    options = {"strategies": [Stubborn, "exhaustive"], "space": branching_space, "trials": 9}
    result = contest(runner=build_only(4), **options)
    assert [(row["seconds"], row["fraction"]) for row in result.rows()] == [(None, 0), (1, 1)]
    assert not re.search(r"\b(nan|inf)\b", result.html())
    with pytest.raises(lw.TuningError, match=r"no run found a valid candidate.*too large"):
        contest(runner=build_only(5), **options)


def test_runs_that_found_the_same_candidate_tie():
    calls = itertools.count(1)
    result = contest(runner=lambda candidate: float(next(calls)), space=branching_space, trials=1)
    assert len({run.seconds for run in result.runs}) == 4
    assert {(row["least_fraction"], row["greatest_fraction"]) for row in result.rows()} == {(1, 1)}


def test_any_label_is_stored_and_resumed():
    first = contest(strategies={MARKUP: "random"}, runner=Counting(), database="runs.db")
    assert contest(strategies={MARKUP: "random"}, runner=Counting(last=1), database="runs.db").rows() == first.rows()


@needs_ray
def test_all_runs_on_ray_share_one_instance(tmp_path, private_ray):
    nodes = []

    def note_the_node(run):
        nodes.extend(node["NodeID"] for node in sys.modules["ray"].nodes())

    options = {"space": branching_space, "seeds": 1, "trials": 2, "progress": note_the_node}
    result = contest(runner=lw.tuning.RayRunner("local"), **options)
    assert [[trial.status for trial in run.trials] for run in result.runs] == [["ok", "ok"]] * 2
    assert len(nodes) == 2 and nodes[0] == nodes[1] and not sys.modules["ray"].is_initialized()


def test_times_from_other_timing_settings_are_neither_resumed_nor_replayed():
    options, cold = (
        {"space": branching_space, "database": "runs.db", "seeds": 1, "trials": 9},
        TimingSettings(cache="cold"),
    )
    assert "cache=cold" in str(contest(runner=Counting(), timing=cold, **options))
    assert "cache=cold" in str(contest(recorded=True, timing=cold, **options))
    with pytest.raises(lw.TuningError, match="not recorded with these timing settings"):
        contest(recorded=True, **options)
    with pytest.raises(KeyboardInterrupt):
        contest(runner=Counting(last=1), **options)


def test_recorded_spaces_are_compared_without_measuring():
    options = {"space": branching_space, "database": "runs.db"}
    lw.tune(small_matmul(), strategy="exhaustive", runner=bowl, trials=5, **options)
    with pytest.raises(lw.TuningError, match="only partly recorded"):
        contest(recorded=True, **options)
    lw.tune(small_matmul(), strategy="exhaustive", runner=bowl, trials=100, **options)
    result = contest(recorded=True, runner=Counting(last=1), seeds=10, trials=None, **options)
    assert {(row["fraction"], row["reached"], row["seconds_to_95"]) for row in result.rows()} == {(1, 10, None)}
    for text in (str(result), result.html()):
        assert "times are recorded ones" in text and "of the optimum" in text


def test_the_figures():
    runs = [made_up("a", 0, [4, 2, 1.04]), made_up("a", 1, [None, 1, 8]), made_up("a", 2, [4, 2, 3])]
    result = Comparison((*runs, made_up("b", 0, [4, 1.06])), {"p": "here"}, 6, None)
    a, b = result.rows()
    assert (a["seconds"], a["fraction"], a["least_fraction"], a["greatest_fraction"]) == (1.04, 1 / 1.04, 0.5, 1)
    assert (a["reached"], a["trials_to_95"], a["seconds_to_95"]) == (2, 3, 6)
    assert (b["reached"], b["trials_to_95"], b["seconds_to_95"]) == (0, None, None)
    page = result.html()
    assert Page(page).tags.count("circle") == 10 and Page(page).tags.count("polygon") == 2
    assert "rank correlation is 1.00" in page and not re.search(r"\b(nan|inf)\b", page)


def test_names_stay_text_and_the_page_loads_nothing():
    result = Comparison((made_up(MARKUP, 0, [1], program=MARKUP),), {MARKUP: MARKUP}, None, 1)
    result.save("report.html")
    with open("report.html", encoding="utf-8") as file:
        page = Page(file.read())
    assert not {"script", "link", "img"} & set(page.tags) and not {"src", "href"} & page.attributes
    assert page.text.count('</title></svg><script>alert("&")</script>\\x1b[2J\\udc80') == 5
    assert "\x1b" not in str(result)


def test_each_program_takes_its_own_sizes():
    symbolic = lw.ops.matmul("n", 32, 32)
    programs = [symbolic, small_matmul(), Task(symbolic, "llvm", {"n": 8})]
    result = contest(programs, ["random"], space=branching_space, sizes={"n": 16}, seeds=1, trials=1)
    assert [re.search(r"\((\d+)x", run.program)[1] for run in result.runs] == ["16", "32", "8"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"strategies": ["random", "guessing"]}, r"unknown strategy .guessing"),
        ({"strategies": [3]}, "unknown strategy 3"),
        ({"strategies": [lw.tuning.Evolutionary]}, "Evolutionary must make a strategy from no arguments"),
        ({"strategies": []}, "no strategies"),
        ({"strategies": [Annealing(0.1), Annealing(0.2)]}, "two strategies are named 'Annealing'"),
        ({"programs": "text"}, "lw.parse"),
        ({"programs": {1: small_matmul()}}, "must be text"),
        ({"seconds": 5}, "either seconds or trials"),
        ({"trials": None}, "either seconds or trials"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": [-1]}, "a seed must be"),
        ({"sizes": {"n": 3}}, "no program has a size named n"),
        ({"recorded": True}, "need the database"),
        ({"recorded": True, "seconds": 1, "trials": None}, "give trials, not seconds"),
    ],
)
def test_bad_options_are_refused_before_any_run(options, message):
    with pytest.raises(lw.ArgumentError, match=message):
        contest(runner=Counting(last=1), **options)


def test_the_command(tmp_path, capsys, monkeypatch):
    (tmp_path / "gemv.tir").write_text(lw.ops.gemv(64, 64).script())
    line = ["compare", "gemv.tir", "--strategies", "random", "--seeds", "1", "--trials", "2", "--db", "runs.db"]
    assert main([*line, "-o", "report.html"]) == 0
    assert "gemv.tir on " in capsys.readouterr().out
    assert Page((tmp_path / "report.html").read_text()).tags.count("circle") == 2
    assert main([*line, "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["trials"] == 2
    assert main([*line, "--recorded"]) == 1 and "only partly recorded" in capsys.readouterr().err
    assert main([*line, "-o", "runs.db"]) == 1 and "would replace" in capsys.readouterr().err
    monkeypatch.setattr(settings, "LocalRunner", lambda *_, **__: FunctionRunner(Counting(last=2)))
    assert main(line) == 130 and "goes on from there" in capsys.readouterr().err


def test_the_command_takes_input_files(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(settings, "LocalRunner", lambda *_, **__: FunctionRunner(bowl))
    (tmp_path / "gemv.tir").write_text(lw.ops.gemv("n", 8).script())
    np.savez("data.npz", np.ones((5, 8), "float32"), np.ones(8, "float32"))
    line = ["compare", "gemv.tir", "--seeds", "1", "--trials", "1", "--db", "runs.db", "--input", "data.npz"]
    assert main(line) == 0
    with Database("runs.db") as database:
        assert database.runs()[0].workload.sizes == (("n", 5),)
    assert main([*line, "--size", "n=5"]) == 1 and "leave out --size" in capsys.readouterr().err
