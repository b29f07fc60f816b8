"""Undo, redo, branches, edits, and what a schedule shows of itself."""

import sys

import pytest

import loopwright as lw
from support.traces import dense, everything, replayed, scheduled, start


def test_undo_and_redo_walk_through_every_change():
    sch = lw.Schedule(dense(), seed=1, debug_mask="all")
    block, seen = sch.get_block("C"), []
    i, j, k = sch.get_loops(block)
    for step in (
        lambda: sch.sample_perfect_tile(i, 2),
        lambda: sch.split(j, [None, 5]),
        lambda: sch.cache_write("C", 0, "local"),
        lambda: sch.decompose_reduction(block, k),
    ):
        seen.append(everything(sch))
        step()
    end = everything(sch)
    for before in reversed(seen):
        sch.undo()
        assert everything(sch) == before
    for after in [*seen[1:], end]:
        sch.redo()
        assert everything(sch) == after
    with pytest.raises(lw.ScheduleError, match="nothing to redo"):
        sch.redo()


def test_handles_across_undo():
    sch, i, _, _ = start()
    _, inner = sch.split(i, [None, 4])
    sch.get_loops("C")
    assert repr(i) == "<loop i: stale>"
    sch.undo()  # Takes back the split, not just the look-up after it.
    assert (repr(i), repr(inner)) == ('<loop i: 24, in "C">', "<loop i_1: undone>")
    with pytest.raises(lw.ScheduleError, match="loop i_1 came from a step that was undone"):
        sch.unroll(inner)
    sch.redo()
    sch.vectorize(inner)
    assert repr(inner) == '<loop i_1: 4, vectorized, in "C">'
    assert repr(sch.get_block("C")) == '<block "C": under i_0, i_1, j, k>'


def test_a_new_step_ends_redo_but_a_refusal_does_not():
    sch, i, _, k = start()
    sch.parallel(i)
    sch.undo()
    with pytest.raises(lw.ScheduleError):
        sch.parallel(k)
    sch.redo()
    sch.undo()
    sch.unroll(k)
    with pytest.raises(lw.ScheduleError, match="nothing to redo"):
        sch.redo()
    with pytest.raises(lw.ScheduleError, match="nothing to undo"):
        lw.Schedule(dense()).undo()


def test_a_copy_is_independent_and_shares_earlier_handles():
    sch, i, j, _ = start()
    branch, other = sch.copy(), sch.copy()
    assert len({sch.random.state, branch.random.state, other.random.state}) == 3
    before = everything(sch)
    _, inner = branch.split(i, [None, 4])
    branch.parallel(j)
    assert everything(sch) == before
    sch.parallel(i)
    with pytest.raises(lw.ScheduleError, match="another schedule"):
        sch.unroll(inner)
    assert replayed(branch.trace).mod.script() == branch.mod.script()


def test_until_matches_a_replay_of_each_prefix():
    sch = scheduled()
    for step in range(len(sch.trace.insts) + 1):
        assert everything(sch.until(step))[:2] == everything(replayed(sch.trace.until(step)))[:2]


def test_with_decision_resumes_after_the_shared_prefix_and_keeps_handles():
    sch = scheduled()
    before, lanes = everything(sch), sch.trace.insts[5].outputs[1]
    edited = sch.with_decision(5, 2)
    assert everything(edited)[:2] == everything(replayed(sch.trace.with_decision(5, 2)))[:2]
    assert edited.trace.insts[:4] == sch.trace.insts[:4]  # The very same instructions: they did not run again.
    assert (int(sch.get(lanes).extent), int(edited.get(lanes).extent)) == (8, 16)
    with pytest.raises(lw.TraceError, match="step 3"):
        sch.with_decision(3, [5, 5])
    assert everything(sch) == before
    assert len(sch.with_decision(3, [3, 8], remove_postproc=True).trace.insts) == 11
    assert len({str(sch.with_decision(3, None).trace) for _ in range(8)}) > 1


def test_removing_and_replacing_a_step():
    sch, i, j, _ = start()
    sch.parallel(i)
    _, lanes = sch.split(j, [None, 8])
    sch.vectorize(lanes)
    assert repr(sch.without_step(3).get(i).kind.value) == "'serial'"
    wider = sch.with_step(4, lambda s: s.split(j, [None, 16]))
    assert "T.vectorized(16)" in wider.mod.script() and int(wider.get(lanes).extent) == 16
    assert replayed(sch.trace.with_arguments(4, factors=[None, 16])).mod.script() == wider.mod.script()
    with pytest.raises(lw.TraceError, match=r"step 4 cannot be removed: step 5, vectorize\(loop=j_1\), uses"):
        sch.without_step(4)
    with pytest.raises(lw.TraceError, match="must return as many"):
        sch.with_step(4, lambda s: s.split(j, [None, 2, 2]))
    with pytest.raises(lw.TraceError, match="no step 6"):
        sch.without_step(6)


def test_the_diff_of_the_last_change(capsys):
    sch, i, _, _ = start()
    assert sch.diff() == ""
    sch.parallel(i)
    sch.get_loops("C")
    sch.show(diff=True)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == "# step 3: parallel(loop=i)"
    assert "-    for i, j, k in T.grid(24, 32, 16):" in lines and "+    for i in T.parallel(24):" in lines
    assert not any("relu" in line for line in lines)


def test_show_is_plain_in_a_pipe_and_coloured_on_a_terminal(capsys, monkeypatch):
    sch = scheduled()
    sch.show()
    assert capsys.readouterr().out.strip() == sch.mod["main"].script().strip()
    monkeypatch.setattr(sys.stdout, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    sch.show(trace=True)
    shown = capsys.readouterr().out
    assert "\x1b[" in shown and "decompose_reduction" in shown


def test_html_escapes_names():
    sch, i, _, _ = start()
    sch.annotate(i, "<script>alert(1)</script>", "{code}&")
    for html in (sch._repr_html_(), sch.trace._repr_html_()):
        assert "<script>" not in html and "&lt;script&gt;" in html and "{code}&amp;" in html and "<span" in html
