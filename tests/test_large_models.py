"""What a large model gets, tried on small ones by lowering the size that counts as large."""

import copy
import errno
import json
import multiprocessing
import os
import resource
import shutil
import time
from contextlib import ExitStack

import nets
import numpy as np
import pytest
import torch
from simulated_gpu import simulated_gpu
from support import CLASSIFIER, axis, cli, finish, plain_metrics, plain_surface, seeded, spawn
from torch import nn

from landscape_service import JobError, open_directions, open_landscape, run, sweep
from landscape_service.core import scratch, subspace
from landscape_service.spaces import random
from landscape_service.store import directions
from landscape_service.sweeps import sweep as sweeps
from landscape_service.workers.node_memory import shared_tensors


@pytest.fixture
def as_large(monkeypatch):
    def lower():
        for module in (scratch, subspace, directions, sweeps):
            monkeypatch.setattr(module, "LARGE_BYTES", 0)
        monkeypatch.setitem(subspace._BLOCK_ENTRIES, "cpu", 5)
        monkeypatch.setattr(random, "_BLOCK_ENTRIES", 7)

    return lower


HALF = "import nets\ndef half():\n    return nets.batchnorm_net().bfloat16()"
PLANE = {"x": {"points": 3}, "y": {"points": 3}}
JOBS = {
    "random": {},
    "by layer": {"space": {"normalize": "layer", "biases": True}},
    "half": {"model": {"call": "mine:half"}},
    "checkpoints": {
        "model": {"call": "mine:half"},
        "space": {"kind": "checkpoints", "paths": ["0.pt", "1.pt", "2.pt"]},
        "numerics": {"batchnorm": "interpolate"},
        "grid": PLANE,
    },
}


@pytest.mark.parametrize("name", JOBS)
def test_streamed_and_resident_weights_give_the_same_values(folder, as_large, name):
    for seed in range(3):
        torch.save(seeded(nets.batchnorm_net, seed).state_dict(), folder.path / f"{seed}.pt")
    resident = folder.run(code=HALF, **JOBS[name])
    expected = open_directions(folder.store)
    as_large()
    streamed = run(folder.job, inline=True, overwrite=True)
    np.testing.assert_allclose(streamed.test_loss, resident.test_loss, rtol=1e-5)
    assert (folder.store / "sweep/directions").exists() == (name == "checkpoints")
    torch.testing.assert_close(open_directions(folder.store), expected)
    shutil.rmtree(folder.store / "evaluated/c")
    np.testing.assert_allclose(run(folder.job, inline=True).test_loss, resident.test_loss, 1e-5)


def test_directions_are_not_made_again_for_other_weights(folder, as_large):
    as_large()
    torch.save(seeded(nets.mlp, 1).state_dict(), folder.path / "a.pt")
    folder.run(model={"call": "nets:mlp", "checkpoint": "a.pt"})
    torch.save(seeded(nets.mlp, 2).state_dict(), folder.path / "a.pt")
    with pytest.raises(JobError, match="weights have changed"):
        open_directions(folder.store)


def test_a_float32_checkpoint_is_not_rounded_to_the_models_half_precision(folder):
    torch.save((model := seeded(nets.batchnorm_net, 3)).state_dict(), folder.path / "a.pt")
    result = folder.run(code=HALF, model={"call": "mine:half", "checkpoint": "a.pt"})
    stacks = open_directions(folder.store)
    np.testing.assert_array_equal(stacks["0.weight"][0], model[0].weight.detach())
    expected = plain_surface(model, stacks, result, lambda m: plain_metrics(m, nets.batches())[0])
    np.testing.assert_allclose(result.test_loss, expected, rtol=1e-5)


def test_native_precision_is_the_models_own_loss_with_weights_rounded_once(tmp_path, caplog):
    import transformers

    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        num_hidden_layers=1, vocab_size=50, initializer_range=0.3, **sizes
    )
    model = transformers.LlamaForCausalLM(config).bfloat16().eval()
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(50, (3, 9)))
    options = {"x": (-0.1, 0.1, 5), "y": None, "space": {"normalize": "none"}}
    caplog.set_level("INFO")
    native = sweep(
        model, [batch], numerics={"precision": "native"}, output=tmp_path / "a", **options
    )
    assert "half precision" not in caplog.text
    stacks, twin = open_directions(tmp_path / "a"), copy.deepcopy(model)
    assert stacks.keys() == dict(model.named_parameters()).keys()
    assert np.concatenate([s[1].ravel() for s in stacks.values()]).std() == pytest.approx(
        1, abs=0.05
    )
    for x, found in zip(native.x.values, native.data_loss.values, strict=True):
        twin.load_state_dict(
            {n: torch.tensor(s[0] + np.float32(x) * s[1]) for n, s in stacks.items()}
        )
        assert found == pytest.approx(twin(**batch).loss.item(), rel=1e-6)
    assert not np.allclose(sweep(model, [batch], **options).data_loss, native.data_loss, 1e-5, 0)
    assert "evaluated in float32" in caplog.text


def test_a_gpu_needs_room_for_one_copy_of_the_weights():
    model = nn.Sequential(*(nn.Linear(128, 128) for _ in range(16)))
    weights = sum(p.nbytes for p in model.parameters())
    given = model, [(torch.randn(4, 128), torch.randn(4, 128))] * 2, nn.MSELoss()
    expected = sweep(*given, x=(-1, 1, 3), y=(-1, 1, 3), gpus_per_worker=0)
    with simulated_gpu(capacity=int(1.5 * weights)) as card:
        found = sweep(*given, x=(-1, 1, 3), y=(-1, 1, 3))
    assert card.launches
    np.testing.assert_allclose(found.data_loss, expected.data_loss, rtol=1e-5)
    with simulated_gpu(capacity=weights // 2), pytest.raises(JobError, match=r"1\.1 MB.*native"):
        sweep(*given)


def _make(key, results, dies):
    def fill(name, tensor):
        tensor[:2] = os.getpid()
        time.sleep(0.2)
        if dies:
            os._exit(1)
        tensor[2:] = os.getpid()
        return int(name)

    with ExitStack() as held:
        like = {str(n): torch.empty(5, device="meta") for n in range(6)}
        tensors, sums = shared_tensors(key, like, fill, 1, held)
        results.put(([tensor.tolist() for tensor in tensors.values()], sums))


def test_a_nodes_workers_make_each_tensor_once_and_finish_a_dead_ones():
    context, key = multiprocessing.get_context("fork"), os.urandom(8).hex()
    results = context.Queue()
    processes = [context.Process(target=_make, args=(key, results, dies)) for dies in (0, 1, 0)]
    for process in processes:
        process.start()
    first, second = results.get(timeout=30), results.get(timeout=30)
    assert first == second
    assert first[1] == list(range(6))
    assert {tuple(row) for row in first[0]} == {(p.pid,) * 5 for p in processes[::2]}


WIDE = """
def wide():
    return nn.Sequential(nn.Linear(4, 3000), nn.Linear(3000, 3000), nn.Linear(3000, 3))
"""


def test_a_full_disk_is_explained_and_two_workers_then_share_the_directions(folder):
    job = folder.write(code=WIDE, model={"call": "mine:wide"})
    limit = (20_000_000,) * 2
    small = spawn(
        "run", job, "--inline", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limit)
    )
    stderr = finish(small, status=1)[1]
    assert "no room for temporary files" in stderr
    assert os.strerror(errno.EFBIG) in stderr
    assert not folder.store.exists()
    result = run(job, workers=2)
    assert sum(file.stat().st_size for file in folder.store.rglob("*")) < 1e6
    assert "noise_sha256" in json.loads(open_landscape(folder.store).attrs["space"])["facts"]
    model = seeded(
        lambda: nn.Sequential(nn.Linear(4, 3000), nn.Linear(3000, 3000), nn.Linear(3000, 3))
    )
    corner = result.isel(x=[0], y=[-1])
    expected = plain_surface(
        model, open_directions(folder.store), corner, lambda m: plain_metrics(m, nets.batches())[0]
    )
    np.testing.assert_allclose(corner.test_loss, expected, rtol=1e-4)


META = """
def giant():
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(4, 100_000), nn.Linear(100_000, 100_000, False)).bfloat16()
def batches():
    return [(torch.ones(1000, 4).bfloat16(), torch.zeros(1000).long())]
"""


@pytest.mark.parametrize(
    ("precision", "weights", "activations"),
    [("float32", "40.0 GB", "800.0 MB"), ("native", "20.0 GB", "400.0 MB")],
)
def test_memory_is_forecast_on_the_meta_device(folder, precision, weights, activations):
    tables = {"model": {"call": "mine:giant"}, "data": {"test": {"call": "mine:batches"}}}
    line = {"x": axis(-1, 1, 5)}
    job = folder.write(CLASSIFIER | tables, META, numerics={"precision": precision}, grid=line)
    report = cli("check", job).stdout
    assert f"weights {weights} and activations {activations}" in report
    assert "Node     about 60.0 GB" in report
    assert "meta device" in cli("run", job, "--inline").stderr
