"""A Lightning module's loss is what the Trainer would log, or the job is refused."""

import lightning
import nets
import pytest
import torch
import torchmetrics
from support import seeded
from torch import nn
from torch.nn import functional as F

from landscape_service import JobError, sweep

DATA = [(x, x[:, :1].sin()) for x, _ in nets.batches([8, 8, 8, 8, 8, 8, 3])]


class Regression(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.error = nn.Linear(4, 1), torchmetrics.MeanSquaredError()
        self.seen = []

    def loss(self, batch):
        return F.mse_loss(self.net(batch[0]), batch[1])


class SkipsAnIndex(Regression):
    def validation_step(self, batch, index):
        if index != 4:
            self.log("val_loss", self.loss(batch))


class SkipsSmallBatches(Regression):
    def validation_step(self, batch, index):
        if len(batch[0]) > 3:
            self.log("val_loss", self.loss(batch))


class MeanOfMeans(Regression):
    def validation_step(self, batch, index):
        self.seen.append(self.loss(batch))
        return self.seen[-1]

    def on_validation_epoch_end(self):
        self.log("val_loss", torch.stack(self.seen).mean())


class LogsAMetric(Regression):
    def validation_step(self, batch, index):
        self.error.update(self.net(batch[0]), batch[1])
        self.log("val_loss", self.error)
        return self.loss(batch)


class LogsItsRoot(LogsAMetric):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError(squared=False)


class SwapsInAnAverage(Regression):
    def on_validation_start(self):
        for parameter in self.net.parameters():
            parameter.data.fill_(0.1)

    def validation_step(self, batch, index):
        self.log("val_loss", self.loss(batch))


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (SkipsAnIndex, "depends on the batch's index"),
        (SkipsSmallBatches, "for some batches, but not for all"),
        (MeanOfMeans, "only after an epoch"),
        (LogsItsRoot, "only after an epoch"),
        (SwapsInAnAverage, "no value depends on net.weight"),
    ],
)
def test_a_step_that_does_not_add_up_to_the_logged_loss_is_refused(kind, message, tmp_path):
    with pytest.raises(JobError, match=message):
        sweep(seeded(kind), DATA, x=(-1, 1, 3), y=None, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.filterwarnings("ignore")
def test_a_logged_metric_that_the_steps_add_up_to_is_the_trainers():
    model = seeded(LogsAMetric)
    found = sweep(model, DATA, x=(-1, 1, 3), y=None).data_loss[1]
    trainer = lightning.Trainer(logger=False, enable_progress_bar=False, accelerator="cpu")
    (logged,) = trainer.validate(model, iter(DATA), verbose=False)
    assert found == pytest.approx(logged["val_loss"], rel=1e-5)
