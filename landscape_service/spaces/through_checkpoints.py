"""What the spaces that are made of checkpoints share: reading them, and spanning them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from landscape_service.core.aliases import StateValue
from landscape_service.core.errors import JobError, listed
from landscape_service.core.tensors import statistics_names
from landscape_service.job.file import Kind
from landscape_service.job.loading import LoadedJob
from landscape_service.objective.digests import digest
from landscape_service.spaces.anchor import Anchor, differing_entries
from landscape_service.spaces.span import Span, span_of
from landscape_service.workers.client import Client
from landscape_service.workers.worker import Worker

StateDict = Mapping[str, StateValue]
Reader = Callable[[Path], StateDict]


def reader_of(loaded: LoadedJob[Kind]) -> Reader:
    """Returns the function that reads one of the job's checkpoints, by the model's names."""
    is_interpolated = loaded.job.batchnorm == "interpolate"
    statistics = statistics_names(loaded.model) if is_interpolated else []
    return partial(loaded.read_state, also_required=statistics)


def fingerprint_of(settings: object, paths: Sequence[Path], read: Reader) -> str:
    """A digest of a space's settings and of its checkpoints' contents."""
    return digest([settings, digest(map(read, paths))])


def read_each(paths: Sequence[Path], read: Reader) -> Iterator[tuple[Path, StateDict]]:
    """Yields each path with its checkpoint, reading one at a time."""
    return ((path, read(path)) for path in paths)


def wrong_count(paths: Sequence[Path], axes: int) -> JobError:
    """The error for a number of checkpoints that does not suit the grid."""
    return JobError(
        f"space.paths gives {len(paths)} checkpoints, and a grid with {axes} axes needs {axes + 1}."
    )


def unchanged_error(name: str) -> JobError:
    """The error for a fine-tune that is its base."""
    return JobError(
        f"{name} equals the base wherever weights may move, so there is nothing to merge. "
        "Give a fine-tune, or widen model.vary."
    )


def load_anchor(loaded: LoadedJob[Kind], state: StateDict) -> Anchor:
    """Loads the checkpoint that a space is laid around into the model.

    A checkpoint under [model], if there is one, keeps supplying all that does not move.
    """
    job, model = loaded.job, loaded.model
    fixed: set[str] = set()
    if job.model.checkpoint:
        before = Anchor(model, loaded.origin())
        moving = {id(model.get_parameter(name)) for name in before.parameters}
        parameters = model.named_parameters(remove_duplicate=False)
        fixed = {name for name, parameter in parameters if id(parameter) not in moving}
        fixed.update(before.still)
        if job.batchnorm != "interpolate":
            fixed.update(before.statistics)
    loaded.load_state({name: tensor for name, tensor in state.items() if name not in fixed})
    return Anchor(model, loaded.origin())


@contextmanager
def spanned(
    loaded: LoadedJob[Kind],
    anchor: Anchor,
    client: Client,
    checkpoints: Iterable[tuple[Path, StateDict]],
) -> Iterator[Span]:
    """Yields the checkpoints' offsets from the anchor. Raises if no line can reach one of them."""
    statistics = moving_statistics(loaded, anchor, client)
    with span_of(anchor, reachable(client, anchor, checkpoints), statistics) as span:
        yield span


def moving_statistics(loaded: LoadedJob[Kind], anchor: Anchor, client: Client) -> list[str]:
    """Names the BatchNorm statistics that move between checkpoints, as the weights do."""
    if anchor.statistics and loaded.job.batchnorm == "recompute":
        recomputed = client.call(_recomputed_statistics)
        return [name for name in anchor.statistics if name not in recomputed]
    return anchor.statistics if loaded.job.batchnorm == "interpolate" else []


def reachable(
    client: Client, anchor: Anchor, checkpoints: Iterable[tuple[Path, StateDict]]
) -> Iterator[StateDict]:
    """Yields the checkpoints, and then raises if no line from the anchor can reach one of them."""
    suspects: dict[tuple[str, ...], tuple[Path, StateDict]] = {}
    for path, state in checkpoints:
        yield state
        if differing := differing_entries(anchor.state, state):
            suspects.setdefault(tuple(differing), (path, state))
    for path, state in suspects.values():
        require_reachable(client, anchor.state, state, path)


def _recomputed_statistics(worker: Worker) -> list[str]:
    """Names the BatchNorm statistics that are recomputed, which those of frozen layers are not."""
    worker.replica.load()
    return worker.replica.recomputed_statistics


def require_reachable(client: Client, start: StateDict, state: StateDict, path: Path | str) -> None:
    """Raises if the loss of `state` depends on something that no line from `start` can change.

    A step counter does no harm. A mask would keep the landmark from being its checkpoint.
    """
    if not (discrete := differing_entries(start, state)):
        return
    variants = [state, {**state, **discrete}]
    own, on_the_line = client.measure(variants.__getitem__, len(variants))
    if not np.allclose(list(own.values()), list(on_the_line.values()), 1e-6, 0, equal_nan=True):
        raise JobError(
            f"{path} differs from the other checkpoints in {listed(discrete)}, and its loss "
            "depends on that. Integers, sparse tensors and extra state cannot change along a "
            "line: multiply masks into the weights, or keep such values in dense float buffers."
        )


def short_names(paths: Sequence[Path]) -> list[str]:
    """Names each path by as few parts from its end as tell them all apart."""
    for count in range(1, max(len(path.parts) for path in paths) + 1):
        names = ["/".join(path.parts[-count:]) for path in paths]
        if len(set(names)) == len(set(paths)):
            break
    return names
