"""ATen operators against eager PyTorch. Each family is one module, read through export and through torch.compile."""

import warnings

import pytest

import loopwright as lw

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


class Promotion(nn.Module):
    def examples(self):
        whole = torch.randint(-9, 9, (3, 5))
        return (
            torch.randn(3, 5),
            whole,
            whole.to(torch.int8),
            torch.randn(5).half(),
            whole > 0,
            torch.tensor(2.5).double(),
        )

    def forward(self, x, i, small, half, flag, scalar):
        return (
            i / 2, i * 0.5, small + 200, small + i, half * scalar, x + half, flag + flag, flag * x, i + scalar,
            i // -4, i % -4, torch.div(i, 4, rounding_mode="trunc"), torch.add(x, i, alpha=3), 1 - small, i > 0.5,
            flag.sum(1), small.sum(), i.sqrt(), x.to(torch.int32), (x * 9).to(torch.uint8), x.bool(), i.clamp(-1.5, 2),
            torch.where(flag, i, 0.5), x.masked_fill(flag, -1), i**2, torch.logical_and(x, i), flag.any(0), ~flag,
            flag.all(), flag.cumsum(1), torch.cat([i, x]), torch.arange(0.5, 3, 0.7), i.round(), *i.max(1), x.argmin(),
        )  # fmt: skip


class Indexing(nn.Module):
    def examples(self):
        return torch.randn(3, 4, 5), torch.tensor([[2, -1], [0, 1]])

    def forward(self, x, i):
        assigned = x.clone()
        assigned[:, 1:3] = 7
        assigned[:, i[0]] = x[:, :2]
        assigned[x > 1] = 0
        assigned[0, :, ::2] += x[1, :, ::2]
        return (
            x[:, -3:, 1::2], x[-1], x[:, 9:], x[:, i], x[i, :, i[0]], x[:, i, i.T], x.gather(1, i.abs()[None]),
            x.roll((1, -2), (0, 2)), x.flip(0, 2), x.repeat(2, 1, 1, 2), *x.chunk(2, 2), x.permute(2, 0, 1).flatten(1),
            F.pad(x, (2, 1), "reflect"), F.pad(x, (1, -1, 0, 2), value=3),
            x.tril(-1), x.diagonal(1, 2, 1) + 1, x.unfold(1, 2, 2) + 1,

            torch.stack([x, -x], -1), assigned,
        )  # fmt: skip


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.rms = nn.Embedding(11, 16), nn.LayerNorm(16), nn.RMSNorm(16)
        self.mix = nn.Linear(16, 32)

    def examples(self):
        mask = torch.rand(6, 6) > 0.4
        mask[2] = False
        return torch.randint(0, 11, (2, 6)), mask

    def forward(self, tokens, mask):
        x = self.mix(self.rms(self.norm(self.table(tokens))))
        q, k, v = x.view(2, 6, 8, 4).transpose(1, 2).split([4, 2, 2], 1)
        return (
            F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
            F.scaled_dot_product_attention(k, k, v, mask, scale=0.3),
            (k @ v.mT).log_softmax(-1), F.gelu(x, approximate="tanh"), F.elu(x, 0.5), F.glu(x), x.var(-1),
            F.normalize(x),
        )  # fmt: skip


class Images(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(4, 4, (3, 2), padding="same", groups=2), nn.BatchNorm2d(4)
        self.up, self.group = nn.ConvTranspose2d(4, 2, 3, 2, 1, output_padding=1), nn.GroupNorm(2, 4)
        self.norm.running_mean.normal_()
        self.norm.running_var.uniform_(0.5, 2)

    def examples(self):
        return (torch.randn(2, 4, 7, 6),)

    def forward(self, x):
        return (
            self.norm(self.conv(x)).relu_(), self.up(x), self.group(x), F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
            F.avg_pool2d(x[0], 2, padding=1, count_include_pad=False), F.adaptive_avg_pool2d(x, (2, 3)),
            F.interpolate(x, scale_factor=(2, 1.7)), F.interpolate(x, (5, 9), mode="bilinear"),
        )  # fmt: skip


@pytest.mark.filterwarnings("ignore::loopwright.PerformanceWarning", "ignore:Using padding='same'")
@pytest.mark.parametrize("family", [Promotion, Indexing, Sequences, Images])
def test_operators_give_pytorchs_values_and_types(family):
    torch.manual_seed(0)
    module = family().eval()
    examples = module.examples()
    with torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("error", lw.models.FallbackWarning)
        expected, compiled = module(*examples), torch.compile(module, backend="loopwright", fullgraph=True)(*examples)
    exported = lw.build(lw.models.from_torch(module, examples))(*(each.numpy() for each in examples))
    torch.testing.assert_close(compiled, expected, equal_nan=True)
    torch.testing.assert_close(tuple(map(torch.as_tensor, exported)), expected, equal_nan=True)
