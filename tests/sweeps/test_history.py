"""What a store says of its runs, its cost and its origins."""

import json
import subprocess
import threading
import time

import nets
import pytest
import torch
import transformers
from support import cli, surface_job
from tiny_transformers import gpt2

from landscape_service import run, sweep
from landscape_service.evaluate.trials import PathTrials
from landscape_service.job.secrets import shareable
from landscape_service.job.submission import Submission
from landscape_service.store.store import Store

FAILING = """
import nets, os
def measure(model, batch):
    if model.at.tolist() == [0.75, 1.75]:
        raise ValueError(f"cannot open {os.getcwd()}/data.bin with {os.environ['MY_API_KEY']}")
    return nets.bowl(model, batch)
"""


def status(store):
    return json.loads(cli("status", store, "--json").stdout)


def git(folder, *words):
    command = ["git", "-C", folder.path, "-c", "user.name=a", "-c", "user.email=a@b", *words]
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout.strip()


@pytest.mark.heavy
def test_status_gives_the_pace_of_a_run_and_then_its_cost(folder):
    job = folder.scripted(delay=0.03)
    git(folder, "init")
    git(folder, "add", "nets.py")
    git(folder, "commit", "-m", "A first")
    seen = []

    def watch():
        while not (seen and seen[-1].state == "complete"):
            time.sleep(0.1)
            if (folder.store / "zarr.json").exists():
                seen.append(Store.open(folder.store).status())

    (watcher := threading.Thread(target=watch, daemon=True)).start()
    run(job, inline=True)
    watcher.join()
    going = next(each for each in seen if each.rate)
    assert (going.state, going.workers) == ("running", 1)
    assert 5 < going.rate < 1 / 0.03 + 1
    assert going.seconds_left * going.rate == pytest.approx(153, abs=100)
    done = status(folder.store)
    assert done["worker_seconds"] > 153 * 0.03
    assert (done["rate"], done["error"]) == (None, None)
    (only,) = done["runs"]
    assert only["commit"] == git(folder, "rev-parse", "HEAD")
    assert only["hardware"][0].startswith("CPU")
    assert only["started"] < only["ended"]


def test_status_says_why_the_last_run_failed_and_gives_nothing_away(folder, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "opensesame")
    job = folder.write(surface_job("mine:measure"), FAILING)
    assert "opensesame" in cli("run", job, "--inline").stderr
    text = cli("status", folder.store).stdout
    assert (
        "failed: Evaluation failed at x = 0.75, y = 1.75: ValueError: cannot open data.bin" in text
    )
    (record,) = (folder.store / "sweep" / "runs").iterdir()
    assert not any(part in record.read_text() for part in ("opensesame", "raise", "pytest"))
    record.write_text(json.dumps(json.loads(record.read_text()) | {"ended": None, "error": None}))
    assert "was killed" in status(folder.store)["error"]


def test_why_a_rung_was_dropped_gives_nothing_away(folder, monkeypatch):
    def failing(trials, plan):
        raise OSError("cannot write /home/alice/cache/kernel.so with opensesame")

    monkeypatch.setenv("MY_API_KEY", "opensesame")
    monkeypatch.setattr(PathTrials, "cost", failing)
    monkeypatch.setattr(PathTrials, "reference_cost", 1.0)
    folder.run()
    assert "OSError: cannot write kernel.so with ..." in cli("status", folder.store).stdout
    stored = b"".join(file.read_bytes() for file in folder.store.rglob("*") if file.is_file())
    assert b"alice" not in stored
    assert b"opensesame" not in stored


@pytest.mark.parametrize(
    "text",
    [
        "file:///home/alice/x.pt",
        "'/scratch/alice'",
        "node:/home/alice/d/x",
        "/data/B Alice/p/x.pt",
        r"C:\Users\alice\x.pt",
        "AKIAALICE00000000000",
    ],
)
def test_a_stored_message_names_no_folder_and_no_key(text):
    assert "alice" not in shareable(f"Cannot open {text}.").lower()


def test_a_submitted_job_records_its_id_and_the_senders_folder(folder, monkeypatch):
    sent = Submission(
        "landscape-1", "/home/study", "abc-dirty", ["landscape", "submit", "job.toml"]
    )
    for name, value in sent.as_environment().items():
        monkeypatch.setenv(name, value)
    torch.save(nets.mlp().state_dict(), folder.path / "a.pt")
    run(folder.write(), inline=True, settings={"model.checkpoint": folder.path / "a.pt"})
    state = Store.open(folder.store).state
    assert (state.job_folder, state.job["model"]["checkpoint"]) == ("/home/study", "a.pt")
    assert "Submitted as: landscape-1" in cli("status", folder.store).stdout
    assert status(folder.store)["runs"][0]["commit"] == "abc-dirty"
    changes = "--set", f"model.checkpoint={folder.path}/a.pt", "--set", "grid.x.points=5"
    assert (
        "landscape submit job.toml --output" in cli("run", folder.job, "--inline", *changes).stderr
    )


@pytest.mark.heavy
def test_a_hub_model_leaves_its_library_and_its_revision(tmp_path, monkeypatch):
    repository = tmp_path / "hub" / "models--someone--tiny"
    gpt2().save_pretrained(repository / "snapshots" / (commit := "a1" * 20))
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    model = transformers.AutoModelForCausalLM.from_pretrained(
        "someone/tiny", cache_dir=repository.parent
    )
    ids = torch.randint(10, (4, 7))
    result = sweep(
        model, [{"input_ids": ids, "labels": ids}], x=(-1, 1, 2), y=None, output=tmp_path / "a"
    )
    assert json.loads(result.attrs["versions"])["transformers"] == transformers.__version__
    assert json.loads(result.attrs["revisions"]) == {"someone/tiny": commit}
