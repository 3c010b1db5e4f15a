"""The whole model's weights at one point of a sweep's space, as a file that has been evaluated."""

import zipfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from landscape_service.checkpoints.weight_files import read_weight_file
from landscape_service.core.aliases import StateValue
from landscape_service.core.errors import JobError, as_job_error, listed
from landscape_service.core.subspace import Subspace
from landscape_service.core.tensors import named_tensors
from landscape_service.evaluate.reference import measure
from landscape_service.spaces.transport import unpacked
from landscape_service.workers.client import Client
from landscape_service.workers.worker import Worker

ENDINGS = (".safetensors", ".pt")
_MARK = "landscape save"


class Saver:
    """Writes a model's whole state dict with the weights of one point."""

    def __init__(self, model: nn.Module) -> None:
        """Make it before a worker in this process takes the model over."""
        self.state = model.state_dict()
        names = {id(tensor): name for name, tensor in named_tensors(model).items()}
        self._first_names = {
            k: names.get(id(v)) for k, v in model.state_dict(keep_vars=True).items()
        }

    def write_best(
        self,
        client: Client,
        subspace: Subspace,
        points: Sequence[list[float]],
        score: Callable[[Mapping[str, float]], float],
        path: Path,
    ) -> tuple[list[float], dict[str, float]]:
        """Leaves the point with the lowest score in `path`, and returns it with its values."""
        found = [self._write(client, subspace, point, path) for point in points]
        best = int(np.argmin(np.nan_to_num(list(map(score, found)), nan=np.inf)))
        if best != len(points) - 1:
            self._write(client, subspace, points[best], path)
        return points[best], found[best]

    def _write(
        self, client: Client, subspace: Subspace, point: list[float], path: Path
    ) -> dict[str, float]:
        """Writes one point, and returns every metric of what the file then holds."""
        changed = client.call(_changed_tensors, subspace, point)
        state = {k: changed.get(self._first_names[k] or "", v) for k, v in self.state.items()}
        _write_file({k: v.cpu() if isinstance(v, Tensor) else v for k, v in state.items()}, path)
        return client.call(_measure, read_weight_file(path))


def is_written_by_save(path: Path) -> bool:
    with suppress(OSError, zipfile.BadZipFile, safetensors.SafetensorError):
        if path.suffix == ".pt":
            with zipfile.ZipFile(path) as archive:
                return archive.comment == _MARK.encode()
        with safetensors.safe_open(path, "pt") as file:
            return bool((file.metadata() or {}).get("written_by") == _MARK)
    return False


def _write_file(state: Mapping[str, StateValue], path: Path) -> None:
    """Writes a state dict in the format of the path's ending, with the mark of `save`."""
    if path.suffix == ".pt":
        with path.open("wb") as file:
            torch.save(state, file)
        with zipfile.ZipFile(path, "a") as archive:
            archive.comment = _MARK.encode()
        return
    if others := [name for name, value in state.items() if not isinstance(value, Tensor)]:
        raise JobError(
            f"{listed(others)} are no tensors, so safetensors cannot hold them. Use .pt."
        )
    # A tied tensor is written under each name, as `load_state_dict` expects.
    seen, apart = set[int](), {}
    for name, tensor in state.items():
        memory = tensor.untyped_storage().data_ptr()
        apart[name] = (tensor.clone() if memory in seen else tensor).contiguous()
        seen.add(memory)
    try:
        safetensors.torch.save_file(apart, path, {"format": "pt", "written_by": _MARK})
    except safetensors.SafetensorError as error:
        raise OSError(str(error)) from error


def _changed_tensors(worker: Worker, packed: Subspace, point: list[float]) -> dict[str, Tensor]:
    """Forms the tensors that differ at a point, before `.eval()` has had a chance to merge them."""
    replica, subspace = worker.replica, unpacked(packed, worker)
    (row,) = subspace.rows(np.array([point], dtype=float))
    changed = {n: subspace.weight(n, row).to(replica.tensors[n].dtype) for n in subspace.stacks}
    if source := replica.objective.batchnorm_split:
        with as_job_error("Recomputing BatchNorm's statistics"):
            replica.load(changed.items())
            changed |= {n: t.cpu() for n, t in replica.recompute_statistics(replica.splits[source])}
    return changed


def _measure(worker: Worker, state: Mapping[str, Tensor]) -> dict[str, float]:
    with as_job_error("Evaluating the saved weights"):
        return measure(worker.replica, worker.replica.known(state), recomputes=False)
