"""Nests are compiled apart and equal ones once, and the temporaries between them live no longer than they must."""

import concurrent.futures
import ctypes
import os
import pickle
import resource
import threading
import warnings

import numpy as np
import pytest

import loopwright as lw
from loopwright import te
from loopwright.backends import abi
from loopwright.backends.nests import lower, objects
from loopwright.backends.nests.recent import Recent
from loopwright.backends.runtime import services
from loopwright.backends.runtime.plan import Action
from support.compiled import assert_matches_interpreter, program, small_numbers


def chain(count, size, addend=lambda stage: 1, name="s"):
    """Each stage reverses the one before, so it would be wrong in place."""
    X = last = te.placeholder((size,), "int32", name="X")
    for stage in range(count):
        last = te.compute((size,), lambda i: last[size - 1 - i] + addend(stage), name=f"{name}{stage}")  # noqa: B023
    return te.create_prim_func([X, last])


@pytest.fixture
def work(monkeypatch):
    """The nests that get lowered, and the symbols that get compiled."""
    lowered, compiled = [], []
    lower_nest, prepare_object = lower.lower_nest, objects.prepare_object
    monkeypatch.setattr(lower, "lower_nest", lambda nest, *rest: lowered.append(nest.title) or lower_nest(nest, *rest))
    monkeypatch.setattr(
        objects, "prepare_object", lambda *args, public: compiled.extend(public) or prepare_object(*args, public)
    )
    return lowered, compiled


class Heap:
    """Stands in for the driver's heap. It fills what it gives out with rubbish, and fails once `limit` are held."""

    def __init__(self):
        self.held, self.peak, self.limit = {}, 0, None
        self.functions = {
            abi.ALLOCATE: ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_int64)(self.allocate),
            abi.FREE: ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda address: self.held.pop(address, None) and None),
        }

    def allocate(self, size):
        if len(self.held) == self.limit:
            return None
        memory = np.full(size + 1, 0xA5, np.uint8)
        self.held[memory.ctypes.data] = [memory]
        self.peak = max(self.peak, len(self.held))
        return memory.ctypes.data


@pytest.fixture
def heap(monkeypatch):
    heap = Heap()
    addresses = {name: ctypes.cast(function, ctypes.c_void_p).value for name, function in heap.functions.items()}
    monkeypatch.setattr(services, "heap_addresses", lambda: addresses)
    return heap


def test_equal_nests_are_compiled_once_whatever_their_names(work):
    x = small_numbers(40, "int32")
    np.testing.assert_array_equal(lw.build(chain(30, 40))(x), x + 30)
    lowered, compiled = work
    assert len(compiled) == 1 and len(lowered) <= 3  # The first and the last have a parameter in place of a temporary.
    lowered.clear()
    kernel = lw.build(chain(20, 40, name="t"))
    assert (lowered, len(compiled)) == ([], 1)
    assert [temporary.name for temporary in kernel.temporaries] == [f"t{stage}" for stage in range(19)]


def test_only_the_nest_that_changed_is_compiled_again(work):
    sch, x = lw.Schedule(chain(12, 40, addend=lambda stage: stage + 1)), small_numbers(40, "int32")
    lw.build(sch)
    lowered, compiled = work
    assert len(compiled) == 12
    lowered.clear()
    sch.parallel(*sch.get_loops("s5"))
    kernel = lw.build(sch)
    assert (lowered, len(compiled)) == (["s5"], 13)
    for each in (kernel, pickle.loads(pickle.dumps(kernel))):
        np.testing.assert_array_equal(each(x), x + 78)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("Y[i] = A[i] - B[i]", "Y[i] = B[i] - A[i]"),
        ("Y[i] = A[i] * B[i]", "Y[i] = A[i] * A[i]"),
        ("Y[i] = A[i] * B[i]", "Y[i] = A[i] * Y[i]"),
        ("Y[i] = T.float32(1) / T.float32(0.0)", "Y[i] = T.float32(1) / T.float32(-0.0)"),
        ("Y[i] = A[i // 2]", "Y[i] = A[i // 4]"),
        ("Y[i] = A[T.min(i, 3)]", "Y[i] = A[T.max(i, 3)]"),
        ("Y[i] = A[i * i % 8]", "Y[i] = A[i % 8]"),
        ("Y[i] = T.floor(A[i] / 2)", "Y[i] = T.ceil(A[i] / 2)"),
        ('Y[i] = A[T.Cast("int32", A[i]) % 8]', 'Y[i] = A[T.Cast("int32", B[i]) % 8]'),
        ('Y[i] = T.Cast("int8", i * 100)', 'Y[i] = T.Cast("uint8", i * 100)'),
    ],
)
def test_nests_that_differ_a_little_are_not_taken_for_each_other(first, second):
    for store in (first, second):
        func = program("A: T.Buffer((8,)), B: T.Buffer((8,)), Y: T.Buffer((8,))", f"for i in range(8):\n    {store}")
        assert_matches_interpreter(func)


def test_equal_nests_fail_and_leave_notes_in_their_own_names(work):
    func = program(
        'I: T.Buffer((4,), "int32"), J: T.Buffer((4,), "int32"), A: T.Buffer((8,)), B: T.Buffer((8,))',
        """
        for i in range(4):
            A[I[i]] = 1
        for j in range(4):
            B[J[j]] = 1
        for p in T.parallel(4):
            A[I[p]] = 2
        for q in T.parallel(4):
            B[J[q]] = 2
        """,
    )
    kernel, good, bad = lw.build(func), np.zeros(4, "int32"), np.full(4, 8, "int32")
    assert list(map(len, work)) == [3, 2]
    assert [note.split()[1] for note in kernel.notes] == ["p", "q"]
    for name, indices in (("A", (bad, good)), ("B", (good, bad))):
        with pytest.raises(lw.KernelError, match=f"writes {name} out of bounds"):
            kernel(*indices)


def test_a_prefetch_follows_its_buffer_and_not_its_name():
    loop = 'for i in T.serial(64, annotations={"prefetch": {"A": 8}}):\n    Y[i] = NAME[i]'
    for name in "AB":
        func = program(f"{name}: T.Buffer((64,)), Y: T.Buffer((64,))", loop.replace("NAME", name))
        assert ("llvm.prefetch" in lw.build(func).source()) == (name == "A")


@pytest.mark.parametrize("size", [20000, te.var("n"), te.var("n") * 2 + 2], ids=["fixed", "symbolic", "computed"])
def test_a_chain_holds_two_temporaries_at_once(heap, size):
    x = small_numbers(20000, "int32")
    np.testing.assert_array_equal(lw.build(chain(100, size))(x), x + 100)
    assert (heap.peak, heap.held) == (2, {})


def test_a_chain_holds_two_temporaries_on_a_gpu():
    sch, x = lw.Schedule(chain(10, 64)), small_numbers(64, "int32")
    for stage in range(10):
        sch.bind(*sch.get_loops(f"s{stage}"), "threadIdx.x")
    kernel = lw.build(sch, "cuda-sim")
    np.testing.assert_array_equal(kernel(x), x + 10)
    assert (len(kernel.temporaries), len(kernel._lowered.storage)) == (9, 2)


def test_small_temporaries_share_the_stack():
    kernel, x = lw.build(chain(100, 4096)), small_numbers(4096, "int32")
    np.testing.assert_array_equal(kernel(x), x + 100)
    assert {(temporary.bytes, temporary.where) for temporary in kernel.temporaries} == {(16384, "stack")}


def test_repeated_calls_of_a_chain_fault_no_pages():
    kernel, x = lw.build(chain(20, 2**18)), small_numbers(2**18, "int32")
    y = kernel(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for _ in range(5):
        kernel(x, y)
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before < 200  # One temporary has 256 pages.


def test_a_failed_allocation_names_its_temporary_and_leaks_nothing(heap):
    heap.limit = 1
    with pytest.raises(lw.KernelError, match="not enough memory for the temporary 's1'"):
        lw.build(chain(5, 20000))(small_numbers(20000, "int32"))
    assert (heap.peak, heap.held) == (1, {})


@pytest.mark.parametrize("size", [8, 5000], ids=["stack", "heap"])
def test_a_temporary_starts_as_zeros_in_memory_that_another_had(heap, size):
    func = program(
        f"X: T.Buffer(({size},)), Y: T.Buffer(({size},))",
        f"""
        A = T.alloc_buffer(({size},))
        B = T.alloc_buffer(({size},))
        for i in range({size}):
            A[i] = 7
        for i in range({size}):
            Y[i] = A[i]
        for i in range({size} // 2):
            B[2 * i] = X[i]
        for i in range({size}):
            Y[i] = Y[i] + B[i]
        """,
    )
    assert_matches_interpreter(func)


def test_a_shared_temporary_is_shrunk_and_padded_alike_in_all_its_nests():
    func = program(
        "X: T.Buffer((4, 6)), Y: T.Buffer((4, 6))",
        """
        A = T.alloc_buffer((1000, 1000))
        for i, j in T.grid(4, 6):
            with T.block("A"):
                vi, vj = T.axis.remap("SS", [i, j])
                T.block_attr({"buffer_dim_align": [[0, 0, 8, 1]]})
                A[vi + 500, vj + 30] = X[vi, vj]
        for i, j in T.grid(4, 6):
            Y[i, j] = A[503 - i, j + 30]
        """,
    )
    kernel = lw.build(func)
    assert_matches_interpreter(func, kernel=kernel)
    assert ([temporary.bytes for temporary in kernel.temporaries], kernel.notes) == ([4 * 9 * 4], ())


@pytest.mark.parametrize("k", [-3, 0, 5])
@pytest.mark.parametrize("extent", ["k", "8"])
def test_a_scalar_may_be_negative_in_every_nest(k, extent):
    func = program(
        "k: T.int32, Y: T.Buffer((8,))",
        f"""
        A = T.alloc_buffer(({extent},))
        for i in range(T.min(k, 8)):
            A[i] = i
        for i in range(8):
            Y[i] = T.if_then_else(i < k, A[i], T.Select(k < 0, T.float32(-1), T.float32(-2)))
        """,
    )
    assert_matches_interpreter(func, k, np.zeros(8, "float32"))


@pytest.mark.parametrize("size", [100, 100_000, te.var("n") + 1], ids=["frame", "heap", "symbolic"])
def test_the_nests_behind_those_that_are_sampled_do_not_run(size):
    kernel, x = lw.build(chain(4, size)), small_numbers(size if isinstance(size, int) else 100, "int32")
    for count in (1, 2, 3, 4):
        samples = kernel.sample_nests(x, y := np.full_like(x, -99), seconds=0, count=count)
        assert samples.shape[1] == count and (samples >= 0).all()
        np.testing.assert_array_equal(y, x + 4 if count == 4 else -99)


def test_a_plan_that_is_cut_short_frees_what_it_allocated():
    plan = lw.build(chain(5, 100_000))._binary.generated.plan.until(2)
    allocated, freed = ([step[1] for step in plan.steps if step[0] == kind] for kind in (Action.ALLOCATE, Action.FREE))
    assert plan.call_count == 2 and len(allocated) == 2 and sorted(freed) == sorted(allocated)


def test_each_nest_is_timed_within_a_whole_call():
    kernel, x = lw.build(chain(3, te.var("n") + 1)), small_numbers(100, "int32")
    times = kernel.time_nests(x, seconds=0)
    assert [nest.title for nest, _ in times] == ["s0", "s1", "s2"] and all(seconds >= 0 for _, seconds in times)
    assert [nest.title for nest, _ in lw.build(chain(1, 100)).time_nests(x, seconds=0)] == ["s0"]


def test_threads_build_overlapping_programs_in_a_cache_that_overflows(monkeypatch):
    monkeypatch.setattr(lower.LOWERED, "limit", 5000)
    monkeypatch.setattr(objects.COMPILED, "limit", 5000)
    x = small_numbers(9, "int32")

    def run(shift):
        np.testing.assert_array_equal(lw.build(chain(4, 9, lambda stage: (stage + shift) % 4 + 1))(x), x + 10)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(run, range(12)))


def two_stages_in_versions():
    """Its temporary is used by both stages, each of which has three versions."""
    n = te.var("n")
    X = te.placeholder((n,), "int32", name="X")
    first = te.compute((n,), lambda i: X[n - 1 - i] + 1, name="first")
    sch = lw.Schedule(te.create_prim_func([X, te.compute((n,), lambda i: first[n - 1 - i] * 3, name="second")]))
    for name in ("first", "second"):
        block = sch.get_sblock(name)
        for condition in ("n <= 2", "n % 4 == 0"):
            sch.unroll(sch.split(sch.version(sch.get_loops(block)[0], condition)[0], [None, 2])[1])
    return sch


def test_each_version_is_a_nest_of_its_own():
    kernel = lw.build(two_stages_in_versions())
    assert len(kernel.nests) == len(kernel.report(np.arange(9, dtype="int32")).nests) == 6
    for size in range(10):
        np.testing.assert_array_equal(kernel(values := np.arange(size, dtype="int32")), (values + 1) * 3)


@pytest.fixture
def modules(monkeypatch):
    """Every nest fills a module. The list gets the thread that compiles each, and `fail` names one that raises."""

    class Modules(list):
        fail = None

    def prepare(*args, public):
        emit = prepare_object(*args, public)

        def watched():
            seen.append(threading.current_thread())
            compiled = emit()
            if len(seen) == seen.fail:
                raise RuntimeError("no code")
            return compiled

        return watched

    seen, prepare_object = Modules(), objects.prepare_object
    monkeypatch.setattr(objects, "prepare_object", prepare)
    monkeypatch.setattr(objects, "_MODULE_BYTES", 1)
    monkeypatch.setattr(objects, "COMPILED", Recent(2**20))
    return seen


def test_all_modules_but_the_last_are_compiled_in_threads_that_end_with_the_build(modules):
    kernel = lw.build(chain(4, 40, lambda stage: stage + 1))
    *others, last = modules
    assert last is threading.current_thread() and len(others) == 3
    assert not any(thread.is_alive() for thread in others)
    np.testing.assert_array_equal(kernel(values := np.arange(40, dtype="int32")), values + 10)


def test_a_failure_in_such_a_thread_fails_the_build(modules):
    modules.fail = 2
    with pytest.raises(RuntimeError, match="no code"):
        lw.build(chain(4, 40, lambda stage: stage + 1))


def test_a_build_needs_no_thread(modules, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    monkeypatch.setattr(threading.Thread, "start", refuse)
    kernel = lw.build(chain(4, 40, lambda stage: stage + 1))
    assert modules == [threading.current_thread()] * 4
    np.testing.assert_array_equal(kernel(values := np.arange(40, dtype="int32")), values + 10)


def test_the_entry_that_was_used_longest_ago_goes_first():
    recent = Recent(10)
    recent.put("a", 1, 4), recent.put("b", 2, 4), recent.get("a"), recent.put("c", 3, 4), recent.put("c", 4, 6)
    assert list(map(recent.get, "abc")) == [1, None, 4]


def test_the_child_of_a_fork_does_not_wait_for_a_thread_that_it_lacks():
    recent = Recent(10)
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning), recent._lock:
        if (child := os.fork()) == 0:
            os._exit(recent._lock.locked())
    assert os.waitpid(child, 0)[1] == 0
