import gc
import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings
from servers import HAS_GPU, S3, Cluster
from simulated_gpu import simulated_gpu
from support import Folder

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
torch.set_num_threads(1)
gc.set_threshold(50_000)  # The libraries under test hold millions of objects.


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(autouse=True)
def _same_random_numbers():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    """Runs a test once where no GPU is in sight, and once on a GPU, simulated if need be."""
    if request.param == "cpu":
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with simulated_gpu() if request.param == "gpu" and not HAS_GPU else nullcontext():
        yield request.param


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "job")


@pytest.fixture(scope="module")
def cluster():
    """One node with two CPUs and two GPUs, simulated ones if the machine has none."""
    running = Cluster()
    try:
        running.add_node(cpus=2, gpus=2)
        yield running
    finally:
        running.close()


@pytest.fixture
def s3(monkeypatch):
    import boto3

    server = S3()
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.client = boto3.client("s3")
    server.bucket = f"bucket-{os.urandom(4).hex()}"
    server.client.create_bucket(Bucket=server.bucket)
    yield server
    server.stop()
