import copy
import json
import tracemalloc
from contextlib import nullcontext

import nets
import numpy as np
import pytest
import torch
from scipy import stats
from support import CLASSIFIER, axis, moved, plain_metrics, plain_surface, seeded
from torch import nn
from torch.nn import functional as F
from torch.optim.swa_utils import update_bn

from landscape_service import JobError, RunError, open_directions, sweep
from landscape_service.objective.vary import select
from landscape_service.spaces.anchor import Anchor
from landscape_service.spaces.random import random_space
from landscape_service.spaces.span import span_of

SMALL = {"x": (-1, 1, 3), "y": (-1, 1, 3)}


def space_of(result):
    return json.loads(result.attrs["space"])


def vectors(stacks, model):
    """The directions as rows over all the model's parameters."""
    count = len(next(iter(stacks.values())))
    parts = [stacks.get(n, np.zeros((count, *p.shape))) for n, p in model.named_parameters()]
    return np.hstack([np.reshape(part, (count, -1)) for part in parts])[1:]


def flat(model):
    return nn.utils.parameters_to_vector(model.parameters()).detach().double().numpy()


def test_filters_have_the_norms_of_the_weights_and_gaussian_entries():
    model = nn.Sequential(
        nn.Conv2d(40, 12, 5), nn.BatchNorm2d(12), nn.ConvTranspose2d(12, 6, 3, groups=2)
    )
    model[0].weight.data *= torch.arange(1, 13).view(-1, 1, 1, 1)
    subspace = random_space(model, select(model), 2)
    assert list(subspace.stacks) == ["0.weight", "2.weight"]
    origin, x, y = subspace.stacks["0.weight"].flatten(2)
    torch.testing.assert_close(x.norm(dim=1), origin.norm(dim=1))
    assert stats.kstest((x / x.std(1, keepdim=True)).flatten(), "norm").pvalue > 0.01
    assert abs(subspace.space.facts["cosine"]) < 0.05
    origin, x, y = subspace.stacks["2.weight"]
    for group, unit in np.ndindex(2, 3):
        inputs = slice(6 * group, 6 * group + 6)
        torch.testing.assert_close(y[inputs, unit].norm(), origin[inputs, unit].norm())


@pytest.mark.parametrize(
    ("normalize", "biases"), [("layer", False), ("layer", True), ("unit", False)]
)
def test_other_normalisations(normalize, biases):
    model = nn.Linear(5, 4)
    stacks = random_space(model, select(model), 1, normalize=normalize, biases=biases).stacks
    assert ("bias" in stacks) == (biases or normalize == "unit")
    for origin, direction in stacks.values():
        assert direction.norm().item() == pytest.approx(
            1 if normalize == "unit" else origin.norm().item(), rel=1e-5
        )


def test_axes_are_independent_even_with_three_weights():
    model = nn.Linear(3, 1)
    for seed in range(30):
        subspace = random_space(model, select(model), 2, seed)
        cosine = F.cosine_similarity(*subspace.stacks["weight"][1:]).item()
        assert abs(cosine) <= 0.5
        assert subspace.space.facts["cosine"] == pytest.approx(cosine, abs=1e-6)


def test_a_seed_fixes_the_directions_whatever_the_global_generator_does():
    model = nets.mlp()

    def direction(seed):
        torch.rand(3)
        return random_space(model, select(model), 2, seed).stacks["0.weight"]

    assert torch.equal(direction(4), direction(4))
    assert not torch.equal(direction(4), direction(5))


def test_only_what_vary_matches_moves(folder):
    folder.run(model={"call": "nets:mlp", "vary": ["2.*"]})
    assert list(open_directions(folder.store)) == ["2.weight"]


@pytest.mark.parametrize(
    ("vary", "message"),
    [(["*.bias"], "biases = true"), (["0.wieght"], "Did you mean '0.weight'"), ([], "empty")],
)
def test_a_flat_picture_is_refused(folder, vary, message):
    assert message in folder.refusal(model={"call": "nets:mlp", "vary": vary})


def test_direction_files_are_matched_by_name(folder):
    model = seeded(nets.batchnorm_net)
    given = [seeded(nets.batchnorm_net, seed).state_dict() for seed in (1, 2)]
    for name, direction in zip("ab", given, strict=True):
        torch.save(dict(reversed(direction.items())), folder.path / f"{name}.pt")
    tables = {
        "model": {"call": "nets:batchnorm_net"},
        "space": {"kind": "file", "paths": ["a.pt", "b.pt"]},
    }
    assert "holds BatchNorm statistics" in folder.refusal(**tables)
    result = folder.run(numerics={"batchnorm": "stored"}, **tables)
    stacks = {n: torch.stack([p, given[0][n], given[1][n]]) for n, p in model.named_parameters()}
    expected = plain_surface(model, stacks, result, lambda m: plain_metrics(m, nets.batches())[0])
    np.testing.assert_allclose(result.test_loss, expected, rtol=1e-5)


def test_a_direction_of_the_wrong_shape_is_refused(folder):
    torch.save(nets.mlp(hidden=9).state_dict(), folder.path / "a.pt")
    message = folder.refusal(space={"kind": "file", "paths": ["a.pt", "a.pt"]})
    assert "a.pt" in message
    assert "0.weight ([9, 4] in the file, [8, 4] in the model)" in message


def test_parameters_are_the_axes_themselves():
    model, space = nets.mlp(), {"kind": "parameters", "names": ["2.bias[-1]", "0.weight[5, 1]"]}
    result = sweep(model, nets.batches(), F.cross_entropy, space=space, x=(2, 3, 2), y=(-4, 4, 3))
    model[2].bias.data[2], model[0].weight.data[5, 1] = 3, -4
    assert result.data_loss[1, 0] == pytest.approx(plain_metrics(model, nets.batches())[0])


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("0.weight[8,0]", r"\[8, 4\]"),
        ("0.weight[0]", "each dimension"),
        ("0.wait", "0.weight"),
        ("2.bias[0]", "twice"),
    ],
)
def test_bad_parameter_names(name, message):
    with pytest.raises(JobError, match=message):
        sweep(
            nets.mlp(),
            nets.batches(),
            F.cross_entropy,
            space={"kind": "parameters", "names": ["2.bias[0]", name]},
        )


class TestCheckpoints:
    TRAIN = nets.batches([6, 6, 4], seed=1)

    @pytest.fixture
    def models(self, folder):
        models = [seeded(nets.batchnorm_net, seed) for seed in (1, 2, 3)]
        for name, model in zip("abc", models, strict=True):
            model(torch.randn(9, 4) * 3)
            torch.save(model.state_dict(), folder.path / f"{name}.pt")
        return models

    def job(self, names, **tables):
        train = {"call": "nets:batches", "args": {"sizes": [6, 6, 4], "seed": 1}}
        return CLASSIFIER | {
            "model": {"call": "nets:batchnorm_net"},
            "data": {"test": {"call": "nets:batches"}, "train": train},
            "space": {"kind": "checkpoints", "paths": [f"{name}.pt" for name in names]},
            "grid": {"x": {"points": 3}} | ({"y": {"points": 3}} if len(names) == 3 else {}),
            **tables,
        }

    def recomputed(self, model):
        model[3].p = 0.0
        update_bn([x.to(model[0].weight.dtype) for x, _ in self.TRAIN], model)
        return plain_metrics(model, nets.batches())[0]

    def halfway(self, first, second):
        middle, ends = nets.batchnorm_net(), (first.state_dict(), second.state_dict())
        state = {name: (ends[0][name] + ends[1][name]) / 2 for name in ends[0]}
        middle.load_state_dict(
            state | {"1.running_var": (first[1].running_var * second[1].running_var).sqrt()}
        )
        return middle

    def test_statistics_are_recomputed_along_a_line(self, folder, models):
        result = folder.run(self.job("ab"))
        path = [models[0], self.halfway(*models[:2]), models[1]]
        np.testing.assert_array_equal(result.x, [0, 0.5, 1])
        np.testing.assert_allclose(result.test_loss, list(map(self.recomputed, path)), rtol=1e-5)

    def test_interpolated_statistics_meet_the_checkpoints(self, folder, models):
        result = folder.run(self.job("ab", numerics={"batchnorm": "interpolate"}))
        path = [models[0], self.halfway(*models[:2]), models[1]]
        np.testing.assert_allclose(
            result.test_loss, [plain_metrics(m, nets.batches())[0] for m in path], rtol=1e-5
        )

    def test_stored_statistics_are_the_first_checkpoints(self, folder, models):
        result = folder.run(self.job("ab", numerics={"batchnorm": "stored"}))
        models[1][1].running_mean, models[1][1].running_var = (
            models[0][1].running_mean,
            models[0][1].running_var,
        )
        assert result.test_loss[2] == pytest.approx(
            plain_metrics(models[1], nets.batches())[0], rel=1e-5
        )

    @pytest.mark.heavy
    def test_three_checkpoints_reproduce_their_losses_at_their_landmarks(self, folder, models):
        result = folder.run(self.job("abc"))
        first, second, third = marks = space_of(result)["landmarks"]
        assert (first["x"], first["y"], second["y"]) == (0, 0, 0)
        assert second["x"] == pytest.approx(np.linalg.norm(flat(models[1]) - flat(models[0])))
        assert result.y.values[[0, -1]] == pytest.approx([-0.2 * third["y"], 1.2 * third["y"]])
        axes = vectors(open_directions(folder.store), models[0])
        np.testing.assert_allclose(axes @ axes.T, np.eye(2), atol=1e-6)
        for mark, model in zip(marks, models, strict=True):
            grid = {name: axis(mark[name], mark[name], 1) for name in "xy"}
            there = folder.run(self.job("abc", grid=grid, output=f"{mark['name']}.zarr"))
            assert there.test_loss.item() == pytest.approx(self.recomputed(model), rel=1e-5)

    def test_degenerate_jobs_are_refused(self, folder, models):
        torch.save(self.halfway(*models[:2]).state_dict(), folder.path / "m.pt")
        assert "collinear" in folder.refusal(self.job("abm"))
        assert "identical" in folder.refusal(self.job("aa"))
        assert "[data.train]" in folder.refusal(self.job("ab", data=CLASSIFIER["data"]))


def test_pca_agrees_with_a_dense_svd(folder):
    models = [seeded(nets.mlp, seed) for seed in range(12)]
    for epoch, model in enumerate(models):
        torch.save(model.state_dict(), folder.path / f"epoch_{epoch}.pt")
    result = folder.run(
        space={"kind": "pca", "paths": "epoch_*.pt"}, grid={"x": {"points": 3}, "y": {"points": 4}}
    )
    offsets = np.stack([flat(model) - flat(models[-1]) for model in models])
    _, singular, right = np.linalg.svd(offsets)
    stacks, space = open_directions(folder.store), space_of(result)
    axes = vectors(stacks, models[0])
    np.testing.assert_allclose(np.abs(axes @ right[:2].T), np.eye(2), atol=1e-5)
    assert space["facts"]["explained_variance"] == pytest.approx(
        (singular**2 / (singular**2).sum())[:2]
    )
    for epoch, (mark, offset) in enumerate(zip(space["landmarks"], offsets, strict=True)):
        assert mark["name"] == f"epoch_{epoch}.pt"
        assert [mark["x"], mark["y"]] == pytest.approx(axes @ offset, abs=1e-5)
        assert mark["distance"] == pytest.approx(
            np.linalg.norm(offset - offset @ axes.T @ axes), abs=1e-5
        )
        assert mark["test_loss"] == pytest.approx(plain_metrics(models[epoch], nets.batches())[0])
    corner = moved(models[0], stacks, result.x[0].item(), result.y[0].item())
    assert result.test_loss[0, 0] == pytest.approx(
        plain_metrics(corner, nets.batches())[0], rel=1e-5
    )


def test_the_memory_of_a_span_does_not_grow_with_its_checkpoints():
    model = nn.Linear(1000, 1000)

    def peak(count):
        tracemalloc.start()
        states = ({"weight": torch.randn(1000, 1000)} for _ in range(count))
        with span_of(Anchor(model, select(model)), states) as span:
            span.gram()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(40) < 1.2 * peak(10) < 40 * 4e6 / 2


class TestHessian:
    def quadratic(self, eigenvalues, **space):
        size = len(eigenvalues)
        rotation = torch.linalg.qr(torch.randn(size, size, dtype=torch.float64)).Q
        matrix = rotation @ torch.tensor(eigenvalues).double().diag() @ rotation.T
        model = nn.ModuleDict(
            {"used": nn.Linear(size, 1, bias=False), "unused": nn.Linear(2, 2)}
        ).double()

        def measure(model, _):
            return 0.5 * model["used"].weight @ matrix @ model["used"].weight.T

        return sweep(
            model, [torch.zeros(1)], measure=measure, space={"kind": "hessian", **space}, **SMALL
        )

    @pytest.mark.parametrize("padding", [0, 40])
    @pytest.mark.parametrize(
        ("eigenvalues", "which", "expected"),
        [
            ([-5, 3, 1], "largest", [3, 1]),
            ([-5, 3, 1], "extremes", [3, -5]),
            ([4, 4, 1], "largest", [4, 4]),
            ([4, 2, 1], "extremes", [4, 0]),
        ],
    )
    def test_known_spectra(self, eigenvalues, which, expected, padding):
        result = self.quadratic([*eigenvalues, *np.linspace(0.1, 0.9, padding)], which=which)
        facts = space_of(result)["facts"]
        assert facts["eigenvalues"] == pytest.approx(expected, abs=1e-7)
        assert max(facts["residuals"]) < 1e-6
        assert np.diff(result.data_loss[:, 1], 2) == pytest.approx(expected[0])

    def test_no_convergence_is_an_error(self):
        with pytest.raises(RunError, match="did not converge"):
            self.quadratic(list(np.linspace(0, 1, 400) ** 0.1), restarts=1)

    @pytest.mark.parametrize("attention", [False, True])
    def test_axes_agree_with_a_dense_eigendecomposition(self, tmp_path, attention):
        class Attending(nn.Module):
            def __init__(self):
                super().__init__()
                self.embed, self.head = nn.Linear(1, 4), nn.Linear(4, 3)

            def forward(self, x):
                tokens = self.embed(x[:, None, :, None])
                return self.head(
                    F.scaled_dot_product_attention(tokens, tokens, tokens).mean((1, 2))
                )

        model = Attending() if attention else nets.mlp()
        space = {"kind": "hessian"}
        result = sweep(
            model, nets.batches(), F.cross_entropy, space=space, output=tmp_path / "out", **SMALL
        )
        axes, ((x, y),) = vectors(open_directions(tmp_path / "out"), model), nets.batches([16])
        shapes = {name: p.shape for name, p in model.double().named_parameters()}

        def loss(vector):
            parts = vector.split([shape.numel() for shape in shapes.values()])
            weights = {
                name: part.view(shapes[name]) for name, part in zip(shapes, parts, strict=True)
            }
            return F.cross_entropy(torch.func.functional_call(model, weights, x.double()), y)

        with nn.attention.sdpa_kernel(nn.attention.SDPBackend.MATH):
            values, dense = np.linalg.eigh(
                torch.autograd.functional.hessian(loss, torch.tensor(flat(model))).numpy()
            )
        assert space_of(result)["facts"]["eigenvalues"] == pytest.approx(values[:-3:-1], rel=1e-5)
        np.testing.assert_allclose(np.abs(axes @ dense[:, :-3:-1]), np.eye(2), atol=1e-3)


def test_complex_weights(tmp_path):
    model, x = nn.Linear(3, 2, dtype=torch.cfloat), torch.randn(5, 3, dtype=torch.cfloat)
    result = sweep(model, [x], lambda z, _: z.abs().mean(), output=tmp_path / "out", **SMALL)
    origin, first, second = torch.from_numpy(open_directions(tmp_path / "out")["weight"])
    expected = F.linear(x, origin + first - second, model.bias).abs().mean()
    assert result.data_loss[2, 0] == pytest.approx(expected.item(), rel=1e-5)


def test_normalisation_layers_stay_put_and_stacked_matrices_have_a_filter_for_each_row():
    model = nn.ModuleDict({"norm": nn.LayerNorm([4, 6]), "conv": nn.Conv1d(5, 4, 3)})
    model.experts = nn.Parameter(torch.randn(4, 6, 8) * torch.logspace(-2, 0, 6)[:, None])
    stacks = random_space(model, select(model), 1).stacks
    assert stacks.keys() == {"experts", "conv.weight"}
    torch.testing.assert_close(*stacks["experts"].norm(dim=-1))
    torch.testing.assert_close(*stacks["conv.weight"].flatten(2).norm(dim=-1))
    assert not torch.allclose(*stacks["conv.weight"].norm(dim=-1))


def test_the_difference_of_two_state_dicts_leads_to_the_second_model():
    base, tuned = nets.batchnorm_net(), nets.batchnorm_net()
    tuned(torch.randn(9, 4) * 3 + 2)
    step = {name: value - base.state_dict()[name] for name, value in tuned.state_dict().items()}
    options = {"directions": [step], "numerics": {"batchnorm": "interpolate"}}
    found = sweep(base, nets.batches(), F.cross_entropy, x=(0, 1, 2), y=None, **options)
    expected = [plain_metrics(model, nets.batches())[0] for model in (base, tuned)]
    np.testing.assert_allclose(found.data_loss, expected, rtol=1e-5)


@pytest.mark.parametrize("is_used", [True, False])
def test_integer_buffers_that_differ_between_checkpoints(tmp_path, is_used):
    class Pruned(nn.Linear):
        def __init__(self):
            super().__init__(4, 3)
            self.register_buffer("mask", torch.rand(3, 4) > 0.5)

        def forward(self, x):
            return F.linear(x, self.weight * (self.mask if is_used else 1), self.bias)

    models, paths = [Pruned(), Pruned()], [tmp_path / "a.pt", tmp_path / "b.pt"]
    for model, path in zip(models, paths, strict=True):
        torch.save(model.state_dict(), path)
    with pytest.raises(JobError, match=r"b\.pt differs .* in mask") if is_used else nullcontext():
        space = {"kind": "checkpoints", "paths": paths}
        found = sweep(Pruned(), nets.batches(), F.cross_entropy, space=space, x=2, y=None)
        assert found.data_loss[1] == pytest.approx(plain_metrics(models[1], nets.batches())[0])


def line(models, model=None, **options):
    """The loss at the ends of the line through two models."""
    space = {"kind": "checkpoints", "paths": [copy.deepcopy(m.state_dict()) for m in models]}
    model = model or copy.deepcopy(models[1])
    found = sweep(
        model, {"train": nets.batches()}, F.cross_entropy, space=space, x=2, y=None, **options
    )
    return found.train_loss.values


def own_losses(models):
    return pytest.approx([plain_metrics(model, nets.batches())[0] for model in models], rel=1e-5)


def test_a_float_buffer_moves_while_a_counter_is_shown_to_be_harmless():
    class Counted(nn.Linear):
        def __init__(self, steps):
            super().__init__(4, 3)
            self.register_buffer("scale", 5 * torch.rand(4))
            self.register_buffer("steps", torch.tensor(steps))

        def forward(self, x):
            return super().forward(x * self.scale)

    models = [Counted(1), Counted(2)]
    assert line(models) == own_losses(models)


class Tempered(nn.Linear):
    def __init__(self, temperature):
        super().__init__(4, 3)
        self.temperature, self.note = temperature, float(torch.rand(()))

    def get_extra_state(self):
        return {"temperature": self.temperature, "note": self.note}

    def set_extra_state(self, state):
        vars(self).update(state)

    def forward(self, x):
        return super().forward(x) / self.temperature


class Mixing(nn.Linear):
    def __init__(self, strength):
        super().__init__(4, 3)
        self.register_buffer("adjacency", (strength * torch.eye(4)).to_sparse())

    def forward(self, x):
        return super().forward(torch.sparse.mm(self.adjacency, x.T).T)


@pytest.mark.parametrize(("kind", "name"), [(Tempered, "_extra_state"), (Mixing, "adjacency")])
def test_what_cannot_change_along_a_line_is_refused_only_if_it_matters(kind, name):
    models = [kind(2.0), kind(2.0)]
    assert line(models, kind(1.0)) == own_losses(models)
    with pytest.raises(JobError, match=f"differs from the other checkpoints in {name}"):
        line([kind(2.0), kind(3.0)], kind(1.0))


def test_the_buffers_of_a_layer_that_vary_leaves_out_stay():
    models = [nets.mlp(), nets.mlp()]
    for model in models:
        nn.utils.parametrizations.spectral_norm(model[0])
    mixed = nn.Sequential(*models[0][:2], models[1][2])
    assert line(models, vary=["2.*"]) == own_losses([models[0], mixed])


def test_batchnorm_that_the_model_keeps_frozen_is_not_recomputed():
    class Frozen(nn.Sequential):
        def train(self, mode=True):
            super().train(mode)
            self[1].eval()
            return self

    models = [Frozen(*nets.batchnorm_net()[:3], nn.BatchNorm1d(8), nn.Linear(8, 3)) for _ in "ab"]
    for model in models:
        model[1].running_var.uniform_(4, 9)
    found = line(models)
    for model in models:
        model[3].momentum = None
        for x, _ in nets.batches():
            model.train()(x)
    assert found == own_losses(models)


def test_lazy_parameters_without_values_are_refused():
    with pytest.raises(JobError, match="lazy parameters"):
        sweep(nn.LazyLinear(3), nets.batches(), F.cross_entropy, **SMALL)


def test_a_live_model_in_half_precision_meets_its_checkpoints(tmp_path):
    models, paths = [nets.mlp(), nets.mlp()], [tmp_path / "a.pt", tmp_path / "b.pt"]
    for model, path in zip(models, paths, strict=True):
        torch.save(model.state_dict(), path)
    space = {"kind": "checkpoints", "paths": paths}
    found = sweep(nets.mlp().bfloat16(), nets.batches(), F.cross_entropy, space=space, x=2, y=None)
    expected = [plain_metrics(model, nets.batches())[0] for model in models]
    np.testing.assert_allclose(found.data_loss, expected, rtol=1e-6)


def test_no_room_for_temporary_files_is_explained(monkeypatch):
    monkeypatch.setattr("tempfile.TemporaryFile", lambda: open("/dev/full", "w+b"))  # noqa: SIM115
    model = nets.mlp()
    with pytest.raises(RunError, match="TMPDIR"), span_of(Anchor(model, select(model)), [{}]):
        pass
