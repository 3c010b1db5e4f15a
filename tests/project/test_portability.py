"""Other systems, and other versions of torch, as far as Linux can stand in for them."""

import os
import sys
from collections import namedtuple

import psutil
import pytest
from support import cli, finish, spawn

from landscape_service import open_landscape, run

WIDE = {"call": "nets:mlp", "args": {"hidden": 40}}


def test_without_what_macos_lacks(folder, monkeypatch):
    for name in ("posix_fallocate", "sched_getaffinity"):
        monkeypatch.delattr(os, name)
    usage = namedtuple("Usage", "rss vms")
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: usage(1 << 20, 1 << 20))
    monkeypatch.setattr("landscape_service.spaces.random.LARGE_BYTES", 0)
    assert cli("check", folder.write(model=WIDE)).exit_code == 0
    assert folder.run(model=WIDE).evaluated.all()


def test_without_what_windows_lacks(folder, monkeypatch):
    folder.run()
    monkeypatch.setitem(sys.modules, "fcntl", None)
    assert cli("plot", folder.store, "-o", folder.path / "a.png").exit_code == 0
    refusal = cli("check", folder.job)
    assert (refusal.exit_code, refusal.stderr.count("\n")) == (2, 1)
    assert "On Windows" in refusal.stderr


@pytest.mark.heavy
def test_a_torch_that_lacks_private_names(folder):
    expected = folder.run().load()
    removal = "import torch; del torch._weight_norm, torch._foreach_copy_\n"
    command = "from landscape_service.cli.main import main; main()"
    arguments = ["run", folder.job, "--inline", "--overwrite"]
    process = psutil.Popen(
        [sys.executable, "-c", removal + command, *arguments], stderr=-1, text=True
    )
    assert "has no _foreach_copy_" in finish(process)[1]
    assert open_landscape(folder.store).test_loss.values == pytest.approx(expected.test_loss.values)


@pytest.mark.slow
def test_a_model_from_torch_hub_reaches_a_worker(folder, tmp_path):
    (repository := tmp_path / "hub").mkdir()
    (repository / "zoo.py").write_text("from torch import nn\nclass Net(nn.Linear): ...\n")
    (repository / "hubconf.py").write_text("from zoo import Net\ndef net(): return Net(4, 3)\n")
    code = f"def build(): return torch.hub.load({str(repository)!r}, 'net', source='local')"
    job = folder.write(code=code, model={"call": "mine:build"})
    finish(spawn("run", job, "--workers", 1))
    inline = run(job, inline=True, output=tmp_path / "inline")
    assert open_landscape(folder.store).test_loss.values == pytest.approx(inline.test_loss.values)
