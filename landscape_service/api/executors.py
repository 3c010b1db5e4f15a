"""Chooses between this process and Ray, and imports Ray only if it is used."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from landscape_service.core.errors import JobError
from landscape_service.core.execution import Execution
from landscape_service.workers.embedded import EmbeddedCluster

if TYPE_CHECKING:
    from landscape_service.sweeps.sweep import Executor


@contextmanager
def executor_for(
    execution: Execution, address: str | None, inline: bool, folder: Path | None, start_now: bool
) -> Iterator["Executor"]:
    """With `start_now`, an embedded cluster starts while torch and the model load."""
    if inline and address:
        raise JobError("--inline uses no cluster, so it cannot go with --address.")
    if inline:
        from landscape_service.sweeps.sweep import Inline

        yield Inline(execution)
        return
    with ExitStack() as held:
        embedded = None
        is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
        if start_now and not address and not is_connected:
            embedded = EmbeddedCluster(execution.logical_cpus())
            held.callback(embedded.stop)
        from landscape_service.workers.executor import RayExecutor

        yield RayExecutor(execution, address, embedded, folder, held)
