"""A metric is its value over the whole split, whatever the batches look like."""

import copy
import types
from collections import namedtuple

import nets
import numpy as np
import pytest
import torch
from support import moved, plain_metrics, plain_surface, seeded
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from landscape_service import JobError, open_directions, sweep

pytestmark = pytest.mark.usefixtures("device")

SMALL = {"x": (-1, 1, 3), "y": (-1, 1, 3)}


def at_origin(model, batches, *loss, name="data_loss", **options):
    return sweep(model, batches, *loss, x=(0, 1, 2), y=None, **options)[name].values[0]


def test_values_belong_to_their_coordinates_on_an_uneven_grid(folder):
    result = folder.run()
    model, stacks = seeded(nets.mlp), open_directions(folder.store)
    expected = plain_surface(model, stacks, result, lambda m: plain_metrics(m, nets.batches()))
    assert result.test_loss.dims == ("x", "y")
    np.testing.assert_array_equal(result.y, np.linspace(-0.5, 2, 5))
    np.testing.assert_allclose(result.test_loss, expected[..., 0], rtol=1e-5)
    np.testing.assert_allclose(result.test_accuracy, expected[..., 1], rtol=1e-12)


def test_dropout_is_off_and_the_callers_model_is_kept():
    model = nets.batchnorm_net().train()
    model[1].running_mean += 0.3
    before = copy.deepcopy(model.state_dict())
    first, second = (sweep(model, nets.batches(), nn.CrossEntropyLoss(), **SMALL) for _ in range(2))
    assert all(module.training for module in model.modules())
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    np.testing.assert_array_equal(first.data_loss, second.data_loss)
    assert np.isfinite(first.data_loss).all()
    assert first.data_loss[1, 1] == pytest.approx(plain_metrics(model, nets.batches())[0])


@pytest.mark.parametrize(
    "loss",
    [
        nn.CrossEntropyLoss(),
        nn.CrossEntropyLoss(reduction="sum"),
        nn.CrossEntropyLoss(weight=torch.tensor([0.1, 1.0, 5.0]), label_smoothing=0.1),
        nn.CrossEntropyLoss(ignore_index=1),
        nn.MultiMarginLoss(),
        F.cross_entropy,
        lambda outputs, y: F.cross_entropy(outputs, y),
        lambda outputs, y: F.cross_entropy(outputs, y, reduction="sum").item(),
    ],
)
@pytest.mark.parametrize("sizes", [(7, 7, 2), (1,) * 9])
def test_batches_combine_into_the_loss_over_all_samples(loss, sizes):
    model = nets.mlp()
    ((x, y),) = nets.batches([sum(sizes)])
    with torch.no_grad():
        expected = float(loss(model(x), y))
    assert at_origin(model, nets.batches(sizes), loss) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "loss", [nn.NLLLoss(), lambda out, y: F.nll_loss(out, y)], ids=["torch", "custom"]
)
def test_padding_counts_for_nothing(loss):
    class Given(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = nn.Parameter(torch.ones(1, 1))

        def forward(self, x):
            return x * self.scale

    def batch(value, labels):
        return torch.full((4, 2), -value), torch.tensor(labels)

    batches = [
        batch(4.0, [0, -100, -100, -100]),
        batch(0.0, [0, 1, -100, 0]),
        batch(9.0, [-100] * 4),
    ]
    if not isinstance(loss, nn.Module):  # Trials need samples that differ.
        batches[1][0][0] -= 3
        batches[1][0][1] += 3
    assert at_origin(Given(), batches, loss) == pytest.approx(1.0)


def rmse(outputs, targets):
    return (outputs - targets).square().mean().sqrt()


def test_a_loss_that_couples_samples_must_say_how_it_combines():
    model, x, y = nn.Linear(4, 1), torch.randn(3000, 4), torch.randn(3000, 1)
    batches = list(zip(x.split(2000), y.split(2000), strict=True))
    with pytest.raises(JobError, match=r"neither a sum nor a mean.*combine"):
        at_origin(model, batches, rmse)
    with torch.no_grad():
        first, second = (rmse(model(a), b).item() for a, b in batches)
        whole = rmse(model(x), y).item()
    expected = {"mean": (2 * first + second) / 3, "sum": first + second, "whole": whole}
    for combine, value in expected.items():
        assert at_origin(model, batches, rmse, combine=combine) == pytest.approx(value, rel=1e-6)
    assert at_origin(model, [(x, y)], rmse) == pytest.approx(whole, rel=1e-6)


def test_a_perfect_fit_does_not_pass_rmse_off_as_a_mean():
    model, x = nn.Linear(4, 1), torch.randn(20, 4)
    batches = [(part, model(part).detach()) for part in x.split(10)]
    with pytest.raises(JobError, match="combine"):
        at_origin(model, batches, rmse)


def test_a_measure_may_return_several_metrics_and_their_weight():
    def measure(model, batch):
        x, y = batch
        kept = y != 0
        return {
            "loss": F.cross_entropy(model(x)[kept], y[kept]),
            "size": x[kept].mean(),
            "weight": kept.sum(),
        }

    model, ((x, y),) = nets.mlp(), nets.batches([16])
    result = sweep(model, nets.batches(), measure=measure, **SMALL)
    assert result.data_loss[1, 1] == pytest.approx(
        plain_metrics(model, [(x[y != 0], y[y != 0])])[0]
    )
    assert result.data_size[0, 0] == pytest.approx(x[y != 0].mean().item())


def test_more_metrics_and_splits_come_from_the_same_job(folder):
    code = (
        "def margin(outputs, targets, power):\n    return outputs.max(1).values.pow(power).mean()"
    )
    data = {
        "train": {"call": "nets:batches", "args": {"seed": 1}},
        "test": {"call": "nets:batches"},
    }
    result = folder.run(
        code=code, data=data, metrics={"margin": {"call": "mine:margin", "args": {"power": 2}}}
    )
    model = seeded(nets.mlp)
    for split, seed in (("train", 1), ("test", 0)):
        ((x, _),) = nets.batches([16], seed)
        expected = model(x).max(1).values.square().mean().item()
        assert result[f"{split}_margin"].isel(x=1, y=0) != pytest.approx(expected)
        shifted = moved(model, open_directions(folder.store), 0, -0.5)
        expected = shifted(x.double()).max(1).values.square().mean().item()
        assert result[f"{split}_margin"].isel(x=1, y=0) == pytest.approx(expected, rel=1e-5)


def test_class_weights_can_be_given_in_the_job_file(folder):
    loss = {"call": "torch.nn:CrossEntropyLoss", "args": {"weight": [1, 2, 9]}}
    result = folder.run(loss=loss, grid={"x": {"min": 0, "max": 1, "points": 2}})
    ((x, y),) = nets.batches([16])
    expected = F.cross_entropy(seeded(nets.mlp)(x), y, torch.tensor([1.0, 2, 9]))
    assert result.test_loss[0] == pytest.approx(expected.item())


def test_shuffled_augmented_and_one_shot_data_is_drawn_once():
    model, ((x, y),) = nets.mlp(), nets.batches([16])
    directions = [[torch.zeros_like(p) for p in model.parameters()]]
    directions[0][-1] += 1  # The same for every class, so the loss is flat.

    def augment(samples):
        inputs, labels = map(torch.stack, zip(*samples, strict=True))
        return inputs + torch.randn_like(inputs) + np.random.rand(), labels

    def line(loader):
        return sweep(
            model, loader, F.cross_entropy, directions=directions, x=(-1, 1, 5), y=None
        ).data_loss

    loader = DataLoader(TensorDataset(x, y), 5, shuffle=True, collate_fn=augment)
    first = line(loader)
    np.testing.assert_allclose(first, first[0].item(), rtol=1e-6)
    np.testing.assert_array_equal(first, line(loader))
    np.testing.assert_allclose(
        line(iter(nets.batches())), plain_metrics(model, [(x, y)])[0], rtol=1e-6
    )


def test_a_loader_that_reuses_its_buffer_loses_no_batch():
    def recycling():
        buffer = torch.empty(8, 4)
        for x, y in nets.batches([8, 8]):
            yield buffer.copy_(x), y.numpy()

    model = nets.mlp()
    expected = plain_metrics(model, nets.batches([8, 8]))[0]
    assert at_origin(model, recycling(), F.cross_entropy) == pytest.approx(expected)


class TwoInputs(nn.Module):
    def __init__(self, wrap=lambda logits: logits):
        super().__init__()
        self.inner, self.wrap = nets.mlp(), wrap

    def forward(self, left, right):
        return self.wrap(self.inner(torch.cat([left, right], 1)))


Sample = namedtuple("Sample", "left right label")


@pytest.mark.parametrize(
    "form",
    [
        lambda a, b, y: (a, b, y),
        lambda a, b, y: [(a, b), y],
        lambda a, b, y: ({"left": a, "right": b}, y),
        lambda a, b, y: {"left": a, "right": b, "labels": y, "file": ["name"] * len(y)},
        Sample,
    ],
)
@pytest.mark.parametrize(
    "wrap", [lambda z: z, lambda z: {"logits": z}, lambda z: types.SimpleNamespace(logits=z)]
)
def test_batches_and_outputs_come_in_many_forms(form, wrap):
    model = TwoInputs(wrap)
    batches = [form(x[:, :1], x[:, 1:], y) for x, y in nets.batches()]
    expected = plain_metrics(model.inner, nets.batches())[0]
    assert at_origin(model, batches, nn.CrossEntropyLoss()) == pytest.approx(expected)
    assert at_origin(model, batches, lambda z, y: F.cross_entropy(z, y)) == pytest.approx(expected)


def test_a_model_may_return_its_own_loss():
    class Regressor(nn.Linear):
        def forward(self, x, labels):
            return {"loss": F.l1_loss(super().forward(x), labels)}

    model, x, y = Regressor(4, 2), torch.randn(16, 4), torch.randn(16, 2)
    batches = [{"x": a, "labels": b} for a, b in zip(x.split(7), y.split(7), strict=True)]
    assert at_origin(model, batches) == pytest.approx(model(x, y)["loss"].item())


@pytest.mark.parametrize("marked_in_data", [False, True])
def test_a_float64_pinn(marked_in_data):
    def residual(model, x):
        x = x if marked_in_data else x.requires_grad_()
        (slope,) = torch.autograd.grad(model(x).sum(), x)
        return (slope - 1).square().mean()

    x = torch.rand(9, 1, dtype=torch.float64, requires_grad=marked_in_data)
    space = {"kind": "parameters", "names": ["weight"]}
    model = nn.Linear(1, 1, bias=False).double()
    result = sweep(
        model, [x], measure=residual, gradients=True, space=space, x=(1 - 1e-9, 3, 9001), y=None
    )
    np.testing.assert_allclose(result.data_loss, (result.x - 1) ** 2, rtol=1e-12)


def test_changes_in_place_do_not_reach_the_next_point():
    class Careless(nn.Linear):
        def forward(self, x):
            self.calls += 1
            return super().forward(x.mul_(2)) * self.calls

    def careless_loss(outputs, targets):
        return targets.sub_(outputs).square().mean()

    model, x, y = Careless(4, 1), torch.randn(8, 4), torch.randn(8, 1)
    model.register_buffer("calls", torch.zeros(()))
    kept, space = x.clone(), {"kind": "parameters", "names": ["bias"]}
    result = sweep(model, [(x, y)], careless_loss, space=space, x=(-1, 1, 5), y=None)
    expected = [(2 * x @ model.weight.T + b - y).square().mean().item() for b in result.x.values]
    np.testing.assert_allclose(result.data_loss, expected, rtol=1e-5)
    assert torch.equal(x, kept)
    assert model.calls == 0


def test_a_model_that_samples_sees_the_same_numbers_at_every_point():
    class Noisy(nn.Linear):
        def forward(self, x):
            return super().forward(x) + torch.randn(len(x), 1, device=x.device) + np.random.rand()

    batches, space = (
        [(torch.randn(8, 4), torch.randn(8, 1))],
        {"kind": "parameters", "names": ["bias"]},
    )
    loss = sweep(Noisy(4, 1), batches, nn.MSELoss(), space=space, x=(-2, 2, 5), y=None).data_loss
    np.testing.assert_allclose(np.diff(loss, 2), 2, rtol=1e-4)


def test_half_precision_weights_are_moved_in_float32():
    model = nets.mlp().bfloat16()
    directions = [[1e-3 * p.float() for p in model.parameters()]]
    result = sweep(
        model, nets.batches(), F.cross_entropy, directions=directions, x=(0, 1, 2), y=None
    )
    scaled = copy.deepcopy(model).double()
    before = plain_metrics(scaled, nets.batches())[0]
    scaled.load_state_dict({k: v * 1.001 for k, v in scaled.state_dict().items()})
    change = plain_metrics(scaled, nets.batches())[0] - before
    assert np.diff(result.data_loss)[0] == pytest.approx(change, rel=0.01)
    assert model[0].weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("batches", "loss", "message"),
    [
        ([], F.cross_entropy, "data.data is empty"),
        ([(torch.zeros(0, 4), torch.zeros(0))], F.cross_entropy, "is empty"),
        (TensorDataset(torch.zeros(3, 4)), F.cross_entropy, "DataLoader"),
        (nets.batches()[0], F.cross_entropy, "in a list"),
        (nets.batches(), nn.CrossEntropyLoss(reduction="none"), "reduction"),
        (nets.batches(), lambda z, y: z, r"one number.*\[7, 3\]"),
        ([(torch.zeros(3, 4), torch.zeros(3))], nn.MSELoss(), "broadcast"),
        (nets.batches(), None, "names no loss"),
    ],
)
def test_unusable_data_and_losses_are_refused(batches, loss, message):
    with pytest.raises(JobError, match=message):
        sweep(nets.mlp(), batches, loss)


def test_a_model_that_keeps_state_between_calls_is_refused():
    generator = np.random.default_rng(0)
    with pytest.raises(JobError, match="one point twice"):
        sweep(nets.mlp(), nets.batches([8]), lambda z, y: z.sum() + generator.random(), **SMALL)


def test_data_past_the_memory_budget_is_streamed_from_disk(monkeypatch):
    model = nets.mlp()
    expected = sweep(model, nets.batches(), F.cross_entropy, **SMALL)
    for module in ("objective.batches", "evaluate.replica"):
        monkeypatch.setattr(f"landscape_service.{module}.free_memory", lambda _: 800)
    monkeypatch.setattr("landscape_service.objective.batches._SEGMENT_BYTES", 10)
    mapped = []
    monkeypatch.setattr(
        np, "memmap", lambda *a, real=np.memmap, **k: mapped.append(1) or real(*a, **k)
    )
    found = sweep(model, nets.batches(), F.cross_entropy, **SMALL)
    assert len(mapped) == 2
    np.testing.assert_array_equal(found.data_loss, expected.data_loss)


def test_sorted_data_does_not_pass_a_weighted_mean_off_as_a_plain_one():
    weights = torch.tensor([0.1, 1.0, 5.0])
    batches = [(torch.randn(8, 4), torch.full((8,), label)) for label in range(3)]
    with pytest.raises(JobError, match="combine"):
        at_origin(nets.mlp(), batches, lambda z, y: F.cross_entropy(z, y, weights))


def test_a_mean_that_could_be_over_samples_or_steps_is_refused_unless_torch_says():
    model = nn.Linear(4, 1)
    pairs = [(torch.randn(8, steps, 4), torch.rand(8, steps, 1)) for steps in (2, 9)]
    batches = [{"x": x, "goal": y, "id": torch.arange(8)} for x, y in pairs]
    with pytest.raises(JobError, match="more than one way"):
        at_origin(model, batches, measure=lambda m, b: F.mse_loss(m(b["x"]), b["goal"]))
    x, y = (torch.cat(parts, 1) for parts in zip(*pairs, strict=True))
    loss = F.binary_cross_entropy_with_logits
    assert at_origin(model, pairs, loss) == pytest.approx(loss(model(x), y).item())


class Masked(nn.Linear):
    def forward(self, x, mask=None):
        return super().forward(x if mask is None else x * mask)


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y, index: (x, y, index),
        lambda x, y, index: (x, y.byte(), ["name"] * len(y)),
        lambda x, y, index: {"image": x, "label": y, "idx": index},
    ],
)
def test_an_index_is_neither_input_nor_target(form):
    class Subclass(nn.CrossEntropyLoss):
        pass

    model, indices = Masked(4, 16), torch.arange(16).split(7)
    batches = [form(*batch, index) for batch, index in zip(nets.batches(), indices, strict=True)]
    result = sweep(model, batches, Subclass(torch.ones(16)), **SMALL).isel(x=1, y=1)
    found = result.data_loss.item(), result.data_accuracy.item()
    assert found == pytest.approx(plain_metrics(model, nets.batches()))


def test_a_mask_under_another_name_is_not_dropped():
    batches = [{"x": x, "attention_mask": x > 0, "label": y} for x, y in nets.batches()]
    with pytest.raises(JobError, match="attention_mask"):
        at_origin(Masked(4, 3), batches, F.cross_entropy)


@pytest.mark.heavy
@pytest.mark.parametrize("is_planned", [False, True])
def test_what_a_model_caches_does_not_outlive_its_point(is_planned, device):
    points = {"cpu": 9001, "gpu": 401}[device] if is_planned else 3

    class Caching(nn.Linear):
        def train(self, mode=True):
            self.cache = {} if mode else self.cache
            return super().train(mode)

        def forward(self, x):
            self.penalty = self.bias.square().sum()
            return x @ self.weight.T + self.cache.setdefault("bias", 2 * self.bias)

    model, x = Caching(4, 1).train().eval(), torch.randn(8, 4)
    model(x)
    space = {"kind": "parameters", "names": ["bias"]}
    result = sweep(
        model,
        [x],
        lambda z, _: 9 + z.mean() + 0.01 * model.penalty,
        space=space,
        x=(-1, 1, points),
        y=None,
        numerics={"precision": "float32"},
    )
    expected = 9 + (x @ model.weight.T).mean().item() + 2 * result.x + 0.01 * result.x**2
    np.testing.assert_allclose(result.data_loss, expected, rtol=1e-6)
