"""The Gauss-Newton matrix, Adam's preconditioner and layers' traces, against dense float64."""

import copy
import itertools
import os
import signal
import time

import lightning
import nets
import numpy as np
import pytest
import torch
import transformers
from dense_hessians import POINT
from figures import texts
from hypothesis import given
from hypothesis import strategies as st
from simulated_gpu import unwatched
from support import CLASSIFIER, cli, finish, moved, seeded, spawn
from tiny_transformers import IDS, gpt2
from torch import nn
from torch.nn import functional as F

from landscape_service import (
    JobError,
    analyze,
    export,
    open_directions,
    open_landscape,
    plot,
    save_plot,
    sweep,
)
from landscape_service.checkpoints.optimizer_state import adam_scales
from landscape_service.checkpoints.parameter_order import matchings

LOSS = nn.CrossEntropyLoss()
REPORT = {"eigenvalues": 3, "trace": True, "by_layer": True}


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.mix = nn.Linear(4, 9), nn.Linear(9, 9)
        self.again, self.head = nn.Linear(9, 9), nn.Linear(9, 3)
        self.again.weight = self.mix.weight

    def forward(self, x):
        return self.head(self.again(self.mix(self.first(x).tanh()).tanh()).tanh())


def convolutional():
    first = nn.Unflatten(1, (1, 2, 2)), nn.Conv2d(1, 4, 3, 1, 1), nn.BatchNorm2d(4), nn.ReLU()
    return nn.Sequential(
        *first, nn.Conv2d(4, 6, 2), nn.Tanh(), nn.Flatten(), nn.Linear(6, 3)
    ).eval()


def without_a_second_derivative():
    return nn.Sequential(nn.Linear(4, 6), nn.Hardsigmoid(), nn.Linear(6, 3))


@unwatched()
def dense(model, of, loss=F.cross_entropy):
    """The Hessian or the Gauss-Newton matrix on all of `nets.batches` at once."""
    twin = copy.deepcopy(model).double().eval()
    x, y = (torch.cat(parts) for parts in zip(*nets.batches(), strict=True))
    shapes = {name: each.shape for name, each in twin.named_parameters()}
    flat = nn.utils.parameters_to_vector(twin.parameters()).detach()

    def outputs(vector):
        parts = vector.split([shape.numel() for shape in shapes.values()])
        weights = {name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)}
        return torch.func.functional_call(twin, weights, x.double()).flatten()

    def of_outputs(z):
        return loss(z.view(len(x), -1), y)

    if of == "hessian":
        return torch.autograd.functional.hessian(lambda w: of_outputs(outputs(w)), flat)
    jacobian = torch.autograd.functional.jacobian(outputs, flat)
    return jacobian.T @ torch.autograd.functional.hessian(of_outputs, outputs(flat)) @ jacobian


def trained(model, named=False):
    """Adam after a few steps, in two groups with their own settings."""
    entries = list(model.named_parameters() if named else model.parameters())
    is_matrix = [(entry[1] if named else entry).ndim > 1 for entry in entries]
    matrices = list(itertools.compress(entries, is_matrix))
    vectors = [entry for entry, flag in zip(entries, is_matrix, strict=True) if not flag]
    groups = [
        {"params": vectors, "eps": 1e-3, "betas": (0.9, 0.9)},
        {"params": matrices, "eps": 1e-4},
    ]
    adam = torch.optim.AdamW(groups, lr=0.02)
    for x, y in nets.batches():
        adam.zero_grad()
        LOSS(model(x), y).backward()
        adam.step()
    return adam


def scale_of(model, adam):
    """(sqrt(v) + eps)^(-1/2), from the live optimiser's own tensors."""
    groups = {id(each): group for group in adam.param_groups for each in group["params"]}
    parts = []
    for each in model.parameters():
        state, group = adam.state[each], groups[id(each)]
        corrected = state["exp_avg_sq"].double() / (1 - group["betas"][1] ** state["step"].item())
        parts.append((corrected.sqrt() + group["eps"]).flatten() ** -0.5)
    return torch.cat(parts)


def assert_agrees(found, model, matrix, split="data"):
    values = torch.linalg.eigvalsh(matrix).numpy()
    ours = [found[f"{split}_eigenvalue_{rank}"].item() for rank in (1, 2, 3)]
    np.testing.assert_allclose(ours, values[:-4:-1], 1e-3)
    owners = [
        name.rpartition(".")[0] for name, p in model.named_parameters() for _ in range(p.numel())
    ]
    assert found.layer.values.tolist() == list(dict.fromkeys(owners))
    expected = [
        matrix.diag().numpy()[np.equal(owners, layer)].sum() for layer in found.layer.values
    ]
    traces, errors = found[f"{split}_layer_trace"], found[f"{split}_layer_trace_error"]
    assert (abs(traces - expected) <= 4 * errors + 1e-3 * np.abs(expected)).all()
    assert (errors < 0.2 * np.abs(expected).max()).all()
    assert traces.sum().item() == pytest.approx(found[f"{split}_trace"].item(), rel=1e-4)


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("build", "of", "is_scaled"),
    [
        (Tied, "gauss-newton", False),
        (Tied, "gauss-newton", True),
        (Tied, "hessian", True),
        (convolutional, "gauss-newton", False),
        (without_a_second_derivative, "gauss-newton", False),
    ],
)
def test_a_report_agrees_with_the_dense_matrix(device, build, of, is_scaled):
    with unwatched():
        adam = trained(model := seeded(build))
    curvature = (
        REPORT | {"of": of} | ({"preconditioner": "adam", "optimizer": adam} if is_scaled else {})
    )
    found = sweep(model, nets.batches(), LOSS, curvature=curvature, **POINT)
    scale = scale_of(model, adam) if is_scaled else torch.ones(1)
    assert_agrees(found, model, scale[:, None] * dense(model, of) * scale)
    assert ("Gauss-Newton" in analyze(found)["remark"]) == (of == "gauss-newton")


def test_a_map_of_a_loss_of_ones_own_has_each_layer_at_each_point(tmp_path):
    def loss(z, y):
        return (z.softmax(1) - F.one_hot(y, 3)).square().sum(1).mean()

    model, curvature = seeded(nets.mlp), REPORT | {"of": "gauss-newton", "smallest": True}
    line = {"x": (-1, 1, 2), "y": None, "output": tmp_path / "a"}
    found = sweep(model, nets.batches(), loss, curvature=curvature, **line)
    assert found.data_layer_trace.dims == ("x", "layer")
    there = moved(model, open_directions(tmp_path / "a"), 1)
    assert_agrees(found.sel(x=1), there, dense(there, "gauss-newton", loss))
    drawn = plot(found, select={"layer": "2"}, metric="data_layer_trace").axes[0].lines[0]
    np.testing.assert_array_equal(drawn.get_ydata(), found.data_layer_trace.sel(layer="2"))
    assert "curvature" not in analyze(found)  # Only the Hessian can tell of convexity.


def test_layers_are_drawn_as_bars_with_errors_also_where_members_have_other_layers(tmp_path):
    models = {"tied": seeded(Tied), "plain": seeded(nets.mlp)}
    found = sweep(models, nets.batches(), LOSS, curvature=REPORT, **POINT)
    assert found.data_layer_trace.notnull().sum("layer").values.tolist() == [4, 2]
    tied = found.sel(model="tied").dropna("layer")
    axes = plot(tied).axes[0]
    assert [bar.get_height() for bar in axes.patches] == tied.data_layer_trace.values.tolist()
    lengths = [np.ptp(line[:, 1]) for line in axes.collections[0].get_segments()]
    np.testing.assert_allclose(lengths, 2 * tied.data_layer_trace_error)
    assert {"first", "head", "tied", "plain"} <= texts(plot(found))
    assert analyze(tied)["layers"]["mix"]["trace"] == tied.data_layer_trace.sel(layer="mix")
    save_plot(found, tmp_path / "a.html")
    export(tied, tmp_path / "a.npz")
    assert np.load(tmp_path / "a.npz")["data_layer_trace@mix"] == tied.data_layer_trace.sel(
        layer="mix"
    )


def test_a_language_models_fisher_matrix_needs_no_loss():
    model, batch = seeded(gpt2), {"input_ids": IDS, "labels": IDS}
    options = {
        "vary": ["transformer.ln_f.*"],
        "curvature": {"eigenvalues": 1, "of": "gauss-newton"},
    }
    fisher = sweep(model, [batch], **options, **POINT)
    options["curvature"]["of"] = "hessian"  # The logits are linear in these weights.
    assert fisher.data_eigenvalue_1 == pytest.approx(
        sweep(model, [batch], **options, **POINT).data_eigenvalue_1.item(), rel=1e-3
    )


def test_gauss_newton_is_refused_where_the_outputs_are_hidden():
    model, options = nets.mlp(), {"curvature": {"of": "gauss-newton"}, **POINT}
    with pytest.raises(JobError, match=r"a \[measure\] hides those outputs"):
        sweep(
            model, nets.batches(), measure=lambda m, batch: LOSS(m(batch[0]), batch[1]), **options
        )
    with pytest.raises(JobError, match="reads the weights itself"):
        sweep(
            model,
            nets.batches([9]),
            lambda z, y: LOSS(z, y) + model[0].weight.square().sum(),
            **options,
        )


class TestAdamsState:
    def scales(self, path, model):
        found = adam_scales(path, model, [name for name, _ in model.named_parameters()])
        return torch.cat([each.flatten() for each in found.values()]).double()

    def test_a_plain_checkpoint_is_part_of_the_job(self, folder):
        adam = trained(model := seeded(nets.mlp))
        checkpoint = {"model": model.state_dict(), "optim": adam.state_dict()}
        torch.save(checkpoint, folder.path / "last.pt")
        tables = {"model": {"call": "nets:mlp", "checkpoint": "last.pt"}, "grid": None}
        found = folder.run(curvature=REPORT | {"preconditioner": "adam"}, **tables)
        scale = scale_of(model, adam)
        assert_agrees(found, model, scale[:, None] * dense(model, "hessian") * scale, "test")
        assert "test_layer_trace@2" in cli("status", folder.store).stdout
        checkpoint["optim"]["state"][0]["exp_avg_sq"] *= 2
        torch.save(checkpoint, folder.path / "last.pt")
        assert "these differ: curvature" in cli("run", folder.job, "--inline").stderr

    @pytest.mark.heavy
    @pytest.mark.filterwarnings("ignore")
    def test_a_lightning_checkpoint(self, tmp_path):
        class Module(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.net = Tied()

            def training_step(self, batch):
                return LOSS(self.net(batch[0]), batch[1])

            def configure_optimizers(self):
                return torch.optim.Adam(self.parameters())

        trainer = lightning.Trainer(
            max_epochs=1, barebones=True, accelerator="cpu", default_root_dir=tmp_path
        )
        trainer.fit(
            module := Module(), torch.utils.data.DataLoader(nets.batches(), batch_size=None)
        )
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        expected = scale_of(module, trainer.optimizers[0])
        torch.testing.assert_close(
            self.scales(tmp_path / "last.ckpt", module.net), expected, rtol=1e-5, atol=0
        )

    @pytest.mark.heavy
    @pytest.mark.filterwarnings("ignore")
    def test_a_trainers_folder(self, tmp_path):
        arguments = transformers.TrainingArguments(
            tmp_path, max_steps=2, use_cpu=True, weight_decay=0.1, report_to=[]
        )
        rows = [{"input_ids": ids, "labels": ids} for ids in IDS]
        (trainer := transformers.Trainer(model := gpt2(), arguments, train_dataset=rows)).train()
        expected = scale_of(model, trainer.optimizer.optimizer)
        torch.testing.assert_close(
            self.scales(tmp_path / "checkpoint-2", model), expected, rtol=1e-5, atol=0
        )

    @pytest.mark.parametrize("named", [False, True])
    def test_groups_of_the_same_shapes_need_names(self, tmp_path, named):
        model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4))
        entries = list(nn.DataParallel(model).named_parameters() if named else model.parameters())
        adam = torch.optim.Adam([{"params": entries[2:]}, {"params": entries[:2]}])
        model(torch.randn(5, 4)).square().sum().backward()
        adam.step()
        torch.save(adam.state_dict(), path := tmp_path / "adam.pt")
        if named:
            torch.testing.assert_close(
                self.scales(path, model), scale_of(model, adam), rtol=1e-5, atol=0
            )
        else:
            with pytest.raises(JobError, match=r"more than one way.*named_parameters"):
                self.scales(path, model)

    def test_what_is_missing_is_named(self, tmp_path):
        model, path = nets.mlp(), tmp_path / "state.pt"
        for optimizer, message in [
            (torch.optim.SGD(model.parameters(), momentum=0.9), "no state of Adam"),
            (torch.optim.Adam(model[2].parameters()), "no second moment for 0.weight, 0.bias"),
        ]:
            model(torch.randn(5, 4)).sum().backward()
            optimizer.step()
            torch.save(optimizer.state_dict(), path)
            with pytest.raises(JobError, match=message):
                self.scales(path, model)

    @given(st.lists(st.tuples(st.integers(1, 3), st.integers(0, 2)), min_size=1, max_size=7))
    def test_a_single_matching_is_the_true_one(self, parameters):
        """Each parameter has a size and a group. The optimiser lacks those of group 2."""
        members = [[n for n, (_, g) in enumerate(parameters) if g == group] for group in (0, 1)]
        shapes = [(size,) for size, _ in parameters]
        found = matchings([[shapes[n] for n in group] for group in members], shapes)
        truth = {(g, slot): n for g, group in enumerate(members) for slot, n in enumerate(group)}
        assert len(found) == 2 or found == [truth]


SLOW = """
import nets, os, time
def dawdle(gradient):
    with open(f"busy {os.getpid()}", "a") as log:
        log.write("x")
    time.sleep(0.01)
def build():
    model = nets.mlp(hidden=16)
    def note(module, inputs, outputs):
        if outputs.requires_grad:
            outputs.register_hook(dawdle)
    model.register_forward_hook(note)
    return model
"""


@pytest.mark.heavy
def test_workers_share_all_three_and_outlive_one_another(folder):
    adam = trained(model := seeded(lambda: nets.mlp(hidden=16)), named=True)
    torch.save({"model": model.state_dict(), "adam": adam.state_dict()}, folder.path / "last.pt")
    curvature = REPORT | {"of": "gauss-newton", "preconditioner": "adam"}
    tables = {
        "model": {"call": "mine:build", "checkpoint": "last.pt"},
        "curvature": curvature,
        "grid": None,
    }
    driver = spawn("run", folder.write(CLASSIFIER | tables, SLOW), "--workers", 2)
    while len(busy := list(folder.path.glob("busy *"))) < 2:
        assert driver.poll() is None
        time.sleep(0.02)
    os.kill(int(min(busy, key=lambda file: file.stat().st_size).name.split()[1]), signal.SIGKILL)
    assert "Lost a worker" in finish(driver)[1]
    scale = scale_of(model, adam)
    matrix = scale[:, None] * dense(model, "gauss-newton") * scale
    assert_agrees(open_landscape(folder.store), model, matrix, "test")
