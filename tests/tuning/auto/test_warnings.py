"""`auto_schedule` names each nest with real work that it leaves scalar or on one thread, and says why."""

import warnings

import attrs
import pytest

import loopwright as lw
from support.scheduling import program

TARGET = attrs.evolve(lw.parse_target("llvm -mcpu=haswell"), cores=4)
VECTORS = "x[4000000] y[4000000]"


def notes(func, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        lw.auto_schedule(func, TARGET, **options)
    assert all(each.category is lw.PerformanceWarning and each.filename == __file__ for each in caught)
    return [str(each.message) for each in caught]


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("x[i] = x[i - 1] * x[i] + 1", '"x" runs scalar and on one thread: each iteration of i reads what another'),
        ("y[x[i]] = i", '"y" runs scalar and on one thread: data decides where it stores'),
        ("y[0] = y[0] * 3 + x[i]", "its update is not known to allow its terms in another order"),
        ("x[i] = y[i - 1] * 3; y[i] = x[i] // 7", '"x", "y" run scalar and on one thread: they could not be separated'),
    ],
    ids=["recurrence", "scatter", "horner", "cycle"],
)
def test_a_slow_nest_is_named_with_its_cause(body, words):
    (note,) = notes(program(VECTORS, f"for i in range(1, 4000000):\n    {body}"))
    assert words in note
    assert not notes(program(VECTORS, f"for i in range(1, 400):\n    {body}"))


def test_a_nest_that_a_rule_left_slow_is_named():
    def tile(sch, block, target):
        sch.split(sch.get_loops(block)[0], [None, 4])

    (note,) = notes(lw.ops.matmul(200, 200, 200), rules=[tile])
    assert note.startswith('block "C" runs on one thread: the program or a rule has scheduled')


@pytest.mark.parametrize(
    "func",
    [
        lw.ops.layernorm(400_000, 64),
        program(
            "x[4000, 2000]",
            "for i in range(1000):\n for u in T.unroll(4):\n  for j in range(2000):\n   x[i * 4 + u, j] += 1",
        ),
    ],
    ids=["a_statement_for_each_row", "an_unrolled_loop"],
)
def test_a_fast_nest_is_not(func):
    assert not notes(func)


def test_a_sweep_that_the_compiler_vectorizes_is_not_called_scalar():
    (note,) = notes(program(VECTORS, "for i in range(3999999):\n    x[i] = x[i] + x[i + 1]"))
    assert '"x" runs on one thread' in note


def test_recurrences_that_the_compiler_runs_side_by_side_get_no_warning():
    body = """
        for f in range(256):
            last, before = T.int32(0), T.int32(0)
            for t in range(40000):
                last, before = x[t] + f * last - before, last
            y[f] = last
    """
    assert not notes(program("x[40000] y[256]", body))
