"""A landmark is its checkpoint, and is measured where it is."""

import copy

import nets
import numpy as np
import pytest
import torch
from support import plain_metrics, seeded
from torch import nn
from torch.nn import functional as F

from landscape_service import JobError, analyze, ensemble, save, sweep, train

DATA = nets.batches([16, 16])


def loss_of(model, batches=DATA):
    return plain_metrics(model, batches)[0]


def fitted(model, batches=DATA, steps=30):
    model = copy.deepcopy(model)
    optimiser = torch.optim.Adam(model.parameters(), 0.05)
    for x, y in batches * steps:
        optimiser.zero_grad()
        F.cross_entropy(model.train()(x), y).backward()
        optimiser.step()
    return model.eval()


def test_the_ends_of_a_line_count_where_no_point_of_the_grid_meets_them():
    ends = [fitted(seeded(nets.mlp, seed)) for seed in (0, 1)]
    space = {"kind": "checkpoints", "paths": ends}
    line = sweep(ends[0], DATA, F.cross_entropy, space=space, x=(-0.3, 1.3, 4), y=None)
    found, losses = analyze(line), list(map(loss_of, ends))
    path = found["path"]["data_loss"]
    np.testing.assert_allclose([path["start"], path["end"]], losses, 1e-3)
    np.testing.assert_allclose([mark["value"] for mark in found["landmarks"]], losses, 1e-3)
    assert found["centre"]["value"] == pytest.approx(losses[0], rel=1e-3)
    assert found["barrier"] == pytest.approx(
        line.data_loss.values[1:3].max() - max(losses), rel=1e-3
    )


@pytest.mark.parametrize("tolerance", [None, 0.05])
def test_the_best_merge_is_no_worse_than_a_fine_tune(tmp_path, tolerance):
    base = seeded(lambda: nn.Linear(4, 1))
    tuned = [seeded(lambda: nn.Linear(4, 1), seed) for seed in (1, 2)]
    x = DATA[0][0]
    y = tuned[0](x).detach()
    space = {"kind": "merge", "paths": tuned}
    plane = sweep(base, [(x, y)], F.mse_loss, space=space, x=11, y=11, tolerance=tolerance)
    found = analyze(plane)
    assert found["centre"]["value"] == pytest.approx(F.mse_loss(base(x), y).item(), rel=1e-5)
    assert found["best"] == pytest.approx({"x": 1, "y": 0, "value": 0}, abs=1e-9)
    assert save(plane, tmp_path / "best.pt")["at"] == {"x": 1, "y": 0}
    assert analyze(plane.sel(x=slice(0, 0.5)))["best"]["x"] <= 0.5


def test_the_centre_of_an_even_grid_is_measured_but_not_made_up_for_derived_values():
    model = fitted(seeded(nets.mlp))
    plane = sweep(model, DATA, F.cross_entropy, x=(-1, 1, 4), y=(-1, 1, 4))
    assert analyze(plane)["centre"]["value"] == pytest.approx(loss_of(model), rel=1e-3)
    assert analyze(plane.data_loss * 2)["centre"]["value"] is None


def test_a_test_split_does_not_choose_the_best_merge():
    base = seeded(nets.mlp)
    tasks = {name: [(x, (y + n) % 3) for x, y in DATA] for n, name in enumerate(["a", "b"])}
    space = {"kind": "merge", "paths": [fitted(base, task, 5) for task in tasks.values()]}
    for kept in (tasks, {"a": tasks["a"]}):
        found = [
            analyze(sweep(base, splits, F.cross_entropy, space=space, x=8, y=8))
            for splits in (kept, {"test_b": tasks["b"]} | kept)
        ]
        assert found[0]["metric"] == found[1]["metric"]
        assert found[0]["best"] == pytest.approx(found[1]["best"])


class FrozenStatistics(nn.Sequential):
    def __init__(self):
        super().__init__(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 3))
        self[1].running_mean.normal_()
        self[1].running_var.uniform_(0.1, 3)

    def train(self, mode=True):
        super().train(mode)
        self[1].eval()
        return self


def test_a_curve_with_frozen_batchnorm_ends_at_its_checkpoints(tmp_path):
    ends = [fitted(seeded(FrozenStatistics, seed)) for seed in (0, 1)]
    losses, data = list(map(loss_of, ends)), {"train": DATA}
    train(
        ends[0],
        DATA,
        F.cross_entropy,
        kind="bezier",
        endpoints=ends,
        epochs=1,
        lr=0.05,
        output=tmp_path,
    )
    line = sweep(
        ends[0], data, F.cross_entropy, space={"kind": "curve", "path": tmp_path}, x=2, y=None
    )
    np.testing.assert_allclose(line.train_loss, losses, 1e-3)
    members = ensemble(ends[0], data, curve=tmp_path, points=2)["members"]
    np.testing.assert_allclose([member["nll"] for member in members], losses, 1e-3)


class TwoHeads(nn.Module):
    """Its second head serves training, or batches that are twice as wide, or nothing."""

    def __init__(self, purpose):
        super().__init__()
        self.purpose = purpose
        self.stem, self.body = nn.Linear(4, 12), nn.Linear(12, 10)
        self.head, self.other = nn.Linear(10, 3), nn.Linear(12, 3)

    def second(self, x):
        return self.other(self.stem(x).relu())

    def forward(self, x):
        if self.purpose == "a later split" and x.shape[1] == 8:
            return self.second(x[:, :4])
        logits = self.head(F.dropout(self.body(self.stem(x).relu()).relu(), 0.5, self.training))
        return (logits, self.second(x)) if self.training and self.purpose == "training" else logits


@pytest.mark.parametrize("purpose", ["training", "a later split", "nothing"])
def test_an_aligned_model_is_the_same_function_in_every_head(tmp_path, purpose):
    first, second = (seeded(lambda: TwoHeads(purpose), seed).eval() for seed in (0, 1))
    data = {"train": DATA * 2}
    if purpose == "a later split":
        data["wide"] = [(x.repeat(1, 2), y) for x, y in DATA]
    space = {"kind": "checkpoints", "paths": [first, second], "align": True}
    save(sweep(first, data, F.cross_entropy, space=space, x=2, y=None), tmp_path / "b.pt", at=1)
    (aligned := TwoHeads(purpose).eval()).load_state_dict(torch.load(tmp_path / "b.pt"))
    x = DATA[0][0]
    torch.testing.assert_close((aligned(x), aligned.second(x)), (second(x), second.second(x)))
    assert not torch.allclose(aligned.body.bias, second.body.bias, atol=1e-6)
    assert torch.allclose(aligned.stem.bias, second.stem.bias, atol=1e-6) == (purpose == "nothing")


def test_save_replaces_only_what_it_wrote(tmp_path):
    line = sweep(seeded(nets.mlp), DATA, F.cross_entropy, x=(-1, 1, 3), y=None)
    for name in ("weights.pt", "weights.safetensors"):
        torch.save(DATA, path := tmp_path / name)
        before = path.read_bytes()
        with pytest.raises(JobError, match="did not write it"):
            save(line, path, at=0.5)
        assert path.read_bytes() == before
        save(line, path, at=0.5, overwrite=True)
        assert save(line, path, at=1)["values"]["data_loss"] == pytest.approx(line.data_loss[2])
