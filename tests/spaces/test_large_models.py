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
import psutil
import pytest
import torch
import transformers
from simulated_gpu import simulated_gpu
from support import CLASSIFIER, axis, cli, finish, plain_metrics, plain_surface, seeded, spawn
from tiny_transformers import tiny
from torch import nn
from transformers.pytorch_utils import Conv1D

from landscape_service import JobError, open_directions, open_landscape, run, sweep
from landscape_service.core import execution, scratch, subspace
from landscape_service.core import stacks as stacks_module
from landscape_service.objective.memory import free_memory
from landscape_service.objective.vary import select
from landscape_service.spaces import noise, random
from landscape_service.store import directions
from landscape_service.workers.node_memory import shared_tensors


@pytest.fixture
def as_large(monkeypatch):
    def lower():
        for module in (scratch, stacks_module, directions, random):
            monkeypatch.setattr(module, "LARGE_BYTES", 0)
        monkeypatch.setitem(subspace._BLOCK_ENTRIES, "cpu", 5)
        monkeypatch.setattr(noise, "_BLOCK_ENTRIES", 7)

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


@pytest.mark.heavy
@pytest.mark.parametrize("name", JOBS)
def test_streamed_and_resident_weights_give_the_same_values(folder, as_large, name):
    for seed in range(3):
        torch.save(seeded(nets.batchnorm_net, seed).state_dict(), folder.path / f"{seed}.pt")
    resident = folder.run(code=HALF, **JOBS[name])
    expected = open_directions(folder.store)
    as_large()
    streamed = run(folder.job, inline=True, overwrite=True)
    assert (folder.store / "sweep/directions").exists() == (name == "checkpoints")
    found = open_directions(folder.store)
    if name == "checkpoints":
        np.testing.assert_allclose(streamed.test_loss, resident.test_loss, rtol=1e-5)
        torch.testing.assert_close(found, expected)
    else:  # The same noise, rounded to 8 bits.
        for tensor, stack in expected.items():
            np.testing.assert_allclose(found[tensor], stack, atol=0.05 * abs(stack).max())
        model = seeded(lambda: nets.batchnorm_net().bfloat16() if name == "half" else nets.mlp())
        plain = plain_surface(model, found, streamed, lambda m: plain_metrics(m, nets.batches())[0])
        np.testing.assert_allclose(streamed.test_loss, plain, rtol=1e-5)
    shutil.rmtree(folder.store / "evaluated/c")
    np.testing.assert_allclose(run(folder.job, inline=True).test_loss, streamed.test_loss, 1e-5)


@pytest.mark.parametrize("normalize", ["filter", "layer", "unit", "none"])
def test_rounded_noise_is_normalised_like_any(as_large, normalize):
    model = nn.ModuleList(
        [nn.Conv2d(4, 30, 3), nn.ConvTranspose2d(8, 60, 3, groups=2), Conv1D(50, 40)]
    )
    model.experts, model.gain = nn.Parameter(torch.randn(3, 5, 60)), nn.Parameter(torch.ones(()))
    spaces = [
        random.random_space(model, select(model), 1, 0, normalize, True, is_compact=is_compact)
        for is_compact in (False, True)
    ]
    for name, exact in spaces[0].stacks.items():
        rounded = spaces[1].stacks[name]
        assert (rounded[1] - exact[1]).norm() < 0.03 * exact[1].norm()
        if normalize != "none":
            torch.testing.assert_close(rounded[1].norm(), exact[1].norm())


def test_a_live_model_gets_the_same_directions_with_an_output_as_without(as_large, tmp_path):
    as_large()
    given = nets.mlp(), nets.batches(), nn.CrossEntropyLoss()
    axes = {"x": (-1, 1, 3), "y": (-1, 1, 3)}
    kept = sweep(*given, output=tmp_path / "a", **axes)
    np.testing.assert_allclose(kept.data_loss, sweep(*given, **axes).data_loss, 1e-6)
    shutil.rmtree(tmp_path / "a" / "evaluated/c")
    resumed = sweep(*given, output=tmp_path / "a", **axes)
    np.testing.assert_allclose(resumed.data_loss, kept.data_loss, 1e-6)


def half_mlp(seed):
    return seeded(
        lambda: nn.Sequential(*(nn.Linear(96, 96, False) for _ in range(40))), seed
    ).bfloat16()


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["random", "checkpoints", "merge"])
@pytest.mark.parametrize(("card_gb", "most"), [(80, 0.01), (48, 2.5), (32, 5.5)])
def test_what_fits_stays_on_the_gpu_and_the_rest_is_locked_once(
    as_large, monkeypatch, kind, card_gb, most
):
    as_large()
    monkeypatch.setitem(subspace._BLOCK_ENTRIES, "cpu", 1 << 13)
    monkeypatch.setattr(noise, "_BLOCK_ENTRIES", 1 << 13)
    monkeypatch.setattr("landscape_service.evaluate.replica.SMALL_TENSOR", 0)
    model, weights = half_mlp(0), 40 * 96 * 96
    paths = [half_mlp(seed).state_dict() for seed in range(kind == "merge", 3)]
    options = {"space": {"kind": kind} | ({} if kind == "random" else {"paths": paths})}
    options["numerics"] = {"precision": "native"}
    given = model, [tuple(torch.randn(2, 1, 96).bfloat16())], nn.MSELoss()
    monkeypatch.setattr("landscape_service.evaluate.ladder._LEAST_RUN_SECONDS", np.inf)
    cards = []
    for points in (2, 3):
        with simulated_gpu(capacity=int(weights * card_gb / 6.74)) as card:
            found = sweep(*given, x=(0, 1, points), y=(0, 1, 2), **options)
        cards.append(card)
    assert (cards[1].bytes_sent - cards[0].bytes_sent) / 2 <= most * weights
    assert cards[1].bytes_locked - cards[0].bytes_locked < 100
    on_a_cpu = sweep(*given, x=(0, 1, 3), y=(0, 1, 2), gpus_per_worker=0, **options)
    np.testing.assert_allclose(found.data_loss, on_a_cpu.data_loss, 1e-2)


@pytest.mark.heavy
@pytest.mark.parametrize("kind", ["checkpoints", "merge"])
@pytest.mark.parametrize("published", [torch.bfloat16, torch.float32])
def test_checkpoints_keep_their_dtype_only_where_that_loses_nothing(as_large, kind, published):
    models = [seeded(nets.mlp, seed).to(published if seed else torch.bfloat16) for seed in range(3)]
    space = {"kind": kind, "paths": [model.state_dict() for model in models[kind == "merge" :]]}
    given = models[0], nets.batches(), nn.CrossEntropyLoss()
    expected = sweep(*given, space=space, x=4, y=3)
    as_large()
    np.testing.assert_allclose(
        sweep(*given, space=space, x=4, y=3).data_loss, expected.data_loss, 1e-5
    )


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
    sizes = {"intermediate_size": 32, "vocab_size": 50}
    model = tiny(transformers.LlamaForCausalLM, initializer_range=0.3, **sizes).bfloat16()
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


@pytest.mark.slow
def test_a_full_disk_is_explained_and_two_workers_then_share_the_directions(folder):
    job = folder.write(code=WIDE, model={"call": "mine:wide"})
    limit = (5_000_000,) * 2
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
    assert "Node     about 30.0 GB" in report
    assert "meta device" in cli("run", job, "--inline").stderr


def test_limits_of_a_slurm_jobs_own_cgroup_count(tmp_path, monkeypatch):
    (job := tmp_path / "slurm" / "job_7" / "step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/slurm/job_7/step\n")
    (job / "memory.max").write_text("max\n")
    (job.parent / "memory.max").write_text(f"{psutil.Process().memory_info().rss + 10**8}\n")
    (job.parent / "cpu.max").write_text("100000 100000\n")
    monkeypatch.setattr(execution, "_CGROUPS", tmp_path)
    monkeypatch.setattr(execution, "_OWN_CGROUP", tmp_path / "own")
    assert free_memory(torch.device("cpu")) == pytest.approx(10**8, rel=0.2)
    assert execution.usable_cores() == 1


def test_a_slow_step_says_what_it_is(folder, monkeypatch):
    monkeypatch.setattr("landscape_service.console.progress._SILENT_SECONDS", 0.1)
    code = "import nets, time\ndef slow():\n    time.sleep(0.5)\n    return nets.mlp()"
    job = folder.write(code=code, model={"call": "mine:slow"})
    assert "Loading the model..." in cli("run", job, "--inline").stderr
