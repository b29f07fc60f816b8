"""What only a real GPU shows: other libraries' arrays and streams, the driver's errors, and the tuner's workers."""

import concurrent.futures
import multiprocessing
import pickle

import numpy as np
import pytest

import loopwright as lw
from support.gpu import GPU
from support.kernels import numbers

pytestmark = pytest.mark.skipif(GPU == "cuda-sim", reason="LOOPWRIGHT_TEST_GPU names no real GPU")


@pytest.fixture(scope="module")
def matmul():
    return lw.build(lw.auto_schedule(lw.ops.matmul("m", 64, 96), target=GPU), GPU)


def operands(rows=70):
    return numbers((rows, 96)), numbers((96, 64), seed=1)


@pytest.mark.parametrize("offset", [0, 1], ids=["aligned", "unaligned"])
def test_torch_tensors_are_used_in_place(matmul, offset):
    torch, (a, b) = pytest.importorskip("torch"), operands()
    c = torch.zeros(70 * 64 + offset, device="cuda")[offset:].view(70, 64)
    matmul(torch.from_numpy(a).cuda(), torch.from_numpy(b).cuda(), c)
    np.testing.assert_array_equal(c.cpu(), a @ b)


def test_cupy_arrays_are_used_in_place(matmul):
    cupy, (a, b) = pytest.importorskip("cupy"), operands()
    matmul(cupy.asarray(a), b, c := cupy.zeros((70, 64), "float32"))
    np.testing.assert_array_equal(c.get(), a @ b)


def test_a_launch_waits_for_the_stream_that_writes_its_input(matmul):
    torch, (a, b) = pytest.importorskip("torch"), operands()
    late, source = torch.zeros(70, 96, device="cuda"), torch.from_numpy(a).cuda()
    matmul(late, b)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)
        late.copy_(source)
        np.testing.assert_array_equal(matmul(late, b), a @ b)


def test_an_empty_tensor_is_an_argument(matmul):
    torch, (_, b) = pytest.importorskip("torch"), operands()
    assert matmul(torch.zeros(0, 96, device="cuda"), b).shape == (0, 64)


def test_threads_share_a_kernel_and_a_pickle_runs(matmul):
    kernel, pairs = pickle.loads(pickle.dumps(matmul)), [operands(rows) for rows in range(1, 200, 13)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for (a, b), c in zip(pairs, pool.map(lambda pair: kernel(*pair), pairs), strict=True):
            np.testing.assert_array_equal(c, a @ b)


def test_a_forked_child_is_told_why_it_has_no_gpu(matmul):
    matmul(*operands())
    context = multiprocessing.get_context("fork")
    messages = context.SimpleQueue()

    def call():
        try:
            messages.put(str(matmul(*operands()).shape))
        except lw.KernelError as error:
            messages.put(str(error))

    (child := context.Process(target=call)).start()
    child.join()
    assert "forked" in messages.get()


def test_the_tuner_times_candidates_on_the_gpu():
    result = lw.tune(lw.ops.matmul(128, 128, 128), target=GPU, trials=6, seed=0)
    assert {trial.status for trial in result.trials} <= {"ok", "slow"} and len(result.trials) > 1
    lw.verify(result.schedule, target=GPU)
