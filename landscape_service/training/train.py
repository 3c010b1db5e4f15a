"""One run of a training job: the driver's part, which loads it and saves what a worker reports."""

import logging
from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import Any

from landscape_service.alignment.matching import permuted
from landscape_service.alignment.on_workers import align_to_model
from landscape_service.console.progress import progress_display
from landscape_service.core.aliases import StateValue, UserFunction
from landscape_service.core.errors import RunError, as_job_error
from landscape_service.job.data import fixed_data
from landscape_service.job.identity import training_identity
from landscape_service.job.loading import LoadedJob
from landscape_service.job.training_schema import CurveTable, TrainJob
from landscape_service.objective import tree
from landscape_service.objective.objective import Objective
from landscape_service.objective.seeding import seeded
from landscape_service.spaces.through_checkpoints import require_reachable
from landscape_service.store.location import Location
from landscape_service.training import loop
from landscape_service.training.curve import CurveTraining, require_distinct_ends
from landscape_service.training.fge import FastGeometricEnsembling
from landscape_service.training.folder import TrainingFolder, is_result, training_folder
from landscape_service.workers.client import Client
from landscape_service.workers.launch import Launcher
from landscape_service.workers.pool import Request, request
from landscape_service.workers.scheduler import Computation, Setup

_FEW_SHAPES = 8

log = logging.getLogger(__name__)


def run_training(
    loaded: LoadedJob[TrainJob], location: Location, launcher: Launcher, overwrite: bool
) -> None:
    """Trains a curve or an ensemble's members into the folder at `location`, or resumes that."""
    job, loaders, ends = loaded.job, loaded.given.loaders, _load_ends(loaded)
    loaded.inputs.require_kept(
        lambda path: str(path.parent) == location.address and is_result(path.name)
    )
    moving = _trained_names(loaded)
    if ends:
        require_distinct_ends(loaded.model, ends, moving)
    with seeded(), as_job_error("Reading data.train"):
        loop.require_repeatable(loaders["train"].call(), job.train.epochs)
    data = fixed_data({"train": loaders["train"]}, None)
    batches = data.splits.pop("train")
    epochs = loop.Epochs(job.train.epochs, len(batches), job.train.seed)
    has_few_shapes = len({tree.form(tree.tensors(batch)) for batch in batches}) <= _FEW_SHAPES
    if job.is_evaluated:
        others = {
            name: each.read_batches(name) for name, each in loaders.items() if name != "train"
        }
        objective = loaded.objective({"train": batches, **others})
    else:
        objective = loaded.objective({"train": batches[:1]}, "stored")
    del batches
    identity = training_identity(loaded, data, ends, moving)
    with launcher.client(objective, 1) as client:
        client.try_the_model()  # Before anything is written.
        if ends:
            require_reachable(client, ends[0], ends[1], "The second end")
        is_aligned = isinstance(job.train, CurveTable) and job.train.align
        orders = (
            align_to_model(client, ends[1], moving, "the second end").orders if is_aligned else None
        )
        with training_folder(location, identity, overwrite) as folder:
            if orders:
                ends[1] = permuted(ends[1], folder.kept_permutations(orders))
            method = _method(job, ends, moving, epochs)
            training = loop.Training(
                method,
                job.train.momentum,
                epochs,
                job.is_evaluated,
                job.numerics.precision is None,
                has_few_shapes,
            )
            _follow(client, training, loaders["train"].call, folder)


def _follow(
    client: Client, training: loop.Training, make_loader: UserFunction, folder: TrainingFolder
) -> None:
    """Lets a worker train, and saves and shows what it reports. A lost worker is replaced."""
    epochs = training.epochs
    attempts: Counter[int] = Counter()
    with progress_display("steps") as progress:

        def setup() -> Request[None]:
            """Starts the first worker, or one that replaces it, from the last saved epoch."""
            first = saved["epoch"] if (saved := folder.progress()) else 0
            attempts[first] += 1
            if attempts[first] > client.retries + 1:
                raise RunError(
                    f"Workers kept dying in epoch {first + 1}. Fix the cause, such as too little "
                    "memory, and run the job again."
                )
            if saved:
                log.info("Resuming: %d of %d epochs are done.", first, epochs.count)
            progress.begin(first * epochs.steps, epochs.count * epochs.steps)
            with seeded(), as_job_error("Reading data.train"):
                loader = epochs.loader(make_loader, first) if first < epochs.count else ()
            return client.for_any_worker(request(loop.start, training, loader, saved))

        computation = Computation(lambda _: request(loop.advance), Setup(setup))
        update = loop.Update()
        while not update.is_last:
            update = client.once(computation)
            for name, contents in update.files.items():
                folder.write(name, contents)
            if update.progress:
                folder.save_progress(update.progress)
            if update.message:
                log.info("%s", update.message)
            progress.advance(update.steps)
            progress.show()


def _load_ends(loaded: LoadedJob[TrainJob]) -> list[dict[str, StateValue]]:
    """Reads the two ends of a curve, and leaves the model at the first."""
    if not isinstance(table := loaded.job.train, CurveTable):
        return []
    given = [loaded.read_state(loaded.inputs.path(path)) for path in table.endpoints]
    parameters = dict(loaded.model.named_parameters())
    ends = [
        {n: p.detach().clone() for n, p in parameters.items() if n not in end} | end
        for end in given
    ]
    loaded.load_state(ends[0])
    return ends


def _trained_names(loaded: LoadedJob[TrainJob]) -> list[str]:
    """Names the parameters to train. By default FGE leaves frozen ones alone, as the user did."""
    names = list(loaded.origin())
    if loaded.job.train.kind == "fge" and loaded.job.model.vary is None:
        return [name for name in names if loaded.model.get_parameter(name).requires_grad] or names
    return names


def _method(
    job: TrainJob, ends: list[dict[str, StateValue]], moving: list[str], epochs: loop.Epochs
) -> Callable[[Objective], loop.Method]:
    """Returns what makes the job's way of training, on a worker."""
    table = job.train
    common: dict[str, Any] = {"moving": moving, "weight_decay": table.weight_decay}
    if isinstance(table, CurveTable):
        return partial(
            CurveTraining,
            kind=table.kind,
            ends=ends,
            bends=table.bends,
            lr=table.lr,
            steps=epochs.count * epochs.steps,
            interpolate=job.batchnorm == "interpolate",
            **common,
        )
    cycle = table.cycle_epochs * epochs.steps
    return partial(FastGeometricEnsembling, high=table.lr1, low=table.lr2, cycle=cycle, **common)
