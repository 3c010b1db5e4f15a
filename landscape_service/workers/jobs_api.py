"""Ray's Jobs API."""

import asyncio
import logging
import os
import re
import shlex
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from landscape_service.core.errors import JobError, LandscapeError, RunError
from landscape_service.store.urls import require_no_secret
from landscape_service.workers.connection import TOKEN_ADVICE, ray_environment, require_listening

# Not secret, and passed on only where the cluster has no value of its own.
_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")
_SECONDS_TO_START = 30
_UNDER_WAY = re.compile(r"^(Path on|Resuming|Reusing|Epoch|Evaluating|Finding)", re.MULTILINE)


def new_job_id() -> str:
    return f"landscape-{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:6]}"


def entry_point(arguments: Sequence[str], python: str, variables: Mapping[str, str]) -> str:
    """The shell command that runs `landscape` with these arguments on a cluster's head."""
    defaults = [
        f'[ -n "${name}" ] || export {name}={shlex.quote(require_no_secret(value))}; '
        for name in _SETTINGS
        if (value := os.environ.get(name))
    ]
    exports = [f"export {name}={shlex.quote(value)}; " for name, value in variables.items()]
    return "".join([*defaults, *exports]) + shlex.join(
        ["exec", python, "-P", "-m", "landscape_service", *arguments]
    )


class JobsClient:
    """Submits a job to a cluster's dashboard, and follows it."""

    def __init__(self, address: str) -> None:
        try:
            from ray.job_submission import JobSubmissionClient
        except ImportError as error:
            raise JobError(
                "Submitting needs Ray's dashboard client: install the `cluster` extra."
            ) from error
        self.address = require_no_secret(address if "://" in address else f"http://{address}")
        if not self.address.startswith(("http://", "https://")):
            raise JobError(
                f"{address} is not a dashboard's address, such as http://127.0.0.1:8265."
            )
        require_listening(self.address, 443 if self.address.startswith("https") else 80)
        with self._explained(JobError):
            self._client: Any = JobSubmissionClient(self.address)

    @contextmanager
    def _explained(self, kind: type[LandscapeError]) -> Iterator[None]:
        """Around a call to the dashboard: reports its failure as an error of this `kind`."""
        logging.disable(logging.INFO)  # The client's modules each set their own level.
        try:
            # These would override the address that was asked for.
            with ray_environment({"RAY_ADDRESS": None, "RAY_API_SERVER_ADDRESS": None}):
                yield
        except Exception as error:
            if any(sign in repr(error) for sign in ("Authenticat", "401", "403")):
                raise JobError(
                    f"{self.address} refused the token, or got none. {TOKEN_ADVICE}"
                ) from error
            raise kind(
                f"The Jobs API at {self.address} failed: {str(error)[:300]}\nCheck that this "
                "is the "
                "dashboard's address (port 8265), and that it is still up."
            ) from error
        finally:
            logging.disable(logging.NOTSET)

    def submit(self, name: str, folder: Path, command: str) -> None:
        """Uploads a folder and starts a command in it, as the job of this name."""
        with self._explained(JobError):
            environment = {"working_dir": str(folder)}
            self._client.submit_job(entrypoint=command, submission_id=name, runtime_env=environment)

    def ends_at_once(self, name: str) -> bool:
        """Waits a little for the job to get under way, and says whether it has failed instead."""
        deadline = time.monotonic() + _SECONDS_TO_START
        with self._explained(RunError):
            while not (status := self._client.get_job_status(name)).is_terminal():
                if time.monotonic() > deadline or _UNDER_WAY.search(
                    self._client.get_job_logs(name)
                ):
                    return False
                time.sleep(0.5)
        return bool(status == "FAILED")

    def follow(self, name: str, show: Callable[[str], None]) -> int:
        """Show the job's log until it ends, and return its exit status."""

        async def tail() -> None:
            async for lines in self._client.tail_job_logs(name):
                show(lines)

        with self._explained(RunError):
            asyncio.run(tail())
            while not (job := self._client.get_job_info(name)).status.is_terminal():
                time.sleep(0.5)
        if job.status == "SUCCEEDED":
            return 0
        if job.status == "STOPPED":
            return 143
        if job.driver_exit_code in (1, 2, 130, 143):
            return int(job.driver_exit_code)
        show(f"{job.message}\n")
        return 1
