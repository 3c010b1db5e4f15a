"""Merge planes against a hand loop, and saved weights against plain torch."""

import copy

import nets
import numpy as np
import peft
import pytest
import safetensors.torch
import torch
import transformers
from figures import texts
from support import CLASSIFIER, axis, cli, plain_metrics, seeded
from tiny_transformers import tiny
from torch.nn import functional as F

from landscape_service import JobError, analyze, open_directions, plot, save, sweep

TASKS = {
    name: {"call": "nets:batches", "args": {"seed": n}}
    for n, name in enumerate(["train", "a", "b"])
}
MERGE = CLASSIFIER | {
    "model": {"call": "nets:batchnorm_net", "checkpoint": "base.pt"},
    "data": TASKS,
    "space": {"kind": "merge", "paths": ["A.pt", "B.pt"]},
    "grid": {"x": axis(0, 1, 3), "y": axis(0, 1, 3)},
}


@pytest.fixture
def models(folder):
    found = {name: seeded(nets.batchnorm_net, n) for n, name in enumerate(["base", "A", "B"])}
    for name, model in found.items():
        torch.save(model.state_dict(), folder.path / f"{name}.pt")
    return found


@torch.no_grad()
def merged(base, first, second, x, y):
    twin = copy.deepcopy(base)
    for weight, a, b in zip(
        twin.parameters(), first.parameters(), second.parameters(), strict=True
    ):
        weight += x * (a - weight) + y * (b - weight)
    return twin


def test_a_merge_equals_a_hand_loop_and_its_best_model_is_saved(folder, models):
    result = folder.run(MERGE)
    for x, y in np.ndindex(3, 3):
        twin = merged(*models.values(), x / 2, y / 2)
        torch.optim.swa_utils.update_bn(nets.batches(seed=0), twin)
        assert result.b_loss[x, y].item() == pytest.approx(
            plain_metrics(twin, nets.batches(seed=2))[0], rel=1e-5
        )
    assert {
        "a_accuracy",
        "b_accuracy",
        "mean_accuracy",
        "best",
        "base",
        "A.pt",
        "coefficient of B.pt",
    } <= texts(plot(result))
    mean, best = (result.a_loss + result.b_loss) / 2, analyze(result, "mean_loss")["best"]
    assert best["value"] == pytest.approx(mean.min().item())
    report = cli(
        "save",
        folder.store,
        "--at",
        "best",
        "--metric",
        "mean_loss",
        "-o",
        folder.path / "best.safetensors",
    )
    (model := nets.batchnorm_net()).load_state_dict(
        safetensors.torch.load_file(folder.path / "best.safetensors")
    )
    loss = plain_metrics(model, nets.batches(seed=1))[0]
    assert loss == pytest.approx(result.a_loss.sel(x=best["x"], y=best["y"]).item(), rel=1e-5)
    assert f"{loss:.4f}"[:-1] in report.stdout


def test_landmarks_are_their_checkpoints_and_one_fine_tune_gets_a_random_axis(folder, models):
    space, grid = {"kind": "merge", "paths": "A.pt"}, {"x": axis(0, 1, 2), "y": {"points": 3}}
    result = folder.run(MERGE, space=space, grid=grid, numerics={"batchnorm": "interpolate"})
    expected = [plain_metrics(models[name], nets.batches(seed=1))[0] for name in ("base", "A")]
    np.testing.assert_allclose(result.a_loss.isel(y=1), expected, rtol=1e-5)
    _, step, noise = open_directions(folder.store)["0.weight"]
    assert np.linalg.norm(noise) == pytest.approx(np.linalg.norm(step))
    assert abs((noise * step).sum()) < 0.9 * (step**2).sum()


def llama(**changes):
    sizes = {"intermediate_size": 32, "vocab_size": 40}
    options = {"tie_word_embeddings": True, "initializer_range": 0.3} | changes
    return seeded(lambda: tiny(transformers.LlamaForCausalLM, **sizes, **options))


def adapt(model, path, seed, **options):
    config = peft.LoraConfig(init_lora_weights=False, **options)
    (adapted := seeded(lambda: peft.get_peft_model(model, config), seed)).save_pretrained(path)
    return adapted


def test_adapters_count_as_their_merged_weights(tmp_path):
    options = (
        {"r": 2, "target_modules": ["q_proj", "up_proj"]},
        {"r": 3, "target_modules": ["q_proj"], "use_dora": True},
    )
    ends = [
        adapt(llama(), tmp_path / str(n), n, **each).merge_and_unload()
        for n, each in enumerate(options)
    ]
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(40, (3, 8)))
    space = {"kind": "merge", "paths": [tmp_path / "0", tmp_path / "1"]}
    result = sweep(llama(), [batch], space=space, x=(0, 1, 3), y=(0, 1, 3))
    expected = [
        [merged(llama(), *ends, x / 2, y / 2)(**batch).loss.item() for y in range(3)]
        for x in range(3)
    ]
    np.testing.assert_allclose(result.data_loss, expected, rtol=1e-5)
    llama().config.save_pretrained(tmp_path / "best")
    assert save(result, tmp_path / "best/model.safetensors")["values"][
        "data_loss"
    ] == pytest.approx(np.min(expected), rel=1e-5)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "best")
    assert loaded(**batch).loss.item() == pytest.approx(np.min(expected), rel=1e-5)
    adapted = adapt(llama(num_hidden_layers=2), tmp_path / "1", 0, **options[0])
    with pytest.raises(JobError, match="/1 does not fit"):
        sweep(llama(), [batch], space=space, x=3, y=3)
    with pytest.raises(JobError, match="base model alone"):
        sweep(adapted, [batch], space=space, x=3, y=3)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["embed_tokens"]}, {"target_modules": ["lm_head"]}],
)
def test_an_adapter_on_one_of_two_tied_tensors_needs_them_untied(options, tmp_path):
    adapted = adapt(llama(), tmp_path, 0, **options).eval()
    batch = dict.fromkeys(["input_ids", "labels"], torch.randint(40, (3, 8)))
    job = {"space": {"kind": "merge", "paths": [tmp_path]}, "x": (0, 1, 2), "y": None}
    with pytest.raises(JobError, match="untied"):
        sweep(llama(), [batch], **job)
    (untied := llama(tie_word_embeddings=False)).load_state_dict(llama().state_dict())
    found = sweep(untied, [batch], **job).data_loss[1]
    assert found == pytest.approx(adapted(**batch).loss.item(), rel=1e-5)


def test_a_wrong_fine_tune_is_refused_by_name(folder, models):
    torch.save(models["base"].state_dict(), folder.path / "B.pt")
    assert "B.pt equals the base" in folder.refusal(MERGE)
    torch.save(nets.mlp().state_dict(), folder.path / "B.pt")
    assert "B.pt does not fit" in folder.refusal(MERGE)


def test_save_refuses_what_it_cannot_know_and_keeps_every_input(folder, models):
    code = "def spread(outputs, targets):\n    return outputs.square().mean()"
    folder.run(MERGE, code, metrics={"spread": {"call": "mine:spread"}})
    before = {file: file.read_bytes() for file in folder.path.glob("*.pt")}
    for options, message in [
        (["best", "--metric", "a_spread", "-o", "new.pt"], "is better is not known"),
        (["0.5", "-o", "new.pt"], "2 number(s)"),
        (["1,nan", "-o", "new.pt"], "2 number(s)"),
        (["0,0", "-o", "new.ckpt"], ".safetensors, .pt"),
        (["0,0", "-o", "base.pt"], "is an input"),
        (["0.5,0.5", "-o", "B.pt"], "is an input"),
    ]:
        result = cli("save", folder.store, "--at", *options[:-1], folder.path / options[-1])
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert {file: file.read_bytes() for file in folder.path.glob("*.pt")} == before


OWN = """
import nets
def own():
    (model := nets.mlp()).load_state_dict(torch.load("w.pt"))
    return model
"""


@pytest.mark.heavy
def test_any_point_of_any_store_is_saved(folder):
    torch.save((model := nets.mlp()).state_dict(), folder.path / "w.pt")
    grid = {"x": axis(-1, 1, 4001), "tolerance": 0.01}
    result = folder.run(
        code=OWN, model={"call": "mine:own"}, grid=grid, matrix={"space.seed": [0, 1]}
    )
    with pytest.raises(JobError, match="Choose one member"):
        save(result, folder.path / "a.pt")
    with pytest.raises(JobError, match="own weights"):
        save(result, folder.path / "w.pt", 0.3, select={"seed": 1}, overwrite=True)
    member = result.sel(seed=1)
    for at in (-0.123, "best"):
        found = save(member, folder.path / "a.pt", at)
        model.load_state_dict(torch.load(folder.path / "a.pt"))
        assert found["values"]["test_loss"] == pytest.approx(
            plain_metrics(model, nets.batches())[0], rel=1e-5
        )
        assert found["values"]["test_loss"] == pytest.approx(
            member.test_loss_estimate.interp(found["at"]).item(), rel=0.01
        )
    assert found["values"]["test_loss"] <= member.test_loss.min() + 1e-6


def test_a_live_result_is_not_saved_once_its_model_has_changed(tmp_path):
    result = sweep(model := nets.mlp(), nets.batches(), F.cross_entropy, x=(-1, 1, 3), y=None)
    assert save(result, tmp_path / "a.pt", 1)["values"]["data_loss"] == pytest.approx(
        result.data_loss[-1].item()
    )
    model[0].bias.data += 1
    with pytest.raises(JobError, match="weights"):
        save(result, tmp_path / "b.pt", 1)


def test_a_seed_that_would_do_nothing_is_refused(folder):
    space = {"kind": "merge", "paths": ["a.pt", "b.pt"], "seed": 1}
    assert "Remove space.seed" in folder.refusal(space=space)


def test_a_single_task_beside_train_chooses_the_best_point(folder, models):
    result = folder.run(MERGE, data={name: TASKS[name] for name in ("train", "a")})
    found = save(result, folder.path / "best.pt")
    assert found["metric"] == "a_loss"
    assert found["values"]["a_loss"] == pytest.approx(float(result.a_loss.min()))
