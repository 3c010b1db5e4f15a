"""Alignment, against copies whose units are shuffled by hand."""

import copy
import json

import nets
import numpy as np
import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st
from simulated_gpu import simulated_gpu
from support import SHARED, cli, needs_shared_data, plain_metrics, seeded
from torch import nn
from torch.nn import functional as F

from benchmarks.resnet import ResNet
from landscape_service import JobError, open_permutations, plot, sweep, train
from landscape_service.checkpoints.state_dicts import load_checkpoint


def line(first, second, data, loss=F.cross_entropy, **options):
    space = {"kind": "checkpoints", "paths": [first, second], "align": True}
    numerics = {"batchnorm": "interpolate"}
    return sweep(first, data, loss, space=space, x=3, y=None, numerics=numerics, **options)


def facts(result):
    return json.loads(result.space)["facts"]["alignment"][0]


@torch.no_grad()
def shuffle(outputs, inputs, order=None):
    """One group of units: the layers that make them, and those that read them."""
    order = torch.randperm(len(outputs[0].weight)) if order is None else order
    for tensor in (t for layer in outputs for t in layer.state_dict().values() if t.ndim):
        tensor.copy_(tensor[order])
    for layer, *rest in (each if isinstance(each, tuple) else (each,) for each in inputs):
        dim, start, width = rest or (1, 0, 1)
        part = (layer if torch.is_tensor(layer) else layer.weight).narrow(
            dim, start, len(order) * width
        )
        part.copy_(part.index_select(dim, blocks(order, width)))


def blocks(order, width):
    return (order[:, None] * width + torch.arange(width)).flatten()


def disturbed(model):
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.add_(torch.rand_like(tensor) * (0.3 if tensor.ndim == 1 else 0.02))
    return model.eval()


def images(size=8):
    return [(torch.randn(6, 3, size, size), torch.randint(4, (6,)))]


def mlp():
    def mix(m):
        shuffle([m[1]], [m[3]])
        shuffle([m[3], m[4]], [m[6]])

    layers = nn.Linear(192, 20), nn.GELU(), nn.Linear(20, 20), nn.LayerNorm(20), nn.ReLU()
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(20, 4)), mix, images()


def vgg():
    def mix(m):
        shuffle([m[0], m[1]], [m[4]])
        shuffle([m[4]], [(m[8], 1, 0, 4)])
        shuffle([m[8]], [m[10]])

    first = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)
    second = nn.Conv2d(8, 12, 3, padding=1), nn.ReLU(), nn.AvgPool2d(2), nn.Flatten()
    return (
        nn.Sequential(*first, *second, nn.Linear(48, 9), nn.ReLU(), nn.Linear(9, 4)),
        mix,
        images(),
    )


def resnet():
    from jobs.fashion import fashion

    def mix(m):
        shuffle([*m[0], *m[2].second], [m[2].first[0], m[3].first[0], m[3].shortcut[0]])
        shuffle([*m[3].second, *m[3].shortcut], [m[6]])
        for block in m[2:4]:
            shuffle(block.first, [block.second[0]])

    return fashion.resnet(8), mix, [(x[:, :1], y) for x, y in images()]


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.down = nn.Conv2d(3, 6, 3, padding=1), nn.Conv2d(6, 10, 3, padding=1)
        self.up, self.join = nn.ConvTranspose2d(10, 7, 2, 2, bias=False), nn.Conv2d(13, 4, 1)

    def forward(self, x):
        skip = self.top(x).relu()
        deep = self.up(self.down(F.max_pool2d(skip, 2)).relu())
        return self.join(torch.cat([skip, deep], 1))


def unet():
    def mix(m):
        shuffle([m.top], [m.down, m.join])
        shuffle([m.down], [(m.up, 0, 0, 1)])
        shuffle([], [m.up, (m.join, 1, 6, 1)], torch.randperm(7))

    return UNet(), mix, [(torch.randn(3, 3, 8, 8), torch.randint(4, (3, 8, 8)))]


SIZES = {
    "hidden_size": 24,
    "intermediate_size": 40,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,
}


def transformer(model, heads, reading, writing):
    """The stream, each layer's hidden units and its heads, by the shapes of the layers."""
    linear = [m for m in model.modules() if isinstance(m, nn.Linear)]
    norms = [m for m in model.modules() if "Norm" in type(m).__name__]
    size = (len(linear) - 1) // 2
    layers = [linear[:size], linear[size:-1]]
    for query, key, value, output, *rest in layers:
        shuffle(rest[:-1], [rest[-1]])
        order, width = torch.randperm(heads), 24 // heads
        shuffle([query], [output], blocks(order, width))
        shuffle([key, value], [], blocks(order, len(key.weight) // heads))
    outputs = [layer[i] for layer in layers for i in (3, -1)]
    inputs = [each for each in linear if each not in outputs]
    shuffle([*outputs, *norms, *writing], [*inputs, *reading])


def vit():
    config = transformers.ViTConfig(
        image_size=8, patch_size=4, num_attention_heads=4, num_labels=4, **SIZES
    )

    def mix(m):
        own = m.vit.embeddings
        tables = [(own.cls_token, 2, 0, 1), (own.position_embeddings, 2, 0, 1)]
        transformer(m, 4, tables, [own.patch_embeddings.projection])

    return (
        transformers.ViTForImageClassification(config),
        mix,
        [{"pixel_values": x, "labels": y} for x, y in images()],
    )


def llama():
    config = transformers.LlamaConfig(
        vocab_size=30, num_attention_heads=6, num_key_value_heads=3, **SIZES
    )
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(30, (4, 7)))
    return (
        transformers.LlamaForCausalLM(config),
        lambda m: transformer(m, 3, [m.model.embed_tokens], []),
        [batch],
    )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.lstm, self.head = nn.Linear(4, 12), nn.LSTM(6, 5), nn.Linear(5, 3)

    def forward(self, x):
        return self.head(self.lstm(F.glu(self.gate(x))[None].repeat(3, 1, 1))[0][-1])


def gated():
    def mix(m):
        order = torch.randperm(6)
        shuffle([m.gate], [], torch.cat([order, order + 6]))
        shuffle([], [(m.lstm.weight_ih_l0, 1, 0, 1)], order)
        order = torch.randperm(5)
        shuffle([], [m.head, (m.lstm.weight_hh_l0, 1, 0, 1)], order)
        shuffle([m.lstm], [], torch.cat([order + 5 * n for n in range(4)]))

    return Recurrent(), mix, nets.batches()


@pytest.mark.parametrize("build", [mlp, vgg, resnet, unet, vit, llama, gated])
def test_a_shuffled_copy_aligns_back_to_a_flat_line(build, tmp_path):
    model, mix, data = build()
    mix(twin := copy.deepcopy(disturbed(model)))
    result = line(
        model,
        twin,
        data,
        None if isinstance(data[0], dict) else F.cross_entropy,
        output=tmp_path / "a",
    )
    found = facts(result)
    assert (found["distance_after"], found["pinned_groups"]) == (0, 0)
    assert found["distance_before"] > 1
    assert found["share"] > 0.98
    np.testing.assert_allclose(result.data_loss, result.data_loss[0].item(), rtol=1e-6)
    orders = open_permutations(tmp_path / "a")[0]
    for name, tensor in twin.state_dict().items():
        for dim, order in orders.get(name, {}).items():
            tensor = tensor.index_select(dim, torch.tensor(order))
        torch.testing.assert_close(tensor, model.state_dict()[name])


def test_permutations_cover_each_name_of_a_tied_tensor(tmp_path):
    def build():
        model = nn.Sequential(nn.Embedding(9, 6), nn.Tanh(), nn.Linear(6, 9))
        model[2].weight = model[0].weight
        return model

    data = [(torch.arange(9), torch.arange(9))]
    line(seeded(build, 0), seeded(build, 1), data, output=tmp_path / "a")
    orders = open_permutations(tmp_path / "a")[0]
    np.testing.assert_array_equal(orders["2.weight"][1], orders["0.weight"][1])


BETWEEN = {
    "relu": torch.relu,
    "softmax": lambda h: h.softmax(1),
    "normalised": lambda h: h / h.norm(dim=1, keepdim=True),
    "halves": lambda h: torch.cat([h[:, 3:] * 2, h[:, :3].tanh()], 1),
    "pairs": lambda h: F.group_norm(h, 2),
    "rolled": lambda h: h + h.roll(1, 1),
    "cumulative": lambda h: h.cumsum(1),
    "unknown": lambda h: torch.fft.fft(h).real,
    "hidden from torch": lambda h: torch.from_numpy(h.numpy() * np.arange(6, dtype="f")) + h,
    "written through a view": lambda h: (h[:, :2].mul_(3), h)[1],
}


class SplitBatches(nn.Module):
    def __init__(self, steps):
        super().__init__()
        self.steps, self.first, self.last = steps, nn.Linear(4, 9), nn.Linear(6, 3)
        self.layers = nn.ModuleList(nn.Linear(6 if n else 9, 6) for n in range(len(steps)))

    def forward(self, x):
        h = self.first(x).tanh()
        for layer, (name, is_residual) in zip(self.layers, self.steps, strict=True):
            h = BETWEEN[name](layer(h)) + (h if is_residual and h.shape[1] == 6 else 0)
        return self.last(h)


@pytest.mark.heavy
@settings(max_examples=25)
@given(st.lists(st.tuples(st.sampled_from(list(BETWEEN)), st.booleans()), min_size=1, max_size=3))
def test_random_models_keep_their_outputs_and_the_rest_is_still_aligned(steps):
    first, other = (seeded(lambda: SplitBatches(steps), seed) for seed in (0, 1))
    shuffle([(twin := copy.deepcopy(first)).first], [twin.layers[0]])
    assert facts(line(first, twin, nets.batches()))["distance_after"] == 0
    result = line(first, other, nets.batches())
    assert result.data_loss[-1].item() == pytest.approx(
        plain_metrics(other, nets.batches())[0], rel=1e-5
    )
    assert facts(result)["distance_after"] < facts(result)["distance_before"]


@needs_shared_data
def test_padded_shortcuts_keep_their_outputs():
    load_checkpoint(trained := ResNet(20).eval(), SHARED / "resnet20-12fca82f.th")
    result = line(ResNet(20).eval(), trained, data := images(32))
    assert result.data_loss[-1].item() == pytest.approx(plain_metrics(trained, data)[0], rel=1e-5)
    assert facts(result)["share"] > 0.99
    assert facts(result)["pinned_groups"] == 0


def test_a_model_with_nothing_to_permute_is_refused_with_the_operation():
    class Spectral(nn.Sequential):
        def forward(self, x):
            return self[1](torch.fft.fft(self[0](x)).real)

    first, second = (Spectral(nn.Linear(4, 6), nn.Linear(6, 3)) for _ in range(2))
    with pytest.raises(JobError, match="held by: fft"):
        line(first, second, nets.batches())


def test_before_and_after_in_one_plot_and_a_curve_between_aligned_ends(folder):
    models = [seeded(nets.batchnorm_net, seed) for seed in (1, 2)]
    for name, model in zip("ab", models, strict=True):
        torch.save(model.state_dict(), folder.path / f"{name}.pt")
    tables = {"model": {"call": "nets:batchnorm_net"}, "data": {"train": {"call": "nets:batches"}}}
    space, grid = {"kind": "checkpoints", "paths": ["a.pt", "b.pt"]}, {"x": {"points": 3}}
    result = folder.run(**tables, space=space, grid=grid, matrix={"space.align": [False, True]})
    np.testing.assert_allclose(*result.train_loss.sel(x=[0, 1]), rtol=1e-5)
    assert [t.get_text() for t in plot(result).legends[0].get_texts()] == [
        "align = False",
        "align = True",
    ]
    assert "could be permuted" in cli("status", folder.store / "align=True").stdout
    curve = {"kind": "bezier", "endpoints": ["a.pt", "b.pt"], "epochs": 1, "lr": 0.1, "align": True}
    job = folder.write(**tables, grid=None, train=curve, output="curve")
    with simulated_gpu():
        end = torch.load(f"{train(job)}/curve.pt")["nodes"][-1]
    order = open_permutations(folder.store / "align=True")[0]["0.weight"][0]
    assert (order != np.arange(len(order))).any()
    torch.testing.assert_close(end["0.weight"], models[1][0].weight[order])
    assert "1 of 1 epochs are done" in cli("train", job).stderr
