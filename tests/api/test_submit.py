"""S3, and submission through the Jobs API to a real cluster."""

import re
import subprocess
import threading

import nets
import numpy as np
import pytest
import torch
import xarray as xr
from servers import BIN, Cluster, free_port, kill_tree, wait_until
from support import assert_bowl, cli, finish, seeded, spawn, stored_count, surface_job

from landscape_service import open_landscape, run
from landscape_service.store.store import Store

SLOW = """
import os, time, nets
def slow(model, batch):
    time.sleep(0.2 * os.path.exists(os.environ.get("SLOW_WHILE", "")))
    return nets.tilted(*model.at.tolist())
"""


@pytest.mark.slow
def test_submit_lose_a_node_stop_and_submit_again(folder, s3, tmp_path, monkeypatch):
    (slow := tmp_path / "slow").touch()
    store = f"s3://{s3.bucket}/runs/a b.zarr"
    torch.save(nets.Point().state_dict(), folder.path / "final.pt")
    (folder.path / ".gitignore").write_text("*.pt\n")
    job = folder.write(
        surface_job("mine:slow", 17, 17),
        code=SLOW,
        model={"call": "nets:Point", "checkpoint": "final.pt"},
    )
    no_store = dict.fromkeys(s3.environment, "")
    cluster = Cluster(dashboard=True, environment={"SLOW_WHILE": str(slow)})
    try:
        nodes = [cluster.add_node(environment=no_store) for _ in range(2)]
        environment = cluster.client_environment | {"RAY_ADDRESS": "http://127.0.0.1:9"}
        command = ["submit", job, "--address", cluster.url, "--output", store]
        on_cpus = ["--set", "execution.gpus_per_worker=0"]

        _, log = finish(spawn(*command, environment=environment | {"RAY_AUTH_TOKEN": "0" * 64}), 2)
        assert "RAY_AUTH_TOKEN" in log
        _, log = finish(spawn(*command, environment=environment), 2)
        assert "no GPU in sight" in log
        _, log = finish(spawn(*command, "--detach", environment=environment), 2)
        assert "no GPU in sight" in log

        following = spawn(*command, *on_cpus, environment=environment)
        name = following.stdout.readline().split()[1].rstrip(".")
        before = wait_until(lambda: stored_count(store))
        kill_tree(nodes[0].pid)
        wait_until(lambda: stored_count(store) > before + 20)
        for key, value in cluster.client_environment.items():
            monkeypatch.setenv(key, value)
        ray_job = [BIN / "ray", "job"]
        subprocess.run(
            [*ray_job, "stop", name, "--address", cluster.url], check=True, capture_output=True
        )
        _, log = finish(following, 143)
        assert "Interrupted. Finished points are stored" in log
        stored = assert_bowl(store, complete=False)
        assert len(stored) < 17 * 17

        slow.unlink()
        _, log = finish(spawn(*command, *on_cpus, "--workers", 1, environment=environment))
        assert f"Resuming: {len(stored)} of 289" in log
        finer = "--reuse", store, "--output", f"{store}2", "--set", "grid.x.points=33"
        started, log = finish(spawn(*command, *on_cpus, *finer, environment=environment))
        assert "Reusing 289 of 561" in log
        assert started.split()[1].rstrip(".") in cli("status", f"{store}2").stdout
        assert Store.open(f"{store}2").state.job_folder == str(folder.path)
        assert_bowl(f"{store}2")
        listing = subprocess.run(
            [*ray_job, "list", "--address", cluster.url], capture_output=True, text=True
        ).stdout
    finally:
        cluster.close()
    plain = xr.open_zarr(store, storage_options={"skip_instance_cache": True})
    np.testing.assert_array_equal(plain.test_loss, run(job, inline=True).test_loss)
    assert name in listing
    for secret in (
        s3.environment["AWS_SECRET_ACCESS_KEY"],
        cluster.client_environment["RAY_AUTH_TOKEN"],
    ):
        assert secret not in listing + log + str(plain.attrs)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ([], "would vanish"),
        (["--output", "relative.zarr"], "would vanish"),
        (["--output", "/shared/a.zarr", "--set", "grid.x.pionts=3"], "Did you mean 'points'"),
        (["--output", "/shared/a.zarr"], "Cannot reach a Ray cluster"),
    ],
)
def test_submit_validates_first(folder, options, message):
    result = cli("submit", folder.write(), "--address", f"http://127.0.0.1:{free_port()}", *options)
    assert result.exit_code == 2
    assert message in result.stderr


def test_submit_refuses_missing_and_oversized_inputs(folder):
    def submit():
        job = folder.write(
            model={"call": "nets:mlp", "checkpoint": "big.pt"}, output="/shared/a.zarr"
        )
        return cli("submit", job, "--address", f"http://127.0.0.1:{free_port()}").stderr

    assert "big.pt is not among the files uploaded" in submit()
    with (folder.path / "big.pt").open("wb") as file:
        file.truncate(200_000_000)
    assert re.search(r"limit is 100 MiB.*big.pt \(200.0 MB\)", submit())


def test_stores_and_inputs_on_s3(folder, s3, tmp_path):
    for epoch in (1, 2, 10):
        torch.save(seeded(nets.mlp, epoch).state_dict(), path := folder.path / f"epoch_{epoch}.pt")
        s3.client.upload_file(path, s3.bucket, f"in/{path.name}")
    store, grid = f"s3://{s3.bucket}/out.zarr", {"x": {"points": 3}, "y": {"points": 4}}
    local = folder.run(space={"kind": "pca", "paths": "epoch_*.pt"}, grid=grid)
    remote = folder.run(
        space={"kind": "pca", "paths": f"s3://{s3.bucket}/in/epoch_*.pt"}, grid=grid, output=store
    )
    xr.testing.assert_equal(remote, local)
    for command in (
        ["resume"],
        ["status"],
        ["analyze"],
        ["plot", "-o", tmp_path / "a.png"],
        ["export", "-o", tmp_path / "a.csv"],
    ):
        assert cli(*command, store).exit_code == 0
    assert run(folder.write(), output=store, overwrite=True, inline=True).test_loss.shape == (3, 5)


def test_a_missing_bucket_or_object_is_named(folder, s3):
    assert "bucket 'absent' does not exist" in folder.refusal(output="s3://absent/a.zarr")
    model = {"call": "nets:mlp", "checkpoint": f"s3://{s3.bucket}/absent.pt"}
    assert "absent.pt does not exist" in folder.refusal(model=model)


def test_an_outage_loses_nothing_that_was_stored(folder, s3, monkeypatch):
    monkeypatch.setattr("s3fs.S3FileSystem.retries", 1)
    monkeypatch.setattr("landscape_service.store.lease.EXPIRY_SECONDS", 2.0)
    monkeypatch.setattr("landscape_service.store.lease.HEARTBEAT_SECONDS", 0.5)
    store, seen = f"s3://{s3.bucket}/out.zarr", []
    outage = threading.Thread(
        target=lambda: (seen.append(wait_until(lambda: stored_count(store))), s3.stop())
    )
    outage.start()
    result = cli("run", folder.scripted(delay=0.1, output=store), "--inline")
    outage.join()
    assert result.exit_code == 1
    assert "What was stored before is safe" in result.stderr
    s3.start()
    stored = assert_bowl(store, complete=False)
    assert len(stored) >= seen[0]
    folder.forget_calls()
    run(folder.scripted(output=store), inline=True)
    assert open_landscape(store).evaluated.all()
    assert stored.isdisjoint(folder.evaluations())


@pytest.mark.parametrize("is_stored", [False, True], ids=["twice refused", "stored, but no reply"])
def test_errors_that_s3_recovers_from_do_not_end_the_run(folder, s3, monkeypatch, is_stored):
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication as Server

    failures = ["lease"] if is_stored else ["lease", "lease", "test_loss/c", "test_loss/c"]

    def answer(server, request, start, real=Server.__call__):
        if not (
            failures and request["REQUEST_METHOD"] == "PUT" and failures[0] in request["PATH_INFO"]
        ):
            return real(server, request, start)
        failures.pop(0)
        list(real(server, request, lambda *_: None) if is_stored else ())
        start("500 Internal Server Error", [("Content-Type", "application/xml")])
        return [b"<Error><Code>InternalError</Code><Message>Try again</Message></Error>"]

    monkeypatch.setattr(Server, "__call__", answer)
    run(folder.scripted(output=(store := f"s3://{s3.bucket}/out.zarr")), inline=True)
    assert not failures
    assert_bowl(store)
