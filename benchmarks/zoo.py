"""Ordinary models, as a researcher would write them. Their weights and data are random."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from benchmarks.resnet import ResNet


@dataclass(frozen=True)
class Case:
    model: Callable[[], nn.Module]
    batch: Callable[[int], Any]
    """Of so many samples: (inputs, targets), a Hugging Face model's dict, or a measure's own."""
    samples: int
    """On a plane. A line has eight times as many, so that it too takes over a second."""
    batch_sizes: tuple[int, int] = (8, 256)
    loss: Callable[[Any, Any], Tensor] | None = functional.cross_entropy
    measure: Callable[[nn.Module, Any], Tensor] | None = None
    gradients: bool = False
    moving: str = ""
    """What the names of the weights that move contain."""


def classified(*shape: int) -> Callable[[int], tuple[Tensor, Tensor]]:
    return lambda count: (torch.randn(count, *shape), torch.randint(10, (count,)))


def lenet() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 6, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Conv2d(6, 16, 5), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()),
        *(nn.Linear(400, 120), nn.ReLU(), nn.Linear(120, 84), nn.ReLU(), nn.Linear(84, 10)),
    )


def _unit(
    inputs: int, outputs: int, kernel: int = 3, stride: int = 1, groups: int = 1
) -> nn.Module:
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.ReLU(inplace=True))


def mobilenet() -> nn.Module:
    layers = [_unit(3, 16)]
    for inputs, outputs, stride in ((16, 32, 1), (32, 64, 2), (64, 64, 1), (64, 128, 2)):
        layers += [_unit(inputs, inputs, 3, stride, inputs), _unit(inputs, outputs, 1)]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def vgg() -> nn.Module:
    stages = [
        nn.Sequential(_unit(inputs, outputs), _unit(outputs, outputs), nn.MaxPool2d(2))
        for inputs, outputs in ((3, 8), (8, 16), (16, 32))
    ]
    return nn.Sequential(*stages, nn.Flatten(), nn.Dropout(), nn.Linear(512, 10))


class UNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def twice(inputs: int, outputs: int) -> nn.Module:
            return nn.Sequential(_unit(inputs, outputs), _unit(outputs, outputs))

        self.down = nn.ModuleList([twice(1, 8), twice(8, 16)])
        self.middle, self.head = twice(16, 32), nn.Conv2d(8, 3, 1)
        self.widen = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in (16, 8))
        self.up = nn.ModuleList([twice(32, 16), twice(16, 8)])

    def forward(self, x: Tensor) -> Tensor:
        skips = []
        for block in self.down:
            skips.append(block(x))
            x = functional.max_pool2d(skips[-1], 2)
        x = self.middle(x)
        for widen, block in zip(self.widen, self.up, strict=True):
            x = block(torch.cat([skips.pop(), widen(x)], 1))
        return self.head(x)


def signal_cnn() -> nn.Module:
    stages = [
        nn.Sequential(nn.Conv1d(inputs, outputs, 7, padding=3), nn.ELU(), nn.MaxPool1d(2))
        for inputs, outputs in ((4, 16), (16, 32), (32, 32))
    ]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10))


class DenseNet(nn.Module):
    def __init__(self, growth: int = 12) -> None:
        super().__init__()

        def layer(inputs: int, outputs: int, kernel: int) -> nn.Module:
            convolution = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False)
            return nn.Sequential(nn.BatchNorm2d(inputs), nn.ReLU(), convolution)

        self.stem, self.head = nn.Conv2d(3, 24, 3, 2, 1), nn.Linear(24, 10)
        self.blocks = nn.ModuleList(
            nn.ModuleList(layer(24 + n * growth, growth, 3) for n in range(4)) for _ in range(2)
        )
        self.transitions = nn.ModuleList(layer(24 + 4 * growth, 24, 1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        x = self.stem(x)
        for block, transition in zip(self.blocks, self.transitions, strict=True):
            for layer in block:
                x = torch.cat([x, layer(x)], 1)
            x = functional.avg_pool2d(transition(x), 2)
        return self.head(x.mean((2, 3)))


def autoencoder() -> nn.Module:
    widths = [(3, 16), (16, 32), (32, 64)]
    down = [(nn.Conv2d(a, b, 4, 2, 1), nn.LeakyReLU(0.2)) for a, b in widths]
    up = [(nn.ReLU(), nn.ConvTranspose2d(b, a, 4, 2, 1)) for a, b in reversed(widths)]
    middle = nn.Flatten(), nn.Linear(1024, 32), nn.Linear(32, 1024), nn.Unflatten(1, (64, 4, 4))
    return nn.Sequential(*chain(*down), *middle, *chain(*up), nn.Sigmoid())


def mlp() -> nn.Module:
    return nn.Sequential(
        nn.Flatten(),
        *(nn.Linear(784, 512), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Linear(512, 256), nn.ReLU(), nn.Dropout(0.2)),
        nn.Linear(256, 10),
    )


class WideBlock(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.bn1, self.bn2 = nn.BatchNorm2d(inputs), nn.BatchNorm2d(outputs)
        self.conv1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.relu(self.bn1(x))
        out = functional.relu(self.bn2(self.conv1(x)))
        out = self.conv2(functional.dropout(out, 0.3, self.training))
        return out + self.shortcut(x)


def wide_resnet() -> nn.Module:
    """WRN-10-2."""
    return nn.Sequential(
        nn.Conv2d(3, 16, 3, padding=1, bias=False),
        *(WideBlock(16, 32, 1), WideBlock(32, 64, 2), WideBlock(64, 128, 2)),
        *(nn.BatchNorm2d(128), nn.ReLU(), nn.AvgPool2d(8), nn.Flatten(), nn.Linear(128, 10)),
    )


class TextCNN(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.words, self.head = nn.Embedding(5000, 64), nn.Linear(96, 10)
        self.filters = nn.ModuleList(nn.Conv1d(64, 32, width) for width in (3, 4, 5))

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.words(tokens).mT
        return self.head(torch.cat([each(x).relu().amax(2) for each in self.filters], 1))


class Recurrent(nn.Module):
    def __init__(self, kind: type[nn.RNNBase]) -> None:
        super().__init__()
        self.cells, self.head = kind(28, 64, batch_first=True), nn.Linear(64, 10)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.cells(x)[0][:, -1])


class ViT(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(3, 96, 8, 8), nn.Linear(96, 10)
        self.token = nn.Parameter(torch.randn(1, 1, 96))
        self.places = nn.Parameter(torch.randn(1, 17, 96))
        layer = nn.TransformerEncoderLayer(
            96, 4, 384, 0.1, "gelu", batch_first=True, norm_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, 3, nn.LayerNorm(96), enable_nested_tensor=False)

    def forward(self, x: Tensor) -> Tensor:
        tokens = torch.cat([self.token.expand(len(x), -1, -1), self.patches(x).flatten(2).mT], 1)
        return self.head(self.encoder(tokens + self.places)[:, 0])


class Mixer(nn.Module):
    def __init__(self) -> None:
        super().__init__()

        def mixing(width: int) -> nn.Module:
            return nn.Sequential(
                nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
            )

        self.patches, self.head = nn.Conv2d(3, 64, 8, 8), nn.Linear(64, 10)
        self.blocks = nn.ModuleList(
            nn.ModuleList([nn.LayerNorm(64), mixing(16), nn.LayerNorm(64), mixing(64)])
            for _ in range(3)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.patches(x).flatten(2).mT
        for first, across, second, within in self.blocks:
            x = x + across(first(x).mT).mT
            x = x + within(second(x))
        return self.head(x.mean(1))


_SIZES = {"vocab_size": 2000, "hidden_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}


def bert() -> nn.Module:
    from transformers import BertConfig, BertForSequenceClassification

    return BertForSequenceClassification(BertConfig(**_SIZES, intermediate_size=512, num_labels=10))


def padded_text(count: int) -> dict[str, Tensor]:
    """Padded to the longest text in the batch."""
    lengths = torch.randint(6, 41, (count,))
    mask = (torch.arange(int(lengths.max())) < lengths[:, None]).long()
    tokens = torch.randint(1, 2000, mask.shape) * mask
    return {"input_ids": tokens, "attention_mask": mask, "labels": torch.randint(10, (count,))}


def llama() -> nn.Module:
    from transformers import LlamaConfig, LlamaForCausalLM

    return LlamaForCausalLM(LlamaConfig(**_SIZES, intermediate_size=352, use_cache=False))


def lora() -> nn.Module:
    from peft import LoraConfig, get_peft_model
    from transformers import GPT2Config, GPT2LMHeadModel

    base = GPT2LMHeadModel(GPT2Config(**_SIZES, use_cache=False, bos_token_id=0, eos_token_id=0))
    return get_peft_model(base, LoraConfig(init_lora_weights=False, fan_in_fan_out=True))


def text(count: int) -> dict[str, Tensor]:
    return dict.fromkeys(["input_ids", "labels"], torch.randint(2000, (count, 32)))


def pinn() -> nn.Module:
    hidden = [module for _ in range(3) for module in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(nn.Linear(2, 64), nn.Tanh(), *hidden, nn.Linear(64, 1))


def burgers_residual(model: nn.Module, batch: tuple[Tensor]) -> Tensor:
    places = batch[0].detach().requires_grad_()
    u = model(places)[:, 0]
    u_t, u_x = torch.autograd.grad(u.sum(), places, create_graph=True)[0].T
    u_xx = torch.autograd.grad(u_x.sum(), places)[0][:, 1]
    return (u_t + u * u_x - 0.01 * u_xx).square().mean()


class GraphNet(nn.Module):
    def __init__(self) -> None:
        from torch_geometric.nn import GCNConv

        super().__init__()
        self.layers = nn.ModuleList([GCNConv(32, 64), GCNConv(64, 64), GCNConv(64, 64)])
        self.head = nn.Linear(64, 10)

    def forward(self, graphs: Any) -> Tensor:
        from torch_geometric.nn import global_mean_pool

        x = graphs.x
        for layer in self.layers:
            x = layer(x, graphs.edge_index).relu()
        return self.head(global_mean_pool(x, graphs.batch))


def molecules(count: int) -> tuple[Any, Tensor]:
    from torch_geometric.data import Batch, Data

    sizes = torch.randint(10, 40, (count,)).tolist()
    graphs = [Data(torch.randn(n, 32), torch.randint(n, (2, 2 * n))) for n in sizes]
    return Batch.from_data_list(graphs), torch.randint(10, (count,))


TUNED_ON = {
    "lenet": Case(lenet, classified(1, 28, 28), 512),
    "mobilenet": Case(mobilenet, classified(3, 32, 32), 64, (8, 64)),
    "resnet8": Case(lambda: ResNet(8), classified(3, 32, 32), 64, (8, 64)),
    "unet": Case(
        UNet, lambda n: (torch.randn(n, 1, 32, 32), torch.randint(3, (n, 32, 32))), 32, (4, 32)
    ),
    "gru": Case(lambda: Recurrent(nn.GRU), classified(28, 28), 512),
    "lstm": Case(lambda: Recurrent(nn.LSTM), classified(28, 28), 1024),
    "vit": Case(ViT, classified(3, 32, 32), 128, (8, 128)),
    "bert": Case(bert, padded_text, 64, (8, 64), None),
    "llama": Case(llama, text, 32, (2, 32), None),
    "pinn": Case(
        pinn, lambda n: (torch.rand(n, 2),), 4096, (128, 4096), None, burgers_residual, True
    ),
    "graph-net": Case(GraphNet, molecules, 512),
    "densenet": Case(DenseNet, classified(3, 32, 32), 32, (4, 32)),
    "autoencoder": Case(
        autoencoder, lambda n: (torch.rand(n, 3, 32, 32),) * 2, 128, (8, 128), functional.mse_loss
    ),
}
KEPT_ASIDE = {
    "vgg": Case(vgg, classified(3, 32, 32), 64, (8, 64)),
    "signal-cnn": Case(signal_cnn, classified(4, 256), 256),
    "mixer": Case(Mixer, classified(3, 32, 32), 256),
    "lora": Case(lora, text, 32, (2, 32), None, moving="lora"),
    "mlp": Case(mlp, classified(1, 28, 28), 2048),
    "wide-resnet": Case(wide_resnet, classified(3, 32, 32), 16, (4, 16)),
    "text-cnn": Case(
        TextCNN, lambda n: (torch.randint(5000, (n, 64)), torch.randint(10, (n,))), 256
    ),
}
CASES = TUNED_ON | KEPT_ASIDE
