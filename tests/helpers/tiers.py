"""Which tests `make quick` leaves out, what the others may not start, and what runs first."""

import os
import re
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest

HEAVY_FIXTURES = {"browser", "cluster", "s3"}
# The name of a program that a quick test may not start. Another Python might start Ray.
HEAVY_PROGRAM = re.compile(r"python[\d.]*|landscape|ray|gcs_server|raylet|chrom.*")
PLAYWRIGHT_START = "playwright.sync_api.PlaywrightContextManager.__enter__"
# Slowest first, by `pytest --durations=0`. The other files are short enough to fill the gaps.
SLOWEST_FILES = [
    "test_cluster.py",
    "test_gpu.py",
    "test_curvature.py",
    "test_embedded.py",
    "test_workers.py",
    "test_autoscaler.py",
    "test_page.py",
    "test_large_models.py",
    "test_matrix.py",
    "test_reuse.py",
    "test_mixes.py",
    "test_other_matrices.py",
    "test_subsets.py",
    "test_refinement.py",
    "test_submit.py",
    "test_training.py",
    "test_values.py",
    "test_docs.py",
    "test_ladder.py",
    "test_real_files.py",
]


def is_heavy_by_its_setup(item):
    """Whether a test's fixtures, its device or its `slow` mark keep it out of the quick tier."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    return (
        not HEAVY_FIXTURES.isdisjoint(item.fixturenames)
        or parameters.get("device") in ("gpu", "cuda")
        or item.get_closest_marker("slow") is not None
    )


def starting_order(item):
    """A sort key that puts the slowest files first, so that no worker ends alone with one."""
    name = item.path.name
    return SLOWEST_FILES.index(name) if name in SLOWEST_FILES else len(SLOWEST_FILES)


def refuse(what):
    # This is no `Exception`, so the code under test does not catch it.
    pytest.fail(f"This test starts {what}, so it needs @pytest.mark.heavy.")


@contextmanager
def nothing_heavy():
    """Fails the test instead of starting Ray, an S3 server, a browser or another Python."""
    start_process = subprocess.Popen.__init__

    def start_if_light(process, args, *others, **options):
        program = args if isinstance(args, str | bytes | os.PathLike) else args[0]
        name = Path(os.fsdecode(program)).name
        if HEAVY_PROGRAM.fullmatch(name):
            refuse(name)
        start_process(process, args, *others, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(subprocess.Popen, "__init__", start_if_light)
        patch.setattr("ray.init", lambda *_, **__: refuse("Ray"))
        patch.setattr("servers.S3.__init__", lambda _: refuse("an S3 server"))
        patch.setattr(PLAYWRIGHT_START, lambda _: refuse("a browser"))
        yield
