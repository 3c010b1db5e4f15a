"""Runs on the embedded Ray, as real processes with real signals."""

import ipaddress
import json
import os
import signal
import socketserver
import subprocess
import sys
import threading
from contextlib import suppress

import numpy as np
import psutil
import pytest
import xarray as xr
from servers import wait_until
from support import assert_bowl, cli, finish, spawn, stored_count

pytestmark = pytest.mark.heavy


def state(store):
    return json.loads(cli("status", store, "--json").stdout)["state"]


def alive(processes):
    return [p for p in processes if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]


def test_a_killed_driver_resumes_without_repeating_stored_points(folder):
    driver = spawn("run", folder.scripted(delay=0.15), "--workers", 2)
    wait_until(lambda: stored_count(folder.store) > 10)
    assert state(folder.store) == "running"
    live = xr.open_zarr(folder.store)
    mask = live.evaluated.values
    assert np.isfinite(live.test_loss.values[mask]).all()
    cluster = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    driver.communicate()
    assert state(folder.store) == "interrupted"
    stored = assert_bowl(folder.store, complete=False)
    assert 10 < len(stored) < 153
    assert len(folder.evaluations().keys() - stored) * 0.15 / 2 <= 5
    wait_until(lambda: not alive(cluster), 90, "the cluster to end")

    folder.forget_calls()
    folder.scripted()
    stdout, stderr = finish(spawn("resume", folder.store, "--workers", 1))
    assert_bowl(folder.store)
    assert stored.isdisjoint(folder.evaluations())
    assert set(folder.evaluations().values()) == {1}
    assert "landscape plot" in stdout
    assert "ray" not in stderr.lower()


@pytest.mark.parametrize(
    ("number", "options"),
    [(signal.SIGINT, ["--workers", 1]), (signal.SIGTERM, ["--inline"])],
)
def test_a_signal_saves_what_is_finished(folder, number, options):
    driver = spawn("run", folder.scripted(delay=0.15), *options, start_new_session=True)
    before = wait_until(lambda: stored_count(folder.store))
    cluster = psutil.Process(driver.pid).children(recursive=True)
    os.killpg(driver.pid, number)
    _, stderr = finish(driver, 128 + number)
    assert f"landscape resume {folder.store}" in stderr
    assert "Traceback" not in stderr
    assert len(assert_bowl(folder.store, complete=False)) >= before
    assert not list((folder.store / "sweep" / "lease").iterdir())
    wait_until(lambda: not alive(cluster), 10, "the cluster to end")


def test_it_is_private_and_contacts_nobody(folder, tmp_path):
    requests = []

    class Recorder(socketserver.StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline())

    (home := tmp_path / "home").mkdir()
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Recorder) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{proxy.server_address[1]}"
        environment = {
            k: v
            for k, v in os.environ.items()
            if not k.startswith("RAY_") and "proxy" not in k.lower()
        }
        environment |= dict.fromkeys(
            ["http_proxy", "https_proxy", "HTTP_PROXY", "HTTPS_PROXY"], url
        )
        environment |= {"HOME": str(home), "RAY_ADDRESS": "127.0.0.1:9"}
        command = [sys.executable, "-m", "landscape_service", "run", folder.scripted(delay=0.1)]
        command += ["--workers", "1"]
        driver = subprocess.Popen(
            command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True
        )
        wait_until(lambda: stored_count(folder.store) or driver.poll() is not None)
        listening, tokens = set(), set()
        for process in [root := psutil.Process(driver.pid), *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                listening |= {c.laddr.ip for c in process.net_connections() if c.status == "LISTEN"}
                if process.name() == "gcs_server":
                    tokens.add(process.environ()["RAY_AUTH_TOKEN"])
        folder.set_delay(0)
        finish(driver)
        assert not requests
        # The recorder does notice a request.
        subprocess.run(
            [sys.executable, "-c", "import urllib.request as r; r.urlopen('http://127.0.0.1:9')"],
            env=environment,
            capture_output=True,
        )
        assert len(requests) == 1
        proxy.shutdown()
    assert listening
    assert all(ipaddress.ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening)
    assert [len(token) for token in tokens] == [64]
    assert not list(home.iterdir())
    assert_bowl(folder.store)


def test_more_gpus_than_exist_are_refused(folder):
    result = cli("run", folder.write(execution={"gpus_per_worker": 1, "workers": 64}))
    assert result.exit_code == 2
    assert "asks for 64 GPU" in result.stderr
    assert not folder.store.exists()


NOTEBOOK = """
import os, numpy as np, torch
from torch import nn
from torch.nn.utils.parametrizations import weight_norm
import landscape_service.workers.transfer
from landscape_service import sweep

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = weight_norm(nn.Linear(4, 4)), nn.Linear(4, 4).bfloat16()
        self.again = nn.Linear(4, 4)
        self.again.weight = self.last.weight

    def forward(self, x):
        return self.again(self.last(self.first(x.mul_(2)).tanh()))

landscape_service.workers.transfer._GROUP_BYTES = 200
model, environment = Net(), dict(os.environ)
data = [(torch.randn(n, 4), torch.randint(4, (n,))) for n in (7, 7, 7, 7, 2)]
here = sweep(model, data, nn.CrossEntropyLoss(), x=(-1, 1, 5))
for options in ({"workers": 2}, {"workers": 1, "output": "out.zarr"}):
    there = sweep(model, data, nn.CrossEntropyLoss(), x=(-1, 1, 5), **options)
    np.testing.assert_allclose(there.data_loss, here.data_loss, rtol=1e-5)
assert not any(name.startswith("RAY_AUTH") for name in os.environ.keys() - environment)
"""


@pytest.mark.slow
def test_a_class_from_a_notebook_runs_on_ray(tmp_path):
    subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, check=True)
    assert state(tmp_path / "out.zarr") == "complete"
