"""The pool, the heap and the loader under threads, forks, pickling and sheer numbers."""

import concurrent.futures
import functools
import mmap
import multiprocessing
import os
import pickle

import numpy as np
import pytest

import loopwright as lw
from loopwright.backends import cpu_kernel as kernel_module
from loopwright.backends.targets.host import available_cores, system_of
from support.kernels import needs_linux, numbers, program, run_python, subtract

A, B = numbers((67, 33), seed=1), numbers((67, 33), seed=2)


@functools.cache
def subtracting():
    return lw.build(subtract(loop="T.parallel"))


def reversing():
    """Y[i] = X[i, ::-1] + 1, by way of a heap temporary in each of two nested parallel loops."""
    body = """
        for i in T.parallel(n):
            with T.block("row"):
                row = T.alloc_buffer((m,), "float32")
                for j in T.parallel(m):
                    row[j] = X[i, j] + T.float32(1)
                for j in range(m):
                    Y[i, j] = row[m - 1 - j]
    """
    return lw.build(program(["X: (n, m), 'float32'", "Y: (n, m), 'float32'"], body))


def with_threads(count):
    return {"env": {**os.environ, "LOOPWRIGHT_NUM_THREADS": str(count)}}


@pytest.mark.parametrize("threads", [1, 3, 19])
@needs_linux
def test_every_iteration_runs_once_whatever_the_number_of_threads(threads):
    code = """
        import os
        kernel = lw.build(program(["Y: (n,), 'int32'"], "for i in T.parallel(n):\\n    Y[i] = Y[i] + 1", sizes="n"))
        before = len(os.listdir("/proc/self/task"))
        for n in [*range(700), 99991] * 3:
            counts = np.zeros(n, "int32")
            kernel(counts)
            assert (counts == 1).all(), n
        print(len(os.listdir("/proc/self/task")) - before)
    """
    assert run_python(code, **with_threads(threads)) == str(threads - 1)


@pytest.mark.parametrize(
    ("ours", "openmp", "threads"), [("", "3", 3), ("", "5,2", 5), ("4", "1", 4), ("", "many", None), ("", "0", None)]
)
@needs_linux
def test_openmps_setting_counts_where_ours_is_absent(ours, openmp, threads):
    code = """
        import os
        kernel = lw.build(program(["Y: (9999,), 'int32'"], "for i in T.parallel(9999):\\n    Y[i] = i", sizes=""))
        before = len(os.listdir("/proc/self/task"))
        kernel()
        print(len(os.listdir("/proc/self/task")) - before + 1, kernel.target.cores)
    """
    settings, expected = {"LOOPWRIGHT_NUM_THREADS": ours, "OMP_NUM_THREADS": openmp}, threads or available_cores()
    assert run_python(code, env=os.environ | settings) == f"{expected} {expected}"


def test_eight_threads_call_and_build_at_once():
    kernel = reversing()

    def work(seed):
        x, own = numbers((9, 9000 + seed), seed=seed), lw.build(subtract(loop="T.parallel"))
        for _ in range(60):
            assert np.array_equal(kernel(x), x[:, ::-1] + 1)
            assert np.array_equal(own(A, B), A - B)
        return seed

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == list(range(8))


def test_a_call_releases_the_gil():
    code = """
        import threading
        body = "F[0] = 1\\nfor i in range(n):\\n    Y[0] = Y[0] * T.float64(0.5) + T.float64(1)\\n    F[i % 2 + 1] = i"
        kernel = lw.build(program(["F: (3,), 'int64'", "Y: (1,), 'float64'", "n: T.int64"], body, sizes=""))
        flags = np.zeros(3, "int64")
        threading.Thread(target=kernel, args=(flags, np.zeros(1), 2**60), daemon=True).start()
        while not flags[0]:
            pass
        print("Python runs beside the kernel, and exits beside it too")
    """
    assert "beside" in run_python(code)


@needs_linux
def test_a_child_forked_in_mid_call_and_mid_build_gets_its_own_pool():
    code = """
        import os, threading
        kernel, a = lw.build(subtract(loop="T.parallel")), numbers((200, 200))
        stop = threading.Event()
        def repeat(action):
            while not stop.is_set():
                action()
        actions = [lambda: kernel(a, a), lambda: lw.build(gather())]
        for action in actions:
            action()
        threads = [threading.Thread(target=repeat, args=(action,)) for action in actions]
        for thread in threads:
            thread.start()
        for _ in range(8):
            if (pid := os.fork()) == 0:
                is_right = not kernel(a, a).any() and not lw.build(subtract())(a, a).any()
                os._exit(0 if is_right and len(os.listdir("/proc/self/task")) == 3 else 1)
            print(os.waitpid(pid, 0)[1], end="")
        stop.set()
    """
    assert run_python(code, **with_threads(3)) == "0" * 8


@needs_linux
def test_idle_workers_sleep():
    code = """
        import os, pathlib, time
        kernel, a = lw.build(subtract(loop="T.parallel")), numbers((64, 64))
        others = set(os.listdir("/proc/self/task"))
        kernel(a, a)
        workers = [pathlib.Path("/proc/self/task", task, "stat") for task in {*os.listdir("/proc/self/task")} - others]
        while any(worker.read_text().rpartition(")")[2].split()[0] != "S" for worker in workers):
            time.sleep(0.01)
        print(len(workers), kernel(a, a).any())
    """
    assert run_python(code, **with_threads(4)) == "3 False"


def test_kernels_and_schedules_cross_to_other_processes():
    sch = lw.Schedule(lw.ops.matmul(4, 4, 4))
    sch.parallel(sch.get_loops(sch.get_block("C"))[0])
    square = A[:4, :4]
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        np.testing.assert_array_equal(pool.apply(subtracting(), (A, B)), A - B)
        np.testing.assert_array_equal(pool.apply(lw.jit(subtract()), (A, B[0])), A - B[0])
        np.testing.assert_array_equal(pool.apply(lw.build, (sch,))(square, square), square @ square)


def test_a_pickle_carries_its_code_and_another_release_builds_again(monkeypatch):
    data, built = pickle.dumps(subtracting()), []
    compile_function = kernel_module.compile_function
    monkeypatch.setattr(kernel_module, "compile_function", lambda *args: built.append(1) or compile_function(*args))
    np.testing.assert_array_equal(pickle.loads(data)(A, B), A - B)
    assert not built
    monkeypatch.setattr(kernel_module, "compiler_version", lambda: "another")
    np.testing.assert_array_equal(pickle.loads(data)(A, B), A - B)
    assert built


@pytest.mark.parametrize("size", [2**20, 2**31 - 1])
def test_a_temporary_too_large_to_allocate_is_a_kernel_error(size):
    body = """
        Z = T.alloc_buffer((n, n, 4), "float64")
        for i, j in T.grid(n, n):
            Z[i, j, i % 4] = T.float64(i)
        for i in range(n):
            Y[0] = Y[0] + Z[n - 1 - i, i, 1]
    """
    kernel = lw.build(program(["n: T.int32", "Y: (1,), 'float64'"], body, sizes=""))
    with pytest.raises(lw.KernelError, match="Z"):
        kernel(size)
    assert kernel(6) == 1 + 5


def test_repeated_calls_reuse_the_pages_of_their_temporaries():
    code = """
        import resource
        body = '''
            Z = T.alloc_buffer((n,), "float32")
            for i in range(n):
                Z[i] = T.float32(i)
            for i in range(n):
                Y[0] = T.max(Y[0], Z[n - 1 - i])
        '''
        kernel, y = lw.build(program(["n: T.int32", "Y: (1,), 'float32'"], body, sizes="")), np.zeros(1, "float32")
        faults = []
        for _ in range(6):
            kernel(10**7, y)
            faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt)
        print(faults[-1] - faults[0] < 20, int(y[0]))
    """
    assert run_python(code) == "True 9999999"


@pytest.mark.skipif(system_of().memory_limit() < 6 * 2**30, reason="needs address space for arrays of 2 GiB")
def test_arrays_of_more_than_2_to_the_31_elements():
    """Untouched pages cost nothing, so the kernels write a sample that reaches past the 32-bit range."""
    rows, columns = 2**11 + 3, 2**20
    body = "for i in T.parallel(n):\n    for j in T.vectorized(16):\n        Y[i, m - 16 + j] = X[i, j] + T.uint8(1)"
    func = program(["X: (n, m), 'uint8'", "Y: (n, m), 'uint8'"], body)
    x, y = (np.ndarray((rows, columns), "uint8", mmap.mmap(-1, rows * columns)) for _ in range(2))
    for step, kernel in enumerate([lw.build(func), lw.build(func.specialize(n=rows, m=columns))]):
        x[:, :16] = np.arange(rows)[:, None] % 100 + step
        kernel(x, y)
        np.testing.assert_array_equal(y[:, -16:], x[:, :16] + 1)
    lw.jit(subtract("uint8"))(y[:, -16:], x[:, :16], y[:, :16])
    assert (y[:, :16] == 1).all()


@needs_linux
def test_dropped_kernels_give_their_memory_back():
    """The promise is 100 MB for 2,000 kernels, which benchmarks/overheads/kernel_memory.py measures in full."""
    code = """
        import os, pathlib
        def resident():
            return int(pathlib.Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        a = numbers((3, 3))
        sizes = []
        for _ in range(120):
            lw.build(subtract(loop="T.parallel"))(a, a)
            sizes.append(resident())
        print((sizes[-1] - sizes[19]) / 100)
    """
    assert float(run_python(code)) < 100e6 / 2000


def test_code_without_its_program_is_refused_by_another_compiler_and_not_built_as_nothing(monkeypatch):
    stored, x = pickle.dumps(lw.build(subtract()).without_program()), np.ones((2, 3), "float32")
    pickle.loads(pickle.dumps(pickle.loads(stored)))(3 * x, x, out := np.zeros_like(x))
    np.testing.assert_array_equal(out, 2 * x)
    monkeypatch.setattr(kernel_module, "compiler_version", lambda: "another")
    with pytest.raises(lw.BuildError, match="another version of loopwright"):
        pickle.loads(stored)
