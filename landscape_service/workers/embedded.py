"""A private Ray cluster that starts and stops with one run."""

import json
import os
import secrets
import shutil
import site
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from landscape_service.core.errors import RunError

_START_SECONDS = 120
_LONGEST_TEMPORARY_PATH = 20  # Ray's sockets go below it, and their paths are limited.


class EmbeddedCluster:
    """Listens on loopback only, has its own token, and contacts no other host."""

    def __init__(self, cpus: int) -> None:
        short = len(tempfile.gettempdir()) <= _LONGEST_TEMPORARY_PATH
        self._folder = Path(tempfile.mkdtemp(prefix="ls-", dir=None if short else "/tmp"))
        # Without this file in its home, a head asks cloud metadata servers where it is.
        (self._folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        self.environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Keeps Ray on 127.0.0.1, on Linux too.
            "no_grpc_proxy": f"127.0.0.1,localhost,{os.environ.get('no_proxy', '')}",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
        }
        private = {"HOME": str(self._folder), "PYTHONUSERBASE": site.getuserbase()}
        inherited = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
        with (self._folder / "head.log").open("wb") as log:
            self._head = subprocess.Popen(
                [
                    sys.executable,
                    "-P",
                    "-m",
                    f"{__package__}.head",
                    self._folder,
                    json.dumps({"num_cpus": cpus}),
                ],
                env=inherited | self.environment | private,
                cwd=self._folder,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Ctrl-C is for the driver, which saves before it stops.
            )

    def address(self) -> str:
        """Waits until the cluster is up."""
        deadline = time.monotonic() + _START_SECONDS
        while not (file := self._folder / "address").exists():
            if self._head.poll() is not None or time.monotonic() > deadline:
                output = (self._folder / "head.log").read_text(errors="replace")[-2000:]
                raise RunError(
                    f"The embedded Ray did not start. --inline needs none. It said:\n{output}"
                )
            time.sleep(0.05)
        return file.read_text()

    def stop(self) -> None:
        """Kills the head's own descendants, by id. They hold nothing that needs saving."""
        processes = []
        with suppress(psutil.Error):
            head = psutil.Process(self._head.pid)
            head.suspend()  # So that it starts nothing more.
            processes = [head, *head.children(recursive=True)]
        for process in processes:
            with suppress(psutil.Error):
                process.kill()
        self._head.communicate()
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._head.pid, 9)  # Any that a descendant started meanwhile.
        shutil.rmtree(self._folder, ignore_errors=True)
