"""Keeps the record of a run up to date in its store."""

import time
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from types import TracebackType

from landscape_service.console.progress import Progress
from landscape_service.core.errors import JobError, LandscapeError
from landscape_service.job.secrets import shareable
from landscape_service.job.submission import Submission, git_commit
from landscape_service.store.runs import Run, next_number
from landscape_service.store.writable import WritableStore
from landscape_service.sweeps.coordinator import SweepCoordinator
from landscape_service.workers.client import Client

_SECONDS_BETWEEN_WRITES = 3.0


def _now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


def summary_of(error: BaseException) -> str:
    """Why a run ended, in a line that may be stored: no traceback, path, user name or secret."""
    if isinstance(error, KeyboardInterrupt):
        return "It was interrupted."
    lines = [line for line in str(error).splitlines() if line and not line[0].isspace()]
    if not isinstance(error, LandscapeError):
        return shareable(f"{type(error).__name__}: {''.join(lines[:1])}")
    return shareable(" ".join(line for line in lines if not line.startswith("Traceback")))


class RunRecorder:
    """Records a run once it has a store, unless it is refused or finds nothing to do."""

    def __init__(self, client: Client, folder: Path, is_kept: bool) -> None:
        """A result that is not `is_kept` gets no record."""
        self._client, self._folder, self._is_kept = client, folder, is_kept
        self._run = Run(started=_now(), updated=_now())
        self._number: int | None = None
        self._written = 0.0
        self._coordinator: SweepCoordinator | None = None
        self.store: WritableStore | None = None

    def begin(self, coordinator: SweepCoordinator) -> None:
        """Records that the run has work to do."""
        self._coordinator = coordinator
        self._run = replace(self._run, workers=self._client.scheduler.ready)
        self._write()

    def note(self, progress: Progress, workers: int) -> None:
        """Records how fast the run goes, if that is due."""
        has_first_rate = progress.rate and not self._run.rate
        self._run = replace(
            self._run,
            workers=workers,
            rate=progress.rate,
            seconds_left=progress.seconds_left,
            stage=progress.stage.partition(",")[0],
        )
        if has_first_rate or time.monotonic() > self._written + _SECONDS_BETWEEN_WRITES:
            self._write()

    def __enter__(self) -> "RunRecorder":
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        has_failed = error is not None and not isinstance(error, JobError)
        if self._coordinator or has_failed:
            reason = summary_of(error) if error else None
            self._run = replace(self._run, ended=_now(), error=reason, seconds_left=None, stage="")
            self._write()

    def _write(self) -> None:
        if not (self.store and self._is_kept):
            return
        with suppress(LandscapeError):  # The next write of a value reports it.
            if self._number is None:
                self._number = next_number(self.store.location)
                sent = Submission.current()
                commit = sent.commit if sent else git_commit(self._folder)
                self._run = replace(self._run, job_id=sent.id if sent else None, commit=commit)
            self._run = replace(
                self._run,
                updated=_now(),
                worker_seconds=round(self._client.worker_seconds, 3),
                hardware=self._coordinator.hardware if self._coordinator else [],
            )
            self._written = time.monotonic()
            self._run.write(self.store.location, self._number, self.store.guard)
            if self._run.ended:
                self.store.publish_runs()
