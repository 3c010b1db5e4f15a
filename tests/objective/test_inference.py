"""What has one reading is inferred. What has two is refused, with the key that settles it."""

import json
from dataclasses import dataclass

import lightning
import nets
import numpy as np
import pytest
import torch
import torchmetrics
from support import cli, plain_metrics
from tiny_transformers import gpt2, padded
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset
from torch_geometric.data import Data
from torch_geometric.loader import DataLoader as GraphLoader
from torch_geometric.nn import GCNConv, global_mean_pool

from landscape_service import JobError, analyze, plot, sweep
from landscape_service.job.file import validated
from landscape_service.job.schema import SweepJob
from landscape_service.objective.scores import own_loss
from landscape_service.objective.user_code import resolve

pytestmark = pytest.mark.usefixtures("device")

LINE = {"x": (0, 1, 2), "y": None}


def origin(model, batches, *loss, **options):
    found = sweep(model, batches, *loss, **LINE, **options)
    return {
        name.partition("_")[2]: found[name].values[0] for name in json.loads(found.attrs["metrics"])
    }


def close(value):
    return pytest.approx(float(value.detach() if torch.is_tensor(value) else value), rel=1e-5)


class Shifted(nn.Linear):
    def forward(self, x, offset=0):
        return super().forward(x)[:, 0] + offset


class TestReadings:
    def test_two_that_both_run_are_refused_and_the_keys_choose(self):
        model, x, y, w = Shifted(4, 1), torch.randn(9, 4), torch.randn(9), torch.rand(9)
        with pytest.raises(JobError, match=r"(?s)more than one way.*inputs = 0, targets = 1"):
            origin(model, [(x, y, w)], nn.MSELoss())
        for keys, expected in [
            ({"inputs": 0, "targets": 1}, F.mse_loss(model(x), y)),
            ({"inputs": [0, 1]}, F.mse_loss(model(x, y), w)),
            ({"inputs": [0, -1], "targets": 1}, F.mse_loss(model(x, w), y)),
        ]:
            assert origin(model, [(x, y, w)], nn.MSELoss(), **keys)["loss"] == close(expected)

    def test_an_entry_is_never_left_out_unasked(self):
        model, ((x, y),) = nets.mlp(), nets.batches([9])
        with pytest.raises(JobError, match="only if part is left out"):
            origin(model, [(x, y, torch.rand(9))], F.cross_entropy)
        found = origin(model, [(x, y, torch.rand(9))], F.cross_entropy, targets=1)
        assert found["loss"] == close(F.cross_entropy(model(x), y))

    def test_an_optional_argument_is_no_ambiguity_if_the_other_reading_cannot_run(self):
        model, x, offset, y = Shifted(4, 1), torch.randn(9, 4), torch.randn(1), torch.randn(9)
        assert origin(model, [(x, offset, y)], nn.MSELoss())["loss"] == close(
            F.mse_loss(model(x, offset), y)
        )

    def test_two_keys_that_could_be_the_targets(self):
        model, ((x, y),) = nets.mlp(), nets.batches([9])
        batches = [{"image": x, "label": y, "target": y.roll(1)}]
        with pytest.raises(JobError, match="more than one way"):
            origin(model, batches, F.cross_entropy)
        assert origin(model, batches, F.cross_entropy, targets="target")["loss"] == close(
            F.cross_entropy(model(x), y.roll(1))
        )

    def test_lengths_under_another_name_are_not_taken_for_an_index(self):
        x, y = torch.randn(9, 4), torch.randn(9)
        with pytest.raises(JobError, match="more than one way"):
            origin(Shifted(4, 1), [{"x": x, "steps": torch.arange(9) % 3, "y": y}], nn.MSELoss())

    def test_keys_in_a_job_file_reach_inside_and_differ_by_split(self, folder):
        code = "import nets\ndef nested():\n    return [{'a': {'b': x}, 'goal': y} "
        code += "for x, y in nets.batches()]"
        keyed = {"call": "mine:nested", "inputs": "a.b", "targets": "goal"}
        result = folder.run(code=code, data={"test": {"call": "nets:batches"}, "other": keyed})
        np.testing.assert_allclose(result.other_loss, result.test_loss, rtol=1e-6)
        report = cli("check", folder.job).stdout
        assert (
            "other: 16 samples in 3 batches; model(batch['a']['b']), against batch['goal']"
            in report
        )
        assert (
            "accuracy: a mean over labels other than -100, with classes on the second axis; higher"
            in report
        )
        job = folder.write(output="b", data={"test": keyed | {"targets": "gaol"}})
        assert "`targets` names 'gaol'" in cli("check", job).stderr

    def test_a_later_batch_with_more_entries_loses_none(self):
        model, x, y = Shifted(4, 1), torch.randn(9, 4), torch.randn(9)
        batches = [{"x": x, "y": y}, {"x": x, "offset": y, "y": y}]
        expected = (F.mse_loss(model(x), y) + F.mse_loss(model(x, y), y)) / 2
        assert origin(model, batches, nn.MSELoss())["loss"] == close(expected)
        with pytest.raises(JobError, match="one form"):
            origin(model, [(x, y), (x, y, y)], nn.MSELoss())

    def test_samples_in_place_of_batches(self):
        model, ((x, y),) = nets.mlp(), nets.batches([9])
        assert origin(model, list(zip(x, y, strict=True)), F.cross_entropy)["loss"] == close(
            F.cross_entropy(model(x), y)
        )
        for samples in (list(zip(x, y.tolist(), strict=True)), ["a sentence"]):
            with pytest.raises(JobError, match="DataLoader"):
                origin(model, samples, F.cross_entropy)

    def test_a_dataclass(self):
        @dataclass
        class Sample:
            image: torch.Tensor
            label: torch.Tensor

        model = nets.mlp()
        found = origin(model, [Sample(*batch) for batch in nets.batches()], F.cross_entropy)
        assert found["loss"] == close(plain_metrics(model, nets.batches())[0])


class TestClassAxis:
    def test_as_many_steps_as_classes_are_told_apart_by_another_length(self):
        x = torch.randint(7, (4, 7))
        last = nn.Sequential(nn.Embedding(7, 9), nn.Linear(9, 7))
        assert origin(last, [(x, x)], F.cross_entropy)["loss"] == close(
            F.cross_entropy(last(x).mT, x)
        )
        second, signal = nn.Conv1d(2, 7, 1), torch.randn(4, 2, 7)
        assert origin(second, [(signal, x)], F.cross_entropy)["loss"] == close(
            F.cross_entropy(second(signal), x)
        )

    def test_or_else_refused(self):
        model = nn.Sequential(nn.Linear(4, 49), nn.Unflatten(1, (7, 7)))
        with pytest.raises(JobError, match="second axis or the last"):
            origin(model, [(torch.randn(5, 4), torch.randint(7, (5, 7)))], F.cross_entropy)

    def test_probabilities_along_the_last_axis_are_refused(self):
        with pytest.raises(JobError, match="add up along the last"):
            origin(
                nets.mlp(),
                [(torch.randn(5, 6, 4), torch.randn(5, 6, 3).softmax(2))],
                F.cross_entropy,
            )


def box_loss(outputs, targets):
    return torch.stack(
        [(o - t["boxes"]).abs().mean() for o, t in zip(outputs, targets, strict=True)]
    ).mean()


class TestCombining:
    @pytest.mark.parametrize("combine", [None, "mean", "whole"])
    def test_a_list_of_targets(self, combine):
        model, x = nn.Linear(5, 4), torch.randn(10, 5)
        targets = [{"boxes": torch.rand(n, 4) * n} for n in (3, 2, 1, 4, 2, 5, 1, 3, 2, 6)]
        batches = [(x[i : i + 4], targets[i : i + 4]) for i in (0, 4, 8)]
        assert origin(model, batches, box_loss, combine=combine)["loss"] == close(
            box_loss(model(x), targets)
        )

    def test_a_measure_counts_the_length_that_the_entries_share(self):
        model = nn.Linear(5, 4)
        series = [(torch.randn(t, n, 5) * t, torch.randint(4, (n,))) for t, n in ((2, 6), (9, 3))]

        def last_step(net, batch):
            return F.cross_entropy(net(batch[0][-1]), batch[1])

        expected = sum(last_step(model, batch) * len(batch[1]) for batch in series) / 9
        assert origin(model, series, measure=last_step, combine="mean")["loss"] == close(expected)

    def test_entries_that_share_no_length_need_targets(self):
        model, batches = (
            nn.Linear(1, 1),
            [(torch.rand(a, 1), torch.rand(b, 1)) for a, b in ((8, 2), (3, 5))],
        )
        options = {"measure": lambda net, batch: net(batch[1]).mean(), "combine": "mean"}
        with pytest.raises(JobError, match="`targets`"):
            origin(model, batches, **options)
        expected = model(torch.cat([edge for _, edge in batches])).mean()
        assert origin(model, batches, targets=1, **options)["loss"] == close(expected)

    @pytest.mark.parametrize("as_measure", [False, True])
    def test_padding_in_a_batch_that_no_trial_saw_is_found(self, as_measure):
        batches = [(torch.randn(8, 4), torch.randint(1, 3, (8,))) for _ in range(30)]
        batches[14][1][:3] = 0

        def loss(outputs, targets):
            return F.cross_entropy(outputs, targets, ignore_index=0)

        options = {"measure": lambda m, b: loss(m(b[0]), b[1])} if as_measure else {"loss": loss}
        with pytest.raises(JobError, match=r"not in batch 14 of data\.data.*combine"):
            origin(nets.mlp(), batches, **options)

    def test_ctc(self):
        class Acoustic(nn.Linear):
            def forward(self, x):
                return super().forward(x).log_softmax(-1).transpose(0, 1)

        model = Acoustic(5, 6)
        whole = (
            torch.randn(7, 14, 5),
            torch.randint(1, 6, (7, 5)),
            torch.full((7,), 14),
            torch.randint(1, 6, (7,)),
        )
        batches = list(zip(*(part.split(4) for part in whole), strict=True))
        assert origin(model, batches, nn.CTCLoss())["loss"] == close(
            F.ctc_loss(model(whole[0]), *whole[1:])
        )

    def test_torchmetrics_are_what_they_compute_on_the_whole_split(self):
        model, ((x, y),) = nets.mlp(), nets.batches([60])
        metrics = {"f1": torchmetrics.F1Score("multiclass", num_classes=3, average="macro")}
        found = sweep(model, nets.batches([25, 25, 10]), F.cross_entropy, metrics=metrics, **LINE)
        assert found.data_f1[0] == close(metrics["f1"](model(x), y))
        assert analyze(found, "data_f1")["best"]["value"] == found.data_f1.max()


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.letters = nn.EmbeddingBag(256, 3)

    def forward(self, texts):
        device = self.letters.weight.device
        return torch.cat(
            [self.letters(torch.tensor([list(text.encode())], device=device)) for text in texts]
        )


class TestStrings:
    TEXTS = ("one", "two", "three", "four", "five", "six", "seven")

    def test_as_inputs_and_as_whole_batches(self):
        model, texts, y = Reader(), list(self.TEXTS), torch.randint(3, (7,))
        found = origin(model, [(texts[:5], y[:5]), (texts[5:], y[5:])], F.cross_entropy)
        assert found["loss"] == close(F.cross_entropy(model(texts), y))
        found = origin(
            model, [texts[:5], texts[5:]], measure=lambda m, batch: m(batch).square().mean()
        )
        assert found["loss"] == close(model(texts).square().mean())

    def test_as_answers(self):
        model, x, answers = nets.mlp(), torch.randn(7, 4), list("abcabca")

        def missed(outputs, targets):
            chosen = outputs.softmax(1)[range(len(targets)), ["abc".index(t) for t in targets]]
            return 1 - chosen.mean()

        found = origin(model, [(x[:5], answers[:5]), (x[5:], answers[5:])], missed)
        assert found["loss"] == close(missed(model(x), answers))


class Convolving(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = GCNConv(4, 3)

    def forward(self, x, edge_index, batch=None):
        nodes = self.layer(x, edge_index)
        return nodes if batch is None else global_mean_pool(nodes, batch)


class TakingTheGraph(Convolving):
    def forward(self, graph):
        return super().forward(graph.x, graph.edge_index, graph.batch)[: graph.num_graphs]


def graph(nodes, labels, **more):
    return Data(
        torch.randn(nodes, 4),
        torch.randint(nodes, (2, 3 * nodes)),
        y=torch.randint(3, (labels,)),
        **more,
    )


class TestGraphs:
    @pytest.mark.parametrize("points", [2, 1001])
    @pytest.mark.parametrize("kind", [Convolving, TakingTheGraph])
    def test_batches_of_graphs(self, kind, points):
        model, graphs = kind(), [graph(nodes, 1) for nodes in (5, 9, 3, 7, 6, 4, 8)]
        (whole,) = GraphLoader(graphs, 7)
        expected = F.cross_entropy(
            Convolving.forward(model, whole.x, whole.edge_index, whole.batch), whole.y
        )
        found = sweep(model, GraphLoader(graphs, 3), F.cross_entropy, x=(0, 1, points), y=None)
        assert found.data_loss[0] == close(expected)

    def test_a_mask_is_not_ignored(self):
        model, whole = Convolving(), graph(9, 9, test_mask=torch.arange(9) < 4)
        with pytest.raises(JobError, match=r"test_mask.*\[measure\]"):
            origin(model, [whole], F.cross_entropy)

        def masked(net, g):
            return F.cross_entropy(net(g.x, g.edge_index)[g.test_mask], g.y[g.test_mask])

        assert origin(model, [whole], measure=masked)["loss"] == close(masked(model, whole))


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.f1 = nets.mlp(), torchmetrics.F1Score("multiclass", num_classes=3)

    def validation_step(self, batch, number):
        logits = self.net(batch[0])
        self.log("val_loss", F.cross_entropy(logits, batch[1]), prog_bar=True)
        self.log_dict({"val/acc": (logits.argmax(1) == batch[1]).float().mean()})
        self.log("seen", float(len(logits)), reduce_fx="sum")
        self.f1(logits, batch[1])
        self.log("val_f1", self.f1)


class Module(lightning.LightningDataModule):
    def setup(self, stage):
        self.samples = TensorDataset(*nets.batches([16])[0])

    def val_dataloader(self):
        return DataLoader(self.samples, 7)

    def on_after_batch_transfer(self, batch, index):
        return 2 * batch[0], batch[1]


@pytest.mark.filterwarnings("ignore")
def test_a_validation_step_and_a_datamodule_give_what_the_trainer_does():
    model = Classifier()
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (theirs,) = trainer.validate(model, Module(), verbose=False)
    expected = {"loss": theirs["val_loss"], "acc": theirs["val/acc"], "seen": theirs["seen"]}
    assert origin(model, Module()) == pytest.approx(expected)


class Stepping(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.gain = nets.mlp(), 1

    def loss(self, batch, gain=1):
        return F.cross_entropy(self.net(batch[0]) * self.gain * gain, batch[1])


class Hooked(Stepping):
    def on_validation_start(self):
        self.gain *= 3

    def on_validation_epoch_start(self):
        self.gain += 1

    def validation_step(self, batch, number):
        self.log("val_loss", self.loss(batch))


class Chatty(Stepping):
    def validation_step(self, batch, number):
        for gain in (1, 5):
            self.log("val_loss", self.loss(batch, gain))
        self.log("test_loss", self.loss(batch, 2), batch_size=int(batch[1].sum()) + 1)
        self.log("val_weight", batch[0][0, 0].exp())
        if number < 2:
            self.log("val_early", self.loss(batch))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("kind", "names"),
    [
        (Hooked, {"loss": "val_loss"}),
        (Chatty, {"loss": "val_loss", "test_loss": "test_loss", "val_weight": "val_weight"}),
    ],
)
def test_hooks_and_untidy_logging_give_what_the_trainer_does(kind, names):
    model, batches = kind(), nets.batches()
    found = origin(model, batches)
    trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    (theirs,) = trainer.validate(model, DataLoader(batches, None), verbose=False)
    assert found == pytest.approx({ours: theirs[name] for ours, name in names.items()})


@pytest.mark.parametrize(
    ("gain", "message"),
    [
        (lambda model, number: number + 1, "depends on the batch's index"),
        (lambda model, number: model.trainer.max_epochs, "No Trainer is attached"),
    ],
)
def test_a_step_that_needs_the_trainer_is_refused(gain, message):
    class Needy(Stepping):
        def validation_step(self, batch, number):
            return self.loss(batch, gain(self, number))

    with pytest.raises(JobError, match=message):
        origin(Needy(), nets.batches())


def test_a_model_that_returns_a_distribution():
    class Policy(nn.Linear):
        def forward(self, x):
            return torch.distributions.Categorical(logits=super().forward(x))

    model, ((x, y),) = Policy(4, 3), nets.batches([16])
    found = origin(model, nets.batches(), lambda policy, y: -policy.log_prob(y).mean())
    assert found["loss"] == close(F.cross_entropy(model(x).logits, y))


def test_a_loss_that_draws_noise_must_say_how_it_combines():
    def denoising(model, batch):
        noise = torch.randn_like(batch[0])
        return F.mse_loss(model(batch[0] + noise), noise)

    with pytest.raises(JobError, match=r'random numbers are drawn.*combine = "mean"'):
        origin(nn.Linear(4, 4), nets.batches(), measure=denoising)


class TestAMeasureBesideALoss:
    def test_beside_a_given_loss(self):
        model, ((x, y),) = nets.mlp(), nets.batches([16])
        found = origin(
            model, nets.batches(), F.cross_entropy, measure=lambda m, b: m(b[0] * 2).mean()
        )
        assert (found["loss"], found["accuracy"]) == pytest.approx(plain_metrics(model, [(x, y)]))
        assert found["measure"] == close(model(x * 2).mean())

    def test_a_score_from_generate_beside_the_models_own_loss(self):
        model, sequences = gpt2(), list(torch.randint(1, 23, (5, 6)))

        def exact(net, batch):
            prompts = batch["input_ids"][:, :3]
            said = net.generate(
                prompts, attention_mask=prompts > 0, max_new_tokens=1, pad_token_id=0
            )
            return {
                "exact": np.mean(
                    [str(int(t)) == a for t, a in zip(said[:, -1], batch["answers"], strict=True)]
                )
            }

        answers = [str(int(model(ids[None, :3]).logits[0, -1].argmax())) for ids in sequences]
        answers[0] = "wrong"
        batches = [
            {**padded(sequences[part]), "answers": answers[part]}
            for part in (slice(3), slice(3, 5))
        ]
        found = origin(model, batches, measure=exact, combine="mean")
        assert found["exact"] == close(0.8)
        assert found["loss"] == close(model(**padded(sequences)).loss)


class TestBetter:
    def go(self, **options):
        def top1(outputs, targets):
            return (outputs.argmax(1) == targets).double().mean()

        torch.manual_seed(0)
        return sweep(
            nets.mlp(),
            nets.batches([99]),
            F.cross_entropy,
            metrics={"top1": top1},
            x=(-3, 3, 21),
            y=None,
            **options,
        )

    def test_with_no_direction_there_is_no_barrier_and_no_best(self):
        found = analyze(self.go(), "data_top1")
        assert found["best"] is found["barrier"] is None

    def test_it_can_be_given_later_without_measuring_again(self, tmp_path):
        self.go(output=tmp_path / "out")
        result = self.go(output=tmp_path / "out", better={"top1": "higher"})
        ours, known = analyze(result, "data_top1"), analyze(result, "data_accuracy")
        assert ours["barrier"] == pytest.approx(known["barrier"])
        assert ours["best"]["value"] == known["maxima"][0]["value"] == result.data_accuracy.max()
        assert not known["minima"]
        assert "above the pass" in cli("analyze", tmp_path / "out", "--metric", "data_top1").stdout

    def test_an_unknown_metric_is_refused(self):
        with pytest.raises(JobError, match="Did you mean 'top1'"):
            self.go(better={"top_1": "higher"})

    def test_a_score_is_not_labelled_as_a_loss(self):
        found = sweep(
            nets.mlp(), nets.batches([8]), measure=lambda m, b: {"exact": m(b[0]).mean()}, **LINE
        )
        assert plot(found).axes[0].get_ylabel() == "data_exact"
        assert analyze(found)["best"] is None


class WithPenalty(nn.Linear):
    def forward(self, x, labels=None):
        logits = super().forward(x)
        loss = None if labels is None else F.cross_entropy(logits, labels).sqrt()
        return {"logits": logits, "penalty": logits.square().mean(), "loss": loss}


def test_a_number_for_each_batch_is_not_passed_off_as_the_whole_splits():
    model, batches = (
        WithPenalty(4, 3),
        [(torch.randn(n, 4), torch.randint(3, (n,))) for n in (9, 5)],
    )
    with pytest.raises(JobError, match="one number for each batch"):
        origin(model, batches, lambda o, t: o["penalty"] + o["logits"].std(), combine="whole")
    found = origin(model, batches, lambda o, t: o["logits"].std(), combine="whole")
    expected = model(torch.cat([x for x, _ in batches]))["logits"].std().item()
    assert found["loss"] == pytest.approx(expected, 1e-5)


def test_combine_applies_to_the_models_own_loss():
    model = WithPenalty(4, 3)
    batches = [{"x": torch.randn(n, 4), "labels": torch.randint(3, (n,))} for n in (9, 5)]
    with pytest.raises(JobError, match="Say combine"):
        origin(model, batches)
    expected = sum(model(**batch)["loss"].item() * len(batch["x"]) for batch in batches) / 14
    assert origin(model, batches, combine="mean")["loss"] == pytest.approx(expected, 1e-5)
    tables = {
        "model": {"call": "a:b"},
        "data": {"a": {"call": "a:b"}},
        "grid": {"x": {"min": 0, "max": 1, "points": 2}},
    }
    job = validated(tables | {"loss": {"combine": "mean"}}, SweepJob, "job")
    assert resolve(job.loss.call, "loss") is own_loss


def test_an_autoencoder_on_labelled_data_needs_only_its_targets_named():
    model, x = nn.Linear(4, 4), torch.randn(6, 4)
    found = origin(model, [(x, torch.randint(3, (6,)))], F.mse_loss, targets=0)
    assert found["loss"] == pytest.approx(F.mse_loss(model(x), x).item(), 1e-5)


def test_live_objects_take_the_execution_table():
    threads = set()

    def loss(outputs, targets):
        threads.add(torch.get_num_threads())
        return F.cross_entropy(outputs, targets)

    origin(nets.mlp(), nets.batches(), loss, execution={"cpus_per_worker": 2})
    assert threads == {2}


def test_combine_alone_needs_a_model_with_a_loss_of_its_own():
    with pytest.raises(JobError, match="returns no `loss` of its own"):
        origin(nets.mlp(), nets.batches(), combine="mean")
