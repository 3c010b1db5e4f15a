"""The CIFAR ResNets of He et al. (2015, section 4.2), whose shortcuts subsample and pad."""

from torch import Tensor, nn
from torch.nn import functional


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.added = outputs - inputs
        self.conv1 = nn.Conv2d(inputs, outputs, 3, 2 if self.added else 1, 1, bias=False)
        self.bn1 = nn.BatchNorm2d(outputs)
        self.conv2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False)
        self.bn2 = nn.BatchNorm2d(outputs)

    def forward(self, x: Tensor) -> Tensor:
        residual = self.bn2(self.conv2(functional.relu(self.bn1(self.conv1(x)))))
        if self.added:
            x = functional.pad(x[:, :, ::2, ::2], (0, 0, 0, 0, self.added // 2, self.added // 2))
        return functional.relu(residual + x)


class ResNet(nn.Module):
    def __init__(self, depth: int = 20, widen: int = 1) -> None:
        super().__init__()

        def stage(inputs: int, outputs: int) -> nn.Module:
            rest = (Block(outputs, outputs) for _ in range((depth - 2) // 6 - 1))
            return nn.Sequential(Block(inputs, outputs), *rest)

        a, b, c = 16 * widen, 32 * widen, 64 * widen
        self.conv1, self.bn1 = nn.Conv2d(3, a, 3, 1, 1, bias=False), nn.BatchNorm2d(a)
        self.layer1, self.layer2, self.layer3 = stage(a, a), stage(a, b), stage(b, c)
        self.linear = nn.Linear(c, 10)

    def forward(self, x: Tensor) -> Tensor:
        x = functional.relu(self.bn1(self.conv1(x)))
        return self.linear(self.layer3(self.layer2(self.layer1(x))).mean((2, 3)))
