"""SGD on the user's own loader, saved after each epoch so that a resume changes nothing."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from landscape_service.console.progress import progress_display
from landscape_service.core.errors import JobError, LandscapeError, RunError, user_traceback
from landscape_service.objective import tree
from landscape_service.objective.batch_format import Divider
from landscape_service.objective.batches import iterate
from landscape_service.objective.digests import digest
from landscape_service.objective.objective import Batch, Objective
from landscape_service.objective.snapshot import seed_all
from landscape_service.training.folder import TrainingFolder

_DIVERGED = 1e4  # Times the first loss, or 1 if that is larger.
_CHECK_EVERY = 20

log = logging.getLogger(__name__)


class BatchLoss(nn.Module):
    """The model and its loss as one module, so that `functional_call` reaches both."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.model, self._objective = objective.model, objective

    def forward(self, batch: Batch) -> Tensor:
        outputs = self._objective.forward(self.model, batch.inputs)
        share, count = self._objective.loss_share(outputs, batch.targets)
        return share if count is None else share / (count + (count == 0))


class Method(Protocol):
    tensors: dict[str, Tensor]
    """Those that are trained."""
    rate_key: str

    def rate(self, step: int) -> float: ...

    def loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """The loss, and what is minimised."""

    def after_step(self, step: int, save: Callable[[str, Any], None]) -> None: ...


@dataclass(frozen=True)
class Epochs:
    call: Callable[[], Iterable[Any]]
    divide: Divider
    count: int
    steps: int
    seed: int

    def seeded(self, loader: Iterable[Any], epoch: int) -> Iterator[Any]:
        seed_all(int(np.random.SeedSequence([self.seed, epoch + 1]).generate_state(1)[0]))
        return iterate(loader, "train")

    def loader(self, first_epoch: int) -> Iterable[Any]:
        """As it would be after `first_epoch` epochs."""
        seed_all(self.seed)
        loader = self.call()
        if first_epoch and digest(next(self.seeded(loader, 0))) != digest(
            next(self.seeded(loader, 0))
        ):
            # It has a generator of its own, which only replaying the epochs brings up to date.
            seed_all(self.seed)
            loader = self.call()
            for epoch in range(first_epoch):
                for _ in self.seeded(loader, epoch):
                    pass
        return loader


def require_repeatable(loader: Any, epochs: int) -> None:
    if isinstance(loader, Iterator) and epochs > 1:
        raise JobError(
            f"data.train is a one-shot {type(loader).__name__}, which cannot serve {epochs} "
            "epochs. Return a DataLoader, a list, or an object with __iter__."
        )


def train(
    method: Method,
    model: nn.Module,
    epochs: Epochs,
    optimizer: torch.optim.Optimizer,
    folder: TrainingFolder,
    device: torch.device,
) -> None:
    def kept() -> dict[str, Tensor]:
        return {f"buffer {name}": b for name, b in model.named_buffers()} | dict(method.tensors)

    def save(epoch: int) -> None:
        tensors = {name: tensor.detach() for name, tensor in kept().items()}
        state = {"tensors": tensors, "optimizer": optimizer.state_dict(), "limit": watch.limit}
        folder.save_progress({"epoch": epoch, **state})

    watch, first = _Watch(method), 0
    if saved := folder.progress():
        first, watch.limit = saved["epoch"], saved["limit"]
        optimizer.load_state_dict(saved["optimizer"])
        for name, tensor in kept().items():
            tensor.data = saved["tensors"][name].to(tensor.device)
        log.info("Resuming: %d of %d epochs are done.", first, epochs.count)
    else:
        save(0)
    if first == epochs.count:
        return
    model.train()
    loader = epochs.loader(first)

    def save_result(name: str, contents: Any) -> None:
        watch.require_sound()
        folder.write(name, contents)

    with progress_display("steps") as progress, torch.enable_grad():
        for epoch in range(first, epochs.count):
            progress.begin(epoch * epochs.steps, epochs.count * epochs.steps, f"epoch {epoch + 1}")
            watch.begin(epoch)
            try:
                for number, batch in enumerate(epochs.seeded(loader, epoch)):
                    # A loader whose length varies must not shift the schedule.
                    step = epoch * epochs.steps + min(number, epochs.steps - 1)
                    optimizer.param_groups[0]["lr"] = watch.rate = method.rate(step)
                    optimizer.zero_grad()
                    on_device = tree.mapped(lambda t: t.detach().to(device), epochs.divide(batch))
                    loss, minimised = method.loss(on_device)
                    minimised.backward()
                    optimizer.step()
                    watch.add(loss)
                    method.after_step(step, save_result)
                    progress.advance(1)
                    progress.show()
            except LandscapeError:
                raise
            except Exception as error:
                watch.require_sound()
                raise RunError(
                    f"Training failed in epoch {epoch + 1}:\n{user_traceback(error)}"
                ) from error
            if not watch.losses:
                raise JobError(
                    f"data.train was empty in epoch {epoch + 1}. It must be iterable more "
                    "than once."
                )
            watch.require_sound()
            save(epoch + 1)
            log.info(
                "Epoch %d of %d: mean loss %.5g",
                epoch + 1,
                epochs.count,
                torch.stack(watch.losses).mean(),
            )


class _Watch:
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
