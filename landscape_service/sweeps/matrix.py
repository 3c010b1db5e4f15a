"""Runs the members of a matrix on one set of workers, side by side where there are several."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from weakref import WeakValueDictionary

import torch

from landscape_service.console.progress import outer_progress
from landscape_service.core.errors import AnotherJob, JobError, LandscapeError, RunError
from landscape_service.job.data import SplitBatches
from landscape_service.job.fetching import inputs_of
from landscape_service.job.file import JobFile
from landscape_service.job.loading import LoadedJob, UserObjects, load
from landscape_service.job.matrix import Matrix
from landscape_service.job.schema import SweepJob
from landscape_service.objective.memory import free_memory
from landscape_service.store.location import Location
from landscape_service.store.matrix import Labels, described, member_location, member_name
from landscape_service.store.metadata import ROOT
from landscape_service.store.ownership import require_ours
from landscape_service.store.store import Store
from landscape_service.sweeps.history import summary_of
from landscape_service.sweeps.manifest import MatrixManifest
from landscape_service.sweeps.reuse.overlap import NotReusable
from landscape_service.sweeps.run import run_sweep
from landscape_service.sweeps.sweep import Precedents, Sweep
from landscape_service.workers.launch import Launcher

_MOST_AT_ONCE = 64
_COPIES_IN_THE_DRIVER = 5
_MOST_SHOWN = 5
_MOST_NAMED = 8

log = logging.getLogger(__name__)

Live = Callable[[Labels], UserObjects]


class MatrixRun:
    """One run of a matrix.

    Members are loaded in the main thread, one at a time, since that runs the user's code.
    """

    def __init__(
        self,
        matrix: Matrix,
        launcher: Launcher,
        overwrite: bool,
        live: Live | None,
        has_output: bool,
        older: Sequence[Store],
    ) -> None:
        """`older` are the stores that its members may reuse."""
        self._matrix, self._launcher, self._overwrite = matrix, launcher, overwrite
        self._live, self._has_output = live, has_output
        self._root = Location(matrix.file.output())
        self._older = older
        self._readings: dict[str, SplitBatches] = {}
        if older:
            self._require_one_reusable()
        self._manifest = MatrixManifest(matrix.record(bool(live)), self._root, overwrite)
        self._precedents = Precedents()
        self._running: dict[Future[None], Labels] = {}
        self._failures: list[tuple[Labels, LandscapeError]] = []
        self._to_replace: set[str] = set()
        self._is_reusable = False
        self._fitting = 1
        self._tensors: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()
        self._shares_a_model = False

    def _require_one_reusable(self) -> None:
        """Raises, before anything is written, unless some member can reuse an older store."""
        names = {store.location.address.rpartition("/")[2] for store in self._older}
        refusals = []
        for labels, file in sorted(
            self._matrix.members(), key=lambda m: member_name(m[0]) not in names
        ):
            try:
                with self._loaded(labels, file) as loaded:
                    Sweep.reusing(loaded, None, self._older, self._has_output, self._readings)
                return
            except JobError as error:
                refusals.append(str(error))
        raise JobError(refusals[0])

    @contextmanager
    def _loaded(self, labels: Labels, file: JobFile[SweepJob]) -> Iterator[LoadedJob[SweepJob]]:
        with (
            inputs_of(file) as inputs,
            load(file, inputs, self._live and self._live(labels)) as loaded,
        ):
            yield loaded

    def _sweep(self, loaded: LoadedJob[SweepJob], store: Store | None) -> Sweep:
        """A member's sweep. One that is new to the study has nothing to reuse, and is measured."""
        try:
            return Sweep.reusing(loaded, store, self._older, self._has_output, self._readings)
        except NotReusable:
            log.info("No older store has this member's model, space and data.")
            return Sweep.of(loaded, store, self._has_output, self._readings)

    def run(self) -> None:
        """Runs every member, and raises at the end if any failed."""
        # Those that have begun come first, since they may turn out to be another job's.
        begun = self._manifest.begun
        members = sorted(self._matrix.members(), key=lambda m: member_name(m[0]) not in begun)
        with outer_progress("members") as progress, ThreadPoolExecutor(_MOST_AT_ONCE) as threads:
            progress.begin(0, self._matrix.size)
            self._progress = progress
            try:
                self._run_all(threads, members)
                self._overwrite = True
                self._run_all(
                    threads, [m for m in members if member_name(m[0]) in self._to_replace]
                )
            finally:
                self._launcher.shared_actors.stop.set()
                self._manifest.write()
        self._manifest.write(with_members=True)
        self._require_success()

    def _run_all(
        self, threads: ThreadPoolExecutor, members: Sequence[tuple[Labels, JobFile[SweepJob]]]
    ) -> None:
        """Runs these members, as many at a time as there are lanes."""
        shared_actors = self._launcher.shared_actors
        for index, (labels, file) in enumerate(members):
            # The first runs alone, so that the others can start from its plan.
            while len(self._running) >= (self._lanes() if index > 1 else 1):
                self._collect()
            shared_actors.waiting = len(members) - index - 1
            shared_actors.running = min(
                self._lanes() if index else 1, len(self._running) + 1 + shared_actors.waiting
            )
            log.info("Member %d of %d: %s.", index + 1, len(members), described(labels))
            self._start(threads, labels, file)
        while self._running:
            shared_actors.running = len(self._running)
            self._collect()

    def _lanes(self) -> int:
        """How many members may run side by side."""
        if self._launcher.inline or self._shares_a_model:
            return 1
        return min(self._launcher.shared_actors.places, self._fitting, _MOST_AT_ONCE)

    def _start(self, threads: ThreadPoolExecutor, labels: Labels, file: JobFile[SweepJob]) -> None:
        """Loads a member, and runs it inline or on a thread of its own."""
        if not self._live:  # Ray may have replaced a submitted job's folder, as a node joined.
            os.chdir(file.folder)
        try:
            with ExitStack() as held:
                require_ours(location := Location(file.output()))
                loaded = held.enter_context(self._loaded(labels, file))
                store = None if self._overwrite else Store.find(location)
                sweep = self._sweep(loaded, store)
                if store:
                    sweep.identity.require_same(store.header.fingerprints, location)
                self._take_note(loaded, sweep)
                client = sweep.client(self._launcher)
                if not self._launcher.inline:
                    client.start()
                own = held.pop_all()

            def finish() -> None:
                admit = partial(self._manifest.admit, labels)
                with own:
                    run_sweep(sweep, location, client, self._overwrite, self._precedents, admit)

            if self._launcher.inline:
                finish()
                self._ended(labels, None)
            else:
                self._running[threads.submit(finish)] = labels
        except LandscapeError as error:
            self._ended(labels, error)

    def _take_note(self, loaded: LoadedJob[SweepJob], sweep: Sweep) -> None:
        """Notes how many members fit in memory, and whether they overwrite one shared model."""
        tensors = {id(tensor): tensor for tensor in loaded.model.parameters()}
        is_written = not loaded.is_live or loaded.job.model.checkpoint or loaded.job.has_landmarks
        self._shares_a_model |= bool(is_written) and any(key in self._tensors for key in tensors)
        self._tensors.update(tensors)
        each = _COPIES_IN_THE_DRIVER * sweep.objective.working_bytes
        self._fitting = max(1, len(self._running) + free_memory(torch.device("cpu")) // each)

    def _collect(self) -> None:
        """Waits briefly for running members, and takes note of those that have ended."""
        for future in wait(self._running, 0.5, FIRST_COMPLETED).done:
            labels = self._running.pop(future)
            try:
                future.result()
            except LandscapeError as error:
                self._ended(labels, error)
            else:
                self._ended(labels, None)
        self._progress.show()

    def _ended(self, labels: Labels, error: LandscapeError | None) -> None:
        """Records a member's outcome, or queues it to be replaced."""
        if (
            isinstance(error, AnotherJob)
            and not self._overwrite
            and self._manifest.may_replace(labels)
        ):
            log.info("An earlier --overwrite was to replace %s. That follows.", described(labels))
            self._to_replace.add(member_name(labels))
            return
        self._progress.advance(1)
        self._progress.show()
        if error:
            store = str(member_location(self._root, labels))
            cause = JobError(str(error).replace(store, "Its store"))
            self._manifest.note_failure(labels, summary_of(cause))
            log.warning("The member %s failed. The others go on.", described(labels))
            self._failures.append((labels, type(error)(str(error))))  # Its frames hold the model.
        if isinstance(error, AnotherJob):
            self._manifest.exclude(labels)
            self._is_reusable |= error.is_reusable

    def _require_success(self) -> None:
        """Raises one error for all the failed members, with each cause given once."""
        if not self._failures:
            return
        if self._root.names() == [ROOT]:
            self._root.remove("")
        causes: dict[str, list[str]] = {}
        for labels, error in self._failures:
            store = member_location(self._root, labels)
            cause = str(error).replace(str(store), "Its store")
            causes.setdefault(cause, []).append(described(labels))
        stories = [
            f"{_some_of(names)}:\n{cause if number < _MOST_SHOWN else cause.splitlines()[0]}"
            for number, (cause, names) in enumerate(causes.items())
        ]
        kind = JobError if all(isinstance(e, JobError) for _, e in self._failures) else RunError
        count = f"{len(self._failures):,} of {self._matrix.size:,} members failed."
        message = "\n\n".join([count, *stories])
        if kind is JobError and self._is_reusable:
            raise AnotherJob(message, is_reusable=True)
        raise kind(message)


def _some_of(members: Sequence[str]) -> str:
    """Names the first few members, and counts the rest."""
    rest = len(members) - _MOST_NAMED
    return "; ".join(members[:_MOST_NAMED]) + (f"; and {rest:,} more" if rest > 0 else "")
