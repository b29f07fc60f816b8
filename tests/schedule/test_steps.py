"""What every primitive gets from its declaration: argument checks, handles, recording, atomicity and messages."""

import inspect
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright.schedule.errors import BadArgumentError, HandleError, UnknownNameError
from support.traces import dense, everything, replayed, scheduled, start


@lw.primitive("SplitThenFail", inputs=("loop",), attrs=("interrupt",))
def split_then_fail(sch: lw.Schedule, loop: lw.LoopRV, interrupt: bool) -> None:
    sch.random.bits()
    sch.split(loop, [None, 2])
    raise KeyboardInterrupt if interrupt else lw.ScheduleError("it always fails")


@lw.primitive("ParallelIfAllowed", inputs=("loop",))
def parallel_if_allowed(sch: lw.Schedule, loop: lw.LoopRV) -> lw.LoopRV:
    try:
        sch.parallel(loop)
    except lw.ScheduleError:
        sch.unroll(loop)
    return loop


@lw.primitive("HiddenDraw", inputs=("loop",))
def hidden_draw(sch: lw.Schedule, loop: lw.LoopRV) -> None:
    sch.split(loop, sch.sample_perfect_tile(loop, 2))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda sch, i: sch.split(i), "`factors` is missing"),
        (lambda sch, i: sch.split(i, 4), "`factors` must be a list, not 4"),
        (lambda sch, i: sch.split(i, [None, 4.0]), "must be an integer or a sampled integer or None, not 4.0"),
        (lambda sch, i: sch.split(i, [None, True]), "not True"),
        (lambda sch, i: sch.split(i, [None, 10**5000]), "not an integer of 16610 bits"),
        (lambda sch, i: sch.split("i", [None, 4]), "`loop` must be a loop handle"),
        (lambda sch, i: sch.split(i, factor=[None, 4]), "did you mean 'factors'"),
        (lambda sch, i: sch.split(i, [None, 4], loop=i), "`loop` is given twice"),
        (lambda sch, i: sch.split(i, [None, 4], "yes"), "must be True or False"),
        (lambda sch, i: sch.parallel(i, i), "at most 1 arguments"),
        (lambda sch, i: sch.fuse([i]), "must be a loop handle"),
        (lambda sch, i: sch.get_loops(i), 'must be a block handle or name, not <loop i: 24, in "C">'),
        (lambda sch, i: sch.annotate(i, "key", object()), "must be a number, a string"),
        (lambda sch, i: sch.annotate(i, "key", float("nan")), "finite"),
        (lambda sch, i: sch.annotate(i, "\ud800", 1), "valid Unicode"),
    ],
)
def test_a_wrong_argument_is_refused(call, cause):
    sch, i, _, _ = start()
    before = everything(sch)
    with pytest.raises(BadArgumentError, match="step 3") as caught:
        call(sch, i)
    assert cause in caught.value.cause
    assert everything(sch) == before


def test_numpy_values_and_extents_are_recorded_as_plain_ones():
    sch, i, j, _ = start()
    sch.split(i, np.array([6, 4]), preserve_unit_iters=np.True_, disable_predication=0)
    sch.split(j, (np.int8(1), sch.get(j).extent))
    assert repr([row[1:3] for row in sch.trace.as_json()[0][2:]]) == repr(
        [[["l1", 6, 4], [True, False]], [["l2", 1, 32], [True, False]]]
    )


def test_a_recorded_argument_does_not_follow_later_changes():
    sch, i, _, _ = start()
    value = [1, [2]]
    sch.annotate(i, "key", value)
    before = everything(sch)
    value[1].append(3)
    sch.trace.as_json()[0][2][1][1].clear()
    assert everything(sch) == before


def test_a_block_name_is_recorded_as_a_lookup_and_dropped_on_refusal():
    sch = lw.Schedule(dense())
    with pytest.raises(lw.ScheduleError, match=r'step 1, compute_inline\(block="C"\)'):
        sch.compute_inline("C")
    sch.get_loops("relu")
    assert sch.trace.as_json()[0] == [
        ["GetSBlock", [], ["relu", "main"], ["b0"]],
        ["GetLoops", ["b0"], [], ["l1", "l2"]],
    ]


def test_an_unknown_block_gets_the_nearest_names():
    with pytest.raises(UnknownNameError, match=r'no block named "Relu".*\n.*nearest names: "relu"'):
        lw.Schedule(dense()).get_block("Relu")


def test_stale_and_foreign_handles_are_refused_by_name():
    sch, i, j, _ = start()
    sch.split(i, [None, 4])
    with pytest.raises(HandleError, match=r"loop i is stale: step 3, split\(loop=i, factors=\[None, 4\]\), removed it"):
        sch.parallel(i)
    with pytest.raises(HandleError, match="loop j belongs to another schedule"):
        start()[0].parallel(j)


def test_render_levels():
    texts = {}
    for level in ("detail", "fast", "none"):
        sch, _, _, k = start(error_render_level=level)
        with pytest.raises(lw.Refusal) as caught:
            sch.parallel(k)
        texts[level] = str(caught.value).splitlines()
        copy = pickle.loads(pickle.dumps(caught.value))
        assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    assert texts["none"] == ["step 3, parallel(loop=k), was refused."]
    assert [line.split(":")[0] for line in texts["detail"][1:]] == ["  Cause", "  Way out"]
    assert texts["fast"] == texts["detail"][:2]


@pytest.mark.parametrize(("interrupt", "error"), [(False, lw.Refusal), (True, KeyboardInterrupt)])
def test_a_step_that_fails_half_way_changes_nothing(interrupt, error):
    sch, i, _, _ = start()
    before = everything(sch)
    with pytest.raises(error):
        split_then_fail(sch, i, interrupt)
    assert everything(sch) == before
    assert int(sch.get(sch.split(i, [None, 3])[1]).extent) == 3


def test_an_own_primitive_is_one_step_in_every_form():
    sch, i, _, k = start()
    assert repr(parallel_if_allowed(sch, i)) == '<loop i: 24, parallel, in "C">'
    assert repr(parallel_if_allowed(sch, k)) == '<loop k: 16, unrolled, in "C">'
    assert [inst.kind.name for inst in sch.trace.insts[2:]] == ["ParallelIfAllowed"] * 2
    as_function = str(sch.trace).replace("sch.parallel_if_allowed(", "parallel_if_allowed(sch, ")
    for trace in (lw.Trace.from_json(sch.trace.as_json()), *map(lw.Trace.from_python, (str(sch.trace), as_function))):
        assert everything(replayed(trace)) == everything(sch)


def test_a_draw_that_no_trace_would_record_is_refused():
    sch, i, _, _ = start()
    with pytest.raises(lw.Refusal, match="no trace records"):
        hidden_draw(sch, i)


def test_bad_declarations():
    def untyped(sch, loop): ...
    def handle_as_attribute(sch, loop: lw.LoopRV) -> None: ...
    def returns_a_number(sch) -> int: ...
    def split(sch) -> None: ...

    for declaration, function, cause in [
        (lw.primitive("A", inputs=("loop",)), untyped, "no type annotation"),
        (lw.primitive("A"), handle_as_attribute, "each of its parameters once"),
        (lw.primitive("A", attrs=("loop",)), handle_as_attribute, "listed in `inputs`"),
        (lw.primitive("A"), returns_a_number, "must return None, a handle"),
        (lw.primitive("A"), split, "'split' is taken"),
    ]:
        with pytest.raises(lw.ScheduleError, match=cause):
            declaration(function)


def test_expressions_over_sampled_integers():
    sch, i, _, _ = start()
    v = sch.sample_categorical([3], [1])
    assert sch.get((np.int64(2) * v + 1) % 4 - -v // 2) == (2 * 3 + 1) % 4 - -3 // 2
    with pytest.raises(lw.ScheduleError, match="divides by zero"):
        sch.split(i, [None, 6 // (v - 3)])
    with pytest.raises(lw.ScheduleError, match="limit of 64 operators"):
        for _ in range(10):
            v = v + v


def test_work_on_picks_the_function():
    sch = lw.Schedule(lw.IRModule({"small": dense(4), "large": dense(48)}))
    with pytest.raises(lw.ScheduleError, match="work_on"):
        sch.get_block("C")
    with pytest.raises(lw.ScheduleError, match='nearest names: "large"'):
        sch.work_on("larg")
    sch.work_on("large")
    assert int(sch.get(sch.get_loops("C")[0]).extent) == 48
    assert sch.trace.insts[0].attrs == ["C", "large"]


@pytest.mark.parametrize("options", [{"seed": "1"}, {"seed": -2}, {"debug_mask": "some"}, {"error_render_level": 1}])
def test_bad_options(options):
    with pytest.raises(lw.ScheduleError, match=next(iter(options))):
        lw.Schedule(dense(), **options)


def test_a_pickled_schedule_keeps_its_steps_its_draws_and_the_handles_beside_it():
    sch = scheduled()
    loop = sch.get_loops("relu")[0]
    copy, copied_loop = pickle.loads(pickle.dumps((sch, loop)))
    for each, handle in ((sch, loop), (copy, copied_loop)):
        each.split(handle, each.sample_perfect_tile(handle, 3))
    assert everything(copy) == everything(sch)


def test_every_method_shows_its_signature_and_docstring():
    methods = [method for name, method in inspect.getmembers(lw.Schedule, callable) if not name.startswith("_")]
    assert [method.__name__ for method in methods if not inspect.getdoc(method)] == []
    parameters = inspect.signature(lw.Schedule(dense()).split).parameters
    assert list(parameters) == ["loop", "factors", "preserve_unit_iters", "disable_predication"]
