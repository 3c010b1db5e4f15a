"""Blocks that each hold a construct that a fast path might get wrong, and networks of them."""

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations

WIDTH = 8


def images(sizes=(5, 5, 3)):
    """Random labelled batches for a `network`."""
    return [(torch.randn(size, WIDTH, 4, 4), torch.randint(3, (size,))) for size in sizes]


class Apply(nn.Module):
    """A module whose forward pass is `function(module, x)`, with `parts` as its children."""

    def __init__(self, function, **parts):
        super().__init__()
        self.function = function
        for name, part in parts.items():
            self.add_module(name, part)

    def forward(self, x):
        return self.function(self, x)


def conv(**options):
    return nn.Conv2d(WIDTH, WIDTH, 3, padding=1, **options)


def norm(kind=nn.BatchNorm2d, **options):
    """A BatchNorm layer with random running statistics."""
    layer = kind(WIDTH, **options)
    if layer.track_running_stats:
        layer.running_mean.normal_()
        layer.running_var.uniform_(0.5, 2)
    return layer


def on_pixels(function):
    """Turns a forward pass over sequences into one over an image's pixels."""
    return lambda m, x: function(m, x.flatten(2).mT).mT.reshape(x.shape)


def hooked():
    layer = conv()
    layer.register_forward_hook(lambda module, _, out: out * module.bias.sum().tanh())
    return nn.Sequential(layer, norm())


def tied():
    first, second = conv(), conv()
    second.weight = first.weight
    return nn.Sequential(first, norm(), second)


def deep_residual():
    return Apply(lambda m, x: (m.b(m.a(x).relu()) + x).relu(), a=conv(), b=conv())


def write_through_a_view(m, x):
    y = m.a(x)
    y[:, 0] *= 2
    return y


def add_into_the_input(m, x):
    x += m.a(x)
    return x


def read_before_and_after(m, x):
    y = m.a(x)
    before = y.sin()
    return before + y.relu_()


def masked_attention(m, x):
    x, later = x.contiguous(), torch.ones(16, 16, dtype=torch.bool, device=x.device).triu(1)
    y = m.a(x, x, x, need_weights=False, attn_mask=later, is_causal=True)[0]
    by_head = x.mT[:, :2, None, :5].flatten(0, 1).expand(-1, 16, -1)
    return m.a(y, y[:, :5], x[:, :5], need_weights=False, attn_mask=by_head)[0]


def written_out(scored):
    """Attention, with `scored` between the scores and the softmax."""

    def forward(m, x):
        query, key, value = m.a(x).unflatten(2, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        hidden = x[:, None, :, :1] + x[:, None, None, :, 1] > 1.5  # Some queries see no key.
        weights = scored(m, query @ key.mT, hidden).softmax(-1)
        return (weights @ value).transpose(1, 2).flatten(2)

    return lambda: Apply(on_pixels(forward), a=nn.Linear(WIDTH, 3 * WIDTH))


BLOCKS = {
    "attention by hand": written_out(lambda m, s, hidden: (s / 2).masked_fill(hidden, -1e9)),
    "bias and then a scale": written_out(
        lambda m, s, hidden: (s + m.a.bias[:16] + hidden * 1.0) * 0.3
    ),
    "a fill that does not hide": written_out(lambda m, s, hidden: s.masked_fill(hidden, -2)),
    "overlapping patches": lambda: nn.Sequential(
        conv(stride=2), nn.ConvTranspose2d(WIDTH, WIDTH, 3, 2, 1, 1), nn.ReLU()
    ),
    "product between reshapes": lambda: Apply(
        on_pixels(lambda m, x: (x.flatten(0, 1) @ m.a.weight).view(len(x), -1, WIDTH).relu() + x),
        a=nn.Linear(WIDTH, WIDTH),
    ),
    "plain recurrent": lambda: Apply(
        on_pixels(lambda m, x: m.a(x)[0]), a=nn.RNN(WIDTH, WIDTH, batch_first=True)
    ),
    "convolution": lambda: nn.Sequential(conv(), nn.ReLU(inplace=True)),
    "folded": lambda: nn.Sequential(conv(bias=False, groups=2), norm(), nn.ReLU()),
    "no affine": lambda: nn.Sequential(conv(padding_mode="reflect"), norm(affine=False)),
    "residual": lambda: Apply(lambda m, x: (m.n(m.a(x)) + x).relu(), a=conv(), n=norm()),
    "two residuals": lambda: nn.Sequential(deep_residual(), deep_residual()),
    "summand read later": lambda: Apply(
        lambda m, x: (m.b(m.a(y := x.relu())) + y) * y, a=conv(), b=conv()
    ),
    "view of a summand": lambda: Apply(
        lambda m, x: (y := m.a(x).relu())[:, :1] * (m.b(m.a(y)) + y), a=conv(), b=conv()
    ),
    "products": lambda: Apply(
        lambda m, x: torch.addmm(
            m.a.bias, torch.addmm(rows := x.reshape(-1, WIDTH), rows.tanh(), m.a.weight), m.a.weight
        ).view(x.shape),
        a=nn.Linear(WIDTH, WIDTH),
    ),
    "doubled": lambda: Apply(lambda m, x: (y := m.a(x)) + y, a=conv()),
    "branches": lambda: Apply(lambda m, x: (m.a(x) + m.b(x)).relu(), a=conv(), b=conv()),
    "output also bypasses": lambda: Apply(lambda m, x: m.n(y := m.a(x)) - y, a=conv(), n=norm()),
    "reused": lambda: Apply(lambda m, x: m.a(m.a(x).tanh()), a=conv()),
    "tied": tied,
    "hook": hooked,
    "parametrised": lambda: parametrizations.weight_norm(conv()),
    "weight used directly": lambda: Apply(
        on_pixels(lambda m, x: m.a(x) + x @ m.a.weight.T), a=nn.Linear(WIDTH, WIDTH)
    ),
    "weight through .data": lambda: Apply(lambda m, x: m.a(x) * m.a.weight.data.norm(), a=conv()),
    "norm over another axis": lambda: Apply(
        lambda m, x: m.n(m.a(x.flatten(2))).view(x.shape),
        a=nn.Linear(16, 16),
        n=norm(nn.BatchNorm1d),
    ),
    "recurrent": lambda: Apply(
        on_pixels(lambda m, x: m.a(x)[0]), a=nn.GRU(WIDTH, WIDTH, batch_first=True)
    ),
    "recurrent with memory": lambda: Apply(
        on_pixels(lambda m, x: m.a(x)[0]), a=nn.LSTM(WIDTH, WIDTH, batch_first=True)
    ),
    "two-way recurrent": lambda: Apply(
        on_pixels(
            lambda m, x: (y := m.a(x.transpose(0, 1)))[0].transpose(0, 1) + y[1][1, :, None, :1]
        ),
        a=nn.GRU(WIDTH, WIDTH // 2, 2, bidirectional=True),
    ),
    "pooled": lambda: nn.Sequential(
        conv(), nn.Tanh(), nn.MaxPool2d(2), nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2, groups=2)
    ),
    "pooled after a dip": lambda: nn.Sequential(
        conv(), nn.LeakyReLU(-0.5), nn.MaxPool2d(3, 1), nn.Upsample(4), nn.GroupNorm(2, WIDTH)
    ),
    "padded pools": lambda: nn.Sequential(conv(), nn.MaxPool2d(3, 1, 1), nn.AvgPool2d(3, 1, 1)),
    "skip connection": lambda: Apply(
        lambda m, x: m.c(torch.cat([m.a(x), m.b(x).relu()], 1)),
        a=conv(),
        b=nn.Conv2d(WIDTH, 3, 3, padding="same", dilation=2),
        c=nn.Conv2d(WIDTH + 3, WIDTH, 1),
    ),
    "gated": lambda: Apply(
        lambda m, x: (y := m.a(x)) * m.b(F.adaptive_avg_pool2d(y, 1)).sigmoid() * m.c(y),
        a=conv(groups=WIDTH),
        b=nn.Conv2d(WIDTH, WIDTH, 1),
        c=nn.Conv2d(WIDTH, 1, 1),
    ),
    "signal": lambda: Apply(
        lambda m, x: m.a(x.flatten(2)).repeat(1, 1, 2).view(x.shape),
        a=nn.Sequential(
            nn.Conv1d(WIDTH, WIDTH, 3, padding="same"),
            nn.ELU(),
            norm(nn.BatchNorm1d),
            nn.MaxPool1d(2),
        ),
    ),
    "one position is read": lambda: Apply(
        lambda m, x: (
            m.n((y := m.a(x.flatten(2).mT)) + m.b(y).tanh() * m.b.bias)[:, -1, :, None, None] + x
        ),
        a=nn.Linear(WIDTH, WIDTH),
        b=nn.Linear(WIDTH, WIDTH),
        n=nn.LayerNorm(WIDTH),
    ),
    "wide layers": lambda: Apply(
        on_pixels(lambda m, x: m.c(m.b(m.a(x).tanh()) @ m.b.weight)),
        a=nn.Linear(WIDTH, 32),
        b=nn.Linear(32, 40),
        c=nn.Linear(32, WIDTH),
    ),
    "branch on the data": lambda: Apply(
        lambda m, x: m.a(x) if x.flatten()[0] > 0 else -m.a(x), a=conv()
    ),
    "data through numpy": lambda: Apply(
        lambda m, x: m.a(x) * float(x.cpu().numpy().flat[0]), a=conv()
    ),
    "data changed after use": lambda: Apply(lambda m, x: m.a(x) + m.a(x.mul_(2)), a=conv()),
    "constant changed in place": lambda: Apply(
        lambda m, x: m.a(x) * torch.tensor([1.0]).to(x.device).add_(x.flatten()[0]), a=conv()
    ),
    "attention": lambda: Apply(
        on_pixels(lambda m, x: m.a(x)), a=nn.TransformerEncoderLayer(WIDTH, 2, 8, batch_first=True)
    ),
    "class token": lambda: Apply(
        lambda m, x: (
            x
            + m.a(x.flatten(2).mT.contiguous(), src_key_padding_mask=x.flatten(2)[:, 0] > 1)[
                :, 2, :, None, None
            ]
        ),
        a=nn.TransformerEncoderLayer(WIDTH, 2, 8, activation="gelu", batch_first=True),
    ),
    "masked attention": lambda: Apply(
        on_pixels(masked_attention), a=nn.MultiheadAttention(WIDTH, 2, batch_first=True)
    ),
    "norm before the layer": lambda: nn.Sequential(
        conv(stride=2), nn.ReLU(), norm(), nn.SiLU(), nn.ConvTranspose2d(WIDTH, WIDTH, 2, 2)
    ),
    "chain with a second reader": lambda: Apply(
        lambda m, x: (y := (m.a(x) * 2).sigmoid()) * (1 - y).pow(2) + y.mean(1, keepdim=True),
        a=conv(),
    ),
    "root mean square": lambda: Apply(
        lambda m, x: (y := m.a(x)) * (y.pow(2).mean(-1, keepdim=True) + 1e-3).rsqrt(), a=conv()
    ),
    "batch statistics": lambda: nn.Sequential(conv(), norm(track_running_stats=False)),
    "through a view": lambda: Apply(write_through_a_view, a=conv()),
    "into the input": lambda: Apply(add_into_the_input, a=conv()),
    "in place after use": lambda: Apply(read_before_and_after, a=conv()),
    "branch on a value": lambda: Apply(
        lambda m, x: m.a(x) if m.a.bias[0] > 0 else -m.a(x), a=conv()
    ),
    "through numpy": lambda: Apply(
        lambda m, x: m.a(x) * float(m.a.bias.detach().cpu().numpy()[0]), a=conv()
    ),
    "through a new tensor": lambda: Apply(
        lambda m, x: m.a(x) * torch.tensor([m.a.bias.data[0]]).to(x), a=conv()
    ),
}
UNTRACEABLE = {"through a view", "branch on a value", "through numpy", "through a new tensor"}


def network(*names):
    """A classifier made of the named `BLOCKS`."""
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(WIDTH, 3)
    return nn.Sequential(*(BLOCKS[name]() for name in names), *head).eval()
