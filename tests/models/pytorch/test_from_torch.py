"""`from_torch`: names, symbolic sizes, weights and refusals."""

import importlib.util

import numpy as np
import pytest

import loopwright as lw
from loopwright.models import ModelError, from_torch

torch = pytest.importorskip("torch")
nn, Dim = torch.nn, torch.export.Dim


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Cached(nn.Module):
    def __init__(self):
        super().__init__()
        self.places = nn.Parameter(torch.randn(20, 4))

    def forward(self, X, cache, scale=2):
        past = cache["keys"].shape[0]
        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            keys = torch.cat([cache["keys"], X * scale + self.places[past : past + X.shape[0]]])
        return {"keys": keys, "nothing": None, "last": keys[-1] / keys.shape[0]}


def test_nested_arguments_and_derived_sizes():
    module = Cached()
    shapes = {"X": {0: Dim("new", max=8)}, "cache": {"keys": {0: Dim("past", max=12)}}, "scale": None}
    model = from_torch(module, (torch.randn(3, 4), {"keys": torch.randn(5, 4)}, 3), shapes)
    assert model.inputs == {"X": "float32[new, 4]", "cache_keys": "float32[past, 4]"}
    assert list(model.outputs) == ["keys", "last"]
    assert model.sizes == {"new": 3, "past": 5}
    kernel = lw.build(model)
    for new, past in [(3, 5), (1, 0), (8, 12)]:
        x, keys = torch.randn(new, 4), torch.randn(past, 4)
        expected = module(x, {"keys": keys}, 3)
        for result, name in zip(kernel(X=x.numpy(), cache_keys=keys.numpy()), model.outputs, strict=True):
            torch.testing.assert_close(torch.from_numpy(result), expected[name])
    with pytest.raises(lw.KernelError, match="new <= 8"):
        kernel(np.zeros((9, 4), "float32"), np.zeros((2, 4), "float32"))


@pytest.mark.parametrize("is_saved", [False, True])
def test_a_size_that_would_take_another_branch_is_refused(is_saved, tmp_path):
    module = Function(lambda x: x + 1 if x.shape[0] % 2 else x - 1)
    program = torch.export.export(module, (torch.zeros(5),), dynamic_shapes=[{0: Dim.DYNAMIC}])
    if is_saved:
        torch.export.save(program, tmp_path / "odd.pt2")
        program = torch.export.load(tmp_path / "odd.pt2")
    kernel = lw.build(from_torch(program))
    np.testing.assert_array_equal(kernel(np.zeros(3, "float32")), [1, 1, 1])
    with pytest.raises(lw.KernelError, match="x_0"):
        kernel(np.zeros(4, "float32"))


def test_an_exported_program_keeps_the_weights_that_it_had_at_import():
    module, x = nn.Linear(4, 3), torch.randn(2, 4)
    model, expected = from_torch(torch.export.export(module, (x,))), module(x)
    module.weight.data.zero_()
    torch.testing.assert_close(torch.from_numpy(lw.build(model)(x.numpy())), expected)


def test_a_change_in_place_shows_through_an_alias():
    def function(x):
        y = x * 2
        y.view(2, 1).relu_()
        return y + 1

    result = lw.build(from_torch(Function(function), torch.zeros(2)))(np.array([-1, 1], "float32"))
    np.testing.assert_array_equal(result, [1, 3])


def test_all_unsupported_operators_are_listed():
    module = Function(lambda x: (x.sort().values + 1).lgamma() + x.lgamma())
    with pytest.raises(ModelError, match=r"sort\S* \(node sort\)\n.*lgamma.default \(node lgamma and 1 more\)$"):
        from_torch(module, torch.ones(3))


@pytest.mark.parametrize(
    ("module", "dtype", "message"),
    [
        (nn.Dropout(), torch.float32, r"dropout.*eval\(\)"),
        (nn.BatchNorm1d(3), torch.float32, r"num_batches_tracked.*eval\(\)"),
        (Function(lambda x: x.add_(1) * 2), torch.float32, "changes x in place"),
        (Function(lambda x: x.view(torch.complex64)), torch.float64, "view.dtype"),
        (nn.ReLU(), torch.float8_e5m2, "float8_e5m2"),
        (Function(lambda x: x if x.sum() > 0 else -x), torch.float32, "torch.export cannot trace Function"),
    ],
    ids=["dropout", "batch_norm", "input", "overload", "type", "branch"],
)
def test_refusals(module, dtype, message):
    with pytest.raises(ModelError, match=message):
        from_torch(module, torch.ones(2, 3).to(dtype))


def test_bad_arguments_and_a_missing_extra(monkeypatch):
    with pytest.raises(lw.ArgumentError, match=r"torch\.nn\.Module"):
        from_torch(torch.relu, torch.ones(2))
    with pytest.raises(lw.ArgumentError, match="example_args"):
        from_torch(nn.ReLU(), np.ones(2))
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(ModelError, match=r"loopwright\[torch\]"):
        from_torch(nn.ReLU(), torch.ones(2))
