"""Other people's checkpoints, directions and data, against plain float64 evaluations."""

import shutil

import numpy as np
import pytest
import torch
from support import ROOT, SHARED, axis, needs_shared_data, plain_metrics, plain_surface

from benchmarks.resnet import ResNet
from landscape_service import analyze, open_directions, run

pytestmark = [needs_shared_data, pytest.mark.heavy]

CIFAR = f"""
import numpy as np

def cifar(step=1):
    data = np.load({str(SHARED / "cifar10_test_2000.npz")!r})
    mean, deviation = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])
    x = ((torch.tensor(data["x"][::step]) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    return list(zip(x.split(96), torch.tensor(data["y"][::step]).long().split(96)))
"""

MNIST = f"""
import gzip
import numpy as np

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc1, self.fc2, self.fc3, self.fc4 = map(nn.Linear, (784, 64, 64, 64), (64, 64, 64, 10))

    def forward(self, x):
        return self.fc4(self.fc3(self.fc2(self.fc1(x).relu()).relu()).relu())

def mnist():
    def read(name, offset):
        with gzip.open({str(SHARED / "li-format")!r} + f"/t10k-{{name}}-ubyte.gz") as file:
            return torch.tensor(np.frombuffer(file.read(), np.uint8, offset=offset))
    return [(read("images-idx3", 16).view(-1, 784) / 127.5 - 1, read("labels-idx1", 8).long())]
"""


@pytest.fixture
def resnet20(folder):
    shutil.copy(ROOT / "benchmarks" / "resnet.py", folder.path)
    return {"call": "resnet:ResNet", "checkpoint": str(SHARED / "resnet20-12fca82f.th")}


def test_resnet20_at_the_origin(folder, resnet20):
    data = {"test": {"call": "mine:cifar"}}
    result = folder.run(code=CIFAR, model=resnet20, data=data, grid={"x": axis(0, 0, 1)})
    assert result.test_loss.item() == pytest.approx(0.384761, abs=1e-6)
    assert result.test_accuracy.item() == pytest.approx(1821 / 2000, abs=1e-12)


@pytest.mark.slow
def test_resnet20_on_two_actors_agrees_with_float64(folder, resnet20):
    data, grid = (
        {"test": {"call": "mine:cifar", "args": {"step": 100}}},
        {"x": axis(-1, 0.5, 4), "y": axis(-0.4, 1, 7)},
    )
    result = run(folder.write(code=CIFAR, model=resnet20, data=data, grid=grid), workers=2)
    saved = torch.load(resnet20["checkpoint"], map_location="cpu")["state_dict"]
    model, scope = ResNet(), {"torch": torch}
    model.load_state_dict({name.removeprefix("module."): tensor for name, tensor in saved.items()})
    exec(CIFAR, scope)
    batches = scope["cifar"](100)
    expected = plain_surface(
        model, open_directions(folder.store), result, lambda m: plain_metrics(m, batches)[0]
    )
    np.testing.assert_allclose(result.test_loss, expected, rtol=1e-4)


def test_directions_of_li_et_als_tool(folder):
    result = folder.run(
        code=MNIST,
        model={"call": "mine:Net", "checkpoint": str(SHARED / "li-format" / "weights.pt")},
        data={"test": {"call": "mine:mnist"}},
        space={"kind": "file", "paths": [str(SHARED / "li-format" / "directions.h5")]},
        grid={"x": axis(-1, 1, 5), "y": axis(-1, 1, 5)},
    )
    expected = {
        (0, 0): 0.223986,
        (0.5, 0): 0.823807,
        (0, 0.5): 0.529775,
        (-1, 0.5): 5.648990,
        (1, -1): 6.381611,
    }
    for (x, y), loss in expected.items():
        assert result.test_loss.sel(x=x, y=y).item() == pytest.approx(loss, rel=1e-5)


def test_rounding_in_a_confident_model_is_no_wrong_derivative(folder, resnet20):
    code = CIFAR + "def few():\n    return [[part[:3] for part in cifar()[0]]]"
    data = {"test": {"call": "mine:few"}}
    found = folder.run(
        code=code, model=resnet20, data=data, grid=None, curvature={"eigenvalues": 1}
    )
    assert found.test_loss < 1e-3
    assert "differences" not in analyze(found)["remark"]
