"""Real Ray nodes and a real S3 server, on loopback, ended by their process ids."""

import json
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import torch

BIN = Path(sys.executable).parent
HAS_GPU = torch.cuda.is_available()
SIMULATED_GPUS = {} if HAS_GPU else {"SIMULATED_GPU": "1"}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_until(condition, seconds=120, what="the condition"):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return result


def kill_tree(pid):
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


class Cluster:
    """A head with a token and no CPUs of its own, to which worker nodes can be added.

    With `most_nodes`, Ray's autoscaler adds and removes them.
    """

    def __init__(self, dashboard=False, environment=None, most_nodes=0):
        self.folder = Path(tempfile.mkdtemp(prefix="lt-", dir="/tmp"))
        # Keeps the head from asking cloud metadata servers where it is.
        (self.folder / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
        port, dashboard_port = free_port(), free_port()
        self.address, self.url = f"127.0.0.1:{port}", f"http://127.0.0.1:{dashboard_port}"
        self.client_environment = {
            "RAY_AUTH_MODE": "token",
            "RAY_AUTH_TOKEN": secrets.token_hex(32),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        }
        self._environment, self._processes = environment or {}, []
        scaling = self._autoscaler(most_nodes) if most_nodes else []
        self._start(
            ["--head", f"--port={port}", "--num-cpus=0", f"--temp-dir={self.folder}", *scaling],
            [f"--include-dashboard={dashboard}", f"--dashboard-port={dashboard_port}"],
        )

    def _autoscaler(self, most_nodes):
        from ray.autoscaler._private.fake_multi_node import node_provider

        head, switches = node_provider.FAKE_HEAD_NODE_ID, ["use_node_id_as_ip", "launch_multiple"]
        switches += ["disable_node_updaters", "disable_launch_config_check"]
        resources = {"CPU": 1, "GPU": 1, "object_store_memory": 100_000_000}
        steps = ["initialization", "setup", "head_setup", "worker_setup"]
        steps += ["head_start_ray", "worker_start_ray"]
        config = {
            "cluster_name": "test",
            "max_workers": most_nodes,
            "idle_timeout_minutes": 0.1,
            "provider": {
                "type": "external",
                "module": f"{node_provider.__name__}.FakeMultiNodeProvider",
                "head_node_id": head,
                "gcs_address": self.address,
                **dict.fromkeys(switches, True),
            },
            **{f"{step}_commands": [] for step in steps},
            **{"file_mounts": {}, "cluster_synced_files": [], "auth": {}, "upscaling_speed": 1.0},
            "head_node_type": "ray.head.default",
            "available_node_types": {
                "ray.head.default": {"resources": {"CPU": 0}, "node_config": {}, "max_workers": 0},
                "gpu": {"resources": resources, "node_config": {}, "max_workers": most_nodes},
            },
        }
        (file := self.folder / "autoscaler.yaml").write_text(json.dumps(config))
        self._environment |= SIMULATED_GPUS | {
            "RAY_FAKE_CLUSTER": "1",
            "RAY_enable_autoscaler_v2": "1",
            "RAY_CLOUD_INSTANCE_ID": head,
            "RAY_OVERRIDE_NODE_ID_FOR_TESTING": head,
            "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        }
        return [f"--autoscaling-config={file}"]

    def worker_nodes(self):
        """Those that the autoscaler is running."""
        count = 0
        for process in psutil.Process(self._processes[0].pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess):
                count += process.name() == "raylet" and process.status() != psutil.STATUS_ZOMBIE
        return count - 1

    def add_node(self, cpus=1, gpus=0, environment=None, simulated=True):
        environment = (SIMULATED_GPUS if gpus and simulated else {}) | (environment or {})
        address = f"127.0.0.{len(self._processes) % 250 + 1}"
        return self._start(
            [f"--address={self.address}", f"--node-ip-address={address}"],
            [f"--num-cpus={cpus}", f"--num-gpus={gpus}"],
            {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1", **environment},
        )

    def _start(self, role, options, environment=None):
        private = {"HOME": str(self.folder), "PATH": f"{BIN}:{os.environ['PATH']}"}
        ports = [
            "--min-worker-port=0",
            "--max-worker-port=0",
            f"--dashboard-agent-listen-port={free_port()}",
        ]
        log = self.folder / f"node{len(self._processes)}.log"
        with log.open("wb") as output:
            process = subprocess.Popen(
                [
                    BIN / "ray",
                    "start",
                    "--block",
                    "--object-store-memory=300000000",
                    "--include-log-monitor=false",
                    *role,
                    *options,
                    *ports,
                ],
                env=os.environ
                | self.client_environment
                | private
                | self._environment
                | (environment or {})
                | {"PYTHONUNBUFFERED": "1"},
                cwd=self.folder,
                stdout=output,
                stderr=output,
            )
        self._processes.append(process)
        wait_until(lambda: "runtime started" in log.read_text() or process.poll() is not None)
        assert process.poll() is None, log.read_text()
        return process

    def close(self):
        for process in reversed(self._processes):
            if process.poll() is None:
                kill_tree(process.pid)
            process.wait()
        shutil.rmtree(self.folder, ignore_errors=True)


class S3:
    def __init__(self):
        from moto.server import ThreadedMotoServer

        self._make = lambda: ThreadedMotoServer("127.0.0.1", port, verbose=False)
        port = free_port()
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "not-to-be-stored-7f3a",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.start()

    def start(self):
        """What was stored before `stop` is still there."""
        self._server = self._make()
        self._server.start()

    def stop(self):
        self._server.stop()
