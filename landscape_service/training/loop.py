"""SGD on the user's own loader, on a worker, which hands the driver what is to be saved."""

import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.core.aliases import Tree, UserBatch
from landscape_service.core.errors import (
    JobError,
    LandscapeError,
    RunError,
    as_job_error,
    user_traceback,
)
from landscape_service.core.tensors import batchnorm_layers
from landscape_service.evaluate.numerics import switched_on
from landscape_service.evaluate.reference import measure
from landscape_service.evaluate.replica import Replica, private_copy
from landscape_service.objective import tree
from landscape_service.objective.batches import iterate, on_device
from landscape_service.objective.digests import digest
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.seeding import seed_all
from landscape_service.objective.snapshot import StateWatch
from landscape_service.training.speedups import is_tf32_close, takes_channels_last
from landscape_service.workers.worker import Worker

_DIVERGED = 1e4  # Times the first loss, or 1 if that is larger.
_CHECK_EVERY = 20
_REPORT_SECONDS = 1.0

Saved = dict[str, Tree]
"""Contents that `torch.save` can write, by name."""


class BatchLoss(nn.Module):
    """The model and its loss as one module, so that `functional_call` reaches both."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.model, self._objective = objective.model, objective

    def forward(self, batch: Batch) -> Tensor:
        share, count = self._objective.loss_share(
            self._objective.forward(batch.inputs), batch.targets
        )
        is_empty = count == 0  # Such a batch adds nothing, and must not divide by zero.
        return share / (count + is_empty)


class Method(Protocol):
    """A way to train: what is trained, on which loss, at what rate, and what is saved."""

    tensors: dict[str, Tensor]
    """Those that are trained."""
    rate_key: str
    weight_decay: float
    """What is left for SGD to apply."""

    def rate(self, step: int) -> float: ...

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and what is minimised."""

    def files(self, step: int) -> Saved:
        """What is to be saved after this step."""

    def final_files(self) -> Saved: ...

    def outcome(self) -> tuple[str, dict[str, Tensor]]:
        """Some weights that show what was achieved, and what they are."""


@dataclass(frozen=True)
class Epochs:
    """How many epochs there are, of how many steps, and how each is seeded."""

    count: int
    steps: int
    seed: int

    def seeded(self, loader: Iterable[UserBatch], epoch: int) -> Iterator[UserBatch]:
        """Seeds the generators for an epoch, and starts going through the loader."""
        seed_all(int(np.random.SeedSequence([self.seed, epoch + 1]).generate_state(1)[0]))
        return iterate(loader, "train")

    def loader(
        self, call: Callable[[], Iterable[UserBatch]], first_epoch: int
    ) -> Iterable[UserBatch]:
        """Makes the loader, as it would be after `first_epoch` epochs."""
        seed_all(self.seed)
        loader = call()
        if first_epoch and digest(next(self.seeded(loader, 0))) != digest(
            next(self.seeded(loader, 0))
        ):
            # It has a generator of its own, which only replaying the epochs brings up to date.
            seed_all(self.seed)
            loader = call()
            for epoch in range(first_epoch):
                for _ in self.seeded(loader, epoch):
                    pass
        return list(self.seeded(loader, 0)) if isinstance(loader, Iterator) else loader


def require_repeatable(loader: object, epochs: int) -> None:
    """Raises if the loader can be gone through only once, and there are several epochs."""
    if isinstance(loader, Iterator) and epochs > 1:
        raise JobError(
            f"data.train is a one-shot {type(loader).__name__}, which cannot serve {epochs} "
            "epochs. Return a DataLoader, a list, or an object with __iter__."
        )


@dataclass
class Update:
    """What a worker reports of its training since its last report."""

    steps: int = 0
    files: Saved = field(default_factory=dict)
    progress: Saved | None = None
    """After an epoch, all that a resume needs."""
    message: str = ""
    is_last: bool = False


@dataclass(frozen=True)
class Training:
    """All that a worker needs to train, besides the data."""

    method: Callable[[Objective], Method]
    momentum: float
    epochs: Epochs
    is_evaluated: bool
    may_use_tf32: bool
    has_few_shapes: bool
    """Of input. cuDNN's benchmark takes some time for each."""


@dataclass(frozen=True)
class _TrainingState:
    """What a worker keeps between requests: the training, paused at its last update."""

    updates: Iterator[Update]


def start(
    worker: Worker, training: Training, loader: Iterable[UserBatch], saved: Saved | None
) -> None:
    """Sets a worker up to train, from the beginning or from a `saved` epoch."""
    worker.set_state(_TrainingState(_reports(worker.replica, training, loader, saved)))


def advance(worker: Worker) -> Update:
    """Trains until there is something to report."""
    return next(worker.state(_TrainingState).updates)


def _on_host(contents: Tree) -> Tree:
    """Copies every tensor to the host."""
    return tree.mapped(lambda tensor: tensor.detach().to("cpu", copy=True), contents)


def _reports(
    replica: Replica, training: Training, loader: Iterable[UserBatch], saved: Saved | None
) -> Iterator[Update]:
    """Trains, and yields an update about once a second and whenever there is something to save."""
    is_channels_last = takes_channels_last(replica, replica.splits["train"][0], training=True)
    # A resume goes on with the arithmetic that it began with.
    uses_tf32 = training.may_use_tf32 and (
        saved.get("tf32", False) if saved else is_tf32_close(replica)
    )
    wanted = {"cudnn_benchmark": training.has_few_shapes, "tf32": uses_tf32}
    switches = [name for name, is_on in wanted.items() if is_on and replica.device.type == "cuda"]
    replica.restore()
    objective, model, epochs = replica.objective, replica.model, training.epochs
    for module in objective.modules:
        module.to(replica.device).train(module is model)
    method = training.method(objective)
    watch, tensors = _Divergence(method), method.tensors.values()
    optimizer = torch.optim.SGD(tensors, 0.0, training.momentum, weight_decay=method.weight_decay)

    learnt = [b for layer in batchnorm_layers(model).values() for b in layer.buffers()]
    state = StateWatch(objective.modules, learnt) if objective.state == "reset" else None

    def kept() -> dict[str, Tensor]:
        return {f"buffer {name}": b for name, b in model.named_buffers()} | dict(method.tensors)

    def progress(epoch: int) -> Tree:
        saved = {"tensors": kept(), "optimizer": optimizer.state_dict(), "limit": watch.limit}
        return _on_host({"epoch": epoch, "tf32": uses_tf32, **saved})

    @torch.enable_grad()
    def take_step(step: int, batch: UserBatch) -> None:
        optimizer.param_groups[0]["lr"] = watch.rate = method.rate(step)
        optimizer.zero_grad()
        given = on_device(
            tree.mapped(Tensor.detach, batch), replica.device, objective.inferred.placement.on_host
        )
        inputs, targets = objective.inferred.formats["train"](given)
        inputs = private_copy(inputs, channels_last=True) if is_channels_last else inputs
        with switched_on(switches):
            loss, minimised = method.loss(Batch(inputs, targets))
            minimised.backward()
        optimizer.step()
        if state:
            state.rewind()
        watch.add(loss)

    if saved:
        watch.limit = saved["limit"]
        optimizer.load_state_dict(tree.cloned(saved["optimizer"]))
        for name, tensor in kept().items():
            if tensor.shape == saved["tensors"][name].shape:
                tensor.data.copy_(saved["tensors"][name])
            else:  # A cache that has grown.
                tensor.data = saved["tensors"][name].to(tensor.device, copy=True)
    else:
        yield Update(progress=progress(0))
    for epoch in range(saved["epoch"] if saved else 0, epochs.count):
        watch.begin(epoch)
        update, reported = Update(), time.monotonic()
        try:
            for number, batch in enumerate(epochs.seeded(loader, epoch)):
                # A loader whose length varies must not shift the schedule.
                take_step(step := epoch * epochs.steps + min(number, epochs.steps - 1), batch)
                update.steps += 1
                if files := method.files(step):
                    watch.require_sound()
                    update.files = _on_host(files)
                if files or time.monotonic() - reported > _REPORT_SECONDS:
                    yield update
                    update, reported = Update(), time.monotonic()
        except LandscapeError:
            raise
        except Exception as error:
            watch.require_sound()
            raise RunError(
                f"Training failed in epoch {epoch + 1}:\n{user_traceback(error)}"
            ) from error
        if not watch.losses:
            raise JobError(
                f"data.train was empty in epoch {epoch + 1}. It must be iterable more than once."
            )
        watch.require_sound()
        mean = float(torch.stack(watch.losses).mean())
        message = f"Epoch {epoch + 1} of {epochs.count}: mean loss {mean:.5g}"
        yield Update(update.steps, progress=progress(epoch + 1), message=message)
    yield Update(files=_on_host(method.final_files()), is_last=not training.is_evaluated)
    name, outcome = _on_host(method.outcome())
    with as_job_error(f"Evaluating {name}"):
        values = ", ".join(
            f"{k} = {v:.6g}" for k, v in measure(replica, replica.known(outcome)).items()
        )
    yield Update(message=f"At {name}: {values}", is_last=True)


class _Divergence:
    """Looks for divergence now and then, so that a GPU need not wait at every step."""

    def __init__(self, method: Method) -> None:
        self._method, self._epoch = method, 0
        self.limit: float | None = None
        self.rate = 0.0
        self.losses: list[Tensor] = []

    def begin(self, epoch: int) -> None:
        self._epoch, self.losses = epoch, []

    def add(self, loss: Tensor) -> None:
        self.losses.append(loss.detach())
        if self.limit is None:
            self.limit = _DIVERGED * max(abs(float(self.losses[0])), 1.0)
        if len(self.losses) % _CHECK_EVERY == 0:
            self.require_sound()

    def require_sound(self) -> None:
        """Raises if a recent loss is huge, or a trained tensor is not finite."""
        if not self.losses or self.limit is None:
            return
        worst = float(torch.stack(self.losses[-_CHECK_EVERY:]).abs().max())
        if worst < self.limit and all(t.isfinite().all() for t in self._method.tensors.values()):
            return
        raise RunError(
            f"The loss diverged in epoch {self._epoch + 1} (it reached {worst:.3g}) at a learning "
            f"rate of {self.rate:g}. The state after epoch {self._epoch} is kept. Lower "
            f"{self._method.rate_key}, and run again with --overwrite."
        )
