"""Tensors of other libraries as arguments, and the warning for a large argument that is copied."""

import functools
import gc
import weakref

import numpy as np
import pytest

import loopwright as lw
from support.kernels import needs_dlpack_1, numbers, subtract

A, B = numbers((5, 7), seed=1), numbers((5, 7), seed=2)
pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(params=[lw.build, lw.jit], ids=["build", "jit"])
def kernel(request):
    return request.param(subtract())


class Unversioned:
    """A producer from before DLPack 1."""

    def __init__(self, array):
        self.array, self.__dlpack_device__ = array, array.__dlpack_device__

    def __dlpack__(self, *, stream=None):
        return self.array.__dlpack__()


class Versioned(Unversioned):
    def __init__(self, array, **options):
        super().__init__(array)
        self.__dlpack__ = functools.partial(array.__dlpack__, **options)


def test_an_unversioned_output_is_written_and_then_let_go(kernel):
    out = np.zeros((7, 5), "float32")
    kernel(Unversioned(A), B, Unversioned(out.T))
    np.testing.assert_array_equal(out.T, A - B)
    memory = weakref.ref(out)
    del out
    gc.collect()
    assert memory() is None


@needs_dlpack_1
def test_an_output_that_the_caller_would_not_see_change_is_refused(kernel):
    fixed = np.zeros_like(A)
    of_jax = type("ArrayImpl", (Unversioned,), {"__module__": "jaxlib._jax"})(fixed)
    for out in (Versioned(np.broadcast_to(fixed, A.shape)), Versioned(fixed, copy=True), of_jax):
        np.testing.assert_array_equal(kernel(A, out), A)
        with pytest.raises(lw.ArgumentError, match="parameter C: expected a writable array"):
            kernel(A, B, out)
    assert not fixed.any()


def test_a_parameter_is_an_input_and_under_no_grad_an_output(kernel):
    torch = pytest.importorskip("torch")
    weight = torch.nn.Parameter(torch.tensor(A))
    np.testing.assert_array_equal(kernel(weight, B), A - B)
    with pytest.raises(lw.ArgumentError, match=r"parameter A: .*no gradient would flow"):
        kernel(weight * 2, B)
    with pytest.raises(lw.ArgumentError, match=r"parameter C: .*call under torch\.no_grad"):
        kernel(A, B, weight)
    with torch.no_grad():
        kernel(B, A, weight)
    np.testing.assert_array_equal(weight.detach().numpy(), B - A)
    with torch.inference_mode():
        kernel(A, B, out := torch.zeros(5, 7))
    np.testing.assert_array_equal(out.numpy(), A - B)
    with pytest.raises(lw.ArgumentError, match="lazily negated"):
        kernel(torch._neg_view(out), B)


def test_autograd_hears_of_a_write_and_not_of_a_read(kernel):
    torch = pytest.importorskip("torch")
    weight, saved = torch.ones(5, 7, requires_grad=True), torch.tensor(A)
    loss = (weight * saved).sum()
    kernel(saved, B)
    loss.backward(retain_graph=True)
    kernel(A, B, saved)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


@pytest.mark.parametrize(
    ("make", "change", "message"),
    [
        (lw.build, np.transpose, "not C-contiguous; convert it once with np.ascontiguousarray"),
        (lw.build, lambda x: x.astype(">f4"), "bytes are swapped"),
        (lw.jit, misaligned, "not aligned"),
    ],
)
def test_a_large_copy_gets_one_warning(make, change, message):
    kernel, large = make(subtract()), numbers((512, 512))
    kernel(change(small := numbers((8, 8))), small)
    kernel(large, large)
    with pytest.warns(lw.PerformanceWarning, match=rf"argument for A \(1 MiB\) is copied.*{message}") as caught:
        for _ in range(3):
            kernel(change(large), large)
    assert [each.filename for each in caught] == [__file__]


def test_an_output_is_not_told_to_convert_itself():
    large = numbers((512, 512))
    frozen = lw.build(subtract().with_constants("A")).freeze(A=large)
    with pytest.warns(lw.PerformanceWarning, match="argument for C .* pass a newly allocated array") as caught:
        frozen(large, np.zeros_like(large).T)
    assert [each.filename for each in caught] == [__file__]


def test_an_overlap_is_named_as_the_cause(kernel):
    large = numbers((513, 512))
    with pytest.warns(lw.PerformanceWarning, match="shares memory with an output"):
        kernel(large[1:], large[1:].copy(), large[:-1])
