"""`save`: from a point of a landscape to a model that the user keeps."""

import json
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xarray as xr

from landscape_service.analysis.attributes import space_of, tf32_errors_of
from landscape_service.analysis.choosing import candidates_for
from landscape_service.analysis.members import members_of
from landscape_service.analysis.surface import source_of
from landscape_service.api import live
from landscape_service.api.running import Place, loaded_with_workers, recorded_job
from landscape_service.checkpoints.pretrained_folder import (
    MARK,
    WEIGHTS_IN_A_FOLDER,
    move_into,
    require_saveable,
    write_folder,
)
from landscape_service.checkpoints.weight_files import read_weight_file
from landscape_service.core.errors import AnotherJob, JobError, RunError
from landscape_service.job.fetching import Inputs
from landscape_service.job.file import JobFile
from landscape_service.job.identity import RUN_AFRESH, another_job
from landscape_service.job.loading import LoadedJob, UserObjects
from landscape_service.job.matrix import Matrix, matrix_of
from landscape_service.job.schema import SweepJob
from landscape_service.report.files import replacing, require_ending
from landscape_service.spaces.transport import packed
from landscape_service.store.location import Location
from landscape_service.store.matrix import find_matrix, member_name
from landscape_service.store.reading import open_landscape
from landscape_service.store.store import Store
from landscape_service.sweeps.saving import ENDINGS, Saver, is_written_by_save
from landscape_service.sweeps.stored_directions import stored_subspace
from landscape_service.sweeps.sweep import Sweep


def save(
    result: Place | xr.Dataset,
    path: Place,
    at: str | float | Sequence[float] = "best",
    *,
    metric: str | None = None,
    select: Mapping[str, Any] | None = None,
    job_dir: Place | None = None,
    address: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Write the whole model's weights at a point, and evaluate what was written.

    `path` ends in .safetensors or .pt. For a model with `save_pretrained` it may be a folder, which
    also gets the model's tokenizer or processor.
    `result` is a store, or a Dataset that came from one or from `sweep`. `at` is the point's
    coordinates, or "best" by `metric`. `select` picks a member of a matrix. It returns the point,
    the metric that chose it and each metric's measured value, as `at`, `metric` and `values`.
    It replaces a file that `save` did not write only with `overwrite`, and never one of the job's.
    """
    target = Path(path).expanduser().resolve()
    is_folder = _names_a_folder(path)
    if not is_folder:
        require_ending(path, ENDINGS)
    if isinstance(result, xr.DataArray):
        raise JobError("Give the whole Dataset, and name this variable as `metric`.")
    whole = result if isinstance(result, xr.Dataset) else open_landscape(result)
    member, *others = members_of(whole, select)
    if others:
        raise JobError(f"Choose one member with --select, by: {', '.join(member.labels)}.")
    dataset = member.dataset
    points, score = candidates_for(dataset, at, metric)
    with tempfile.TemporaryDirectory() as folder:
        file, objects, has_output, matrix = _job_of(whole, dataset, Path(folder), job_dir)
        for each in [member for _, member in matrix.members()] if matrix else [file]:
            Inputs(each, each.folder).require_kept(partial(_is_replaced, target))
        if not overwrite:
            _require_replaceable(target)
        store = Store.open(file.output()) if has_output else None
        with (
            _changes_explained(),
            _folder_for_drafts(target) if is_folder else replacing(target) as place,
            loaded_with_workers(file, address, not address, objects) as (loaded, launcher),
        ):
            if is_folder:
                require_saveable(loaded.model, target)
            draft = place / "weights.pt" if is_folder else place
            sweep, saver = Sweep.of(loaded, store, has_output), Saver(loaded.model)
            stored = json.loads(dataset.attrs["fingerprints"])
            if not has_output:  # Its data has fingerprints only if it reused a store.
                stored = {part: stored[part] for part in stored if not part.startswith("data.")}
            if changed := sweep.identity.changed_parts(stored):
                raise another_job("The result", f"these differ: {', '.join(changed)}")
            _require_other_weights(loaded, saver, target, points[0] == space_of(dataset).centre)
            with sweep.client(launcher) as client:
                subspace = (
                    stored_subspace(sweep, client, store)
                    if store
                    else sweep.builder.rebuild(client, space_of(dataset))
                )
                write = partial(saver.write_best, client, packed(subspace, sweep.tensors))
                if sweep.identity.changed_code(stored, []):  # Only a stored point can vouch for it.
                    near = _nearest_measured(dataset, points[-1])
                    _require_as_stored(dataset, *write([near], score, draft), file.job.precision)
                point, values = write(points, score, draft)
            _require_as_stored(dataset, point, values, file.job.precision)
            if is_folder:
                write_folder(loaded.model, read_weight_file(draft), place / "model")
                move_into(place / "model", target)
    chosen_by = source_of(dataset, metric).metric if at == "best" else None
    return {"at": dict(zip("xy", point, strict=False)), "metric": chosen_by, "values": values}


def _names_a_folder(path: Place) -> bool:
    """Whether this is a folder's name. An ending of letters, unlike that of `v1.5`, is a file's."""
    ending = Path(path).suffix.lower()
    if ending in ENDINGS or Path(path).is_file():
        return False
    return Path(path).is_dir() or os.fspath(path).endswith("/") or not ending[1:].isalpha()


@contextmanager
def _folder_for_drafts(target: Path) -> Iterator[Path]:
    """A temporary folder beside `target`, from which files can be moved into it."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".partial-") as folder:
            yield Path(folder)
    except OSError as error:
        raise RunError(f"Could not write {target}: {error.strerror or error}.") from error


def _job_of(
    whole: xr.Dataset, dataset: xr.Dataset, scratch: Path, job_dir: Place | None
) -> tuple[JobFile[SweepJob], UserObjects | None, bool, Matrix | None]:
    """Finds a result's job: its file, any live objects, whether it has a store, and any matrix."""
    if space_of(dataset).kind in ("slice", "unknown") or "fingerprints" not in dataset.attrs:
        raise JobError("Give the whole result of one sweep, and not a part or a combination.")
    name = dataset["member"].item() if "member" in dataset.coords else ""
    if job := live.remembered(whole):
        made = job(live.CheckpointFolder(scratch))
        members = made.matrix.members() if made.matrix else [({}, made.file)]
        labels, file = next(each for each in members if member_name(each[0]) == name)
        return file, made.objects(labels), made.has_output, made.matrix
    if "source" not in whole.encoding:
        raise JobError("This Dataset has no store. Give the one that `sweep` or `run` returned.")
    location = Location(f"{whole.encoding['source']}/{name}")
    if not Store.open(location.address).state.job and not json.loads(dataset.attrs["job"]):
        raise JobError(
            f"{location} was made from live objects. Call sweep() again with it as `output`, and "
            "pass its result to save()."
        )
    parent, _, own = location.address.rpartition("/")
    is_member = "=" in own and find_matrix(parent)
    matrix = matrix_of(recorded_job(parent, job_dir, {})) if is_member else None
    return recorded_job(location.address, job_dir, {}), None, True, matrix


@contextmanager
def _changes_explained() -> Iterator[None]:
    """Rewords the refusal of a changed job, whose usual advice is about running it."""
    try:
        yield
    except AnotherJob as error:
        advice = "Undo the change, or run the job again and save from its new result."
        raise AnotherJob(str(error).replace(RUN_AFRESH, advice)) from None


def _require_replaceable(target: Path) -> None:
    """Raises if the target is a file or a folder whose contents `save` did not write."""
    if target.is_dir():
        is_foreign = any(target.iterdir()) and not (target / MARK).exists()
    else:
        is_foreign = (
            target.is_file() and target.stat().st_size > 0 and not is_written_by_save(target)
        )
    if is_foreign:
        raise JobError(
            f"{target} exists, and `save` did not write it. Choose another file, or replace it "
            "with --overwrite."
        )


def _is_replaced(target: Path, path: Path) -> bool:
    """Whether writing `target` would replace the input at `path`, or the weights in it."""
    is_weights = target.exists() and bool(WEIGHTS_IN_A_FOLDER.fullmatch(target.name))
    is_saved_there = path.parent == target and bool(WEIGHTS_IN_A_FOLDER.fullmatch(path.name))
    return path == target or is_saved_there or (is_weights and path == target.parent)


def _require_other_weights(
    loaded: LoadedJob[SweepJob], saver: Saver, target: Path, is_origin: bool
) -> None:
    """Raises if the target holds the job's own weights, and another point would replace them."""
    if target.exists() and not is_origin:  # The model's call may have loaded it by itself.
        held: Mapping[str, object] = {}
        with suppress(JobError):
            held = loaded.read_state(target)
        pairs = [(t, saver.state[name]) for name, t in held.items() if isinstance(t, torch.Tensor)]
        if pairs and all(torch.equal(ours.to(theirs), theirs) for ours, theirs in pairs):
            raise JobError(f"{target} holds this job's own weights. Choose another file.")


def _nearest_measured(dataset: xr.Dataset, point: list[float]) -> list[float]:
    """The coordinates of a measured point of the grid that lies near this one."""
    measured = dataset["evaluated"].transpose("x", "y", missing_dims="ignore")
    found = []
    for name, at in zip("xy", point, strict=False):
        others = [dimension for dimension in measured.dims if dimension != name]
        candidates = measured[name].values[measured.any(others).values]
        found.append(float(candidates[np.abs(candidates - at).argmin()]))
        measured = measured.sel({name: found[-1]})
    return found


def _require_as_stored(
    dataset: xr.Dataset, point: list[float], values: Mapping[str, float], precision: str
) -> None:
    """Raises if the saved weights do not give the losses that are stored for their point."""
    near = dataset.sel(dict(zip("xy", point, strict=False)), method="nearest")
    if near["evaluated"] and np.allclose(
        [near[name] for name in "xy"[: len(point)]], point, 1e-9, 1e-12
    ):
        for name in json.loads(dataset.attrs["losses"]):
            allowed = 1e-3 if precision == "float32" else 0.1
            allowed += 2 * tf32_errors_of(dataset).get(name, 0.0)
            if not np.isclose(values[name], near[name], allowed, 1e-6, equal_nan=True):
                stored = (
                    f"the weights give {name} = {values[name]:.8g}, not {near[name].item():.8g}"
                )
                raise another_job("The result", stored)
