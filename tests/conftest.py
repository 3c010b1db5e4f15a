"""Fixtures and hooks for all the tests.

Whatever needs torch is imported where it is used. The process that hands tests to pytest's
workers reads this file too, and starts them only afterwards.
"""

import gc
import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import pytest
import tiers
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite("dense_hessians", "fast_paths", "support")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
os.environ.update(HF_HUB_OFFLINE="1", AWS_EC2_METADATA_DISABLED="true", OMP_NUM_THREADS="1")
os.environ["PYTHONPATH"] = str(Path(__file__).with_name("startup"))
gc.set_threshold(50_000)  # The libraries under test hold millions of objects.


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would start the files with the most tests first.


@pytest.hookimpl(tryfirst=True)  # `-m` must see the marks.
def pytest_collection_modifyitems(items):
    for item in filter(tiers.is_heavy_by_its_setup, items):
        item.add_marker(pytest.mark.heavy)
    items.sort(key=tiers.starting_order)


def pytest_collection_finish():
    import torch

    torch.set_num_threads(1)
    gc.freeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Guards the quick tier's tests in every run, and their fixtures of any scope."""
    with nullcontext() if item.get_closest_marker("heavy") else tiers.nothing_heavy():
        return (yield)


@pytest.fixture(autouse=True)
def _same_random_numbers():
    import torch

    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    """Runs a test once where no GPU is in sight, and once on a GPU, simulated if need be."""
    import torch
    from servers import HAS_GPU
    from simulated_gpu import simulated_gpu

    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with simulated_gpu() if request.param == "gpu" and not HAS_GPU else nullcontext():
        yield request.param


@pytest.fixture
def folder(tmp_path):
    from support import Folder

    return Folder(tmp_path / "job")


@pytest.fixture(scope="module")
def cluster():
    """One node with two CPUs and two GPUs, simulated ones if the machine has none."""
    from servers import Cluster

    running = Cluster()
    try:
        running.add_node(cpus=2, gpus=2)
        yield running
    finally:
        running.close()


@pytest.fixture
def s3(monkeypatch):
    import boto3
    from servers import S3

    server = S3()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.client = boto3.client("s3")
    server.bucket = f"bucket-{os.urandom(4).hex()}"
    server.client.create_bucket(Bucket=server.bucket)
    yield server
    server.stop()


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("Chromium is not installed")
    with sync_playwright() as playwright:
        running = playwright.chromium.launch(
            executable_path=program, args=["--enable-unsafe-swiftshader"]
        )
        yield running
        running.close()
