"""The back end of torch.compile: what runs where, and weights that change."""

import gc
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from loopwright.models import FallbackWarning, ModelKernel

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close
pytestmark = pytest.mark.filterwarnings("error::loopwright.models.FallbackWarning")


@pytest.fixture(autouse=True)
def kernels(monkeypatch):
    """The kernel of each call that ran in loopwright."""
    torch.compiler.reset()
    called, call = [], ModelKernel.__call__
    monkeypatch.setattr(ModelKernel, "__call__", lambda self, *arrays: called.append(self) or call(self, *arrays))
    with torch.no_grad():
        yield called


def compiled(function, **options):
    return torch.compile(function, backend="loopwright", **options)


def test_changed_weights_never_give_stale_results(kernels):
    module, x = nn.Sequential(nn.Linear(160, 128), nn.BatchNorm1d(128)).eval(), torch.randn(2, 160)
    linear, fast = module[0], compiled(module)
    held = linear.weight.detach().numpy()
    changes = [
        lambda: None,
        lambda: held.__setitem__((64, 80), 5),
        lambda: linear.weight.data[0, 0].add_(5),
        lambda: linear.bias.mul_(3),
        lambda: module[1].running_var.data.fill_(4),
        lambda: linear.load_state_dict(nn.Linear(160, 128).state_dict()),
        lambda: setattr(linear.weight, "data", torch.randn(128, 160) / 9),
        lambda: setattr(linear.weight, "data", linear.weight.data.view(160, 128).t()),
        lambda: setattr(linear, "bias", nn.Parameter(torch.randn(128))),
    ]
    for change in changes:
        change()
        assert_close(fast(x), module(x))
        assert_close(fast(x), module(x))
        assert kernels[-1] is kernels[-2]
    assert len(set(kernels)) == len(changes)


def test_a_bfloat16_module_keeps_its_type_and_its_size(kernels):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Embedding(50, 128), nn.Linear(128, 128), nn.GELU(), nn.LayerNorm(128)).bfloat16().eval()
    tokens, scale = torch.tensor([[3, 49, 0]]), torch.rand(3, 1).bfloat16()
    # PyTorch sums in another order, so a few intermediate values round the other way, each by 2 ** -8.
    assert_close(compiled(lambda t, s: module(t) * s)(tokens, scale), module(tokens) * scale, rtol=0.02, atol=0.02)
    assert kernels[0].frozen_bytes < 1.2 * sum(each.nbytes for each in module.parameters())


@pytest.mark.parametrize("dynamic", [False, True])
def test_global_pooling_of_a_channels_last_image_stays_in_one_kernel(kernels, dynamic):
    module = nn.Sequential(nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2))
    image = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last)
    assert_close(compiled(module, dynamic=dynamic)(image), module(image))
    assert len(kernels) == 1


@pytest.mark.parametrize("view", [((3, 2), (1, 3)), ((2, 3), (1, 1)), ((1, 3), (3, 1), 3)])
def test_strides_that_move_elements_are_left_to_pytorch(view):
    def function(x):
        return (x + 1).as_strided(*view) * 2

    with pytest.warns(FallbackWarning, match="as_strided"):
        assert_close(compiled(function)(x := torch.randn(2, 3)), function(x))


def test_instances_share_a_graph_and_keep_their_own_weights(kernels):
    apply, x = compiled(lambda module, x: module(x)), torch.randn(2, 8)
    modules = [nn.Linear(8, 8), nn.Linear(8, 8)]
    for _ in range(2):
        for number in range(2):
            assert_close(apply(modules[number], x), modules[number](x))
    assert kernels[0] is kernels[2] is not kernels[1] is kernels[3]
    with ThreadPoolExecutor(4) as pool:
        for number, result in enumerate(pool.map(torch.no_grad()(lambda n: apply(modules[n % 2], x * n)), range(16))):
            assert_close(result, modules[number % 2](x * number))
    memory = weakref.ref(kernels[0])
    kernels.clear()
    modules.clear()
    gc.collect()
    assert memory() is None


def test_a_buffer_that_changes_before_every_call_becomes_an_input(kernels):
    module, x = nn.BatchNorm1d(8).eval(), torch.randn(2, 8)
    fast = compiled(lambda x: module(x))
    for _ in range(12):
        module.running_mean.add_(1)
        assert_close(fast(x), module(x))
    assert len(set(kernels)) == 9


def test_missing_operators_run_in_pytorch_with_one_warning(kernels):
    def function(x):
        values, order = (x * 2).t().sort(0)
        return (values + order).reshape(-1).lgamma().sum() * x.shape[0]

    fast = compiled(function)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (3, 4, 5):
            x = torch.rand(rows, 6)
            assert_close(fast(x), function(x))
    (message,) = (str(each.message) for each in caught if each.category is FallbackWarning)
    assert "aten.sort" in message and "aten.lgamma" in message
    assert len(kernels) == 3 * 3


def test_random_numbers_are_drawn_in_their_order():
    def function(x):
        first, second = torch.rand(3), torch.randn(3)
        return (second * x).lgamma() + first

    results = []
    for each in (function, compiled(function)):
        torch.manual_seed(0)
        with warnings.catch_warnings(action="ignore", category=FallbackWarning):
            results.append(each(torch.ones(3)))
    assert_close(*results)


def test_pytorchs_fused_encoder_layer(kernels):
    layer, x = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True, norm_first=True).eval(), torch.randn(2, 3, 8)
    padding = torch.tensor([[False, False, True], [False, True, True]])
    assert_close(compiled(layer)(x, src_key_padding_mask=padding), layer(x, src_key_padding_mask=padding))
    assert len(kernels) == 1


def test_a_graph_that_needs_gradients_runs_in_pytorch(kernels):
    module, x = nn.Linear(8, 8), torch.randn(2, 8)
    with torch.enable_grad(), pytest.warns(FallbackWarning, match="needs gradients"):
        compiled(lambda x: module(x).sum())(x).backward()
    assert_close(module.weight.grad, x.sum(0).expand(8, 8))
    assert not kernels


def test_other_devices_run_in_pytorch():
    with pytest.warns(FallbackWarning, match="device meta"):
        assert compiled(lambda x: x + 1)(torch.ones(2, device="meta")).is_meta


def test_layouts_aliases_and_changed_inputs_are_as_in_pytorch(kernels):
    def function(image, strided, total):
        total.add_(strided.sum())
        y = image * 2
        return y, y[0], image.flatten(2), y.clone()

    image, strided = torch.randn(2, 3, 4, 5).to(memory_format=torch.channels_last), torch.arange(12.0)[1::3]
    total = torch.ones(())
    results, expected = compiled(function)(image, strided, total), function(image, strided, torch.ones(()))
    assert_close(results, expected, check_stride=True)
    assert total == 23 and len(kernels) == 1
    assert results[0].data_ptr() == results[1].data_ptr() != results[3].data_ptr()
    assert results[2].data_ptr() == image.data_ptr()


def test_sizes_and_numbers_that_vary(kernels):
    def function(x, start, scale):
        return (x + torch.arange(start, start + x.shape[0])) * scale

    fast = compiled(function)
    for length, start, scale in [(3, 2, 0.5), (4, 5, 1.5), (9, 7, 2.5), (6, -4, 3.5)]:
        x = torch.randn(length)
        assert_close(fast(x, start, scale), function(x, start, scale))
    assert kernels[1] is kernels[2]


def test_a_bad_index_raises_pytorchs_error():
    table = nn.Embedding(5, 4)
    with pytest.raises(IndexError):
        compiled(lambda tokens: table(tokens))(torch.tensor([1, 5]))
