"""Deep, wide and heavily shared programs go through each entry point. A walk of them as trees would never end."""

import functools
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends.verification.reference import Reference
from support.counting import count_calls
from support.gpu import GPU
from support.large_programs import LARGE, NESTED, X, formula

#: Each size is past what recursion or a walk of the tree could manage.
SIZES = dict.fromkeys(LARGE, 40) | {"long sum": 350, "right-nested": 350, "squares": 350, "lets": 350, "gathers": 120}


def run(kernel):
    y = np.zeros(8, "int32")
    kernel(X, y)
    return y.tolist()


@pytest.mark.parametrize("name", LARGE)
def test_large_programs_are_scheduled_and_built(name):
    func, expected = LARGE[name](SIZES[name])
    assert run(lw.build(lw.auto_schedule(func))) == expected.tolist()


@pytest.mark.parametrize("name", ["right-nested", "squares", "shared gathers", "guarded load under guards"])
def test_large_programs_run_on_a_gpu(name):
    func, expected = LARGE[name](SIZES[name])
    assert run(lw.build(lw.auto_schedule(func, target=GPU), target=GPU)) == expected.tolist()


@pytest.mark.parametrize("name", LARGE)
def test_large_programs_have_a_reference(name):
    func, expected = LARGE[name](SIZES[name])
    (sample,) = Reference(func, [X, np.zeros(8, "int32")]).samples
    assert sample.expected[0].values.tolist() == expected.tolist()


@pytest.mark.parametrize("name", NESTED)
def test_deeply_nested_statements_are_built(name):
    func, expected = NESTED[name](95)
    assert run(lw.build(func)) == expected.tolist()


def test_too_many_nested_temporaries_are_refused():
    with pytest.raises(lw.BuildError, match="the limit of 200"):
        lw.build(NESTED["temporaries"](210)[0])


def test_a_description_that_is_too_large_to_match_is_refused():
    with pytest.raises(lw.ScheduleError, match="at most 4096 operators"):
        lw.TensorIntrin.register("squares", *(LARGE["squares"](40)[0] for _ in range(2)))


def test_a_long_chain_that_is_inlined_can_be_pickled():
    func, expected = LARGE["stages"](100)
    sch = lw.Schedule(func)
    for stage in range(99):
        sch.compute_inline(f"s{stage}")
    assert run(pickle.loads(pickle.dumps(lw.build(sch)))) == expected.tolist()


def test_inlining_past_the_limit_of_an_index_is_refused():
    x = last = te.placeholder((8,), "int32", "X")
    for stage in range(20):
        last = te.compute((8,), lambda i: last[te.min(i * 3 % 8, 7 - i)], f"s{stage}")  # noqa: B023
    sch = lw.Schedule(te.create_prim_func([x, last]), enable_check=False)
    with pytest.raises(lw.Refusal, match="at most 8192 divisions"):
        for stage in range(19):
            sch.compute_inline(f"s{stage}")


def test_a_long_iteration_on_floats_is_verified():
    x = te.placeholder((16,), name="X")

    def root(i):
        value = square = te.abs(x[i]) + 1
        for _ in range(60):
            value = value * 0.5 + te.min(value, square) * 0.25 + 0.5
        return value

    lw.verify(te.create_prim_func([x, te.compute((16,), root, "Y")]))


@pytest.mark.parametrize("target", ["llvm", GPU])
@pytest.mark.parametrize("where_used", [False, True])
def test_a_checked_load_that_many_guards_share_fails_only_where_it_is_used(target, where_used):
    def function(x, i, where, minimum):
        value = x[x[i] + 1]  # Out of bounds where i is 2.
        for k in range(30):
            value = where(x[i] != k + 8, value, 0) + where(x[i] != k + 9, value * 2, 0)
        return where(i != 2 + where_used, value, -1)

    func, expected = formula(function)
    kernel = lw.build(lw.auto_schedule(func, target=target), target=target)
    if where_used:
        with pytest.raises(lw.KernelError, match="reads X"):
            run(kernel)
    else:
        assert run(kernel) == expected.tolist()


@pytest.mark.parametrize(
    ("step", "repeats"),
    [
        (lambda v, i: (v * 48271 + 1) % 1009, 8),
        (lambda v, i: (v * 3 + 1) % 8, 45),
        (lambda v, i: (v + i) // 3, 45),
        (lambda v, i: v // 1000 + i % 2, 9),
        (lambda v, i: (i - (i * 5 - (v * v + 2) % 65521 * 48271) % 65521 * 48271) % 65521, 2),
    ],
    ids=["congruential", "power of two", "quotients", "large divisors", "squares"],
)
def test_a_nested_index_that_fits_64_bits_still_does_when_it_is_simplified(step, repeats):
    def index(i):
        return functools.reduce(lambda v, _: step(v, i), range(repeats), i) % 1009

    x, given = te.placeholder((1009,), "int32", "X"), np.arange(1009, dtype="int32")
    func = te.create_prim_func([x, te.compute((1009,), lambda i: x[index(i)], "Y")])
    np.testing.assert_array_equal(lw.build(lw.parse(func.script()))(given), index(given.astype("int64")))


def loop_over(statements):
    head = '@T.prim_func\ndef main(A: T.Buffer((1024,), "float32"), B: T.Buffer((512,), "float32")):\n'
    return lw.parse(head + "    for i in range(512):\n" + "".join(f"        {line}\n" for line in statements))


WIDE_NESTS = {
    "or of loads": lambda n: [f"B[i] = T.Select({' or '.join(f'A[i + {k}] > A[{k}]' for k in range(n))}, A[i], A[0])"],
    "or of indices": lambda n: [f"B[i] = T.if_then_else({' or '.join(f'i == {k * 2}' for k in range(n))}, A[i], A[0])"],
    "guarded stores": lambda n: [f"if A[i] > T.float32({k}): B[i] = A[i + {k}]" for k in range(n)],
    "divisions": lambda n: [f"B[i] = A[({' + '.join(f'i // {k + 2}' for k in range(n // 8))}) % 1024]"],
}


@pytest.mark.parametrize("name", WIDE_NESTS)
def test_the_work_for_one_nest_grows_with_its_size(name):
    def calls(size):
        func = loop_over(WIDE_NESTS[name](size))
        return count_calls(lambda: lw.build(lw.auto_schedule(func)))

    lw.verify(lw.auto_schedule(loop_over(WIDE_NESTS[name](130))))
    assert calls(280) < 2.6 * calls(140)
