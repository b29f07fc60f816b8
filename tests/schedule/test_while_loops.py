"""Steps apply around a while loop and within its body, and none moves code across it."""

import numpy as np
import pytest

import loopwright as lw
from support.kernels import numbers, program

PARAMETERS = ["A: (8,), 'int32'", "C: (8,), 'int32'"]
#: B is computed once. Each turn then reads it, and changes what it was computed from.
TURNS = """
    B = T.alloc_buffer((8,), "int32")
    D = T.alloc_buffer((8,), "int32")
    for i in range(8):
        B[i] = A[i] * 2
    turns = 3
    while turns:
        for i in range(8):
            D[i] = B[i] + C[i]
        for i in range(8):
            C[i] = D[i] + A[i]
        for i in range(8):
            A[i] = C[i] - 1
        turns -= 1
    """


def blocked(body):
    sch = lw.Schedule(func := program(PARAMETERS, body, sizes=""))
    sch.make_blocks("root")
    return func, sch


def check_result(func, sch):
    got, expected = ([numbers((8,), "int32", seed) for seed in (0, 1)] for _ in range(2))
    lw.interpret(func, *expected)
    lw.build(sch)(*got)
    np.testing.assert_array_equal(got, expected)


def test_the_stages_in_its_body_are_scheduled_as_any_others():
    func, sch = blocked(TURNS)
    outer, inner = sch.split(sch.get_loops("C")[0], [None, 4])
    sch.vectorize(inner)
    sch.parallel(sch.get_loops("A")[0])
    sch.cache_read("D", 0, "local")
    assert sch.get(outer).extent == 2
    check_result(func, sch)


def test_a_value_is_not_recomputed_from_what_a_later_turn_has_changed():
    _, sch = blocked(TURNS)
    with pytest.raises(lw.ScheduleError):
        sch.compute_inline("B")


def test_no_block_moves_in_or_out():
    def stage(name, value):
        return (
            f'for i in range(8):\n    with T.block("{name}"):\n        v = T.axis.S(8, i)\n        {name}[v] = {value}'
        )

    inside = "".join(f"\n    {line}" for line in stage("C", "C[v] + B[v]").split("\n"))
    body = f'B = T.alloc_buffer((8,), "int32")\n{stage("B", "A[v]")}\nwhile C[0] < 9:{inside}'
    sch = lw.Schedule(program(PARAMETERS, body, sizes=""))
    with pytest.raises(lw.ScheduleError, match="loop i stands directly in a while loop"):
        sch.compute_at("B", sch.get_loops("C")[0])
    with pytest.raises(lw.ScheduleError, match="call make_blocks"):
        sch.reverse_compute_at("C", sch.get_loops("B")[0])


@pytest.mark.parametrize(
    ("body", "is_independent"),
    [
        ("x = A[i]\n    while x > 1:\n        x //= 2\n    C[i] = x", True),
        ("if A[i] > 0:\n        x = 1\n    else:\n        x = 2\n    C[i] = x", True),
        ("while True:\n        x = A[i]\n        break\n    C[i] = x", True),
        ("for k in range(A[i]):\n        if k > 1: break\n    C[i] = k", True),
        ("if A[i] > 0:\n        x = i\n    C[i] = x", False),
        ("while A[i] > 0:\n        A[i] -= 1\n        x = i\n    C[i] = x", False),
        ("while A[i] > C[(i + 1) % 8]:\n        A[i] -= 1\n    C[i] = 1", False),
    ],
    ids=["own scalar", "both branches", "until a break", "after a break", "one branch", "no turn", "the condition"],
)
@pytest.mark.parametrize("step", ["parallel", "vectorize"])
def test_a_loop_around_it_is_concurrent_only_if_no_value_outlives_an_iteration(body, is_independent, step):
    func, sch = blocked(f"for i in range(8):\n    {body}")
    loop = sch.get_loops(sch.get_child_blocks("root")[0])[0]
    assert sch.attempt(lambda: getattr(sch, step)(loop)) == is_independent
    check_result(func, sch)


def test_an_init_still_leaves_its_reduction():
    body = """
        while C[0] < 50:
            for k in T.vectorized(8):
                with T.block("sum"):
                    vk = T.axis.reduce(8, k)
                    with T.init():
                        C[1] = 1
                    C[1] += A[vk] * A[vk]
            C[0] += C[1]
        """
    func = program(PARAMETERS, body, sizes="")
    assert not lw.build(func).notes
    check_result(func, func)


@pytest.mark.parametrize(
    "step",
    [
        lambda sch, i, j: sch.reorder(j, i),
        lambda sch, i, j: sch.fuse(i, j),
        lambda sch, i, j: sch.decompose_reduction("sum", i),
        lambda sch, i, j: sch.rfactor(i, 0),
    ],
    ids=["reorder", "fuse", "decompose_reduction", "rfactor"],
)
def test_loops_on_both_sides_of_it_stay_there(step):
    body = """
        for i in range(8):
            while C[0] < 5 * i:
                for j in range(8):
                    with T.block("sum"):
                        vi, vj = T.axis.remap("RR", [i, j])
                        with T.init():
                            C[0] = 0
                        C[0] += 1
        """
    sch = lw.Schedule(program(PARAMETERS, body, sizes=""))
    with pytest.raises(lw.ScheduleError):
        step(sch, *sch.get_loops("sum"))
